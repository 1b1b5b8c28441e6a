"""Which test, if any, is making a limiter, so that tests never spend each other's budgets."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

from tidegate._sharing.process import digest, module_name, parent_id, program_id, stack, supervisor

_RUNNERS = (
    "_pytest.",
    "behave.",
    "django.core.management.commands.test",
    "django.test.",
    "doctest",
    "nose2.",
    "robot.running.",
    "twisted.trial.",
    "unittest.case",
    "unittest.loader",
    "unittest.main",
    "unittest.suite",
)
# The variable in which each of these modules' `run` has its test. pytest uses the environment.
_TEST_VARIABLES = {"unittest.case": "self", "doctest": "test"}
# Hands the runner's process id to the programs that its tests start.
_RUN_VARIABLE = "TIDEGATE_TEST_RUN"
# A runner's forks are part of its run.
_first_process = supervisor() or os.getpid()


class Test(NamedTuple):
    # The process that runs the tests.
    runner: int
    # What tells this test from the runner's others.
    name: str
    # Whether the runner is on this process's stack, rather than having started it.
    is_here: bool


def current(importing: str | None = None) -> Test | None:
    """The test that is running, or that started this process. `importing` is a module's file."""
    name = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    name = name and name + os.environ.get("PYTEST_XDIST_WORKER", "")
    # A server may have hundreds of threads, so the others are searched only on a sign of a test.
    runner, frames = _runner(all_threads=bool(name) or _RUN_VARIABLE in os.environ)
    if runner and not _has_pytest(frames):
        name = ""
        for frame in frames:
            variable = frame.f_code.co_name == "run" and _TEST_VARIABLES.get(module_name(frame))
            if variable and (test := frame.f_locals.get(variable)):
                name = test.id() if hasattr(test, "id") else getattr(test, "name", "")
    if is_here := bool(runner):
        # A limiter that cannot be placed in a test joins nothing.
        name = name or ("" if importing else os.urandom(12).hex())
        name += "" if runner == _first_process else f" in {runner}"
    else:
        pid, _, kind = os.environ.get(_RUN_VARIABLE, "").partition(" ")
        if not pid.isdigit() or (kind == "pytest" and not name):
            return None
        runner, name = int(pid), name or program_id()
    if importing:
        # A spawned worker that imports a module again must find what the runner's import made.
        variable = f"TIDEGATE_TEST_{digest(program_id(), importing).upper()}"
        if is_here:
            os.environ[variable] = name
        name = os.environ.get(variable, name)
    return Test(runner, name, is_here)


def _runner(all_threads: bool) -> tuple[int, list[FrameType]]:
    """The runner's process and stack, if a thread of this process is running tests."""
    # A frame of ours in our own list would be a cycle, and keep its callers' variables alive.
    for frames in [
        [it for it in stack(top) if it.f_globals is not globals()]
        for top in (sys._current_frames().values() if all_threads else [sys._getframe()])
    ]:
        if (depth := next((n for n, it in enumerate(frames) if _runs_tests(it)), None)) is not None:
            # The run may have begun in a child, as in Django's `test --parallel`.
            is_child = any(module_name(it) == "multiprocessing.process" for it in frames[depth:])
            return os.getpid() if is_child else _first_process, frames
    return 0, []


def _runs_tests(frame: FrameType) -> bool:
    module = module_name(frame)
    # A script imports its app long before `unittest.main()`, and Django before its `test` command.
    if module == "__main__" and frame.f_code.co_name == "<module>":
        names = frame.f_code.co_names
        return "main" in names and ("unittest" in names or "pytest" in names)
    if module == "django.core.management":
        return sys.argv[1:2] == ["test"]
    return module.startswith(_RUNNERS)


def _has_pytest(frames: list[FrameType]) -> bool:
    return any(module_name(frame).startswith("_pytest.") for frame in frames)


def _export_run() -> None:
    runner, frames = _runner(all_threads=True)
    if runner:
        os.environ[_RUN_VARIABLE] = f"{runner} {'pytest' if _has_pytest(frames) else 'other'}"
    elif os.environ.get("PYTEST_CURRENT_TEST"):
        # A runner that never imported tidegate is taken to be the parent.
        os.environ[_RUN_VARIABLE] = os.environ.get(_RUN_VARIABLE) or f"{parent_id()} pytest"


_export_run()
