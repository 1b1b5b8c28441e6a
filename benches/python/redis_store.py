"""Decisions on one Redis server over loopback, beside limits on the same server."""

import itertools
import sys
from pathlib import Path

import limits
import redis
from calls import AMPLE, COUNTER
from harness import Row, medians
from limits import storage, strategies
from tidegate import FixedWindow, Limiter, SlidingLog, TokenBucket

sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))
from redis_servers import Server

SECTION = "Redis"
KEYS = [f"user:{number}" for number in range(1000)]


def keys(calls):
    """Many, so that a log has room for every call."""
    return itertools.islice(itertools.cycle(KEYS), calls)


def allow(limiter):
    def case(calls):
        for key in keys(calls):
            limiter.allow(key)

    return case


def hit(server, strategy, rate):
    limiter, item = strategy(storage.RedisStorage(f"redis://{server.address}")), limits.parse(rate)

    def case(calls):
        for key in keys(calls):
            limiter.hit(item, key)

    return case


def flood(call, *arguments):
    call(*arguments)
    assert not call(*arguments)

    def case(calls):
        for _ in range(calls):
            call(*arguments)

    return case


def server_share(server, case, calls=5000):
    """The nanoseconds of the server's processor, script and sockets together, that a call takes."""

    def seconds():
        info = server.ask("INFO", "cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    before = seconds()
    case(calls)
    return (seconds() - before) / calls * 1e9


def key_bytes(server, policy):
    server.ask("FLUSHALL")
    limiter = Limiter(policy, storage_uri=server.uri, name="memory")
    assert all(limiter.allow(key) for key in range(1000))
    with redis.Redis(unix_socket_path=server.socket) as client:
        return sum(map(client.memory_usage, client.keys("*}"))) / 1000


def rows():
    with Server() as server:

        def ours(policy):
            return Limiter(policy, storage_uri=server.uri, name="bench", on_store_error="raise")

        counter = strategies.SlidingWindowCounterRateLimiter
        window = ours(AMPLE)
        admitted, theirs = medians(allow(window), hit(server, counter, AMPLE))
        yield Row("Targets", "Redis `allow(key)`, admitted", admitted, COUNTER, theirs, 2)

        peer = counter(storage.RedisStorage(f"redis://{server.address}"))
        floods = flood(ours("1/day").allow, "k"), flood(peer.hit, limits.parse("1/day"), "k")
        refused, theirs = medians(*floods)
        yield Row("Targets", "Redis `allow(key)`, flood on one key", refused, COUNTER, theirs, 50)

        fixed, moving = strategies.FixedWindowRateLimiter, strategies.MovingWindowRateLimiter
        for work, policy, name, strategy, rate in [
            ("fixed window", FixedWindow(AMPLE), "limits, fixed window", fixed, AMPLE),
            (
                "sliding log",
                SlidingLog("1000/second"),
                "limits, moving window",
                moving,
                "1000/second",
            ),
            ("token bucket", TokenBucket(AMPLE), COUNTER, counter, AMPLE),
            (
                "three stacked limits",
                f"{AMPLE}; {AMPLE}; {AMPLE}",
                f"{COUNTER}, one",
                counter,
                AMPLE,
            ),
        ]:
            limiter = ours(policy)
            admitted, theirs = medians(allow(limiter), hit(server, strategy, rate))
            assert not limiter.stats().refused
            yield Row(SECTION, f"`allow(key)`, {work}", admitted, name, theirs)

        shares = [server_share(server, it) for it in (allow(window), hit(server, counter, AMPLE))]
        assert not window.stats().refused
        yield Row(SECTION, "the server's time for a decision", shares[0], COUNTER, shares[1])
        for work, policy in [("bare rate", "100/hour"), ("token bucket", TokenBucket("100/hour"))]:
            yield Row(SECTION, f"a key after one call, {work}", key_bytes(server, policy), unit="B")
