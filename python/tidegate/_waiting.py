"""Sleeping between a waiter's polls, on a thread or on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from functools import partial
from typing import TYPE_CHECKING

from tidegate._native import Decision, Limiter, _Waiter
from tidegate._offload import in_thread

if TYPE_CHECKING:
    from tidegate._types import Cost, Key, Seconds

# Some platforms cannot interrupt a lock's wait, and this bounds how late Ctrl-C is seen there.
_LONGEST_BLOCK = 1.0


def wait(waiter: _Waiter) -> Decision:
    asleep = threading.Lock()
    asleep.acquire()
    try:
        while not isinstance(step := waiter.poll(asleep.release), Decision):
            asleep.acquire(timeout=_LONGEST_BLOCK if step is None else min(step, _LONGEST_BLOCK))
        return step
    finally:
        waiter.close()


async def wait_async(waiter: _Waiter, remote: bool) -> Decision:
    loop = asyncio.get_running_loop()
    alarm: asyncio.Future[None]

    def ring() -> None:
        if not alarm.done():
            alarm.set_result(None)

    def wake() -> None:
        if asyncio._get_running_loop() is loop:
            ring()
        else:
            loop.call_soon_threadsafe(ring)

    def abandon(step: object) -> None:
        waiter.close()
        _refund(step)

    try:
        while True:
            alarm = loop.create_future()
            step: Decision | float | None
            if remote:
                asks_store, step = waiter.line_up(wake)
                if asks_store:
                    step = await in_thread(partial(waiter.poll, wake), abandon)
            else:
                step = waiter.poll(wake)
            if isinstance(step, Decision):
                return step
            timer = None if step is None else loop.call_later(step, ring)
            try:
                await alarm
            finally:
                if timer:
                    timer.cancel()
    finally:
        waiter.close()


async def acquire_async(
    limiter: Limiter, /, key: Key | None = None, cost: Cost = 1, timeout: Seconds | None = None
) -> Decision:
    return await limiter._enter(key, cost, timeout)


async def check_async(limiter: Limiter, /, key: Key | None = None, cost: Cost = 1) -> Decision:
    if limiter._remote:
        if (refusal := limiter._recall(key, cost)) is not None:
            return refusal
        return await in_thread(partial(limiter.check, key, cost), _refund)
    return limiter.check(key, cost)


def _refund(result: object) -> None:
    """Gives back an admission that arrived after its caller was cancelled."""
    if isinstance(result, Decision) and result:
        with contextlib.suppress(OSError):
            result.settle(0)
