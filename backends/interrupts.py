"""Holds back Ctrl-C, and every other signal's handler, while farcall is in the middle of a step.

Python runs a signal's handler on the main thread, between any two operations, and the handler may raise or call
farcall. So that no other module has to survive that, each handler is wrapped. Inside a `Deferred` block the wrapper
only notes the signal. The handler then runs when the block ends, or in an `Allowed` block, which is how waits and
users' code are marked. An interruption is therefore an ordinary exception, from a place that can be seen in the code.

Wrapping a handler once would not do, since a notebook installs a new one before each cell, and `asyncio.run` acts on
the one that it finds. So the two functions below `signal.signal` and `signal.getsignal` are replaced, and both go on
showing the program its own handlers.

If a step is stuck, as in a destructor of the program's, a second Ctrl-C after two seconds ends it where it is. That may
leave a lock held, and so may quitting a debugger inside farcall's own code.
"""

from __future__ import annotations

import ctypes
import importlib
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from . import timing

_builtin: Final[Any] = importlib.import_module("_signal")
_set_handler: Final = _builtin.signal
_get_handler: Final = _builtin.getsignal
# The interpreter notices signals by itself, and compiled code does not. One that came before a wait would not end it.
_notice_signals: Final = ctypes.pythonapi.PyErr_CheckSignals
_SIGACTION_BYTES: Final = 256  # More than any libc's `struct sigaction`.
_MARK: Final = "_farcall_interruption"
_attributes_of: Final = vars(BaseException)["__dict__"].__get__

_handlers: Final[dict[int, Callable[[int, Any], object]]] = {}  # The program's, by signal.
_local: Final = threading.local()


class Interrupts:
    """One thread's state. Only the main thread ever has a signal pending."""

    def __init__(self) -> None:
        self.is_deferring = False
        self.is_critical = False  # See `CriticalSection`.
        self.is_waiting = False  # See `wait_unless_signalled`.
        self.signalled_at = 0.0
        self.raised: list[BaseException] | None = None  # See `Reraising`.
        self.pending: list[int | BaseException] = []  # Signals whose handlers are yet to run, and errors to raise.


def of_this_thread() -> Interrupts:
    state: Interrupts | None = getattr(_local, "state", None)
    if state is None:
        state = Interrupts()
        _local.state = state
        if _is_main_thread():
            wrap_handlers()
    return state


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Deferred:
    """A block in which no signal's handler runs, except inside an `Allowed` block."""

    def __init__(self) -> None:
        self._state = of_this_thread()
        self._was_deferring = self._state.is_deferring

    def __enter__(self) -> None:
        self._state.is_deferring = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _set_deferring(self._state, self._was_deferring)


class Allowed:
    """A block in which handlers run, and may raise. It must not produce anything that would have to be undone."""

    def __init__(self) -> None:
        self._state = of_this_thread()
        self._was_deferring = self._state.is_deferring

    def __enter__(self) -> None:
        try:
            _set_deferring(self._state, False)
        except BaseException:
            self._state.is_deferring = self._was_deferring
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._state.is_deferring = self._was_deferring


class Reraising:
    """A block that a handler's error leaves even if the code in it swallows all errors, as pickle does in places."""

    def __init__(self) -> None:
        self._state = of_this_thread()
        self._outer = self._state.raised

    def __enter__(self) -> None:
        self._state.raised = []

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        raised = self._state.raised
        self._state.raised = self._outer
        if raised and raised[-1] is not error:
            del raised[:-1]
            raise raised.pop()


class CriticalSection:
    """Holds a reentrant lock that farcall's own threads need, with signals deferred.

    The collector can still run a destructor here. That must neither wait nor send, and `is_critical` tells it so.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._state = of_this_thread()
        self._was_deferring = self._state.is_deferring
        self._was_critical = self._state.is_critical

    def __enter__(self) -> None:
        self._state.is_deferring = True
        try:
            self._lock.acquire()
        except BaseException:  # As at the limit of recursion.
            _set_deferring(self._state, self._was_deferring)
            raise
        self._state.is_critical = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        self._state.is_critical = self._was_critical
        _set_deferring(self._state, self._was_deferring)


def call_locked(lock: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Signals are deferred under the lock. They can end the wait for it, unless they were deferred already."""
    may_be_interrupted = not of_this_thread().is_deferring
    with Deferred():
        while not lock.acquire(True, timing.INTERRUPT_DELAY):
            if may_be_interrupted:
                with Allowed():
                    _notice_signals()
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        finally:
            lock.release()


