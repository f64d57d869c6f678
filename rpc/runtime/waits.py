"""Who waits on what. Every wait of farcall's goes through a `Signal`, and is recorded on the waiter's `Strand`.

The executor, the search for cycles and `farcall stacks` read that record. Nothing here takes a lock, so Ctrl-C, a
signal handler or a destructor may come at any point.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic

from farcall.backends.alarm import Alarm
from farcall.backends.locks import is_held_here, this_thread
from farcall.rpc.timing import NEVER


class Waitable:
    """A node in the graph of waits."""

    __slots__ = ()
    is_call = False
    is_value = False  # A value that is being made, or the fetching of one.

    def describe(self) -> str:
        return type(self).__name__

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        """What must happen on this worker first. With `guess`, also what probably must."""
        return ()

    def is_heeded(self) -> bool:
        """Whether a thread or a callback waits for it."""
        return False

    def likeness(self) -> object:
        """Equal for work that can be expected to behave alike."""
        return type(self)


class Strand:
    """A thread, as far as waiting goes. Only that thread changes `waiting_on`."""

    runs_event_loop = False
    depth = 0  # Of the calls that it makes outside a handler.

    def __init__(self) -> None:
        self.ident = 0
        self.is_interruptible = False  # Signal handlers, and so Ctrl-C, strike the main thread only.
        self.serves_others = False  # It polls or keeps time, so a wait there could be a wait for itself.
        self.making: Waitable | None = None  # The call that it is in the middle of.
        self.waiting_on: Waitable | None = None
        self.pass_on: Callable[[], None] | None = None  # Gives away its work, for a signal handler that waits.
        self.errands: dict[Waitable, float] = {}  # The unfinished calls and callbacks that it began, and when.

    def attach(self) -> None:
        """Become the calling thread's strand."""
        local.strand = self
        self.identify()

    def identify(self) -> None:
        self.ident = threading.get_ident()
        self.is_interruptible = self.ident == threading.main_thread().ident
        _strands[self.ident] = weakref.ref(self)

    def may_wait(self) -> bool:
        """False if a destructor or a signal handler has interrupted farcall's own work on this thread."""
        return not (self.serves_others or this_thread.is_critical)

    def is_in_task(self) -> bool:
        """Whether it is an executor's, and has a task that may run user code."""
        return False

    def before_waiting(self, keep_place: bool = False) -> None:
        """Let others take over what this thread was doing for them. `keep_place` if the wait needs no other thread."""
        if self.pass_on is not None:
            self.pass_on()

    def after_waiting(self) -> None:
        """Take back the place that the thread gave up, which may be a wait of its own."""


class _Local(threading.local):
    strand: Strand

    def __init__(self) -> None:
        """Runs on each thread, when it first looks."""
        self.strand = Strand()
        self.strand.identify()


_strands: dict[int, weakref.ref[Strand]] = {}  # By thread. An entry stays until a new thread has the same number.
local = _Local()
os.register_at_fork(after_in_child=lambda: Strand().attach())


def strands() -> list[Strand]:
    return [strand for known in _strands.copy().values() if (strand := known()) is not None]


class Signal(Waitable):
    """Tells waiting threads, and other listeners, that something has changed.

    A listener is quick and runs no user code. It may be called twice for one change, since that is what makes locks
    unnecessary: whoever adds one looks at the state afterwards, and whoever changes the state notifies afterwards.
    """

    __slots__ = ("causes", "listeners", "what")

    def __init__(self, what: str, causes: Sequence[Waitable] = ()) -> None:
        self.what, self.causes = what, causes
        self.listeners: dict[Callable[[], object], None] = {}

    def describe(self) -> str:
        causes = self.causes
        return causes[0].describe() if len(causes) == 1 else self.what

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        return self.causes

    def is_heeded(self) -> bool:
        return bool(self.listeners)

    def notify(self) -> None:
        for listener in self.listeners.copy():
            listener()

    def notify_for_good(self) -> None:
        self.causes = ()
        if self.listeners:
            self.notify()
            self.listeners.clear()

    def wait_until(self, condition: Callable[[], object], deadline: float = NEVER, on: Waitable | None = None) -> bool:
        """Returns False if the deadline came first. `on` is what the thread is seen to wait on, if not this signal."""
        if condition():
            return True
        alarm = Alarm()
        wake, strand = alarm.ring, local.strand
        outer = strand.waiting_on
        try:
            self.listeners[wake] = None
            strand.waiting_on = self if on is None else on
            strand.before_waiting()
            while not condition():
                if (left := deadline - monotonic()) <= 0:
                    return False
                alarm.sleep(left)
            return True
        finally:
            strand.waiting_on = outer
            self.listeners.pop(wake, None)
            strand.after_waiting()


@contextlib.contextmanager
def blocked_on(what: str) -> Iterator[None]:
    """Record a wait that others carry out, such as Python's for an import.

    The thread keeps its place, or each call of a burst would get a thread only to join the same wait.
    """
    strand = local.strand
    outer = strand.waiting_on
    try:
        strand.waiting_on = Signal(what)
        strand.before_waiting(keep_place=True)
        yield
    finally:
        strand.waiting_on = outer
        strand.after_waiting()


class WaitedLock:
    """A lock for `locked` whose holder may wait for calls. So a thread that waits for it counts as waiting."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            with blocked_on(self._what):
                self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def release(self) -> None:
        self._lock.release()

    def _is_owned(self) -> bool:
        return is_held_here(self._lock)


def reach(start: Iterable[Waitable], through: Callable[[Waitable], bool] = lambda _: True) -> Iterator[Waitable]:
    """These, and all that they wait on, nearest first. It is a snapshot of things that move."""
    nodes = list(start)
    seen = set(nodes)
    for node in nodes:
        yield node
        for blocker in node.blockers(False) if through(node) else ():
            if blocker not in seen:
                seen.add(blocker)
                nodes.append(blocker)
