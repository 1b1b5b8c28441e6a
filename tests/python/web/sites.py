"""One face for a Flask app and a FastAPI app, so that a test can run on both."""

import asyncio
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import fastapi
import flask
import httpx
import tidegate.fastapi
import tidegate.flask
from tidegate import ManualClock

PEER = "192.0.2.1"


class Site:
    """An app and its limiter, on a manual clock."""

    def __init__(self, key_func=None, **settings):
        self.clock = settings.setdefault("clock", ManualClock())
        self.app = self.new_app()
        self.limiter = self.module.Limiter(key_func, app=self.app, **settings)

    def add(self, path="/", *decorators, methods=("GET",), on=None):
        """Adds a route. Its reply has the status that the X-Status header asks for."""

        def handler(**_):
            self.served.append(path)
            return int(self.header("X-Status") or 200)

        view = self.view(handler)
        for decorator in reversed(decorators):
            view = decorator(view)
        self.route(path, methods, on)(view)
        return view

    @functools.cached_property
    def served(self):
        return []

    def limited(self, limit, path="/", **options):
        return self.add(path, self.limiter.limit(limit, **options), methods=("GET", "POST"))

    def get(self, path="/", **options):
        return self.request("GET", path, **options)

    def statuses(self, count, path="/", method="GET", **options):
        return [self.request(method, path, **options).status_code for _ in range(count)]

    def admitted(self, count, path="/", method="GET", **options):
        statuses = self.statuses(count, path, method, **options)
        assert set(statuses) <= {200, 429}
        return statuses.count(200)

    def at_once(self, count, **options):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: self.get(**options).status_code, range(count)))


class FlaskSite(Site):
    module = tidegate.flask

    def new_app(self):
        app = flask.Flask("site")
        app.testing = True
        return app

    def view(self, handler):
        def handle(**_):
            return "", handler()

        return handle

    def route(self, path, methods=("GET",), on=None):
        rule = re.sub(r"{(\w+)}", r"<\1>", path)
        return (on or self.app).route(rule, methods=methods, endpoint=path)

    def group(self, name):
        return flask.Blueprint(name, name)

    def include(self, group, prefix, on=None):
        (on or self.app).register_blueprint(group, url_prefix=prefix)

    def header(self, name):
        return flask.request.headers.get(name)

    def reading(self, name, convert=lambda value: value):
        """A callback that reads a request header."""
        return lambda: convert(self.header(name))

    def handle(self, kind, respond):
        self.app.errorhandler(kind)(lambda error: respond(error)[::-1])

    def request(self, method, path="/", peer=PEER, headers=None):
        def app(environ, start_response):
            environ.update(REMOTE_ADDR=peer) if peer else environ.pop("REMOTE_ADDR")
            return self.app(environ, start_response)

        with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://site") as client:
            return client.request(method, path, headers=headers)


class FastAPISite(Site):
    module = tidegate.fastapi

    def new_app(self):
        return fastapi.FastAPI()

    def view(self, handler):
        def handle(request: fastapi.Request):
            self._request = request
            return fastapi.Response(status_code=handler())

        return handle

    def route(self, path, methods=("GET",), on=None):
        return (on or self.app).api_route(path, methods=list(methods))

    def group(self, name):
        return fastapi.APIRouter()

    def include(self, group, prefix, on=None):
        (on or self.app).include_router(group, prefix=prefix)

    def header(self, name):
        return self._request.headers.get(name)

    def reading(self, name, convert=lambda value: value):
        return lambda request: convert(request.headers.get(name))

    def handle(self, kind, respond):
        def handler(request, error):
            status, text = respond(error)
            return fastapi.Response(text, status)

        self.app.add_exception_handler(kind, handler)

    def client(self, peer=PEER):
        transport = httpx.ASGITransport(self.app, client=(peer, 1234) if peer else None)
        return httpx.AsyncClient(transport=transport, base_url="http://site")

    def request(self, method, path="/", peer=PEER, **options):
        async def send():
            async with self.client(peer) as client:
                return await client.request(method, path, **options)

        return asyncio.run(send())
