"""Code that was written for Flask-Limiter or slowapi, with only its imports changed."""

import dataclasses
import inspect
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import flask
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from redis_servers import Server
from sites import FastAPISite, FlaskSite
from test_flask import configured
from tidegate import FixedWindow, SlidingWindow
from tidegate.fastapi import (
    Limiter,
    RateLimitExceeded,
    SlowAPIMiddleware,
    _rate_limit_exceeded_handler,
    get_remote_address,
)
from werkzeug.middleware.proxy_fix import ProxyFix


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [("fixed-window", FixedWindow), ("moving-window", SlidingWindow), (None, SlidingWindow)],
)
def test_strategy_picks_the_algorithm_of_bare_rates(make_site, strategy, kind):
    site = make_site(strategy=strategy, default_limits=["2/minute;9/day"])
    site.add("/")
    site.limited(lambda: "1/minute", "/plan")
    assert (site.admitted(3), site.admitted(3, "/plan")) == (2, 1)
    assert {type(policy) for it in site.limiter.limiters() for policy in it.policies} == {kind}


@pytest.mark.parametrize(
    ("settings", "admitted"),
    [
        ({"swallow_errors": True}, 4),
        ({"swallow_errors": True, "in_memory_fallback_enabled": True}, 2),
        ({"in_memory_fallback": ["1/minute"]}, 2),
    ],
)
def test_the_switches_for_a_failed_store(make_site, settings, admitted):
    with socket.create_server(("127.0.0.1", 0)) as stopped:
        uri = f"redis://127.0.0.1:{stopped.getsockname()[1]}"
    site = make_site(storage_uri=uri, clock=None, **settings)
    site.limited("2/minute")
    assert site.admitted(4) == admitted


def test_storage_options_reach_redis():
    with Server() as server:
        options = {"socket_connect_timeout": 30, "retry_on_timeout": True}
        site = FlaskSite(storage_uri=server.uri, storage_options=options, on_store_error="raise")
        site.limited("2/minute")
        assert site.admitted(3) == 2
        with pytest.raises(ValueError, match="no_such_option"):
            FlaskSite(storage_uri=server.uri, storage_options={"no_such_option": 1})
        with pytest.raises(TypeError, match="connection_pool"):
            FlaskSite(storage_uri=server.uri, storage_options={"connection_pool": object()})


def test_storage_options_as_text_are_an_error_that_says_what_to_write():
    with pytest.raises(TypeError, match="storage_options must be a dict"):
        FlaskSite(storage_options="{}")


@pytest.mark.parametrize("kind", ["default_limits", "application_limits"])
def test_the_options_of_default_and_application_limits(kind):
    options = {
        "per_method": True,
        "cost": 2,
        "exempt_when": lambda: "X-Internal" in flask.request.headers,
        "deduct_when": lambda response: response.status_code == 200,
    }
    site = FlaskSite(**{kind: ["4/minute"]}, **{f"{kind}_{k}": it for k, it in options.items()})
    site.add("/", methods=["GET", "POST"])
    assert site.statuses(3, headers={"X-Status": "404"}) == [404] * 3
    assert (site.admitted(3), site.admitted(3, method="POST")) == (2, 2)
    assert site.admitted(3, headers={"X-Internal": "yes"}) == 3


def test_flask_limiters_config_keys_are_read():
    site = configured(
        DEFAULT="4/hour",
        DEFAULTS_COST="2",
        KEY_FUNC=lambda: flask.request.args["user"],
        STORAGE_URL="shm://legacy",
        STRATEGY="fixed-window",
        SWALLOW_ERRORS="true",
        ON_BREACH_CALLBACK=lambda limit: flask.Response(f"{limit.key} {limit.limit.amount}", 420),
    )
    assert [site.statuses(3, f"/?user={it}") for it in "ab"] == [[200, 200, 420]] * 2
    assert (site.get("/?user=a").text, site.limiter.storage_uri) == ("a 4", "shm://legacy")


