"""A crowd of asyncio tasks waiting on one limiter."""

import asyncio
import time

from harness import Row
from tidegate import LeakyBucket, Limiter

TASKS = 10_000
RATE = 5_000


async def crowd(policy):
    limiter, order = Limiter(policy), []

    async def task(number):
        async with limiter:
            order.append((number, time.perf_counter()))

    started = time.process_time()
    await asyncio.gather(*map(task, range(TASKS)))
    assert [number for number, _ in order] == list(range(TASKS))
    # The first half leaves while tasks are still being started, or in the opening burst.
    half = TASKS // 2
    return time.process_time() - started, half / (order[-1][1] - order[-1 - half][1])


def rows():
    for name, policy in [("bare rate", f"{RATE // 10}/100ms"), ("paced", LeakyBucket(f"{RATE}/s"))]:
        cpu, rate = asyncio.run(crowd(policy))
        work = f"{TASKS:,} asyncio waiters at {RATE:,} a second, {name}"
        yield Row("Waiting", f"{work}: processor time", cpu * 1e3, unit="ms")
        yield Row("Waiting", f"{work}: rate reached", 100 * rate / RATE, unit="%")
