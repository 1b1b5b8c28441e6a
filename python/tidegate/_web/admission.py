"""Takes a request through one group of limits: runs the callbacks, and has native code decide.

What may have to wait is written once, as coroutines. Off an event loop they never suspend, so
`run_blocking` can run them.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias, TypeVar

from tidegate._errors import RateLimited
from tidegate._native import _Bans
from tidegate._types import Key
from tidegate._web.app_state import AppState
from tidegate._web.plan import BanChecks, Charge, LimitGroup, carries_no_guess
from tidegate._web.request import PLAIN, RequestContext
from tidegate._web.results import Amount, Refusal, RequestLimit
from tidegate._web.routes import BoundRule
from tidegate._web.rules import Callback, naming, renamed

T = TypeVar("T")
# The rest of a decision. Await it on an event loop, or else give it to `run_blocking`.
Pending: TypeAlias = Coroutine[Any, Any, None]
Charges: TypeAlias = tuple[Charge, ...]


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking decision was suspended")


def begin(
    context: RequestContext, group: LimitGroup, request: Any, on_loop: bool
) -> Pending | None:
    """Admits the request, or raises having charged it to none of the group's limits.

    None means that it is admitted, and nothing is left to await. Callbacks are given `request`, or
    else the context's own. Most groups need no coroutine, which would add half to a request's cost.
    """
    bans = group.bans
    if (charges := group.charges) is None:
        if (
            not group.is_plain
            or (on_loop and context.offloads_callbacks)
            or (group.lacking_keys and any(map(_Bans.may_have_any, group.lacking_keys)))
        ):
            return _decide(context, group, request, on_loop, {})
        charges = ()
        for limit, key_func, own_bans in group.keyed:
            if key_func is None:
                key = None
            elif key_func.takes_argument:
                key = key_func.function(context.request_of((), {}) if request is None else request)
            else:
                key = key_func.function()
            charges += ((limit.budgets, limit.cost, key, key, limit),)
            is_empty = not key and key is not None
            if is_empty or (type(key) not in PLAIN and inspect.isawaitable(key)):
                return _decide(context, group, request, on_loop, {it[4]: it[3] for it in charges})
            if own_bans:
                bans += ((own_bans, key),)
    context.asked += ((group, charges),)
    try:
        verdict = context.admit(charges, bans, context.source, group.repeats, on_loop)
    except (TypeError, ValueError):
        _check(*charges)
        raise
    if verdict is None:
        return None
    return _conclude(context, group, request, on_loop, charges, bans, verdict)


async def _decide(
    context: RequestContext,
    group: LimitGroup,
    request: Any,
    on_loop: bool,
    keys: dict[BoundRule, Any],
) -> None:
    """`begin`, for any group. `keys` has what the key functions that it has called returned."""
    if request is None:
        request = context.request_of((), {})
    limits = group.limits
    bans: BanChecks = tuple([(state.bans, None) for state in group.banning])
    for state in group.filtering:
        if await _is_filtered(context, state, request, on_loop):
            limits = [it for it in limits if it.state is not state]
            bans = tuple(it for it in bans if it[0] is not state.bans)

    charges: Charges = ()
    # Each concurrency limit and its key.
    places: tuple[tuple[BoundRule, Key], ...] = ()
    key: Any
    for limit in limits:
        try:
            if limit in keys:
                key = await context.resolve(keys[limit], on_loop)
                charges += (Charge(limit.budgets, limit.cost, key, key, limit),)
            elif not await _applies(context, limit, request, on_loop):
                continue
            elif not limit.rule.is_concurrency:
                charges += await _price(context, limit, request, on_loop)
            elif not limit.state.settings.dry_run:
                key = limit.key_func and await context.result_of(limit.key_func, request, on_loop)
                places += ((limit, context.or_address(key, limit)),)
        except Exception as error:
            _swallow(error, limit.state, limit.where)
    if group.bans_keys:
        bans = await _with_keys(context, group, request, on_loop, charges, bans)

    context.asked += ((group, charges),)
    if group.waits:
        await _wait_and_admit(context, group, request, on_loop, charges, bans, places)
    elif (verdict := _admit(context, group, on_loop, charges, bans)) is not None:
        await _conclude(context, group, request, on_loop, charges, bans, verdict)
    if deductions := [(it, request) for it in charges if _may_be_refunded(context, it)]:
        context.expect_deductions(deductions)


def _swallow(error: Exception, state: AppState, skipped: str) -> None:
    """Logs a callback's error under `swallow_errors`, and otherwise raises it."""
    if isinstance(error, Refusal) or not state.settings.swallows_errors:
        raise error
    logging.getLogger("tidegate").error("%s was skipped, after this error", skipped, exc_info=error)


