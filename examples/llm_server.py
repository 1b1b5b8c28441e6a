"""A stand-in for an LLM provider, for `llm_client.py`. It shares no code with tidegate.

Like the real ones, it keeps a bucket of requests and a bucket of tokens, each a period's worth and
refilled continuously. A word is a token.
"""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web


class Call(NamedTuple):
    time: float
    tokens: int
    served: bool


@dataclass
class Provider:
    requests: int
    tokens: int
    period: float = 60.0
    # The part of both limits that is really there just now.
    capacity: Callable[[float], float] = lambda now: 1.0
    # The part of `max_tokens` that replies use.
    verbosity: float = 1.0
    clock: Callable[[], float] = time.monotonic
    calls: list[Call] = field(default_factory=list, init=False)
    _left: tuple[float, ...] = field(default=(math.inf, math.inf), init=False)

    def charge(self, tokens: int) -> float:
        """Takes a request and its tokens and returns 0, or returns how long they are away."""
        now = self.clock()
        periods = (now - self.calls[-1].time) / self.period if self.calls else 0
        sizes = [limit * self.capacity(now) for limit in (self.requests, self.tokens)]
        left = [
            min(size, old + size * periods) for size, old in zip(sizes, self._left, strict=True)
        ]
        after = (left[0] - 1, left[1] - tokens)
        wait = max(
            0, *(-rest / size * self.period for rest, size in zip(after, sizes, strict=True))
        )
        self._left = tuple(left) if wait else after
        self.calls.append(Call(now, tokens, served=not wait))
        return wait

    async def complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        reply = round(body["max_tokens"] * self.verbosity)
        tokens = len(body["prompt"].split()) + reply
        if wait := self.charge(tokens):
            return web.Response(status=429, headers={"retry-after-ms": str(math.ceil(wait * 1000))})
        return web.json_response({"text": "la " * reply, "usage": {"total_tokens": tokens}})

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Listens on loopback, and gives the URL."""
        app = web.Application()
        app.router.add_post("/complete", self.complete)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/complete"
        finally:
            await runner.cleanup()

    def usage(self, start: float, end: float) -> float:
        """The part of the tighter limit that was served from `start` until just before `end`."""
        served = [call.tokens for call in self.calls if call.served and start <= call.time < end]
        periods = (end - start) / self.period
        return max(len(served) / self.requests, sum(served) / self.tokens) / periods
