"""An app for type checkers. Each ignore marks a mistake that they have to catch."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import AsyncIterator
from datetime import timedelta

import tidegate
import tidegate.fastapi
import tidegate.flask
from fastapi import FastAPI, Request
from flask import Flask
from typing_extensions import assert_type

limiter = tidegate.Limiter(["10/second", tidegate.TokenBucket("100/minute", burst=20)])
api, site = FastAPI(), Flask(__name__)
api_limiter = tidegate.fastapi.Limiter(app=api, default_limits=["1000/hour"])
site_limiter = tidegate.flask.Limiter(app=site)


@limiter
def length(text: str, *, double: bool = False) -> int:
    return len(text) * (1 + double)


@limiter.limit(key=lambda user: user, cost=(1, 2), timeout=timedelta(seconds=1))
async def greet(user: str) -> str:
    return f"Hello, {user}"


class Feed:
    @limiter
    async def items(self, count: int) -> AsyncIterator[int]:
        yield count


def path_of(request: Request) -> str:
    return request.url.path


@api.get("/items/{number}")
@api_limiter.limit("5/minute", key_func=path_of)
async def item(number: int) -> dict[str, int]:
    return {"number": number}


@site_limiter.limit("5/minute")
def page(name: str) -> bytes:
    return name.encode()


async def main() -> None:
    assert_type(length("tide", double=True), int)
    assert_type(await greet("alice"), str)
    assert_type(await anext(Feed().items(1)), int)
    assert_type(await item(1), dict[str, int])
    assert_type(page("home"), bytes)
    assert_type(await limiter.acquire_async(("tenant", 7)), tidegate.Decision)
    async with limiter as first, limiter.limit(key="alice") as second:
        assert_type(first.retry_after + second.delay, float)


async def mistakes() -> None:
    length(4)  # type: ignore[arg-type]
    await greet()  # type: ignore[call-arg]
    await item("one")  # type: ignore[arg-type]
    page(name=1)  # type: ignore[arg-type]
    limiter.allow(1.5)  # type: ignore[arg-type]
