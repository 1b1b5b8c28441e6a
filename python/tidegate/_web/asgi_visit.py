"""Callbacks, waits and refusals on an event loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocket

from tidegate._native import Decision, Limiter, _Tab
from tidegate._offload import in_background, in_thread
from tidegate._types import Cost, Key, Seconds
from tidegate._web.binding import Binding
from tidegate._web.starlette_routes import handle_by_default
from tidegate._web.visit import Charge, Refusal, Visit

try:
    from fastapi import HTTPException
except ModuleNotFoundError:
    from starlette.exceptions import HTTPException  # type: ignore[assignment]

T = TypeVar("T")


class RateLimitExceeded(Refusal, HTTPException):
    """A refusal. `retry_after` is in whole seconds, or None if waiting cannot help."""

    __module__ = "tidegate.fastapi"

    def __init__(self, tab: _Tab, message: str | None) -> None:
        super().__init__(429)
        self._describe(tab, message)


async def _answer(connection: HTTPConnection, refusal: RateLimitExceeded) -> Response | None:
    response = Response(refusal._body, 429, refusal.headers, refusal._media_type)
    if not isinstance(connection, WebSocket):
        return response
    if "websocket.http.response" in (connection.scope.get("extensions") or ()):
        await connection.send_denial_response(response)
    else:
        await connection.close(WS_1008_POLICY_VIOLATION)
    return None


class AsgiVisit(Visit):
    def __init__(
        self,
        binding: Binding,
        tab: _Tab,
        request: HTTPConnection,
        deductions: list[tuple[Visit, Charge]],
    ) -> None:
        super().__init__(binding, tab, request.scope, request)
        self._deductions = deductions
        self._admitted = False

    async def result_of(self, awaitable: Awaitable[T]) -> T:
        return await awaitable

    async def use_store(self, call: Callable[[], T]) -> T:
        if self.binding.remote:
            return await in_thread(call, lambda _: self._abandon())
        return call()

    async def wait(
        self, limiter: Limiter, key: Key, cost: Cost, timeout: Seconds | None
    ) -> Decision:
        try:
            return await limiter.acquire_async(key, cost, timeout)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._abandon()
            raise

    def _abandon(self) -> None:
        """Refunds a request that was cancelled before it could be served."""
        if self._admitted:
            return
        if self.binding.remote:
            in_background(self.tab.refund_all)
        else:
            self.tab.refund_all()

    def on_response(self, charge: Charge) -> None:
        self._admitted = True
        self._deductions.append((self, charge))

    def refusal(self, message: str | None) -> Exception:
        handle_by_default(self.source, RateLimitExceeded, _answer)
        return RateLimitExceeded(self.tab, message)
