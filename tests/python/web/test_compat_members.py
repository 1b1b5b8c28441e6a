"""What apps read, assign and call on Flask-Limiter's and slowapi's objects, public or not."""

import logging
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import flask
import pytest
import tidegate.fastapi
import tidegate.flask
from fastapi import Depends, Request, Response, WebSocket
from sites import PEER, FastAPISite, FlaskSite
from test_compat import slowapi_site
from test_fastapi import converse
from test_flask import configured
from tidegate import TokenBucket
from tidegate.fastapi import _rate_limit_exceeded_handler
from werkzeug.local import LocalProxy

HITS = """
import multiprocessing
from tidegate.fastapi import Limiter

limiter = Limiter()

def hit(_):
    return sum(limiter.limiter.hit("100/hour", "ann") for _ in range(50))

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(4, maxtasksperchild=1) as pool:
        print(sum(pool.map(hit, range(4), chunksize=1)))
        limiter.storage.check()
        limiter.reset()
        print(sum(pool.map(hit, range(4), chunksize=1)))
"""


@pytest.mark.parametrize("settings", [{}, {"storage_uri": "memory://"}])
@pytest.mark.parametrize("middleware", [False, True])
def test_hit_has_one_budget_before_and_after_a_limited_route_is_served(middleware, settings):
    site = slowapi_site(middleware, **settings)
    site.limited("9/minute", "/limited")
    site.route("/")(lambda: site.limiter.limiter.hit("2/minute", "ann"))
    assert site.limiter.limiter.hit("2/minute", "bob", cost=2)
    site.route("/ready")(lambda: site.limiter._storage.check())
    paths = ["/ready", "/", "/limited", "/", "/"]
    assert [site.get(it).text for it in paths] == ["true", "true", "", "true", "false"]
    assert not site.limiter.limiter.test("2/minute", "bob")
    site.limiter.reset()
    assert site.get().text == "true"


def test_workers_share_and_reset_the_hits_of_a_limiter_with_no_app(tmp_path):
    (script := tmp_path / "hits.py").write_text(HITS)
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (ran.stdout.split(), ran.stderr) == (["100", "100"], "")


@pytest.mark.parametrize("middleware", [False, True])
def test_a_dependency_can_check_the_limits_of_a_function_that_it_never_calls(middleware):
    site = slowapi_site(middleware)

    @site.limiter.limit("2/minute")
    def marker(request: Request):
        raise AssertionError

    async def check(request: Request):
        site.limiter._check_request_limit(request, marker, False)

    site.app.get("/", dependencies=[Depends(check)])(lambda: "")
    assert (site.admitted(3), site.admitted(3, peer="192.0.2.2")) == (2, 2)


def checking_in_middleware(site, check):
    @site.app.middleware("http")
    async def middleware(request, call_next):
        try:
            check(request)
        except tidegate.fastapi.RateLimitExceeded as error:
            return Response(error.detail, 429)
        return site.limiter._inject_headers(await call_next(request), request.state.view_rate_limit)

    site.add("/a")
    site.add("/b")


@pytest.mark.parametrize(("kind", "others"), [("default_limits", 2), ("application_limits", 0)])
def test_an_apps_own_middleware_can_check_the_general_limits(kind, others):
    site = slowapi_site(False, **{kind: ["2/minute"]})
    checking_in_middleware(site, lambda request: site.limiter._check_request_limit(request, None))
    assert site.get("/a").headers["X-RateLimit-Remaining"] == "1"
    assert (site.admitted(3, "/a"), site.admitted(3, "/b")) == (1, others)
    assert site.get("/a").text == "2 per 1 minute"
    site.limiter.reset()
    assert site.admitted(3, "/a") == 2


@pytest.mark.parametrize(("style", "others"), [(None, 2), ("endpoint", 0)])
@pytest.mark.parametrize("middleware", [False, True])
def test_an_apps_own_middleware_can_check_a_functions_limits(middleware, style, others):
    site = slowapi_site(middleware, key_style=style)
    marker = site.limiter.limit("2/minute", methods=["GET"])(lambda request: None)
    checking_in_middleware(site, lambda it: site.limiter._check_request_limit(it, marker, False))
    assert (site.admitted(3, "/a"), site.admitted(3, "/b")) == (2, others)
    assert site.statuses(1, "/a", "POST") == [405]


