"""One limiter on one app: its settings there, and the limits that it has opened in the store."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from tidegate._errors import StoreError
from tidegate._native import (
    _DRY_RUN_SUFFIX,
    ConcurrencyLimiter,
    Limiter,
    ManualClock,
    _Bans,
    _budget_names,
    _create_shared_memory,
    _declared,
)
from tidegate._sharing import app_store
from tidegate._types import Policies
from tidegate._web import bans
from tidegate._web.owner import Owner
from tidegate._web.rules import Rule, Stack
from tidegate._web.settings import Settings

_log = logging.getLogger("tidegate")


class AppState:
    def __init__(self, owner: Owner, app: object, **identity: Any) -> None:
        """`identity` is for `app_store`, where the call stack does not show whose store it is."""
        self.owner = owner
        self.enabled = owner._enabled
        # False if the limiter was never given this app, and only its decorators are enforced.
        self.attached = False
        self._app, self._identity = app, identity
        # The automatic store, which lasts as long as this object is kept.
        self._store: Any = None
        self._opened: dict[tuple[str, bool, Stack], Limiter] = {}
        self._bases: dict[tuple[object, ...], Limiter] = {}
        self._concurrency: dict[tuple[str, int], ConcurrencyLimiter] = {}
        self._warned_of_empty_key = False

    def configure(self, settings: Settings) -> None:
        """Applies settings. It raises now if their store cannot be used, not at the first limit."""
        uri = settings.storage_uri
        if not uri:
            self._store = self._store or self._open_store(settings)
            uri = self._store.uri
        elif self.enabled and _scheme(uri) != "file":
            _check_store(uri, settings)
        self.settings, self.uri = settings, uri
        for cache in (self._opened, self._bases, self._concurrency):
            cache.clear()
        vars(self).pop("bans", None)
        if self.enabled and _scheme(uri) == "file":
            # A limiter made only as a check would stay listed in the file for good.
            _ = self.bans

    def _open_store(self, settings: Settings) -> object:
        size, identity = settings.core["max_memory"], self._identity
        if settings.core["clock"]:
            # No other process has this clock, so none may join.
            identity["instance"] = os.urandom(16).hex()
        return app_store(self._app, max_memory=size, key_prefix=settings.key_prefix, **identity)

    @functools.cached_property
    def bans(self) -> _Bans:
        ban = self.settings.ban
        policy = bans.policy(self.settings.key_func is not None, self.settings.prefixes)
        # An outage must not fail routes that have no limit, and a ban is nobody's refusal.
        limiter = self._open(bans.NAME, policy, on_store_error="local", on_refused=None, ban=ban)
        return _Bans(limiter, self.settings.clients)

    @property
    def is_shared(self) -> bool:
        return _scheme(self.uri) != "memory"

    def warn_of_empty_key(self, where: str) -> None:
        """Flask-Limiter and slowapi skip the limit, which frees any client that omits its key."""
        if not self._warned_of_empty_key:
            self._warned_of_empty_key = True
            _log.warning(
                "%s refused a request for which key_func returned an empty key. All such requests "
                "share one budget; use exempt_when to free them, or return None for the address",
                where,
            )

    def stored_name(self, name: str) -> str:
        return f"{self.settings.key_prefix}:{name}" if self.settings.key_prefix else name

    def limiter(self, name: str, rule: Rule, policies: Stack) -> Limiter:
        """The limiter of a limit whose rates are fixed."""
        if (limiter := self._opened.get(key := (name, rule.dry_run, policies))) is None:
            limiter = self._open(
                name,
                policies,
                dry_run=rule.dry_run or self.settings.dry_run,
                ban=rule.ban,
            )
        return self._opened.setdefault(key, limiter)

    def view(self, name: str, rule: Rule, policies: Stack) -> Limiter:
        """The limiter of a callable limit, under the numbers that it has returned.

        One limiter is opened for each combination of algorithms, periods and units.
        """
        key = (name, rule.dry_run, *_budget_names(policies))
        base = self._bases.get(key) or self._bases.setdefault(
            key, self.limiter(name, rule, policies)
        )
        return base.with_rate(policies)

    def concurrency(self, name: str, count: int) -> ConcurrencyLimiter:
        if (limiter := self._concurrency.get((name, count))) is None:
            # Places run on the system's clock, by which the budgets of a manual clock look expired
            # and free to overwrite. No other process joins that clock's automatic store anyway.
            is_apart = self.settings.core["clock"] and not self.settings.storage_uri
            limiter = ConcurrencyLimiter(
                count,
                storage_uri="memory://" if is_apart else self.uri,
                name=self.stored_name(name),
                on_store_error=self.settings.core["on_store_error"],
                credential_provider=self.settings.core["credential_provider"],
            )
        # Threads may race to open it, and must all end up with the same one.
        return self._concurrency.setdefault((name, count), limiter)

    def opened(self) -> list[Limiter]:
        return list(self._opened.values())

    def open_callables(self, rules: Mapping[str, Rule]) -> None:
        """Opens the callable limits of these names that only other workers have used so far.

        Only the store knows what kind of rates they returned. If it is down, they stay closed.
        """
        used = {name for name, _, _ in list(self._opened)}
        wanted = {self._listed_name(it, rules[it].dry_run): it for it in rules.keys() - used}
        if wanted and self.is_shared:
            with contextlib.suppress(StoreError):
                for listed, policies in _declared(self.uri):
                    if name := wanted.get(listed):
                        self.view(name, rules[name], tuple(policies))

    def opened_elsewhere(self, is_ours: Callable[[str], bool]) -> list[Limiter]:
        """The app's limits that only other workers have opened so far."""
        if not self.is_shared:
            return []
        known = set()
        for name, dry_run, stack in list(self._opened):
            known.add((self._listed_name(name, dry_run), *_budget_names(stack)))
        prefix, found = self.stored_name(""), []
        for stored, policies in _declared(self.uri):
            name, key = stored.removeprefix(prefix), (stored, *_budget_names(policies))
            if key not in known and stored.startswith(prefix) and is_ours(name):
                known.add(key)
                found.append(self._open(name, policies))
        return found

    def _listed_name(self, name: str, dry_run: bool) -> str:
        is_dry_run = dry_run or self.settings.dry_run
        return self.stored_name(name) + (_DRY_RUN_SUFFIX if is_dry_run else "")

    def _open(self, name: str, policies: Policies, **options: Any) -> Limiter:
        options = {**self.settings.core, **options, "name": self.stored_name(name)}
        try:
            return Limiter(policies, storage_uri=self.uri, **options)
        except StoreError as error:
            if _scheme(self.uri) != "shm":
                raise
            # A full store must not fail requests. The automatic store does the same.
            _log.warning("the limit %r will count in each process separately: %s", name, error)
            return Limiter(policies, storage_uri="memory://", **options)


def _check_store(uri: str, settings: Settings) -> None:
    if _scheme(uri) == "shm":
        _create_shared_memory(uri, settings.core["max_memory"])
        return
    # On a manual clock, it is not listed among the store's limits.
    provider = settings.core["credential_provider"]
    Limiter(
        "1/second",
        storage_uri=uri,
        name="start-up",
        clock=ManualClock(),
        credential_provider=provider,
    )
    if _scheme(uri) == "memory":
        _log.warning(
            "with storage_uri='memory://' each worker process admits the whole limit; "
            "leave storage_uri out, and the workers will share one budget"
        )


def _scheme(uri: str) -> str:
    return uri.partition("://")[0].strip().lower()