def _set_deferring(state: Interrupts, is_deferring: bool) -> None:
    state.is_deferring = is_deferring
    if state.pending and not is_deferring:
        _run_pending(state)


def _run_pending(state: Interrupts) -> None:
    """Each runs even if an earlier one raises."""
    first = state.pending.pop(0) if state.pending else None
    try:
        if isinstance(first, BaseException):
            raise first
        if first is not None:
            _run_handler(first, sys._getframe())
    finally:
        first = None  # Or the error and this frame would keep each other alive.
        if state.pending:
            _run_pending(state)


def _run_handler(number: int, frame: object) -> None:
    try:
        _handlers[number](number, frame)
    except BaseException as error:
        _attributes_of(error)[_MARK] = id(error)  # A copy of the error has another id, and so does not count.
        _note_raised(error)
        raise


def _note_raised(error: BaseException) -> None:
    """A function of its own, since the error's traceback must hold no frame that holds the list."""
    raised = of_this_thread().raised
    if raised is not None:
        raised.append(error)


def is_interruption(error: BaseException) -> bool:
    """Whether the error is meant for this thread's program, and not the fault of the code that it came out of."""
    if type(error) is KeyboardInterrupt:
        return _is_main_thread()
    return bool(_attributes_of(error).get(_MARK) == id(error))


def pass_on(error: BaseException) -> None:
    """For a `Deferred` block that catches all errors of a user's code. An interruption is raised again after it."""
    if is_interruption(error):
        of_this_thread().pending.append(error)


def wait_interruptibly(wait: Callable[[float], object], timeout: float) -> None:
    """Call `wait(timeout)` in an `Allowed` block. It may end early."""
    # A signal does not end a sleep if it comes just before it, or goes to another thread. So each sleep is short.
    if _is_main_thread():
        timeout = min(timeout, timing.INTERRUPT_DELAY)
    with Allowed():
        _notice_signals()
        wait(timeout)


class _SignalledError(BaseException):
    pass


def wait_unless_signalled(wait: Callable[[float], object], timeout: float) -> bool:
    """In a `Deferred` block: whether `wait(timeout)` gave a true result. A signal ends it, and stays pending."""
    state = of_this_thread()
    try:
        try:
            state.is_waiting = True
            _notice_signals()
            return not state.pending and bool(wait(timeout))
        finally:
            state.is_waiting = False
    except _SignalledError:
        return False


def _on_signal(number: int, frame: object) -> None:
    state = of_this_thread()
    if not state.is_deferring:
        _run_handler(number, frame)
        return
    if number not in state.pending:
        state.pending.append(number)
        state.signalled_at = monotonic()
    elif number == signal.SIGINT and monotonic() - state.signalled_at > timing.SECOND_CTRL_C:
        state.pending.remove(number)  # The step is stuck, as in a user's destructor, and the user insists.
        _run_handler(number, frame)
        return
    if state.is_waiting:
        state.is_waiting = False
        raise _SignalledError


def _signal(number: int, handler: Any) -> Any:
    with Deferred():
        previous = _getsignal(number)
        _set_handler(number, _on_signal if callable(handler) else handler)
        if callable(handler):
            _handlers[number] = handler
    return previous


def _getsignal(number: int) -> Any:
    handler = _get_handler(number)
    return _handlers[number] if handler is _on_signal else handler


def wrap_handlers() -> None:
    """Only the main thread may call this."""
    if _builtin.signal is _signal:
        return
    _builtin.signal = _signal
    _builtin.getsignal = _getsignal
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    for number in map(int, signal.valid_signals()):
        handler = _get_handler(number)
        if callable(handler):
            # A C library may have put a handler of its own in front of Python's, and must keep it.
            sigaction(number, None, action)
            _signal(number, handler)
            sigaction(number, action, None)
