"""Declaring limits: `limiter.limit(...)` and the like, and the wrappers that enforce them."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from tidegate._web.admission import Pending, begin, run_blocking
from tidegate._web.block_names import block_name
from tidegate._web.marks import (
    Guard,
    Mark,
    count_marks,
    function_label,
    layers,
    note_change,
    outermost_guard,
    put_guard,
    put_mark,
)
from tidegate._web.owner import Owner, calling_frame
from tidegate._web.request import RequestContext
from tidegate._web.results import Refusal
from tidegate._web.rules import (
    ConcurrencyOptions,
    KeyCallback,
    Limits,
    Options,
    Rule,
    declare,
    declare_concurrency,
    naming,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# Bounds the marks on a function that is decorated anew in every request.
_MOST_MARKS = 16


class Declarer(Owner, ABC):
    """The half of a web limiter that puts limits on functions, classes and groups."""

    # The present request's context, which the framework's hook sets.
    _current: ClassVar[ContextVar[Any]]
    # Whether the wrapper of a generator function must be one too.
    _keeps_generators: ClassVar[bool] = False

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
        return Declaration(
            self, lambda: declare(self._dialect, limit_value, given), calling_frame()
        )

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
        return Declaration(
            self, lambda: declare(self._dialect, limit_value, given, True), calling_frame()
        )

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
        return Declaration(
            self, lambda: declare_concurrency(self._dialect, count, given), calling_frame()
        )

    @overload
    def exempt(self) -> Callable[[T], T]: ...
    @overload
    def exempt(self, target: T) -> T: ...
    def exempt(self, target: Any = ..., **options: object) -> Any:
        """Frees a handler, class or group from bans and from the limits further out."""
        for name in options:
            raise TypeError(f"unknown option {name!r}; {self._dialect.advice(name) or 'remove it'}")
        if target is ...:
            return self.exempt
        holder, name, _ = self._describe(target)
        if put_mark(holder, Mark(self, None, name)):
            note_change()
        return target

    # What an adapter supplies.

    @abstractmethod
    def _find_context(self, arguments: Sequence[object]) -> RequestContext | None:
        """The context of a request that no hook surrounds, given a guarded call's arguments."""

    def _check_outside_request(self, mark: Mark, arguments: Sequence[object]) -> None:
        """Raises if a guarded call that shows no request might nevertheless be serving one."""

    def _group(self, target: Any) -> tuple[object, str] | None:
        """For a group of routes, the object that takes its marks, and its name."""
        return None

    def _method_to_guard(self, target: object) -> Callable[..., Any] | None:
        """For a class whose limits must wait for one of its methods, that method."""
        return None

    # What declarations use.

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

    def _in_request(self) -> bool:
        return self._current.get() is not None

    def _context_without_hooks(
        self, guard: Guard, args: Arguments, kwargs: Keywords
    ) -> RequestContext | None:
        if not (enabled := [mark for mark in guard.marks if mark.owner._may_be_enabled()]):
            return None
        arguments = [*args, *kwargs.values()]
        if (context := self._find_context(arguments)) is None:
            self._check_outside_request(enabled[0], arguments)
        return context

    def _begin(
        self, guard: Guard, args: Arguments, kwargs: Keywords, on_loop: bool
    ) -> Pending | None:
        """Starts deciding a guard's limits for the present request, if there is one."""
        context = self._current.get() or self._context_without_hooks(guard, args, kwargs)
        return _begin_guard(context, guard, args, kwargs, on_loop) if context else None

    async def _stand_in_for_hooks(
        self,
        context: RequestContext,
        guard: Guard,
        args: Arguments,
        kwargs: Keywords,
        on_loop: bool,
    ) -> Any:
        """Calls a wrapper again, now with the context that a hook would have given it."""
        token = self._current.set(context)
        try:
            result = guard.wrapper(*args, **kwargs)
            result = await result if on_loop else result
        except Refusal as refusal:
            result = context.answer_without_hooks(guard, refusal)
        except BaseException:
            if context.plan and context.plan.owns(guard):
                context.release()
            raise
        finally:
            self._current.reset(token)
        await context.finish_without_hooks(guard, result, kwargs, on_loop)
        return result


