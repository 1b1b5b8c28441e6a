"""The address of the automatic store, which one running server's workers share."""

from __future__ import annotations

import inspect
import os
import sys

_TEST_RUNNERS = ("_pytest.", "unittest.")


def automatic_uri(scope: str) -> str:
    """The ``storage_uri`` of this server's store for ``scope``, which may be any text.

    Workers that give the same scope share a store. In a process that is its own server, the store
    ends when its last limiter is dropped, so keep one for as long as the app lives.
    """
    return f"auto://{_owner() or ''}@{scope}"


def _owner() -> int | None:
    """The store's owner where only Python can know it. Forks are told apart natively."""
    # A process that multiprocessing started has imported it.
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    if not parent:
        return None
    if _runs_its_own_tests():
        return os.getpid()
    # A child's own forks inherit its record of its parent, but they are that child's workers.
    return parent.pid if os.name == "nt" or parent.pid == os.getppid() else None


def _runs_its_own_tests() -> bool:
    """Whether a test run began in this child. It is no worker, and needs fresh budgets."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module == "multiprocessing.process":
            # Older frames are the parent's, inherited over a fork.
            return False
        if module.startswith(_TEST_RUNNERS):
            return True
        frame = frame.f_back
    return False
