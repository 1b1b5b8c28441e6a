"""The exceptions, beside the ValueError and TypeError of bad arguments."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate._native import Decision


class RateLimited(Exception):
    """A wait would outlast its timeout, or could never end. Nothing was spent."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision
        self.retry_after = decision.retry_after

    def __str__(self) -> str:
        if self.retry_after == math.inf:
            return "rate limit exceeded: this cost can never fit"
        return f"rate limit exceeded: retry after {self.retry_after:.3f} s"


class StoreError(OSError):
    """A store could not be opened or did not answer."""
