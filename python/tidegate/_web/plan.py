"""The points in a request at which its limits are decided, worked out once for each route."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tidegate._native import _FixedCharges
from tidegate._web import bans
from tidegate._web.app_state import AppState
from tidegate._web.routes import BoundRule, Route, bind_helper, resolve
from tidegate._web.rules import Rule

if TYPE_CHECKING:
    from tidegate._web.decorators import Guard
    from tidegate._web.site import Site

# Bounds the cache where a handler declares a new limit in every request.
_MOST_CACHED_GUARDS = 64


class LimitGroup:
    """Limits that are decided together, all or nothing."""

    def __init__(
        self,
        limits: Sequence[BoundRule],
        banning: Sequence[AppState],
        *,
        joined: bool = False,
        repeats: bool = False,
    ) -> None:
        self.limits = limits
        self.banning = banning
        # Whether none of the app's code runs between the previous group and this one. If so, a
        # refusal here refunds that group too.
        self.joined = joined
        # Whether it charges each time it is reached, as a helper's limit does. Otherwise a request
        # pays a budget once.
        self.repeats = repeats
        self.has_filters = any(it.owner._filters for it in (*banning, *(x.state for x in limits)))
        self.key_funcs: list[tuple[Any, bool]] = []
        if any(it.key_func for it in limits):
            calls = (it.key_func for it in limits)
            self.key_funcs = [(it and it.function, bool(it and it.takes_argument)) for it in calls]
        # Set if one native call can decide the group, given what `key_funcs` return.
        self.fixed = self._fix()
        # The same, if there are no key functions. Flask's and FastAPI's hooks then make that call
        # themselves, since `RequestContext.begin` would add a twentieth to their time.
        self.keyless = None if self.key_funcs else self.fixed

    def _fix(self) -> _FixedCharges | None:
        if (self.limits and self.has_filters) or not all(it.is_fixed for it in self.limits):
            return None
        ban_limiters = [state.bans.limiter for state in self.banning]
        if any(it._remote for it in (*ban_limiters, *(x.budgets.limiter for x in self.limits))):
            return None
        charges: list[Any] = [
            (it.state.settings.clients, it.budgets, 1 if it.rule.cost is None else it.rule.cost)
            for it in self.limits
        ]
        automatic = any(state.bans.automatic for state in self.banning)
        return _FixedCharges(charges, ban_limiters, bans.MARKER, automatic, self.repeats)


class Plan:
    """When the limits of one method of a route are decided.

    Each limit starts out waiting for its guard. The adapter then moves some to points of its own.
    """

    def __init__(self, site: Site, route: Route, method: str) -> None:
        self.route = route
        self.method = method
        self._site = site
        found = resolve(route, method, site.states_for(route))
        self.limits, self.banning = found.limits, found.banning
        # Decided as soon as the route is known or, in Flask, after the `before_request` functions.
        self.entry: LimitGroup | None = None
        # Other groups, under whatever keys the adapter gives them.
        self.points: dict[object, LimitGroup | None] = {}
        # The guards that have nothing left to decide.
        self.decided: tuple[Guard, ...] = ()
        self._own_rules = {mark.rule for mark in route.all_marks()}
        self._waiting: dict[Rule | None, BoundRule] = {x.rule: x for x in self.limits if x.guard}
        # The guard that no code of the app's precedes, after `entry`.
        self.joined_guard: Guard | None = None
        self._unguarded: list[BoundRule] = []
        # What `group_for` has returned, by `Guard.key`.
        self.guarded: dict[object, LimitGroup | None] = {}

    def take(self, wanted: Callable[[BoundRule], object], **options: bool) -> LimitGroup | None:
        """A group of the wanted limits, which their guards will then skip."""
        limits = [it for it in self.limits if wanted(it)]
        for it in limits:
            if it.guard:
                self._waiting.pop(it.rule, None)
        guards = dict.fromkeys(mark.guard for mark in self.route.all_marks() if mark.guard)
        self.decided = tuple(
            guard for guard in guards if not any(it.rule in self._waiting for it in guard.marks)
        )
        return self.group(limits, **options)

    def group(self, limits: Sequence[BoundRule], **options: bool) -> LimitGroup | None:
        return LimitGroup(limits, self.banning, **options) if limits or self.banning else None

    def leave_to_guards(self) -> None:
        """For a request that no hook has seen: its guards decide the limits that have none."""
        self._unguarded = [it for it in self.limits if not it.guard]

    def waiting(self) -> Iterable[BoundRule]:
        return self._waiting.values()

    def owns(self, guard: Guard) -> bool:
        """Whether the guard is on the route's handler, rather than on something that it calls."""
        return all(mark.rule in self._own_rules for mark in guard.marks)

    def group_for(self, guard: Guard) -> LimitGroup | None:
        try:
            return self.guarded[guard.key]
        except KeyError:
            pass
        limits = [self._waiting[it.rule] for it in guard.marks if it.rule in self._waiting]
        repeats = not self.owns(guard)
        if repeats:
            found = bind_helper(self.route, self.method, guard, self._state_of)
            limits += [it for it in found if it.rule not in self._own_rules]
        else:
            # A request pays each budget once, so it does no harm that every guard has these.
            limits += self._unguarded
        joined = guard is self.joined_guard
        group = self.group(limits, joined=joined, repeats=repeats) if limits else None
        if len(self.guarded) >= _MOST_CACHED_GUARDS:
            self.guarded = {}
        self.guarded[guard.key] = group
        return group

    def _state_of(self, owner: Any) -> AppState:
        return self._site.state_of(owner, self.route)


def is_preflight(header: Callable[[str], str | None]) -> bool:
    """Whether an OPTIONS request is one. It is free, so it must carry no guess at a password."""
    return (
        header("Access-Control-Request-Method") is not None
        and header("Content-Length") in (None, "", "0")
        and not any(map(header, ("Transfer-Encoding", "Authorization", "Cookie")))
    )
