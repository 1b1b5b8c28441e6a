"""The limits beside the libraries that real apps use."""

import asyncio
import subprocess
import sys

import flask
import flask_login
import flask_restful
import httpx
import litestar
import pytest
import quart
import tidegate
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sites import PEER, FastAPISite, FlaskSite
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from tidegate import asgi, wsgi


def test_flask_login_users_have_their_own_budgets():
    site = FlaskSite(lambda: flask_login.current_user.get_id())

    class User(flask_login.UserMixin):
        def __init__(self, name):
            self.id = name

    site.app.secret_key = "test"
    manager = flask_login.LoginManager(site.app)
    manager.request_loader(lambda it: (name := it.headers.get("X-User")) and User(name))
    site.add("/", flask_login.login_required, site.limiter.limit("2/minute"))
    assert [site.admitted(3, headers={"X-User": it}) for it in "ab"] == [2, 2]
    assert site.statuses(3) == [401] * 3


@pytest.mark.parametrize("style", ["method_decorators", "by method", "decorators", "function"])
@pytest.mark.parametrize("options", [{}, {"key_func": lambda: "key"}], ids=["plain", "callback"])
def test_a_limit_on_a_flask_restful_resource_is_enforced(style, options, caplog):
    site = FlaskSite(default_limits=["1/minute"])
    limit = site.limiter.limit("3/minute", **options)

    class Things(flask_restful.Resource):
        def get(self):
            return []

    if style == "function":
        Things.get = limit(Things.get)
    elif style == "by method":
        Things.method_decorators = {"get": [limit]}
    else:
        setattr(Things, style, [limit])
    flask_restful.Api(site.app).add_resource(Things, "/things")
    site.add("/")
    assert (site.admitted(80, "/things"), site.admitted(2)) == (3, 1)
    assert site.get("/things").headers.get_list("Retry-After") == ["60"]
    assert not [it for it in caplog.records if it.name == "tidegate"]


@pytest.mark.parametrize("kind", [FlaskSite, FastAPISite])
def test_a_refusal_is_traced_and_runs_the_apps_hooks(kind):
    site, spans, provider = kind(), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    if kind is FlaskSite:
        FlaskInstrumentor().instrument_app(site.app, tracer_provider=provider)
        site.app.before_request(lambda: setattr(flask.g, "start", "then"))
        site.app.after_request(lambda it: it.headers.set("X-Start", flask.g.start) or it)
    else:
        FastAPIInstrumentor.instrument_app(site.app, tracer_provider=provider)
    site.limited("1/minute")
    assert site.statuses(2) == [200, 429]
    served = [it.attributes for it in spans.get_finished_spans() if it.kind.name == "SERVER"]
    codes = [it.get("http.status_code") or it["http.response.status_code"] for it in served]
    assert codes == [200, 429]


def litestar_app(limit, **options):
    @litestar.get("/")
    async def home() -> str:
        return "hello"

    return asgi.RateLimitMiddleware(
        litestar.Litestar([home], logging_config=None), limit, **options
    )


def quart_app(limit, **options):
    app = quart.Quart("site")

    @app.get("/")
    async def home():
        return "hello"

    app.asgi_app = asgi.RateLimitMiddleware(app.asgi_app, limit, **options)
    return app


def starlette_app(limit, **options):
    middleware = [Middleware(asgi.RateLimitMiddleware, limit=limit, **options)]
    return Starlette(
        routes=[Route("/", lambda _: PlainTextResponse("hello"))], middleware=middleware
    )


def bare_wsgi_app(limit, **options):
    def app(environ, start_response):
        start_response("200 OK" if environ["PATH_INFO"] == "/" else "404 Not Found", [])
        return [b"hello"]

    return wsgi.RateLimitMiddleware(app, limit, **options)


def get(app, path="/", peer=PEER, method="GET", **options):
    if isinstance(app, wsgi.RateLimitMiddleware):
        transport = httpx.WSGITransport(app, remote_addr=peer)
        with httpx.Client(transport=transport, base_url="http://site") as client:
            return client.request(method, path, **options)

    async def send():
        transport = httpx.ASGITransport(app, client=(peer, 1234))
        async with httpx.AsyncClient(transport=transport, base_url="http://site") as client:
            return await client.request(method, path, **options)

    return asyncio.run(send())


@pytest.fixture(params=[litestar_app, quart_app, starlette_app, bare_wsgi_app])
def make_app(request):
    return request.param


def test_the_plain_middleware_gives_each_client_one_budget_for_the_app(make_app):
    app = make_app("2/minute")
    first, missing, refused = get(app), get(app, "/missing"), get(app)
    assert (first.text, first.headers["X-RateLimit-Remaining"]) == ("hello", "1")
    assert (missing.status_code, refused.status_code, refused.json()["status"]) == (404, 429, 429)
    assert int(refused.headers["Retry-After"]) > 0
    assert get(app, peer="192.0.2.2").status_code == 200
    preflight = {"Access-Control-Request-Method": "GET"}
    assert get(app, method="OPTIONS", headers=preflight).status_code != 429


def test_the_plain_middleware_takes_a_limits_options(make_app):
    def path(request):
        return request.get("path") or request["PATH_INFO"]

    app = make_app("1/minute", key_func=path, deduct_when=lambda it: it.status_code == 404)
    assert [get(app, it).status_code for it in ("/", "/", "/a", "/a", "/b")] == [
        *(200, 200),
        *(404, 429, 404),
    ]


@pytest.mark.parametrize("make_app", [litestar_app, bare_wsgi_app])
def test_the_plain_middleware_bans(make_app):
    app = make_app("9/minute", ban=tidegate.Ban("1h"))
    app.limiter.ban(PEER, 60)
    assert get(app).status_code == 429
    with pytest.raises(TypeError, match="unknown option 'key'"):
        make_app("9/minute", key=str)


def test_the_plain_middleware_imports_no_framework():
    code = "import sys, tidegate.asgi, tidegate.wsgi; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    unwanted = {b"flask", b"werkzeug", b"starlette", b"django", b"anyio", b"typing_extensions"}
    assert not unwanted & set(modules.split())


def test_a_wsgi_generator_settles_its_cost():
    def stream(environ, start_response):
        start_response("200 OK", [])
        yield b"a"
        app.limiter.settle(5)

    app = wsgi.RateLimitMiddleware(stream, "10/minute")
    assert [get(app).status_code for _ in range(3)] == [200, 200, 429]
