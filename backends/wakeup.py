"""A sleep with a time limit, which any thread or destructor may end.

`SimpleQueue.get` would do, but before Python 3.13 it waits for ever if its time runs out in a signal handler, or while
it finds that it has been woken for an item that is already taken.
"""

from __future__ import annotations

import threading

from .timing import LONGEST_SLEEP


class Wakeup:
    """For one sleeper, who looks at the state afresh after each sleep."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        """End the current or the next sleep."""
        try:
            self._asleep.release()
        except RuntimeError:  # It has been woken already.
            pass

    def sleep(self, seconds: float = LONGEST_SLEEP) -> bool:
        """Returns whether it was woken. A very long sleep ends early."""
        return self._asleep.acquire(True, min(max(seconds, 0.0), LONGEST_SLEEP))
