"""Rate limits for FastAPI and Starlette, which hold across workers with no configuration.

limiter = Limiter(app=app, default_limits=["1000/hour"])

@app.post("/login")
@limiter.limit("5/minute")
async def login(): ...
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.routing import Router

from tidegate._native import _Clients
from tidegate._web.adapters.starlette_routes import SITE
from tidegate._web.adapters.starlette_site import (
    CURRENT,
    GROUPS,
    Middleware,
    RateLimitExceeded,
    StarletteContext,
    StarletteSite,
    documenting,
    find_connection,
)
from tidegate._web.compat import slowapi
from tidegate._web.compat.limiter import missing_names
from tidegate._web.compat.slowapi import SlowAPIMiddleware, _rate_limit_exceeded_handler
from tidegate._web.marks import Mark
from tidegate._web.owner import calling_frame
from tidegate._web.request import RequestContext, new_context
from tidegate._web.results import RequestLimit
from tidegate._web.rules import Dialect
from tidegate._web.site import CONTEXT, Site

__all__ = [
    "Limiter",
    "RateLimitExceeded",
    "RequestLimit",
    "SlowAPIASGIMiddleware",
    "SlowAPIMiddleware",
    "_rate_limit_exceeded_handler",
    "get_remote_address",
]

SlowAPIASGIMiddleware = SlowAPIMiddleware

_NO_PROXIES = _Clients([], True)

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__, slowapi.NAMES)


def get_remote_address(request: HTTPConnection) -> str:
    """The default key: the client's address or IPv6 /64, found behind `trusted_proxies`."""
    scope = request.scope
    context = scope.get(CONTEXT)
    for router in (getattr(scope.get("app"), "router", None), scope.get("router")):
        if (site := getattr(router, SITE, None)) and (clients := site.clients()):
            return clients.key(scope)  # type: ignore[no-any-return]
    return ((context and context.site.clients()) or _NO_PROXIES).key(scope)


class Limiter(slowapi.Limiter):
    """Declares limits, and enforces them on the apps that it is given."""

    _current = CURRENT
    _dialect = Dialect("request", True, get_remote_address, slowapi.advice)
    _keeps_generators = True

    def _install(self, site: Site) -> None:
        assert isinstance(site, StarletteSite)
        if site.has_middleware:
            return
        app = site.app
        app.add_middleware(Middleware, site=site)
        # Innermost, so that the app's own middleware sees the headers and `deduct_when` the route's
        # own response.
        app.user_middleware.append(app.user_middleware.pop(0))
        site.has_middleware = True
        if hasattr(app, "openapi"):
            app.openapi = documenting(site, app.openapi)

    def _find_context(self, arguments: Sequence[object]) -> RequestContext | None:
        connection = find_connection(arguments)
        if connection is None or "router" not in (scope := connection.scope):
            return None
        if (context := scope.get(CONTEXT)) is None:
            site = StarletteSite.of(scope.get("app"), scope["router"])
            context = scope[CONTEXT] = new_context(StarletteContext, site, scope)
            context.sees_response = False
        return context

    def _check_outside_request(self, mark: Mark, arguments: Sequence[object]) -> None:
        if not mark.owner._was_given_an_app and find_connection(arguments) is None:
            raise RuntimeError(
                f"{mark.where} cannot be enforced, since its limiter has no app and it has no "
                "request parameter; call limiter.init_app(app)"
            )

    def _is_app(self, value: object) -> bool:
        return isinstance(value, Starlette)

    def _group(self, target: Any) -> tuple[object, str] | None:
        router = target.router if isinstance(target, Starlette) else target
        if isinstance(router, Router):
            GROUPS[id(router)] = router
            frame = calling_frame()
            line = f"at {frame.f_code.co_filename}:{frame.f_lineno}"
            return router, f"the router {getattr(router, 'prefix', '') or line}"
        is_object = callable(target) and not (inspect.isroutine(target) or inspect.isclass(target))
        if is_object and list(inspect.signature(target).parameters)[-2:] == ["receive", "send"]:
            return target, f"the mounted {type(target).__name__}"
        return None
