"""The hooks for one Flask app.

A request's limits are decided at up to three points. Default and application limits take their turn
among the `before_request` functions. Once those have run, the route's limits follow. Limits with
callbacks that stand below another decorator are left to their guards. Points with none of the app's
code between them are merged.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import flask
from flask.views import MethodView, http_method_funcs
from werkzeug.exceptions import TooManyRequests
from werkzeug.local import LocalProxy
from werkzeug.wrappers import Response

from tidegate._errors import RateLimited
from tidegate._native import _Places
from tidegate._web.adapters.closing_body import ClosingBody, body_length
from tidegate._web.admission import begin, run_blocking
from tidegate._web.app_state import AppState
from tidegate._web.compat import flask_limiter
from tidegate._web.decorators import Declaration
from tidegate._web.marks import CHANGES, Mark, handler_of, marks_on, note_change, outermost_guard
from tidegate._web.plan import Charge, LimitGroup, Plan, is_preflight
from tidegate._web.request import RequestContext, new_context
from tidegate._web.results import Refusal
from tidegate._web.routes import BoundRule, Route
from tidegate._web.rules import flag, method_of
from tidegate._web.settings import Settings
from tidegate._web.site import CONTEXT, UNROUTED, Site

T = TypeVar("T")

CURRENT: ContextVar[RequestContext | None] = ContextVar("tidegate.flask", default=None)
# The points for a request that a `before_request` function has answered. The second also has the
# blueprints' limits that have callbacks.
_ANSWERED, _ANSWERED_IN_BLUEPRINT = "answered", "answered in a blueprint"
_current_request: Callable[[], flask.Request] = flask.request._get_current_object  # type: ignore[attr-defined]
_log = logging.getLogger("tidegate")


class RateLimitExceeded(Refusal, TooManyRequests):
    """A refusal. `retry_after` is in whole seconds, or None if waiting cannot help."""

    __module__ = "tidegate.flask"

    def __init__(self, limit: Any = None, response: Any = None) -> None:
        TooManyRequests.__init__(self)
        self._describe_given(limit, response)

    def _describe(self, *details: Any) -> None:
        super()._describe(*details)
        self.description = self._summary or self.detail

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        return self._body

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        return [("Content-Type", self._media_type), *self.headers.items()]


class FlaskContext(RequestContext):
    __slots__ = ("response",)
    refusal = RateLimitExceeded

    # Kept only by a request that holds a place.
    response: Response

    def plan_without_hooks(self) -> Plan:
        return self.site.plan(flask.request.endpoint, flask.request.method, hooked=False)

    def path(self) -> str:
        return flask.request.path

    def await_blocking(self, awaitable: Awaitable[T]) -> T:
        result: T = self.site.app.ensure_sync(_awaited)(awaitable)
        return result

    def is_response(self, value: object) -> bool:
        return isinstance(value, Response)

    def expect_deductions(self, deductions: Sequence[tuple[Charge, Any]]) -> None:
        if not self.deductions:
            flask.after_this_request(functools.partial(_deduct, self))
        super().expect_deductions(deductions)

    def add_place(self, place: _Places) -> None:
        if not self.places:
            flask.after_this_request(self._keep_response)
        super().add_place(place)

    def _keep_response(self, response: Any) -> Any:
        self.response = response
        return response

    def closing(self, body: Iterable[bytes], method: str) -> ClosingBody:
        """Its length is read late, since `after_request` functions may compress it."""
        response, length = getattr(self, "response", None), math.inf
        if response is not None:
            stated = response.headers.get("Content-Length")
            length = body_length(method, response.status_code, stated)
        return ClosingBody(body, self.release, length)


class FlaskSite(Site):
    app: flask.Flask

    def __init__(self, app: flask.Flask) -> None:
        super().__init__(app)
        # The config that each limiter's settings were made from.
        self._configs: dict[AppState, dict[str, Any]] = {}
        # Each limiter's `before_request` function.
        self._turns: dict[AppState, Callable[[], None]] = {}
        # The app's own `preprocess_request`, once the hooks are installed.
        self._preprocess: Any = None
        self._is_serving = False

    @classmethod
    def of(cls, app: flask.Flask) -> FlaskSite:
        site: FlaskSite = app.extensions.get(CONTEXT) or app.extensions.setdefault(
            CONTEXT, cls(app)
        )
        return site

    def configure(self, state: AppState) -> None:
        """Applies the app's `RATELIMIT_*` keys, unless they are as they were."""
        values, before = flask_limiter.read_config(self.app.config), self._configs.get(state)
        if values == before:
            return
        if "ENABLED" in values and values["ENABLED"] != (before or {}).get("ENABLED"):
            state.enabled = flag("RATELIMIT_ENABLED", values["ENABLED"])
        owner = state.owner
        arguments = flask_limiter.merge(owner._arguments, values)
        state.configure(Settings.of(owner._dialect, arguments))
        self._configs[state] = values

    def install(self, state: AppState) -> None:
        app = self.app
        if self._preprocess is None:
            self._preprocess = app.preprocess_request
            app.preprocess_request = self._preprocess_request  # type: ignore[method-assign]
            app.wsgi_app = self._serving(app.wsgi_app)  # type: ignore[method-assign]
            app.add_url_rule = _allowing_guards(app, app.add_url_rule)  # type: ignore[method-assign]
        self._turns[state] = turn = functools.partial(_take_turn, state)
        # Other extensions expect these functions to have names.
        functools.update_wrapper(turn, _take_turn)
        app.before_request_funcs.setdefault(None, []).append(turn)

    def context_without_hooks(self) -> RequestContext:
        """For a request that did not come through `wsgi_app`, or a body that is being streamed."""
        environ = _current_request().environ
        if (context := environ.get(CONTEXT)) is None:
            context = environ[CONTEXT] = new_context(FlaskContext, self, environ)
            flask.after_this_request(functools.partial(_finish, context))
        context.source = environ
        return context

    def routes(self) -> Iterator[Route]:
        for endpoint in dict.fromkeys(rule.endpoint for rule in self.app.url_map.iter_rules()):
            yield self.route_of(endpoint)

    def handlers(self) -> Iterator[object]:
        app = self.app
        for view in app.view_functions.values():
            yield view
            yield from (getattr(getattr(view, "view_class", None), it, None) for it in _FUNCTIONS)
        yield from itertools.chain(*app.before_request_funcs.values())
        yield from itertools.chain(*app.after_request_funcs.values())
        for by_code in app.error_handler_spec.values():
            for by_class in by_code.values():
                yield from by_class.values()

    def refresh(self) -> None:
        if not self._is_serving:
            self._start_serving()
        super().refresh()

    def _start_serving(self) -> None:
        """Flask allows no more set-up from here on."""
        app = self.app
        for state in list(self.states.values()):
            try:
                self.configure(state)
            except (TypeError, ValueError, OSError) as error:
                _log.error("the RATELIMIT_* config set after init_app is ignored: %s", error)
        idle = [turn for it, turn in self._turns.items() if not it.settings.has_general_limits]
        if idle:
            functions = app.before_request_funcs[None]
            app.before_request_funcs[None] = [it for it in functions if it not in idle]
        # Extensions such as Flask-RESTful replace it too, and this has to be outside theirs.
        app.handle_user_exception = self._handling(app.handle_user_exception)  # type: ignore[method-assign]
        self._is_serving = True
        note_change()

    def _serving(self, wsgi_app: Callable[..., Iterable[bytes]]) -> Callable[..., Iterable[bytes]]:
        def serve(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
            context = environ[CONTEXT] = new_context(FlaskContext, self, environ, start_response)
            token = CURRENT.set(context)
            try:
                body = wsgi_app(environ, context.start_response)
            except BaseException:
                context.release()
                raise
            finally:
                CURRENT.reset(token)
                context.sees_response = False
                # The environ holds the context, and a cycle would have to wait for the collector.
                context.source = None
            return context.closing(body, environ["REQUEST_METHOD"]) if context.places else body

        if getattr(wsgi_app, "__self__", None) is self.app:
            return serve
        # It is a middleware, whose attributes the app may still read and set.
        proxy = type("WsgiApp", (LocalProxy,), {"__call__": staticmethod(serve)})
        return proxy(lambda: wsgi_app)  # type: ignore[no-any-return]

    def _preprocess_request(self, *arguments: object) -> Any:
        preprocess = self._preprocess
        if self.version != CHANGES.count:
            self.refresh()
        request = _current_request()
        if (context := CURRENT.get()) is None or context.source is not request.environ:
            context = self._context_for(request.environ, context)
        rule, method = request.url_rule, request.method
        if method == "OPTIONS" and is_preflight(request.headers.get):
            context.free = True
            return preprocess(*arguments)
        endpoint = rule and rule.endpoint
        try:
            plan = self.plans[endpoint][method]
        except KeyError:
            plan = self.plan(endpoint, method)
        context.plan = plan

        try:
            answer = preprocess(*arguments) if arguments else preprocess()
        except Exception as error:
            if not isinstance(error, RateLimitExceeded):
                _count_answered(context, plan)
            raise
        if answer is not None:
            _count_answered(context, plan)
            return answer
        if (group := plan.entry) and (pending := begin(context, group, None, False)):
            run_blocking(pending)
        context.decided = plan.decided
        return None

    def _context_for(self, environ: Any, outer: RequestContext | None) -> RequestContext:
        """The context of a request whose environ is not the one that `wsgi_app` was given."""
        if outer and outer.plan is None and environ.get(CONTEXT) is outer:
            # A middleware further in has copied the environ.
            outer.source = environ
            return outer
        if outer is None:
            return self.context_without_hooks()
        # A view is dispatching another request, as for a batch. Each of those pays for itself.
        environ.pop(CONTEXT, None)
        context = self.context_without_hooks()
        CURRENT.set(context)

        @flask.after_this_request
        def restore(response: T) -> T:
            CURRENT.set(outer)
            return response

        return context

    def arrange(self, plan: Plan, endpoint: Any) -> None:
        functions = self.app.before_request_funcs
        running = [
            it for name in (None, *_blueprints(endpoint)[::-1]) for it in functions.get(name, ())
        ]
        early: list[BoundRule] = []
        for state, turn in self._turns.items():
            later = running[running.index(turn) :] if turn in running else []
            general = [it for it in plan.limits if it.general and it.state is state]
            if general and any(it not in self._turns.values() for it in later):
                plan.points[state] = plan.group(general)
                early += general

        # Limits below another decorator wait for it if any of them has a callback.
        outermost = outermost_guard(self.app.view_functions.get(endpoint))
        late = {it.guard for it in plan.limits if it.has_callbacks} - {outermost, None}
        plan.entry = plan.take(lambda it: it not in early and it.guard not in late)
        rates = [it for it in plan.limits if not it.rule.is_concurrency]
        plain = [it for it in rates if not it.has_callbacks]
        on_blueprints = {mark.rule for marks in plan.route.groups for mark in marks}
        others = [it for it in rates if it.has_callbacks and it.rule in on_blueprints]
        plan.points[_ANSWERED] = plan.group(plain)
        plan.points[_ANSWERED_IN_BLUEPRINT] = plan.group(plain + others) if others else None

    def route_of(self, endpoint: Any, method: str = "") -> Route:
        """An endpoint with all of its URL rules."""
        app = self.app
        if (view := app.view_functions.get(endpoint)) is None:
            return Route(UNROUTED, free=True)
        blueprints = [app.blueprints.get(name) for name in _blueprints(endpoint)]
        route = Route(str(endpoint), None, marks_on(view), [marks_on(it) for it in blueprints])
        home = blueprints[0] if blueprints else app
        if route.name.rpartition(".")[2] == "static" and home and home.has_static_folder:
            return Route(route.name, free=True)

        rules = list(app.url_map.iter_rules(endpoint))
        served = [rule.methods for rule in rules]
        if None not in served:
            route.methods = frozenset(method_of(it) for methods in served for it in methods or ())
        url = f"{rules[0].host or rules[0].subdomain}{rules[0].rule}"
        route.handler, route.template = handler_of(view), f"{sorted(route.methods or ())} {url}"
        if view_class := getattr(view, "view_class", None):
            route.marks += marks_on(view_class) + marks_on(view_class.dispatch_request)
            for name in _FUNCTIONS if issubclass(view_class, MethodView) else ():
                if function := getattr(view_class, name, None):
                    marks = _method_decorators(view_class, name) + marks_on(function)
                    route.functions.setdefault(method_of(name), []).extend(marks)
        return route

    def _handling(self, handle: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a 429 of a core `RateLimited`, and of a limit on an error handler."""

        def handle_user_exception(*arguments: Any) -> Any:
            *before, error = arguments
            if isinstance(error, RateLimited) and not self._has_handler_for(error):
                context = CURRENT.get() or self.context_without_hooks()
                error = RateLimitExceeded._of_escaped(context, error)
            try:
                return handle(*before, error)
            except RateLimitExceeded as refusal:
                try:
                    return handle(*before, refusal)
                except RateLimitExceeded:
                    # The limited handler takes 429s too.
                    return refusal

        return handle_user_exception

    def _has_handler_for(self, error: RateLimited) -> bool:
        specs = self.app.error_handler_spec
        kinds = (it for name in (None, *flask.request.blueprints) for it in specs[name][None])
        return any(issubclass(it, RateLimited) and isinstance(error, it) for it in kinds)


# Sorted, so that every worker sees GET's and HEAD's limits in the same order.
_FUNCTIONS = sorted(http_method_funcs)


def _allowing_guards(app: flask.Flask, add: Callable[..., None]) -> Callable[..., None]:
    """Lets a limit stand between two route decorators, which then register different functions."""

    def add_url_rule(
        rule: str, endpoint: Any = None, view_func: Any = None, *rest: Any, **options: Any
    ) -> None:
        guard = outermost_guard(view_func)
        name = endpoint or getattr(view_func, "__name__", "")
        if guard and (earlier := app.view_functions.get(name)) and earlier is not view_func:
            inner = outermost_guard(earlier)
            if (inner.function if inner else earlier) is guard.function:
                del app.view_functions[name]
        add(rule, endpoint, view_func, *rest, **options)

    return add_url_rule


def _blueprints(endpoint: object) -> list[str]:
    """The names of the blueprints around an endpoint, innermost first."""
    path = str(endpoint).split(".")[:-1]
    return [".".join(path[:depth]) for depth in range(len(path), 0, -1)]


def _method_decorators(view_class: type, name: str) -> list[Mark]:
    """The limits that Flask-RESTful will apply to a function in each request."""
    decorators = getattr(view_class, "method_decorators", ())
    decorators = decorators.get(name, ()) if isinstance(decorators, dict) else decorators
    where = f"the limit on {view_class.__module__}.{view_class.__qualname__}.{name}"
    marks: list[Mark] = []
    guard = None
    # The first is applied first, and adjacent ones will share a guard.
    for decorator in decorators:
        if isinstance(decorator, Declaration):
            marks = marks[len(guard.marks) :] if guard else marks
            guard = decorator.guard(where, name, guard)
            marks = guard.marks + marks
        else:
            guard = None
    return marks


def _take_turn(state: AppState) -> None:
    """Decides a limiter's default and application limits."""
    context = CURRENT.get() or _current_request().environ.get(CONTEXT)
    group: LimitGroup | None = context and context.plan and context.plan.points.get(state)  # type: ignore[assignment]
    if context and group and (pending := begin(context, group, None, False)):
        run_blocking(pending)


def _count_answered(context: RequestContext, plan: Plan) -> None:
    """Counts a request that a `before_request` function has answered, such as a failed login.

    A callback may fail for want of what that function would have set, and the answer then stands.
    """
    for point in (_ANSWERED_IN_BLUEPRINT, _ANSWERED):
        if (group := plan.points[point]) is None:
            continue
        try:
            if pending := begin(context, group, None, False):
                run_blocking(pending)
            return
        except RateLimitExceeded:
            raise
        except Exception:
            if point == _ANSWERED and not group.filtering:
                raise


def _deduct(context: RequestContext, response: T) -> T:
    run_blocking(context.deduct(response, on_loop=False))
    return response


def _finish(context: RequestContext, response: Response) -> Response:
    """Does the work of the hook around `wsgi_app`."""
    _deduct(context, response)
    for name, value in context.wsgi_headers([]):
        response.headers.setdefault(name, value)
    if response.is_sequence:
        context.release()
    response.call_on_close(context.release)
    context.sees_response = False
    return response


async def _awaited(result: Awaitable[T]) -> T:
    return await result