def test_a_check_gives_the_defaults_to_an_endpoint_that_has_no_limit_and_is_not_exempt():
    site = slowapi_site(False, default_limits=["2/minute"])

    def check(request: Request):
        site.limiter._check_request_limit(request, request.scope["endpoint"], False)

    site.app.router.dependencies.append(Depends(check))
    site.add("/")
    site.add("/free", site.limiter.exempt)
    site.limited("3/minute", "/own")
    assert [site.admitted(5, it) for it in ("/", "/free", "/own")] == [2, 5, 3]


def test_a_subclass_that_overrides_the_check_is_told_what_to_write(site):
    with pytest.raises(TypeError, match="request_filter"):
        type("Mine", (site.module.Limiter,), {"_check_request_limit": fail, "__module__": "app"})


def test_a_subclass_may_assign_an_argument_that_it_also_passes_on(site):
    class Mine(site.module.Limiter):
        def __init__(self, prefix):
            self._key_prefix = None
            super().__init__(key_prefix=prefix)
            self._key_prefix = prefix

    assert Mine("shop")._key_prefix == "shop"


@pytest.mark.parametrize("enabled", [False, True])
def test_mock_can_patch_enabled_and_put_it_back(make_site, enabled):
    site = make_site(enabled=enabled)
    site.limited("0/minute")
    with mock.patch.object(site.limiter, "enabled", not enabled):
        assert site.admitted(1) == enabled
    assert (site.limiter.enabled, site.admitted(1)) == (enabled, not enabled)


def test_a_key_func_can_read_a_websockets_method():
    site = FastAPISite(lambda request: request.method, default_limits=["1/hour"])

    @site.app.websocket("/")
    async def accept(socket: WebSocket):
        await socket.accept()

    accepted, refused = (converse(site.app, "/")[0] for _ in range(2))
    assert (accepted["type"], refused["code"]) == ("websocket.accept", 1008)


@pytest.mark.parametrize("handler", [_rate_limit_exceeded_handler, lambda it, _: it.method])
def test_a_refused_websocket_is_answered_without_a_handler_for_slowapi(handler):
    site = slowapi_site(True, default_limits=["0/hour"])
    site.app.add_exception_handler(tidegate.fastapi.RateLimitExceeded, handler)

    @site.app.websocket("/")
    async def accept(socket: WebSocket):
        await socket.accept()

    denial, _ = converse(site.app, "/", extensions={"websocket.http.response": {}})
    assert denial["status"] == 429
    assert [it["code"] for it in converse(site.app, "/")] == [1008]


def test_slowapis_handler_names_a_ban():
    site = slowapi_site(True)
    site.add("/")
    site.get()
    site.limiter.ban(PEER, 60)
    assert site.get().json() == {"error": "Rate limit exceeded: ban"}


def test_a_handler_can_ask_the_limit_and_the_limiter_for_the_key():
    site = slowapi_site(False)
    site.limited("0/minute")

    @site.app.exception_handler(tidegate.fastapi.RateLimitExceeded)
    def refuse(request, error):
        response = Response(f"{error.limit.key_func(request)} {site.limiter._key_func(request)}")
        site.limiter._inject_asgi_headers(response.headers, request.state.view_rate_limit)
        return response

    response = site.get()
    assert (response.text, response.headers["X-RateLimit-Limit"]) == (f"{PEER} {PEER}", "0")


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("1/minute", "1 per 1 minute"),
        ("9/second; 1 per 2 hours", "1 per 2 hour"),
        (lambda: "1/day", "1 per 1 day"),
        (TokenBucket("1/hour"), "Rate limit exceeded. Retry in 3600 seconds."),
    ],
)
def test_a_refusal_describes_its_limit_as_the_original_does(limit, text):
    sites = {"description": FlaskSite(), "detail": slowapi_site(False)}
    for name, site in sites.items():
        site.handle(429, lambda error, name=name: (429, getattr(error, name)))
        site.limited(limit)
        assert [site.get().text for _ in range(2)] == ["", text]


