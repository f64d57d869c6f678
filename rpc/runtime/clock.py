"""The housekeeping thread. It ticks while there is traffic, sleeps when there is none, and never runs user code."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from farcall.backends.alarm import Alarm
from farcall.rpc.timing import LONGEST_SLEEP, NEVER, QUIET_BEFORE_SLEEP, TICK

from .waits import Strand

log = logging.getLogger("farcall")

Chore = Callable[[], object]


class Scheduled:
    """A chore that waits for its time."""

    __slots__ = ("_clock", "chore")

    def __init__(self, clock: Clock, chore: Chore) -> None:
        self._clock = clock
        self.chore: Chore | None = chore  # None once it has run or was cancelled.

    def cancel(self) -> None:
        """Let go of the chore, which then does not run unless it is due just now. Safe in a destructor."""
        if self.chore is not None:
            self.chore = None
            self._clock.soon(self._clock.count_cancelled)


class Clock:
    """Whoever makes work for a ticker then does `if clock.asleep: clock.ring()`. Any thread may, at any moment."""

    def __init__(self) -> None:
        # Each is given the time, and returns when it next has work, or that same time to be called after a tick.
        self.tickers: list[Callable[[float], float]] = []
        self.asleep = self.has_started = self._stopped = False
        self._woken_for: list[Chore | None] = []
        self._bell = Alarm()  # Waited on between ticks.
        self._chores: SimpleQueue[Chore | None] = SimpleQueue()  # Waited on while asleep.
        # Has a chore done within a tick. It runs no bytecode, so as a weak reference's callback it cannot be cut short.
        self.soon: Callable[[Chore], None] = self._chores.put
        self._timers: list[tuple[float, int, Scheduled]] = []
        self._cancelled = 0  # Since the timers were last swept.
        self._order = itertools.count()
        self._thread = threading.Thread(target=self._run, name="farcall-clock", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.has_started = True

    def ring(self) -> None:
        self.asleep = False  # First, or a late store could mark a sleeping clock as awake.
        self._chores.put(None)
        self._bell.ring()

    def later(self, seconds: float, chore: Chore) -> Scheduled:
        """Whoever sets the time limit of a wait must cancel it when the wait ends."""
        scheduled = Scheduled(self, chore)
        self.soon(partial(heapq.heappush, self._timers, (time.monotonic() + seconds, next(self._order), scheduled)))
        if seconds < TICK:
            self.ring()
        return scheduled

    def count_cancelled(self) -> None:
        """On the clock's thread. Sweeping only when half may be cancelled keeps the cost of each constant."""
        self._cancelled += 1
        if 2 * self._cancelled >= len(self._timers):
            self._cancelled = 0
            self._timers[:] = [timer for timer in self._timers if timer[2].chore is not None]
            heapq.heapify(self._timers)

    def _work(self, now: float) -> tuple[bool, float]:
        """Whether there is traffic, and when the next timer or deadline is due."""
        busy, due = bool(self._woken_for or self._chores.qsize()), NEVER
        for _ in range(len(self._woken_for) + self._chores.qsize()):
            if (chore := self._woken_for.pop() if self._woken_for else self._chores.get()) is not None:
                chore()
        while self._timers and self._timers[0][0] <= now:
            scheduled = heapq.heappop(self._timers)[2]
            chore = scheduled.chore
            scheduled.chore = None
            if chore is not None:
                chore()
        for tick in self.tickers:
            if (wanted := tick(now)) <= now:
                busy = True
            else:
                due = min(due, wanted)
        return busy, min(due, self._timers[0][0]) if self._timers else due

    def _run(self) -> None:
        (strand := Strand()).attach()
        strand.serves_others = True
        last_busy = time.monotonic()
        while not self._stopped:
            now = time.monotonic()
            # Set before looking, so that work made after the look rings the bell.
            self.asleep = now - last_busy >= QUIET_BEFORE_SLEEP
            self._bell.sleep(0)
            try:
                busy, due = self._work(now)
            except Exception:
                log.exception("farcall's housekeeping failed; please report this.")
                busy, due = True, NEVER
            if busy:
                self.asleep, last_busy = False, now
            if self.asleep and not self._stopped:
                self._wait_for_chore(due)
            else:
                self._bell.sleep(min(due, now + TICK) - time.monotonic())

    def _wait_for_chore(self, due: float) -> None:
        """A first look with no timeout uses up a waking for chores that are done. See `backends/alarm.py`."""
        for longest in (0, LONGEST_SLEEP):
            with contextlib.suppress(Empty):
                self._woken_for.append(self._chores.get(timeout=min(max(due - time.monotonic(), 0), longest)))
                return

    def stop(self) -> None:
        self._stopped = True
        self.ring()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        for _, _, scheduled in self._timers:
            scheduled.chore = None
        self._timers.clear()
