"""Finding the routes of a Starlette or FastAPI app, and hooking into them.

Everything that leans on names which those frameworks do not document is here. A name that goes
missing raises when the app starts; none is looked up in a way that could turn a limit off.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from starlette.endpoints import HTTPEndpoint
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.routing import Host, Mount, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from tidegate._web.binding import Binding
from tidegate._web.plans import Route
from tidegate._web.rules import METHODS, marks_on, method_of

Step: TypeAlias = Callable[[HTTPConnection], Awaitable[None]]

_HOOKED = "_tidegate_hooked"
# An extra argument from FastAPI, which the endpoint does not get.
_VALUE = "_tidegate_value"


@dataclass
class Found:
    route: Route
    # The object whose `handle` serves it.
    server: Any
    # The object with its `path`, its `endpoint` and, in FastAPI, its `dependant`. Newer FastAPIs
    # serve every inclusion of a route from one object, and describe each in another.
    details: Any


def find_routes(
    router: Router, groups: list[Router], seen: Callable[[Router], object] = id
) -> Iterator[Found]:
    """Every route under `router` but static files. `groups` are the routers that have marks."""
    return _Walk(groups, seen).router(router, "", ())


@dataclass
class _Walk:
    groups: list[Router]
    seen: Callable[[Router], object]

    def router(self, router: Router, prefix: str, around: tuple[Any, ...]) -> Iterator[Found]:
        self.seen(router)
        around = (router, *around)
        for entry in list(router.routes):
            if not hasattr(entry, "original_router"):
                yield from self._entry(entry, entry, prefix, (*self._copied_from(entry), *around))
                continue
            routers: defaultdict[int, deque[tuple[Any, ...]]] = defaultdict(deque)
            for route, within in self._included(entry.original_router, around):
                routers[id(route)].append(within)
            for context in entry.effective_route_contexts():  # type: ignore[attr-defined]
                original, copy = context.original_route, context.starlette_route
                within = routers[id(original)].popleft()
                yield from self._entry(copy or original, copy or context, prefix, within)

    def _included(self, router: Any, around: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
        """Each route of an included router, with the routers around it."""
        self.seen(router)
        around = (router, *around)
        for entry in router.routes:
            if hasattr(entry, "original_router"):
                yield from self._included(entry.original_router, around)
            else:
                yield entry, around

    def _copied_from(self, route: Any) -> list[Router]:
        """The groups that an older FastAPI copied a route from, innermost first."""
        sources = [
            (len(original.path), len(group.routes), at)
            for at, group in enumerate(self.groups)
            for original in _routes_of_old(group)
            if original is not route
            and original.endpoint is getattr(route, "endpoint", None)
            and getattr(original, "methods", None) == getattr(route, "methods", None)
            and route.path.endswith(original.path)
        ]
        return [self.groups[at] for at in dict.fromkeys(at for *_, at in sorted(sources))]

    def _entry(
        self, server: Any, details: Any, prefix: str, around: tuple[Any, ...]
    ) -> Iterator[Found]:
        if isinstance(server, Mount | Host):
            prefix += server.path if isinstance(server, Mount) else server.host
            inner = _unwrapped(server.app)
            if isinstance(router := getattr(inner, "router", inner), Router):
                yield from self.router(router, prefix, around)
            elif not isinstance(inner, StaticFiles):
                apps = [server.app] if inner is server.app else [inner, server.app]
                levels = [marks_on(it) for it in (*apps, *around)]
                yield Found(Route(f"{prefix}/*", None, levels), server, details)
            return

        endpoint, path = getattr(details, "endpoint", None), prefix + getattr(details, "path", "")
        methods = frozenset(map(method_of, getattr(details, "methods", None) or ())) or None
        name = f"{','.join(sorted(methods))} {path}" if methods else path
        if isinstance(server, WebSocketRoute):
            name, methods = f"WS {path}", frozenset(["GET"])
        route = Route(name, methods, [marks_on(it) for it in (endpoint, *around)])
        if isinstance(endpoint, type) and issubclass(endpoint, HTTPEndpoint):
            for method in (*METHODS, "HEAD"):
                marks = marks_on(getattr(endpoint, method.lower(), None))
                route.functions.setdefault(method_of(method), []).extend(marks)
        yield Found(route, server, details)


def _routes_of_old(router: Router) -> list[Any]:
    """A router's own routes if this FastAPI copies them on inclusion, or else none."""
    if hasattr(router, "_mark_routes_changed") or not hasattr(router, "include_router"):
        return []
    return [route for route in router.routes if hasattr(route, "endpoint")]


