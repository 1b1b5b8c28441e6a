"""Throttles for Django REST framework, which read its settings and hold across workers.

REST_FRAMEWORK = {
    "DEFAULT_THROTTLE_CLASSES": ["tidegate.rest_framework.UserRateThrottle"],
    "DEFAULT_THROTTLE_RATES": {"user": "1000/day"},
}
"""

# Django has no type annotations.
# mypy: disable-error-code="import-untyped, misc"
from __future__ import annotations

import functools
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from rest_framework import throttling
from rest_framework.settings import api_settings

from tidegate._native import _Clients
from tidegate._web.admission import run_blocking
from tidegate._web.django_site import CURRENT
from tidegate._web.marks import CHANGES, Mark
from tidegate._web.plan import LimitGroup
from tidegate._web.request import RequestContext
from tidegate._web.results import Refusal
from tidegate._web.routes import BoundRule
from tidegate._web.rules import declare, naming
from tidegate.django import get_remote_address, limiter

__all__ = ["AnonRateThrottle", "ScopedRateThrottle", "SimpleRateThrottle", "UserRateThrottle"]

# How many of the request's throttles have admitted it, or None once one has refused.
_ADMITTED = "_tidegate_admitted"
# The key of the throttle that is being asked.
_KEY = "_tidegate_key"


class SimpleRateThrottle(throttling.SimpleRateThrottle):
    """The base of the throttles. A subclass sets `scope` or `rate`, and has `get_cache_key`."""

    # The scope is in the limit's name, so the key is the plain address or user id.
    cache_format = "%(ident)s"
    rate: Any = None
    key: Any = None
    _retry_after: int | None = None

    def __init__(self) -> None:
        """The rate is looked up later, since a view's scope is not known yet."""

    def get_rate(self) -> Any:
        rates = self.THROTTLE_RATES
        # The attribute is a copy of the setting from when the module was imported.
        if rates is throttling.SimpleRateThrottle.THROTTLE_RATES:
            rates = api_settings.DEFAULT_THROTTLE_RATES
        if self.scope not in rates:
            raise ImproperlyConfigured(
                f"{type(self).__name__} needs a rate, or one for the scope {self.scope!r} in "
                "DEFAULT_THROTTLE_RATES"
            )
        return rates[self.scope]

    def get_ident(self, request: Any) -> str:
        """The client's address. `X-Forwarded-For` counts only if proxies have been declared."""
        # REST framework's request is slow to pass attributes on to Django's.
        request = vars(request).get("_request", request)
        if (hops := api_settings.NUM_PROXIES) is None:
            return get_remote_address(request)
        return _clients(hops).key(request.META)

    def allow_request(self, request: Any, view: Any) -> bool:
        # Every throttle is asked, even after a refusal, and a refused request must spend nothing.
        own = vars(request)
        admitted = own.get(_ADMITTED, 0)
        if admitted is None or (rate := self.rate or self.get_rate()) is None:
            return True
        self.key = own[_KEY] = self.get_cache_key(request, view)
        if self.key is None:
            return True
        current = CURRENT.get()
        context = current or limiter._context_of(own.get("_request", request))
        if (group := self._group(context, rate, admitted > 0)) is None:
            return True
        if current is None and not admitted:
            view.finalize_response = functools.partial(_finalize, view.finalize_response, context)
        try:
            if pending := context.begin(group, request, False):
                run_blocking(pending)
        except Refusal as refusal:
            self._retry_after, admitted = refusal.retry_after, None
        own[_ADMITTED] = None if admitted is None else admitted + 1
        return admitted is not None

    def wait(self) -> int | None:
        return self._retry_after

    def _group(self, context: RequestContext, rate: Any, joined: bool) -> LimitGroup | None:
        site = context.site
        if site.version != CHANGES.count:
            site.refresh()
        kind, plan = type(self), context.plan
        is_exempt = plan is not None and not plan.banning
        key = (kind, self.scope, rate, joined, is_exempt)
        if (group := site.plans.get(key)) is None and (state := limiter._state()).enabled:
            banning = [] if is_exempt or state.settings.dry_run else [state]
            # A class with a rate of its own may have inherited its scope.
            parts = ["throttle", self.scope, kind.__qualname__ if kind.rate else None]
            name = ":".join(filter(None, parts))
            with naming(where := f"the throttle {kind.__qualname__}"):
                (rule,) = declare(limiter, rate, {"key_func": _key_of})
            limiter._scopes.add("throttle")
            limits = [BoundRule(state, Mark(limiter, rule, where), name, name)]
            group = site.plans[key] = LimitGroup(limits, banning, joined=joined)
        return group


def _finalize(
    finalize: Any, context: RequestContext, /, request: Any, response: Any, *args: Any, **kw: Any
) -> Any:
    """Puts the request's headers on the view's response, where there is no middleware to do so.

    `view.headers` would do, but Django then checks each at length, which takes longer than the
    decision. These are known to be printable ASCII.
    """
    # The view's own `finalize_response` may read the headers, or make another response.
    if isinstance(response, HttpResponseBase):
        context.add_by_lower_name(response.headers._store)
    final = finalize(request, response, *args, **kw)
    if final is not response:
        context.add_by_lower_name(final.headers._store)
    return final


@functools.cache
def _clients(hops: int) -> _Clients:
    return _Clients(hops or [], False)


def _key_of(request: Any) -> Any:
    return vars(request)[_KEY]


class AnonRateThrottle(SimpleRateThrottle, throttling.AnonRateThrottle):
    """Limits unauthenticated requests by address, at the rate of the scope `anon`."""


class UserRateThrottle(SimpleRateThrottle, throttling.UserRateThrottle):
    """Limits each user, or each address if there is none, at the rate of the scope `user`."""


class ScopedRateThrottle(SimpleRateThrottle, throttling.ScopedRateThrottle):
    """Limits each user or address at the rate of the view's `throttle_scope`."""

    def allow_request(self, request: Any, view: Any) -> bool:
        self.scope = getattr(view, self.scope_attr, None)
        return not self.scope or super().allow_request(request, view)
