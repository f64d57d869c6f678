"""Tells when queued calls have stopped moving, and which of them could set the rest going."""

from __future__ import annotations

import time

from farcall.rpc import timing

from .pool_thread import PoolThread, Task
from .thread_limit import Usage
from .waits import Waitable


class Stall:
    """The time for which calls have been queued and none has finished."""

    def __init__(self, now: float, running: list[PoolThread]) -> None:
        self.began = now
        self._hopeless_since: dict[int, float] = {}  # By the task's id.
        self.begin_period(now, running)

    def begin_period(self, now: float, running: list[PoolThread]) -> None:
        self._period_began = now
        self._cpu_before = time.process_time()
        self.usage = Usage(running)

    def is_due(self, now: float, is_brief: bool) -> bool:
        """A period lasts for `STALL`. While the process computes it lasts for `LONG_STALL`, unless `is_brief`."""
        waited = now - self._period_began
        is_computing = not is_brief and time.process_time() - self._cpu_before > waited / 2
        return waited >= (timing.LONG_STALL if is_computing else timing.STALL)

    def gives_up_on(self, task: Task, has_hope: bool, now: float) -> bool:
        """One look proves nothing, since threads whose waits have just ended look like threads that are stuck."""
        since = self._hopeless_since.pop(id(task), now)
        if not has_hope and now - since < timing.LONG_STALL:
            self._hopeless_since[id(task)] = since
            return False
        return not has_hope


class Triage:
    """Judges queued tasks when threads are short, by what the busy ones wait for."""

    def __init__(self, busy: list[PoolThread], waiting_for_values: list[PoolThread]) -> None:
        tasks = [thread.task for thread in waiting_for_values]
        self._waiting_functions = {_likeness(task) for task in tasks if task is not None}
        self._any_waits_for_call = any(map(PoolThread.waits_for_call, busy))

    def may_help(self, task: Task) -> bool:
        """A call of a function that is waiting for a value already would probably only wait too."""
        return _is_awaited(task) or _likeness(task) not in self._waiting_functions

    def may_wait(self, task: Task, is_nested: bool) -> bool:
        """Whether some thread will come free without it. One that waits for a call will, once nested ones end."""
        if is_nested:
            return bool(self._waiting_functions) and not self.may_help(task)
        return (bool(self._waiting_functions) or self._any_waits_for_call) and not _is_awaited(task)


def _is_awaited(task: Task) -> bool:
    return isinstance(task.argument, Waitable) and task.argument.is_heeded()


def _likeness(task: Task) -> object:
    argument = task.argument  # Read once, since a task that ends lets go of it.
    return argument.likeness() if isinstance(argument, Waitable) else None
