"""The store of a web app, which is named by the app so that no launcher can split it."""

from __future__ import annotations

import inspect
import itertools
import logging
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType, ModuleType
from typing import TypeAlias

from tidegate._native import _AutomaticStore
from tidegate._sharing import process, set_up, testing

AppStore: TypeAlias = _AutomaticStore

_FRAMEWORKS = ("django", "fastapi", "flask", "litestar", "quart", "starlette", "tidegate")
_log = logging.getLogger("tidegate")

# Counts the apps that are made outside any import, as a server does when it calls a factory.
_process = set_up.SetUp()


def app_store(
    app: object,
    *,
    max_memory: int | None = None,
    key_prefix: str = "",
    source: str | None = None,
    instance: str | None = None,
) -> AppStore:
    """Joins or makes the store of the app that the caller is setting up.

    Call it once for each app, and keep the result for as long as the app lives. ``source`` is the
    file that defines the app, if the call stack does not show it. ``instance`` tells that file's
    apps apart, if workers may set them up in different orders.
    """
    counter, makers, module = _identify(app, source)
    test = testing.current()
    scope: object = test and test.name
    if test and test.is_here:
        # A test that imports the app again expects fresh budgets too.
        counter, instance, scope = _process, None, (process.program_id(), test.runner)
    number = counter.count(makers)
    # An extension may be what calls, on behalf of many apps.
    identity = (makers, _file_of_flask_app(app), number if instance is None else instance)

    supervisor, program = process.supervisor(), process.program_id()
    store = _AutomaticStore(
        process.digest(_working_directory(), identity, key_prefix, scope),
        supervisor or os.getpid(),
        f"{module}:{number}".encode(errors="replace").decode(),
        program,
        max_memory,
    )
    is_first_worker = not supervisor or store.add_supervisor(supervisor)
    is_ours = store.origin == program or store.pid in (supervisor, process.parent_id())
    if is_first_worker and not is_ours:
        _log.warning(
            "the app %s shares its budgets with a server that was started separately (process "
            "%d); to keep two servers of one app apart, give each its own key_prefix",
            module,
            store.pid,
        )
    return store


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def _identify(app: object, source: str | None) -> tuple[set_up.SetUp, tuple[object, ...], str]:
    """What counts this app, the files and functions that make it, and its name in listings.

    Line numbers are left out, so that an app keeps its budgets when it is edited and reloaded.
    """
    caller = set_up.caller()
    if source is None and (caller is None or _package(caller) in _FRAMEWORKS):
        # Starlette builds its middleware at the first request, with none of the app's code running.
        source = _file_of_first_handler(app)
    if source is not None or caller is None:
        path = set_up.real_path(source or "")
        return _process, (path,), _module_at(source) or Path(path).stem

    if found := set_up.find(caller, only_import=True):
        counter, frames = found
    else:
        counter, frames = _process, [caller]
        frames += itertools.takewhile(
            lambda it: _is_app_code(it, caller), process.stack(caller.f_back)
        )
    makers = tuple((set_up.source_file(it), it.f_code.co_name) for it in frames)
    module = process.module_name(caller)
    is_script = module in ("__main__", "__mp_main__")
    return counter, makers, Path(makers[0][0]).stem if is_script else module


def _module_at(file: str | None) -> str | None:
    """The full name of the module that was imported from a file, unless it is the script."""
    for name, module in list(sys.modules.items()):
        # A lazy module would be loaded by `getattr`.
        if file and type(module) is ModuleType and vars(module).get("__file__") == file:
            return None if name.startswith("__") else name
    return None


def _package(frame: FrameType) -> str:
    return process.module_name(frame).partition(".")[0]


def _is_app_code(frame: FrameType, factory: FrameType) -> bool:
    """Whether a caller of the factory is part of the app. A server's frames differ by worker."""
    if _package(frame) in ("__main__", "__mp_main__") or frame.f_code.co_name == "<module>":
        return False
    if _package(frame) == _package(factory):
        return True
    path = set_up.source_file(frame)
    is_installed = "site-packages" in path or "dist-packages" in path
    return not is_installed and not path.startswith(os.path.realpath(sysconfig.get_path("stdlib")))


def _file_of_flask_app(app: object) -> str | None:
    file = getattr(sys.modules.get(str(getattr(app, "import_name", ""))), "__file__", None)
    return set_up.real_path(file) if file else None


def _file_of_first_handler(app: object) -> str | None:
    """Looks through middleware and routers for the first function that is not a framework's."""
    pending, seen = [app], set()
    while pending:
        item = pending.pop(0)
        if item is None or id(item) in seen:
            continue
        seen.add(id(item))
        module = (
            inspect.getmodule(item) if inspect.isroutine(item) or inspect.isclass(item) else None
        )
        if module and module.__name__.partition(".")[0] not in _FRAMEWORKS:
            return getattr(module, "__file__", None)
        if isinstance(routes := getattr(item, "routes", None), list):
            pending += routes
        pending += [getattr(item, name, None) for name in ("endpoint", "app", "original_router")]
    return None
