"""The hooks for Starlette and FastAPI.

One middleware opens each request's tab and adds the headers. The limits are decided at a gate in
front of each route, so that no request is matched to its route twice. A route may serve several
apps, so its gate takes the limiters from the scope.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidegate._native import _Tab
from tidegate._web.asgi_visit import AsgiVisit
from tidegate._web.binding import Binding
from tidegate._web.plans import Route, Stage, is_preflight, methods_of, plan_method, resolve, stage
from tidegate._web.starlette_routes import (
    Found,
    after_dependencies,
    find_routes,
    included_path,
    watch,
)
from tidegate._web.visit import Charge, Visit

NAME = "tidegate"
_LATE = "tidegate.late"
_STARTS = frozenset(["http.response.start", "websocket.accept", "websocket.http.response.start"])

Deductions: TypeAlias = list[tuple[Visit, Charge]]
# The limits to decide before the body is read, and those after the dependencies.
Plan: TypeAlias = tuple[Stage | None, Stage | None]


class Middleware:
    # It hands on the app's awaitable, which is quicker than being a coroutine. This tells asgiref.
    _asgi_single_callable = True

    def __init__(self, app: ASGIApp, router: Router, binding: Binding) -> None:
        self.app = app
        self._router = router
        self._binding = binding
        self._routes: object = None

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        binding = self._binding
        if scope["type"] == "lifespan":
            return self.app(scope, receive, self._preparing(send))
        if not binding.ready or self._router.routes is not self._routes:
            self._prepare()

        if NAME in scope and binding not in scope[NAME][0]:
            # Another middleware is further out, and all of the request's limits share its tab.
            bindings, *rest = scope[NAME]
            scope[NAME] = ((*bindings, binding), *rest)
            return self.app(scope, receive, send)

        tab = _Tab()
        deductions: Deductions = []
        scope[NAME] = ((binding,), tab, deductions)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] not in _STARTS:
                return send(message)
            if deductions:
                return _deduct_and_send(deductions, tab, message, send)
            # The app may send this very message again.
            copy = {**message}
            copy["headers"] = tab.asgi_headers(message.get("headers", ()))
            return send(copy)

        return self.app(scope, receive, send_with_headers)

    def _preparing(self, send: Send) -> Send:
        """Makes a mistake stop the server. The app's own start-up may still add routes."""

        async def prepare_and_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._prepare()
            await send(message)

        return prepare_and_send

    def _prepare(self) -> None:
        binding = self._binding
        binding.owner._check_reach()
        groups = list(binding.owner._groups.values())
        sites: dict[_Gate, dict[str, _Site]] = {}
        for found in find_routes(self._router, groups, lambda it: watch(it, binding)):
            paths = sites.setdefault(_Gate.of(found.server), {})
            first = paths.setdefault(getattr(found.details, "path", ""), _Site(binding, found))
            if list(first.route.marks()) != list(found.route.marks()):
                raise RuntimeError(
                    f"{first.route.name} and {found.route.name} are one route object under "
                    "different limits, which a request cannot tell apart; make it twice"
                )
        binding.sites = {
            gate: paths if len(paths) > 1 else paths.popitem()[1] for gate, paths in sites.items()
        }
        self._routes = self._router.routes
        binding.ready = True


async def _deduct(deductions: Deductions, response: Response) -> None:
    while deductions:
        visit, charge = deductions.pop()
        await visit.deduct(charge, response)


async def _deduct_and_send(deductions: Deductions, tab: _Tab, message: Message, send: Send) -> None:
    response = Response(status_code=message.get("status", 101))
    response.raw_headers = list(message.get("headers", ()))
    await _deduct(deductions, response)
    await send({**message, "headers": tab.asgi_headers(response.raw_headers)})


