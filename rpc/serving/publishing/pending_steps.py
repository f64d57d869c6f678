"""The shards that wait for those of the other publishers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingSteps(Generic[T]):
    """A publisher that runs ahead has at most two here: the one that the others will reach first, and its newest."""

    def __init__(self, publishers: int) -> None:
        self._publishers = publishers
        self._by_worker: dict[int, dict[int, T]] = {}  # Each by step, oldest first.
        self._last_steps: dict[int, int] = {}
        self._gone_back: set[int] = set()  # The workers that have gone back to an earlier step since the last version.

    def __iter__(self) -> Iterator[T]:
        return (shards for steps in self._by_worker.values() for shards in steps.values())

    def clear(self) -> None:
        self._by_worker = {}
        self._last_steps = {}

    def keep_oldest(self, worker: int) -> bool:
        """Drop the worker's other steps. Returns whether it has one."""
        steps = self._by_worker.get(worker, {})
        for step in list(steps)[1:]:
            del steps[step]
        return bool(steps)

    def add(self, worker: int, step: int, shards: T) -> list[T] | None:
        """Returns the shards of all publishers if that has completed the step."""
        if step <= self._last_steps.get(worker, -math.inf) and not self._is_repeat(worker, step):
            self._go_back(worker)
        self._last_steps[worker] = step
        self._by_worker.setdefault(worker, {})[step] = shards
        of_step = [steps[step] for steps in self._by_worker.values() if step in steps]
        self._discard({each for steps in self._by_worker.values() for each in steps if self._was_skipped(each)})
        if len(of_step) < self._publishers:
            return None
        self._discard({each for steps in self._by_worker.values() for each in steps if each <= step})
        self._gone_back.clear()
        return of_step

    def _is_repeat(self, worker: int, step: int) -> bool:
        """Only a pending step counts. One that is already a version is taken for a resume, which is the safe guess."""
        return step == self._last_steps[worker] and step in self._by_worker.get(worker, {})

    def _go_back(self, worker: int) -> None:
        """It has resumed from a checkpoint. What was published before that must not be joined with what follows."""
        self._by_worker = {each: steps for each, steps in self._by_worker.items() if each in self._gone_back - {worker}}
        self._gone_back.add(worker)

    def _discard(self, ended: set[int]) -> None:
        for worker, steps in list(self._by_worker.items()):
            self._by_worker[worker] = {step: shards for step, shards in steps.items() if step not in ended}
            if not self._by_worker[worker]:
                del self._by_worker[worker]

    def describe(self) -> str:
        """For a reader that has waited in vain."""
        counts = Counter(step for steps in self._by_worker.values() for step in steps)
        return " ".join(f"Step {step} has {count} of {self._publishers} publishers." for step, count in counts.items())

    def _was_skipped(self, step: int) -> bool:
        return any(step not in steps and max(steps) > step for steps in self._by_worker.values())
