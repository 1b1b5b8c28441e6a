"""Real servers with several workers and no configuration admit exactly the limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

APPS = Path(__file__).parent / "apps"
GUNICORN = "gunicorn wsgi_app:app --bind 127.0.0.1:{port} --no-control-socket"
# A busy machine takes longer to start a worker than uvicorn waits by default.
UVICORN = "uvicorn asgi_app:app --host 127.0.0.1 --port {port} --timeout-worker-healthcheck 60"


class Server:
    def __init__(self, process, client):
        self.process, self.client = process, client
        self.statuses = []
        self.reloading = False

    def get(self, path):
        """A worker that is being replaced drops connections that it has not yet read from."""
        for _ in range(10 if self.reloading else 0):
            with contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError):
                return self.client.get(path)
        return self.client.get(path)

    def ask(self, path, workers, count=40, besides=frozenset()):
        """Sends requests until that many workers have answered, and returns the workers."""
        seen, statuses, deadline = set(), [], time.monotonic() + 90
        while len(seen) < workers or len(statuses) < count:
            assert self.process.poll() is None
            assert time.monotonic() < deadline, f"only {len(seen)} workers answered"
            with ThreadPoolExecutor(8) as pool:
                responses = list(pool.map(self.get, [path] * 8))
            seen |= {response.headers["X-Worker"] for response in responses} - besides
            statuses += [response.status_code for response in responses]
            time.sleep(0.01)
        assert set(statuses) <= {200, 429}
        self.statuses = statuses
        return seen

    def admitted(self, workers):
        self.ask("/", workers)
        return self.statuses.count(200)


@contextlib.contextmanager
def serving(command, **environment):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", *command.format(port=port).split()]
    with (
        subprocess.Popen(command, cwd=APPS, env={**os.environ, **environment}) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Connection": "close"},
            timeout=90,
            trust_env=False,
        ) as client,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    client.get("/free")
                    break
                time.sleep(0.05)
            yield Server(process, client)
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        pytest.param(GUNICORN, 4, id="gunicorn-sync"),
        pytest.param(f"{GUNICORN} --threads 4", 2, id="gunicorn-threads"),
        pytest.param(f"{GUNICORN} --worker-class gevent", 2, id="gunicorn-gevent"),
        pytest.param(f"{GUNICORN} --preload", 4, id="gunicorn-preload"),
        pytest.param(UVICORN, 4, id="uvicorn-fastapi"),
    ],
)
def test_workers_together_admit_exactly_the_limit(command, workers):
    with serving(f"{command} --workers {workers}") as server:
        assert server.admitted(workers) == 5


def test_workers_with_private_memory_admit_more_than_the_limit():
    with serving(f"{GUNICORN} --workers 2 --preload", STORAGE_URI="memory://") as server:
        assert server.admitted(2) > 5


@pytest.mark.parametrize("options", ["", "--preload"])
def test_a_recycled_lone_worker_keeps_the_budget(options):
    with serving(f"{GUNICORN} --workers 1 --max-requests 14 {options}") as server:
        assert server.admitted(3) == 5


@pytest.mark.parametrize("command", [GUNICORN, UVICORN], ids=["gunicorn", "uvicorn-fastapi"])
def test_a_reload_keeps_the_budget(command):
    with serving(f"{command} --workers 2") as server:
        old = server.ask("/", 2)
        assert server.statuses.count(200) == 5
        server.reloading = True
        server.process.send_signal(signal.SIGHUP)
        server.ask("/", 2, besides=old)
        assert 200 not in server.statuses


@pytest.mark.parametrize("command", [GUNICORN, UVICORN], ids=["gunicorn", "uvicorn-fastapi"])
def test_two_servers_of_one_app_do_not_share(command):
    with serving(f"{command} --workers 2") as first, serving(f"{command} --workers 1") as second:
        assert (first.admitted(2), second.admitted(1)) == (5, 5)


def test_a_users_own_test_suite_starts_fresh_each_run(tmp_path):
    (tmp_path / "test_app.py").write_text(
        "from wsgi_app import app\n"
        "def test_limit():\n"
        "    statuses = [app.test_client().get('/').status_code for _ in range(6)]\n"
        "    assert statuses == [200] * 5 + [429]\n"
    )
    for _ in range(2):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tmp_path]
        subprocess.run(command, cwd=APPS, check=True)
