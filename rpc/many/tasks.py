"""A pool's tasks."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Sized
from time import sleep
from typing import Any

from farcall.rpc import hooks, timing

_LONG_QUEUE = 64  # More than the quickest tasks that can end in `timing.GATHER_RESULTS`.


class PoolTask:
    """A call that may have to wait, and so keeps its arguments as they were when it was made."""

    __slots__ = ("call", "losses")

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        self.call = hooks.kept_call(fn, args, kwargs, "a task for the pool")
        self.losses: tuple[BaseException, ...] = ()  # One for each worker that has died with it.

    def begin(self) -> bool:
        """Called before each attempt. Returns False if the task has been cancelled."""
        raise NotImplementedError

    def end(self, result: object, error: BaseException | None) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """It has been taken out of the queue."""
        if self.begin():
            self.end(None, concurrent.futures.CancelledError())


class PoolFuture(concurrent.futures.Future[Any]):
    def __init__(self, queue: Sized) -> None:
        super().__init__()
        self._queue = queue

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the task, and return its result or raise its exception."""
        # A thread that reads many quick results in order would be woken for each, which costs as much as the call.
        # So it first lets a few of them end, if the workers have enough to do meanwhile.
        if timeout is None and len(self._queue) > _LONG_QUEUE and not self.done():
            sleep(timing.GATHER_RESULTS)
        try:
            return super().result(timeout)
        finally:
            del self  # Or the exception's traceback would form a cycle with this future.


class SubmittedTask(PoolTask):
    __slots__ = ("_has_begun", "future")

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], queue: Sized) -> None:
        super().__init__(fn, args, kwargs)
        self.future = PoolFuture(queue)
        self._has_begun = False

    def begin(self) -> bool:
        self._has_begun = self._has_begun or self.future.set_running_or_notify_cancel()
        return self._has_begun

    def end(self, result: object, error: BaseException | None) -> None:
        if error is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(error)

    def cancel(self) -> None:
        self.future.cancel()
        super().cancel()


class MappedTask(PoolTask):
    """It has no future, since that would cost half as much as a small call does."""

    __slots__ = ("_on_end", "error", "has_ended", "is_wanted", "result")

    def __init__(self, fn: Any, args: tuple[Any, ...], on_end: Callable[[], None]) -> None:
        super().__init__(fn, args, None)
        self._on_end = on_end
        self.is_wanted = True
        self.has_ended = False

    def begin(self) -> bool:
        return self.is_wanted

    def end(self, result: object, error: BaseException | None) -> None:
        del self.call  # The result may wait long for its turn.
        self.result = result
        self.error = error
        self.has_ended = True
        self._on_end()
