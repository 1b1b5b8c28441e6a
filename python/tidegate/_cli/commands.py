"""The commands. Each yields tables, and finds everything it needs before it changes anything."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from tidegate import Limiter, Stats
from tidegate._cli.output import Row, Rows
from tidegate._cli.targets import Target, find_limit, find_limits, find_store, written_uri
from tidegate._native import _remove, _stores

_COUNTS = ("allowed", "refused", "waited", "wait_seconds", "overflowed", "degraded")


def _row(target: Target, **columns: object) -> Row:
    return {"id": target.id, "limit": target.name, **columns}


def _each(options: Namespace, describe: Callable[[Target, Limiter], Row]) -> Rows:
    targets = find_limits(find_store(options.store), getattr(options, "limit", None))
    return [describe(target, target.open()) for target in targets]


def _rates(target: Target, limiter: Limiter) -> Row:
    return _row(target, rate=limiter.rates(), declared=list(map(repr, target.policies)))


def _standing(target: Target, limiter: Limiter, options: Namespace) -> Row:
    decision = limiter.peek(options.key)
    return _row(
        target,
        allowed=decision.allowed,
        remaining=decision.remaining,
        of=decision.limit,
        retry_after=decision.retry_after,
        reset_after=decision.reset_after,
    )


def _counts(target: Target, limiter: Limiter) -> Row:
    counts = limiter.stats()
    return _row(target, **{name: getattr(counts, name) for name in _COUNTS})


def list_(options: Namespace) -> Iterator[Rows]:
    if options.store is not None:
        yield _each(options, _rates)
        return
    stores = [(uri, size, automatic or (None, None)) for uri, size, automatic in _stores()]
    yield [
        {"store": uri, "app": app, "pid": pid, "bytes": size} for uri, size, (pid, app) in stores
    ]


def stats(options: Namespace) -> Iterator[Rows]:
    if options.watch is None:
        yield _each(options, _counts)
        return
    before: dict[str, tuple[float, Stats]] = {}

    def live(target: Target, limiter: Limiter) -> Row:
        now, new = time.monotonic(), limiter.stats()
        then, old = before.get(target.id, (-math.inf, new))
        before[target.id] = now, new
        # Counts fall only if the store was made anew.
        allowed, refused = max(new.allowed - old.allowed, 0), max(new.refused - old.refused, 0)
        return _row(
            target,
            rate=limiter.rates(),
            allowed_per_second=allowed / (now - then),
            refused_per_second=refused / (now - then),
            pass_percent=100 * allowed / (allowed + refused) if allowed + refused else None,
            allowed=new.allowed,
            refused=new.refused,
        )

    _each(options, live)
    while True:
        time.sleep(options.watch)
        yield _each(options, live)


def peek(options: Namespace) -> Iterator[Rows]:
    yield _each(options, lambda target, limiter: _standing(target, limiter, options))


def reset(options: Namespace) -> Iterator[Rows]:
    target = find_limit(options.store, options.limit)
    limiter = target.open()
    limiter.reset(options.key)
    yield [_standing(target, limiter, options)]


def pause(options: Namespace) -> Iterator[Rows]:
    target = find_limit(options.store, options.limit)
    limiter = target.open()
    limiter.pause(options.seconds, options.key)
    yield [_standing(target, limiter, options)]


def set_rate(options: Namespace) -> Iterator[Rows]:
    target = find_limit(options.store, options.limit)
    limiter = target.open()
    # The shell splits `100 per minute` into words, and stacked rates may be given as one each.
    whole = all("/" in word[1:-1] for word in options.rate)
    limiter.set_rate(options.rate if whole else " ".join(options.rate))
    yield [_rates(target, limiter)]


def remove(options: Namespace) -> Iterator[Rows]:
    if not (uri := written_uri(options.store)):
        raise ValueError("remove needs the store's whole URI, such as shm://my-app")
    _remove(uri)
    yield [{"removed": True}]