def _unwrapped(app: Any) -> Any:
    """The app inside any middleware, which by convention keeps it as `app`."""
    while not isinstance(getattr(app, "router", app), Router) and hasattr(app, "app"):
        app = app.app
    return app


def included_path(scope: Scope, server: object) -> str:
    """The path of the inclusion through which a request came to a route that has several."""
    context = scope.get("fastapi", {}).get("effective_route_context")
    described: Any = context if context and context.original_route is server else server
    return str(described.path)


class _WatchedRoutes(list[Any]):
    """A router's routes, which say when one is added, so that no request has to look."""

    # Weak, since a router can outlive an app and must not keep its store open.
    watchers: weakref.WeakSet[Binding]

    def changed(self) -> None:
        for binding in self.watchers:
            binding.ready = False


def _telling(method: Callable[..., Any], tell: Callable[[Any], None]) -> Callable[..., Any]:
    def call_and_tell(this: Any, *arguments: Any) -> Any:
        result = method(this, *arguments)
        tell(this)
        return result

    return call_and_tell


for _name in ("append", "extend", "insert", "remove", "pop", "__iadd__", "__setitem__"):
    setattr(_WatchedRoutes, _name, _telling(getattr(list, _name), _WatchedRoutes.changed))


def watch(router: Any, binding: Binding) -> None:
    """Has the binding look at its app again whenever this router's routes change."""
    if not isinstance(router.routes, _WatchedRoutes):
        router.routes = routes = _WatchedRoutes(router.routes)
        routes.watchers = weakref.WeakSet()
        # After this call FastAPI describes the routes anew, without our hooks.
        if mark := getattr(type(router), "_mark_routes_changed", None):
            router._mark_routes_changed = functools.partial(
                _telling(mark, lambda _: routes.changed()), router
            )
    router.routes.watchers.add(binding)


def after_dependencies(details: Any, step: Step) -> None:
    """Has FastAPI await `step` between a route's dependencies and its endpoint."""
    dependant = details.dependant
    endpoint = dependant.call
    if hasattr(endpoint, _HOOKED):
        return
    hook = _in_coroutine if inspect.iscoroutinefunction(endpoint) else _as_dependency
    dependant.call = functools.wraps(endpoint)(hook(dependant, endpoint, step))
    setattr(dependant.call, _HOOKED, True)


def _in_coroutine(dependant: Any, endpoint: Callable[..., Any], step: Step) -> Callable[..., Any]:
    name = dependant.http_connection_param_name = dependant.http_connection_param_name or _VALUE

    async def preceded(**values: Any) -> Any:
        await step(values[name])
        values.pop(_VALUE, None)
        return await endpoint(**values)

    return preceded


def _as_dependency(dependant: Any, endpoint: Callable[..., Any], step: Step) -> Callable[..., Any]:
    """The slower way, for an endpoint that runs on a thread or is a generator.

    FastAPI goes on to later dependencies when one has invalid parameters, and `step` may then fail
    for want of what that one sets. So its exception is raised only in place of the endpoint.
    """
    from fastapi.dependencies.utils import get_dependant

    async def attempt(connection: HTTPConnection) -> Exception | None:
        try:
            await step(connection)
        except Exception as failure:
            return failure
        return None

    def guarded(**values: Any) -> Any:
        if (failure := values.pop(_VALUE, None)) is not None:
            raise failure
        return endpoint(**values)

    dependant.dependencies.append(get_dependant(path=dependant.path, call=attempt, name=_VALUE))
    return guarded


def handle_by_default(scope: Scope, kind: type[HTTPException], handler: Callable[..., Any]) -> None:
    """Gives `kind` a handler in the app that serves this request, unless that has its own."""
    handlers = scope["starlette.exception_handlers"][0]
    present = next(handlers[base] for base in kind.__mro__ if base in handlers)
    if getattr(present, "__module__", "").startswith(("fastapi.", "starlette.")):
        handlers[kind] = handler
