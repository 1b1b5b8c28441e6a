"""One request's state: its plan, what it has spent, and what is left to do when it ends."""

from __future__ import annotations

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tidegate._native import _RequestCharges
from tidegate._types import Cost
from tidegate._web.admission import UNDECIDED, Admission, Charge, fixed_charges
from tidegate._web.results import RequestLimit

if TYPE_CHECKING:
    from tidegate._web.asgi import Message, Send
    from tidegate._web.decorators import Guard
    from tidegate._web.limiter import BaseLimiter
    from tidegate._web.plan import LimitGroup, Plan
    from tidegate._web.site import Site

T = TypeVar("T")
# The rest of a decision. Await it on an event loop, or else give it to `run_blocking`.
Pending: TypeAlias = Coroutine[Any, Any, None]

_WEBSOCKET_STARTS = ("websocket.accept", "websocket.http.response.start")


class RequestContext(_RequestCharges):
    """Made by `new_context`, since Python calls a function faster than an `__init__`."""

    # Python reads and writes a slot much faster than an attribute with a default in the class.
    __slots__ = (
        "asked",
        "decided",
        "deductions",
        "free",
        "plan",
        "releases",
        "request",
        "sees_response",
        "site",
        "source",
    )

    site: Site
    # The WSGI environ or the ASGI scope.
    source: Any
    # The framework's request object, once there is one.
    request: Any
    plan: Plan | None
    # The guards that have nothing left to decide.
    decided: Collection[Guard]
    # Each group that was decided, with its charges. The fast path notes only the keys, as a third
    # item.
    asked: list[tuple[LimitGroup, list[Charge] | None, list[Any] | None]]
    # Whether no limit applies, as to a CORS preflight.
    free: bool
    # Whether a hook will still see the response, as `deduct_when` and `concurrent` need.
    sees_response: bool
    # The charges that have a `deduct_when`.
    deductions: Sequence[Charge]
    # Each gives back a place in a concurrency limit.
    releases: Sequence[Callable[[], object]]

    def begin(self, group: LimitGroup, request: Any, on_loop: bool) -> Pending | None:
        """Decides a group. None means that it is admitted, and nothing is left to await."""
        if (fixed := group.fixed) is None:
            return Admission(self, request, on_loop).decide(group)
        keys = None
        if group.key_funcs:
            keys = []
            for function, takes_request in group.key_funcs:
                keys.append(function(request) if takes_request else function and function())
        if (refused := self.charge_fixed(fixed, self.source, keys)) is None:
            self.asked.append((group, None, keys))
            return None
        return self.rest_of(group, request, on_loop, keys, refused)

    def rest_of(
        self, group: LimitGroup, request: Any, on_loop: bool, keys: list[Any] | None, refused: int
    ) -> Pending:
        """The rest of a decision that `charge_fixed` did not admit."""
        if refused == UNDECIDED:
            return Admission(self, request, on_loop).decide(group, keys)
        charges = fixed_charges(self, group, keys)
        self.asked.append((group, charges, None))
        return Admission(self, request, on_loop).refuse(group, charges, charges[refused])

    def begin_guard(
        self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any], on_loop: bool
    ) -> Pending | None:
        if self.free:
            return None
        if (plan := self.plan) is None:
            plan = self.plan = self.site.plan_without_hooks(self)
        if (group := plan.guarded.get(guard.key) or plan.group_for(guard)) is None:
            return None
        request = self.site.request_of(self, args, kwargs)
        if on_loop and group.key_funcs and self.site.offloads_callbacks:
            return Admission(self, request, on_loop).decide(group)
        return self.begin(group, request, on_loop)

    def send(self, message: Message) -> Awaitable[None]:
        """Stands in for an ASGI server's function, and adds the headers."""
        send: Send = self.respond
        kind = message["type"]
        if kind == "http.response.body":
            return self._send_and_release(message) if self.releases else send(message)
        if kind == "http.response.start" or kind in _WEBSOCKET_STARTS:
            if self.deductions:
                return self._deduct_and_send(message)
            message = self.asgi_message(message)
        return send(message)

    async def _deduct_and_send(self, message: Message) -> None:
        message = {**message, "headers": list(message.get("headers", ()))}
        response = self.site.response_of(message.get("status", 101), message["headers"])
        await self.deduct(response, on_loop=True)
        await self.respond(self.asgi_message(message))

    async def _send_and_release(self, message: Message) -> None:
        """Places are given back with the last part, so background tasks do not hold them."""
        await self.respond(message)
        if not message.get("more_body"):
            self.release()

    def refund_joined(self, group: LimitGroup) -> None:
        """Refunds the groups that count as one point with a group that has been refused."""
        for at in reversed(range(len(self.asked))):
            earlier = self.asked[at][0]
            if earlier is not group:
                if not group.joined:
                    return
                group = earlier
                for charge in self._charges_at(at):
                    charge.settle(self, 0)

    def _charges_at(self, at: int) -> list[Charge]:
        group, charges, keys = self.asked[at]
        if charges is None:
            charges = fixed_charges(self, group, keys)
            self.asked[at] = group, charges, None
        return charges

    def _charges(self) -> list[Charge]:
        return [it for at in range(len(self.asked)) for it in self._charges_at(at)]

    def limits(self, only_described: bool = False) -> list[RequestLimit]:
        """Each limit that has been asked so far, once."""
        latest = {(it.limit.name, it.budgets): it for it in self._charges()}.values()
        wanted = (it for it in latest if it.budgets.described or not only_described)
        return [limit for charge in wanted for limit in charge.describe(self)]

    def settle(self, owner: BaseLimiter[Any], cost: Cost) -> None:
        charges = [it for it in self._charges() if it.limit.state.owner is owner]
        settled: list[tuple[Charge, Cost]]
        if isinstance(cost, Mapping):
            costs = [{u: n for u, n in cost.items() if it.budgets.counts(u)} for it in charges]
            settled = [(it, own) for it, own in zip(charges, costs, strict=True) if own]
            # The limit that counts a unit may just not apply to this request.
            if any(isinstance(it.cost, Mapping) for it in charges) and not settled:
                raise ValueError(f"no limit of this request counts {' or '.join(cost)}")
        else:
            # A flood guard that counts requests must not be charged a number of tokens.
            priced = [it for it in charges if it.limit.rule.cost is not None]
            settled = [(charge, cost) for charge in priced or charges]
        if settled and all(charge.is_stated for charge, _ in settled):
            raise ValueError("this request's cost has already been settled")
        for charge, true_cost in settled:
            if not charge.is_stated:
                charge.settle(self, true_cost)
                charge.is_stated = True
        self.deductions = [it for it in self.deductions if not it.is_stated]

    async def deduct(self, response: object, on_loop: bool) -> None:
        """Runs each `deduct_when`, once."""
        deductions, self.deductions = self.deductions, ()
        for charge in deductions:
            await Admission(self, charge.request, on_loop).deduct(charge, response)

    def streaming(self, current: ContextVar[Any], parts: Iterable[T]) -> Iterator[T]:
        """Makes this the present request whenever a part of its body is being made."""
        iterator = iter(parts)
        while True:
            token = current.set(self)
            try:
                part = next(iterator)
            except StopIteration:
                return
            finally:
                current.reset(token)
            yield part

    async def streaming_async(
        self, current: ContextVar[Any], parts: AsyncIterable[T]
    ) -> AsyncIterator[T]:
        iterator = aiter(parts)
        while True:
            token = current.set(self)
            try:
                part = await anext(iterator)
            except StopAsyncIteration:
                return
            finally:
                current.reset(token)
            yield part

    def release(self) -> None:
        """Gives back the request's places in concurrency limits."""
        releases, self.releases = self.releases, ()
        for release in releases:
            release()


def new_context(site: Site, source: Any, respond: Any = None) -> RequestContext:
    """`respond` is the server's `start_response` or `send`."""
    context = RequestContext(respond)
    context.site = site
    context.source = source
    context.request = context.plan = None
    context.decided = context.deductions = context.releases = ()
    context.asked = []
    context.free = False
    context.sees_response = True
    return context
