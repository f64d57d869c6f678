"""Keeps calls from starting while a worker sets itself up."""

from __future__ import annotations

import threading
from collections.abc import Callable

from farcall.backends.locks import critical


class StartupQueue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_over = False
        self._kept: list[Callable[[], object]] = []

    @critical
    def keep(self, start: Callable[[], object]) -> bool:
        """Returns False if the hold is over, and the caller must do the starting."""
        if not self.is_over:
            self._kept.append(start)
        return not self.is_over

    @critical
    def release(self) -> None:
        self.is_over, kept, self._kept = True, self._kept, []
        for start in kept:
            start()
