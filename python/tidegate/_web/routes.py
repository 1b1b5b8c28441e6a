"""Which limits apply to a route, and what each is called in the store."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

from tidegate._native import Limiter, _budget_names, _Budgets, _note_former_name
from tidegate._web.app_state import AppState
from tidegate._web.marks import Guard, Mark
from tidegate._web.owner import Owner
from tidegate._web.rules import METHODS, Callback, Rule, Stack, method_of, parse

APPLICATION = "app:all"
# How the names start of what an app counts by itself, as with `limiter.limiter.hit`.
HITS = "hit"
# Views are cheap to make, so a limit keeps only this many.
_MOST_VIEWS = 256
# The end of a route's template that makes no new route: a format suffix, in the syntax of a regular
# expression, REST framework, or another router, and then a slash.
_ENDING = re.compile(
    r"(\\\.\(\?P<format>.*|<drf_format_suffix\w*:\w+>|\.[<{](\w+:)?format(:.*)?[>}])?(/\??)?\$?$"
)


@dataclass(eq=False)
class Route:
    """A framework's route, as the engine sees it."""

    name: str
    # None if it serves any.
    methods: frozenset[str] | None = None
    # The marks on the handler or its class.
    marks: list[Mark] = field(default_factory=list)
    # Those on each enclosing blueprint or router, innermost first.
    groups: list[list[Mark]] = field(default_factory=list)
    # For a class, the marks on the function for each method.
    functions: dict[str, list[Mark]] = field(default_factory=dict)
    # Static files and 404s have no default or application limits, though bans apply.
    free: bool = False
    # The limiters of the mounted apps that it is in, and its name in each.
    mounted: dict[AppState, str] = field(default_factory=dict)
    # See `handler_of`. None if it has no handler that another route could share.
    handler: object = None
    # What the router matches, where that is not its name.
    template: str | None = None
    # Tells its handler's limits from those of other routes that have the same name.
    label: str | None = None

    @functools.cached_property
    def subjects(self) -> tuple[object, object]:
        """What a limit on its handler is one budget for, and what any other limit of its is."""
        url = _ENDING.sub("", self.template or self.name, count=1)
        return self.handler or (self.name,), url

    def all_marks(self) -> Iterator[Mark]:
        for marks in (*self.functions.values(), self.marks, *self.groups):
            yield from marks

    def reachable_marks(self) -> Iterator[Mark]:
        """The marks that apply to some method that it serves."""
        served = [(marks, self.methods) for marks in (self.marks, *self.groups)]
        served += [(marks, frozenset([method])) for method, marks in self.functions.items()]
        for marks, methods in served:
            yield from (mark for mark in marks if not mark.rule or mark.rule.fits(methods))

    def known_methods(self) -> set[str]:
        """The methods that have plans of their own. Clients can make up any number of others."""
        named = (it.rule.methods for it in self.all_marks() if it.rule and it.rule.methods)
        return set(self.methods or METHODS.union(self.functions, *named))

    def plan_method(self, sent: str) -> str:
        method = method_of(sent)
        return method if method in self.known_methods() else "OTHER"


# The first route that was registered for each of `Route.subjects`, and for each rule on one. A
# limit takes the name that it has there, so that it is one budget whichever URL reaches it.
FirstRoutes: TypeAlias = dict[tuple[object, Rule | None], Route]


def first_routes(routes: Iterable[Route]) -> FirstRoutes:
    firsts: FirstRoutes = {}
    for route in routes:
        levels = (*route.functions.values(), route.marks), route.groups
        for subject, level in zip(route.subjects, levels, strict=True):
            for rule in (None, *(mark.rule for marks in level for mark in marks)):
                firsts.setdefault((subject, rule), route)
    return firsts


