"""A lock whose holder may wait for calls."""

from __future__ import annotations

import threading

from .waits import blocked_on


class WaitedLock:
    """A reentrant lock for `locked`. A thread that waits for it counts as waiting, and not as a running function."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = threading.RLock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.acquire(blocking=False):
            return True
        with blocked_on(self._what):
            return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
