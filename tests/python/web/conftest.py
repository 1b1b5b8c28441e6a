import gc
import os

import pytest
from sites import FastAPISite, FlaskSite


@pytest.fixture(params=[FlaskSite, FastAPISite], ids=["flask", "fastapi"])
def make_site(request):
    return request.param


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture(autouse=True)
def own_store_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SHM_DIR", str(tmp_path))
    yield
    if os.name == "nt":
        # There a store takes 256 MiB of disk until its app, which is a cycle, is collected.
        gc.collect()