class BoundRule:
    """A rule on one route of one app."""

    def __init__(self, state: AppState, mark: Mark, name: str, general: bool = False) -> None:
        assert mark.rule
        self.state = state
        self.rule = rule = mark.rule
        self.where = mark.where
        self.guard = mark.guard
        self.name = name
        # Whether it is a default or application limit.
        self.general = general
        key_func = rule.key_func or state.settings.key_func
        is_by_address = key_func and key_func.function is state.owner._dialect.address_func
        # None stands for the client's address.
        self.key_func = None if is_by_address else key_func
        # Whether its keys are of the kind that the limiter bans, beside addresses.
        self.has_limiters_key = bool(self.key_func) and self.key_func == state.settings.key_func
        self.cost: Any = 1 if rule.cost is None else rule.cost
        self.by_path = state.settings.key_by_path and not rule.shared and name != APPLICATION
        self.waits = rule.waits
        others = (rule.limit, rule.cost, rule.exempt_when, rule.scope)
        has_others = any(isinstance(it, Callback) for it in others)
        # Whether the app's code has a say in admitting a request.
        self.has_callbacks = has_others or bool(self.key_func)
        # Whether its charge is known, given the key, and needs nothing more done after that.
        self.needs_only_a_key = not (
            has_others or self.by_path or rule.deduct_when or rule.is_concurrency
        ) and not (self.key_func and state.settings.swallows_errors)
        self._views: dict[Stack, _Budgets] = {}

    @functools.cached_property
    def budgets(self) -> _Budgets:
        return self._describe(self.open())

    @functools.cached_property
    def options(self) -> Rule:
        """The rule as the app is shown it, with the `key_func` that is in force."""
        by_address: Any = self.state.owner._dialect.address_func
        return replace(self.rule, key_func=self.key_func or Callback(by_address, True))

    def open(self) -> Limiter:
        """The limiter of a limit whose rates are fixed."""
        assert isinstance(self.rule.limit, tuple)
        policies = parse(self.rule.limit, self.state.settings.strategy)
        return self.state.limiter(self.name, self.rule, policies)

    def view(self, limit: Any) -> _Budgets:
        """The budgets for what its callable has returned."""
        policies = parse(limit, self.state.settings.strategy)
        if (budgets := self._views.get(policies)) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views = {}
            budgets = self._describe(self.state.view(self.name, self.rule, policies))
            self._views[policies] = budgets
        return budgets

    def _describe(self, limiter: Limiter) -> _Budgets:
        rule, settings = self.rule, self.state.settings
        return _Budgets(
            limiter,
            self.state.bans,
            rule.scope if rule.shared and isinstance(rule.scope, str) else None,
            described=rule.headers and not (rule.dry_run or settings.dry_run),
            headers=settings.headers_enabled,
            blocks=rule.block,
            has_limiters_key=self.has_limiters_key,
        )


class Names:
    """Names the limits of one route.

    A budget is identified by name, algorithm, period and unit. So limits may have the same name as
    long as they differ in one of the others, and no name depends on a number or on unrelated
    limits. Limits that would collide are told apart by their order: `#2`, `#3` and so on.
    """

    def __init__(self, method: str) -> None:
        self._method = method
        self.given: dict[tuple[AppState, Rule], str] = {}
        self._taken: defaultdict[tuple[str, str, bool], list[tuple[object, set[str] | None]]]
        self._taken = defaultdict(list)
        self._counts: defaultdict[tuple[AppState, str], Iterator[int]]
        self._counts = defaultdict(lambda: count(1))

    def bind(self, state: AppState, mark: Mark, base: str, general: bool = False) -> BoundRule:
        rule = mark.rule
        assert rule
        method = f":{self._method}" if rule.per_method else ""
        if rule.shared:
            stem = former = f"shared:{_scope_name(rule)}"
        else:
            # Release 0.1 numbered all of a route's limits in one sequence.
            former = _numbered(base, next(self._counts[state, base]))
            stem = base + (f":{_scope_name(rule)}" if rule.scope else "")
            stem += f"[{','.join(sorted(rule.methods))}]" if rule.methods else ""
            # What a callable will return is not known, so it could collide with any fixed limit.
            stem += ":dynamic" if isinstance(rule.limit, Callback) else ""
            stem += "" if rule.block else ":soft"
        stem += ":concurrent" if rule.is_concurrency else ""
        name = self.given[state, rule] = self._first_free(state, rule, stem, method)
        if name != former + method and state.settings.storage_uri:
            _note_former_name(state.uri, *map(state.stored_name, (name, former + method)))
        return BoundRule(state, mark, name, general)

    def _first_free(self, state: AppState, rule: Rule, stem: str, method: str) -> str:
        limit: object = rule.limit
        budgets = None
        if isinstance(limit, tuple):
            limit = policies = parse(limit, state.settings.strategy)
            budgets = set(_budget_names(policies))
        for number in count(1):
            name = _numbered(stem, number) + method
            # The store keeps a dry run apart by itself.
            taken = self._taken[state.uri, state.stored_name(name), rule.dry_run]
            # One shared limit may reach a route twice, as through the route and its group.
            if (rule.shared and any(limit == other for other, _ in taken)) or all(
                budgets and others and budgets.isdisjoint(others) for _, others in taken
            ):
                break
        taken.append((limit, budgets))
        return name


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}#{number}"


