"""The limiter behind the plain ASGI and WSGI middleware, to which the whole app is one route."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tidegate._types import Cost, Seconds
from tidegate._web.limiter import BaseLimiter
from tidegate._web.marks import CHANGES, Mark
from tidegate._web.plan import Plan, is_preflight
from tidegate._web.request import RequestContext, new_context
from tidegate._web.results import Refusal
from tidegate._web.routes import APPLICATION, Route
from tidegate._web.rules import KeyCallback, Limits, declare, naming
from tidegate._web.settings import CommonArguments
from tidegate._web.site import Site


class MiddlewareOptions(CommonArguments, total=False):
    """The keywords of the middleware: a web limiter's arguments, and a limit's options."""

    key_func: KeyCallback | None
    cost: Cost | Callable[..., Any]
    methods: str | Iterable[str] | None
    per_method: bool
    exempt_when: Callable[..., object] | None
    deduct_when: Callable[[Any], object] | None
    error_message: str | Callable[..., Any] | None
    timeout: Seconds | None
    headers: bool


class PlainSite(Site):
    refusal = Refusal

    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self.route = Route(APPLICATION)

    def routes(self) -> list[Route]:
        return [self.route]

    def handlers(self) -> list[object]:
        return []

    def path_of(self, context: RequestContext) -> str:
        raise NotImplementedError("the middleware has no key_style")

    def plan_without_hooks(self, context: RequestContext) -> Plan:
        raise NotImplementedError("the middleware plans every request")

    def open(
        self, source: Any, sent: str, header: Callable[[Any], Any], send: Any = None
    ) -> RequestContext:
        """A planned context. `header` makes a function that reads the request's headers."""
        if self.version != CHANGES.count:
            self.refresh()
        if (plan := self.plans.get(sent)) is None:
            plan = Plan(self, self.route, self.route.plan_method(sent))
            plan.entry = plan.take(lambda limit: True)
            if plan.method != "OTHER":
                self.plans[sent.upper()] = plan
        context = new_context(self, source, send)
        context.plan, context.request = plan, source
        if sent == "OPTIONS" and is_preflight(header(source)):
            context.free = True
        return context


class PlainLimiter(BaseLimiter[Any]):
    """The `limiter` of a middleware, for `ban`, `settle`, `current_limits` and the like."""

    _current = ContextVar("tidegate.plain", default=None)

    def __init__(self, app: Any, limit: Limits, options: Mapping[str, Any], asgi: bool) -> None:
        self._asgi = asgi
        self._argument = "scope" if asgi else "environ"
        own = {"key_func", *CommonArguments.__annotations__}
        super().__init__(**{name: value for name, value in options.items() if name in own})
        self._site = PlainSite(app)
        with naming(where := "the middleware's limit"):
            rules = declare(self, limit, {k: v for k, v in options.items() if k not in own})
        self._site.route.marks = [Mark(self, rule, where) for rule in rules]
        self.init_app(app)

    def _site_of(self, app: Any) -> Site:
        return self._site

    def _install(self, site: Site) -> None:
        """The middleware is the hook."""

    def _find_context(self, arguments: Sequence[object]) -> RequestContext | None:
        return None
