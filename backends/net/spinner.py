"""Looks for an answer for a moment before sleeping, since waking an idle core costs more than a small call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from time import monotonic
from typing import Final, TypeVar

from farcall.backends import cgroups, timing

T = TypeVar("T")

SPIN = timing.SPIN if cgroups.cpu_quota() is None else timing.SPIN_UNDER_QUOTA
_MAX_SKIPS = 256
_yield_core: Final = ctypes.CDLL(None).sched_yield  # `os.sched_yield` keeps the GIL before Python 3.12.8.


class Spinner:
    """Yields the core between looks. After each miss it sits out twice as many waits, so slow calls and crowded
    machines pay almost nothing. Threads may share one: a lost update only changes when it next spins.
    """

    def __init__(self) -> None:
        self._skips = 0
        self._penalty = 0
        self.allowance = SPIN  # How long the next wait may spin.

    def record(self, has_missed: bool) -> None:
        """A wait is over. It missed if it spun in vain, or mostly in another thread's way."""
        if self._skips > 0:
            self._skips -= 1
        elif has_missed:
            self._skips = self._penalty
            self._penalty = min(2 * self._penalty + 1, _MAX_SKIPS)
        else:
            self._penalty >>= 1
        self.allowance = 0.0 if self._skips > 0 else SPIN

    def spin(self, look: Callable[[int], T]) -> T | None:
        """The first true result of `look(0)`, if there is one in time."""
        if not self.allowance:
            self.record(False)
            return None
        began = monotonic()
        last = began
        displaced = 0.0
        while True:
            _yield_core()
            found = look(0)
            now = monotonic()
            if now - last > timing.DISPLACED:
                displaced += now - last
            has_missed = displaced > (now - began) / 2 or (not found and now - began > SPIN)
            if has_missed or found:
                self.record(has_missed)
                return found
            last = now
