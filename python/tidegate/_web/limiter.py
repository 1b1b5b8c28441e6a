"""The `Limiter` of every framework, less its hooks."""

from __future__ import annotations

import functools
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tidegate._native import Limiter
from tidegate._types import Cost, Key, Seconds
from tidegate._web import bans
from tidegate._web.app_state import AppState
from tidegate._web.decorators import Declarer
from tidegate._web.marks import note_change
from tidegate._web.request import RequestContext
from tidegate._web.results import RequestLimit
from tidegate._web.routes import APPLICATION, HITS, first_routes, resolve
from tidegate._web.rules import Callback, KeyCallback, flag
from tidegate._web.settings import Arguments
from tidegate._web.site import UNROUTED, Site, sites_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

App = TypeVar("App")
F = TypeVar("F", bound=Callable[..., Any])


class BaseLimiter(Declarer, Generic[App]):
    _lacks_enabled = False

    def __init__(
        self,
        key_func: KeyCallback | None = None,
        *,
        app: App | None = None,
        **arguments: Unpack[Arguments],
    ) -> None:
        if app is None and self._is_app(key_func):
            raise TypeError("the first argument is key_func; pass the app as app=app")
        super().__init__({**arguments, "key_func": key_func})
        # Flask's `current_app` is false while there is no app.
        if app:
            self.init_app(app)

    def init_app(self, app: App) -> None:
        """Enforces the limits on this app. Each app that a limiter is given has its own budgets."""
        site = self._site_of(app)
        if not ((state := site.states.get(self)) and state.attached):
            site.attach(state or site.bind(self))
            self._install(site)

    @property
    def enabled(self) -> bool:
        """Whether limits are enforced, in this process. It can be assigned at any time."""
        if self._lacks_enabled:
            raise AttributeError("enabled was deleted")
        return next((state.enabled for state in reversed(self._states())), self._enabled)

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        states = self._states()
        self._enabled, self._lacks_enabled = flag("enabled", enabled), False
        for state in states:
            state.enabled = self._enabled
        note_change()

    @enabled.deleter
    def enabled(self) -> None:
        """`mock.patch` ends by deleting it, and assigns the old value only if it is then gone."""
        self._lacks_enabled = True

    @property
    def storage_uri(self) -> str | None:
        """The store of the newest app. Before `init_app`, the one that was given, if any."""
        uris = (state.uri for state in reversed(self._states()))
        return next(uris, self._settings.storage_uri or None)

    def request_filter(self, function: F) -> F:
        """Frees a request from every limit and ban if `function` returns true for it."""
        self._filters.append(Callback.of("a request filter", function, self._dialect.argument))
        note_change()
        return function

    @property
    def current_limits(self) -> list[RequestLimit]:
        """The limits that the present request has been checked against, shortest period first."""
        context = self._context()
        return sorted(context.limits(), key=lambda it: it.limit.get_expiry()) if context else []

    @property
    def current_limit(self) -> RequestLimit | None:
        """The limit that the headers describe: the longest refusal, or else the least remaining."""
        context = self._context()
        return context.current_limit() if context else None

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
        key, states = bans.as_key(key), self._present_states("ban")
        advice = "call pause(seconds, key) on the limits in limiter.limiters()"
        for settings in (state.settings for state in states):
            bans.check_can_match(key, settings.clients, settings.key_func is not None, advice)
        for state in states:
            state.bans.add(key, duration)

    def unban(self, key: bans.Client) -> None:
        """Ends a ban, and forgets the refusals that counted towards it."""
        for state in self._present_states("unban"):
            state.bans.remove(bans.as_key(key))

    def top_refused(self, count: int = 10) -> list[tuple[Key, int]]:
        """The keys that were refused most often, over all limits and workers, with their counts."""
        totals: Counter[Key] = Counter()
        for site in self._present_sites():
            state, limiters = site.states[self], self._all_limiters(site)
            # Limits of one name have one list, except in private memory.
            for limiter in {it.name if state.is_shared else it: it for it in limiters}.values():
                totals.update(dict(limiter.top_refused(max(count, 100))))
        return totals.most_common(count)

    def limiters(self) -> list[Limiter]:
        """The core limiter of each limit.

        A callable's is there once any worker has used it, and a helper's once this process has.
        """
        return [it for site in self._sites() for it in self._open_all(site, ask_store=True)]

    def reset(self) -> None:
        """Forgets all spending and all bans, for every worker."""
        for site in self._sites():
            for limiter in (*self._all_limiters(site), site.states[self].bans.limiter):
                limiter.reset()

    # What an adapter supplies.

    @abstractmethod
    def _site_of(self, app: App) -> Site:
        """The app's site, which is made if it has none."""

    @abstractmethod
    def _install(self, site: Site) -> None:
        """Hooks into the app."""

    def _is_app(self, value: object) -> bool:
        return False

    def _sites(self) -> list[Site]:
        return sites_of(self)

    # What the engine uses.

    def _context(self) -> RequestContext | None:
        return self._current.get() or self._find_context(())

    def _may_be_enabled(self) -> bool:
        return self._enabled or any(state.enabled for state in self._states())

    def _states(self) -> list[AppState]:
        """Oldest first."""
        return [site.states[self] for site in self._sites()]

    def _present_sites(self) -> list[Site]:
        """The present request's app or, outside a request, every app."""
        context = self._context()
        return [context.site] if context and self in context.site.states else self._sites()

    def _present_states(self, needed_by: str) -> list[AppState]:
        if not (sites := self._present_sites()):
            raise RuntimeError(f"{needed_by} needs an app; call limiter.init_app(app) first")
        return [site.states[self] for site in sites]

    def _known_limiters(self) -> list[Limiter]:
        """Those of `limiters()` that are known without listing the store."""
        return [it for site in self._sites() for it in self._open_all(site)]

    def _open_all(self, site: Site, ask_store: bool = False) -> list[Limiter]:
        state, routes = site.states[self], list(site.routes())
        firsts, callables = first_routes(routes), {}
        for route in routes:
            for method in sorted(route.known_methods()):
                limits = resolve(route, method, site.states_for(route), firsts, True).limits
                for limit in (it for it in limits if it.state is state):
                    if isinstance(limit.rule.limit, tuple):
                        limit.open()
                    elif isinstance(limit.rule.limit, Callback):
                        callables[limit.name] = limit.rule
        if ask_store:
            state.open_callables(callables)
        return state.opened()

    def _all_limiters(self, site: Site) -> list[Limiter]:
        """Those of `limiters()`, and all that only other workers have used.

        Other apps may use the same store, so a limit is this app's if its name starts like one.
        """
        names = [route.name for route in site.routes()]
        names += [APPLICATION, HITS, UNROUTED, *self._scopes]
        ours = re.compile(f"({'|'.join(map(re.escape, names))})($|[:#[ ])")
        opened = self._open_all(site)
        return opened + site.states[self].opened_elsewhere(lambda name: bool(ours.match(name)))


@functools.cache
def _warn_of_stray_settle() -> None:
    logging.getLogger("tidegate").warning(
        "limiter.settle was called outside a request, and changed nothing; in Flask, a streamed "
        "body needs stream_with_context"
    )
