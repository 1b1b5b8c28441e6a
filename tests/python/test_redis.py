"""Redis from Python: processes, event loops and greenlets, on real servers."""

import asyncio
import logging
import multiprocessing
import subprocess
import sys
import textwrap

import pytest
from redis_servers import Server, cluster, eventually
from tidegate import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    RateLimited,
    SlidingLog,
    SlidingWindow,
    StoreError,
    TokenBucket,
)

# Forking while counts are being sent is part of what is tested.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

KEYS = [None, "", "{}", "{a}b", "}{"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SHM_DIR", str(tmp_path))
    with Server() as server:
        yield server


@pytest.fixture(scope="module", params=["standalone", "cluster"])
def uri(request):
    with cluster() if request.param == "cluster" else Server() as it:
        yield getattr(it, "uri", it)


def strict(policy, uri, name="test"):
    """A failure is an error, so that no test passes on the fall-back."""
    return Limiter(policy, storage_uri=uri, name=name, on_store_error="raise")


def compete(limiters, start, results):
    start.wait()
    results.put([sum(it.allow(key) for _ in range(40)) for it in limiters for key in KEYS])


def totals_of_four_processes(method, limiters):
    context = multiprocessing.get_context(method)
    start, results = context.Barrier(4), context.Queue()
    workers = [context.Process(target=compete, args=(limiters, start, results)) for _ in range(4)]
    for worker in workers:
        worker.start()
    counts = [results.get(timeout=60) for _ in workers]
    for worker in workers:
        worker.join()
    return [sum(column) for column in zip(*counts, strict=True)]


def run(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_processes_admit_exactly_the_limit(uri, method):
    kinds = FixedWindow, SlidingWindow, SlidingLog, TokenBucket
    limiters = [strict(kind("100/year"), uri, method) for kind in kinds]
    # A forked child inherits these connections, and must not use them.
    assert all(limiter.allow("the parent's") for limiter in limiters)
    assert totals_of_four_processes(method, limiters) == [100] * len(kinds) * len(KEYS)
    assert all(limiter.peek("the parent's").remaining == 99 for limiter in limiters)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_one_budget_while_redis_is_down(server, method):
    limiter = Limiter("100/hour", storage_uri=server.uri, name="test")
    server.kill()
    assert totals_of_four_processes(method, [limiter]) == [100] * len(KEYS)


def test_a_short_script_leaves_its_counts_and_its_lower_rate_behind(server):
    script = """
        import sys
        from tidegate import Limiter, TokenBucket
        limiter = Limiter(TokenBucket("3/minute"), storage_uri=sys.argv[1], name="test")
        [limiter.allow("k") for _ in range(5)]
        limiter.set_rate("3/hour")
    """
    run(script, server.uri)
    [budget] = server.ask("KEYS", "*}")
    assert server.ask("TTL", budget) > 1800
    stats = strict(TokenBucket("3/minute"), server.uri).stats()
    assert (stats.allowed, stats.refused) == (3, 2)


def test_signals_neither_fail_a_call_nor_stretch_its_timeout(server):
    script = """
        import signal, sys, time
        from tidegate import Limiter
        limiter = Limiter("5/hour", storage_uri=sys.argv[1], name="test")
        signal.signal(signal.SIGALRM, lambda *_: None)
        print(flush=True), input()
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        started = time.monotonic()
        print(limiter.check().degraded, time.monotonic() - started)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), server.impatient_uri]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child:
        child.stdout.readline()
        with server.frozen():
            degraded, seconds = child.communicate("\n", timeout=60)[0].split()
    assert degraded == "True"
    assert 0.99 < float(seconds) < 3


def test_a_stalled_server_does_not_block_the_event_loop(server):
    limiter = strict("10/hour", server.uri)

    async def main():
        earlier = await limiter.check_async("k", 5)
        with server.frozen():
            calls = asyncio.gather(limiter.check_async("k"), limiter.acquire_async("k"))
            earlier.settle(0)
            await asyncio.sleep(0.2)
            assert not calls.done()
        assert all(await calls)

    asyncio.run(main())
    eventually(lambda: limiter.peek("k").remaining == 8)


def test_a_call_that_is_cancelled_on_its_way_spends_nothing(server):
    limiter = strict("10/hour", server.uri)

    async def main():
        with server.frozen(), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(limiter.check_async("k", 4), 0.3)

    asyncio.run(main())
    eventually(lambda: limiter.stats().allowed == 1 and limiter.peek("k").remaining == 10)


def test_a_remembered_refusal_is_awaited_without_a_sleep(server):
    limiter = strict("1/hour", server.uri)
    assert limiter.allow("k")
    assert not limiter.allow("k")

    async def main():
        with pytest.raises(StopIteration) as finished:
            limiter.check_async("k").send(None)
        return finished.value.value

    assert asyncio.run(main()).retry_after > 3000
    assert limiter.stats().refused == 2


def test_other_greenlets_run_while_one_waits_for_redis(server):
    script = """
        from gevent import monkey; monkey.patch_all()
        import os, signal, sys, gevent
        from tidegate import Limiter
        limiter = Limiter("20/hour", storage_uri=sys.argv[1], name="test", on_store_error="raise")
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        calls = [gevent.spawn(limiter.allow, "k") for _ in range(30)]
        calls.append(gevent.spawn(limiter.acquire, "other"))
        gevent.sleep(0.2)
        print(any(call.ready() for call in calls))
        os.kill(int(sys.argv[2]), signal.SIGCONT)
        print(sum(bool(call.get()) for call in calls))
    """
    assert run(script, server.uri, str(server.ask("INFO")["process_id"])) == ["False", "21"]


def test_a_crowd_of_greenlets_ends_every_verb_within_its_timeout(server):
    script = """
        from gevent import monkey; monkey.patch_all()
        import os, signal, sys, gevent
        from tidegate import Limiter, StoreError, TokenBucket
        uri = sys.argv[1].partition("?")[0] + "?timeout=0.5"
        limiter = Limiter(TokenBucket("9/s"), storage_uri=uri, name="test", on_store_error="raise")
        # The app's own work has every thread of the pool, so a call that queued there would stay.
        pool = gevent.get_hub().threadpool
        for _ in range(pool.maxsize):
            pool.spawn(monkey.get_original("time", "sleep"), 600)
        def fails(verb, *arguments):
            try:
                verb(*arguments)
            except StoreError:
                return True
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        verbs = [(limiter.reserve, "k"), (limiter.allow_many, "a b".split()), (limiter.reset, "k")]
        verbs += [(limiter.pause, 1, "k"), (limiter.set_rate, "5/s")]
        calls = [gevent.spawn(fails, *verb) for verb in verbs * 5]
        rates = gevent.spawn(limiter.rates)
        gevent.joinall([*calls, rates], timeout=10)
        os.kill(int(sys.argv[2]), signal.SIGCONT)
        print(sum(call.value is True for call in calls), *rates.value, flush=True)
        os._exit(0)
    """
    assert run(script, server.uri, str(server.ask("INFO")["process_id"])) == ["25", "9/second"]


def test_no_message_repr_or_log_shows_the_password(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SHM_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "tidegate")
    with Server("--requirepass", "hunter2") as server:
        uri = f"redis://:hunter2@{server.address}?timeout=1"
        with pytest.raises(StoreError, match="WRONGPASS") as refused:
            Limiter("1/s", storage_uri=uri.replace("hunter2", "hunter3"), name="test")
        with pytest.raises(ValueError, match="percent-encode") as malformed:
            Limiter("1/s", storage_uri=uri.replace("hunter2", "hunter/2"), name="test")
        limiter = strict("1/s", uri)
        with server.frozen():
            for _ in range(3):
                with pytest.raises(StoreError, match=server.address) as failed:
                    limiter.allow()
        eventually(lambda: not Limiter("1/s", storage_uri=uri, name="test").peek().degraded)

    ours = [record for record in caplog.records if server.address in record.getMessage()]
    assert [record.levelname for record in ours] == ["WARNING", "INFO"]
    shown = [refused.value, malformed.value, failed.value, limiter, caplog.text]
    assert "hunter" not in repr(shown)


def test_a_settlement_on_an_event_loop_comes_before_the_next_decision(server):
    async def main():
        limiter = strict("10/hour", server.uri)
        for key in range(100):
            (await limiter.acquire_async(key=key)).settle(10)
            assert not await limiter.check_async(key)
        for key in range(100, 200):
            admission = await limiter.acquire_async(key, 10)
            assert not await limiter.check_async(key)
            admission.settle(0)
            assert await limiter.check_async(key)

    asyncio.run(main())


def test_tasks_are_released_in_order_and_within_the_limit(server):
    clock, released = ManualClock(), []
    limiter = Limiter("4/10s", storage_uri=server.uri, name="order", clock=clock)

    async def task(number, cost):
        await limiter.acquire_async(cost=cost)
        released.append((number, clock.now()))

    async def main():
        await asyncio.gather(*map(task, range(9), [1, 4, 1, 1, 1, 1, 2, 2, 1]))

    asyncio.run(main())
    assert released == list(enumerate([0, 10, 20, 20, 20, 20, 30, 30, 40]))


def test_tasks_that_may_not_wait_get_every_permit_there_is(server):
    async def main():
        limiter = strict("50/hour", server.uri)
        calls = [limiter.acquire_async(timeout=0) for _ in range(80)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [isinstance(it, RateLimited) for it in asyncio.run(main())] == [False] * 50 + [True] * 30


def test_tasks_that_arrive_together_keep_to_a_leaky_buckets_capacity(server):
    async def main():
        limiter = strict(LeakyBucket("1/hour", capacity=3), server.uri)
        tasks = [asyncio.create_task(limiter.acquire_async()) for _ in range(7)]
        refusals = await asyncio.gather(*tasks[4:], return_exceptions=True)
        assert all(isinstance(it, RateLimited) for it in refusals)
        assert await tasks[0] and not any(task.done() for task in tasks[1:4])

    asyncio.run(main())
