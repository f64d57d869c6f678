"""What farcall keeps for each `@serial` object. It is in a table here, so that the object's attributes are all its own.

An entry is found by the object's id, and is removed before another object can have that id.
"""

from __future__ import annotations

import gc
import inspect
import weakref
from functools import partial
from typing import Any

from farcall.backends.interrupts import CriticalSection
from farcall.rpc.runtime.fifo_lock import FifoLock
from farcall.rpc.runtime.waits import state_lock

# Marks a `__del__` that calls `forget_when_freed`. A class gets one if a weak reference alone would not do: its
# instances cannot have any, or they have a thread. The collector clears weak references before it runs destructors,
# and those still need the thread.
REPORTS_END = "_farcall_reports_end"


class SerialState:
    def __init__(self) -> None:
        self.lock = FifoLock()
        self.thread: Any = None  # An `OwnThread`, once the object has needed it.
        self.watcher: weakref.ref[object] | None = None


_states: dict[int, SerialState] = {}
_destructed: dict[int, weakref.ref[object]] = {}  # The objects whose destructor has run.


def state_of(instance: object) -> SerialState:
    key = id(instance)
    if key in _destructed:
        _forget_if_freed(key)
    state = _states.get(key)
    if state is not None:
        return state

    _sweep()
    state = SerialState()
    destructor = inspect.getattr_static(type(instance), "__del__", None)  # Its metaclass is user code.
    if not hasattr(destructor, REPORTS_END):
        state.watcher = _watcher_of(instance)
    return _states.setdefault(key, state)


def lock_of(instance: object) -> FifoLock:
    return state_of(instance).lock


def forget_when_freed(instance: object) -> None:
    """The object's destructor has run. Those of other objects in a cycle with it may still call its methods."""
    key = id(instance)
    watcher = _watcher_of(instance)
    if watcher is None:
        _states.pop(key, None)
    else:
        _destructed[key] = watcher
        if _sweep_once not in gc.callbacks:
            gc.callbacks.append(_sweep_once)


def _sweep_once(phase: str, _: object) -> None:
    """It does not stay among the collector's callbacks, since Python ignores a Ctrl-C that comes in one."""
    if phase == "stop":
        gc.callbacks[:] = [each for each in gc.callbacks if each is not _sweep_once]
        _sweep()


def _sweep() -> None:
    for key in list(_destructed):
        _forget_if_freed(key)


def _watcher_of(instance: object) -> weakref.ref[object] | None:
    """A weak reference that removes the entry. Its callback is not Python code, so no signal can interrupt it."""
    try:
        return weakref.ref(instance, partial(_states.pop, id(instance)))
    except TypeError:
        return None


def _forget_if_freed(key: int) -> None:
    """Newer Pythons may clear a weak reference that a destructor has made without calling its callback."""
    with CriticalSection(state_lock):
        watcher = _destructed.get(key)
        if watcher is not None and watcher() is None:
            _destructed.pop(key, None)
            _states.pop(key, None)
