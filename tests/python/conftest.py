"""Fixtures that run a test on every store."""

import os
import shutil
import tempfile
from functools import partial

import pytest
from redis_servers import Server, ended
from tidegate import Limiter, ManualClock


def pytest_addoption(parser):
    parser.addoption("--no-redis", action="store_true", help="skip the tests that start a Redis")


def pytest_configure(config):
    """A Redis limiter's fall-back lasts until a reboot, so it must not go in the usual place."""
    directory, patch = tempfile.mkdtemp(), pytest.MonkeyPatch()
    patch.setenv("TIDEGATE_SHM_DIR", directory)
    if config.getoption("--no-redis"):
        patch.setattr(Server, "__enter__", lambda _: pytest.skip("it needs a Redis server"))
    # The default stores stay mapped until exit, and Windows cannot delete a file that is mapped.
    config.add_cleanup(partial(shutil.rmtree, directory, ignore_errors=os.name == "nt"))
    config.add_cleanup(patch.undo)
    # This process's default stores are made once. Make them where its workers will look for them,
    # before any test has chosen a directory of its own.
    config.stash[pytest.StashKey()] = Limiter("1/second"), Limiter("1/second", name="first")


@pytest.fixture
def caplog(caplog):
    """Leaves out what an earlier test's limiter says, in the background, of its stopped server."""
    earlier = tuple(ended)
    with caplog.filtering(lambda record: not any(it in record.getMessage() for it in earlier)):
        yield caplog


@pytest.fixture(scope="module")
def store_server():
    with Server() as server:
        yield server


@pytest.fixture(params=["memory", "shm", "file", "redis"])
def uri(request, tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.setenv("TIDEGATE_SHM_DIR", str(tmp_path / "shm"))
    if request.param == "redis":
        server = request.getfixturevalue("store_server")
        server.ask("FLUSHALL")
        return server.uri
    return {"memory": "memory://", "shm": "shm://test", "file": f"file://{tmp_path}/disk"}[
        request.param
    ]


@pytest.fixture
def live(uri):
    """Makes a limiter on the system's clock."""
    return partial(Limiter, storage_uri=uri, name="api")


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def make(live, clock):
    """Makes a limiter on the manual clock."""
    return partial(live, clock=clock)
