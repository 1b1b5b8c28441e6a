"""What `limiter.limit(...)` returns: a decorator and context manager, and the wrappers it makes."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from tidegate._web.admission import run_blocking
from tidegate._web.marks import (
    Mark,
    count_marks,
    guards_on,
    layers,
    note_change,
    outermost_guard,
    put_guard,
    put_mark,
)
from tidegate._web.request import Pending, RequestContext
from tidegate._web.results import Refusal
from tidegate._web.rules import Rule, naming

if TYPE_CHECKING:
    from tidegate._web.limiter import BaseLimiter

T = TypeVar("T")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# Bounds the marks on a function that is decorated anew in every request.
_MOST_MARKS = 16


class Declaration:
    """A limit. It decorates a function, class or group of routes, or guards a `with` block."""

    def __init__(
        self, owner: BaseLimiter[Any], make_rules: Callable[[], list[Rule]], frame: FrameType
    ) -> None:
        self._owner = owner
        self._make_rules = make_rules
        self._rules: list[Rule] | None = None
        self._code, self._offset = frame.f_code, frame.f_lasti
        self._where = f"the limit at {frame.f_code.co_filename}:{frame.f_lineno}"
        if not owner._in_request():
            owner._unplaced.expect(self, f"{self._where}, which decorates nothing,")

    def marks(self, where: str) -> list[Mark]:
        """The rules are checked at the first use, so that an error can name the handler."""
        self._owner._unplaced.discard(self)
        if self._rules is None:
            with naming(where):
                self._rules = self._make_rules()
        return [Mark(self._owner, rule, where) for rule in self._rules]

    def guard(self, where: str, label: str, adjacent: Guard | None = None) -> Guard:
        """A guard that wraps nothing."""
        return Guard(self._owner, self.marks(where) + (adjacent.marks if adjacent else []), label)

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
                    owner._unplaced.expect_mark(mark)
            note_change()
            return target

        # Marks on the target serve a route that has already registered it.
        if not owner._in_request():
            for mark in reversed(marks):
                owner._unplaced.expect_mark(mark, getattr(target, "__name__", ""))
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
        guard = self.guard(self._where, _block_label(self._code, self._offset))
        return guard.begin((), {}, on_loop)


@functools.lru_cache(maxsize=1024)
def _block_label(code: CodeType, offset: int) -> str:
    """Names a `with` block by its function and its place among that function's limits.

    A line number would change, and so reset the budgets, with every edit to the file.
    """
    declarations = ("limit", "shared_limit", "concurrent")
    earlier = (it for it in dis.get_instructions(code) if it.offset <= offset)
    number = sum(it.argval in declarations for it in earlier if it.opname != "LOAD_CONST")
    return f"{PurePath(code.co_filename).stem}.{code.co_name}@{number}"


class Guard:
    """The limits of adjacent decorators, which one wrapper decides together."""

    def __init__(
        self, owner: BaseLimiter[Any], marks: list[Mark], label: str, function: Any = None
    ) -> None:
        self._owner = owner
        self.marks = [Mark(it.owner, it.rule, it.where, self) for it in marks]
        # Names its limits in the store, if they are not a route's own.
        self.label = label
        # Equal for the guards that one decorator makes for one function in successive requests.
        self.key = (label, *(mark.rule for mark in marks))
        self.function = function
        self.inner = guards_on(function)
        self.wrapper: object = None

    def begin(self, args: Arguments, kwargs: Keywords, on_loop: bool) -> Pending | None:
        """Starts deciding the limits for the present request, if there is one."""
        context = self._owner._current.get() or self._open_context(args, kwargs)
        return context.begin_guard(self, args, kwargs, on_loop) if context else None

    def call_without_hooks(self, args: Arguments, kwargs: Keywords) -> Any:
        """Calls the function where no hook of ours surrounds it, and does that hook's work."""
        if not (context := self._open_context(args, kwargs)):
            return self.function(*args, **kwargs)
        token = self._owner._current.set(context)
        try:
            if pending := context.begin_guard(self, args, kwargs, False):
                run_blocking(pending)
            result = self.function(*args, **kwargs)
        except Refusal as refusal:
            result = context.site.answer_without_hooks(context, self, refusal)
        except BaseException:
            if context.plan and context.plan.owns(self):
                context.release()
            raise
        finally:
            self._owner._current.reset(token)
        run_blocking(context.site.finish_without_hooks(context, self, result, kwargs, False))
        return result

    async def await_without_hooks(self, args: Arguments, kwargs: Keywords) -> Any:
        if not (context := self._open_context(args, kwargs)):
            return await self.function(*args, **kwargs)
        token = self._owner._current.set(context)
        try:
            if pending := context.begin_guard(self, args, kwargs, True):
                await pending
            result = await self.function(*args, **kwargs)
        except Refusal as refusal:
            result = context.site.answer_without_hooks(context, self, refusal)
        except BaseException:
            if context.plan and context.plan.owns(self):
                context.release()
            raise
        finally:
            self._owner._current.reset(token)
        await context.site.finish_without_hooks(context, self, result, kwargs, True)
        return result

    def _open_context(self, args: Arguments, kwargs: Keywords) -> RequestContext | None:
        if not (enabled := [mark for mark in self.marks if mark.owner._may_be_enabled()]):
            return None
        arguments = [*args, *kwargs.values()]
        if (context := self._owner._find_context(arguments)) is None:
            enabled[0].owner._check_outside_request(enabled[0].where, arguments)
        return context


