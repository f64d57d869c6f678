"""One thread of the executor, and the tasks that it runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from farcall.backends.wakeup import Wakeup
from farcall.rpc.protocol.frames import MAX_DEPTH

from . import waits
from .waits import ThreadState


class Task:
    def __init__(self, action: Callable[[Any], object], argument: object) -> None:
        self.action = action
        self.argument = argument

    def release(self) -> None:
        """Either may hold the last reference to a user's object, whose destructor may block."""
        self.action = _do_nothing
        self.argument = None


def _do_nothing(_: object) -> None:
    pass


class PoolThread(ThreadState):
    def __init__(
        self,
        work: Callable[[PoolThread], None],
        before_waiting: Callable[[PoolThread, bool], None],
        after_waiting: Callable[[PoolThread], None] | None,
    ) -> None:
        super().__init__()
        self.depth = MAX_DEPTH
        self.thread = threading.Thread(target=work, args=(self,), name="farcall-pool", daemon=True)
        self._before_waiting = before_waiting
        self._after_waiting = after_waiting
        self._cpu_clock = time.CLOCK_PROCESS_CPUTIME_ID
        self.wakeup = Wakeup()
        self.task: Task | None = None
        self.has_default_modes = True  # False if that is not certain.
        self.since = time.monotonic()  # When it was woken, or began its task.

    def attach(self) -> None:
        super().attach()
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self.ident)

    def cpu_time(self) -> float:
        try:
            return time.clock_gettime(self._cpu_clock)
        except OSError:  # The thread has ended.
            return 0.0

    def may_wait(self) -> bool:
        return self.task is not None and super().may_wait()

    def is_in_task(self) -> bool:
        return self.task is not None

    def before_waiting(self, keep_place: bool = False) -> None:
        self._before_waiting(self, keep_place)

    def after_waiting(self) -> None:
        if self._after_waiting is not None and self.waiting_on is None and self.may_wait():
            self._after_waiting(self)

    def has_own_call_open(self) -> bool:
        """Whether its task has made a call, or left a callback, that has yet to finish."""
        subject = self.waiting_on
        if subject is not None and subject.is_call():
            return True
        return any(began >= self.since for began in self.pending.copy().values())

    def waits_for_value(self) -> bool:
        subject = self.waiting_on
        return subject is not None and any(each.is_value() for each in waits.reach([subject]))

    def waits_for_call(self) -> bool:
        subject = self.waiting_on
        return subject is not None and any(each.is_call() for each in waits.reach([subject]))
