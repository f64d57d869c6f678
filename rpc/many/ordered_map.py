"""The iterator of `Pool.map`."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from time import monotonic
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.serving.steps import left_until, to_count

from .tasks import MappedTask, PoolTask

# Each of these is for each task that the workers can run at once.
_FEW_QUEUED = 2
_MOST_QUEUED = 128
_MOST_AHEAD = 1024  # With those that are done, and wait for an earlier one to be yielded.


class TaskQueue(NamedTuple):
    """What a map needs of its pool."""

    add: Callable[[PoolTask], None]
    length: Callable[[], int]
    is_cancelled: Callable[[], bool]
    room: int  # How many tasks can run at once.


class OrderedMap:
    """Keeps the pool's queue from running empty, and reads no more input than that takes.

    Usually it keeps a few tasks queued, and its reader is woken whenever one ends. But waking a thread costs more than
    a very quick task does. While tasks are that quick, it keeps more queued, and is woken when half of those are gone.
    """

    def __init__(self, queue: TaskQueue, fn: object, inputs: Iterator[tuple[Any, ...]], most_ahead: int | None) -> None:
        self._queue = queue
        self._fn = fn
        self._inputs: Iterator[tuple[Any, ...]] | None = inputs
        self._reading = threading.RLock()  # A shutdown on another thread may read the rest.
        self._reader: int | None = None  # The thread that is reading an item.
        self._input_error: BaseException | None = None
        self._depth = _FEW_QUEUED * queue.room
        self._filled_at = monotonic()
        self._is_quick = False
        self._most_ahead = _MOST_AHEAD * queue.room
        if most_ahead is not None:
            self._most_ahead = to_count(most_ahead, "`buffersize` is a number of tasks from 1, not {!r}.", least=1)
        self._ahead: deque[MappedTask] = deque()
        self._changed = hooks.Signal("the next result of a pool's map")
        self._fill_queue()

    def has_input(self) -> bool:
        return self._inputs is not None

    def _read_one(self) -> None:
        """An error in the input is raised in its place in the order, so that no earlier result is lost."""
        with self._reading:
            try:
                self._reader = threading.get_ident()
                args = None if self._inputs is None else next(self._inputs, None)
                if args is None:
                    self._inputs = None
                    return
                task = MappedTask(self._fn, args, self._on_task_end)
                self._queue.add(task)
                self._ahead.append(task)  # Only now, since a task that was never queued would never end.
            except BaseException as error:
                is_of_input = isinstance(error, Exception) and not hooks.is_interruption(error)
                # An interruption may have cost an item, so the results must not go on as if it had not.
                self._input_error = error if is_of_input else CancelledError("The map was interrupted in its input.")
                self._inputs = None
                if not is_of_input:
                    raise
            finally:
                self._reader = None

    def read_the_rest(self) -> None:
        """Only as fast as the workers take it, since each task holds a copy of its arguments."""
        if self._reader == threading.get_ident():  # A signal's handler must not overtake the item that it interrupted.
            return
        while self.has_input() and not self._queue.is_cancelled():
            if self._changed.wait_until(self._is_queue_low, timing.RETURN_POLL):  # Others' tasks may fill the queue.
                self._read_one()

    def _fill_queue(self) -> None:
        """It stops early if the input is slow, since results may be waiting."""
        self._filled_at = monotonic()
        for _ in range(min(max(self._depth - self._queue.length(), 1), self._most_ahead - len(self._ahead))):
            self._read_one()
            if self._inputs is None or monotonic() - self._filled_at > timing.TICK:
                return

    def _is_queue_low(self) -> bool:
        return self._queue.length() <= self._depth // 2

    def _wants_input(self) -> bool:
        if self._inputs is None or len(self._ahead) >= self._most_ahead:
            return False
        return not self._ahead or self._is_queue_low()

    def _on_task_end(self) -> None:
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
            while self._inputs is not None or self._ahead:
                if self._wants_input():
                    self._is_quick = monotonic() - self._filled_at < timing.QUICK_FUNCTION * self._depth
                    if self._is_quick:
                        self._depth = min(2 * self._depth, _MOST_QUEUED * self._queue.room)
                    self._fill_queue()
                if self._ahead and not self._ahead[0].has_ended:
                    self._wait(deadline)
                elif self._ahead:
                    task = self._ahead.popleft()
                    if task.error is not None:
                        raise task.error
                    yield task.result
            if self._input_error is not None:
                raise self._input_error
        finally:
            self._inputs = None
            for task in self._ahead.copy():
                task.is_wanted = False
