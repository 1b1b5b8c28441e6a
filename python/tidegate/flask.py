"""Rate limits for Flask, which hold across a server's workers with no configuration.

limiter = Limiter(app=app, default_limits=["1000/hour"])

@app.post("/login")
@limiter.limit("5/minute")
def login(): ...
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import flask
from flask.views import MethodView, http_method_funcs
from werkzeug.exceptions import TooManyRequests

from tidegate import _native
from tidegate._native import _Tab
from tidegate._types import Cost, Key, Seconds
from tidegate._web.binding import Binding
from tidegate._web.flask_config import Config
from tidegate._web.limiter import BaseLimiter, held_by
from tidegate._web.plans import Route, Stage, is_preflight, plan_method, resolve, stage
from tidegate._web.rules import Callback, marks_on, method_of
from tidegate._web.visit import Charge, Refusal, Visit

__all__ = ["Limiter", "RateLimitExceeded", "get_remote_address"]

T = TypeVar("T")

_NAME = "tidegate"
_current_request: Callable[[], flask.Request] = flask.request._get_current_object  # type: ignore[attr-defined]


class RateLimitExceeded(Refusal, TooManyRequests):
    """A refusal. `retry_after` is in whole seconds, or None if waiting cannot help."""

    def __init__(self, tab: _Tab, message: str | None) -> None:
        super().__init__()
        self._describe(tab, message)
        self.description = self.detail

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        return self._body

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        return [("Content-Type", self._media_type), *self.headers.items()]


def get_remote_address() -> str:
    """The default key: the client's address or IPv6 /64, found behind `trusted_proxies`."""
    hooks = flask.current_app.extensions.get(_NAME)
    clients = hooks[-1].binding.settings.clients if hooks else _native._Clients([], False)
    return clients.key(flask.request.environ)


class Limiter(BaseLimiter[flask.Flask]):
    """Declares limits, and enforces them on the apps that it is given."""

    _asgi = False
    _argument = None
    _client_key = Callback(get_remote_address, False)

    def _is_app(self, value: object) -> bool:
        return isinstance(value, flask.Flask)

    def _attach(self, app: flask.Flask, binding: Binding) -> None:
        hooks = _Hooks(app, binding, Config(app.config, binding))
        flask.request_started.disconnect(self._complain_of)
        if _NAME not in app.extensions:
            app.wsgi_app = _adding_headers(app.wsgi_app)  # type: ignore[method-assign]
        app.extensions.setdefault(_NAME, []).append(hooks)
        app.preprocess_request = hooks.preprocess_request  # type: ignore[method-assign]

    def _routes(self, app: flask.Flask) -> Iterator[Route]:
        for endpoint in dict.fromkeys(rule.endpoint for rule in app.url_map.iter_rules()):
            if route := _route(app, endpoint):
                yield route

    def _neighbours(self, app: flask.Flask) -> list[object]:
        return [*vars(app).values(), *held_by(app.view_functions.values())]

    def _holder(self, target: Any) -> tuple[object, str] | None:
        if isinstance(target, flask.Blueprint):
            return target, f"the blueprint {target.name!r}"
        return None

    def _watch_for_apps(self) -> None:
        flask.request_started.connect(self._complain_of)


def _route(app: flask.Flask, endpoint: str) -> Route | None:
    """An endpoint with all of its URL rules, or None if it is free."""
    view = app.view_functions.get(endpoint)
    *path, name = endpoint.split(".")
    groups = [app.blueprints.get(".".join(path[:depth])) for depth in range(len(path), 0, -1)]
    home = groups[0] if groups else app
    if view is None or (name == "static" and home and home.has_static_folder):
        return None

    served = [rule.methods for rule in app.url_map.iter_rules(endpoint)]
    methods = (
        None if None in served else frozenset(method_of(it) for its in served for it in its or ())
    )
    levels = [marks_on(view), *map(marks_on, groups)]
    route = Route(endpoint, methods, levels)
    if view_class := getattr(view, "view_class", None):
        levels[0] += marks_on(view_class) + marks_on(view_class.dispatch_request)
        for function in http_method_funcs if issubclass(view_class, MethodView) else ():
            marks = marks_on(getattr(view_class, function, None))
            route.functions.setdefault(method_of(function), []).extend(marks)
    return route


