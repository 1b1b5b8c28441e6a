"""The hooks for one Starlette or FastAPI app.

A middleware opens each request's context and adds the headers. A `RouteHook` in front of each route
then decides the limits that need nothing from the app's code, before the body is read. It stands
there so that no request is matched to its route twice. Limits with callbacks are decided after the
dependencies, mostly by their guards.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import anyio.from_thread
from starlette.exceptions import HTTPException as StarletteException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from tidegate._errors import RateLimited
from tidegate._native import _RouteLists
from tidegate._waiting import running_loop
from tidegate._web.adapters.asgi import AsgiContext, header_reader, send_refusal
from tidegate._web.adapters.starlette_hooks import (
    after_dependencies,
    body_generators,
    dependencies_of,
    handle_by_default,
)
from tidegate._web.adapters.starlette_routes import SITE, Choice, Found, Walk
from tidegate._web.admission import Pending, begin
from tidegate._web.compat.limits import ViewRateLimit
from tidegate._web.marks import CHANGES, Guard, guards_on, outermost_guard
from tidegate._web.plan import Plan, is_preflight
from tidegate._web.request import RequestContext, new_context
from tidegate._web.results import Refusal
from tidegate._web.routes import Route, resolve
from tidegate._web.rules import Callback
from tidegate._web.site import CONTEXT, UNROUTED, Site

try:
    from fastapi import HTTPException
except ModuleNotFoundError:
    from starlette.exceptions import HTTPException  # type: ignore[assignment]

CURRENT: ContextVar[RequestContext | None] = ContextVar("tidegate.fastapi", default=None)
# The routers that have marks.
GROUPS: weakref.WeakValueDictionary[int, Router] = weakref.WeakValueDictionary()
# The point between a route's dependencies and its endpoint.
_LATE = "after dependencies"
_making_site = threading.Lock()
_TOO_MANY = {
    "description": "Too Many Requests",
    "headers": {
        "Retry-After": {
            "description": "The seconds to wait before trying again.",
            "schema": {"type": "integer"},
        }
    },
}


class RateLimitExceeded(Refusal, HTTPException):
    """A refusal. `retry_after` is in whole seconds, or None if waiting cannot help."""

    __module__ = "tidegate.fastapi"

    def __init__(self, limit: Any = None) -> None:
        HTTPException.__init__(self, 429)
        self._describe_given(limit)


async def answer(connection: HTTPConnection, refusal: RateLimitExceeded) -> Response | None:
    """The exception handler that an app gets if it has none of its own."""
    if isinstance(connection, WebSocket):
        await send_refusal(connection.scope, connection.send, refusal)
        return None
    return refusal.response or Response(refusal._body, 429, refusal.headers, refusal._media_type)


class StarletteContext(AsgiContext):
    __slots__ = ()
    refusal = RateLimitExceeded
    site: StarletteSite

    def before_part(self) -> None:
        """Starlette leaves a body's generator to the collector if the client goes away.

        Its `finally` would then run outside the request, where `settle` has nothing to settle.
        """
        if self.generators is None:
            self.generators = body_generators() if any(it for _, it in self.asked) else []

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.release_async)
            for it in reversed(self.generators or ()):
                close = Callback(getattr(it, "aclose", None) or it.close, False)
                stack.push_async_callback(self.result_of, close, None, True)

    def plan_without_hooks(self) -> Plan:
        site, scope = self.site, self.source
        site.keep_current()
        self.set_view_rate_limit(True)
        choice = site.choices.get(id(scope["endpoint"])) if "endpoint" in scope else None
        return site.plan(choice and choice.of(scope), scope.get("method", "GET"), hooked=False)

    def path(self) -> str:
        return str(self.source["path"])

    def request_of(self, args: Iterable[object], kwargs: Any) -> Any:
        """The framework's own request if it is at hand, since only that one can read the body."""
        if (request := self.request) is not None:
            return request
        if type(request := kwargs.get("request")) is Request:
            return request
        return find_connection([*args, *kwargs.values()]) or _connection(self.source)

    def await_blocking(self, awaitable: Awaitable[Any]) -> Any:
        if running_loop():
            return super().await_blocking(awaitable)
        return anyio.from_thread.run(_awaited, awaitable)

    def is_response(self, value: object) -> bool:
        return isinstance(value, Response)

    def response_of(self, status: int, headers: list[tuple[bytes, bytes]]) -> Response:
        response = Response(status_code=status)
        response.raw_headers = headers
        return response

    def before_refusal(self, refusal: Refusal) -> None:
        handle_by_default(self.source, RateLimitExceeded, answer)
        self.set_view_rate_limit(True)
        if self.site.is_like_slowapi:
            refusal.detail = refusal._summary or refusal.detail

    def set_view_rate_limit(self, is_limited: object) -> None:
        view = ViewRateLimit(self) if is_limited else None
        self.source.setdefault("state", {})["view_rate_limit"] = view

    async def finish_without_hooks(
        self, guard: Guard, result: Any, kwargs: Any, on_loop: bool
    ) -> None:
        candidates = (it for it in (result, *kwargs.values()) if isinstance(it, Response))
        if (response := next(candidates, None)) is not None:
            for name, value in self.wsgi_headers([]):
                response.headers.setdefault(name, value)


