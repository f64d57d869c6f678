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
        self.seconds = 0.0
        self.queue_seconds = 0.0  # This and the next are known only on the callee.
        self.run_seconds = 0.0
        self.buckets = [0] * (48 * _STEPS)
        self.usual_run = math.inf  # A moving average of how long a call holds its thread.

    def count(self, seconds: float, bytes_in: int, bytes_out: int, has_failed: bool) -> None:
        micros = max(seconds * 1e6, 0.0)
        self.buckets[int(math.log(micros + 1.0) / math.log(2.0) * _STEPS)] += 1
        self.seconds += seconds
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

    def summary(self, is_served: bool) -> dict[str, Any]:
        times = {"queue_seconds": self.queue_seconds, "run_seconds": self.run_seconds} if is_served else {}
        return {
            "calls": sum(self.buckets),
            "errors": self.errors,
            "bytes_sent": self.bytes_out,
            "bytes_received": self.bytes_in,
            "seconds": self.seconds,
            **times,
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

    def of_method(self, class_name: str, label: bytes) -> CallStats:
        """With no class, as for a function or a value that was never made, it is the same as `of`."""
        return self.of(b":" + class_name.encode() + b"." + label[1:] if class_name else label)

    def summary(self, is_served: bool = False) -> dict[str, dict[str, Any]]:
        return {name: stats.summary(is_served) for name, stats in self.by_name.copy().items() if any(stats.buckets)}
