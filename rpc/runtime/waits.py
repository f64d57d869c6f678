"""Who waits on what. Every wait of farcall's goes through a `Notifier`, and is recorded in its thread's `ThreadState`.

The executor, the search for cycles and `farcall stacks` read that record.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Final

from mypy_extensions import mypyc_attr

from farcall.backends import forks, interrupts
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.backends.wakeup import Wakeup
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.states import ENTERED_FROM
from farcall.rpc.timing import NEVER

# Guards the states of calls, requests, futures, slots and tickets. Nothing waits or takes another lock under it, and
# all uses but the rare scan for overdue calls are a few statements, so one lock serves the whole process.
state_lock: Final = threading.RLock()


@mypyc_attr(allow_interpreted_subclasses=True, weakrefs=True)
class Waitable:
    """A node in the graph of waits."""

    def describe(self) -> str:
        return type(self).__name__

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        """What must happen on this worker first. With `guess`, also what probably must."""
        return ()

    def is_call(self) -> bool:
        return False

    def is_value(self) -> bool:
        """Whether it is a value that is being made, or the fetching of one."""
        return False

    def is_heeded(self) -> bool:
        """Whether a thread or a callback waits for it."""
        return False

    def likeness(self) -> object:
        """Equal for work that can be expected to behave alike."""
        return type(self)

    def poll(self) -> None:
        """A thread is about to wait for the future that this will finish, and may help it along."""

    def cancel(self) -> bool:
        """End the future that this was to finish. Returns False if it is too late."""
        return False


@mypyc_attr(allow_interpreted_subclasses=True)
class Stateful(Waitable):
    """Has one of the states in `protocol/states.py`."""

    def __init__(self, state: str) -> None:
        self.state = state

    def move(self, to: str) -> bool:
        """Returns False if the move is not allowed from its state. Of the threads that try the same, one succeeds."""
        with CriticalSection(state_lock):
            if self.state not in ENTERED_FROM[to]:
                return False
            self.state = to
            return True


@mypyc_attr(weakrefs=True)
class ThreadState:
    """A thread, as far as waiting goes. Only that thread changes it, and others read it as a snapshot."""

    def __init__(self) -> None:
        self.ident = 0
        self.depth = 0  # Of the calls that it makes outside a handler.
        self.runs_event_loop = False
        self.serves_others = False  # It keeps time or runs a backlog, so a wait there could be a wait for itself.
        self.making: Waitable | None = None  # The call that it is in the middle of.
        self.waiting_on: Waitable | None = None
        self.pending: dict[Waitable, float] = {}  # The unfinished calls and callbacks that it began, and when.

    def attach(self) -> None:
        """Become the calling thread's state."""
        _local.state = self
        self.ident = threading.get_ident()
        _by_ident[self.ident] = weakref.ref(self)

    def may_wait(self) -> bool:
        """False if a destructor has interrupted work of farcall's that other threads depend on."""
        return not (self.serves_others or interrupts.of_this_thread().is_critical)

    def is_in_task(self) -> bool:
        """Whether it is an executor's, and has a task that may run user code."""
        return False

    def before_waiting(self, keep_place: bool = False) -> None:
        """Let others take over what this thread was doing for them. `keep_place` if the wait needs no other thread."""

    def after_waiting(self) -> None:
        """Take back the place that the thread gave up, which may be a wait of its own."""


_local: Final = threading.local()
_by_ident: Final[dict[int, weakref.ref[ThreadState]]] = {}  # An entry stays until a new thread has the same number.


def this_thread() -> ThreadState:
    state: ThreadState | None = getattr(_local, "state", None)
    if state is None:
        state = ThreadState()
        state.attach()
    return state


def thread_states() -> list[ThreadState]:
    states = [reference() for reference in _by_ident.copy().values()]
    return [state for state in states if state is not None]


def _reset_in_child() -> None:
    state_lock._at_fork_reinit()  # type: ignore[attr-defined]
    ThreadState().attach()


forks.in_child.append(_reset_in_child)


class Waiting:
    """A block in which the thread is seen to wait on the subject, and others take over its duties."""

    def __init__(self, subject: Waitable, keep_place: bool = False) -> None:
        self._subject = subject
        self._keep_place = keep_place
        self._thread = this_thread()
        self._outer = self._thread.waiting_on

    def __enter__(self) -> None:
        self._thread.waiting_on = self._subject
        self._thread.before_waiting(self._keep_place)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._thread.waiting_on = self._outer
        self._thread.after_waiting()


class Notifier(Waitable):
    """Tells waiting threads, and other listeners, that something has changed. A listener is quick, and is farcall's.

    No change is missed, since whoever adds a listener looks at the state afterwards, and whoever changes the state
    notifies afterwards.
    """

    def __init__(self, what: str, causes: Sequence[Waitable] = ()) -> None:
        self.what = what
        self.causes = causes
        self.listeners: dict[Callable[[], object], None] = {}

    def describe(self) -> str:
        causes = self.causes
        return causes[0].describe() if len(causes) == 1 else self.what

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        return self.causes

    def is_heeded(self) -> bool:
        return bool(self.listeners)

    def notify(self) -> None:
        if self.listeners:
            with Deferred():
                for listener in self.listeners.copy():
                    listener()

    def notify_for_good(self) -> None:
        self.causes = ()
        self.notify()
        self.listeners.clear()

    def wait_until(self, condition: Callable[[], object], deadline: float = NEVER, on: Waitable | None = None) -> bool:
        """Returns False if the deadline came first. `on` is what the thread is seen to wait on, if not this notifier.

        A signal's handler may raise here, while the condition is false.
        """
        if condition():
            return True
        subject = self if on is None else on
        if deadline > monotonic():
            check_may_wait(subject)
        wakeup = Wakeup()
        wake = wakeup.wake
        with Deferred():
            self.listeners[wake] = None
            try:
                with Waiting(subject):
                    return _sleep_until(condition, deadline, wakeup)
            finally:
                self.listeners.pop(wake, None)


def check_may_wait(what: Waitable | str) -> None:
    if not this_thread().may_wait():
        raise RpcError(
            f"Cannot wait for {what if isinstance(what, str) else what.describe()} here: a __del__ method has "
            "interrupted farcall's own work. Use rpc_async there, and do not wait for it."
        )


def _sleep_until(condition: Callable[[], object], deadline: float, wakeup: Wakeup) -> bool:
    while not condition():
        left = deadline - monotonic()
        if left <= 0:
            return False
        interrupts.wait_interruptibly(wakeup.sleep, left)
    return True


def blocked_on(what: str) -> Waiting:
    """Record a wait that others carry out, such as Python's for an import.

    The thread keeps its place, or each call of a burst would get a thread only to join the same wait.
    """
    return Waiting(Notifier(what), keep_place=True)


def reach(start: Iterable[Waitable], through: Callable[[Waitable], bool] | None = None) -> list[Waitable]:
    """These, and all that they wait on, nearest first. It is a snapshot of things that move."""
    nodes = list(start)
    seen = set(nodes)
    for node in nodes:
        if through is None or through(node):
            for blocker in node.blockers(False):
                if blocker not in seen:
                    seen.add(blocker)
                    nodes.append(blocker)
    return nodes