class StarletteSite(Site):
    def __init__(self, app: Any, router: Router) -> None:
        super().__init__(app)
        self.has_middleware = False
        # Whether the app is set up as for slowapi, and so may read `view_rate_limit` at any time.
        self.is_like_slowapi = False
        self.walk = Walk([])
        self._router = router
        self.route_lists = _RouteLists([])
        # By route hook, and by the identity of the endpoint for requests that pass none.
        self.choices: dict[object, Choice] = {}

    @classmethod
    def of(cls, app: Any, router: Router) -> StarletteSite:
        # `vars(router)` would give the router a real dict, which makes its attributes slower.
        if (site := getattr(router, SITE, None)) is None:
            with _making_site:
                setattr(router, SITE, site := getattr(router, SITE, None) or cls(app, router))
        return site

    def keep_current(self) -> None:
        """Looks at the routes again if they, or any limit, have changed."""
        if self.version != CHANGES.count or self.route_lists.have_changed():
            self.refresh()

    def refresh(self) -> None:
        self.is_like_slowapi = hasattr(getattr(self.app, "state", None), "limiter")
        walk = self._walk()
        places: defaultdict[object, list[Found]] = defaultdict(list)
        for found in walk.found:
            places[id(getattr(found.details, "endpoint", None))].append(found)
            if self.has_middleware:
                places[RouteHook.of(found.server)].append(found)
                # A limit that cannot be opened will fail its own route.
                with contextlib.suppress(TypeError, ValueError, OSError):
                    self._document(found)
        self.choices = {key: Choice(found) for key, found in places.items()}
        self.walk, self.route_lists = walk, _RouteLists(walk.routers)
        super().refresh()

    def routes(self) -> Iterator[Route]:
        return (found.route for found in self._walk().found)

    def handlers(self) -> Iterator[object]:
        yield from getattr(self.app, "exception_handlers", {}).values()
        for found in self._walk().found:
            yield getattr(found.details, "endpoint", None)
            if dependant := getattr(found.details, "dependant", None):
                yield from dependencies_of(dependant)

    def _walk(self) -> Walk:
        return Walk(list(GROUPS.values())).router(self._router)

    def route_of(self, found: Found | None, method: str) -> Route:
        if found is None:
            return Route(UNROUTED, free=True)
        route = found.route
        if route.methods and route.plan_method(method) == "OTHER":
            # The route will answer 405.
            return Route(route.name, free=True, mounted=route.mounted)
        return route

    def arrange(self, plan: Plan, found: Found) -> None:
        endpoint, dependant = (getattr(found.details, it, None) for it in ("endpoint", "dependant"))
        late = [
            it
            for it in plan.limits
            if it.has_callbacks and not it.general and (it.guard or dependant)
        ]
        plan.entry = plan.take(lambda it: it not in late)
        outermost = outermost_guard(endpoint)
        joined = bool(plan.entry) and not (dependant and any(dependencies_of(dependant)))
        plan.joined_guard = outermost if joined else None
        if not late or not dependant:
            return
        # A guard does it alone if it is a coroutine that is given the request. Other cases need the
        # hook: to have no guard, to read the body, or to be decided on the event loop.
        is_enough = inspect.iscoroutinefunction(endpoint) and dependant.request_param_name
        if not is_enough or any(it.guard is None for it in late):
            wanted = [it for it in late if it.guard in (None, outermost)]
            plan.points[_LATE] = plan.take(wanted.__contains__, joined=joined) if wanted else None
            after_dependencies(found.details, _decide_late)

    def _document(self, found: Found) -> None:
        """Lists the 429 in a limited route's OpenAPI schema."""
        route, responses = found.route, getattr(found.details, "responses", None)
        if not hasattr(found.details, "dependant") or responses is None:
            return
        if 429 in responses or "429" in responses:
            return
        guards = (x for it in dependencies_of(found.details.dependant) for x in guards_on(it))
        rules = [
            mark.rule for guard in guards for mark in guard.marks if mark.owner._may_be_enabled()
        ]
        states = [it for it in self.states_for(route) if not it.settings.dry_run]
        for method in route.known_methods():
            rules += [it.rule for it in resolve(route, method, states, {}).limits]
        if any(rule and not rule.dry_run for rule in rules):
            found.details.responses = {**responses, 429: _TOO_MANY}