def test_an_app_that_is_not_set_up_as_for_slowapi_keeps_the_sentence(site):
    site.handle(429, lambda error: (429, error.detail))
    site.limited("1/minute")
    assert [site.get().text for _ in range(2)][1] == "Rate limit exceeded. Retry in 60 seconds."


def test_slowapis_handler_answers_a_refusal_that_the_app_made():
    site = slowapi_site(True)

    @site.app.get("/")
    def refuse():
        limit = SimpleNamespace(error_message=None, limit="5 per 1 day")
        raise tidegate.fastapi.RateLimitExceeded(limit)

    assert site.get().json() == {"error": "Rate limit exceeded: 5 per 1 day"}


def fail(*_):
    raise LookupError("no user")


@pytest.mark.parametrize("option", ["key_func", "cost", "exempt_when"])
def test_swallow_errors_skips_only_the_limit_whose_callback_raises(make_site, option, caplog):
    site = make_site(swallow_errors=True)
    site.add("/", site.limiter.limit("1/minute", **{option: fail}), site.limiter.limit("2/hour"))
    assert site.admitted(3) == 2
    assert "was skipped" in caplog.text
    assert "no user" in caplog.text


def test_swallow_errors_keeps_a_refusal_whose_other_callbacks_raise(make_site):
    site = make_site(swallow_errors=True, on_breach=fail)
    site.limiter.request_filter(fail)
    site.limited("1/minute", error_message=fail)
    assert site.statuses(2) == [200, 429]


def test_a_part_of_a_permit_costs_a_whole_one(site):
    site.limited("5/minute", cost=lambda: 1.5, deduct_when=lambda response: True)
    assert site.admitted(4) == 2


def test_a_scope_may_be_a_number():
    site = FlaskSite()

    @site.app.get("/<int:number>")
    def item(number):
        with site.limiter.limit("1/minute", scope=number):
            return ""

    assert [site.get(it).status_code for it in ("/1", "/1", "/2")] == [200, 429, 200]


def test_a_key_func_may_be_a_proxy_that_needs_the_app():
    site = FlaskSite(LocalProxy(lambda: flask.current_app.config["KEY"]))
    site.app.config["KEY"] = lambda: flask.request.args["user"]
    site.limited("1/minute")
    assert [site.admitted(2, f"/?user={it}") for it in "ab"] == [1, 1]


def test_exempt_may_be_called_with_no_arguments(make_site):
    site = make_site(default_limits=["1/minute"])
    site.add("/", site.limiter.exempt())
    assert site.admitted(3) == 3


def test_the_limiter_has_its_arguments_and_its_logger(make_site):
    limiter = make_site(storage_uri="shm://members", key_prefix="shop").limiter
    assert (limiter._storage_uri, limiter._key_prefix) == ("shm://members", "shop")
    assert limiter.logger is logging.getLogger("tidegate")


@pytest.mark.parametrize("name", ["_storage_uri", "storage_uri", "_key_func", "_default_limits"])
def test_assigning_an_argument_says_what_to_write(site, name, caplog):
    advice = f"write Limiter({name.lstrip('_')}=...)"
    with pytest.raises(AttributeError) as error:
        setattr(site.limiter, name, "other")
    assert advice in str(error.value)

    site.route("/")(lambda: setattr(site.limiter, name, "other") or "")
    assert site.admitted(1) == 1
    assert advice in caplog.text


def test_what_tidegate_lacks_says_what_to_write():
    with pytest.raises(ImportError, match="exempt covers nested blueprints"):
        from tidegate.flask import ExemptionScope  # noqa: F401
    with pytest.raises(ImportError, match="trusted_proxies"):
        from tidegate.fastapi import get_ipaddr  # noqa: F401
    with pytest.raises(AttributeError, match=r"limiter\.reset\(\)"):
        FastAPISite().limiter._storage = object()
    assert not hasattr(tidegate.flask, "anything_else")
    with pytest.raises(TypeError, match="exempt covers nested blueprints"):
        FlaskSite().limiter.exempt(flags=1)
    with pytest.raises(TypeError, match="'flags'; remove it"):
        FastAPISite().limiter.exempt(flags=1)
    with pytest.raises(ValueError, match="rename it to APP_RATELIMIT_GUESTS"):
        configured(GUESTS="5/minute")
