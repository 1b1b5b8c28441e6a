import asyncio
import inspect

import pytest
from tidegate import Limiter, ManualClock, RateLimited


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def limiter(clock):
    return Limiter("1/minute", clock=clock)


def test_a_function_waits_its_turn_and_keeps_its_identity(limiter, clock):
    def double(value: int, *, also: int = 0) -> int:
        """Doubles."""
        return 2 * value + also

    limited = limiter(double)
    assert [limited(1), limited(2, also=1), clock.now()] == [2, 5, 60]
    assert inspect.signature(limited) == inspect.signature(double)
    assert (limited.__name__, limited.__doc__) == ("double", "Doubles.")


def test_key_and_cost_come_from_the_arguments():
    @Limiter("5/hour").limit(
        key=lambda user, text: user, cost=lambda user, text: len(text), timeout=0
    )
    def post(user, text):
        return text

    assert post("ann", "abc") and post(user="bob", text="abcde")
    with pytest.raises(RateLimited):
        post("ann", "abc")


def test_coroutines_stay_coroutines(limiter, clock):
    async def now():
        return clock.now()

    class Callable:
        async def __call__(self):
            return clock.now()

    limited = [limiter(now), limiter(Callable())]
    assert all(map(inspect.iscoroutinefunction, limited))
    assert [asyncio.run(function()) for function in limited] == [0, 60]


def test_a_generator_is_charged_once_when_it_starts(limiter):
    @limiter
    def echo():
        return (yield (yield "ready"))

    running = echo()
    assert inspect.isgeneratorfunction(echo) and limiter.peek()
    assert (next(running), running.send("hello")) == ("ready", "hello")
    with pytest.raises(StopIteration, match="done"):
        running.send("done")
    assert limiter.stats().allowed == 1


def test_an_async_generator_gets_what_is_sent_thrown_and_closed(limiter):
    events = []

    @limiter
    async def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        finally:
            events.append("closed")

    async def main():
        running = echo()
        events.extend(
            [await anext(running), await running.asend(1), await running.athrow(KeyError())]
        )
        await running.aclose()
        events.append([item async for item in echo()])

    asyncio.run(main())
    assert inspect.isasyncgenfunction(echo)
    assert events == ["ready", 1, "caught", "closed", "closed", ["ready", None]]
    assert limiter.stats().allowed == 2


def test_every_kind_of_method_works(limiter, clock):
    class Client:
        @limiter
        def method(self):
            return self

        @limiter
        @classmethod
        def of_class(cls):
            return cls

        @limiter
        @staticmethod
        def static():
            return "static"

    client = Client()
    assert [client.method(), client.of_class(), client.static()] == [client, Client, "static"]
    assert clock.now() == 120


def test_blocks_get_their_decision_and_let_errors_through(limiter, clock):
    async def main():
        async with limiter as first, limiter.limit(key="ann") as second:
            assert first.remaining == second.remaining == 0
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(main())
    with pytest.raises(KeyError), limiter as first, limiter.limit(key="ann") as second:
        assert first and second and clock.now() == 60
        raise KeyError


@pytest.mark.parametrize("target", ["alice", dict])
def test_only_functions_are_decorated(limiter, target):
    with pytest.raises(TypeError, match="function"):
        limiter(target)
