"""Rate limits for FastAPI and Starlette, which hold across workers with no configuration.

limiter = Limiter(app=app, default_limits=["1000/hour"])

@app.post("/login")
@limiter.limit("5/minute")
async def login(): ...
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.routing import Router

from tidegate._native import _Clients
from tidegate._web.asgi import NAME, Middleware
from tidegate._web.asgi_visit import RateLimitExceeded
from tidegate._web.binding import Binding
from tidegate._web.limiter import BaseLimiter, caller, held_by
from tidegate._web.plans import Route
from tidegate._web.rules import Callback
from tidegate._web.starlette_routes import find_routes

__all__ = ["Limiter", "RateLimitExceeded", "get_remote_address"]


def get_remote_address(request: HTTPConnection) -> str:
    """The default key: the client's address or IPv6 /64, found behind `trusted_proxies`."""
    state = request.scope.get(NAME)
    clients = state[0][-1].settings.clients if state else _Clients([], True)
    return clients.key(request.scope)


class Limiter(BaseLimiter[Starlette]):
    """Declares limits, and enforces them on the apps that it is given."""

    _asgi = True
    _argument = "request"
    _client_key = Callback(get_remote_address, True)

    @functools.cached_property
    def _groups(self) -> weakref.WeakValueDictionary[int, Router]:
        """The routers that have marks."""
        return weakref.WeakValueDictionary()

    def _is_app(self, value: object) -> bool:
        return isinstance(value, Starlette)

    def _attach(self, app: Starlette, binding: Binding) -> None:
        app.add_middleware(Middleware, router=app.router, binding=binding)
        # Innermost, so that the app's own middleware sees the headers and `deduct_when` the route's
        # own response.
        app.user_middleware.append(app.user_middleware.pop(0))
        _without_app.discard(self)

    def _routes(self, app: Starlette) -> Iterator[Route]:
        return (found.route for found in find_routes(app.router, list(self._groups.values())))

    def _neighbours(self, app: Starlette) -> list[object]:
        handlers = (getattr(it.details, "endpoint", None) for it in find_routes(app.router, []))
        return [getattr(app.state, "limiter", None), *held_by(handlers)]

    def _holder(self, target: Any) -> tuple[object, str] | None:
        router = target.router if isinstance(target, Starlette) else target
        if not isinstance(router, Router):
            return None
        self._groups[id(router)] = router
        return router, f"the router {getattr(router, 'prefix', '') or 'at ' + caller()[1]}"

    def _watch_for_apps(self) -> None:
        _without_app.add(self)
        _check_apps_as_they_start()


_without_app: weakref.WeakSet[Limiter] = weakref.WeakSet()


@functools.cache
def _check_apps_as_they_start() -> None:
    """A limiter that was given no app has no other way to learn that its routes are served."""

    def checking(build: Callable[[Starlette], Any]) -> Callable[[Starlette], Any]:
        @functools.wraps(build)
        def check_and_build(app: Starlette) -> Any:
            for limiter in list(_without_app):
                limiter._complain_of(app)
            return build(app)

        return check_and_build

    kinds: list[Any] = [Starlette, *Starlette.__subclasses__()]
    for kind in kinds:
        if build := vars(kind).get("build_middleware_stack"):
            kind.build_middleware_stack = checking(build)