async def _result_or_none(
    context: RequestContext, state: AppState, callback: Callback, argument: Any, on_loop: bool
) -> Any:
    try:
        return await context.result_of(callback, argument, on_loop)
    except Exception as error:
        _swallow(error, state, "a callback")
        return None


def _may_be_refunded(context: RequestContext, charge: Charge) -> bool:
    """Asking for a challenge must not spend the empty key's budget, or nobody could log in."""
    if charge.limit.rule.deduct_when:
        return True
    if not (charge.has_empty_key() and context.sees_response and context.plan):
        return False
    # In HTTP/2, a POST may have a body that no header announces.
    return context.plan.method == "GET" and carries_no_guess(context.header)


def _admit(
    context: RequestContext,
    group: LimitGroup,
    on_loop: bool,
    charges: Charges,
    bans: BanChecks,
    peek: bool = False,
) -> Any:
    try:
        return context.admit(charges, bans, context.source, group.repeats, on_loop, peek)
    except (TypeError, ValueError):
        _check(*charges)
        raise


def _check(*charges: Charge) -> None:
    """Names the limit if a callback gave a key or cost that it cannot take."""
    for budgets, cost, _, key, limit in charges:
        with naming(limit.where):
            budgets.limiter._validate(key, cost, None)


async def _conclude(
    context: RequestContext,
    group: LimitGroup,
    request: Any,
    on_loop: bool,
    charges: Charges,
    bans: BanChecks,
    verdict: Any,
    peek: bool = False,
) -> None:
    """Awaits the verdict of a remote store, and raises it if it is a refusal."""
    if verdict is not None and not isinstance(verdict, tuple):
        verdict = await verdict
    if verdict is None:
        return
    if request is None:
        request = context.request_of((), {})
    index, ban = verdict
    if ban is None:
        charge = Charge(*charges[index])
        if charge.has_empty_key():
            charge.limit.state.warn_of_empty_key(charge.limit.where)
        limit, described = (
            charge.limit,
            max(context.describe(charge), key=lambda it: it.retry_after),
        )
        await _refuse(context, group, request, on_loop, limit.state, limit, described)

    (own_bans, key), (is_on_address, seconds) = bans[index], ban
    state = next(it for it in group.banning if it.bans is own_bans)
    # Where a limiter has no limit, only a banned client pays for its request filters. They may
    # depend on code that has not run yet, so their errors must not fail the request.
    is_freed = False
    with contextlib.suppress(Exception):
        has_run = state in group.filtering
        is_freed = not has_run and await _is_filtered(context, state, request, on_loop)
    if is_freed:
        bans = bans[:index] + bans[index + 1 :]
        verdict = _admit(context, group, on_loop, charges, bans, peek)
        return await _conclude(context, group, request, on_loop, charges, bans, verdict, peek)
    context.note_refusal(seconds)
    if is_on_address or key is None:
        key = state.settings.clients.key(context.source)
    described = RequestLimit("ban", Amount(), 0, seconds, seconds, key)
    await _refuse(context, group, request, on_loop, state, None, described)


async def _refuse(
    context: RequestContext,
    group: LimitGroup,
    request: Any,
    on_loop: bool,
    state: AppState,
    limit: BoundRule | None,
    described: RequestLimit,
) -> NoReturn:
    context.refund_joined(group)
    message = limit and limit.rule.error_message
    if isinstance(message, Callback):
        message = str(await _result_or_none(context, state, message, request, on_loop) or "")
    if message:
        described = replace(described, error_message=message)
    refusal = context.refusal._of(context, described)
    # The limit's own response wins over the limiter's.
    for on_breach in filter(
        None, (state.settings.on_breach, limit.rule.on_breach if limit else None)
    ):
        response = await _result_or_none(context, state, on_breach, described, on_loop)
        if context.is_response(response):
            refusal.response = response
    context.before_refusal(refusal)
    raise refusal from None


async def _is_filtered(
    context: RequestContext, state: AppState, request: Any, on_loop: bool
) -> bool:
    for callback in state.owner._filters:
        if await _result_or_none(context, state, callback, request, on_loop):
            return True
    return False


async def _applies(context: RequestContext, limit: BoundRule, request: Any, on_loop: bool) -> bool:
    rule = limit.rule
    if rule.exempt_when and await context.result_of(rule.exempt_when, request, on_loop):
        return False
    if (rule.deduct_when or rule.is_concurrency) and not context.sees_response:
        raise RuntimeError(
            f"{limit.where} cannot be enforced, since tidegate will not see this response "
            "being sent; set the limiter up on the app, and use the limit on a handler"
        )
    return True