class Declaration:
    """A limit. It decorates a function, class or group of routes, or guards a `with` block."""

    def __init__(
        self, owner: Declarer, make_rules: Callable[[], list[Rule]], frame: FrameType
    ) -> None:
        self._owner = owner
        self._make_rules = make_rules
        self._rules: list[Rule] | None = None
        self._code, self._offset = frame.f_code, frame.f_lasti
        self._where = f"the limit at {frame.f_code.co_filename}:{frame.f_lineno}"
        if not owner._in_request():
            owner._unplaced[self] = f"{self._where}, which decorates nothing,", ""

    def marks(self, where: str) -> list[Mark]:
        """The rules are checked at the first use, so that an error can name the handler."""
        self._owner._unplaced.pop(self, None)
        if self._rules is None:
            with naming(where):
                self._rules = self._make_rules()
        return [Mark(self._owner, rule, where) for rule in self._rules]

    def guard(self, where: str, label: str, adjacent: Guard | None = None) -> Guard:
        """A guard that wraps nothing."""
        return Guard(self.marks(where) + (adjacent.marks if adjacent else []), label)

    def __call__(self, target: T) -> T:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(self(target.__func__))
        owner = self._owner
        if method := owner._method_to_guard(target):
            setattr(target, method.__name__, self(method))
            return target
        holder, name, wraps = owner._describe(target)
        marks = self.marks(f"the limit on {name}")
        if not wraps:
            for mark in reversed(marks):
                if put_mark(holder, mark):
                    owner._unplaced[mark.rule, mark.where] = mark.where, ""
            note_change()
            return target

        # Marks on the target serve a route that has already registered it.
        if not owner._in_request():
            for mark in reversed(marks):
                owner._unplaced[mark.rule, mark.where] = mark.where, getattr(target, "__name__", "")
                for layer in layers(target):
                    put_mark(layer, mark)
            note_change()
        elif inspect.isfunction(target) and count_marks(target) < _MOST_MARKS:
            # Some frameworks apply decorators to a bound method in every request, which must
            # neither leave marks nor drop the plans.
            for mark in reversed(marks):
                put_mark(target, mark)
        return _wrap(owner, marks, target)  # type: ignore[no-any-return]

    def __enter__(self) -> None:
        if pending := self._begin(on_loop=False):
            run_blocking(pending)

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        pass

    async def __aenter__(self) -> None:
        if pending := self._begin(on_loop=True):
            await pending

    async def __aexit__(self, kind: object, error: object, traceback: object, /) -> None:
        pass

    def _begin(self, on_loop: bool) -> Pending | None:
        guard = self.guard(self._where, block_name(self._code, self._offset))
        return self._owner._begin(guard, (), {}, on_loop)


def _begin_guard(
    context: RequestContext, guard: Guard, args: Arguments, kwargs: Keywords, on_loop: bool
) -> Pending | None:
    if context.free:
        return None
    if (plan := context.plan) is None:
        plan = context.plan = context.plan_without_hooks()
    if (group := plan.guarded.get(guard.key) or plan.group_for(guard)) is None:
        return None
    return begin(context, group, context.request_of(args, kwargs), on_loop)


def _wrap(owner: Declarer, marks: list[Mark], target: Any) -> Any:
    function = target
    if adjacent := outermost_guard(target):
        marks, function = marks + adjacent.marks, adjacent.function
    innermost = [*layers(function)][-1]
    guard = Guard(marks, function_label(function), function)

    template: Any = _wrapper_maker(function, owner._keeps_generators)(guard, function, owner)
    # FastAPI resolves annotations in the globals of the function that it is given. So the wrapper
    # takes the wrapped function's globals, and the makers below use only their closures.
    namespace = getattr(innermost, "__globals__", template.__globals__)
    wrapper = FunctionType(template.__code__, namespace, closure=template.__closure__)
    functools.update_wrapper(wrapper, target)
    vars(wrapper)["__wrapped__"] = function
    guard.wrapper = wrapper
    put_guard(wrapper, (guard, *guard.inner))
    return wrapper


def _wrapper_maker(function: Any, keeps_generators: bool) -> Callable[..., Any]:
    """Frameworks inspect a function to learn how to call it, so the wrapper is of its kind."""
    calls = (function, type(function).__call__)
    # asgiref marks a plain function that returns a coroutine, such as an async Django view class.
    if any(map(inspect.iscoroutinefunction, calls)) or hasattr(function, "_is_coroutine"):
        return _coroutine
    if keeps_generators and any(map(inspect.isgeneratorfunction, calls)):
        return _generator
    if keeps_generators and any(map(inspect.isasyncgenfunction, calls)):
        return _async_generator
    return _function


def _function(guard: Guard, function: Any, owner: Declarer) -> Callable[..., Any]:
    current, begin_guard, run = owner._current.get, _begin_guard, run_blocking

    def limited(*args: Any, **kwargs: Any) -> Any:
        if (context := current()) is None:
            if context := owner._context_without_hooks(guard, args, kwargs):
                return run(owner._stand_in_for_hooks(context, guard, args, kwargs, False))
        elif guard not in context.decided and (
            pending := begin_guard(context, guard, args, kwargs, False)
        ):
            run(pending)
        return function(*args, **kwargs)

    return limited


def _coroutine(guard: Guard, function: Any, owner: Declarer) -> Callable[..., Any]:
    current, begin_guard = owner._current.get, _begin_guard

    async def limited(*args: Any, **kwargs: Any) -> Any:
        if (context := current()) is None:
            if context := owner._context_without_hooks(guard, args, kwargs):
                return await owner._stand_in_for_hooks(context, guard, args, kwargs, True)
        elif guard not in context.decided and (
            pending := begin_guard(context, guard, args, kwargs, True)
        ):
            await pending
        return await function(*args, **kwargs)

    return limited


def _generator(guard: Guard, function: Any, owner: Declarer) -> Callable[..., Any]:
    run = run_blocking

    def limited(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if pending := owner._begin(guard, args, kwargs, False):
            run(pending)
        return (yield from function(*args, **kwargs))

    return limited


def _async_generator(guard: Guard, function: Any, owner: Declarer) -> Callable[..., Any]:
    async def limited(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        if pending := owner._begin(guard, args, kwargs, True):
            await pending
        # This is `yield from`, which async generators lack.
        inner = function(*args, **kwargs)
        try:
            item = await inner.asend(None)
            while True:
                try:
                    sent = yield item
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    item = await inner.athrow(error)
                else:
                    item = await inner.asend(sent)
        except StopAsyncIteration:
            return

    return limited