def _scope_name(rule: Rule) -> str:
    """What a callable scope returns goes into the key, so the name has only the callable's."""
    if isinstance(rule.scope, Callback):
        return str(getattr(rule.scope.function, "__qualname__", "scope"))
    return str(rule.scope)


@dataclass
class RouteLimits:
    """What applies to one method of a route."""

    limits: list[BoundRule] = field(default_factory=list)
    # The limiters whose bans apply.
    banning: list[AppState] = field(default_factory=list)


def resolve(
    route: Route,
    method: str,
    states: Sequence[AppState],
    firsts: FirstRoutes,
    disabled_too: bool = False,
) -> RouteLimits:
    found, names = RouteLimits(), Names(method)
    for state in states:
        limits, exempt = _limits_of(state, route, method, names)
        if state.enabled or disabled_too:
            found.limits += limits
            if not exempt and not state.settings.dry_run:
                found.banning.append(state)

    handler, url = route.subjects
    for limit in found.limits:
        keys = [(url, None)] if limit.general else [(handler, limit.rule), (url, limit.rule)]
        first = next((firsts[it] for it in keys if it in firsts), route)
        if first.name != route.name and not (limit.by_path or limit.rule.shared):
            names = Names(method)
            for state in states:
                _limits_of(state, first, method, names)
            limit.name = names.given.get((limit.state, limit.rule), limit.name)
    return found


def _limits_of(
    state: AppState, route: Route, method: str, names: Names
) -> tuple[list[BoundRule], bool]:
    """One limiter's limits, and whether the route is exempt from it.

    Limits that do not apply are named too, so that a name is the same for every method.
    """
    owner, settings = state.owner, state.settings
    name = route.mounted.get(state, route.name)
    levels = [(route.functions.get(method, []), f"{name} {method}", False)]
    levels += [(route.marks, f"{name}:{route.label}" if route.label else name, False)]
    levels += [(marks, name, True) for marks in route.groups]

    limits: list[BoundRule] = []
    replaced = exempt = False
    for marks, base, is_group in levels:
        own = [mark for mark in marks if mark.owner is owner]
        level = [names.bind(state, mark, base) for mark in own if mark.rule]
        level = [it for it in level if it.rule.applies_to(method)]
        if not exempt:
            level = [it for it in level if not replaced or _is_never_replaced(it.rule, is_group)]
            limits += level
            replaced = replaced or any(it.rule.replaces_outer_limits for it in level)
        exempt = exempt or any(not mark.rule for mark in own)

    def bind(rules: list[Rule], base: str, where: str) -> list[BoundRule]:
        return [names.bind(state, Mark(owner, it, where), base, general=True) for it in rules]

    defaults = bind(settings.default_limits, name, "a default limit")
    application = bind(settings.application_limits, APPLICATION, "an application limit")
    # As in slowapi, a limiter that was given no app reaches only the routes that it decorates.
    if not (exempt or route.free) and (state.attached or limits):
        limits += ([] if replaced else defaults) + (application if state.attached else [])
    return limits, exempt


def _is_never_replaced(rule: Rule, on_group: bool) -> bool:
    return rule.is_concurrency or (on_group and rule.shared)


def bind_helper(
    route: Route,
    method: str,
    guard: Guard,
    state_of: Callable[[Owner], AppState],
    firsts: FirstRoutes,
) -> list[BoundRule]:
    """The limits of a guard that is not the route's own: a helper's, or a `with` block's."""
    first, names, limits = firsts.get((route.subjects[0], None), route), Names(method), []

    def bind(mark: Mark) -> BoundRule:
        state = state_of(mark.owner)
        named = route if state.settings.key_by_path else first
        return names.bind(state, mark, f"{named.mounted.get(state, named.name)}:{guard.label}")

    # One function may have several guards. Each numbers them from the innermost, so all agree.
    for each in (*reversed(guard.inner), guard):
        limits = [bind(mark) for mark in each.marks]
    limits = [it for it in limits if it.rule.applies_to(method)]
    return [it for it in limits if it.state.enabled]
