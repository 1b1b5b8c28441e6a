"""Django and its REST framework admit exactly the limit under real servers with four workers."""

import contextlib
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from stopping import terminate

PATHS = ("/plain", "/coroutine", "/throttled")
COMMANDS = {
    "gunicorn": "gunicorn django_project.server:wsgi --bind 127.0.0.1:{} --no-control-socket",
    # A busy machine takes longer to start a worker than uvicorn waits by default.
    "uvicorn": "uvicorn django_project.server:asgi --host 127.0.0.1 --port {} --lifespan off "
    "--timeout-worker-healthcheck 90",
}


@pytest.mark.parametrize("server", COMMANDS)
def test_four_workers_together_admit_exactly_the_limit(server):
    if server == "gunicorn" and sys.platform == "win32":
        pytest.skip("gunicorn needs fork")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", *COMMANDS[server].format(port).split(), "--workers", "4"]
    url, headers = f"http://127.0.0.1:{port}", {"Connection": "close"}
    workers, admitted = {it: set() for it in PATHS}, dict.fromkeys(PATHS, 0)
    with (
        subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=url, headers=headers, timeout=90, trust_env=False) as client,
        ThreadPoolExecutor(9) as pool,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    client.get("/missing")
                    break
                time.sleep(0.1)
            deadline = time.monotonic() + 100
            while any(len(it) < 4 for it in workers.values()):
                assert time.monotonic() < deadline, workers
                for response in pool.map(client.get, PATHS * 6):
                    assert response.status_code in (200, 429)
                    workers[response.url.path].add(response.headers["X-Worker"])
                    admitted[response.url.path] += response.status_code == 200
                time.sleep(0.05)
        finally:
            terminate(process)
    assert admitted == dict.fromkeys(PATHS, 5)
