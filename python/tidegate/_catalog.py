"""The limits that are in a shared store, whichever process put them there."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from tidegate._native import Limiter, Policy, _declared

# Listing scans all of a Redis database. One that takes longer than this many seconds is reused, so
# that a caller who polls keeps the server scanning for only one part in `_REST` of the time.
_SLOW = 0.1
_REST = 20


class Catalog:
    def __init__(
        self, uri: str, wanted: Callable[[str, Sequence[Policy]], bool] = lambda *_: True
    ) -> None:
        self._uri, self._wanted = uri, wanted
        self._limiters: list[Limiter] = []
        self._good_until = 0.0

    def limiters(self) -> list[Limiter]:
        """Opens each wanted limit. A store that is not there is a `StoreError`, and is not made."""
        if (started := time.monotonic()) >= self._good_until:
            declared = _declared(self._uri)
            took = time.monotonic() - started
            self._limiters = [
                Limiter(policies, storage_uri=self._uri, name=name, on_store_error="raise")
                for name, policies in declared
                if self._wanted(name, policies)
            ]
            if took > _SLOW and any(limiter._remote for limiter in self._limiters):
                self._good_until = started + took * _REST
        return self._limiters
