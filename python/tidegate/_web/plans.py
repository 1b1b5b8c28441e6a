"""Which limits a request to a route meets, worked out once for each method."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from tidegate._native import _Budgets, _FixedCharges
from tidegate._web.binding import Binding
from tidegate._web.rules import METHODS, Callback, Mark, Rule, Stack, method_of


@dataclass
class Route:
    """A framework's route, with its marks in levels from the handler outwards."""

    name: str
    # None if it serves any.
    methods: frozenset[str] | None
    levels: list[list[Mark]]
    # For a class, the marks on the function for each method. They are the innermost level.
    functions: dict[str, list[Mark]] = field(default_factory=dict)

    def marks(self) -> Iterator[Mark]:
        """The marks that a request to it can meet."""
        served = [(level, self.methods) for level in self.levels]
        served += [(marks, frozenset([method])) for method, marks in self.functions.items()]
        for marks, methods in served:
            yield from (mark for mark in marks if not mark.rule or mark.rule.fits(methods))


class Meter:
    """A rule, with the name that it has on one route."""

    def __init__(self, binding: Binding, rule: Rule, name: str, where: str) -> None:
        self.binding = binding
        self.rule = rule
        self.name = name
        self.where = where
        key_func = rule.key_func or binding.settings.key_func
        # None stands for the client's address.
        self.key_func = None if key_func == binding.settings.client_key else key_func
        self._latest: tuple[Stack, _Budgets] | None = None

    @property
    def has_own_callbacks(self) -> bool:
        """Whether the rule's own callbacks have a say in admitting a request."""
        rule = self.rule
        key_func = rule.key_func and self.key_func
        return any(
            isinstance(it, Callback) for it in (rule.limit, key_func, rule.cost, rule.exempt_when)
        )

    def open(self, policies: Stack) -> _Budgets:
        latest = self._latest
        if latest is None or latest[0] is not policies:
            budgets = self.binding.open(self.name, self.rule.scope, policies)
            latest = self._latest = policies, budgets
        return latest[1]


class Stage:
    """Limits that are decided together."""

    def __init__(self, binding: Binding, meters: list[Meter]) -> None:
        self.binding = binding
        self.meters = meters
        self.remote = binding.remote
        self.waits = any(meter.rule.waits for meter in meters)
        # Set if no Python need run for them, and no call blocks.
        self.fixed = None if self.remote or binding.settings.filters else self._fix()

    def _fix(self) -> _FixedCharges | None:
        charges = []
        for meter in self.meters:
            rule = meter.rule
            if isinstance(rule.limit, Callback) or isinstance(rule.cost, Callback):
                return None
            if meter.key_func or rule.exempt_when or rule.deduct_when or rule.waits:
                return None
            charges.append((meter.open(rule.limit), rule.cost))
        return _FixedCharges(self.binding.settings.clients, charges)


def stage(binding: Binding, meters: list[Meter]) -> Stage | None:
    return Stage(binding, meters) if meters else None


def is_preflight(header: Callable[[str], str | None]) -> bool:
    """Whether an OPTIONS request is one. It is free, so it must carry no guess at a password."""
    return (
        header("Access-Control-Request-Method") is not None
        and header("Content-Length") in (None, "", "0")
        and not any(map(header, ("Transfer-Encoding", "Authorization", "Cookie")))
    )


def methods_of(route: Route) -> set[str]:
    """The methods that can have plans of their own. Clients can make up any number of others."""
    named = (mark.rule.methods for mark in route.marks() if mark.rule and mark.rule.methods)
    return set(route.methods or METHODS.union(route.functions, *named))


def plan_method(route: Route, sent: str) -> str:
    method = method_of(sent)
    return method if method in methods_of(route) else "OTHER"


def resolve(binding: Binding, route: Route, method: str) -> tuple[list[Meter], list[Meter]]:
    """The limits that are declared on the route and its groups, and those from the settings."""
    owner, settings = binding.owner, binding.settings
    defaults = [Mark(owner, rule, "a default limit") for rule in settings.default_limits]
    # Hidden rules are numbered too, so that a rule's name is the same for every method.
    names = _numbered(route.name)
    function = route.functions.get(method, [])
    levels = [_level(binding, function, _numbered(f"{route.name} {method}"), method)]
    levels += [_level(binding, marks, names, method) for marks in route.levels]

    declared: list[Meter] = []
    hidden = False
    for meters, exempt in levels:
        if not hidden:
            declared += meters
            hidden = any(meter.rule.override_defaults for meter in meters)
        if exempt:
            return declared, []

    general = [] if hidden else _level(binding, defaults, names, method)[0]
    for rule, name in zip(settings.application_limits, _numbered("app:all"), strict=False):
        general.append(Meter(binding, rule, name, "an application limit"))
    return declared, general


def _level(
    binding: Binding, marks: list[Mark], names: Iterator[str], method: str
) -> tuple[list[Meter], bool]:
    """One level's limits for a method, and whether it is exempt from those further out."""
    meters, exempt = [], False
    for mark in marks:
        if mark.owner is not binding.owner:
            continue
        if (rule := mark.rule) is None:
            exempt = True
            continue
        name = next(names) if rule.scope is None else f"shared:{rule.scope}"
        if rule.methods is None or method in rule.methods:
            name += f":{method}" if rule.per_method else ""
            meters.append(Meter(binding, rule, name, mark.where))
    return meters, exempt


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}#{number}" for number in count(2))
