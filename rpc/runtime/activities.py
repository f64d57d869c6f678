"""User code that is under way on a thread or in an asyncio task, and what it is waiting on."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any

import torch

from . import waits
from .waits import ThreadState, Waitable

# Waits that never pass through farcall. They are recognised by their very code objects, on top of a thread's stack.
_TORCH_WAIT_ALL = torch.futures.wait_all.__code__
_JOINS = [
    threading.Thread.join.__code__,
    getattr(threading.Thread, "_wait_for_tstate_lock", threading.Thread.join).__code__,  # Up to Python 3.12.
]
_UNSEEN_WAITS = [torch.futures.Future.wait.__code__, threading.Condition.wait.__code__, *_JOINS]

# These wait on a private future, and only their frames say which tasks that stands for.
_WAIT_FOR = asyncio.wait_for.__code__
_WAIT = asyncio.wait.__code__
_TASK_GROUP_EXIT = asyncio.TaskGroup.__aexit__.__code__


class Watched:
    """A future that shows its place in the graph of waits."""

    @property
    def _notifier(self) -> waits.Notifier:
        raise NotImplementedError


class OnThread(Waitable):
    def __init__(self, strand: ThreadState, since: float) -> None:
        self.thread, self.since = strand, since

    def describe(self) -> str:
        return "a function on another thread"

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        strand = _last_joined_by(self.thread)
        if (subject := strand.waiting_on) is not None:
            return (subject,)
        if (frame := sys._current_frames().get(strand.ident)) is None:
            return ()
        if frame.f_code is _TORCH_WAIT_ALL:
            return [each._notifier for each in list(frame.f_locals["futures"]) if isinstance(each, Watched)]
        if guess and frame.f_code in _UNSEEN_WAITS:  # A callback or another thread may be meant to end this wait.
            errands = self.thread.pending | strand.pending
            return [each for each, began in errands.items() if began >= self.since and each.is_heeded()]
        return ()


def _last_joined_by(strand: ThreadState) -> ThreadState:
    """A thread that joins another with no timeout waits for whatever that one does."""
    passed = set()
    while strand.waiting_on is None and strand not in passed:
        passed.add(strand)
        frame = sys._current_frames().get(strand.ident)
        if frame is None or frame.f_code not in _JOINS:
            break
        arguments = frame.f_locals
        if arguments.get("timeout") not in (None, -1) or not arguments.get("block", True):
            break
        ident = getattr(arguments.get("self"), "ident", None)
        strand = next((each for each in waits.thread_states() if each.ident == ident), strand)
    return strand


class InTask(Waitable):
    """A coroutine, with the tasks that it starts."""

    def __init__(self) -> None:
        self.task: Any = None
        self._strand: ThreadState | None = None
        self.awaits: dict[object, tuple[Waitable, Any]] = {}  # By the asyncio future that stands in: what, and who.

    def begin(self) -> None:
        """Call in the task. `enclosing` must be set to include this."""
        self.task, self._strand = asyncio.current_task(), waits.this_thread()

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        awaits, task = self.awaits.copy(), self.task
        if task is None or self._strand is None:
            return ()
        if getattr(task.get_coro(), "cr_running", False):
            return OnThread(self._strand, monotonic()).blockers(False)
        if guess:  # A task that has a callback may be what ends the wait, as it is for an `asyncio.Event`.
            return [subject for subject, waiter in awaits.values() if waiter is task or waiter._callbacks]
        return [awaits[each][0] for each in _awaited_by(task) if each in awaits]


def _awaited_by(task: object) -> Iterator[object]:
    """The futures that a task cannot go on without, through other tasks and asyncio's ways to wait for them."""
    pending, seen = [task], {task}
    for future in pending:
        yield future
        for each in (getattr(future, "_fut_waiter", None), *getattr(future, "_children", ()), *_joined_by(future)):
            if each is not None and each not in seen:
                seen.add(each)
                pending.append(each)


def _joined_by(task: object) -> list[object]:
    """The futures for which a task is suspended in `wait_for`, in `wait` or at the end of a task group."""
    coroutine = task.get_coro() if isinstance(task, asyncio.Task) else None
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code is _WAIT_FOR:
            awaited = frame.f_locals.get("fut")
            if asyncio.isfuture(awaited):  # From Python 3.12 a coroutine is awaited in place.
                return [awaited]
        elif frame.f_code is _WAIT:
            return _needed_by_wait(frame.f_locals)
        elif frame.f_code is _TASK_GROUP_EXIT:
            return list(getattr(frame.f_locals.get("self"), "_tasks", ()))
        coroutine = getattr(coroutine, "cr_await", None)
    return []


def _needed_by_wait(arguments: Mapping[str, Any]) -> list[object]:
    """Nothing is needed if the wait can end well without it, by a timeout or by another future."""
    futures = list(arguments.get("fs", ()))
    if arguments.get("timeout") is not None:
        return []
    if arguments.get("return_when") == asyncio.FIRST_COMPLETED and len(futures) > 1:
        return []
    return futures


enclosing: ContextVar[tuple[InTask, ...]] = ContextVar("farcall_enclosing", default=())
