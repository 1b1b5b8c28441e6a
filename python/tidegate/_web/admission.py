"""Deciding a group of limits that has callbacks, waits, bans or a remote store.

It is written once, as coroutines. Off an event loop they never suspend, so `run_blocking` can run
them.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tidegate._errors import RateLimited
from tidegate._native import _Budgets, _RequestCharges
from tidegate._types import Cost, Key
from tidegate._web import bans
from tidegate._web.results import Amount, RequestLimit
from tidegate._web.rules import Callback, naming, renamed

if TYPE_CHECKING:
    from tidegate._web.app_state import AppState
    from tidegate._web.plan import LimitGroup
    from tidegate._web.request import RequestContext
    from tidegate._web.routes import BoundRule

T = TypeVar("T")

# What `charge_fixed` returns when it has charged nothing, and leaves the group to `Admission`.
UNDECIDED = -1
# What callbacks mostly return, which is quicker to recognise than an awaitable.
_PLAIN = frozenset([str, bool, int, tuple, type(None)])


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking decision was suspended")


@dataclass(slots=True, eq=False)
class Charge:
    """What one request asks of one limit."""

    limit: BoundRule
    budgets: _Budgets
    key: Key
    cost: Cost
    # The key as `key_func` gave it, before a scope or path was added.
    client: Key
    # What its callbacks were given.
    request: Any = None
    # Whether the app has stated its true cost.
    is_stated: bool = False

    def describe(self, charges: _RequestCharges) -> list[RequestLimit]:
        return [
            RequestLimit(name, Amount(count), left, reset, wait, self.key, self.limit.rule.shared)
            for name, count, left, reset, wait in charges.readings(self.budgets, self.key)
        ]

    def settle(self, charges: _RequestCharges, cost: Cost) -> None:
        with naming(self.limit.where):
            charges.settle_charge(self.budgets, self.key, cost)

    def check(self) -> None:
        """Names the limit if a callback gave a key or cost that it cannot take."""
        with naming(self.limit.where):
            self.budgets.limiter._validate(self.key, self.cost, None)


def fixed_charges(
    context: RequestContext, group: LimitGroup, keys: list[Any] | None
) -> list[Charge]:
    """What the fast path asked for."""
    charges = []
    for limit, key in zip(group.limits, keys or [None] * len(group.limits), strict=True):
        key = limit.state.settings.clients.key(context.source) if key is None else key
        cost: Any = limit.rule.cost
        charges.append(Charge(limit, limit.budgets, key, 1 if cost is None else cost, key))
    return charges


class Admission:
    """Takes one request through one group."""

    __slots__ = ("_context", "_on_loop", "_request")

    def __init__(self, context: RequestContext, request: Any, on_loop: bool) -> None:
        self._context = context
        self._request = context.site.request_of(context, (), {}) if request is None else request
        self._on_loop = on_loop

    async def decide(self, group: LimitGroup, keys: list[Any] | None = None) -> None:
        """Admits the request, or raises having charged it to none of the group's limits.

        `keys` are what the key functions returned, if the fast path has called them.
        """
        context = self._context
        limits, banning = list(enumerate(group.limits)), group.banning
        if group.has_filters and (freed := await self._freed_by_filters(group)):
            limits = [(at, it) for at, it in limits if it.state not in freed]
            banning = [state for state in banning if state not in freed]

        charges, places = [], []
        for at, limit in limits:
            rule = limit.rule
            if rule.exempt_when and await self._call(rule.exempt_when, self._request):
                continue
            if (rule.deduct_when or rule.is_concurrency) and not context.sees_response:
                raise RuntimeError(
                    f"{limit.where} cannot be enforced, since tidegate will not see this response "
                    "being sent; set the limiter up on the app, and use the limit on a handler"
                )
            if not rule.is_concurrency:
                if charge := await self._price(limit, keys and keys[at], keys is not None):
                    charges.append(charge)
            elif not limit.state.settings.dry_run:
                places.append((limit, await self._key(limit, None, False)))
        checks = await self._ban_checks(group, banning, charges) if banning else []

        held, waited = context.releases, []
        try:
            waiting = [it for it in charges if it.limit.waits]
            now = [it for it in charges if not it.limit.waits] if waiting else charges
            # A request that is sure to be refused should neither wait nor take a place first.
            if waiting or places:
                await self._charge(group, checks, now, peek=True)
                for limit, key in places:
                    await self._take_place(group, limit, key)
                for charge in waiting:
                    await self._wait_for(group, charge)
                    waited.append(charge)
            await self._charge(group, checks, now, peek=False)
        except BaseException as error:
            for charge in waited:
                charge.settle(self._context, 0)
            if not isinstance(error, Exception):
                context.refund_joined(group)
            taken, context.releases = context.releases[len(held) :], held
            for release in taken:
                release()
            raise

        context.asked.append((group, charges, None))
        if deductions := [it for it in charges if it.limit.rule.deduct_when]:
            if not context.deductions:
                context.site.expect_response(context)
            context.deductions = [*context.deductions, *deductions]

    async def refuse(self, group: LimitGroup, charges: list[Charge], longest: Charge) -> NoReturn:
        """Raises the refusal, after counting it towards the client's ban."""
        for state in group.banning:
            if state.bans.automatic:
                await self._count_towards_ban(state, charges)
        described = max(longest.describe(self._context), key=lambda it: it.retry_after)
        await self._raise(group, longest.limit.state, longest.limit, described)

    async def deduct(self, charge: Charge, response: object) -> None:
        """Refunds a charge if its `deduct_when` says so, or else asks for its cost again."""
        rule = charge.limit.rule
        assert rule.deduct_when
        if not await self._call(rule.deduct_when, response):
            charge.settle(self._context, 0)
        elif isinstance(rule.cost, Callback):
            cost = await self._call(rule.cost, self._request)
            if cost != charge.cost:
                charge.settle(self._context, cost)

    async def _call(self, callback: Callback, argument: object) -> Any:
        arguments = (argument,) if callback.takes_argument else ()
        if self._on_loop:
            result = self._context.site.call_on_loop(callback.function, *arguments)
        else:
            result = callback.function(*arguments)
        return result if type(result) in _PLAIN else await self._resolve(result)

    async def _resolve(self, result: Any) -> Any:
        while inspect.isawaitable(result):
            result = await result if self._on_loop else self._context.site.await_blocking(result)
        return result

    async def _freed_by_filters(self, group: LimitGroup) -> list[AppState]:
        """The limiters whose request filters free this request from the group's limits."""
        freed = []
        for state in dict.fromkeys(it.state for it in group.limits):
            if await self._is_filtered(state):
                freed.append(state)
        return freed

    async def _is_filtered(self, state: AppState) -> bool:
        for callback in state.owner._filters:
            if await self._call(callback, self._request):
                return True
        return False

    async def _key(self, limit: BoundRule, known: Any, is_known: bool) -> Any:
        if is_known:
            key = await self._resolve(known)
        else:
            key = limit.key_func and await self._call(limit.key_func, self._request)
        return limit.state.settings.clients.key(self._context.source) if key is None else key

    async def _price(self, limit: BoundRule, known_key: Any, is_known: bool) -> Charge | None:
        """Runs a limit's callbacks. None means that it does not apply to this request."""
        rule, request, context = limit.rule, self._request, self._context
        key = None
        if isinstance(rule.limit, Callback):
            if rule.limit.takes_key:
                key = await self._key(limit, known_key, is_known)
            rates = await self._call(rule.limit, key if rule.limit.takes_key else request)
            if rates is None:
                return None
            try:
                budgets = limit.view(rates)
            except (TypeError, ValueError) as error:
                raise renamed(error, limit.where) from None
        else:
            budgets = limit.budgets
        if key is None:
            key = await self._key(limit, known_key, is_known)
        client = key
        if isinstance(rule.scope, Callback):
            assert context.plan
            key = (await self._call(rule.scope, context.plan.route.name), key)
        if limit.by_path:
            key = (context.site.path_of(context), key)
        cost = (
            await self._call(rule.cost, request) if isinstance(rule.cost, Callback) else rule.cost
        )
        given: Any = 1 if rule.cost is None else cost
        return Charge(limit, budgets, key, given, client, request)

    async def _ban_checks(
        self, group: LimitGroup, banning: Any, charges: list[Charge]
    ) -> list[tuple[AppState, Key]]:
        """The keys under which the client may be banned, by each limiter."""
        checks: list[tuple[AppState, Key]] = []
        for state in banning:
            own, store = [it for it in charges if it.limit.state is state], state.bans
            if not own and store.is_due_for_poll():
                store.note_marker(not await self._ask_marker(store))
            may_exist = store.may_exist()
            # A request that goes to Redis anyway checks its bans in the same round trip.
            if not may_exist and not (own and store.remote):
                continue
            keys = [state.settings.clients.key(self._context.source), *(it.client for it in own)]
            key_func = state.settings.key_func
            used = any(it.limit.key_func == key_func for it in own)
            # No limit here needs these callbacks, and they may depend on code that has not run
            # yet. So their errors must not fail the request.
            with contextlib.suppress(Exception):
                if not own and await self._is_filtered(state):
                    continue
                if may_exist and key_func and not used:
                    key = await self._call(key_func, self._request)
                    store.limiter._validate(key, 0, None)
                    keys += [] if key is None else [key]
            checks += [(state, bans.client_key(key)) for key in keys]
        return checks

    async def _ask_marker(self, store: bans.Bans) -> bool:
        """Whether the marker admits a call, which it does while nobody is banned."""
        if self._on_loop:
            return bool(await store.limiter.check_async(bans.MARKER, 0))
        return bool(store.limiter.check(bans.MARKER, 0))

    async def _charge(
        self,
        group: LimitGroup,
        checks: list[tuple[AppState, Key]],
        charges: list[Charge],
        peek: bool,
    ) -> None:
        """Checks the bans and charges the limits, in one transaction."""
        wanted = [(it.budgets, it.key, it.cost, self._may_ban(it)) for it in charges]
        wanted += [(state.bans.budgets, key, 0, False) for state, key in checks]
        if not wanted:
            return
        try:
            refused = self._context.charge(wanted, peek, group.repeats, self._on_loop)
        except (TypeError, ValueError):
            for charge in charges:
                charge.check()
            raise
        if refused is not None and not isinstance(refused, int):
            refused = await refused
        if refused is None:
            return
        self._context.asked.append((group, charges, None))
        for state, key in checks:
            if ban := self._ban_on(state, key):
                await self._raise(group, state, None, ban)
        await self.refuse(group, charges, charges[refused])

    def _ban_on(self, state: AppState, key: Key) -> RequestLimit | None:
        waits = (wait for *_, wait in self._context.readings(state.bans.budgets, key) if wait)
        return next((RequestLimit("ban", Amount(), 0, it, it, key) for it in waits), None)

    def _may_ban(self, charge: Charge) -> bool:
        """Whether a refusal may count towards the limit's own ban."""
        return bool(charge.limit.rule.ban) and not self._is_proxy(charge.limit.state, charge.client)

    def _is_proxy(self, state: AppState, key: Key) -> bool:
        """Whether the key is the address of a peer that may stand for many clients."""
        clients, source = state.settings.clients, self._context.source
        return bans.client_key(key) == clients.key(source) and clients.looks_like_proxy(source)

    async def _wait_for(self, group: LimitGroup, charge: Charge) -> None:
        charge.check()
        limiter = charge.budgets.limiter
        arguments: Any = {"key": charge.key, "cost": charge.cost}
        arguments["timeout"] = charge.limit.rule.timeout
        try:
            if self._on_loop:
                decision = await limiter.acquire_async(**arguments)
            else:
                decision = limiter.acquire(**arguments)
        except RateLimited as refusal:
            decision = refusal.decision
        self._context.record(charge.budgets, charge.key, charge.cost, decision)
        if not decision:
            self._context.asked.append((group, [charge], None))
            await self.refuse(group, [charge], charge)

    async def _take_place(self, group: LimitGroup, limit: BoundRule, key: Key) -> None:
        count: Any = limit.rule.limit
        with naming(limit.where):
            limiter = limit.state.concurrency(limit.name, count)
        try:
            if self._on_loop:
                place = await limiter._enter_async(key, limit.rule.timeout)
            else:
                place = limiter._enter(key, limit.rule.timeout)
        except RateLimited as refusal:
            wait, shared = refusal.retry_after, limit.rule.shared
            self._context.note_refusal(wait)
            full = RequestLimit("concurrent", Amount(count), 0, wait, wait, key, shared)
            await self._raise(group, limit.state, limit, full)
        self._context.releases = [*self._context.releases, place.leave]

    async def _count_towards_ban(self, state: AppState, charges: list[Charge]) -> None:
        """Counts the refusal if it came from the client's own budget.

        A limit with another key, such as a tenant or an account name, may be spent by others.
        """
        address = state.settings.clients.key(self._context.source)
        for charge in charges:
            limit, key = charge.limit, bans.client_key(charge.client)
            if (
                limit.state is state
                and (key == address or limit.key_func == state.settings.key_func)
                and self._context.is_own_refusal(charge.budgets, charge.key)
                and not self._is_proxy(state, key)
            ):
                seconds = self._context.strike(state.bans.budgets, key, self._on_loop)
                if seconds := await self._resolve(seconds):
                    state.bans.note_automatic_ban(seconds)
                    self._context.note_refusal(seconds)
                return

    async def _raise(
        self, group: LimitGroup, state: AppState, limit: BoundRule | None, described: RequestLimit
    ) -> NoReturn:
        self._context.refund_joined(group)
        message = limit and limit.rule.error_message
        if isinstance(message, Callback):
            message = str(await self._call(message, self._request))
        if message:
            described = replace(described, error_message=message)
        site = self._context.site
        refusal = site.refusal._of(self._context, described)
        # The limit's own response wins over the limiter's.
        for on_breach in (state.settings.on_breach, limit and limit.rule.on_breach):
            if on_breach and site.is_response(response := await self._call(on_breach, described)):
                refusal.response = response
        site.note_refusal(self._context, refusal)
        raise refusal from None
