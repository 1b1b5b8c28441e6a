"""Metrics for prometheus_client. Any one worker reports the figures of all that share its store.

from prometheus_client import REGISTRY
from tidegate.prometheus import Collector

REGISTRY.register(Collector(limiter))
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tidegate._catalog import Catalog
from tidegate._errors import StoreError
from tidegate._native import Limiter, Stats, _store_id

__all__ = ["Collector"]

# Each is an attribute of `Stats`.
_COUNTERS = {
    "allowed": "Calls admitted, at once or after waiting.",
    "refused": "Calls refused, and waits that failed.",
    "waited": "Calls admitted only after waiting.",
    "wait_seconds": "Time that admitted calls spent waiting.",
    "overflowed": "Decisions on a shared overflow budget, for lack of memory.",
    "degraded": "Decisions made without Redis, because it had failed.",
}


@runtime_checkable
class _WebLimiter(Protocol):
    @property
    def storage_uri(self) -> str | None: ...
    def limiters(self) -> Sequence[Limiter]: ...


class Collector(registry.Collector):
    """Reports each limit of its sources: limiters, Flask or FastAPI limiters, or stores' URIs.

    Give all sources to one collector. The labels are `limit` (the name) and `policy`, never keys.
    """

    def __init__(self, *sources: Limiter | _WebLimiter | str) -> None:
        if not sources:
            raise TypeError("Collector needs at least one limiter or store URI")
        for source in sources:
            if not isinstance(source, Limiter | str | _WebLimiter):
                raise TypeError(f"a source is a limiter or a URI, not {type(source).__name__}")
            if isinstance(source, str) and not _is_shared(source):
                raise ValueError("a store's URI must be that of a shared one, such as shm://my-app")
        self._sources = sources
        self._catalogs: dict[str, Catalog] = {}
        self._failing = False

    def describe(self) -> Iterator[Metric]:
        """The metrics' names, which registering learns without opening any store."""
        return _metrics({}, failures=0)

    def collect(self) -> Iterator[Metric]:
        """The figures as they are now. What cannot be read is left out, and counted."""
        failures: list[Exception] = []
        series: dict[tuple[str, str], dict[str, Stats]] = {}
        for limiter in self._limiters(failures):
            labels = limiter.name or "", "; ".join(map(repr, limiter.policies))
            by_store, store = series.setdefault(labels, {}), _store_id(limiter)
            try:
                if store not in by_store:
                    by_store[store] = limiter.stats()
            except StoreError as error:
                failures.append(error)
        if failures and not self._failing:
            logging.getLogger("tidegate").warning("some metrics are missing: %s", failures[0])
        self._failing = bool(failures)
        return _metrics(series, len(failures))

    def _limiters(self, failures: list[Exception]) -> Iterator[Limiter]:
        """The app's own come first, since only they know what has not reached Redis."""
        uris: list[str | None] = []
        for source in self._sources:
            if isinstance(source, Limiter):
                yield source
            elif isinstance(source, str):
                uris.append(source)
            else:
                yield from source.limiters()
                uris.append(source.storage_uri)
        for uri in dict.fromkeys(uri for uri in uris if uri and _is_shared(uri)):
            try:
                yield from self._catalogs.setdefault(uri, Catalog(uri)).limiters()
            except (StoreError, ValueError) as error:
                failures.append(error)


def _is_shared(uri: str) -> bool:
    return "://" in uri and not uri.strip().lower().startswith("memory:")


def _metrics(series: dict[tuple[str, str], dict[str, Stats]], failures: int) -> Iterator[Metric]:
    """Limits in different stores that have the same labels are added up."""
    for name, meaning in _COUNTERS.items():
        counter = CounterMetricFamily(f"tidegate_{name}", meaning, labels=["limit", "policy"])
        for labels, by_store in series.items():
            if by_store:
                counter.add_metric(labels, sum(getattr(it, name) for it in by_store.values()))
        yield counter
    yield GaugeMetricFamily(
        "tidegate_unreadable", "Stores and limits that this scrape could not read.", failures
    )
