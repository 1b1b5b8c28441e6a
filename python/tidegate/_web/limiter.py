"""The `Limiter` of every framework, less its hooks."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from tidegate._native import Limiter
from tidegate._sharing import app_store
from tidegate._types import Cost, Key, Seconds
from tidegate._web import bans
from tidegate._web.app_state import AppState
from tidegate._web.decorators import Declaration
from tidegate._web.marks import Mark, note_change, put_mark
from tidegate._web.request import RequestContext
from tidegate._web.results import RequestLimit
from tidegate._web.routes import APPLICATION, resolve
from tidegate._web.rules import (
    Callback,
    ConcurrencyOptions,
    KeyCallback,
    Limits,
    Options,
    declare,
    declare_concurrency,
    flag,
)
from tidegate._web.settings import Arguments, Settings
from tidegate._web.site import UNROUTED, Site, Unplaced

if TYPE_CHECKING:
    from typing_extensions import Unpack

App = TypeVar("App")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# How many limiters each function of each file has made.
_made_in: defaultdict[tuple[str, str], Iterator[int]] = defaultdict(itertools.count)


class BaseLimiter(ABC, Generic[App]):
    # The present request's context, which the framework's hook sets.
    _current: ClassVar[ContextVar[RequestContext | None]]
    # Whether requests are ASGI scopes rather than WSGI environs.
    _asgi = False
    # What callbacks may take.
    _argument: str | None = "request"
    # Whether the wrapper of a generator function must be one too.
    _keeps_generators: ClassVar[bool] = False

    def __init__(
        self,
        key_func: KeyCallback | None = None,
        *,
        app: App | None = None,
        **arguments: Unpack[Arguments],
    ) -> None:
        if app is None and self._is_app(key_func):
            raise TypeError("the first argument is key_func; pass the app as app=app")
        self._configure({**arguments, "key_func": key_func})
        self._filters: list[Callback] = []
        self._scopes: set[str] = set()
        self._unplaced = Unplaced()
        # Each app keeps its own state alive.
        self._states: weakref.WeakKeyDictionary[AppState, None] = weakref.WeakKeyDictionary()
        # Apps are kept until their routes have been looked at, since limits may be theirs alone.
        self._unreported: list[Site] = []
        self._was_given_an_app = False
        code = calling_frame().f_code
        number = next(_made_in[code.co_filename, code.co_name])
        self._source, self._instance = code.co_filename, f"{code.co_name}:{number}"
        self._apps_met = itertools.count()
        self._binding = threading.RLock()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: App) -> None:
        """Enforces the limits on this app. Each app that a limiter is given has its own budgets."""
        site = self._site_of(app)
        if not ((state := site.states.get(self)) and state.attached):
            self._attach(state or self._bind(site))
            self._install(site)

    @property
    def enabled(self) -> bool:
        """Whether limits are enforced, in this process. It can be assigned at any time."""
        return next((state.enabled for state in self._newest_first()), self._enabled)

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        states = self._states_in_order()
        self._enabled = flag("enabled", enabled)
        for state in states:
            state.enabled = self._enabled
        note_change()

    @property
    def storage_uri(self) -> str | None:
        """The store of the newest app. Before `init_app`, the one that was given, if any."""
        uris = (state.uri for state in self._newest_first())
        return next(uris, self._settings.storage_uri or None)

    def limit(
        self,
        limit_value: Limits,
        key_func: KeyCallback | None = None,
        *,
        scope: str | Callable[..., str] | None = None,
        **options: Unpack[Options],
    ) -> Declaration:
        """Limits a function, a `with` block, or each route of a class or group.

        @limiter.limit("5/minute", methods=["POST"])
        """
        given = {**options, "key_func": key_func, "scope": scope}
        return Declaration(self, lambda: declare(self, limit_value, given), calling_frame())

    def shared_limit(
        self,
        limit_value: Limits,
        scope: str | Callable[..., str],
        key_func: KeyCallback | None = None,
        **options: Unpack[Options],
    ) -> Declaration:
        """Like `limit`, but all routes with this scope spend from the same budgets."""
        given = {**options, "key_func": key_func, "scope": scope}
        self._scopes.add(f"shared:{getattr(scope, '__qualname__', scope)}")
        return Declaration(self, lambda: declare(self, limit_value, given, True), calling_frame())

    def concurrent(
        self,
        count: int,
        key_func: KeyCallback | None = None,
        *,
        scope: str | None = None,
        **options: Unpack[ConcurrencyOptions],
    ) -> Declaration:
        """Lets each key have `count` requests in progress, until their bodies have been sent.

        Routes with the same `scope` share the places.
        """
        given = {**options, "key_func": key_func, "scope": scope}
        return Declaration(self, lambda: declare_concurrency(self, count, given), calling_frame())

    def exempt(self, target: T) -> T:
        """Frees a handler, class or group from bans and from the limits further out."""
        holder, name, _ = self._describe(target)
        if put_mark(holder, Mark(self, None, name)):
            note_change()
        return target

    def request_filter(self, function: F) -> F:
        """Frees a request from every limit and ban if `function` returns true for it."""
        self._filters.append(Callback.of("a request filter", function, self._argument))
        note_change()
        return function

    @property
    def current_limits(self) -> list[RequestLimit]:
        """The limits that the present request has been checked against so far."""
        context = self._context()
        return context.limits() if context else []

    @property
    def current_limit(self) -> RequestLimit | None:
        """The limit that the headers describe: the longest refusal, or else the least remaining."""
        context = self._context()
        limits = reversed(context.limits(only_described=True) if context else [])
        return max(limits, key=lambda x: (x.retry_after, -x.remaining, x.reset_after), default=None)

    def settle(self, cost: Cost) -> None:
        """States the present request's true cost.

        A mapping goes to the limits that count its units. A number goes to the limits that were
        declared with a `cost` or, if none was, to all.
        """
        if context := self._context():
            context.settle(self, cost)
        elif self.enabled:
            _warn_of_stray_settle()

    def ban(self, key: bans.Client, duration: Seconds | str) -> None:
        """Refuses an address, or a key of `key_func`, on every route that is not exempt."""
        for state in self._present_states("ban"):
            state.bans.add(key, duration)

    def unban(self, key: bans.Client) -> None:
        """Ends a ban, and forgets the refusals that counted towards it."""
        for state in self._present_states("unban"):
            bans.unban(state.bans.limiter, key)

    def top_refused(self, count: int = 10) -> list[tuple[Key, int]]:
        """The keys that were refused most often, over all limits and workers, with their counts."""
        totals: Counter[Key] = Counter()
        for state in self._present_states():
            limiters = self._all_limiters(state)
            # Limits of one name have one list, except in private memory.
            for limiter in {it.name if state.is_shared else it: it for it in limiters}.values():
                totals.update(dict(limiter.top_refused(max(count, 100))))
        return totals.most_common(count)

    def limiters(self) -> list[Limiter]:
        """The core limiter of each limit.

        Of the limits of callables and helpers, it has those that this process has used.
        """
        return [it for state in self._states_in_order() for it in self._open_all(state)]

    def reset(self) -> None:
        """Forgets all spending and all bans, for every worker."""
        for state in self._states_in_order():
            for limiter in (*self._all_limiters(state), state.bans.limiter):
                limiter.reset()

    # What an adapter supplies.

    @abstractmethod
    def _site_of(self, app: App) -> Site:
        """The app's site, which is made if it has none."""

    @abstractmethod
    def _install(self, site: Site) -> None:
        """Hooks into the app."""

    @abstractmethod
    def _find_context(self, arguments: Sequence[object]) -> RequestContext | None:
        """The context of a request that no hook surrounds, given a guarded call's arguments."""

    def _is_app(self, value: object) -> bool:
        return False

    def _is_client_key(self, key_func: Callback | None) -> bool:
        """Whether it is the framework's `get_remote_address`."""
        return False

    def _group(self, target: Any) -> tuple[object, str] | None:
        """For a group of routes, the object that takes its marks, and its name."""
        return None

    def _advice(self, name: str) -> str | None:
        """What replaces an argument or option of the library that users come from."""
        return None

    def _check_outside_request(self, where: str, arguments: Sequence[object]) -> None:
        """Raises if a guarded call that shows no request might nevertheless be serving one."""

    def _apply_settings(self, state: AppState) -> None:
        state.configure(self._settings)

    # What the engine uses.

    def _configure(self, arguments: dict[str, Any]) -> None:
        self._settings = Settings.of(self, arguments)
        self._arguments = arguments
        enabled = arguments.get("enabled")
        self._enabled = enabled is None or flag("enabled", enabled)

    def _bind(self, site: Site, **identity: Any) -> AppState:
        def open_store(settings: Settings) -> object:
            size = settings.core["max_memory"]
            if settings.core["clock"]:
                # No other process has this clock, so none may join.
                identity["instance"] = os.urandom(16).hex()
            return app_store(site.app, max_memory=size, key_prefix=settings.key_prefix, **identity)

        state = AppState(self, site, open_store)
        self._apply_settings(state)
        site.states[self], self._states[state] = state, None
        return state

    def _bind_on_request(self, site: Site, attaching: bool = False) -> AppState:
        """The state on an app that is serving already.

        Workers may get here in any order, so the store is named after the code that made this
        limiter.
        """
        with self._binding:
            if (state := site.states.get(self)) is None:
                instance = f"{self._instance}:{next(self._apps_met)}"
                state = self._bind(site, source=self._source, instance=instance)
                general = state.settings.default_limits or state.settings.application_limits
                if general and state.enabled and not attaching:
                    site.warn_unattached(self)
            return state

    def _attach(self, state: AppState) -> None:
        state.attached = self._was_given_an_app = True
        self._unreported.append(state.site)
        note_change()

    def _report_unplaced(self) -> None:
        if self._unplaced:
            self._unplaced.report([state.site for state in self._states_in_order()])
        self._unreported.clear()

    def _method_to_guard(self, target: object) -> Callable[..., Any] | None:
        """For a class whose limits must wait for one of its methods, that method."""
        return None

    def _describe(self, target: Any) -> tuple[object, str, bool]:
        """The object that takes a target's marks, its name, and whether it can be wrapped."""
        if group := self._group(target):
            return *group, False
        target = target.__func__ if isinstance(target, staticmethod | classmethod) else target
        if not callable(target):
            raise TypeError(
                f"a {type(target).__name__} is not a handler or a group of routes; to share "
                "one budget, put the same shared_limit on each handler"
            )
        inner = target.func if isinstance(target, functools.partial) else target
        named = inner if hasattr(inner, "__qualname__") else type(inner)
        return target, f"{named.__module__}.{named.__qualname__}", not isinstance(target, type)

    def _context(self) -> RequestContext | None:
        return self._current.get() or self._find_context(())

    def _in_request(self) -> bool:
        return self._current.get() is not None

    def _may_be_enabled(self) -> bool:
        return self._enabled or any(state.enabled for state in self._states_in_order())

    def _states_in_order(self) -> list[AppState]:
        return [state for ref in self._states.keyrefs() if (state := ref())]

    def _newest_first(self) -> list[AppState]:
        return self._states_in_order()[::-1]

    def _present_states(self, needed_by: str | None = None) -> list[AppState]:
        """The state on the present request's app or, outside a request, on every app."""
        context = self._context()
        state = context and context.site.states.get(self)
        states = [state] if state else self._states_in_order()
        if needed_by and not states:
            raise RuntimeError(f"{needed_by} needs an app; call limiter.init_app(app) first")
        return states

    def _open_all(self, state: AppState) -> list[Limiter]:
        site = state.site
        for route in site.routes():
            for method in sorted(route.known_methods()):
                for limit in resolve(route, method, site.states_for(route), True).limits:
                    if limit.state is state and isinstance(limit.rule.limit, tuple):
                        _ = limit.budgets
        return state.opened()

    def _all_limiters(self, state: AppState) -> list[Limiter]:
        """Those of `limiters()`, and those that only other workers have used.

        Other apps may use the same store, so a limit is this app's if its name starts like one.
        """
        names = [route.name for route in state.site.routes()]
        names += [APPLICATION, UNROUTED, *self._scopes]
        ours = re.compile(f"({'|'.join(map(re.escape, names))})($|[:#[ ])")
        opened = self._open_all(state)
        return opened + state.opened_elsewhere(lambda name: bool(ours.match(name)))


@functools.cache
def _warn_of_stray_settle() -> None:
    logging.getLogger("tidegate").warning(
        "limiter.settle was called outside a request, and changed nothing; in Flask, a streamed "
        "body needs stream_with_context"
    )


def calling_frame() -> FrameType:
    """The frame that called into this package."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tidegate."):
        frame = frame.f_back
    return frame
