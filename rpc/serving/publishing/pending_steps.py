"""The shards that wait for those of the other publishers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingSteps(Generic[T]):
    """A publisher that runs ahead has at most two here: the one that the others will reach first, and its newest."""

    def __init__(self, publishers: int) -> None:
        self._publishers = publishers
        self._by_worker: dict[int, dict[int, T]] = {}  # Each by step, oldest first.

    def __iter__(self) -> Iterator[T]:
        return (shards for steps in self._by_worker.values() for shards in steps.values())

    def clear(self) -> None:
        self._by_worker = {}

    def make_room(self, worker: int) -> int:
        """Returns how many steps the worker still has here."""
        steps = self._by_worker.get(worker, {})
        for step in list(steps)[1:]:
            del steps[step]
        return len(steps)

    def add(self, worker: int, step: int, shards: T) -> list[T] | None:
        """Returns the shards of all publishers if that has completed the step."""
        # Any later step of this worker's is from before it went back to a checkpoint.
        earlier = {each: kept for each, kept in self._by_worker.get(worker, {}).items() if each < step}
        self._by_worker[worker] = earlier | {step: shards}
        of_step = [steps[step] for steps in self._by_worker.values() if step in steps]
        is_complete = len(of_step) == self._publishers
        ended = {each for steps in self._by_worker.values() for each in steps if self._was_skipped(each)}
        if is_complete:
            ended |= {each for steps in self._by_worker.values() for each in steps if each <= step}
        for each_worker, steps in list(self._by_worker.items()):
            self._by_worker[each_worker] = {each: kept for each, kept in steps.items() if each not in ended}
            if not self._by_worker[each_worker]:
                del self._by_worker[each_worker]
        return of_step if is_complete else None

    def _was_skipped(self, step: int) -> bool:
        return any(step not in steps and max(steps) > step for steps in self._by_worker.values())
