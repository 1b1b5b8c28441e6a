"""With no configuration, a web app has one budget on a host, however it is started."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tidegate
from launching import APPS, LIMIT, Server, free_port, serving, until

GUNICORN = "gunicorn flask_app:app --bind 127.0.0.1:{port} --no-control-socket"
# A busy machine takes longer to start a worker than uvicorn waits by default.
UVICORN = "uvicorn asgi_app:app --host 127.0.0.1 --port {port} --timeout-worker-healthcheck 90"
UWSGI = "uwsgi --http-socket 127.0.0.1:{port} --module flask_app:app --die-on-term -H " + sys.prefix
# See apps/flask_app.py.
SHARED = ["/", "/core", "/getter", "/set-up"]

unix = pytest.mark.skipif(os.name == "nt", reason="it needs fork or signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="the server is installed on Linux only")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(f"{GUNICORN} -w 2", id="gunicorn", marks=unix),
        pytest.param(f"{GUNICORN} -w 2 --preload --threads 2", id="gunicorn-preload", marks=unix),
        pytest.param(f"{GUNICORN} -w 2 -k gevent", id="gunicorn-gevent", marks=unix),
        pytest.param("python embedded_gunicorn.py", id="gunicorn-from-python", marks=unix),
        pytest.param(f"{UVICORN} --workers 2", id="uvicorn"),
        pytest.param("python main.py uvicorn main:app", id="uvicorn-after-import"),
        pytest.param("python -m asgi_app uvicorn asgi_app:app", id="uvicorn-python-m"),
        pytest.param("python asgi_app.py uvicorn __main__:app", id="uvicorn-__main__"),
        pytest.param("hypercorn asgi_app:app -b 127.0.0.1:{port} -w 2", id="hypercorn", marks=unix),
        pytest.param("python main.py hypercorn main:app", id="hypercorn-from-python", marks=unix),
        pytest.param(
            "granian --interface asgi --host 127.0.0.1 --port {port} --workers 2 asgi_app:app",
            id="granian",
            marks=linux,
        ),
        pytest.param("python main.py granian main:app", id="granian-from-python", marks=linux),
        pytest.param(f"{UWSGI} --master -p 2", id="uwsgi", marks=linux),
        pytest.param(f"{UWSGI} --master -p 2 --lazy-apps", id="uwsgi-lazy", marks=linux),
    ],
)
def test_workers_admit_exactly_the_limit_and_a_clean_stop_leaves_no_file(command, stores):
    with serving(command) as server:
        assert [server.admitted(2, path) for path in SHARED[:3]] == [LIMIT] * 3
        # Only the ASGI app has a set-up of its own. The Flask app's is a hook of gunicorn's.
        if not command.startswith(("gunicorn", "python embedded_gunicorn.py", "uwsgi")):
            assert server.admitted(2, "/set-up") == LIMIT
        assert len(server.workers(2)) == 2
        assert {server.get("/task")[0] for _ in range(10)} == {200}
        assert "separately" not in server.log()
        server.stop()
        stores.wait_until_removed()


@unix
def test_workers_with_private_memory_each_admit_the_limit():
    with serving(f"{GUNICORN} -w 2 --preload", STORAGE_URI="memory://") as server:
        assert server.admitted(2) == 2 * LIMIT


@unix
def test_the_file_of_a_single_process_that_a_signal_stops_is_removed(stores):
    with serving(UVICORN) as server:
        assert server.admitted(1) == LIMIT and stores.files()
        server.stop()
        stores.wait_until_removed()


@unix
@pytest.mark.parametrize("options", ["", "--preload"])
def test_a_recycled_lone_worker_keeps_the_budget(options):
    with serving(f"{GUNICORN} -w 1 --max-requests 30 -c python:hooks {options}") as server:
        assert [server.admitted(1, path) for path in SHARED] == [LIMIT] * 4
        assert [server.admitted(2, path) for path in SHARED] == [0] * 4
        assert server.get("/task")[0] == 200


@unix
def test_a_reload_keeps_the_budgets_of_an_edited_app(tmp_path):
    app = Path(shutil.copy(APPS / "flask_app.py", tmp_path))
    with serving(f"{GUNICORN} -w 1", cwd=tmp_path) as server:
        old = server.workers(1)
        assert [server.admitted(1, path) for path in SHARED[:3]] == [LIMIT] * 3
        moved = 'def make():\n    return tidegate.Limiter("20/hour")\n\n\ncore = make()'
        edited = app.read_text().replace('core = tidegate.Limiter("20/hour")', moved)
        assert moved in edited
        app.write_text(f"# A comment.\n{edited}")
        server.process.send_signal(signal.SIGHUP)
        assert [server.admitted(1, path, besides=old) for path in SHARED[:3]] == [0] * 3


def test_flask_s_reloader_keeps_the_budget_and_is_no_separate_server(tmp_path):
    app = Path(shutil.copy(APPS / "flask_app.py", tmp_path))
    with serving("flask --app flask_app run --reload --port {port}", cwd=tmp_path) as server:
        old = server.workers(1)
        assert server.admitted(1) == LIMIT
        # The reloader misses an edit that comes before its first look at the file.
        until("a reload", lambda: "reloading" in server.log() or app.touch())
        assert server.admitted(1, besides=old) == 0
        assert "separately" not in server.log()


@unix
@pytest.mark.parametrize("hook", ["post_fork", "post_worker_init"])
def test_a_limiter_from_a_gunicorn_hook_is_one_budget(hook):
    with serving(f"{GUNICORN} -w 2 -c python:hooks", HOOK=hook) as server:
        assert server.admitted(2, "/set-up") == LIMIT


@unix
@pytest.mark.parametrize(
    "command",
    [
        "gunicorn 'factory:wsgi()' --bind 127.0.0.1:{port} --no-control-socket -w 2",
        UVICORN.replace("asgi_app:app", "factory:asgi --factory --workers 2"),
        "hypercorn 'factory:asgi()' -b 127.0.0.1:{port} -w 2",
        "granian --interface asgi --port {port} --workers 2 --factory factory:asgi",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_limiter_from_a_factory_that_the_server_calls_is_one_budget(command):
    with serving(command) as server:
        assert server.admitted(2, "/made") == LIMIT


@unix
@pytest.mark.parametrize("framework", ["fastapi", "litestar", "quart", "aiohttp"])
def test_a_limiter_from_a_lifespan_is_one_budget_as_workers_are_replaced(framework):
    command = UVICORN.replace("asgi_app", "lifespans") + " --workers 2"
    if framework == "aiohttp":
        command = GUNICORN.replace("flask_app", "lifespans") + " -w 2 -k aiohttp.GunicornWebWorker"
    with serving(command, FRAMEWORK=framework) as server:
        old = server.workers(2)
        assert server.admitted(2) == LIMIT
        server.process.send_signal(signal.SIGHUP)
        assert server.admitted(1, besides=old) == 0


@unix
def test_gunicorn_s_usr2_upgrade_keeps_the_budget(stores, tmp_path):
    with serving(f"{GUNICORN} -w 1 --pid {tmp_path}/pid") as server:
        old = server.workers(1)
        assert server.admitted(1) == LIMIT
        server.process.send_signal(signal.SIGUSR2)
        new = server.workers(1, besides=old)
        master = int((tmp_path / "pid.2").read_text())
        server.stop()
        assert server.admitted(1, besides=old) == 0

        # The old server has gone, so it is the new one that keeps the store for its lone worker.
        os.kill(*new, signal.SIGKILL)
        assert server.admitted(1, besides=old | new) == 0
        os.kill(master, signal.SIGTERM)
        stores.wait_until_removed()


@unix
def test_workers_whose_master_is_killed_before_the_first_request_still_share():
    with serving(f"{UVICORN} --workers 3") as server:
        server.workers(3)
        server.process.kill()
        server.process.wait(90)
        assert server.admitted(3) == LIMIT


@unix
def test_servers_that_supervisord_starts_on_one_socket_share(write, tmp_path):
    port = free_port()
    write(
        "supervisord.conf",
        f"""
        [supervisord]
        nodaemon=true
        logfile={tmp_path}/log
        pidfile={tmp_path}/pid
        childlogdir={tmp_path}
        [fcgi-program:app]
        socket=tcp://127.0.0.1:{port}
        command={sys.executable} -m uvicorn asgi_app:app --fd 0
        directory={APPS}
        numprocs=3
        process_name=app-%(process_num)d
        """,
    )
    with serving(f"supervisord -c {tmp_path}/supervisord.conf", port=port) as server:
        try:
            assert server.admitted(3) == LIMIT
        finally:
            # Its children are in process groups of their own.
            server.stop()


@unix
def test_an_overlapping_restart_keeps_the_budget_and_a_later_one_starts_fresh(stores):
    with serving(f"{GUNICORN} -w 1") as first:
        assert first.admitted(1) == LIMIT
        with serving(f"{GUNICORN} -w 2") as second:
            second.workers(2)
            first.stop()
            assert second.admitted(2) == 0
            assert (first.log().count("key_prefix"), second.log().count("key_prefix")) == (0, 1)
    # The second server was killed outright.
    stores.wait_until_removed()
    with serving(f"{GUNICORN} -w 1") as third:
        assert third.admitted(1) == LIMIT


@unix
def test_another_prefix_directory_or_file_is_another_app(tmp_path):
    shutil.copy(APPS / "flask_app.py", tmp_path)
    with (
        serving(GUNICORN) as first,
        serving(GUNICORN, PREFIX="staging") as prefixed,
        serving(f"{GUNICORN} --pythonpath {APPS}", cwd=APPS.parent) as elsewhere,
        serving(f"{GUNICORN} --pythonpath {tmp_path}", cwd=APPS.parent) as copied,
    ):
        for server in (first, prefixed, elsewhere, copied):
            assert server.admitted(1) == LIMIT and "separately" not in server.log()


@unix
def test_tests_start_fresh_beside_a_running_server(write, python, tmp_path):
    shutil.copy(APPS / "flask_app.py", tmp_path)
    write(
        "test_site.py",
        """
        from flask_app import app
        import unittest

        class Site(unittest.TestCase):
            def test_limits(self):
                for path in ("/", "/core"):
                    statuses = [app.test_client().get(path).status_code for _ in range(21)]
                    assert statuses == [200] * 20 + [429]

        if __name__ == "__main__":
            unittest.main()
        """,
    )
    # To the server and the runners alike, nothing shows that a test started them.
    outside = {"PYTEST_CURRENT_TEST": ""}
    with serving(GUNICORN, cwd=tmp_path, **outside) as server:
        assert server.admitted(1) == LIMIT
        python("test_site.py", **outside)
        python("-m", "unittest", **outside)
        each_worker = ["-m", "pytest", "-p", "xdist.plugin", "-n", "2", "--dist", "each"]
        assert "2" in python(*each_worker, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **outside)
        with serving(GUNICORN, cwd=tmp_path) as started_by_a_test:
            assert started_by_a_test.admitted(1) == LIMIT


MODULES = Path("/usr/lib/apache2/modules")


@pytest.mark.skipif(
    not (MODULES / f"mod_wsgi.so-3.{sys.version_info.minor}").exists(),
    reason="it needs Debian's apache2 and libapache2-mod-wsgi-py3, for this version of Python",
)
def test_two_mod_wsgi_sites_with_files_of_one_name_each_have_their_budget(stores):
    # Apache will not run an app as root, and its user must be able to read everything.
    home, ports = stores.directory, [free_port(), free_port()]
    home.chmod(0o1777)
    shutil.copytree(Path(tidegate.__file__).parent, home / "lib/tidegate")
    for name in ["blinker", "click", "flask", "itsdangerous", "jinja2", "markupsafe", "werkzeug"]:
        shutil.copytree(Path(__import__(name).__file__).parent, home / "lib" / name)
    user = "User nobody\nGroup nogroup" if os.geteuid() == 0 else ""
    configuration = f"""
        LoadModule mpm_event_module {MODULES}/mod_mpm_event.so
        LoadModule authz_core_module {MODULES}/mod_authz_core.so
        LoadModule wsgi_module {MODULES}/mod_wsgi.so
        {user}
        ServerName localhost
        ErrorLog "|/bin/cat"
        PidFile {home}/pid
        WSGISocketPrefix {home}/socket
        WSGIApplicationGroup %{{GLOBAL}}
    """
    for port in ports:
        (home / str(port)).mkdir()
        shutil.copy(APPS / "flask_app.py", home / f"{port}/app.py")
        configuration += f"""
            Listen 127.0.0.1:{port}
            <VirtualHost 127.0.0.1:{port}>
                WSGIDaemonProcess site{port} processes=2 home={home} python-path={home}/lib
                WSGIProcessGroup site{port}
                WSGIScriptAlias / {home}/{port}/app.py
            </VirtualHost>
        """
    (home / "apache.conf").write_text(configuration)
    command = f"/usr/sbin/apache2 -d {home} -f apache.conf -DFOREGROUND"
    with serving(command, port=ports[0], PATH="/usr/bin:/bin") as first:
        second = Server(first.process, ports[1], first._log)
        assert (first.admitted(2), second.admitted(2)) == (LIMIT, LIMIT)
        first.stop()
        stores.wait_until_removed()
