"""The housekeeping thread. It ticks while there is traffic, sleeps when there is none, and never runs user code."""

from __future__ import annotations

import heapq
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable

log = logging.getLogger("farcall")

TICK_SECONDS = 0.002
_TICKS_BEFORE_SLEEP = 10
NEVER = float("inf")


class Clock:
    """Whoever makes work for `tick` then does `if clock.asleep: clock.ring()`."""

    def __init__(self, tick: Callable[[float], float]) -> None:
        """`tick` returns when it next has work: now or earlier while busy."""
        self._tick = tick
        self.asleep = False
        self.ident = 0
        self._stopped = False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # `put` is safe inside `__del__`.
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._added: queue.SimpleQueue[tuple[float, int, Callable[[], object]]] = queue.SimpleQueue()
        self._order = itertools.count()
        self.thread = threading.Thread(target=self._run, name="farcall-clock", daemon=True)

    def ring(self) -> None:
        try:
            self.asleep = False  # First, or a late store could mark a sleeping clock as awake.
        finally:
            self._bell.put(None)

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        self._added.put((time.monotonic() + seconds, next(self._order), action))
        if self.asleep:
            self.ring()

    def _work(self, now: float) -> float:
        while not self._added.empty():
            heapq.heappush(self._timers, self._added.get())
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()
        return min(self._tick(now), self._timers[0][0] if self._timers else NEVER)

    def _run(self) -> None:
        self.ident, quiet = threading.get_ident(), 0
        while not self._stopped:
            # Set before looking, so that work made after the look rings the bell.
            self.asleep = drowsy = quiet >= _TICKS_BEFORE_SLEEP
            while not self._bell.empty():
                self._bell.get()
                quiet = 0
            now = time.monotonic()
            try:
                due = self._work(now)
            except Exception:
                log.exception("farcall's housekeeping failed; please report this.")
                due = now
            quiet = 0 if due <= now else quiet + 1
            if due <= now or not drowsy or not self.asleep or self._stopped:
                self.asleep = False
                time.sleep(TICK_SECONDS)
                continue
            try:
                self._bell.get(timeout=min(due - now, 3600))
                quiet = 0
            except queue.Empty:
                pass

    def stop(self) -> None:
        self._stopped = True
        self.ring()
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join()
        self._timers.clear()
