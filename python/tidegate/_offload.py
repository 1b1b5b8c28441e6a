"""Keeping calls that block on Redis away from asyncio's loop and gevent's hub."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def _executor(pid: int) -> ThreadPoolExecutor:
    """Not the loop's own, which the app may have filled. A forked child needs a new one."""
    return ThreadPoolExecutor(max_workers=32, thread_name_prefix="tidegate")


async def in_thread(call: Callable[[], T], abandon: Callable[[T | None], object]) -> T:
    """Awaits `call`. If cancelled, gives `abandon` the result, or None, once the call is over."""
    future = _executor(os.getpid()).submit(call)
    try:
        return await asyncio.wrap_future(future)
    except (asyncio.CancelledError, GeneratorExit):
        future.add_done_callback(
            lambda over: abandon(None if over.cancelled() or over.exception() else over.result())
        )
        raise


def in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def in_background(call: Callable[[], None]) -> None:
    _executor(os.getpid()).submit(call).add_done_callback(_log_failure)


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        logging.getLogger("tidegate").warning("a change did not reach the store: %s", error)


def gevent_pool() -> Any:
    """The thread pool of this thread's gevent hub, if the caller is one of its greenlets."""
    gevent = sys.modules.get("gevent")
    if gevent is None or gevent.getcurrent().parent is None:
        return None
    return gevent.get_hub().threadpool
