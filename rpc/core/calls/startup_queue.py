"""Keeps calls from starting while a worker sets itself up."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from farcall.backends.locks import critical


class StartupQueue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_over = False
        self._kept: deque[Callable[[], object]] = deque()

    @critical
    def keep(self, start: Callable[[], object]) -> bool:
        """Returns False if the queue has been released, and the caller must start the call itself."""
        if not self.is_over:
            self._kept.append(start)
        return not self.is_over

    @critical
    def release(self) -> None:
        self.is_over = True
        while self._kept:
            start = self._kept.popleft()
            start()
