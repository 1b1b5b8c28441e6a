"""From what an operator types to a store and its limits. Nothing here makes either."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from tidegate import Limiter, Policy
from tidegate._native import _declared, _stores


class Target(NamedTuple):
    """A limit that is in a store."""

    uri: str
    name: str
    policies: list[Policy]

    @property
    def id(self) -> str:
        """Short and easy to type, and tells apart limits that share a name."""
        return hashlib.sha256(f"{self.policies}{self.name}".encode()).hexdigest()[:8]

    def open(self) -> Limiter:
        return Limiter(self.policies, storage_uri=self.uri, name=self.name, on_store_error="raise")


def written_uri(store: str) -> str | None:
    """The URI, if the store is given as one or as a variable that holds one."""
    store = store.strip()
    if store.lower().startswith("env:"):
        if "://" not in (uri := os.environ.get(store[4:], "")):
            raise ValueError(f"the environment variable {store[4:]!r} holds no URI")
        return uri
    return store if "://" in store else None


def find_store(store: str) -> str:
    if uri := written_uri(store):
        return uri
    word = store.strip()
    found = [
        uri
        for uri, _, automatic in _stores()
        if uri == f"shm://{word.lower()}" or (automatic and word in map(str, automatic))
    ]
    if len(found) > 1:
        raise ValueError(f"several stores match {word!r}; give one of {', '.join(found)}")
    if not found:
        # It may be a Redis address with a password and no scheme.
        shown = "such store" if "@" in word else f"store {word!r}"
        raise ValueError(f"this user has no {shown} on this host; see `tidegate list`")
    return found[0]


def find_limits(uri: str, limit: str | None) -> list[Target]:
    """The limits with this name or id or, with none, all of them."""
    targets = [Target(uri, name, policies) for name, policies in _declared(uri)]
    if limit is None:
        return targets
    found = [it for it in targets if it.id == limit.strip().lower() or it.name == limit]
    if not found:
        raise ValueError(f"the store has no limit {limit!r}; see `tidegate list STORE`")
    return found


def find_limit(store: str, limit: str) -> Target:
    found = find_limits(find_store(store), limit)
    if len(found) > 1:
        choices = ", ".join(f"{it.id} for {it.policies}" for it in found)
        raise ValueError(f"several limits are named {limit!r}; give an id: {choices}")
    return found[0]
