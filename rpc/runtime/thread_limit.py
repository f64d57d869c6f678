"""Keeps the functions that are not waiting within a `num_worker_threads` that the program gave.

A function gives up its place while it waits, and takes one again before it goes on.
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


def _sleeping_in(runner: PoolThread) -> str | None:
    """The kernel's function in which the thread sleeps, or None where the kernel does not say."""
    task = Path(f"/proc/self/task/{runner.thread.native_id}")
    try:
        state = (task / "stat").read_text().rpartition(")")[2].split()[0]
        function = (task / "wchan").read_text()
    except OSError:
        return None
    if state == _RUNNABLE:
        return _RUNNABLE
    return None if function == "0" else function  # Some kernels say "0" of every thread.


def _has_woken(runner: PoolThread) -> bool:
    return runner.task is not None and runner.waiting_on is None and not runner.has_own_call_open()


class Usage:
    """Tells which threads have been blocked since this was made, in waits that do not pass through farcall."""

    def __init__(self, runners: Iterable[PoolThread]) -> None:
        self._began = time.monotonic()
        self._cpu_before = {runner: runner.cpu_time() for runner in runners}

    def _used_by(self, runner: PoolThread) -> float:
        return runner.cpu_time() - self._cpu_before.get(runner, -timing.NEVER)

    def is_waiting(self, runner: PoolThread) -> bool:
        """Through farcall, or else in any way while a call of its own is unanswered."""
        if runner.waiting_on is not None:
            return True
        is_idle = self._used_by(runner) < (time.monotonic() - self._began) * _BLOCKED_BELOW
        return is_idle and runner.has_own_call_open() and _sleeping_in(runner) != _RUNNABLE

    def waits_for_thread(self, runner: PoolThread) -> bool:
        """As on a lock or an event. A thread that waits for the GIL wakes now and then, and so uses some time."""
        return self._used_by(runner) == 0 and "futex" in (_sleeping_in(runner) or "futex")


class ThreadLimit:
    """It needs no lock, since a thread first adds itself to `counted`, and then steps back if it is one too many."""

    def __init__(self, size: int, counted: dict[PoolThread, None]) -> None:
        self._size = size
        self._counted = counted
        self._waiting: set[PoolThread] = set()
        self._blocked: set[PoolThread] = set()  # Those of them whose waits end without a word to farcall.
        self._resuming: deque[Wakeup] = deque()
        self._is_closed = False

    def has_room(self) -> bool:
        """For a new function. Those that have begun go first, also those that have woken without a word."""
        woken = sum(map(_has_woken, list(self._blocked)))
        return not self._resuming and len(self._counted) + woken < self._size

    def begin(self, runner: PoolThread) -> bool:
        self._waiting.discard(runner)  # Another thread may have set it aside just as its last function ended.
        self._blocked.discard(runner)
        return self._enter(runner)

    def _enter(self, runner: PoolThread) -> bool:
        self._counted[runner] = None
        if len(self._counted) <= self._size:
            return True
        self._counted.pop(runner, None)
        self._wake_next()
        return False

    def leave(self, runner: PoolThread) -> None:
        self._counted.pop(runner, None)
        self._waiting.discard(runner)
        self._blocked.discard(runner)
        self._wake_next()

    def set_aside(self, runner: PoolThread) -> None:
        if runner in self._counted:
            self._waiting.add(runner)
            self._counted.pop(runner, None)
            self._wake_next()

    def set_aside_one_that_waits(self, usage: Usage) -> bool:
        for runner in list(self._counted):
            if usage.is_waiting(runner):
                if runner.waiting_on is None:
                    self._blocked.add(runner)
                self.set_aside(runner)
                return True
        return False

    def resume(self, runner: PoolThread) -> None:
        """On the runner's own thread, after a wait."""
        if runner in self._waiting:
            self._waiting.discard(runner)
            self.wait_for_place(runner)

    def wait_for_place(self, runner: PoolThread) -> None:
        alarm = Wakeup()
        self._resuming.append(alarm)
        self._blocked.discard(runner)
        try:
            while not self._is_closed:
                if self._resuming[0] is not alarm:
                    alarm.sleep()
                elif self._enter(runner) or self._would_deadlock(alarm):
                    break
            self._counted[runner] = None
        finally:
            self._resuming.remove(alarm)
            self._wake_next()

    def _would_deadlock(self, alarm: Wakeup) -> bool:
        """Wait a moment for a place. Those who have the places may all be waiting for a lock that this thread holds."""
        alarm.sleep(0)  # This thread's own step back has rung it.
        holders = list(self._counted)
        usage = Usage(holders)
        if len(holders) < self._size or alarm.sleep(timing.STALL) or self.set_aside_one_that_waits(usage):
            return False
        if not all(map(usage.waits_for_thread, holders)) or alarm.sleep(timing.PINNED_STALL):
            return False
        if not all(map(usage.waits_for_thread, holders)):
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
        except IndexError:
            pass

    def close(self) -> None:
        self._is_closed = True
        self._wake_next()