async def _price(context: RequestContext, limit: BoundRule, request: Any, on_loop: bool) -> Charges:
    """Runs a limit's callbacks. It gives one charge, or none if its callable sets no limit."""
    rule, result_of, client = limit.rule, context.result_of, None
    takes_key = isinstance(rule.limit, Callback) and rule.limit.takes_key
    if takes_key and limit.key_func:
        client = await result_of(limit.key_func, request, on_loop)
    if isinstance(rule.limit, Callback):
        argument = context.or_address(client, limit) if takes_key else request
        if (rates := await result_of(rule.limit, argument, on_loop)) is None:
            return ()
        try:
            budgets = limit.view(rates)
        except (TypeError, ValueError) as error:
            raise renamed(error, limit.where) from None
    else:
        budgets = limit.budgets
    if not takes_key and limit.key_func:
        client = await result_of(limit.key_func, request, on_loop)

    key = client
    if isinstance(rule.scope, Callback):
        assert context.plan
        scope = await result_of(rule.scope, context.plan.route.name, on_loop)
        key = (scope, context.or_address(key, limit))
    if limit.by_path:
        key = (context.path(), context.or_address(key, limit))
    cost = limit.cost
    if isinstance(cost, Callback):
        cost = await context.cost_from(cost, request, on_loop)
    return (Charge(budgets, cost, client, key, limit),)


async def _with_keys(
    context: RequestContext,
    group: LimitGroup,
    request: Any,
    on_loop: bool,
    charges: Charges,
    bans: BanChecks,
) -> BanChecks:
    """Gives each limiter's bans the key of that limiter's own `key_func`."""
    keys = {it.limit.state.bans: it.client for it in charges if it.limit.has_limiters_key}
    for state in group.banning:
        key_func = state.settings.key_func
        if key_func and state.bans not in keys and state.bans.may_have_any():
            # No limit here needs this callback, and it may depend on code that has not run yet.
            with contextlib.suppress(Exception):
                key = await context.result_of(key_func, request, on_loop)
                state.bans.limiter._validate(key, 0, None)
                keys[state.bans] = key
    return tuple([(it, keys.get(it)) for it, _ in bans])


async def _wait_and_admit(
    context: RequestContext,
    group: LimitGroup,
    request: Any,
    on_loop: bool,
    charges: Charges,
    bans: BanChecks,
    places: Sequence[tuple[BoundRule, Key]],
) -> None:
    """Takes the places and waits for the limits that have a `timeout`, and charges the rest."""

    async def conclude(charges: Charges, verdict: Any, peek: bool = False) -> None:
        await _conclude(context, group, request, on_loop, charges, bans, verdict, peek)

    held, waited = context.places, []
    rest = tuple(it for it in charges if not it.limit.waits)
    try:
        # A request that is sure to be refused should neither wait nor take a place first.
        await conclude(rest, _admit(context, group, on_loop, rest, bans, peek=True), peek=True)
        for limit, key in places:
            if full := await _take_place(context, limit, key, on_loop):
                await _refuse(context, group, request, on_loop, limit.state, limit, full)
        for charge in (it for it in charges if it.limit.waits):
            if (decision := await _wait_for(context, group, charge, on_loop)) is None:
                continue
            verdict = context.admit_after_wait(charge, decision, bans, context.source, on_loop)
            await conclude((charge,), verdict)
            waited.append(charge)
        await conclude(rest, _admit(context, group, on_loop, rest, bans))
    except BaseException as error:
        context.refund(waited)
        if not isinstance(error, Exception):
            context.refund_joined(group)
        taken, context.places = context.places[len(held) :], held
        for place in taken:
            place.leave()
        raise


async def _wait_for(
    context: RequestContext, group: LimitGroup, charge: Charge, on_loop: bool
) -> Any:
    """The decision, whether it admits the charge or not, or None if the request has paid it."""
    _check(charge)
    timeout = charge.limit.rule.timeout
    try:
        answer = context.acquire(charge, timeout, context.source, group.repeats, on_loop)
        return await answer if on_loop and answer is not None else answer
    except RateLimited as refusal:
        return refusal.decision


async def _take_place(
    context: RequestContext, limit: BoundRule, key: Key, on_loop: bool
) -> RequestLimit | None:
    """Takes a place in a concurrency limit, or describes why there is none."""
    count: Any = limit.rule.limit
    with naming(limit.where):
        limiter = limit.state.concurrency(limit.name, count)
    try:
        if on_loop:
            place = await limiter._enter_async(key, limit.rule.timeout)
        else:
            place = limiter._enter(key, limit.rule.timeout)
    except RateLimited as refusal:
        wait = refusal.retry_after
        context.note_refusal(wait)
        return RequestLimit("concurrent", Amount(count), 0, wait, wait, key, limit.rule.shared)
    context.add_place(place)
    return None