class Middleware:
    def __init__(self, app: ASGIApp, site: StarletteSite) -> None:
        self.app = app
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, site = self.app, self._site
        if scope["type"] == "lifespan":
            return await app(scope, receive, _refreshing(site, send))
        if CONTEXT in scope and (outer := scope[CONTEXT]) and _continues(outer, site):
            return await app(scope, receive, send)

        # This is `keep_current`, less the time of a call.
        if site.version != CHANGES.count or site.route_lists.have_changed():
            site.refresh()
        context = scope[CONTEXT] = new_context(StarletteContext, site, scope, send)
        token = CURRENT.set(context)
        try:
            await app(scope, receive, context.send)
        except (RateLimited, RateLimitExceeded) as error:
            # It came from a core limiter, an exception handler or a middleware further in.
            if context.headers_sent:
                raise
            await _answer_escaped(context, error, receive, context.send)
        except Exception as error:
            # Its response is made further out, and will not pass through here.
            status = error.status_code if isinstance(error, StarletteException) else 500
            await context.deduct(Response(status_code=status), on_loop=True)
            raise
        finally:
            context.sees_response = False
            try:
                if context.places or context.generators:
                    await context.close()
            finally:
                CURRENT.reset(token)
                # The context holds the scope, and a cycle would have to wait for the collector.
                scope[CONTEXT] = None


