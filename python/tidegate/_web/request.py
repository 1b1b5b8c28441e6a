"""One request's state: its plan, what it has spent, and what is left to do when it ends."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from tidegate._native import _Places, _RequestCharges
from tidegate._types import Cost, Key
from tidegate._web.marks import Guard
from tidegate._web.owner import Owner
from tidegate._web.plan import Charge, LimitGroup, Plan, is_challenge
from tidegate._web.results import Amount, Refusal, RequestLimit
from tidegate._web.routes import BoundRule
from tidegate._web.rules import Callback, naming
from tidegate._web.site import Site

T = TypeVar("T")
Context = TypeVar("Context", bound="RequestContext")

# What callbacks mostly return, which is quicker to recognise than an awaitable.
PLAIN = frozenset([str, bool, int, tuple, type(None)])
_END: Any = object()


class RequestContext(_RequestCharges):
    """Each adapter subclasses it. It is made by `new_context`, which is faster than `__init__`."""

    # Python reads and writes a slot much faster than an attribute with a default in the class.
    __slots__ = (
        "asked",
        "decided",
        "deductions",
        "free",
        "generators",
        "places",
        "plan",
        "request",
        "sees_response",
        "site",
        "source",
        "stated",
    )

    # The framework's `RateLimitExceeded`.
    refusal: ClassVar[type[Refusal]] = Refusal
    # Whether `call` moves callbacks off an event loop, so that nothing else may call them there.
    offloads_callbacks: ClassVar[bool] = False

    site: Site
    # The WSGI environ or the ASGI scope.
    source: Any
    # The framework's request object, once there is one.
    request: Any
    plan: Plan | None
    # The guards that have nothing left to decide.
    decided: Collection[Guard]
    # Each group that was decided, with the fields of each `Charge`.
    asked: tuple[tuple[LimitGroup, tuple[Any, ...]], ...]
    # The positions among those charges of the ones whose true cost the app has stated, once it has.
    stated: Collection[int]
    # Whether no limit applies, as to a CORS preflight.
    free: bool
    # Whether a hook will still see the response, as `deduct_when` and `concurrent` need.
    sees_response: bool
    # The charges that the response may refund, each with the request that its callbacks were given.
    deductions: Sequence[tuple[Charge, Any]]
    # Its places in concurrency limits, which are given back at the end of the body.
    places: Sequence[_Places]
    # Those that make its body, if the adapter has looked for them in order to close them.
    generators: Sequence[Any] | None

    # What an adapter supplies.

    def plan_without_hooks(self) -> Plan:
        """The plan of a request that reaches a guard before any hook has given it one."""
        raise NotImplementedError

    def path(self) -> str:
        raise NotImplementedError

    def header(self, name: str) -> str | None:
        return environ_reader(self.source)(name)

    def request_of(self, args: Iterable[object], kwargs: Any) -> Any:
        """What callbacks are given. The arguments are those of the guarded function, if any."""
        return self.request

    def call(self, callback: Callback, argument: object, on_loop: bool) -> Any:
        """The result may be awaitable."""
        return callback.function(argument) if callback.takes_argument else callback.function()

    def await_blocking(self, awaitable: Awaitable[Any]) -> Any:
        """Runs an async callback for a caller that is not a coroutine."""
        getattr(awaitable, "close", lambda: None)()
        raise TypeError("a callback cannot be async here")

    def is_response(self, value: object) -> bool:
        """Whether what `on_breach` returned can be sent."""
        return False

    def before_refusal(self, refusal: Refusal) -> None:
        """Called just before a refusal is raised."""

    def expect_deductions(self, deductions: Sequence[tuple[Charge, Any]]) -> None:
        self.deductions = [*self.deductions, *deductions]

    def add_place(self, place: _Places) -> None:
        self.places = [*self.places, place]

    def answer_without_hooks(self, guard: Guard, refusal: Refusal) -> Any:
        """The result of a guarded function that was refused, where the app has no hook of ours."""
        raise refusal

    async def finish_without_hooks(
        self, guard: Guard, result: Any, kwargs: Any, on_loop: bool
    ) -> None:
        """Adds the headers to what a guarded function returned, where no hook of ours will."""

    # What the engine uses.

    async def resolve(self, result: Any, on_loop: bool) -> Any:
        while inspect.isawaitable(result):
            result = await result if on_loop else self.await_blocking(result)
        return result

    async def result_of(self, callback: Callback, argument: object, on_loop: bool) -> Any:
        result = self.call(callback, argument, on_loop)
        return result if type(result) in PLAIN else await self.resolve(result, on_loop)

    async def cost_from(self, callback: Callback, request: object, on_loop: bool) -> Any:
        """A part of a permit costs a whole one."""
        cost = await self.result_of(callback, request, on_loop)
        return math.ceil(cost) if isinstance(cost, float) and 0 <= cost < math.inf else cost

    def or_address(self, key: Key | None, limit: BoundRule) -> Key:
        return limit.state.settings.clients.key(self.source) if key is None else key

    def describe(self, charge: Charge) -> list[RequestLimit]:
        """One item for each of its stacked rates."""
        key, rule = self.or_address(charge.key, charge.limit), charge.limit.options
        limiter, readings = charge.budgets.limiter, self.readings(charge.budgets, key)
        amount = functools.partial(Amount.of, limiter, rule)
        return [
            RequestLimit(name, amount(count, at), left, reset, wait, key, rule.shared)
            for at, (name, count, left, reset, wait) in enumerate(readings)
        ]

    def limits(self, only_described: bool = False) -> list[RequestLimit]:
        """Each limit that has been asked so far, once. A soft limit's refusal is always there."""
        latest = {(it.limit.name, it.budgets.limiter): it for it in self._charges()}.values()
        return [
            limit
            for it in latest
            for limit in self.describe(it)
            if not only_described
            or it.budgets.described
            or (limit.breached and not it.limit.rule.block)
        ]

    def current_limit(self) -> RequestLimit | None:
        limits = reversed(self.limits(only_described=True))
        return max(limits, key=lambda x: (x.retry_after, -x.remaining, x.reset_after), default=None)

    def settle(self, owner: Owner, cost: Cost) -> None:
        charges = {at: it for at, it in enumerate(self._charges()) if it.limit.state.owner is owner}
        costs: dict[int, Cost]
        if isinstance(cost, Mapping):
            own = ((at, [*filter(it.budgets.counts, cost)]) for at, it in charges.items())
            costs = {at: {unit: cost[unit] for unit in units} for at, units in own if units}
            # The limit that counts a unit may just not apply to this request.
            if any(isinstance(it.cost, Mapping) for it in charges.values()) and not costs:
                raise ValueError(f"no limit of this request counts {' or '.join(cost)}")
        else:
            # A flood guard that counts requests must not be charged a number of tokens.
            priced = [at for at, it in charges.items() if it.limit.rule.cost is not None]
            costs = dict.fromkeys(priced or charges, cost)
        self.stated = getattr(self, "stated", ())
        if costs and all(at in self.stated for at in costs):
            raise ValueError("this request's cost has already been settled")
        for at, true_cost in costs.items():
            if at not in self.stated:
                self.settle_one(charges[at], true_cost)
                self.stated = [*self.stated, at]
                self.deductions = [it for it in self.deductions if it[0] != charges[at]]

    def settle_one(self, charge: Charge, cost: Cost) -> None:
        with naming(charge.limit.where):
            self.settle_charge(charge.budgets, self.or_address(charge.key, charge.limit), cost)

    def refund(self, charges: Iterable[Any]) -> None:
        for fields in charges:
            self.settle_one(Charge(*fields), 0)

    def refund_joined(self, group: LimitGroup) -> None:
        """Refunds the groups that count as one point with a group that has been refused."""
        for earlier, charges in reversed(self.asked):
            if earlier is not group:
                if not group.joined:
                    return
                group = earlier
                self.refund(charges)

    async def deduct(self, response: object, on_loop: bool) -> None:
        """Runs each `deduct_when`, once. It refunds the charge, or else asks for its cost again."""
        deductions, self.deductions = self.deductions, ()
        for charge, request in deductions:
            rule = charge.limit.rule
            if not rule.deduct_when:
                if is_challenge(response):
                    self.settle_one(charge, 0)
            elif not await self.result_of(rule.deduct_when, response, on_loop):
                self.settle_one(charge, 0)
            elif isinstance(rule.cost, Callback):
                cost = await self.cost_from(rule.cost, request, on_loop)
                if cost != charge.cost:
                    self.settle_one(charge, cost)

    def streaming(self, current: ContextVar[Any], parts: Iterable[T]) -> Generator[T, None, None]:
        """Makes this the present request whenever its body is making a part, or being closed."""
        iterator = iter(parts)
        try:
            while True:
                with self._as_current(current):
                    part = next(iterator, _END)
                if part is _END:
                    return
                yield part
        finally:
            if inspect.isgenerator(iterator):
                with self._as_current(current):
                    iterator.close()

    async def streaming_async(
        self, current: ContextVar[Any], parts: AsyncIterable[T]
    ) -> AsyncIterator[T]:
        iterator = aiter(parts)
        try:
            while True:
                with self._as_current(current):
                    part = await anext(iterator, _END)
                if part is _END:
                    return
                yield part
        finally:
            if inspect.isasyncgen(iterator):
                with self._as_current(current):
                    await iterator.aclose()

    @contextlib.contextmanager
    def _as_current(self, current: ContextVar[Any]) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def release(self) -> None:
        """Gives back the request's places in concurrency limits."""
        places, self.places = self.places, ()
        for place in places:
            place.leave()

    async def release_async(self) -> None:
        """On an event loop, only this waits until another worker can have them."""
        places, self.places = self.places, ()
        for place in places:
            await place.leave_async()

    def _charges(self) -> list[Charge]:
        return [Charge(*fields) for _, charges in self.asked for fields in charges]


def new_context(kind: type[Context], site: Site, source: Any, respond: Any = None) -> Context:
    """`respond` is the server's `start_response` or `send`."""
    context = kind(respond)
    context.site = site
    context.source = source
    context.request = context.plan = context.generators = None
    context.decided = context.deductions = context.places = context.asked = ()
    context.free = False
    context.sees_response = True
    return context


def environ_reader(environ: dict[str, Any]) -> Callable[[str], str | None]:
    def header(name: str) -> str | None:
        name = name.upper().replace("-", "_")
        return environ.get(name if name == "CONTENT_LENGTH" else f"HTTP_{name}")

    return header
