"""Counts of calls, in bounded memory."""

from __future__ import annotations

import math
from typing import Any, Final

from farcall.rpc.codec import names

MAX_FUNCTIONS: Final = 256
_OTHER: Final = "(other)"
_STEPS: Final = 4  # Buckets for each doubling of the latency.


class CallStats:
    """`state_lock` guards the counts."""

    def __init__(self) -> None:
        self.errors = 0
        self.bytes_in = 0
        self.bytes_out = 0
        self.buckets = [0] * (48 * _STEPS)
        self.usual_run = math.inf  # A moving average of how long a call holds its thread.

    def count(self, seconds: float, bytes_in: int, bytes_out: int, has_failed: bool) -> None:
        micros = max(seconds * 1e6, 0.0)
        self.buckets[int(math.log(micros + 1.0) / math.log(2.0) * _STEPS)] += 1
        self.bytes_in += bytes_in
        self.bytes_out += bytes_out
        if has_failed:
            self.errors += 1

    def note_run(self, seconds: float) -> None:
        self.usual_run = seconds if self.usual_run == math.inf else (3 * self.usual_run + seconds) / 4

    def _percentile(self, share: float) -> float:
        rank = share * sum(self.buckets)
        for index, count in enumerate(self.buckets):
            rank -= count
            if count and rank <= 0:
                return (math.pow(2.0, (index + 0.5) / _STEPS) - 1) / 1e6
        return 0.0

    def summary(self) -> dict[str, Any]:
        return {
            "calls": sum(self.buckets),
            "errors": self.errors,
            "bytes_sent": self.bytes_out,
            "bytes_received": self.bytes_in,
            "p50": self._percentile(0.5),
            "p90": self._percentile(0.9),
            "p99": self._percentile(0.99),
        }


class StatsByFunction:
    """Labels that differ only in their version count as one function."""

    def __init__(self) -> None:
        self.by_name: dict[str, CallStats] = {}
        self._by_label: dict[bytes, CallStats] = {}

    def of(self, label: bytes) -> CallStats:
        stats = self._by_label.get(label)
        if stats is not None:
            return stats
        name = names.display(label)
        if name not in self.by_name and len(self.by_name) >= MAX_FUNCTIONS:
            name = _OTHER
        stats = self.by_name.setdefault(name, CallStats())
        if len(self._by_label) > 4 * MAX_FUNCTIONS:
            self._by_label.clear()
        self._by_label[label] = stats
        return stats

    def summary(self) -> dict[str, dict[str, Any]]:
        return {name: stats.summary() for name, stats in self.by_name.copy().items()}