def _refreshing(site: StarletteSite, send: Send) -> Send:
    """Has mistakes logged at start-up, once the app's own start-up has added its routes."""

    async def refresh_and_send(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            site.keep_current()
        await send(message)

    return refresh_and_send


def _continues(context: RequestContext, site: StarletteSite) -> bool:
    """Whether a request that a middleware further out has seen is on its way into this app.

    If so, the outer site plans this app's routes too, where it can see them. If not, a handler is
    sending another request with a copy of its scope, as for a batch, and that pays for itself.
    """
    outer = context.site
    if not context.sees_response or not isinstance(outer, StarletteSite):
        return False
    outer.keep_current()
    if site is outer or site in outer.walk.nested:
        return context.plan is None or context.plan.route.name == UNROUTED
    site.keep_current()
    context.site = site
    return True


async def _answer_escaped(
    context: RequestContext, error: Exception, receive: Receive, send: Send
) -> None:
    """Answers with the app's handler for a 429, or with the default if that fails in turn."""
    scope = context.source
    refusal: Any = error
    if isinstance(error, RateLimited):
        refusal = RateLimitExceeded._of_escaped(context, error)

    async def refuse(*_: object) -> None:
        context.before_refusal(refusal)
        raise refusal

    handlers = scope["app"].exception_handlers
    handlers = {kind: it for kind, it in handlers.items() if kind not in (500, Exception)}
    try:
        await ExceptionMiddleware(refuse, handlers)(scope, receive, send)
    except RateLimitExceeded:
        await send_refusal(scope, send, refusal)


class RouteHook:
    """Stands in for a route's `handle`, or for a router's answer when nothing matches.

    A route may serve several apps, so its hook takes the site from the request.
    """

    def __init__(self, server: Any, serve: ASGIApp) -> None:
        self._server = server
        self._serve = serve

    @classmethod
    def of(cls, server: Any) -> RouteHook:
        name = "default" if isinstance(server, Router) else "handle"
        hook: RouteHook | None = getattr(server, "_tidegate_route_hook", None)
        if hook is not None and hook._server is not server:
            # FastAPI copied the route, with a hook that leads to the original.
            if getattr(vars(server).get(name), "__self__", None) is hook:
                delattr(server, name)
            hook = None
        if hook is None:
            hook = server._tidegate_route_hook = cls(server, getattr(server, name))
            setattr(server, name, hook.handle)
        return hook

    def handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Makes no coroutine of its own for a request that plain limits admit."""
        serve = self._serve
        try:
            context = scope[CONTEXT]
            plan = context.site.plans[self][scope["method"]]
        except (KeyError, AttributeError):
            # No plan is kept under this hook for the method, or the scope has no context.
            plan = None
        if plan is None and (plan := self._plan(scope)) is None:
            return serve(scope, receive, send)
        context.source = scope
        context.plan = plan
        context.decided = plan.decided
        if (group := plan.entry) and (pending := begin(context, group, None, True)):
            return self._serve_after(pending, scope, receive, send)
        return serve(scope, receive, send)

    def _plan(self, scope: Scope) -> Plan | None:
        """None if no limit applies."""
        context: StarletteContext | None = scope.get(CONTEXT)
        if context is None or (choice := context.site.choices.get(self)) is None:
            return None
        site, method, plans = context.site, scope.get("method", "GET"), context.site.plans
        plan = site.plan(choice.of(scope), method)
        context.source, context.plan = scope, plan
        if site.is_like_slowapi:
            context.set_view_rate_limit(plan.limits)
        elif choice.only and plan.method not in ("OPTIONS", "OTHER"):
            # Later requests like this one need nothing else from here.
            plans.setdefault(self, {})[method.upper()] = plan
        context.free = method == "OPTIONS" and is_preflight(header_reader(scope))
        return None if context.free else plan

    async def _serve_after(
        self, pending: Pending, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            await pending
        except RateLimitExceeded as refusal:
            # A handler that was written for slowapi expects a request, which this is not.
            if scope["type"] == "websocket" and scope[CONTEXT].site.is_like_slowapi:
                return await send_refusal(scope, send, refusal)
            raise
        await self._serve(scope, receive, send)


async def _decide_late(connection: HTTPConnection) -> None:
    if (context := connection.scope.get(CONTEXT)) and context.plan and not context.free:
        context.request = connection
        group = context.plan.points.get(_LATE)
        if group and (pending := begin(context, group, connection, True)):
            await pending


def find_connection(values: Iterable[object]) -> HTTPConnection | None:
    return next((it for it in values if isinstance(it, HTTPConnection)), None)


class _Handshake(HTTPConnection):
    """Callbacks that were written for requests may read a WebSocket's method too."""

    method = "GET"


def _connection(scope: Scope) -> HTTPConnection:
    """It cannot read the body, which would take that away from the handler."""
    return Request(scope) if scope["type"] == "http" else _Handshake(scope)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def documenting(site: StarletteSite, openapi: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps `app.openapi`, which may be called before the app has served."""

    def documented() -> Any:
        site.keep_current()
        return openapi()

    return documented
