import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tidegate import Limiter


def test_threads_racing_on_new_keys_admit_exactly_the_limit_on_each():
    limiter, start = Limiter("10/hour"), threading.Barrier(8)

    def race(_):
        start.wait()
        verbs = [limiter.allow, limiter.check, lambda key: limiter.check(key, cost=1)]
        return [sum(bool(verb(f"key {key}")) for verb in verbs) for key in range(3000)]

    with ThreadPoolExecutor(8) as pool:
        assert {sum(admitted) for admitted in zip(*pool.map(race, range(8)), strict=True)} == {10}


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_importing_leaves_the_gil_off():
    program = "import sys, tidegate; assert not sys._is_gil_enabled()"
    subprocess.run([sys.executable, "-c", program], check=True)
