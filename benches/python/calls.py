"""Single decisions from Python, beside limits, token-bucket and aiolimiter. Loops are included."""

import asyncio
import itertools
import os
import tempfile

import aiolimiter
import limits
import token_bucket
from harness import Row, medians
from limits import storage, strategies
from tidegate import FixedWindow, Limiter, SlidingLog, TokenBucket

AMPLE = "1000000000/minute"
COUNTER = "limits, sliding window counter"


def keys(calls):
    """One key, which suits limits best, since its expiry thread keeps walking all of them."""
    return itertools.repeat("user:12345", calls)


def allow(limiter):
    def case(calls):
        for key in keys(calls):
            limiter.allow(key)

    return case


def check(limiter):
    def case(calls):
        for key in keys(calls):
            limiter.check(key)

    return case


def decorated(limiter):
    function = limiter.limit(key=lambda key: key)(lambda key: None)

    def case(calls):
        for key in keys(calls):
            function(key)

    return case


def hit(strategy, rate):
    limiter, item = strategy(storage.MemoryStorage()), limits.parse(rate)

    def case(calls):
        for key in keys(calls):
            limiter.hit(item, key)

    return case


def consume():
    limiter = token_bucket.Limiter(10**9, 10**9, token_bucket.MemoryStorage())

    def case(calls):
        for key in keys(calls):
            limiter.consume(key)

    return case


def enter(loop, limiter):
    async def blocks(calls):
        for _ in range(calls):
            async with limiter:
                pass

    return lambda calls: loop.run_until_complete(blocks(calls))


def rows():
    counter = strategies.SlidingWindowCounterRateLimiter
    window, bucket = Limiter(AMPLE), Limiter(TokenBucket("1000000000/s"))
    fixed, unkeyed = Limiter(FixedWindow(AMPLE)), Limiter(AMPLE)

    allowing, checking, wrapped, theirs = medians(
        allow(window), check(window), decorated(window), hit(counter, AMPLE)
    )
    yield Row("Targets", "Python `allow(key)`, bare rate", allowing, COUNTER, theirs, 40)
    yield Row("Targets", "Python `check(key)`, bare rate", checking, COUNTER, theirs, 25)
    yield Row("Python", "decorated call with a key function", wrapped, COUNTER, theirs)

    ours, theirs = medians(allow(bucket), consume())
    yield Row("Targets", "Python `allow(key)`, token bucket", ours, "token-bucket", theirs, 7)

    loop = asyncio.new_event_loop()
    ours, theirs = medians(enter(loop, unkeyed), enter(loop, aiolimiter.AsyncLimiter(10**9, 60)))
    loop.close()
    yield Row("Targets", "`async with limiter`", ours, "aiolimiter", theirs, 5)

    ours, theirs = medians(allow(fixed), hit(strategies.FixedWindowRateLimiter, AMPLE))
    yield Row("Python", "`allow(key)`, fixed window", ours, "limits, fixed window", theirs)
    assert not any(limiter.stats().refused for limiter in (window, bucket, fixed, unkeyed))

    ours, theirs = medians(allow(Limiter("1/day")), hit(counter, "1/day"))
    yield Row("Python", "`allow(key)`, bare rate, refused", ours, COUNTER, theirs)
    moving = hit(strategies.MovingWindowRateLimiter, "5/day")
    ours, theirs = medians(allow(Limiter(SlidingLog("5/day"))), moving)
    yield Row("Python", "`allow(key)`, sliding log, refused", ours, "limits, moving window", theirs)

    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as base:
        os.environ["TIDEGATE_SHM_DIR"] = base
        shared = Limiter(AMPLE, storage_uri="shm://bench", name="calls")
        del os.environ["TIDEGATE_SHM_DIR"]
        ours, theirs = medians(allow(shared), allow(window))
    yield Row("Python", "`allow(key)`, shared memory", ours, "tidegate, in process", theirs)
