"""A pool's tasks."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from farcall.rpc import hooks

_UNCHANGING = frozenset([int, float, bool, str, bytes, type(None)])


class PoolTask:
    """A call that may have to wait, and so keeps its arguments as they were when it was made."""

    __slots__ = ("_call", "_copy", "losses")

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        self.losses = 0  # How many workers have died with it.
        self._call: Any = None
        self._copy: hooks.Handover[Any] | None = None
        is_named = type(fn) in (FunctionType, BuiltinFunctionType) and "<" not in fn.__qualname__
        if is_named and not kwargs and _UNCHANGING.issuperset(map(type, args)):
            self._call = (fn, args, None)
        else:
            self._copy = hooks.Handover(hooks.copy_of((fn, args, kwargs), "a task for the pool"))

    def call(self) -> Any:
        """The function, its arguments and its keywords."""
        return self._call if self._copy is None else self._copy.take()

    def begin(self) -> bool:
        """Called before each attempt. Returns False if the task has been cancelled."""
        raise NotImplementedError

    def end(self, result: object, error: BaseException | None) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """It has been taken out of the queue."""
        if self.begin():
            self.end(None, concurrent.futures.CancelledError())


class SubmittedTask(PoolTask):
    __slots__ = ("_has_begun", "future")

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(fn, args, kwargs)
        self.future: concurrent.futures.Future[Any] = concurrent.futures.Future()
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
        self._call = None
        self._copy = None
        self.result = result
        self.error = error
        self.has_ended = True
        self._on_end()
