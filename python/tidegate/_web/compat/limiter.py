"""The members of Flask-Limiter's and slowapi's `Limiter` that apps reach for, public or not."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

from tidegate._web.app_state import AppState
from tidegate._web.compat.limits import Storage, Strategy
from tidegate._web.limiter import App, BaseLimiter
from tidegate._web.routes import HITS

Reader: TypeAlias = "Callable[[CompatLimiter[Any]], object]"

_NO_OTHER_STORE = (
    "a limiter's store is fixed when it is made; write Limiter(storage_uri=...), or "
    "limiter.reset() to start afresh"
)
_log = logging.getLogger("tidegate")


def missing_names(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Python drops an `AttributeError`'s message from a failed import."""

    def missing(name: str) -> NoReturn:
        if name in advice:
            raise ImportError(f"{module} has no {name}; {advice[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def _fixed(advice: str, read: Reader | None) -> Any:
    """An attribute that apps assign, to no effect here. `advice` says what to write instead."""

    def get(limiter: CompatLimiter[Any]) -> Any:
        if read is None:
            raise AttributeError(advice)
        return read(limiter)

    def assign(limiter: CompatLimiter[Any], value: object) -> None:
        # A subclass's `__init__` may assign it before ours runs, or assign what it passed to ours.
        if "_binding" not in vars(limiter) or (read and read(limiter) == value):
            return
        if not limiter._in_request():
            raise AttributeError(advice)
        _log.error("an assignment was ignored, since %s", advice)

    return property(get, assign)


def _argument(name: str, read: Reader | None = None) -> Any:
    """Those libraries keep each argument in an attribute."""
    return _fixed(f"a limiter's {name} is fixed when it is made; write Limiter({name}=...)", read)


class CompatLimiter(BaseLimiter[App]):
    logger = _log
    _had_init_app = False
    _own: AppState | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_check_request_limit" in vars(cls) and not cls.__module__.startswith("tidegate."):
            raise TypeError(
                f"tidegate would never call {cls.__name__}._check_request_limit; free requests "
                "with @limiter.request_filter, and handle outages with Limiter(on_store_error=...)"
            )

    @property
    def limiter(self) -> Strategy:
        """For code that was written for those libraries. New code uses `current_limits`."""
        return Strategy(self, self._state_for_hits)

    @property
    def storage(self) -> Storage:
        """For code that was written for those libraries."""
        return self.limiter.storage

    _limiter = _fixed(_NO_OTHER_STORE, lambda it: it.limiter)
    _storage = _fixed(_NO_OTHER_STORE, lambda it: it.storage)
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

    def init_app(self, app: App) -> None:
        """Enforces the limits on this app. Each app that a limiter is given has its own budgets."""
        super().init_app(app)
        self._had_init_app = True

    def reset(self) -> None:
        """Forgets all spending and all bans, for every worker."""
        super().reset()
        # Other workers may have used its own state, though this one has not.
        if self._own or (self._sites() and not self._had_init_app):
            state, is_alone = self._own_state(), not self._settings.storage_uri
            others = state.opened_elsewhere(lambda it: is_alone or it.startswith(f"{HITS}:"))
            for limiter in state.opened() + others:
                limiter.reset()

    def _state_for_hits(self) -> AppState:
        return self._present_states("hit")[-1] if self._had_init_app else self._own_state()

    def _own_state(self) -> AppState:
        """For what an app counts by itself. slowapi needs no app for that, and knows no route."""
        with self._binding:
            if self._own is None:
                state = AppState(self, None, source=self._source, instance=self._instance)
                by_path = self._arguments.get("key_style") != "endpoint"
                state.configure(replace(self._settings, key_by_path=by_path))
                self._own = state
            return self._own