def test_a_limits_on_breach_wins_over_the_limiters(make_site):
    heard = []
    site = make_site(on_breach=heard.append)
    kind = flask.Response if isinstance(site, FlaskSite) else Response
    site.limited("0/minute", on_breach=lambda limit: kind("mine", 503))
    response = site.get()
    assert (response.status_code, response.text) == (503, "mine")
    assert [(it.breached, it.remaining) for it in heard] == [(True, 0)]


def test_the_exception_has_the_limit(site):
    site.handle(429, lambda error: (429, f"{error.limit.limit} {error.limit.error_message}"))
    site.limited("1/minute", error_message="slow down")
    assert [site.get().text for _ in range(2)] == ["", "1 slow down"]


def test_a_scope_divides_a_budget(site):
    site.limited("1/minute", "/named", scope="uploads")
    site.add("/a", site.limiter.shared_limit("1/minute", scope=lambda: "one"))
    tenants = iter("xxy")
    site.limited("1/minute", scope=lambda endpoint: next(tenants))
    assert site.statuses(3) == [200, 429, 200]
    assert (site.admitted(2, "/named"), site.admitted(2, "/a")) == (1, 1)


def slowapi_site(middleware, **settings):
    site = FastAPISite()
    site.app = FastAPI()
    site.limiter = site.app.state.limiter = Limiter(get_remote_address, **settings)
    site.app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)
    if middleware:
        site.app.add_middleware(SlowAPIMiddleware)
    return site


@pytest.mark.parametrize("middleware", [False, True])
def test_slowapis_set_up_needs_no_init_app(middleware):
    site = slowapi_site(middleware, default_limits=["1/minute"])
    site.add("/plain")

    @site.app.get("/")
    @site.limiter.limit("2/minute", lambda request: request.query_params["user"])
    async def home(request: Request, response: Response):
        return {}

    assert site.get("/?user=a").headers["X-RateLimit-Remaining"] == "1"
    assert [site.admitted(3, f"/?user={it}") for it in "ab"] == [1, 2]
    refused = site.get("/?user=a")
    assert refused.json() == {"error": "Rate limit exceeded: 2 per 1 minute"}
    assert int(refused.headers["Retry-After"]) > 0
    assert site.admitted(3, "/plain") == (1 if middleware else 3)


def test_the_limiter_in_the_apps_state_can_be_replaced_while_it_serves():
    site = slowapi_site(True, default_limits=["1/minute"])
    site.add("/")
    assert site.admitted(2) == 1
    site.app.state.limiter = Limiter(get_remote_address, default_limits=["3/hour"])
    assert site.admitted(4) == 3


def test_a_handler_that_was_copied_from_slowapis_works():
    site = slowapi_site(False)
    site.limited("0/minute")

    @site.app.exception_handler(RateLimitExceeded)
    def refuse(request, error):
        limiter, limit = request.app.state.limiter, request.state.view_rate_limit
        return limiter._inject_headers(JSONResponse({}, 429), limit)

    assert site.get().headers["X-RateLimit-Limit"] == "0"


@pytest.mark.parametrize(("style", "second"), [("url", 200), ("endpoint", 429)])
def test_key_style_url_gives_each_path_its_budget(style, second):
    site = FastAPISite(key_style=style)
    site.limited("1/minute", "/users/{id}")
    assert [site.get(f"/users/{it}").status_code for it in (1, 2, 1)] == [200, second, 429]


def test_a_limit_callable_may_take_the_key():
    site = FastAPISite(lambda request: request.query_params["plan"])
    site.limited(lambda key: {"free": "1/minute", "paid": "3/minute"}[key])
    assert [site.admitted(4, f"/?plan={it}") for it in ("free", "paid")] == [1, 3]


def test_hit_counts_something_other_than_requests():
    hits = FastAPISite().limiter.limiter
    assert [hits.hit("2 per 1 minute", "ann") for _ in range(3)] == [True, True, False]
    assert (hits.test("2 per 1 minute", "ann"), hits.test("2 per 1 minute", "bob")) == (False, True)


def test_current_app_outside_an_app_context_is_no_app():
    site = FlaskSite()
    site.app, site.limiter = site.new_app(), site.module.Limiter(app=flask.current_app)
    site.limiter.init_app(site.app)
    site.limited("1/minute")
    assert site.admitted(2) == 1
    assert site.app.extensions["limiter"] == {site.limiter}


