"""What the app is told about a request's limits."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tidegate._errors import RateLimited
from tidegate._native import FixedWindow, Limiter, SlidingWindow, _RequestCharges
from tidegate._types import Key
from tidegate._web.rules import Callback, Rule


class Granularity(NamedTuple):
    seconds: int
    name: str


class WindowStats(NamedTuple):
    reset_time: float
    remaining: int


_GRANULARITIES = {"year": 31_104_000, "month": 2_592_000, "day": 86_400, "hour": 3600, "minute": 60}


class Amount(int):
    """A limit's count, with the members of the `RateLimitItem` that other libraries have here."""

    # Set for a rate: its limiter, its index in that limiter's stack, and its declaration.
    _limiter: Limiter | None = None
    _index = 0
    _rule = Rule(())

    @classmethod
    def of(cls, limiter: Limiter, rule: Rule, count: int, index: int) -> Amount:
        amount = cls(count)
        amount._limiter, amount._index, amount._rule = limiter, index, rule
        return amount

    @property
    def amount(self) -> int:
        return int(self)

    @property
    def multiples(self) -> int:
        return self.get_expiry() // self.GRANULARITY.seconds

    @property
    def GRANULARITY(self) -> Granularity:
        units = (Granularity(seconds, name) for name, seconds in _GRANULARITIES.items())
        whole = (it for it in units if self.get_expiry() % it.seconds == 0)
        return next(whole, Granularity(1, "second"))

    def get_expiry(self) -> int:
        """The period, in whole seconds."""
        return math.ceil(self._limiter.policies[self._index]._numbers[1]) if self._limiter else 1

    def _as_text(self) -> str:
        """As the other libraries print it, if it is a limit that they have."""
        policy = self._limiter and self._limiter.policies[self._index]
        if isinstance(policy, FixedWindow | SlidingWindow) and policy._numbers[1] % 1 == 0:
            return f"{self.amount} per {self.multiples} {self.GRANULARITY.name}"
        return ""

    def key_for(self, *identifiers: Key) -> Key:
        return identifiers[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is only the number, since a limiter cannot always be copied."""
        return int, (int(self),)


@dataclass(frozen=True)
class RequestLimit:
    """Where one limit stands for the present request. Durations are in seconds."""

    # As in the headers: its scope, unit or rate. In a stack, the unit or rate follows the scope.
    name: str
    limit: Amount
    remaining: int
    # Until the whole budget is there again.
    reset_after: float
    # Until the request would pass: 0 if it did, and infinite if it never can.
    retry_after: float
    key: Key
    shared: bool = False
    error_message: str | None = None

    def reset(self) -> None:
        """Forgets what this key has spent in this limit, as after a successful login."""
        if (limiter := self.limit._limiter) is None:
            raise TypeError("only a rate has spending to forget; a ban ends with unban")
        limiter.reset(self.key)

    @property
    def breached(self) -> bool:
        """Whether this limit refused the request."""
        return self.retry_after > 0

    @property
    def reset_at(self) -> int:
        """When to come back, in seconds since the Unix epoch, like `X-RateLimit-Reset`."""
        wait = self.retry_after if 0 < self.retry_after < math.inf else self.reset_after
        return math.ceil(time.time() + (wait if wait < math.inf else 0))

    # The rest is for code that was written for Flask-Limiter or slowapi.

    @property
    def request_args(self) -> list[Any]:
        return [self.key, self.limit._limiter.name if self.limit._limiter else self.name]

    @property
    def window(self) -> WindowStats:
        return WindowStats(self.reset_at, self.remaining)

    def __getattr__(self, name: str) -> Any:
        """The options that the limit was declared with, such as `scope` and `per_method`."""
        if name not in Rule.__dataclass_fields__ or name in self.__dataclass_fields__:
            raise AttributeError(f"a RequestLimit has no attribute {name!r}")
        option = getattr(self.limit._rule, name)
        return option.function if isinstance(option, Callback) else option


@dataclass(frozen=True)
class Response:
    """What `deduct_when` is given by the plain ASGI and WSGI middleware."""

    status_code: int
    # By lower-case name.
    headers: dict[str, str]


class Refusal(Exception):
    """The fields that every framework's `RateLimitExceeded` has."""

    detail: Any
    headers: Any
    # In whole seconds, or None if waiting cannot help.
    retry_after: Any
    # The limit that refused the request, or the one with the longest wait.
    limit: RequestLimit
    # What `on_breach` returned, which is sent in place of the default response.
    response: Any = None
    # What Flask-Limiter and slowapi have in place of `detail`, which their apps' handlers parse.
    _summary = ""

    def _describe_given(self, limit: Any, response: Any = None) -> None:
        """For an app that makes a refusal itself, as those of Flask-Limiter and slowapi can."""
        if limit is not None:
            message = limit.error_message
            detail = str(message() if callable(message) else message or limit.limit)
            self._describe(_RequestCharges(None), limit, detail)
            self.response = response

    def _describe(self, charges: _RequestCharges, limit: RequestLimit, detail: str = "") -> None:
        self.limit = limit
        message = detail or limit.error_message
        self.detail = message or charges.detail()
        self._summary = message or limit.limit._as_text()
        self.headers = dict(charges.wsgi_headers([]))
        seconds = self.headers.get("Retry-After")
        self.retry_after = seconds and int(seconds)
        self._body, self._media_type = charges.problem(self.detail)

    @classmethod
    def _of(cls, charges: _RequestCharges, limit: RequestLimit) -> Refusal:
        refusal = cls()
        refusal._describe(charges, limit)
        return refusal

    @classmethod
    def _of_escaped(cls, charges: _RequestCharges, error: RateLimited) -> Refusal:
        """The refusal for a core limiter's exception, which the handler did not catch."""
        decision = error.decision
        charges.note_refusal(error.retry_after)
        numbers = Amount(decision.limit), decision.remaining, decision.reset_after
        refusal = cls._of(charges, RequestLimit("", *numbers, error.retry_after, ""))
        refusal.__cause__ = error
        return refusal
