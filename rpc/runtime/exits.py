"""How threads that run users' code end: in a forked child, and when Python exits."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from time import monotonic
from typing import NoReturn

from farcall.rpc import timing

from . import waits
from .pool_thread import PoolThread

_THIS_THREADS_CHILDREN = 0x20000000 | 0x40000000  # Linux's __WNOTHREAD and __WALL.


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
    pool_threads = [each for each in waits.thread_states() if isinstance(each, PoolThread)]
    stragglers = [each.thread for each in pool_threads if each.task is not None and each.thread.is_alive()]
    for thread in stragglers:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    deadline = monotonic() + timing.EXITING_FUNCTIONS
    for thread in stragglers:
        while thread.is_alive() and monotonic() < deadline:
            before = time.process_time()
            thread.join(timing.CLOSING_FUNCTIONS)
            is_process_idle = time.process_time() - before < timing.CLOSING_FUNCTIONS / 50
            if is_process_idle and thread.is_alive():
                return
