"""One app, with all of the limiters on it. Each adapter subclasses `Site` for its framework."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from tidegate._native import _Clients
from tidegate._web.marks import CHANGES, Mark, layers
from tidegate._web.results import Refusal, Response
from tidegate._web.routes import Route

if TYPE_CHECKING:
    from tidegate._web.app_state import AppState
    from tidegate._web.decorators import Guard
    from tidegate._web.limiter import BaseLimiter
    from tidegate._web.plan import Plan
    from tidegate._web.request import RequestContext

# Where a request's context is kept in its environ or scope.
CONTEXT = "tidegate"
# The name of the route of a request that matches none.
UNROUTED = "(no route)"

_log = logging.getLogger("tidegate")


class Site(ABC):
    # The framework's `RateLimitExceeded`.
    refusal: ClassVar[type[Refusal]]

    def __init__(self, app: Any, *, offloads_callbacks: bool = False) -> None:
        self.app = app
        # Whether `call_on_loop` moves callbacks to a thread, so the fast path may not call them.
        self.offloads_callbacks = offloads_callbacks
        self.states: dict[BaseLimiter[Any], AppState] = {}
        # By whatever the adapter identifies a route and method with.
        self.plans: dict[Any, Any] = {}
        # The `CHANGES.count` that the plans were made under.
        self.version = -1
        self._warned: set[BaseLimiter[Any]] = set()

    @abstractmethod
    def routes(self) -> Iterable[Route]: ...

    @abstractmethod
    def handlers(self) -> Iterable[object]:
        """The functions that the framework calls during requests."""

    @abstractmethod
    def plan_without_hooks(self, context: RequestContext) -> Plan:
        """The plan of a request that reaches a guard before any hook has given it one."""

    @abstractmethod
    def path_of(self, context: RequestContext) -> str: ...

    def request_of(self, context: RequestContext, args: Iterable[object], kwargs: Any) -> Any:
        """What callbacks are given. The arguments are those of the guarded function, if any."""
        return context.request

    def await_blocking(self, awaitable: Awaitable[Any]) -> Any:
        """Runs an async callback for a caller that is not a coroutine."""
        getattr(awaitable, "close", lambda: None)()
        raise TypeError("a callback cannot be async here")

    def call_on_loop(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a callback for a coroutine. The result is awaited if it is awaitable."""
        return function(*arguments)

    def is_response(self, value: object) -> bool:
        """Whether what `on_breach` returned can be sent."""
        return False

    def response_of(self, status: int, headers: list[tuple[bytes, bytes]]) -> object:
        """What `deduct_when` is given for the start of an ASGI response."""
        pairs = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers)
        return Response(status, {name.lower(): value for name, value in pairs})

    def note_refusal(self, context: RequestContext, refusal: Refusal) -> None:  # noqa: B027
        """Called just before a refusal is raised."""

    def expect_response(self, context: RequestContext) -> None:  # noqa: B027
        """Called when the request first has a `deduct_when` to run."""

    def answer_without_hooks(self, context: RequestContext, guard: Guard, refusal: Refusal) -> Any:
        """The result of a guarded function that was refused, where the app has no hook of ours."""
        raise refusal

    async def finish_without_hooks(  # noqa: B027
        self, context: RequestContext, guard: Guard, result: Any, kwargs: Any, on_loop: bool
    ) -> None:
        """Adds the headers to what a guarded function returned, where no hook of ours will."""

    def clients(self) -> _Clients | None:
        """How `get_remote_address` finds the client: as the newest limiter does."""
        states = sorted(self.states.values(), key=lambda state: state.attached)
        return states[-1].settings.clients if states else None

    def warn_unattached(self, owner: BaseLimiter[Any]) -> None:
        """Called when a limiter that has default or application limits was not given this app."""
        if owner not in self._warned:
            self._warned.add(owner)
            _log.warning(
                "a limiter that was not given this app enforces only its decorators there; for "
                "its default_limits and application_limits, call limiter.init_app(app)"
            )

    def refresh(self) -> None:
        """Drops the plans, and logs limits that have reached no route."""
        version = CHANGES.count
        self.plans = {}
        for state in list(self.states.values()):
            if state.enabled and state.attached:
                state.owner._report_unplaced()
        self.version = version

    def states_for(self, route: Route) -> list[AppState]:
        """Each limiter that has a say on the route."""
        owners = [it.owner for it in (*self.states.values(), *route.mounted) if it.attached]
        owners += [mark.owner for mark in route.all_marks() if mark.rule]
        return [self.state_of(owner, route) for owner in dict.fromkeys(owners)]

    def state_of(self, owner: BaseLimiter[Any], route: Route) -> AppState:
        """Where a limiter was given both an app and one mounted in it, the outer one counts."""
        states = (self.states.get(owner), *route.mounted)
        attached = (it for it in states if it and it.owner is owner and it.attached)
        return next(attached, None) or owner._bind_on_request(self)


class Unplaced:
    """A limiter's limits that have not been seen on any route, which may be a mistake."""

    def __init__(self) -> None:
        # How the log refers to each, and the name of the function that it is on.
        self._limits: dict[object, tuple[str, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._limits)

    def expect(self, key: object, where: str, function: str = "") -> None:
        self._limits[key] = where, function

    def expect_mark(self, mark: Mark, function: str = "") -> None:
        self.expect((mark.rule, mark.where), mark.where, function)

    def discard(self, key: object) -> None:
        self._limits.pop(key, None)

    def report(self, sites: Iterable[Site]) -> None:
        """Logs each once, unless a route has it or a handler refers to its function."""
        used: set[str] = set()
        routed = set()
        for site in sites:
            for route in site.routes():
                routed |= {(mark.rule, mark.where) for mark in route.all_marks()}
                for mark in route.reachable_marks():
                    self.discard((mark.rule, mark.where))
            for handler in site.handlers():
                for layer in layers(handler):
                    if code := getattr(layer, "__code__", None):
                        used.update([code.co_name], code.co_names, code.co_freevars)
        limits, self._limits = self._limits, {}
        for key, (where, function) in limits.items():
            if key in routed:
                _log.warning("%s reaches no route that serves all of its methods", where)
            elif function not in used:
                advice = "; it applies only if a request calls that function" if function else ""
                _log.warning("%s reaches no route%s", where, advice)
