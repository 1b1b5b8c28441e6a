"""Times cases against each other, interleaved, so that a noisy machine treats them alike.

A case is a function that makes `n` calls. A module of this directory has a `rows()` generator, and
is listed in `run.py`; it can also be run alone with `python benches/python/run.py MODULE`.
"""

import gc
import statistics
import time
from dataclasses import dataclass

ROUNDS = 21
ROUND_SECONDS = 0.02


@dataclass
class Row:
    section: str
    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    # How many times faster than the peer this row has to be.
    must: float | None = None
    unit: str = "ns"


def _seconds(case, calls):
    started = time.perf_counter()
    case(calls)
    return time.perf_counter() - started


def _calls_a_round(case):
    calls = 8
    case(calls)
    while _seconds(case, calls) < ROUND_SECONDS:
        calls *= 2
    return calls


def samples(*cases):
    """Each case's nanoseconds a call, in each round."""
    gc.collect()
    sized = [(case, _calls_a_round(case)) for case in cases]
    rounds = [[_seconds(case, n) / n * 1e9 for case, n in sized] for _ in range(ROUNDS)]
    return list(zip(*rounds, strict=True))


def medians(*cases):
    """Each case's median nanoseconds a call."""
    return [statistics.median(times) for times in samples(*cases)]


def added(bare, *cases):
    """The median nanoseconds that each case takes beyond `bare` in the same round."""
    base, *rest = samples(bare, *cases)
    return [statistics.median(t - b for t, b in zip(times, base, strict=True)) for times in rest]
