"""What `limiter.limit(...)` returns: a decorator and a context manager."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from tidegate._native import Decision, Limiter
    from tidegate._types import Cost, Key, Seconds

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


class Limit:
    """Acquires before each call or block.

        @limiter.limit(key=lambda user, query: user, timeout=0)
        def search(user, query): ...

    On a function, `key` and `cost` may be callables, which get its arguments. A generator is
    charged when it starts to run.
    """

    __slots__ = ("_cost", "_key", "_limiter", "_timeout")

    def __init__(
        self,
        limiter: Limiter,
        /,
        *,
        key: Key | Callable[..., Key | None] | None = None,
        cost: Cost | Callable[..., Cost] = 1,
        timeout: Seconds | None = None,
    ) -> None:
        limiter._validate(None if callable(key) else key, 1 if callable(cost) else cost, timeout)
        self._limiter = limiter
        self._key: Any = key
        self._cost: Any = cost
        self._timeout = timeout

    def __enter__(self) -> Decision:
        return self._limiter.acquire(self._key, self._cost, self._timeout)

    def __exit__(self, *exception: object) -> None:
        pass

    def __aenter__(self) -> Awaitable[Decision]:
        return self._limiter._enter(self._key, self._cost, self._timeout)

    async def __aexit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: F, /) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if inspect.isclass(function) or not callable(function):
            raise TypeError(f"a limiter decorates a function, not {function!r}")

        def is_kind(test: Callable[[object], bool]) -> bool:
            return test(function) or test(type(function).__call__)

        wrapper: Callable[..., Any]
        if is_kind(inspect.iscoroutinefunction):
            wrapper = _wrap_coroutine(function, self._bind(self._limiter._enter))
        elif is_kind(inspect.isasyncgenfunction):
            wrapper = _wrap_async_generator(function, self._bind(self._limiter._enter))
        elif is_kind(inspect.isgeneratorfunction):
            wrapper = _wrap_generator(function, self._bind(self._limiter.acquire))
        else:
            wrapper = _wrap_function(function, self._bind(self._limiter.acquire))
        return cast(F, functools.update_wrapper(wrapper, function))

    def _bind(self, verb: Callable[[Any, Any, Any], T]) -> Callable[[_Arguments, _Keywords], T]:
        key, cost, timeout = self._key, self._cost, self._timeout
        ask_key, ask_cost = callable(key), callable(cost)
        return lambda args, kwargs: verb(
            key(*args, **kwargs) if ask_key else key,
            cost(*args, **kwargs) if ask_cost else cost,
            timeout,
        )


_Acquire = Callable[[_Arguments, _Keywords], Any]


def _wrap_function(function: Callable[..., Any], acquire: _Acquire) -> Callable[..., Any]:
    def limited(*args: Any, **kwargs: Any) -> Any:
        acquire(args, kwargs)
        return function(*args, **kwargs)

    return limited


def _wrap_coroutine(function: Callable[..., Any], acquire: _Acquire) -> Callable[..., Any]:
    async def limited(*args: Any, **kwargs: Any) -> Any:
        await acquire(args, kwargs)
        return await function(*args, **kwargs)

    return limited


def _wrap_generator(function: Callable[..., Any], acquire: _Acquire) -> Callable[..., Any]:
    def limited(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        acquire(args, kwargs)
        return (yield from function(*args, **kwargs))

    return limited


def _wrap_async_generator(function: Callable[..., Any], acquire: _Acquire) -> Callable[..., Any]:
    async def limited(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        await acquire(args, kwargs)
        inner = function(*args, **kwargs)
        step = inner.asend(None)
        # There is no `yield from` here, so values and exceptions are passed on by hand.
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:
                step = inner.athrow(error)

    return limited
