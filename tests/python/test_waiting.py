import asyncio
import contextlib
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from tidegate import LeakyBucket, Limiter, ManualClock, RateLimited, SlidingLog, TokenBucket


async def queue_up(limiter, *costs, **options):
    tasks = [asyncio.create_task(limiter.acquire_async(cost=cost, **options)) for cost in costs]
    await asyncio.sleep(0)
    return tasks


def test_waiting_advances_a_manual_clock():
    clock = ManualClock()
    limiter = Limiter("2 per 10 seconds", clock=clock)
    times = [limiter.acquire() and clock.now() for _ in range(6)]
    assert times == [0, 0, 10, 10, 20, 20]
    stats = limiter.stats()
    assert (stats.allowed, stats.refused, stats.waited, stats.wait_seconds) == (6, 0, 2, 20)


def test_a_hopeless_wait_fails_at_once_and_uncharged():
    clock = ManualClock()
    limiter = Limiter("1/month", clock=clock)
    limiter.acquire()
    with pytest.raises(RateLimited, match="retry after") as caught:
        limiter.acquire(timeout=5)
    assert (caught.value.retry_after, clock.now()) == (30 * 86_400, 0)
    with pytest.raises(RateLimited, match="never") as caught:
        limiter.acquire(cost=2)
    assert caught.value.retry_after == math.inf
    clock.advance(30 * 86_400)
    assert limiter.allow()


@pytest.mark.parametrize("policy", ["1/hour", TokenBucket("1/hour"), LeakyBucket("1/hour")])
def test_the_queue_ahead_counts_against_a_timeout(policy):
    async def main():
        limiter = Limiter(policy)
        limiter.acquire()
        await queue_up(limiter, 1, 1)
        with pytest.raises(RateLimited) as caught:
            await limiter.acquire_async(timeout=2.5 * 3600)
        assert caught.value.retry_after == pytest.approx(3 * 3600, abs=60)
        (patient,) = await queue_up(limiter, 1, timeout=3.5 * 3600)
        assert not patient.done()

    asyncio.run(main())


def test_a_pause_fails_at_once_the_queued_waiters_that_it_dooms():
    async def main():
        limiter = Limiter("1/minute")
        limiter.acquire()
        (first,), (doomed,) = await queue_up(limiter, 1), await queue_up(limiter, 1, timeout=3600)
        limiter.pause(7200)
        with pytest.raises(RateLimited) as caught:
            await doomed
        assert caught.value.retry_after > 7000 and not first.done()

    asyncio.run(main())


def test_a_full_leaky_bucket_refuses_waiters():
    async def main():
        limiter = Limiter(LeakyBucket("1/hour", capacity=3))
        tasks = await queue_up(limiter, *[1] * 6)
        assert [task.done() for task in tasks] == [True, False, False, False, True, True]
        assert all(isinstance(task.exception(), RateLimited) for task in tasks[4:])

    asyncio.run(main())


def test_ten_thousand_tasks_leave_in_order():
    async def main():
        limiter, order = Limiter("2000/100ms"), []

        async def task(number):
            async with limiter:
                order.append(number)

        await asyncio.gather(*map(task, range(10_000)))
        assert order == list(range(10_000))

    asyncio.run(main())


def test_a_large_cost_is_not_starved_and_other_keys_are_not_held_up():
    async def main():
        limiter = Limiter("10/hour")
        held = limiter.check(cost=5)
        large, small = await queue_up(limiter, 10, 1)
        assert await limiter.acquire_async("another key", timeout=0)
        assert not large.done() and not small.done()
        held.settle(0)
        assert await large and not small.done()

    asyncio.run(main())


def test_a_cancelled_waiter_spends_nothing_and_lets_the_next_go():
    async def main():
        limiter = Limiter("10/hour")
        limiter.acquire(cost=5)
        large, small = await queue_up(limiter, 10, 1)
        large.cancel()
        assert (await small).remaining == 4

    asyncio.run(main())


def test_waiters_keep_to_the_rate_after_a_stall():
    async def main():
        limiter = Limiter(SlidingLog("2/200ms"))
        tasks = await queue_up(limiter, *[1] * 8)
        time.sleep(0.7)
        stall_ended = time.monotonic()
        await asyncio.gather(*tasks)
        return time.monotonic() - stall_ended

    assert asyncio.run(main()) >= 0.399


