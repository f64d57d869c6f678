"""Keeps the functions that are not waiting within a `num_worker_threads` that the program gave.

A function gives up its place while it waits, and takes one again before it goes on. Where it is blocked outside
farcall, only the kernel knows of that, and can tell a sleep from a wait for a lock.

A function counts as waiting in farcall's waits, and when it is blocked in any way while a call that it made is
unanswered. After a wait of farcall's it goes on when a place is free, or with a warning once all who have the places
have been blocked for a second on a lock, which it may be holding. After any other wait it goes on at once, and no
function starts until the number is below the limit again.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from farcall.backends.wakeup import Wakeup
from farcall.rpc import timing

from .pool_thread import PoolThread

log = logging.getLogger("farcall")

_BLOCKED_BELOW = 0.1  # The share of a core. A loop that sleeps and looks again uses less.
_RUNNABLE = "R"


def _sleeping_in(thread: PoolThread) -> str | None:
    """The kernel's function in which the thread sleeps, or None where the kernel does not say."""
    task = Path(f"/proc/self/task/{thread.thread.native_id}")
    try:
        state = (task / "stat").read_text().rpartition(")")[2].split()[0]
        function = (task / "wchan").read_text()
    except OSError:
        return None
    if state == _RUNNABLE:
        return _RUNNABLE
    return None if function == "0" else function  # Some kernels say "0" of every thread.


def _has_woken(thread: PoolThread) -> bool:
    """Whether a function that was blocked outside farcall has had all its calls answered, and so may be running."""
    return thread.task is not None and thread.waiting_on is None and not thread.has_own_call_open()


class Usage:
    """Tells which threads have been blocked since this was made, in waits that do not pass through farcall."""

    def __init__(self, threads: Iterable[PoolThread]) -> None:
        self._began = time.monotonic()
        self._cpu_before = {thread: thread.cpu_time() for thread in threads}

    def _used_by(self, thread: PoolThread) -> float:
        return thread.cpu_time() - self._cpu_before.get(thread, -timing.NEVER)

    def is_waiting(self, thread: PoolThread) -> bool:
        """Whether it waits through farcall, or is blocked in any way while a call of its own is unanswered."""
        if thread.waiting_on is not None:
            return True
        is_idle = self._used_by(thread) < (time.monotonic() - self._began) * _BLOCKED_BELOW
        return is_idle and thread.has_own_call_open() and _sleeping_in(thread) != _RUNNABLE

    def waits_for_lock(self, thread: PoolThread) -> bool:
        """A thread that waits for the GIL is in a futex too, but it wakes now and then, and so uses some time."""
        return self._used_by(thread) == 0 and "futex" in (_sleeping_in(thread) or "futex")


class ThreadLimit:
    """It needs no lock, since a thread first adds itself to `counted`, and removes itself if it is one too many."""

    def __init__(self, size: int, counted: dict[PoolThread, None]) -> None:
        self._size = size
        self._counted = counted
        self._waiting: set[PoolThread] = set()  # Those that have given up their places.
        self._blocked: set[PoolThread] = set()  # Those of them that are blocked outside farcall.
        self._resuming: deque[Wakeup] = deque()
        self._is_closed = False

    def has_room(self) -> bool:
        """Whether a new function may start. Those that are back from a wait go first."""
        woken = sum(map(_has_woken, list(self._blocked)))
        return not self._resuming and len(self._counted) + woken < self._size

    def begin(self, thread: PoolThread) -> bool:
        self._waiting.discard(thread)  # Another thread may have set it aside just as its last function ended.
        self._blocked.discard(thread)
        return self._enter(thread)

    def _enter(self, thread: PoolThread) -> bool:
        self._counted[thread] = None
        if len(self._counted) <= self._size:
            return True
        self._counted.pop(thread, None)
        self._wake_next()
        return False

    def leave(self, thread: PoolThread) -> None:
        self._counted.pop(thread, None)
        self._waiting.discard(thread)
        self._blocked.discard(thread)
        self._wake_next()

    def set_aside(self, thread: PoolThread) -> None:
        if thread in self._counted:
            self._waiting.add(thread)
            self._counted.pop(thread, None)
            self._wake_next()

    def set_aside_one_that_waits(self, usage: Usage) -> bool:
        for thread in list(self._counted):
            if usage.is_waiting(thread):
                if thread.waiting_on is None:
                    self._blocked.add(thread)
                self.set_aside(thread)
                return True
        return False

    def resume(self, thread: PoolThread) -> None:
        """The thread itself calls this after a wait."""
        if thread in self._waiting:
            self._waiting.discard(thread)
            self.wait_for_place(thread)

    def wait_for_place(self, thread: PoolThread) -> None:
        wakeup = Wakeup()
        self._resuming.append(wakeup)
        self._blocked.discard(thread)
        try:
            while not self._is_closed:
                if self._resuming[0] is not wakeup:
                    wakeup.sleep()
                elif self._enter(thread) or self._would_deadlock(wakeup):
                    break
            self._counted[thread] = None
        finally:
            self._resuming.remove(wakeup)
            self._wake_next()

    def _would_deadlock(self, wakeup: Wakeup) -> bool:
        """Wait a moment for a place. Those who have the places may all be waiting for a lock that this thread holds."""
        wakeup.sleep(0)  # This thread has just woken itself, in `_enter`.
        holders = list(self._counted)
        usage = Usage(holders)
        if len(holders) < self._size or wakeup.sleep(timing.STALL) or self.set_aside_one_that_waits(usage):
            return False
        if not all(map(usage.waits_for_lock, holders)) or wakeup.sleep(timing.LONG_STALL):
            return False
        if not all(map(usage.waits_for_lock, holders)):
            return False
        log.warning(
            "A function goes on beyond num_worker_threads=%d, since all that have the places are blocked on a lock or "
            "an event, which it may be holding. Raise the limit, or hold no lock while waiting for a call.",
            self._size,
        )
        return True

    def _wake_next(self) -> None:
        try:
            self._resuming[0].wake()
        except IndexError:  # Nobody waits for a place.
            pass

    def close(self) -> None:
        self._is_closed = True
        self._wake_next()
