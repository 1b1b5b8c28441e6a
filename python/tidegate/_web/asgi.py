"""ASGI's types, reading a request's headers, and sending a refusal. No framework is needed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

from tidegate._web.results import Refusal

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_POLICY_VIOLATION = 1008


async def send_refusal(scope: Scope, send: Send, refusal: Refusal) -> None:
    """A WebSocket gets the 429 too where the server can send one, and is otherwise closed."""
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if kind not in (scope.get("extensions") or ()):
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return
    body = refusal._body.encode()
    headers = {"Content-Type": refusal._media_type, "Content-Length": len(body), **refusal.headers}
    raw = [(name.lower().encode(), str(value).encode()) for name, value in headers.items()]
    await send({"type": f"{kind}.start", "status": 429, "headers": raw})
    await send({"type": f"{kind}.body", "body": body})


def header_reader(scope: Scope) -> Callable[[str], str | None]:
    headers = {name.lower(): value.decode("latin-1") for name, value in scope["headers"]}
    return lambda name: headers.get(name.lower().encode())
