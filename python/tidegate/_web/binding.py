"""One limiter's settings for one app, and the limits that it has opened in that app's store."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

from tidegate._errors import StoreError
from tidegate._native import (
    Limiter,
    ManualClock,
    _Budgets,
    _Clients,
    _create_shared_memory,
    _declared,
)
from tidegate._web.rules import Callback, Rule, Stack, parse

OnStoreError: TypeAlias = Literal["local", "allow", "deny", "raise"]

# How many different limits one callable may return. Each takes memory for as long as the app lives.
MOST_LIMITS = 1000
_NOTHING = parse("0/second")
_log = logging.getLogger("tidegate")


@dataclass(frozen=True)
class Settings:
    clients: _Clients
    key_func: Callback
    # The framework's `get_remote_address`, which need not be called.
    client_key: Callback
    filters: list[Callback]
    default_limits: list[Rule]
    application_limits: list[Rule]
    storage_uri: str
    key_prefix: str
    on_store_error: OnStoreError
    headers_enabled: bool
    max_memory: int
    clock: ManualClock | None


@dataclass(eq=False)
class Binding:
    owner: Any
    settings: Settings
    enabled: bool
    # Whether the app's routes have been looked at since they, or the limits, last changed.
    ready: bool = False
    opened: dict[tuple[str, Stack], _Budgets] = field(default_factory=dict)
    # The framework's plans, by route.
    sites: dict[object, Any] = field(default_factory=dict)
    _returned: dict[Callback, set[Stack]] = field(default_factory=dict)

    @property
    def remote(self) -> bool:
        """Whether opening a limit, or asking one, blocks on the network."""
        return self._scheme.startswith(("redis", "valkey"))

    @property
    def _scheme(self) -> str:
        return self.settings.storage_uri.partition("://")[0].strip().lower()

    def check_store(self) -> None:
        """Limits are opened as they are needed, which is too late to hear of a bad store."""
        uri = self.settings.storage_uri
        if self._scheme == "shm":
            _create_shared_memory(uri, self.settings.max_memory)
        elif self._scheme != "auto":
            # On a manual clock, it is not listed among the store's limits.
            Limiter("1/second", storage_uri=uri, name="start-up", clock=ManualClock())

    def open(self, name: str, title: str | None, policies: Stack) -> _Budgets:
        """The store knows the limit as `name`, and clients as `title` or else by its rate."""
        if budgets := self.opened.get((name, policies)):
            return budgets
        settings = self.settings
        open_in = partial(
            Limiter,
            policies,
            name=self._stored(name),
            max_memory=settings.max_memory,
            on_store_error=settings.on_store_error,
            clock=settings.clock,
        )
        try:
            limiter = open_in(storage_uri=settings.storage_uri)
        except StoreError as error:
            if self._scheme != "shm":
                raise
            # A full store must not fail requests. The automatic store does the same.
            _log.warning("the limit %r will count in each process separately: %s", name, error)
            limiter = open_in(storage_uri="memory://")
        # Threads may race to open it, and must all end up with the same one.
        budgets = _Budgets(limiter, title, settings.headers_enabled)
        return self.opened.setdefault((name, policies), budgets)

    def _stored(self, name: str) -> str:
        return f"{self.settings.key_prefix}:{name}" if self.settings.key_prefix else name

    def declared(self, names: set[str]) -> list[Limiter]:
        """Each limit that any sharer of the store has opened under one of these names."""
        settings, stored = self.settings, set(map(self._stored, names))
        if not names or self._scheme == "memory":
            return []
        try:
            declared = _declared(settings.storage_uri)
        except StoreError:
            if self._scheme != "auto":
                raise
            # An automatic store is made with its first limit.
            return []
        open_in = partial(Limiter, storage_uri=settings.storage_uri, clock=settings.clock)
        return [open_in(policies, name=name) for name, policies in declared if name in stored]

    def bounded(self, callback: Callback, policies: Stack, where: str) -> Stack:
        """What a callable returned or, if it has returned too many, a limit that refuses all.

        Forgetting an older limit to make room would hand its keys a fresh budget.
        """
        returned = self._returned.setdefault(callback, set())
        if policies in returned or len(returned) < MOST_LIMITS:
            returned.add(policies)
            return policies
        if len(returned) == MOST_LIMITS:
            # No limit is empty, so this only notes that the error has been logged.
            returned.add(())
            _log.error(
                "%s has returned %d different limits, so requests with yet another are refused; "
                "return a few plans, and vary the cost instead",
                where,
                MOST_LIMITS,
            )
        return _NOTHING * len(policies)