def _wrap(owner: BaseLimiter[Any], marks: list[Mark], target: Any) -> Any:
    function = target
    if adjacent := outermost_guard(target):
        marks, function = marks + adjacent.marks, adjacent.function
    innermost = [*layers(function)][-1]
    named = innermost if hasattr(innermost, "__code__") else type(innermost)
    code = getattr(named, "__code__", None)
    module = PurePath(code.co_filename).stem if code else named.__module__
    guard = Guard(owner, marks, f"{module}.{named.__qualname__}", function)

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
    return _nullary_function if _is_nullary(function) else _function


def _is_nullary(function: Any) -> bool:
    """Whether it has no parameters. A decorator may hide some from `inspect.signature`."""
    if not inspect.isfunction(function):
        return False
    code, starred = function.__code__, inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & starred)


def _function(guard: Guard, function: Any, owner: BaseLimiter[Any]) -> Callable[..., Any]:
    current, run = owner._current.get, run_blocking

    def limited(*args: Any, **kwargs: Any) -> Any:
        if (context := current()) is None:
            return guard.call_without_hooks(args, kwargs)
        if guard not in context.decided and (
            pending := context.begin_guard(guard, args, kwargs, False)
        ):
            run(pending)
        return function(*args, **kwargs)

    return limited


def _nullary_function(guard: Guard, function: Any, owner: BaseLimiter[Any]) -> Callable[..., Any]:
    """For a function with no parameters, as many views are. Passing arguments on takes time."""
    current, run = owner._current.get, run_blocking

    def limited() -> Any:
        if (context := current()) is None:
            return guard.call_without_hooks((), {})
        if guard not in context.decided and (pending := context.begin_guard(guard, (), {}, False)):
            run(pending)
        return function()

    return limited


def _coroutine(guard: Guard, function: Any, owner: BaseLimiter[Any]) -> Callable[..., Any]:
    current = owner._current.get

    async def limited(*args: Any, **kwargs: Any) -> Any:
        if (context := current()) is None:
            return await guard.await_without_hooks(args, kwargs)
        if guard not in context.decided and (
            pending := context.begin_guard(guard, args, kwargs, True)
        ):
            await pending
        return await function(*args, **kwargs)

    return limited


def _generator(guard: Guard, function: Any, _: object) -> Callable[..., Any]:
    run = run_blocking

    def limited(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if pending := guard.begin(args, kwargs, False):
            run(pending)
        return (yield from function(*args, **kwargs))

    return limited


def _async_generator(guard: Guard, function: Any, _: object) -> Callable[..., Any]:
    async def limited(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        if pending := guard.begin(args, kwargs, True):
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
