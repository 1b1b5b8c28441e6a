"""Stops a server that a test has started."""

import contextlib
import os


def terminate(process):
    """Windows has no signal that a server could pass on, so there its workers are ended too."""
    if os.name != "nt":
        process.terminate()
    elif process.poll() is None:
        import psutil

        server = psutil.Process(process.pid)
        family = [server, *server.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        assert not psutil.wait_procs(family, 90)[1]
