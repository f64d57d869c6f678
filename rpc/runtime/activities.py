"""Users' code that is under way on a thread or in an asyncio task, and what it is waiting on.

The waits of `threading` and `torch.futures` never pass through farcall. So that the search for cycles can follow them,
importing this module wraps them. A wrapper records what its thread waits on, and changes nothing about the wait.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

import torch

from farcall.rpc import torch_private

from .compiling import hidden_from_dynamo
from .waits import Notifier, ThreadState, Waitable, this_thread, thread_states


class Watched:
    """A future that shows its place in the graph of waits."""

    @property
    def _notifier(self) -> Notifier:
        raise NotImplementedError


class _Collected(torch.futures.Future[Any]):
    """What torch's `collect_all` returns, and its `wait_all` waits on, if some of the futures are farcall's."""

    def __init__(self, torchs: Any, parts: list[Watched]) -> None:
        super().__init__()
        self._finished = Notifier("a list of futures", [each._notifier for each in parts])
        self.add_done_callback(functools.partial(_notify, self._finished))
        # Whoever reads the result goes through torch's own future, which raises errors and orders CUDA streams.
        torch_private.set_unwrap_function(self, lambda _: torchs.wait())

    def finish(self, futures: list[Any], _: object) -> None:
        self.set_result(futures)

    @hidden_from_dynamo
    def wait(self) -> Any:
        """This is one of farcall's waits, so it obeys Ctrl-C and the limit on threads."""
        self._finished.wait_until(self.done)
        return super().wait()


def _notify(notifier: Notifier, _: object) -> None:
    notifier.notify_for_good()


def _collect_all(futures: list[Any]) -> Any:
    torchs = torch_private.collect_all(futures)
    parts = [each for each in futures if isinstance(each, Watched)]
    if not parts:
        return torchs
    collected = _Collected(torchs, parts)
    torchs.add_done_callback(functools.partial(collected.finish, list(futures)))
    return collected


class _OutsideWait(NamedTuple):
    subject: object  # A thread, a condition or one of torch's futures.
    has_timeout: bool


_outside_waits: dict[ThreadState, _OutsideWait] = {}


def _record_waits_in(cls: type, name: str) -> None:
    wait = getattr(cls, name)

    @hidden_from_dynamo
    @functools.wraps(wait)
    def recorded_wait(subject: object, *args: Any, **kwargs: Any) -> Any:
        thread = this_thread()
        timeout = args[0] if args else kwargs.get("timeout")
        try:
            _outside_waits[thread] = _OutsideWait(subject, timeout is not None)
            return wait(subject, *args, **kwargs)
        finally:
            _outside_waits.pop(thread, None)

    setattr(cls, name, recorded_wait)


_record_waits_in(threading.Thread, "join")
_record_waits_in(threading.Condition, "wait")  # Events, queues, semaphores and barriers all wait here.
_record_waits_in(torch.futures.Future, "wait")
torch_private.replace_collect_all(_collect_all)


class OnThread(Waitable):
    """The function that a thread has been running since a given time."""

    def __init__(self, thread: ThreadState, since: float) -> None:
        self.thread = thread
        self.since = since

    def describe(self) -> str:
        return "a function on another thread"

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        thread = _follow_joins(self.thread)
        subject = thread.waiting_on
        if subject is not None:
            return (subject,)
        if not guess or thread not in _outside_waits:
            return ()
        # The callback of one of the function's calls, or a thread that waits for one, may be meant to end this wait.
        pending = self.thread.pending | thread.pending
        return [each for each, began in pending.items() if began >= self.since and each.is_heeded()]


def _follow_joins(thread: ThreadState) -> ThreadState:
    """A thread that joins another with no timeout waits for whatever that one does."""
    passed = set()
    while thread.waiting_on is None and thread not in passed:
        passed.add(thread)
        wait = _outside_waits.get(thread)
        if wait is not None and isinstance(wait.subject, threading.Thread) and not wait.has_timeout:
            ident = wait.subject.ident
            thread = next((each for each in thread_states() if each.ident == ident), thread)
    return thread


class InTask(Waitable):
    """A coroutine, with the tasks that it starts."""

    def __init__(self) -> None:
        self.task: Any = None
        self._thread: ThreadState | None = None
        self.awaits: dict[object, Waitable] = {}  # farcall's futures, by the asyncio futures that stand in for them.

    def begin(self) -> None:
        """Call this in the task."""
        self.task = asyncio.current_task()
        self._thread = this_thread()
        enclosing.set((*enclosing.get(), self))

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        task = self.task
        if task is None or self._thread is None:
            return ()
        if getattr(task.get_coro(), "cr_running", False):
            return OnThread(self._thread, monotonic()).blockers(False)
        return [subject for stand_in, subject in self.awaits.copy().items() if _holds_up(stand_in, task, guess)]


enclosing: ContextVar[tuple[InTask, ...]] = ContextVar("farcall_enclosing", default=())


def _holds_up(future: Any, task: object, guess: bool) -> bool:
    """Whether the task cannot go on before the future ends. asyncio's callbacks say who waits for what."""
    held_up = [future]
    for each in held_up:
        for callback, _ in each._callbacks or ():
            if guess and each is not future:  # Any task's callback may be what ends the wait, as for an `Event`.
                return True
            dependent = _future_that_needs(callback)
            if dependent is task:
                return True
            if dependent is not None and dependent not in held_up:
                held_up.append(dependent)
    return False


def _future_that_needs(callback: Any) -> object:
    """The task or future that cannot end well before this callback of asyncio's has run. None for other callbacks."""
    name = getattr(callback, "__qualname__", "")
    if name.endswith("wakeup") and isinstance(getattr(callback, "__self__", None), asyncio.Task):
        return callback.__self__
    if name == "TaskGroup._on_task_done":
        return callback.__self__._on_completed_fut
    if name == "gather.<locals>._done_callback":
        return _captured_by(callback, "outer")
    if name == "_wait.<locals>._on_completion":
        needs_all = _captured_by(callback, "return_when") != asyncio.FIRST_COMPLETED
        is_needed = needs_all or _captured_by(callback, "counter") == 1
        has_timeout = _captured_by(callback, "timeout_handle") is not None
        return _captured_by(callback, "waiter") if is_needed and not has_timeout else None
    if isinstance(callback, functools.partial) and callback.func is vars(asyncio.tasks).get("_release_waiter"):
        return callback.args[0]  # This is `wait_for`, which from Python 3.12 awaits in place.
    return None


def _captured_by(function: Any, name: str) -> object:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return cells[name].cell_contents if name in cells else None
