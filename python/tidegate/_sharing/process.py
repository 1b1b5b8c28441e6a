"""Which program this process belongs to, and who supervises it."""

from __future__ import annotations

import functools
import hashlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from tidegate._native import _exec_id, _is_bare_fork

# Hands the program's id to the workers that multiprocessing starts afresh.
_PROGRAM_VARIABLE = "TIDEGATE_PROGRAM"
# Set by Werkzeug's and Django's reloaders in the process that they restart.
_RELOADER_VARIABLES = ("WERKZEUG_RUN_MAIN", "RUN_MAIN")
# multiprocessing imports one of these when it starts its first child.
_LAUNCHERS = (
    "multiprocessing.popen_fork",
    "multiprocessing.popen_spawn_win32",
    "joblib.externals.loky.backend.popen_loky_posix",
    "loky.backend.popen_loky_posix",
)


def digest(*parts: object) -> str:
    """A cryptographic digest, since some of what names a program is secret."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_starting_up() -> bool:
    """Whether this is a multiprocessing child that is still importing its parent's main module."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


@functools.cache
def program_id() -> str:
    """Equal in a program's forks and multiprocessing children, and new in its next run."""
    authkey = digest(bytes(multiprocessing.current_process().authkey))
    program = _inherited_id(authkey) or _own_id(authkey)
    os.environ[_PROGRAM_VARIABLE] = f"{program} {authkey} {os.getpid()}"
    return program


def _inherited_id(authkey: str) -> str | None:
    """Other programs inherit the variable too, but not the authkey."""
    match os.environ.get(_PROGRAM_VARIABLE, "").split():
        case [program, key, _] if key == authkey:
            return program
        # A fork server, and a frozen program's worker, run modules before they get the authkey.
        case [program, _, pid] if pid == str(os.getppid()) and _is_multiprocessing_helper():
            return program
    return None


def _is_multiprocessing_helper() -> bool:
    signs = ("--multiprocessing-fork", "multiprocessing.forkserver import")
    return any(sign in word for sign in signs for word in [*sys.orig_argv, *sys.argv])


def _own_id(authkey: str) -> str:
    """The authkey is all that spawned workers have in common, and forks may each make their own."""
    if multiprocessing.parent_process() or _is_starting_up():
        return authkey
    if any(launcher in sys.modules for launcher in _LAUNCHERS) and not _is_bare_fork():
        # Its children were started too early to inherit an id.
        return authkey
    exec_id = _exec_id()
    return digest(exec_id) if exec_id else authkey


def parent_id() -> int:
    """The process that started this one.

    On Windows a virtual environment's Python is a launcher, which runs the real one as its child.
    Only multiprocessing starts the real one itself.
    """
    parent = os.getppid()
    if sys.platform == "win32" and not _is_multiprocessing_helper():
        real = getattr(sys, "_base_executable", sys.executable)
        if Path(real).resolve() != Path(sys.executable).resolve():
            return _parent_of(parent) or parent
    return parent


if sys.platform == "win32":

    def _parent_of(pid: int) -> int:
        """Zero if Windows will not say."""
        import _winapi
        import ctypes

        try:
            handle = _winapi.OpenProcess(0x1000, False, pid)  # PROCESS_QUERY_LIMITED_INFORMATION
        except OSError:
            return 0
        # PROCESS_BASIC_INFORMATION is six words, and the last is the parent's id.
        words = (ctypes.c_size_t * 6)()
        query = ctypes.WinDLL("ntdll").NtQueryInformationProcess
        query(ctypes.c_void_p(handle), 0, words, ctypes.sizeof(words), None)
        _winapi.CloseHandle(handle)
        return int(words[-1])


def supervisor() -> int | None:
    """The process that would replace this one if it ended, where that is known."""
    parent, ppid = multiprocessing.parent_process(), parent_id()
    # On Windows, a virtual environment's launcher stands between parent and child.
    if parent and (os.name == "nt" or parent.pid == ppid):
        return parent.pid
    if _is_starting_up() or any(os.environ.get(it) == "true" for it in _RELOADER_VARIABLES):
        return ppid
    if sys.platform != "win32" and ppid and _is_bare_fork():
        try:
            # A daemon has left the session of the process that started it.
            return ppid if os.getsid(ppid) == os.getsid(0) else None
        except OSError:
            return None
    return None
