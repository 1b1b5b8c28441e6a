"""An LLM API client that stays within a requests-a-minute and a tokens-a-minute limit.

pip install aiohttp
python examples/llm_client.py            # 5,000 tasks, with the minute shortened to 4 seconds
python examples/llm_client.py --outage   # the provider loses half its capacity for a while
"""

import argparse
import asyncio
import random
import time

import aiohttp
from llm_server import Provider
from tidegate import Adaptive, Limiter, ManualClock, SlidingWindow

# A period's limits are spent in this many parts. The provider then always has some in hand, which
# covers calls that the network delays and bunches, and estimates that are too low.
PARTS = 4
CONNECTIONS = 16
ATTEMPTS = 10


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        requests: int,
        tokens: int,
        period: float = 60.0,
        clock: ManualClock | None = None,
    ) -> None:
        def rates(share: float) -> list[str]:
            counts = (int(limit * share / PARTS) for limit in (requests, tokens))
            return [f"{count} per {period / PARTS * 1000:.0f} ms" for count in counts]

        # Windows, since they give back all of an overestimate, however long the reply took.
        policies = [SlidingWindow(rate, sub_windows=100) for rate in rates(1)]
        self.limiter = Limiter(policies, clock=clock)
        # The largest call must still fit at the floor.
        self.adaptive = Adaptive(self.limiter, floor=rates(0.1))
        self.session, self.url = session, url
        self.connections = asyncio.Semaphore(CONNECTIONS)

    async def complete(self, prompt: str, max_tokens: int) -> str:
        estimate = len(prompt.split()) + max_tokens
        body = {"prompt": prompt, "max_tokens": max_tokens}
        # The connection comes first, so that a call leaves as soon as it is admitted.
        async with self.connections:
            for _ in range(ATTEMPTS):
                decision = await self.limiter.acquire_async(cost=(1, estimate))
                async with self.session.post(self.url, json=body) as response:
                    if response.status == 429:
                        self.adaptive.overloaded(int(response.headers["retry-after-ms"]) / 1000)
                        decision.settle((1, 0))
                        continue
                    response.raise_for_status()
                    reply = await response.json()
                decision.settle((1, reply["usage"]["total_tokens"]))
                self.adaptive.succeeded()
                return str(reply["text"])
        raise RuntimeError(f"the provider refused {ATTEMPTS} times")


def mixed_tasks(count: int) -> list[tuple[str, int]]:
    """Prompts and their `max_tokens`: mostly chat, with some long documents."""
    pick = random.Random(0)
    sizes = pick.choices([20, 200, 2000], weights=[60, 35, 5], k=count)
    return [("word " * pick.randint(size // 2, size), pick.randint(10, 200)) for size in sizes]


async def run(provider: Provider, count: int, clock: ManualClock | None = None) -> Client:
    """Starts every task at once, and waits for them all."""
    async with provider.serving() as url, aiohttp.ClientSession() as session:
        client = Client(session, url, provider.requests, provider.tokens, provider.period, clock)
        await asyncio.gather(*(client.complete(*task) for task in mixed_tasks(count)))
    return client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--period", type=float, default=4.0, help="seconds that stand for a minute")
    parser.add_argument("--outage", action="store_true", help="halve the provider for 5 periods")
    options = parser.parse_args()

    period, started = options.period, time.monotonic()
    provider = Provider(requests=600, tokens=120_000, period=period)
    if options.outage:
        provider.capacity = lambda now: 0.5 if 1 <= (now - started) / period < 6 else 1.0
    client = asyncio.run(run(provider, options.tasks))

    first, last = provider.calls[0].time, provider.calls[-1].time
    print("period  tighter limit used  429s")
    periods = max(1, int((last - first) / period))
    for number in range(periods):
        start, end = first + number * period, first + (number + 1) * period
        refused = sum(not call.served for call in provider.calls if start <= call.time < end)
        print(f"{number + 1:6}  {provider.usage(start, end):18.1%}  {refused:4}")
    print(f"{'all':>6}  {provider.usage(first, first + periods * period):18.1%}")
    served = sum(call.served for call in provider.calls)
    print(f"{served} served and {len(provider.calls) - served} refused in {last - first:.1f} s")
    print("rates at the end:", "; ".join(client.limiter.rates()))


if __name__ == "__main__":
    main()
