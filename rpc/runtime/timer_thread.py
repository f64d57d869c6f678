"""The housekeeping thread. It ticks while there is traffic, sleeps when there is none, and never runs user code."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from farcall.backends.interrupts import Deferred
from farcall.backends.wakeup import Wakeup
from farcall.rpc.timing import LONGEST_SLEEP, NEVER, QUIET_BEFORE_SLEEP, TICK

from .waits import this_thread

log = logging.getLogger("farcall")

Action = Callable[[], object]
# It is given the time. It returns when it next has work, or that same time if it wants to be called after each tick.
Ticker = Callable[[float], float]


class Scheduled:
    """An action that waits for its time."""

    def __init__(self, timer: TimerThread, action: Action) -> None:
        self._timer = timer
        self.action: Action | None = action  # None once it has run or was cancelled.

    def cancel(self) -> None:
        """Let go of the action, which then does not run unless it is due just now. Safe in a destructor."""
        if self.action is not None:
            self.action = None
            self._timer.soon(self._timer.count_cancelled)


class TimerThread:
    """Whoever makes work for a ticker then calls `wake_if_asleep`. Any thread may call any public method."""

    def __init__(self) -> None:
        self.tickers: list[Ticker] = []
        self._is_asleep = False
        self._is_stopped = False
        self._between_ticks = Wakeup()
        self._actions: SimpleQueue[Action | None] = SimpleQueue()  # The thread waits on this while it is asleep.
        # Runs an action within a tick. It is a C function, so it can be a weak reference's callback on any thread.
        self.soon: Callable[[Action], None] = self._actions.put
        self._timers: list[tuple[float, int, Scheduled]] = []
        self._cancelled = 0  # Since the timers were last swept.
        self._order = itertools.count()
        self._thread = threading.Thread(target=self._run, name="farcall-timer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Tick now."""
        with Deferred():
            self._is_asleep = False  # First, or a late store could mark a sleeping thread as awake.
            self._actions.put(None)
            self._between_ticks.wake()

    def wake_if_asleep(self) -> None:
        """See to it that a tick comes soon."""
        if self._is_asleep:
            self.wake()

    def later(self, seconds: float, action: Action) -> Scheduled:
        """Whoever sets the time limit of a wait must cancel it when the wait ends."""
        scheduled = Scheduled(self, action)
        self.soon(partial(heapq.heappush, self._timers, (monotonic() + seconds, next(self._order), scheduled)))
        if seconds < TICK:
            self.wake()
        return scheduled

    def count_cancelled(self) -> None:
        """On this thread. Sweeping only when half may be cancelled keeps the cost of each constant."""
        self._cancelled += 1
        if 2 * self._cancelled >= len(self._timers):
            self._cancelled = 0
            self._timers[:] = [timer for timer in self._timers if timer[2].action is not None]
            heapq.heapify(self._timers)

    def _run(self) -> None:
        this_thread().serves_others = True
        last_busy = monotonic()
        woken_for: list[Action | None] = []
        while not self._is_stopped:
            now = monotonic()
            # This is set before looking for work, so that whoever makes work after the look wakes the thread.
            self._is_asleep = now - last_busy >= QUIET_BEFORE_SLEEP
            self._between_ticks.sleep(0)
            try:
                due = self._work(now, woken_for)
            except Exception:
                log.exception("farcall's housekeeping failed; please report this.")
                due = now
            if due <= now:
                self._is_asleep = False
                last_busy = now
            next_timer = self._timers[0][0] if self._timers else NEVER
            if self._is_asleep and not self._is_stopped:
                woken_for += self._wait_for_action(min(due, next_timer))
            else:
                self._between_ticks.sleep(min(due if due > now else NEVER, next_timer, now + TICK) - monotonic())

    def _work(self, now: float, actions: list[Action | None]) -> float:
        """Like a ticker, it returns when there is work next, or `now` if there is traffic."""
        actions += [self._actions.get() for _ in range(self._actions.qsize())]
        due = now if actions else NEVER
        actions.reverse()
        while actions:
            action = actions.pop()
            if action is not None:
                action()
        while self._timers and self._timers[0][0] <= now:
            scheduled = heapq.heappop(self._timers)[2]
            action = scheduled.action
            scheduled.action = None
            if action is not None:
                action()
        for tick in self.tickers:
            due = min(due, tick(now))
        return due

    def _wait_for_action(self, due: float) -> list[Action | None]:
        """A first look with no timeout uses up a waking for actions that are done. See `backends/wakeup.py`."""
        for longest in (0.0, LONGEST_SLEEP):
            try:
                return [self._actions.get(timeout=min(max(due - monotonic(), 0.0), longest))]
            except Empty:
                pass
        return []

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        for _, _, scheduled in self._timers:
            scheduled.action = None
        self._timers.clear()
