"""What a row is given, what it returns, and the stopwatch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from benchmarks.links import Link, Place, connect

Unit = Literal["us", "/s", "MiB", "% CPU", "threads"]


@dataclass(frozen=True)
class Series:
    """One line of the table, from one round."""

    title: str
    unit: Unit
    samples: list[float]


@dataclass
class Context:
    place: Place
    seconds: float  # How long to time each row.
    barrier: Callable[[], object]  # Returns once every caller has called it.

    @cached_property
    def link(self) -> Link:
        link = connect(self.place)
        assert link is not None
        return link


def latencies(operation: Callable[[], object], seconds: float, at_least: int = 3) -> list[float]:
    """Microseconds for each run, after a warm-up that opens connections and fills pools."""
    _repeat(operation, seconds / 5, at_least=2)
    return _repeat(operation, seconds, at_least)


def _repeat(operation: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    samples: list[float] = []
    clock = time.perf_counter
    end = clock() + seconds
    while (start := clock()) < end or len(samples) < at_least:
        operation()
        samples.append((clock() - start) * 1e6)
    return samples
