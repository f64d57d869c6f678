"""The iterator of `Pool.map`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.serving.steps import left_until, to_count

from .tasks import MappedTask, PoolTask

_MOST_QUEUED = 128  # For each task that the workers can run at once.
_MOST_AHEAD = 1024  # Likewise, with those that are done and wait for an earlier one to be yielded.


class TaskQueue(NamedTuple):
    """What a map needs of its pool."""

    add: Callable[[PoolTask], None]
    length: Callable[[], int]
    room: int  # How many tasks can run at once.


class OrderedMap:
    """Keeps the pool's queue from running empty, and reads no more input than that takes.

    A slow task does not hold up the later ones, though their results wait for it.
    """

    def __init__(self, queue: TaskQueue, fn: object, inputs: Iterator[tuple[Any, ...]], most_ahead: int | None) -> None:
        self._queue = queue
        self._fn = fn
        self._inputs: Iterator[tuple[Any, ...]] | None = inputs
        self._depth = 2 * queue.room  # How many to keep queued. It grows while they are used up quickly.
        self._read_at = monotonic()
        self._is_quick = False
        self._most_ahead = _MOST_AHEAD * queue.room
        if most_ahead is not None:
            self._most_ahead = to_count(most_ahead, "`buffersize` is a number of tasks from 1, not {!r}.", least=1)
        self._ahead: deque[MappedTask] = deque()
        self._input_error: Exception | None = None
        self._changed = hooks.Signal("the next result of a pool's map")
        self._read()

    def _is_queue_low(self) -> bool:
        return self._queue.length() <= self._depth // 2

    def _wants_input(self) -> bool:
        if self._inputs is None or len(self._ahead) >= self._most_ahead:
            return False
        return not self._ahead or self._is_queue_low()

    def _read(self) -> None:
        """An error in the input is raised in its place in the order, so that no earlier result is lost."""
        assert self._inputs is not None
        count = min(max(self._depth - self._queue.length(), 1), self._most_ahead - len(self._ahead))
        wanted = len(self._ahead) + count
        try:
            for args in itertools.islice(self._inputs, count):
                task = MappedTask(self._fn, args, self._on_task_end)
                self._queue.add(task)
                self._ahead.append(task)
        except Exception as error:
            if hooks.is_interruption(error):
                raise
            self._input_error = error
        if len(self._ahead) < wanted:
            self._inputs = None
        self._read_at = monotonic()

    def _on_task_end(self) -> None:
        """Waking the reader costs more than a quick task does, so it takes the results of those in batches."""
        if not self._is_quick or self._is_queue_low():
            self._changed.notify()

    def _can_go_on(self) -> bool:
        return self._ahead[0].has_ended or self._wants_input()

    def _wait(self, deadline: float) -> None:
        if monotonic() >= deadline:
            raise RpcTimeoutError("The pool's map has not ended in time. Pass a larger `timeout`.")
        until = min(deadline, monotonic() + timing.TICK) if self._is_quick else deadline
        if not self._changed.wait_until(self._can_go_on, left_until(until)):
            self._is_quick = False

    def results(self, deadline: float) -> Iterator[Any]:
        try:
            while self._ahead or self._inputs is not None:
                if self._wants_input():
                    self._is_quick = monotonic() - self._read_at < timing.QUICK_FUNCTION * self._depth
                    if self._is_quick:
                        self._depth = min(2 * self._depth, _MOST_QUEUED * self._queue.room)
                    self._read()
                elif self._ahead[0].has_ended:
                    task = self._ahead.popleft()
                    if task.error is not None:
                        raise task.error
                    yield task.result
                else:
                    self._wait(deadline)
            if self._input_error is not None:
                raise self._input_error
        finally:
            for task in self._ahead:
                task.is_wanted = False
