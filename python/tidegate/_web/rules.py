"""A limit as it is declared: its rates, options and callbacks, checked once."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from tidegate._native import Ban, Limiter, Policy, _parse_rates
from tidegate._types import Cost, Key, Policies, Seconds

LimitCallback: TypeAlias = Callable[..., Policies | Awaitable[Policies | None] | None]
Limits: TypeAlias = str | Policy | LimitCallback | Sequence[str | Policy | LimitCallback]
KeyCallback: TypeAlias = "Callable[..., Key | Awaitable[Key | None] | None]"
Stack: TypeAlias = tuple[Policy, ...]
# Turns the text of one or more bare rates into policies.
Strategy: TypeAlias = Callable[[str], Stack]

METHODS = frozenset(["CONNECT", "DELETE", "GET", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"])


class ConcurrencyOptions(TypedDict, total=False):
    """The keywords of `concurrent`."""

    methods: str | Iterable[str] | None
    exempt_when: Callable[..., object] | None
    error_message: str | Callable[..., str | Awaitable[str]] | None
    timeout: Seconds | None


class Options(ConcurrencyOptions, total=False):
    """The keywords of `limit` and `shared_limit`."""

    cost: Cost | Callable[..., Cost | Awaitable[Cost]] | None
    per_method: bool
    deduct_when: Callable[[Any], object] | None
    override_defaults: bool
    block: bool
    headers: bool
    dry_run: bool
    ban: Ban | None
    on_breach: Callable[[Any], object] | None


@dataclass(frozen=True)
class Dialect:
    """What a framework changes about declarations."""

    # What callbacks may take, if anything.
    argument: str | None
    # Whether requests are ASGI scopes rather than WSGI environs.
    asgi: bool = False
    # Its `get_remote_address`, which need never be called, since native code finds the address.
    address_func: object = None
    # What replaces an argument or option of the library that users come from.
    advice: Callable[[str], str | None] = lambda name: None


@dataclass(frozen=True)
class Callback:
    """One of the user's functions, which is known to accept the arguments that it will get."""

    function: Callable[..., Any]
    takes_argument: bool
    # Whether that argument is the request's key, as slowapi allows for a callable limit.
    takes_key: bool = False

    @classmethod
    def of(cls, name: str, function: object, argument: str | None) -> Callback:
        """`argument` names what the function may take, if it wants to."""
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
        try:
            signature = inspect.signature(function)
        except RuntimeError:
            # A proxy such as Werkzeug's, which has no function behind it until there is an app.
            return cls(function, argument is not None)
        parameters, takes_one = signature.parameters, _binds(signature, None)
        if name == "a limit" and takes_one and next(iter(parameters)) == "key":
            return cls(function, True, takes_key=True)
        if argument and takes_one and (argument in parameters or not _binds(signature)):
            return cls(function, True)
        if _binds(signature):
            return cls(function, False)
        wanted = f"no arguments or only the {argument}" if argument else "no arguments"
        raise TypeError(f"{name} must take {wanted}, but takes ({', '.join(parameters)})")


def _binds(signature: inspect.Signature, *arguments: object) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


@dataclass(frozen=True, eq=False)
class Rule:
    """One limit. Without a `key_func` it uses its limiter's."""

    # Rates and policies, a callable that returns them, or a number of concurrent requests.
    limit: tuple[str | Policy, ...] | Callback | int
    # Whether all routes with this `scope` spend from the same budgets.
    shared: bool = False
    scope: str | Callback | None = None
    key_func: Callback | None = None
    # None means 1, and that no cost was declared.
    cost: Cost | Callback | None = None
    methods: frozenset[str] | None = None
    per_method: bool = False
    exempt_when: Callback | None = None
    deduct_when: Callback | None = None
    error_message: str | Callback | None = None
    on_breach: Callback | None = None
    override_defaults: bool = True
    # False if a request that it refuses goes on.
    block: bool = True
    timeout: Seconds | None = 0
    headers: bool = True
    dry_run: bool = False
    ban: Ban | None = None

    @property
    def is_concurrency(self) -> bool:
        return isinstance(self.limit, int)

    @property
    def waits(self) -> bool:
        return self.timeout is None or bool(self.timeout)

    @property
    def replaces_outer_limits(self) -> bool:
        return self.override_defaults and self.block and not (self.dry_run or self.is_concurrency)

    def applies_to(self, method: str) -> bool:
        return self.methods is None or method in self.methods

    def fits(self, served: frozenset[str] | None) -> bool:
        """Whether it can apply to a route that serves these methods. None stands for all."""
        if self.methods is None or served is None:
            return True
        return bool(self.methods & served) and self.methods <= served | METHODS