def test_threads_and_event_loops_share_one_limiter():
    limiter = Limiter(LeakyBucket("200/s"))

    async def tasks():
        await asyncio.gather(*[limiter.acquire_async() for _ in range(10)])

    workers = [lambda: asyncio.run(tasks()), lambda: [limiter.acquire() for _ in range(10)]] * 2
    threads = [threading.Thread(target=worker) for worker in workers]
    started = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert time.monotonic() - started >= 39 / 200
    assert limiter.stats().allowed == 40


def test_a_blocked_event_loop_does_not_hold_up_other_threads():
    async def main():
        limiter = Limiter("1/50ms")
        limiter.acquire()
        (task,) = await queue_up(limiter, 1)
        assert limiter.acquire()
        assert await task

    asyncio.run(main())


def test_a_task_that_arrives_after_the_loop_was_blocked_goes_last():
    async def main():
        limiter, order = Limiter("1/50ms"), []

        async def task(name):
            async with limiter:
                order.append(name)

        waiting = [asyncio.create_task(task(number)) for number in range(4)]
        await asyncio.sleep(0)
        time.sleep(1.4)
        await task("new")
        await asyncio.gather(*waiting)
        return order

    assert asyncio.run(main()) == [0, 1, 2, 3, "new"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_was_closed_on_its_waiters_does_not_hold_up_the_next():
    limiter, loop = Limiter("1/50ms"), asyncio.new_event_loop()
    abandoned = loop.run_until_complete(queue_up(limiter, 1, 1, 1))
    loop.close()
    assert asyncio.run(asyncio.wait_for(limiter.acquire_async(), 30))
    assert not abandoned[-1].done()


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """As Windows's default loop is."""

    def add_reader(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize("kind", ["asyncio", "without readers", "uvloop"])
def test_a_refund_on_another_thread_wakes_a_task_on_any_loop(kind):
    async def main():
        limiter = Limiter("10/hour")
        held = limiter.check(cost=10)
        # Only the head has a timer, so the others can go only if they are woken.
        tasks = await queue_up(limiter, 1, 1, 1)
        threading.Thread(target=held.settle, args=(0,)).start()
        return await asyncio.wait_for(asyncio.gather(*tasks), 30)

    loops = {"asyncio": asyncio.new_event_loop, "without readers": LoopWithoutReaders}
    loop = (loops.get(kind) or pytest.importorskip("uvloop").new_event_loop)()
    try:
        assert [it.remaining for it in loop.run_until_complete(main())] == [9, 8, 7]
    finally:
        loop.close()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files")
@pytest.mark.parametrize("make_loop", [asyncio.new_event_loop, LoopWithoutReaders])
def test_closed_loops_leave_no_sockets_behind(make_loop):
    limiter = Limiter("1/2ms")

    def open_files_after(loops):
        for _ in range(loops):
            with contextlib.closing(make_loop()) as loop:
                loop.run_until_complete(asyncio.wait_for(queue_and_finish(), 30))
        # A loop without readers has a thread, which looks once a second whether it is closed.
        for watcher in [it for it in threading.enumerate() if it.name == "tidegate-wakeups"]:
            watcher.join(30)
            assert not watcher.is_alive()
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    async def queue_and_finish():
        await asyncio.gather(*await queue_up(limiter, 1, 1, 1))

    assert open_files_after(1) >= open_files_after(20)


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_greenlets_wait_in_order_while_others_run(patch):
    pytest.importorskip("gevent")
    program = f"""
{patch}
import gevent, tidegate
limiter, order = tidegate.Limiter("10/hour"), []
held = limiter.check(cost=10)
waiters = [gevent.spawn(lambda n=n: (limiter.acquire(), order.append(n))) for n in range(5)]
gevent.sleep(0.05)
waiters[1].kill()
held.settle(0)
gevent.wait()
print(order, limiter.peek().remaining)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output == "[0, 2, 3, 4] 6\n"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_ends_a_wait():
    program = """
import threading, tidegate
limiter = tidegate.Limiter("2/hour")
limiter.acquire()
threading.Timer(0.1, lambda: print("waiting", flush=True)).start()
try:
    limiter.acquire(cost=2)
except KeyboardInterrupt:
    print(limiter.acquire(timeout=0).remaining)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert child.stdout.readline() == "waiting\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.read() == "0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_among_waiters_never_hangs_and_has_its_own_copy_of_private_memory():
    limiter, stop = Limiter(LeakyBucket("2000/s")), threading.Event()
    private = Limiter("1/hour", storage_uri="memory://")

    def keep_waiting():
        while not stop.is_set():
            limiter.acquire()

    threads = [threading.Thread(target=keep_waiting) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(0 if all(limiter.acquire() for _ in range(3)) and private.allow() else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert private.allow()
