"""What is particular to Flask."""

import flask
import pytest
import tidegate
from flask.views import MethodView
from sites import FlaskSite
from tidegate.flask import Limiter
from werkzeug.exceptions import HTTPException


@pytest.fixture
def site():
    return FlaskSite()


def configured(limiter=None, **config):
    site = FlaskSite()
    site.app = site.new_app()
    site.app.config.update({f"RATELIMIT_{key}": value for key, value in config.items()})
    site.limiter = limiter or Limiter()
    site.limiter.init_app(site.app)
    site.add("/")
    return site


def test_the_storage_uri_of_an_app_factory_is_used():
    limiter = Limiter(default_limits=["3/hour"])
    first = configured(limiter, STORAGE_URI="shm://factory", KEY_PREFIX="shop")
    second = configured(limiter, STORAGE_URI="shm://factory", KEY_PREFIX="shop")
    assert (first.admitted(2), second.admitted(2), limiter.storage_uri) == (2, 1, "shm://factory")
    assert not tidegate.Limiter("3/hour", storage_uri="shm://factory", name="shop:/").peek(
        "192.0.2.1"
    )


def test_limits_and_headers_come_from_the_config():
    site = configured(DEFAULT="2/hour;9/day", APPLICATION="3/hour", HEADERS_ENABLED="False")
    site.add("/other")
    assert (site.admitted(3), site.admitted(3, "/other")) == (2, 1)
    assert "RateLimit" not in site.get().headers


def test_one_app_that_is_disabled_leaves_the_next_enabled():
    limiter = Limiter(default_limits=["1/hour"])
    assert (configured(limiter, ENABLED="false").admitted(2), limiter.enabled) == (2, False)
    assert configured(limiter).admitted(2) == 1


def test_config_that_is_set_after_init_app_is_used(site):
    site.add("/")
    site.app.config["RATELIMIT_DEFAULT"] = "1/hour"
    assert site.admitted(2) == 1


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("STRATEGY", "FixedWindow"),
        ("SWALLOW_ERRORS", "on_store_error"),
        ("STORAGE_URL", "use RATELIMIT_STORAGE_URI"),
        ("DEFAULTS", "RATELIMIT_DEFAULT,"),
    ],
)
def test_another_config_key_is_an_error_that_names_its_replacement(key, advice):
    with pytest.raises(ValueError, match=f"RATELIMIT_{key} is not .*{advice}"):
        configured(**{key: "x"})


def test_a_method_view_takes_limits_on_its_class_decorators_and_methods(site):
    limit = site.limiter.limit

    @limit("3/minute")
    class Base(MethodView):
        def get(self):
            return ""

        @limit("1/minute")
        def post(self):
            return ""

        @site.limiter.exempt
        def put(self):
            return ""

    class Decorated(Base):
        decorators = (limit("2/minute"),)

    site.app.add_url_rule("/base", view_func=Base.as_view("base"))
    site.app.add_url_rule("/decorated", view_func=Decorated.as_view("decorated"))
    for path, gets in (("/base", 3), ("/decorated", 2)):
        assert [site.admitted(4, path, method) for method in ("POST", "GET", "PUT")] == [1, gets, 4]


def test_the_urls_of_one_endpoint_share_its_budget(site):
    @site.app.get("/page")
    @site.limiter.limit("1/minute")
    @site.app.get("/page/<int:number>")
    async def page(number=1):
        return ""

    assert site.statuses(1, "/page") + site.statuses(1, "/page/2") == [200, 429]


def test_static_files_are_free_but_a_view_of_that_name_is_not(tmp_path):
    (tmp_path / "a.css").write_text("")
    app = flask.Flask("site", static_folder=tmp_path, static_url_path="/static")
    Limiter(app=app, default_limits=["0/second"])
    app.register_blueprint(flask.Blueprint("files", "files", tmp_path, "/files"))
    views = flask.Blueprint("views", "views")
    views.add_url_rule("/view", "static", lambda: "")
    app.register_blueprint(views)
    for path, status in (("/static/a.css", 200), ("/files/a.css", 200), ("/view", 429)):
        with app.test_client().get(path) as response:
            assert response.status_code == status


def test_callbacks_see_what_before_request_functions_set(site):
    site.limited("1/minute", key_func=lambda: flask.g.user)

    @site.app.before_request
    def load_user():
        flask.g.user = flask.request.headers.get("X-User") or flask.abort(401)

    statuses = [site.get(headers={"X-User": it}).status_code for it in ("a", "b", "a", "")]
    assert statuses == [200, 200, 429, 401]


@pytest.mark.parametrize("options", [{}, {"key_func": lambda: "key"}], ids=["plain", "callback"])
@pytest.mark.parametrize("reject", [lambda: flask.abort(401), lambda: ("", 401)])
def test_a_request_that_a_before_request_function_answers_is_counted(site, options, reject):
    site.app.before_request(reject)
    site.limited("2/minute", deduct_when=lambda response: response.status_code == 401, **options)
    assert site.statuses(3) == [401, 401, 429]


def test_a_handler_for_all_http_exceptions_gets_the_refusal(site):
    site.handle(HTTPException, lambda error: (error.code, error.description))
    site.limited("0/second", error_message="blocked")
    assert site.get().text == "blocked"


def test_a_view_that_raises_is_counted_and_described(site):
    site.app.testing = False
    site.route("/")(site.limiter.limit("2/minute")(lambda: 1 / 0))
    response = site.get()
    assert (response.status_code, response.headers["X-RateLimit-Remaining"]) == (500, "1")


def test_a_streamed_reply_is_not_buffered(site):
    sent = []

    @site.app.get("/")
    @site.limiter.limit("2/minute", deduct_when=lambda response: response.status_code == 200)
    def stream():
        return (sent.append(part) or part for part in "abc")

    with site.app.test_client().get("/") as response:
        assert (response.headers["X-RateLimit-Remaining"], sent) == ("1", ["a"])
        assert response.text == "abc"
