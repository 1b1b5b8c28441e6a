"""Starts real servers on loopback, and counts what they admit."""

import contextlib
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stopping import terminate
from tidegate._native import _stores

APPS = Path(__file__).parent / "apps"
# What every app in that directory declares.
LIMIT = 20
# A module for programs that look for leaks, on Linux.
HELD = """
import os, pathlib

def held():
    "The bytes of its stores, its resident bytes, and how many descriptors it has."
    files = pathlib.Path(os.environ["TIDEGATE_SHM_DIR"]).glob("*/*")
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return sum(it.stat().st_size for it in files), pages * 4096, len(os.listdir("/proc/self/fd"))
"""


def until(what, done):
    deadline = time.monotonic() + 90
    while not (result := done()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Stores:
    def __init__(self, directory):
        self.directory = directory

    def files(self):
        return sorted(path.name for path in self.directory.glob("tidegate*/*"))

    def wait_until_removed(self):
        """A stopped server's file stays until stores are next listed."""

        def is_empty():
            _stores()
            return not self.files()

        until("the stores to be removed", is_empty)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log

    def log(self):
        return Path(self._log).read_text()

    def get(self, path="/"):
        """The status and the worker, or `None` if no worker took the request."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.status in (200, 429), self.log()
            return response.status, int(response.getheader("X-Worker"))
        return None

    def _ask(self, path):
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(self.get, [path] * 8)))

    def workers(self, count, besides=frozenset()):
        """Waits until that many workers have answered, and spends nothing."""
        seen = set()

        def enough():
            seen.update(worker for _, worker in self._ask("/free") if worker not in besides)
            return len(seen) >= count

        until(f"{count} workers", enough)
        return seen

    def admitted(self, workers, path="/", besides=frozenset()):
        """Sends requests until that many workers have each refused one."""
        replies = []

        def all_refuse():
            replies.extend(self._ask(path))
            return len({worker for status, worker in replies if status == 429} - besides) >= workers

        until(f"{workers} workers to refuse", all_refuse)
        return [status for status, _ in replies].count(200)

    def stop(self):
        terminate(self.process)
        self.process.wait(90)


@contextlib.contextmanager
def serving(command, cwd=APPS, port=None, **environment):
    """Runs a command of this environment, in which `{port}` is a free port."""
    port = port or free_port()
    program, *arguments = shlex.split(command.format(port=port), posix=os.name != "nt")
    program = sys.executable if program == "python" else Path(sys.executable).parent / program
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        open(Path(directory, "log"), "ab") as log,
        subprocess.Popen(
            [program, *arguments],
            cwd=cwd,
            env={**os.environ, "PORT": str(port), **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        server = Server(process, port, log.name)
        try:
            until("the server", lambda: process.poll() is not None or server.get("/free"))
            assert process.poll() is None, server.log()
            yield server
        finally:
            print(server.log())
            if os.name == "nt":
                terminate(process)
            else:
                # The group was made for this server, and holds any workers that outlived it.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