def _adding_headers(wsgi_app: Callable[..., T]) -> Callable[..., T]:
    def with_headers(environ: dict[str, Any], start_response: Callable[..., Any]) -> T:
        tab = environ[_NAME] = _Tab()
        return wsgi_app(
            environ,
            lambda status, headers, *error: start_response(
                status, tab.wsgi_headers(headers), *error
            ),
        )

    return with_headers


class _Hooks:
    """Puts one limiter's limits around an app's `before_request` functions."""

    def __init__(self, app: flask.Flask, binding: Binding, config: Config) -> None:
        self.binding = binding
        self._app = app
        self._config = config
        self._preprocess: Callable[..., Any] = app.preprocess_request
        self._plans: dict[tuple[str, str], tuple[Stage | None, Stage | None]] = {}

    def preprocess_request(self, *context: object) -> Any:
        binding = self.binding
        if not binding.ready:
            self._prepare()
        request = _current_request()
        rule, method, environ = request.url_rule, request.method, request.environ
        if (
            rule is None
            or not binding.enabled
            or (method == "OPTIONS" and is_preflight(request.headers.get))
        ):
            return self._preprocess(*context)

        endpoint = rule.endpoint
        early, late = self._plans.get((endpoint, method)) or self._plan(endpoint, method)
        tab = environ.get(_NAME) or _Tab()
        if early:
            if not early.fixed:
                _run(_Visit(binding, tab, environ).admit(early))
            elif (refused := tab.charge_client(early.fixed, environ)) is not None:
                raise _run(_Visit(binding, tab, environ).refusal_by(early.meters[refused]))
        if not late:
            return self._preprocess(*context)

        visit = _Visit(binding, tab, environ)
        try:
            answer = self._preprocess(*context)
        except Exception as error:
            # Another limiter's refusal must spend nothing here.
            if not isinstance(error, RateLimitExceeded):
                visit.admit_answered(late)
            raise
        if answer is None:
            visit.admit_unless_filtered(late)
        else:
            visit.admit_answered(late)
        return answer

    def _prepare(self) -> None:
        self._config.apply()
        self.binding.owner._check_reach()
        self._plans = {}
        self.binding.ready = True

    def _plan(self, endpoint: str, sent: str) -> tuple[Stage | None, Stage | None]:
        """The limits to decide before the `before_request` functions, and those after.

        Callbacks come after, so that they see what those functions put in `g`.
        """
        binding, route = self.binding, _route(self._app, endpoint)
        method = plan_method(route, sent) if route else sent
        declared, general = resolve(binding, route, method) if route else ([], [])
        meters = declared + general
        late = [
            meter
            for meter in meters
            if binding.settings.filters or meter.key_func or meter.has_own_callbacks
        ]
        plan = stage(binding, [it for it in meters if it not in late]), stage(binding, late)
        if method != "OTHER":
            self._plans[endpoint, sent] = plan
        return plan


class _Visit(Visit):
    async def result_of(self, awaitable: Awaitable[T]) -> T:
        result: T = flask.current_app.ensure_sync(_awaited)(awaitable)
        return result

    async def use_store(self, call: Callable[[], T]) -> T:
        return call()

    async def wait(
        self, limiter: _native.Limiter, key: Key, cost: Cost, timeout: Seconds | None
    ) -> _native.Decision:
        return limiter.acquire(key, cost, timeout)

    def on_response(self, charge: Charge) -> None:
        @flask.after_this_request
        def deduct(response: T) -> T:
            _run(self.deduct(charge, response))
            return response

    def refusal(self, message: str | None) -> Exception:
        return RateLimitExceeded(self.tab, message)

    def admit_unless_filtered(self, late: Stage) -> None:
        if not self.binding.settings.filters or not _run(self.is_filtered()):
            _run(self.admit(late))

    def admit_answered(self, late: Stage) -> None:
        """Counts a request that a `before_request` function has answered, such as a failed login.

        A callback may fail for want of what that function would have set, and the answer stands.
        """
        try:
            self.admit_unless_filtered(late)
        except RateLimitExceeded:
            raise
        except Exception:
            pass


async def _awaited(result: Awaitable[T]) -> T:
    return await result


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a visit to a Flask app was suspended")
