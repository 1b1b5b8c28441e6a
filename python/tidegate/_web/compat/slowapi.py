"""slowapi's way of setting a limiter up, and the parts of its `Limiter` that apps reach for."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tidegate._web.adapters.starlette_site import Middleware, StarletteSite
from tidegate._web.admission import run_blocking
from tidegate._web.compat.limiter import CompatLimiter
from tidegate._web.compat.limits import ViewRateLimit
from tidegate._web.marks import guards_on
from tidegate._web.results import Refusal

_REPLACEMENTS = {
    "auto_check": "use enabled=False",
    "config_filename": "pass the file's values as arguments",
    "retry_after": "Retry-After is in seconds; for a date, set it in an exception handler",
}
NAMES = {
    "get_ipaddr": "use get_remote_address, with Limiter(trusted_proxies=...)",
    "Limit": "to raise RateLimitExceeded, use types.SimpleNamespace with Limit's keywords",
    "LimitGroup": "give a limit as text, or as a function that returns it",
}


def advice(name: str) -> str | None:
    return _REPLACEMENTS.get(name)


class SlowAPIMiddleware:
    """Enforces the limits of `app.state.limiter`, which the app may replace while it runs."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._limiter: Limiter | None = None
        self._serve = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] != "lifespan"
            and (limiter := scope["app"].state.limiter) is not self._limiter
        ):
            site = StarletteSite.of(scope["app"], scope["app"].router)
            site.has_middleware = True
            if self._limiter:
                site.states[self._limiter].attached = False
            site.attach(site.bind_on_request(limiter, attaching=True))
            self._limiter, self._serve = limiter, Middleware(self.app, site)
        await self._serve(scope, receive, send)


def _rate_limit_exceeded_handler(request: Request, exc: Exception) -> Response:
    """Answers a refusal with slowapi's body."""
    assert isinstance(exc, Refusal)
    return JSONResponse({"error": f"Rate limit exceeded: {exc._summary}"}, 429, exc.headers)


class Limiter(CompatLimiter[Starlette]):
    """Its private methods, which apps call from code that they have copied from slowapi."""

    def _inject_headers(self, response: Response, limit: ViewRateLimit | None) -> Response:
        self._inject_asgi_headers(response.headers, limit)
        return response

    def _inject_asgi_headers(
        self, headers: MutableHeaders, limit: ViewRateLimit | None
    ) -> MutableHeaders:
        headers.update(dict([] if limit is None else limit.context.wsgi_headers([])))
        return headers

    def _check_request_limit(
        self, request: Request, endpoint_func: object, in_middleware: bool = True
    ) -> None:
        """Enforces a function's limits without calling it."""
        if not in_middleware:
            for guard in guards_on(endpoint_func):
                if pending := self._begin(guard, (request,), {}, False):
                    run_blocking(pending)
        elif self.enabled and self._settings.has_general_limits and not self._was_given_an_app:
            raise RuntimeError(
                "default and application limits need app.add_middleware(SlowAPIMiddleware)"
            )
