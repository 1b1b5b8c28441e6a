"""The `Limiter` of either framework, less its hooks."""

from __future__ import annotations

import inspect
import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from tidegate._auto import automatic_uri
from tidegate._native import Limiter, ManualClock, _Clients
from tidegate._web.binding import Binding, OnStoreError, Settings
from tidegate._web.plans import Meter, Route, methods_of, resolve
from tidegate._web.rules import (
    Callback,
    KeyCallback,
    Limits,
    Mark,
    Options,
    Rule,
    declare,
    naming,
    put_mark,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

App = TypeVar("App")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ordinals: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class BaseLimiter(ABC, Generic[App]):
    _asgi: ClassVar[bool]
    # What callbacks may take.
    _argument: ClassVar[str | None]
    _client_key: ClassVar[Callback]

    def __init__(
        self,
        key_func: KeyCallback | None = None,
        *,
        app: App | None = None,
        default_limits: Limits | None = None,
        application_limits: Limits | None = None,
        storage_uri: str | None = None,
        key_prefix: str = "",
        trusted_proxies: int | str | Iterable[object] | None = None,
        on_store_error: OnStoreError = "local",
        headers_enabled: bool = True,
        enabled: bool = True,
        max_memory: int = 256 << 20,
        clock: ManualClock | None = None,
    ) -> None:
        if app is None and self._is_app(key_func):
            raise TypeError("the first argument is key_func; pass the app as app=app")
        # Limits are opened as they are needed, which is too late to hear of a mistake in these.
        Limiter("1/second", on_store_error=on_store_error, max_memory=max_memory, clock=clock)
        self._settings = Settings(
            clients=_Clients(_proxies(trusted_proxies), self._asgi),
            key_func=(
                self._client_key
                if key_func is None
                else Callback.of("key_func", key_func, self._argument)
            ),
            client_key=self._client_key,
            filters=[],
            default_limits=self._general("default_limits", default_limits),
            application_limits=self._general("application_limits", application_limits),
            storage_uri=storage_uri or "",
            key_prefix=key_prefix,
            on_store_error=on_store_error,
            headers_enabled=flag("headers_enabled", headers_enabled),
            max_memory=max_memory,
            clock=clock,
        )
        self._enabled = flag("enabled", enabled)
        self._bindings: weakref.WeakKeyDictionary[Binding, weakref.ref[App]]
        self._bindings = weakref.WeakKeyDictionary()
        # Kept alive until their routes have been looked at, since limits may be theirs alone.
        self._unchecked: list[App] = []
        # By identity, each declaration that has not been found on a route, and its description.
        self._unreached: dict[int, tuple[object, str]] = {}
        self._has_app = False
        if app is not None:
            self.init_app(app)
        elif self._settings.default_limits or self._settings.application_limits:
            self._watch_for_apps()

    @abstractmethod
    def _is_app(self, value: object) -> bool: ...

    @abstractmethod
    def _attach(self, app: App, binding: Binding) -> None:
        """Hooks into the app."""

    @abstractmethod
    def _routes(self, app: App) -> Iterable[Route]: ...

    @abstractmethod
    def _neighbours(self, app: App) -> Iterable[object]:
        """The objects that the app's state, and the modules of its handlers, hold."""

    @abstractmethod
    def _holder(self, target: Any) -> tuple[object, str] | None:
        """For a group of routes, the object that takes its marks, and its name."""

    @abstractmethod
    def _watch_for_apps(self) -> None:
        """Arranges for `_complain_of` to see each app that serves before `init_app` is called."""

    def init_app(self, app: App) -> None:
        """Enforces the limits on this app. Each app that a limiter is given has its own budgets."""
        if any(known() is app for known in self._bindings.values()):
            return
        module = caller()[0]
        # It is the same in every worker, and new for each app that a test suite makes.
        automatic = automatic_uri(f"{module}:{next(_ordinals[module])}")
        settings = replace(self._settings, storage_uri=self._settings.storage_uri or automatic)
        binding = Binding(self, settings, self._enabled)
        self._attach(app, binding)
        binding.check_store()
        self._bindings[binding] = weakref.ref(app)
        self._unchecked.append(app)
        self._has_app = True

    @property
    def enabled(self) -> bool:
        """Whether limits are enforced, in this process. It can be assigned at any time."""
        return next((binding.enabled for binding in self._newest_first()), self._enabled)

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._enabled = flag("enabled", enabled)
        for binding in self._newest_first():
            binding.enabled = self._enabled

    @property
    def storage_uri(self) -> str | None:
        """The store of the newest app. Before `init_app`, the one that was given, if any."""
        uris = (binding.settings.storage_uri for binding in self._newest_first())
        return next(uris, self._settings.storage_uri or None)

    def limit(self, limit_value: Limits, **options: Unpack[Options]) -> Callable[[T], T]:
        """Limits a handler, or each route of a class or group.

        @limiter.limit("5/minute", methods=["POST"])
        """
        return self._decorator(lambda: declare(limit_value, options, self._argument))

    def shared_limit(
        self, limit_value: Limits, scope: str, **options: Unpack[Options]
    ) -> Callable[[T], T]:
        """Like `limit`, but all routes with this scope and limit spend from the same budgets."""

        def rules() -> list[Rule]:
            if not isinstance(scope, str) or not scope:
                raise TypeError("scope must be a name; what varies by request belongs in key_func")
            return declare(limit_value, options, self._argument, scope)

        return self._decorator(rules)

    def exempt(self, target: T) -> T:
        """Frees a handler, class or group from application, default and enclosing limits."""
        holder, name = self._find_holder(target)
        put_mark(holder, Mark(self, None, name))
        self._changed()
        return target

    def request_filter(self, function: F) -> F:
        """Frees a request from every limit if `function` returns true for it."""
        self._settings.filters.append(Callback.of("a request filter", function, self._argument))
        self._changed()
        return function

    def limiters(self) -> list[Limiter]:
        """The core limiter of each limit, of callables only those that this process has seen."""
        limiters = []
        for binding, app in self._apps():
            for meter in self._meters(binding, app):
                if not isinstance(meter.rule.limit, Callback):
                    meter.open(meter.rule.limit)
            limiters += [budgets.limiter for budgets in list(binding.opened.values())]
        return limiters

    def reset(self) -> None:
        """Forgets what every key has spent of every limit, for every sharer of the store."""
        limiters = self.limiters()
        for binding, app in self._apps():
            meters = self._meters(binding, app)
            names = {it.name for it in meters if isinstance(it.rule.limit, Callback)}
            limiters += binding.declared(names)
        for limiter in limiters:
            limiter.reset()

    def _meters(self, binding: Binding, app: App) -> Iterator[Meter]:
        for route in self._routes(app):
            for method in sorted(methods_of(route)):
                yield from itertools.chain(*resolve(binding, route, method))

    def _general(self, name: str, limits: Limits | None) -> list[Rule]:
        with naming(name):
            return [] if limits in (None, [], ()) else declare(limits, {}, self._argument)

    def _decorator(self, make_rules: Callable[[], list[Rule]]) -> Callable[[T], T]:
        def decorate(target: T) -> T:
            self._unreached.pop(id(make_rules), None)
            holder, name = self._find_holder(target)
            where = f"the limit on {name}"
            with naming(where):
                rules = make_rules()
            for rule in reversed(rules):
                if put_mark(holder, mark := Mark(self, rule, where)):
                    self._expect(mark, where)
            return target

        self._expect(make_rules, f"the limit at {caller()[1]}, which decorates nothing,")
        return decorate

    def _expect(self, declared: object, where: str) -> None:
        self._unreached[id(declared)] = declared, where
        self._changed()
        if not self._has_app:
            self._watch_for_apps()

    def _find_holder(self, target: Any) -> tuple[object, str]:
        if group := self._holder(target):
            return group
        if not callable(target):
            raise TypeError(f"a {type(target).__name__} is not a handler or a group of routes")
        named = target if hasattr(target, "__qualname__") else type(target)
        return target, f"{named.__module__}.{named.__qualname__}"

    def _changed(self) -> None:
        for binding in self._newest_first():
            binding.ready = False

    def _newest_first(self) -> list[Binding]:
        return list(self._bindings)[::-1]

    def _apps(self) -> list[tuple[Binding, App]]:
        pairs = [(binding, app()) for binding, app in list(self._bindings.items())]
        return [(binding, app) for binding, app in pairs if app is not None]

    def _check_reach(self) -> None:
        """Raises if a limit is on no route of any of this limiter's apps."""
        for _, app in self._apps()[::-1]:
            if self._unreached:
                for route in self._routes(app):
                    for mark in route.marks():
                        self._unreached.pop(id(mark), None)
        self._unchecked.clear()
        for _, where in list(self._unreached.values()):
            raise RuntimeError(
                f"{where} reaches no route, so it would not be enforced. Check that its route is "
                "registered and serves the limit's methods, and that every decorator between the "
                "two uses functools.wraps"
            )

    def _complain_of(self, app: App) -> None:
        """Raises if the app has one of this limiter's limits, which nothing enforces.

        Default and application limits are taken to be meant for an app that has the limiter at
        hand. Another app in the same process may have nothing to do with them.
        """
        general = self._settings.default_limits or self._settings.application_limits
        if general and any(it is self for it in self._neighbours(app)):
            raise RuntimeError(
                "default_limits and application_limits would not be enforced, since their limiter "
                "has no app; call limiter.init_app(app)"
            )
        for route in self._routes(app):
            for mark in route.marks():
                if mark.owner is self and mark.rule:
                    raise RuntimeError(
                        f"{mark.where} would not be enforced, since its limiter has no app; "
                        "call limiter.init_app(app)"
                    )


def held_by(handlers: Iterable[Any]) -> Iterator[object]:
    """The globals of the modules that define these handlers."""
    spaces = (getattr(inspect.unwrap(handler), "__globals__", {}) for handler in handlers)
    for space in {id(space): space for space in spaces}.values():
        yield from list(space.values())


def flag(name: str, value: object) -> bool:
    """Settings often come from the environment, where "false" is text."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return text in ("true", "1", "yes", "on")


def _proxies(trusted: int | str | Iterable[object] | None) -> int | list[str]:
    if isinstance(trusted, int):
        return trusted
    if isinstance(trusted, list | tuple | set | frozenset):
        return [str(network) for network in trusted]
    text = "" if trusted is None else str(trusted).strip()
    return int(text) if text.isdecimal() else [text]


def caller() -> tuple[str, str]:
    """The module, and the file and line, that called into this package."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("tidegate."):
            return module, f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "", "an unknown line"
