"""The members of Flask-Limiter's and slowapi's `Limiter` that apps reach for, public or not."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from tidegate._web.app_state import AppState
from tidegate._web.compat.limits import Storage, Strategy
from tidegate._web.limiter import App, BaseLimiter
from tidegate._web.routes import HITS

_log = logging.getLogger("tidegate")


def missing_names(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Python drops an `AttributeError`'s message from a failed import."""

    def missing(name: str) -> NoReturn:
        if name in advice:
            raise ImportError(f"{module} has no {name}; {advice[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def _argument(name: str, read: Callable[[CompatLimiter[Any]], object] | None = None) -> Any:
    """Those libraries keep each argument in an attribute, and some apps assign it afterwards."""
    advice = f"a limiter's {name} is fixed when it is made; write Limiter({name}=...)"

    def get(limiter: CompatLimiter[Any]) -> Any:
        if read is None:
            raise AttributeError(advice)
        return read(limiter)

    def assign(limiter: CompatLimiter[Any], value: object) -> None:
        if read and read(limiter) == value:
            return
        if not limiter._in_request():
            raise AttributeError(advice)
        _log.error("an assignment was ignored, since %s", advice)

    return property(get, assign)


class CompatLimiter(BaseLimiter[App]):
    logger = _log
    _apart: AppState | None = None

    @property
    def limiter(self) -> Strategy:
        """For code that was written for those libraries. New code uses `current_limits`."""
        return Strategy(self, self._state_for_hits)

    @property
    def storage(self) -> Storage:
        """For code that was written for those libraries."""
        return self.limiter.storage

    _limiter, _storage = limiter, storage
    _key_func = _argument(
        "key_func", lambda it: it._arguments["key_func"] or it._dialect.address_func
    )
    _key_prefix = _argument("key_prefix", lambda it: it._settings.key_prefix)
    _headers_enabled = _argument("headers_enabled", lambda it: it._settings.headers_enabled)
    _swallow_errors = _argument("swallow_errors", lambda it: it._settings.swallows_errors)
    _strategy = _argument("strategy", lambda it: it._arguments.get("strategy"))
    _storage_options = _argument("storage_options")
    _default_limits = _argument("default_limits")
    _application_limits = _argument("application_limits")
    _storage_uri = _argument("storage_uri", lambda it: it._arguments.get("storage_uri"))
    storage_uri: str | None = _argument("storage_uri", vars(BaseLimiter)["storage_uri"].fget)

    def reset(self) -> None:
        """Forgets all spending and all bans, for every worker."""
        super().reset()
        if (self._apart or self._sites()) and not (state := self._state_for_hits()).attached:
            for limiter in state.opened() + state.opened_elsewhere(
                lambda it: it.startswith(f"{HITS}:")
            ):
                limiter.reset()

    def _state_for_hits(self) -> AppState:
        """That of its app. slowapi's limiter needs none, and then has a state of its own."""
        if attached := [it for it in self._present_sites() if it.states[self].attached]:
            return attached[-1].states[self]
        with self._binding:
            if self._apart is None:
                state = AppState(self, None, source=self._source, instance=self._instance)
                state.configure(self._settings)
                self._apart = state
            return self._apart