def test_a_middleware_keeps_its_attributes_after_init_app():
    site = FlaskSite()
    site.app = site.new_app()
    site.app.wsgi_app = fix = ProxyFix(site.app.wsgi_app, x_for=0)
    site.limiter.init_app(site.app)
    site.limited("1/minute")
    assert isinstance(site.app.wsgi_app, ProxyFix)
    assert site.app.wsgi_app.x_for == 0
    site.app.wsgi_app.x_for = 1
    assert fix.x_for == 1
    assert [site.admitted(2, headers={"X-Forwarded-For": f"8.8.8.{it}"}) for it in "12"] == [1, 1]


@pytest.mark.parametrize(
    "clear",
    [
        lambda limiter, it: limiter.limiter.clear(it.limit, *it.request_args),
        lambda limiter, it: limiter.limiter.storage.clear(it.key),
        lambda limiter, it: limiter.storage.clear(it.limit.key_for(*it.request_args)),
        lambda limiter, it: limiter.limiter.clear("2 per 1 minute", it.key, "/"),
    ],
)
def test_a_good_login_clears_its_key_as_in_flask_limiter(clear):
    site = FlaskSite(True)

    @site.route("/")
    @site.limiter.limit("2/minute", key_func=site.reading("X-User"))
    def log_in():
        if site.header("X-Password") == "right":
            for it in site.limiter.current_limits:
                clear(site.limiter, it)
        return ""

    assert site.admitted(3, headers={"X-User": "bob"}) == 2
    assert site.admitted(5, headers={"X-User": "ada", "X-Password": "right"}) == 5
    assert site.admitted(1, headers={"X-User": "bob"}) == 0


def test_a_request_limit_has_the_members_that_flask_limiter_gives_it():
    site, seen = FlaskSite(clock=None), []

    @site.route("/")
    @site.limiter.limit("50/day; 5 per 10 minutes", scope="uploads")
    def upload():
        seen.extend(site.limiter.current_limits)
        seen.append(site.limiter.limiter.get_window_stats(seen[1].limit, *seen[1].request_args))
        return ""

    site.get()
    short, long, stats = seen
    item = short.limit
    assert (item.amount, item.multiples, item.GRANULARITY) == (5, 10, (60, "minute"))
    assert (long.limit.get_expiry(), long.window.remaining, long.scope) == (86_400, 49, "uploads")
    assert (stats.remaining, stats.reset_time) == (49, pytest.approx(long.reset_at, abs=60))
    assert dataclasses.asdict(short)["limit"] == 5
    assert site.limiter.storage.check()


def test_an_app_can_raise_a_refusal_itself(site):
    def refuse():
        raise site.module.RateLimitExceeded(SimpleNamespace(error_message=None, limit="5 per day"))

    site.route("/")(refuse)
    response = site.get()
    assert (response.status_code, response.json()["detail"]) == (429, "5 per day")


@pytest.mark.parametrize("middleware", [False, True])
def test_view_rate_limit_is_slowapis_pair_in_an_admitted_request(middleware):
    site = slowapi_site(middleware)

    @site.app.get("/")
    @site.limiter.limit("5/minute")
    async def home(request: Request):
        item, identifiers = request.state.view_rate_limit
        return [item.amount, site.limiter.limiter.get_window_stats(item, *identifiers)[1]]

    assert [site.get().json() for _ in range(2)] == [[5, 4], [5, 3]]
    site.limiter._storage.reset()
    assert site.get().json() == [5, 4]


@pytest.mark.parametrize("method", ["limit", "shared_limit"])
def test_the_manual_names_a_limits_parameters_as_the_code_does(site, method):
    manual = (Path(__file__).parents[3] / "docs/reference/web.md").read_text("utf-8")
    names = re.search(rf"`{method}\((.*), \*\*options\)`", manual)[1].split(", ")
    assert names == list(inspect.signature(getattr(site.limiter, method)).parameters)[: len(names)]
