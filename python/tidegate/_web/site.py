"""One app, with all of the limiters on it. Each adapter subclasses `Site` for its framework."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from tidegate._native import _Clients
from tidegate._web.app_state import AppState
from tidegate._web.marks import CHANGES, layers, note_change
from tidegate._web.owner import Owner
from tidegate._web.plan import Plan
from tidegate._web.routes import FirstRoutes, Route, first_routes

# Where a request's context is kept in its environ or scope.
CONTEXT = "tidegate"
# The name of the route of a request that matches none.
UNROUTED = "(no route)"

_log = logging.getLogger("tidegate")
# Each limiter's sites, oldest first. Only its app keeps a site alive.
_sites: WeakKeyDictionary[Owner, WeakKeyDictionary[Site, None]] = WeakKeyDictionary()


class Site(ABC):
    def __init__(self, app: Any) -> None:
        self.app = app
        self.states: dict[Owner, AppState] = {}
        # By target and then by method. A hook may read it directly, if `version` is current.
        self.plans: dict[Any, Any] = {}
        # The `CHANGES.count` that the plans were made under.
        self.version = -1
        self._firsts: FirstRoutes | None = None
        self._warned: set[Owner] = set()

    @abstractmethod
    def routes(self) -> Iterable[Route]:
        """In the order in which they were registered."""

    @abstractmethod
    def handlers(self) -> Iterable[object]:
        """The functions that the framework calls during requests."""

    @abstractmethod
    def route_of(self, target: Any, method: str) -> Route:
        """A target is whatever the adapter knows a request's route by. It is hashable."""

    @abstractmethod
    def arrange(self, plan: Plan, target: Any) -> None:
        """Moves limits from their guards to the adapter's hooks."""

    def configure(self, state: AppState) -> None:
        state.configure(state.owner._settings)

    def plan(self, target: Any, method: str, hooked: bool = True) -> Plan:
        """`hooked` is false for a request that reaches a guard before any hook has seen it."""
        if self.version != CHANGES.count:
            self.refresh()
        key = target if hooked else (target, "no hooks")
        try:
            return self.plans[key][method]  # type: ignore[no-any-return]
        except KeyError:
            pass
        if (firsts := self._firsts) is None:
            firsts = self._firsts = first_routes(self.routes())
        plans, route = self.plans, self.route_of(target, method)
        states, state_of = self.states_for(route), functools.partial(self.state_of, route=route)
        plan = Plan(route, route.plan_method(method), states, state_of, firsts)
        if hooked:
            self.arrange(plan, target)
        else:
            plan.leave_to_guards()
        if plan.method != "OTHER":
            plans.setdefault(key, {})[method.upper()] = plan
        return plan

    def refresh(self) -> None:
        """Drops the plans, and logs limits that have reached no route."""
        version = CHANGES.count
        self.plans, self._firsts = {}, None
        for state in list(self.states.values()):
            if state.enabled and state.attached:
                _report_unplaced(state.owner)
        self.version = version

    def bind(self, owner: Owner, **identity: Any) -> AppState:
        """Gives a limiter a state on this app, in place of any that it has."""
        state = AppState(owner, self.app, **identity)
        self.configure(state)
        self.states[owner] = state
        _sites.setdefault(owner, WeakKeyDictionary())[self] = None
        return state

    def bind_on_request(self, owner: Owner, attaching: bool = False) -> AppState:
        """A limiter's state on an app that is serving already.

        Workers may get here in any order, so the store is named after the limiter's maker.
        """
        with owner._binding:
            if (state := self.states.get(owner)) is None:
                instance = f"{owner._instance}:{next(owner._apps_met)}"
                state = self.bind(owner, source=owner._source, instance=instance)
                if state.settings.has_general_limits and state.enabled and not attaching:
                    self.warn_unattached(owner)
            return state

    def attach(self, state: AppState) -> None:
        """Makes a limiter's default and application limits and bans apply to every route."""
        state.attached = state.owner._was_given_an_app = True
        state.owner._unreported.append(self)
        note_change()

    def states_for(self, route: Route) -> list[AppState]:
        """Each limiter that has a say on the route."""
        owners = [it.owner for it in (*self.states.values(), *route.mounted) if it.attached]
        owners += [mark.owner for mark in route.all_marks() if mark.rule]
        return [self.state_of(owner, route) for owner in dict.fromkeys(owners)]

    def state_of(self, owner: Owner, route: Route) -> AppState:
        """Where a limiter was given both an app and one mounted in it, the outer one counts."""
        states = (self.states.get(owner), *route.mounted)
        attached = (it for it in states if it and it.owner is owner and it.attached)
        return next(attached, None) or self.bind_on_request(owner)

    def clients(self) -> _Clients | None:
        """How `get_remote_address` finds the client: as the newest limiter does."""
        states = sorted(self.states.values(), key=lambda state: state.attached)
        return states[-1].settings.clients if states else None

    def warn_unattached(self, owner: Owner) -> None:
        """Called when a limiter that has default or application limits was not given this app."""
        if owner not in self._warned:
            self._warned.add(owner)
            _log.warning(
                "a limiter that was not given this app enforces only its decorators there, so its "
                "default_limits and application_limits do nothing. Remove them or, if they are "
                "meant for the app's other routes, call limiter.init_app(app)"
            )


def sites_of(owner: Owner) -> list[Site]:
    """Oldest first."""
    references = _sites[owner].keyrefs() if owner in _sites else []
    return [site for reference in references if (site := reference())]


def _report_unplaced(owner: Owner) -> None:
    """Logs each limit once, unless a route has it or a handler refers to its function."""
    used: set[str] = set()
    routed = set()
    for site in sites_of(owner) if owner._unplaced else ():
        for route in site.routes():
            routed |= {(mark.rule, mark.where) for mark in route.all_marks()}
            for mark in route.reachable_marks():
                owner._unplaced.pop((mark.rule, mark.where), None)
        for handler in site.handlers():
            for layer in layers(handler):
                if code := getattr(layer, "__code__", None):
                    used.update([code.co_name], code.co_names, code.co_freevars)
    unplaced, owner._unplaced, owner._unreported = owner._unplaced, {}, []
    for key, (where, function) in unplaced.items():
        if key in routed:
            _log.warning("%s reaches no route that serves all of its methods", where)
        elif function not in used:
            advice = "; it applies only if a request calls that function" if function else ""
            _log.warning("%s reaches no route%s", where, advice)
