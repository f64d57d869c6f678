"""The one place that hears of a fork. Other modules say here what they need, and it runs with signals deferred.

A child has only the thread that forked. So it must not use a lock that another thread may have held, nor anything that
it shares with its parent, such as a socket or shared memory.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from .interrupts import Deferred, of_this_thread

around: list[Callable[[], AbstractContextManager[object]]] = []  # Entered before a fork, and left in both processes.
in_child: list[Callable[[], object]] = []  # Called after that, in this order.


class _ForkingThread(threading.local):
    def __init__(self) -> None:
        self.deferring = ExitStack()
        self.entered = ExitStack()


_this_thread = _ForkingThread()


def keep_for_ever(value: object) -> None:
    """Never run its destructor, which would wait for a thread that a fork has left behind, or use a failed GPU."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _before() -> None:
    _this_thread.deferring.enter_context(Deferred())
    for block in around:
        _this_thread.entered.enter_context(block())


def _after_in_parent() -> None:
    with _this_thread.deferring:
        _this_thread.entered.close()


def _after_in_child() -> None:
    with _this_thread.deferring:
        of_this_thread().pending.clear()  # Those signals were the parent's.
        _this_thread.entered.close()
        for reset in in_child:
            reset()


os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