class _Site:
    """One limiter's plans for one route, by method."""

    def __init__(self, binding: Binding, found: Found) -> None:
        self.plans: dict[str, Plan] = {}
        self._binding = binding
        self.route: Route = found.route
        self._has_late_stage = hasattr(found.details, "dependant") and any(
            meter.has_own_callbacks
            for method in methods_of(found.route)
            for meter in resolve(binding, found.route, method)[0]
        )
        if self._has_late_stage:
            after_dependencies(found.details, _admit_late)

    def plan(self, sent: str) -> Plan:
        binding, method = self._binding, plan_method(self.route, sent)
        if method == "OTHER" and self.route.methods:
            # The route will answer 405.
            return None, None
        declared, general = resolve(binding, self.route, method)
        late = [meter for meter in declared if self._has_late_stage and meter.has_own_callbacks]
        early = [meter for meter in declared if meter not in late] + general
        plan = stage(binding, early), stage(binding, late)
        if method != "OTHER":
            self.plans[sent.upper()] = plan
        return plan


class _Gate:
    """Stands in for a route's `handle`."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._handle: ASGIApp = server.handle

    @classmethod
    def of(cls, server: Any) -> _Gate:
        gate: _Gate | None = vars(server).get("_tidegate_gate")
        if gate is None or gate._server is not server:
            if gate is not None:
                # FastAPI copied the route, with a gate that leads to the original.
                del server.handle
            gate = server._tidegate_gate = cls(server)
            server.handle = gate.handle
        return gate

    def handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Makes no coroutine of its own for a request that plain limits admit."""
        if NAME in scope:
            bindings, tab, _ = scope[NAME]
            if len(bindings) > 1:
                # Where one limiter has both an app and an app mounted in it, the outer one counts.
                bindings = {it.owner: it for it in reversed(bindings) if self in it.sites}.values()
                return self._admit([self._plan(it, scope) for it in bindings], scope, receive, send)
            early, late = plan = self._plan(bindings[0], scope)
            if early and early.fixed:
                if (at := tab.charge_client(early.fixed, scope)) is not None:
                    return self._refuse(early, at, scope)
            elif early or (late and late.binding.settings.filters):
                return self._admit([plan], scope, receive, send)
            if late:
                scope[_LATE] = [late]
                return self._serve(scope, receive, send)
        return self._handle(scope, receive, send)

    def _plan(self, binding: Binding, scope: Scope) -> Plan:
        site = binding.sites.get(self)
        method = scope.get("method", "GET")
        if site is None or not binding.enabled:
            return None, None
        if method == "OPTIONS" and is_preflight(Headers(scope=scope).get):
            return None, None
        if type(site) is dict:
            site = site[included_path(scope, self._server)]
        return site.plans.get(method) or site.plan(method)  # type: ignore[no-any-return]

    async def _refuse(self, early: Stage, at: int, scope: Scope) -> None:
        raise await _visit(early.binding, _connection(scope)).refusal_by(early.meters[at])

    async def _admit(self, plans: list[Plan], scope: Scope, receive: Receive, send: Send) -> None:
        request = _connection(scope)
        scope[_LATE] = []
        for early, late in plans:
            if not (first := early or late):
                continue
            visit = _visit(first.binding, request)
            if not await visit.is_filtered():
                if early:
                    await visit.admit(early)
                if late:
                    scope[_LATE].append(late)
        await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._handle(scope, receive, send)
        except Exception as error:
            # Its response is made further out than the middleware, which will never see it.
            status = error.status_code if isinstance(error, HTTPException) else 500
            await _deduct(scope[NAME][2], Response(status_code=status))
            raise


async def _admit_late(connection: HTTPConnection) -> None:
    for late in connection.scope.pop(_LATE, ()):
        await _visit(late.binding, connection).admit(late)


def _visit(binding: Binding, request: HTTPConnection) -> AsgiVisit:
    _, tab, deductions = request.scope[NAME]
    return AsgiVisit(binding, tab, request, deductions)


def _connection(scope: Scope) -> HTTPConnection:
    """It cannot read the body, which would take that away from the handler."""
    return Request(scope) if scope["type"] == "http" else HTTPConnection(scope)
