"""slowapi's way of setting a limiter up, and the parts of its `Limiter` that apps reach for."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tidegate._web.adapters.starlette_site import Middleware, StarletteContext, StarletteSite
from tidegate._web.admission import begin, run_blocking
from tidegate._web.compat.limiter import CompatLimiter
from tidegate._web.compat.limits import ViewRateLimit
from tidegate._web.marks import Mark, function_label, marks_on
from tidegate._web.plan import LimitGroup
from tidegate._web.request import new_context
from tidegate._web.results import Refusal
from tidegate._web.routes import APPLICATION, HITS, Names, Route

_REPLACEMENTS = {
    "auto_check": "remove it or, to turn every limit off, use enabled=False",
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
    detail = exc._summary or exc.limit.name or exc.detail
    return JSONResponse({"error": f"Rate limit exceeded: {detail}"}, 429, exc.headers)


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
        """Decides a function's limits, or the application's, from the app's own code."""
        marks = [it for it in marks_on(endpoint_func) if it.owner is self]
        rules = [it.rule for it in marks if it.rule]
        if not self.enabled or len(rules) < len(marks):
            return
        state, label = self._own_state(), f"{HITS}:{function_label(endpoint_func or self)}"
        named = [] if in_middleware else [(it, label) for it in rules]
        # A limiter that has its app enforces the others by itself.
        if not self._was_given_an_app:
            if in_middleware:
                named += [(it, APPLICATION) for it in state.settings.application_limits]
            if not any(it.replaces_outer_limits for it in rules):
                named += [(it, label) for it in state.settings.default_limits]
        method = Route(label).plan_method(request.scope.get("method", "GET"))
        names, where = Names(method), "a limit that _check_request_limit decides"
        limits = [names.bind(state, Mark(self, rule, where), name) for rule, name in named]
        limits = [it for it in limits if it.rule.applies_to(method)]

        context = new_context(StarletteContext, self._site_of(request.app), request.scope)
        context.sees_response = False
        context.site.keep_current()
        if limits or not hasattr(request.state, "view_rate_limit"):
            context.set_view_rate_limit(limits)
        if limits and (pending := begin(context, LimitGroup(limits, []), request, False)):
            run_blocking(pending)

    def _site_of(self, app: Starlette) -> StarletteSite:
        return StarletteSite.of(app, app.router)
