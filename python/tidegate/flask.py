"""Rate limits for Flask, which hold across a server's workers with no configuration.

limiter = Limiter(app=app, default_limits=["1000/hour"])

@app.post("/login")
@limiter.limit("5/minute")
def login(): ...
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import flask
from werkzeug.local import LocalProxy

from tidegate._native import _Clients
from tidegate._web.adapters.flask_site import CURRENT, FlaskSite, RateLimitExceeded
from tidegate._web.compat import flask_limiter
from tidegate._web.compat.limiter import CompatLimiter, missing_names
from tidegate._web.request import RequestContext
from tidegate._web.results import RequestLimit
from tidegate._web.rules import Dialect
from tidegate._web.site import CONTEXT, Site

__all__ = ["Limiter", "RateLimitExceeded", "RequestLimit", "get_remote_address"]

_NO_PROXIES = _Clients([], False)

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__, flask_limiter.NAMES)


def get_remote_address() -> str:
    """The default key: the client's address or IPv6 /64, found behind `trusted_proxies`."""
    site = flask.current_app.extensions.get(CONTEXT)
    clients = (site and site.clients()) or _NO_PROXIES
    return clients.key(flask.request.environ)


class Limiter(CompatLimiter[flask.Flask]):
    """Declares limits, and enforces them on the apps that it is given."""

    _current = CURRENT
    _dialect = Dialect(None, address_func=get_remote_address, advice=flask_limiter.advice)

    def _configure(self, arguments: dict[str, Any]) -> None:
        super()._configure(arguments)
        if self._settings.has_general_limits:
            flask.request_started.connect(self._warn_of_no_app)

    def _warn_of_no_app(self, app: flask.Flask, **_: object) -> None:
        flask.request_started.disconnect(self._warn_of_no_app)
        if self._enabled:
            FlaskSite.of(app).warn_unattached(self)

    def _site_of(self, app: flask.Flask) -> FlaskSite:
        # `current_app` is a proxy.
        return FlaskSite.of(app._get_current_object() if isinstance(app, LocalProxy) else app)

    def _install(self, site: Site) -> None:
        assert isinstance(site, FlaskSite)
        flask.request_started.disconnect(self._warn_of_no_app)
        site.install(site.states[self])
        site.app.extensions.setdefault("limiter", set()).add(self)

    def _find_context(self, arguments: Sequence[object]) -> RequestContext | None:
        if not flask.has_request_context():
            return None
        return self._site_of(flask.current_app).context_without_hooks()

    def _is_app(self, value: object) -> bool:
        return isinstance(value, flask.Flask)

    def _group(self, target: Any) -> tuple[object, str] | None:
        if isinstance(target, flask.Blueprint):
            return target, f"the blueprint {target.name!r}"
        return None
