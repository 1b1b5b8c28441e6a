"""Keeps a store alive for a supervisor that runs none of the app's code, and removes it afterwards.

A lone worker that is recycled leaves nobody to hold its store, and a worker that exits cannot tell
a recycling from a stop. So one small process holds the store until the supervisor has gone.
It does for a store what the resource tracker of `multiprocessing` does for `SharedMemory`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

# A worker that calls an app factory for each task must not start a tracker for each.
_MOST_TRACKERS = 16
_log = logging.getLogger("tidegate")

# How many trackers each process has asked for.
_started: Counter[int] = Counter()


def start(store: str | None, supervisor: int | None) -> bool:
    """Starts a resource tracker for this file. False means that the supervisor already has one.

    With no supervisor, the tracker only cleans up after this process, in case a signal ends it.
    """
    _started[os.getpid()] += 1
    if store is None or _started[os.getpid()] > (_MOST_TRACKERS if supervisor else 1):
        return True
    try:
        return _start(store, supervisor)
    except OSError as error:
        _log.info("budgets may be reset when a lone worker is replaced: %s", error)
        return True


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _start(store: str, supervisor: int | None) -> bool:
        """A file that is open cannot be deleted, so the supervisor is given a handle to it."""
        if supervisor:
            with open(store, "rb") as file, contextlib.ExitStack() as handles:
                target = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, supervisor)
                handles.callback(_winapi.CloseHandle, target)
                own, handle = _winapi.GetCurrentProcess(), msvcrt.get_osfhandle(file.fileno())
                _winapi.DuplicateHandle(
                    own, handle, target, 0, False, _winapi.DUPLICATE_SAME_ACCESS
                )
        return True

else:
    import fcntl

    def _start(store: str, supervisor: int | None) -> bool:
        with contextlib.ExitStack() as files:

            def locked(path: str, flags: int, lock: int) -> int:
                descriptor = os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o600)
                files.callback(os.close, descriptor)
                fcntl.flock(descriptor, lock | fcntl.LOCK_NB)
                return descriptor

            held = []
            if supervisor:
                try:
                    held.append(locked(f"{store}.{supervisor}.tracker", os.O_CREAT, fcntl.LOCK_EX))
                except BlockingIOError:
                    return False
                held.append(locked(store, 0, fcntl.LOCK_SH))
            script = Path(__file__).with_name("resource_tracker_main.py")
            arguments = [os.path.dirname(store), supervisor or os.getpid(), *held]
            subprocess.run(
                [_interpreter(), "-I", "-S", script, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=held,
                start_new_session=True,
                check=False,
            )
        return True


def _interpreter() -> str:
    """`sys.executable` is the server itself under uWSGI, and the app itself if it is frozen."""
    if os.path.basename(sys.executable or "").lower().startswith("python"):
        return sys.executable
    return os.path.join(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
