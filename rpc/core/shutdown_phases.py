"""Tells features how far a graceful shutdown has come, so that they end what would hold it up."""

from __future__ import annotations

from collections.abc import Callable

# The program has called `shutdown`; so has every program that this worker will wait for; and all calls are over.
RUNNING, CALLED, GATHERED, DRAINED = range(4)


class ShutdownPhases:
    def __init__(self) -> None:
        self.phase = RUNNING
        self._actions: dict[int, list[Callable[[], object]]] = {CALLED: [], GATHERED: [], DRAINED: []}

    def at(self, moment: int, action: Callable[[], object]) -> None:
        """It runs on the thread that shuts down, and may wait. It never runs if the moment has passed."""
        self._actions[moment].append(action)

    def first_at(self, moment: int, action: Callable[[], object]) -> None:
        """Like `at`, but it runs before the actions that the moment has so far."""
        self._actions[moment].insert(0, action)

    def reach(self, moment: int) -> None:
        while self.phase < moment:
            self.phase += 1
            for action in list(self._actions[self.phase]):
                action()
