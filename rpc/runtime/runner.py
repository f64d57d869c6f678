"""One thread of the executor, and how such threads end."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from time import monotonic
from typing import Any, NoReturn

from farcall.backends.locks import this_thread
from farcall.rpc import timing
from farcall.rpc.protocol.frames import MAX_DEPTH

from . import waits
from .waits import Strand

Task = tuple[Callable[[Any], object], Any]

_THIS_THREADS_CHILDREN = 0x20000000 | 0x40000000  # Linux's __WNOTHREAD and __WALL.


class Runner(Strand):
    depth = MAX_DEPTH

    def __init__(
        self,
        work: Callable[[Runner], None],
        before_waiting: Callable[[Runner, bool], None],
        after_waiting: Callable[[Runner], None] | None,
    ) -> None:
        super().__init__()
        self.thread = threading.Thread(target=work, args=(self,), name="farcall-runner", daemon=True)
        self._before_waiting = before_waiting
        self._after_waiting = after_waiting
        self._cpu_clock = time.CLOCK_PROCESS_CPUTIME_ID
        self.alarm = threading.Lock()
        self.alarm.acquire()
        self.task: Task | None = None
        self.has_default_modes = True  # For certain.
        self.since = monotonic()  # When it was roused, or began its task.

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
        return self.task is not None and not this_thread.is_critical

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
        return (subject is not None and subject.is_call) or max(self.errands.values(), default=0.0) >= self.since

    def waits_for_value(self) -> bool:
        subject = self.waiting_on
        return subject is not None and any(each.is_value for each in waits.reach([subject]))

    def waits_for_call(self) -> bool:
        subject = self.waiting_on
        return subject is not None and any(each.is_call for each in waits.reach([subject]))


def has_child_processes() -> bool:
    """Whether the calling thread has. One that set `PR_SET_PDEATHSIG` would be killed when the thread ends."""
    if sys.platform != "linux":
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _THIS_THREADS_CHILDREN)  # It reaps nothing.
    except OSError as error:
        return not isinstance(error, ChildProcessError)
    return True


def end_forked_child(error: BaseException | None) -> NoReturn:
    """A function has forked, and this is the child coming out of it. It ends as a script would."""
    code = int(error is not None)
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
        elif isinstance(error, SystemExit):
            print(error.code, file=sys.stderr)
        elif error is not None:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


class EndingForkedChild:
    """A block that a child, forked inside it, never leaves.

    `contextlib.contextmanager` would set attributes on the block's exception, which may refuse that.
    """

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:
            end_forked_child(error)


def stop_stragglers() -> None:
    """At exit: a thread that comes back from one of torch's operators while Python finalises aborts the process.

    So each function that still runs gets a SystemExit, and is waited for as long as it computes.
    """
    runners = [each for each in waits.strands() if isinstance(each, Runner)]
    stragglers = [each.thread for each in runners if each.task is not None and each.thread.is_alive()]
    for thread in stragglers:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    deadline = monotonic() + timing.EXITING_FUNCTIONS
    while (alive := [thread for thread in stragglers if thread.is_alive()]) and monotonic() < deadline:
        before = time.process_time()
        alive[0].join(timing.CLOSING_FUNCTIONS)
        if alive[0].is_alive() and time.process_time() - before < timing.CLOSING_FUNCTIONS / 50:
            return