def method_of(text: str) -> str:
    method = text.upper()
    return "GET" if method == "HEAD" else method


@functools.lru_cache(maxsize=1024)
def default_strategy(text: str) -> Stack:
    return tuple(_parse_rates(text))


def parse(limit: Policies, strategy: Strategy = default_strategy) -> Stack:
    """Quick enough for what a callable returns on every request."""
    if isinstance(limit, str):
        return strategy(limit)
    if isinstance(limit, Policy):
        return (limit,)
    if isinstance(limit, list | tuple) and limit:
        return tuple(policy for item in limit for policy in parse(item, strategy))
    kind = "an empty list" if limit in ([], ()) else type(limit).__name__
    raise TypeError(f"a limit must be a rate, a policy or a list of them, not {kind}")


def declare(
    dialect: Dialect, limits: Limits, options: Mapping[str, Any], shared: bool = False
) -> list[Rule]:
    """Checks a declaration. Its rates make one stacked rule, and each callable makes another."""
    fields = _fields(dialect, options, Options.__annotations__, shared)
    items = list(limits) if isinstance(limits, list | tuple) and limits else [limits]
    rates: Any = tuple(item for item in items if not callable(item))
    rules = [Rule(rates, **fields)] if rates else []
    for function in filter(callable, items):
        rules.append(Rule(Callback.of("a limit", function, dialect.argument), **fields))
    for rule in rules:
        if not rule.block and (rule.ban or rule.waits):
            raise ValueError("a limit with block=False stops nobody, so it takes no ban or timeout")
        cost = 1 if rule.cost is None or isinstance(rule.cost, Callback) else rule.cost
        if isinstance(rule.limit, tuple):
            policies = parse(rule.limit)
        else:
            # The callable's rates are not known yet, so only the numbers can be checked.
            cost = tuple(cost.values()) if isinstance(cost, Mapping) else cost
            policies = parse(["1/second"] * (len(cost) if isinstance(cost, tuple) else 1))
        _validator(policies)._validate(None, cost, rule.timeout)
    return rules


def declare_concurrency(dialect: Dialect, count: int, options: Mapping[str, Any]) -> list[Rule]:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"the number of requests must be an int, not {type(count).__name__}")
    if count < 1:
        raise ValueError(f"the number of requests must be at least 1, not {count}")
    shared = options.get("scope") is not None
    rule = Rule(count, **_fields(dialect, options, ConcurrencyOptions.__annotations__, shared))
    _validator(parse("1/second"))._validate(None, 1, rule.timeout)
    return [rule]


@functools.lru_cache(maxsize=64)
def _validator(policies: Stack) -> Limiter:
    return Limiter(policies, storage_uri="memory://")


def _fields(
    dialect: Dialect, options: Mapping[str, Any], known: Iterable[str], shared: bool
) -> dict[str, Any]:
    """The fields of a `Rule` for these options."""
    known = ["key_func", "scope", *known]
    if unknown := options.keys() - known:
        name = min(unknown)
        advice = dialect.advice(name) or f"the options are {', '.join(known)}"
        raise TypeError(f"unknown option {name!r}; {advice}")
    fields = {name: it for name, it in options.items() if it is not None or name == "timeout"}
    own_arguments = {"deduct_when": "response", "on_breach": "limit", "scope": "endpoint"}
    for name, value in fields.items():
        if name in ("key_func", "exempt_when", "deduct_when", "on_breach") or (
            name in ("cost", "error_message", "scope") and callable(value)
        ):
            fields[name] = Callback.of(name, value, own_arguments.get(name, dialect.argument))
        elif name == "scope" and isinstance(value, int):
            fields[name] = str(value)
        elif name in ("error_message", "scope") and not isinstance(value, str):
            raise TypeError(f"{name} must be text or callable, not {type(value).__name__}")
        elif name in ("headers", "dry_run", "block"):
            fields[name] = flag(name, value)
        elif name == "ban" and not isinstance(value, Ban):
            raise TypeError(f"ban must be a tidegate.Ban, not {type(value).__name__}")
        elif name == "methods":
            names = " ".join([value] if isinstance(value, str) else value).replace(",", " ")
            fields[name] = frozenset(map(method_of, names.split()))
            if not fields[name]:
                raise ValueError("methods is empty, so the limit would never apply")
    if shared and not fields.get("scope"):
        raise TypeError("scope must be a name")
    return {**fields, "shared": shared}


def flag(name: str, value: object) -> bool:
    """Settings often come from the environment, where "false" is text."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return text in ("true", "1", "yes", "on")


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Says which limit an argument's error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise renamed(error, where) from None


def renamed(error: TypeError | ValueError, where: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}")
