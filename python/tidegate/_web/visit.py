"""Taking one request through limits that have callbacks, wait, or live on a server.

It is written once, as coroutines. Flask's never suspend, so it runs them with no event loop.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tidegate._errors import RateLimited
from tidegate._native import Decision, Limiter, _Budgets, _Tab
from tidegate._types import Cost, Key, Seconds
from tidegate._web.binding import Binding
from tidegate._web.plans import Meter, Stage
from tidegate._web.rules import Callback, Stack, parse, renamed

T = TypeVar("T")

# What callbacks mostly return, which is quicker to recognise than an awaitable.
_PLAIN = frozenset([str, bool, int, tuple, type(None)])


@dataclass(slots=True)
class Charge:
    meter: Meter
    policies: Stack
    key: Key
    cost: Cost

    def open(self) -> _Budgets:
        return self.meter.open(self.policies)


class Refusal:
    """The fields that both frameworks' `RateLimitExceeded` have."""

    detail: Any
    headers: Any

    def _describe(self, tab: _Tab, message: str | None) -> None:
        self.detail = message or tab.detail()
        self.headers = dict(tab.wsgi_headers([]))
        seconds = self.headers.get("Retry-After")
        self.retry_after: Any = seconds and int(seconds)
        self._body, self._media_type = tab.problem(self.detail)


class Visit(ABC):
    """One request, as far as one limiter is concerned."""

    def __init__(self, binding: Binding, tab: _Tab, source: Any, request: object = None) -> None:
        self.binding = binding
        self.tab = tab
        # The WSGI environ or the ASGI scope.
        self.source = source
        # What callbacks are given, if they take anything.
        self.request = request

    @abstractmethod
    async def result_of(self, awaitable: Awaitable[T]) -> T:
        """Awaits what an async callback returned."""

    @abstractmethod
    async def use_store(self, call: Callable[[], T]) -> T:
        """Makes a call that blocks if the store is remote."""

    @abstractmethod
    async def wait(
        self, limiter: Limiter, key: Key, cost: Cost, timeout: Seconds | None
    ) -> Decision:
        """Acquires from a limiter."""

    @abstractmethod
    def on_response(self, charge: Charge) -> None:
        """Arranges for `deduct` to be called with the response."""

    @abstractmethod
    def refusal(self, message: str | None) -> Exception:
        """The framework's exception for the refusal that the tab holds."""

    async def call(self, callback: Callback, argument: object) -> Any:
        result = callback.function(argument) if callback.takes_argument else callback.function()
        if type(result) in _PLAIN or not inspect.isawaitable(result):
            return result
        return await self.result_of(result)

    async def is_filtered(self) -> bool:
        for callback in self.binding.settings.filters:
            if await self.call(callback, self.request):
                return True
        return False

    async def admit(self, stage: Stage) -> None:
        """Charges the request to all of the stage's limits, or raises having refunded it."""
        now = charges = []
        for meter in stage.meters:
            if charge := await self._price(meter):
                charges.append(charge)
        if stage.waits:
            now = [charge for charge in charges if not charge.meter.rule.waits]
            # A request that is sure to be refused should not wait first.
            if now and (at := await self.use_store(partial(self._charge, now, True))) is not None:
                raise await self.refusal_by(now[at].meter)
            for charge in charges:
                if charge.meter.rule.waits:
                    await self._wait_for(charge)
        if stage.remote and now:
            at = await self.use_store(partial(self._charge, now, False))
        else:
            at = self._charge(now, False)
        if at is not None:
            raise await self.refusal_by(now[at].meter)
        for charge in charges:
            if charge.meter.rule.deduct_when:
                self.on_response(charge)

    async def deduct(self, charge: Charge, response: object) -> None:
        """Gives a charge back if its `deduct_when` says so."""
        callback = charge.meter.rule.deduct_when
        if callback and not await self.call(callback, response):
            await self.use_store(partial(self.tab.refund, charge.open(), charge.key))

    async def refusal_by(self, meter: Meter) -> Exception:
        message = meter.rule.error_message
        if isinstance(message, Callback):
            return self.refusal(str(await self.call(message, self.request)))
        return self.refusal(message)

    async def _price(self, meter: Meter) -> Charge | None:
        """Runs a limit's callbacks. None means that it does not apply to this request."""
        rule, request = meter.rule, self.request
        if rule.exempt_when and await self.call(rule.exempt_when, request):
            return None
        if isinstance(rule.limit, Callback):
            if (limit := await self.call(rule.limit, request)) is None:
                return None
            try:
                policies = self.binding.bounded(rule.limit, parse(limit), meter.where)
            except (TypeError, ValueError) as error:
                raise renamed(error, meter.where) from None
        else:
            policies = rule.limit
        if key_func := meter.key_func:
            key = await self.call(key_func, request)
        else:
            key = self.binding.settings.clients.key(self.source)
        cost = await self.call(rule.cost, request) if isinstance(rule.cost, Callback) else rule.cost
        return Charge(meter, policies, "" if key is None else key, cost)

    def _charge(self, charges: list[Charge], peek: bool) -> int | None:
        try:
            return self.tab.charge([(it.open(), it.key, it.cost) for it in charges], peek)
        except (TypeError, ValueError):
            for charge in charges:
                _check(charge)
            raise

    async def _wait_for(self, charge: Charge) -> None:
        budgets = await self.use_store(partial(_check, charge))
        try:
            timeout = charge.meter.rule.timeout
            decision = await self.wait(budgets.limiter, charge.key, charge.cost, timeout)
        except RateLimited as refusal:
            decision = refusal.decision
        await self.use_store(partial(self.tab.enter, budgets, charge.key, decision))
        if not decision:
            raise await self.refusal_by(charge.meter)


def _check(charge: Charge) -> _Budgets:
    """Opens a charge's limit, and names it if a callback gave something that it cannot take."""
    try:
        charge.open().limiter._validate(charge.key, charge.cost, None)
    except (TypeError, ValueError) as error:
        raise renamed(error, charge.meter.where) from None
    return charge.open()
