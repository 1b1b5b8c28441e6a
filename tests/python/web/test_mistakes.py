"""A declared limit is enforced, or it is an error that says where."""

import functools

import pytest


def login():
    return "hello"


def fresh_login():
    return functools.wraps(login)(lambda: "hello")


@pytest.mark.parametrize(
    ("limit", "options", "error", "cause"),
    [
        ("1/minuet", {}, ValueError, "minuet"),
        ("", {}, ValueError, '""'),
        (None, {}, TypeError, "NoneType"),
        ([], {}, TypeError, "empty list"),
        (100, {}, TypeError, "int"),
        (lambda a, b: None, {}, TypeError, r"takes \(a, b\)"),
        (lambda key: None, {}, TypeError, r"takes \(key\)"),
        ("1/s", {"per_methods": True}, TypeError, "unknown option 'per_methods'"),
        ("1/s", {"key_func": "ip"}, TypeError, "key_func must be callable"),
        ("1/s", {"exempt_when": False}, TypeError, "exempt_when must be callable"),
        ("1/s", {"cost": -1}, ValueError, "cost"),
        ("1/s", {"cost": (1, 2)}, ValueError, "cost"),
        ("1/s", {"timeout": "5"}, TypeError, "timeout"),
        ("1/s", {"methods": []}, ValueError, "methods"),
        ("1/s", {"error_message": 429}, TypeError, "error_message"),
    ],
)
def test_a_bad_declaration_names_the_handler_and_the_cause(site, limit, options, error, cause):
    with pytest.raises(error, match=rf"test_mistakes\.login: .*{cause}"):
        site.limiter.limit(limit, **options)(fresh_login())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"default_limits": ["1/minuet"]}, "default_limits: .*minuet"),
        ({"application_limits": "often"}, "application_limits: .*often"),
        ({"trusted_proxies": "proxy.internal"}, "proxy.internal"),
        ({"trusted_proxies": True}, "trusted_proxies"),
        ({"on_store_error": "ignore"}, "on_store_error"),
        ({"enabled": "maybe"}, "enabled"),
        ({"strategy": "moving-window"}, "strategy"),
        ({"storage_uri": "memcached://localhost"}, "storage_uri"),
    ],
)
def test_a_bad_setting_is_an_error_at_start_up(make_site, settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make_site(**settings)


def test_shared_memory_that_cannot_be_had_is_an_error_at_start_up(make_site, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TIDEGATE_SHM_DIR", str(tmp_path / "file"))
    with pytest.raises(OSError, match="file"):
        make_site(storage_uri="shm://app")


def test_a_corrupt_store_fails_at_start_up(make_site, tmp_path):
    make_site(storage_uri="shm://app")
    (file,) = tmp_path.glob("*/*app.store")
    file.with_name(file.name.replace("app", "broken")).write_text("not a store")
    with pytest.raises(OSError, match="broken"):
        make_site(storage_uri="shm://broken")


def test_the_app_in_place_of_key_func_is_explained(site):
    with pytest.raises(TypeError, match="app=app"):
        site.module.Limiter(site.app)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": lambda: "1/minuet"}, "minuet"),
        ({"limit": lambda: ""}, '""'),
        ({"limit": "1/s", "key_func": lambda: 1.5}, "key must be"),
        ({"limit": "1/s", "cost": lambda: -1}, "cost"),
    ],
)
def test_a_bad_result_of_a_callback_names_the_handler(site, options, cause):
    site.limited(**options)
    with pytest.raises((TypeError, ValueError), match=rf"\.handle: .*{cause}"):
        site.get()
    assert not site.served


def test_a_limit_on_no_route_fails_every_request(site):
    site.add("/")
    site.limiter.limit("1/minute")(fresh_login())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"test_mistakes\.login reaches no route"):
            site.get()


def test_a_wrapper_without_wraps_cannot_hide_a_limit(site):
    site.add("/", lambda view: lambda: view(), site.limiter.limit("1/minute"))
    with pytest.raises(RuntimeError, match=r"\.handle reaches no route"):
        site.get()


def test_a_wrapper_with_wraps_keeps_the_limit_and_charges_once(site):
    def wrapping(view):
        return functools.wraps(view)(lambda **values: view(**values))

    site.add("/", wrapping, site.limiter.limit("2/minute"), wrapping)
    assert site.admitted(3) == 2
    assert len(site.limiter.limiters()) == 1


@pytest.mark.parametrize("methods", [["PUT"], ["GET", "PSOT"]])
def test_a_limit_on_methods_that_the_route_lacks_is_an_error(site, methods):
    site.limited("1/minute", methods=methods)
    with pytest.raises(RuntimeError, match=r"\.handle reaches no route"):
        site.get()


def test_a_limit_on_a_group_that_is_not_included_is_an_error(site):
    site.add("/")
    site.add("/forgotten", on=site.limiter.limit("1/minute")(site.group("forgotten")))
    with pytest.raises(RuntimeError, match=r"('forgotten'|test_mistakes.py:\d+) reaches no route"):
        site.get()


def test_a_limit_that_decorates_nothing_names_its_line(site):
    site.add("/")
    site.limiter.limit("1/minute")
    with pytest.raises(RuntimeError, match=r"test_mistakes\.py:\d+, which decorates nothing"):
        site.get()


def test_a_limiter_that_was_given_no_app_is_an_error(site):
    forgotten = site.module.Limiter()
    site.add("/", forgotten.limit("1/minute"))
    with pytest.raises(RuntimeError, match=r"\.handle would not be enforced.*init_app"):
        site.get()


def test_default_limits_with_no_app_are_an_error_beside_the_apps_handlers(make_site, monkeypatch):
    stranger, site = make_site(), make_site()
    stranger.add("/")
    site.add("/")
    forgotten = site.module.Limiter(default_limits=["1/minute"])
    assert stranger.admitted(2) == 2
    monkeypatch.setattr("sites.limiter", forgotten, raising=False)
    with pytest.raises(RuntimeError, match=r"default_limits.*init_app"):
        site.get()


def test_an_app_that_was_made_but_never_served_is_no_error(site):
    site.limited("1/minute", "/first")
    site.app = site.new_app()
    site.limiter.init_app(site.app)
    site.limiter.init_app(site.app)
    site.limited("2/minute")
    assert site.admitted(3) == 2
