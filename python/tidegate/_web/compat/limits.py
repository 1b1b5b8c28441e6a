"""The objects of the `limits` package that Flask-Limiter and slowapi hand to apps."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from tidegate._native import Limiter
from tidegate._types import Key
from tidegate._web.app_state import AppState
from tidegate._web.limiter import BaseLimiter
from tidegate._web.request import RequestContext
from tidegate._web.results import Amount, WindowStats
from tidegate._web.routes import HITS
from tidegate._web.rules import Rule, parse


class Strategy:
    """`limiter.limiter`. An `item` is a rate, a `RateLimitItem`, or a `RequestLimit.limit`."""

    def __init__(self, owner: BaseLimiter[Any], state: Callable[[], AppState]) -> None:
        """`state` is where it counts what is not one of the app's limits."""
        self._owner, self._state = owner, state
        self.storage = Storage(owner, state)

    def hit(self, item: object, *identifiers: str, cost: int = 1) -> bool:
        limiter, _, key = self._find(item, identifiers)
        return bool(limiter.check(key, cost))

    def test(self, item: object, *identifiers: str, cost: int = 1) -> bool:
        limiter, _, key = self._find(item, identifiers)
        return bool(limiter.peek(key, cost))

    def get_window_stats(self, item: object, *identifiers: str) -> WindowStats:
        limiter, at, key = self._find(item, identifiers)
        standing = limiter.peek(key, 0).limits[at]
        return WindowStats(time.time() + standing.reset_after, standing.remaining)

    def clear(self, item: object, *identifiers: str) -> None:
        limiter, _, key = self._find(item, identifiers)
        limiter.reset(key)

    def _find(self, item: object, identifiers: tuple[str, ...]) -> tuple[Limiter, int, Key]:
        """The limiter, the item's index in its stack, and the key."""
        if isinstance(item, Amount) and item._limiter:
            return item._limiter, item._index, identifiers[0]
        owner, state = self._owner, self._state()
        policies = parse(str(item), state.settings.strategy)
        if len(identifiers) == 2:
            # Those libraries identify a route's budget by the key, and the endpoint or scope.
            names = [state.stored_name(it + str(identifiers[1])) for it in ("", "shared:")]
            states = [site.states[owner] for site in reversed(owner._present_sites())]
            for limiter in (it for each in states for it in each.opened()):
                if limiter.name in names and policies[0] in limiter.policies:
                    return limiter, limiter.policies.index(policies[0]), identifiers[0]
        # In `limits`, the number is part of a budget's identity.
        return state.limiter(f"{HITS}:{policies[0].rate}", Rule(policies), policies), 0, identifiers


class Storage:
    """`limiter.storage`."""

    def __init__(self, owner: BaseLimiter[Any], state: Callable[[], AppState]) -> None:
        self._owner, self._state = owner, state
        self.reset = owner.reset

    def check(self) -> bool:
        """Whether the store answers."""
        return not self._state().bans.limiter.peek(None, 0).degraded

    def clear(self, key: Key) -> None:
        """Resets the present request's limits that have this `key`."""
        limits = [it for it in self._owner.current_limits if it.key == key]
        for limit in limits:
            limit.reset()
        if not limits:
            logging.getLogger("tidegate").warning(
                "limiter.storage.clear takes the key of one of limiter.current_limits, so it has "
                "changed nothing; for any other key, reset it in limiter.limiters()"
            )


class ViewRateLimit(Sequence[Any]):
    """slowapi's `request.state.view_rate_limit`: a limit's item and its identifiers.

    It is worked out when it is read, so it describes the request as it stands then.
    """

    def __init__(self, context: RequestContext) -> None:
        self.context = context

    def __getitem__(self, index: Any) -> Any:
        limit = self.context.current_limit()
        return ((limit.limit, limit.request_args) if limit else ())[index]

    def __len__(self) -> int:
        return len(self[:])
