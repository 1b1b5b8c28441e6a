"""A limit as it is declared, and the marks that tie it to handlers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict

from tidegate._native import Limiter, Policy
from tidegate._types import Cost, Key, Policies, Seconds

LimitCallback: TypeAlias = Callable[..., Policies | Awaitable[Policies | None] | None]
Limits: TypeAlias = str | Policy | LimitCallback | Sequence[str | Policy | LimitCallback]
KeyCallback: TypeAlias = "Callable[..., Key | Awaitable[Key | None] | None]"
Stack: TypeAlias = tuple[Policy, ...]

METHODS = frozenset(["CONNECT", "DELETE", "GET", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"])
_MARKS = "_tidegate_marks"


class Options(TypedDict, total=False):
    """The keywords of `limit` and `shared_limit`."""

    key_func: KeyCallback | None
    cost: Cost | Callable[..., Cost | Awaitable[Cost]]
    methods: str | Iterable[str] | None
    per_method: bool
    exempt_when: Callable[..., object] | None
    deduct_when: Callable[[Any], object] | None
    error_message: str | Callable[..., str | Awaitable[str]] | None
    override_defaults: bool
    timeout: Seconds | None


@dataclass(frozen=True)
class Callback:
    """One of the user's functions, which has been seen to take the arguments that it will get."""

    function: Callable[..., Any]
    takes_argument: bool

    @classmethod
    def of(cls, name: str, function: object, argument: str | None) -> Callback:
        """`argument` names what the function may take, if it wants to."""
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
        signature = inspect.signature(function)
        # slowapi passes the key to a limit's callable that asks for it by this name.
        can_take = argument and "key" not in signature.parameters and _binds(signature, None)
        if can_take and (argument in signature.parameters or not _binds(signature)):
            return cls(function, True)
        if _binds(signature):
            return cls(function, False)
        wanted = f"no arguments or only the {argument}" if argument else "no arguments"
        raise TypeError(f"{name} must take {wanted}, but takes ({', '.join(signature.parameters)})")


def _binds(signature: inspect.Signature, *arguments: object) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


@dataclass(frozen=True)
class Rule:
    """One limit. Without a `key_func` it has its limiter's, and without a `scope` its route's."""

    limit: Stack | Callback
    scope: str | None = None
    key_func: Callback | None = None
    cost: Cost | Callback = 1
    methods: frozenset[str] | None = None
    per_method: bool = False
    exempt_when: Callback | None = None
    deduct_when: Callback | None = None
    error_message: str | Callback | None = None
    override_defaults: bool = True
    timeout: Seconds | None = 0

    @property
    def waits(self) -> bool:
        return self.timeout is None or bool(self.timeout)

    def fits(self, served: frozenset[str] | None) -> bool:
        """Whether it can apply to a route that serves these methods, or with None any."""
        if self.methods is None or served is None:
            return True
        return bool(self.methods & served) and self.methods <= served | METHODS


def method_of(text: str) -> str:
    method = text.upper()
    return "GET" if method == "HEAD" else method


@functools.lru_cache(maxsize=1024)
def _parse_text(text: str) -> Stack:
    return Limiter(text).policies


def parse(limit: Policies) -> Stack:
    """Quick enough for what a callable returns on every request."""
    if isinstance(limit, str):
        return _parse_text(limit)
    if isinstance(limit, Policy):
        return (limit,)
    if isinstance(limit, list | tuple) and limit:
        return tuple(policy for item in limit for policy in parse(item))
    raise TypeError(f"a limit must be a rate, a policy or a list of them, not {_kind(limit)}")


def _kind(value: object) -> str:
    return "an empty list" if value in ([], ()) else type(value).__name__


def declare(
    limits: Limits, options: Options, argument: str | None, scope: str | None = None
) -> list[Rule]:
    """Checks a declaration. Its rates make one stacked rule, and each callable makes another."""
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
    fields: dict[str, Any] = {**options, "scope": scope}
    for name, value in options.items():
        if value is None:
            continue
        if name in ("key_func", "exempt_when") or (
            name in ("cost", "error_message") and callable(value)
        ):
            fields[name] = Callback.of(name, value, argument)
        elif name == "deduct_when":
            fields[name] = Callback.of(name, value, "response")
        elif name == "error_message" and not isinstance(value, str):
            raise TypeError(f"error_message must be text or callable, not {type(value).__name__}")
    if (methods := options.get("methods")) is not None:
        names = [methods] if isinstance(methods, str) else methods
        fields["methods"] = frozenset(map(method_of, " ".join(names).replace(",", " ").split()))
        if not fields["methods"]:
            raise ValueError("methods is empty, so the limit would never apply")

    items = list(limits) if isinstance(limits, list | tuple) and limits else [limits]
    rates: list[Any] = [item for item in items if not callable(item)]
    rules = [Rule(parse(rates), **fields)] if rates else []
    rules += [Rule(Callback.of("a limit", it, argument), **fields) for it in items if callable(it)]
    for rule in rules:
        cost = 1 if isinstance(rule.cost, Callback) else rule.cost
        stand_in = ["1/second"] * (len(cost) if isinstance(cost, tuple) else 1)
        limiter = Limiter(stand_in if isinstance(rule.limit, Callback) else rule.limit)
        limiter._validate(None, cost, rule.timeout)
    return rules


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Says which limit an argument's error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise renamed(error, where) from None


def renamed(error: TypeError | ValueError, where: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}")


@dataclass(frozen=True)
class Mark:
    """One limiter's rule on a handler or a group of routes. With no rule it is an exemption."""

    owner: object
    rule: Rule | None
    where: str = field(compare=False)


def put_mark(target: object, mark: Mark) -> bool:
    """False if it is there already, as when an app factory decorates one blueprint again."""
    target = getattr(target, "__func__", target)
    marks = vars(target).get(_MARKS, ())
    if mark in marks:
        return False
    setattr(target, _MARKS, (mark, *marks))
    return True


def marks_on(target: object) -> list[Mark]:
    """The marks on a target, on what it wraps and on its base classes, outermost first."""
    marks: dict[int, Mark] = {}
    seen = set()
    while target is not None and id(target) not in seen:
        seen.add(id(target))
        for holder in target.__mro__ if isinstance(target, type) else [target]:
            marks.update((id(it), it) for it in getattr(holder, "__dict__", {}).get(_MARKS, ()))
        if isinstance(target, functools.partial):
            target = target.func
        else:
            target = getattr(target, "__wrapped__", None)
    return list(marks.values())
