"""Tells features how far a graceful shutdown has come, so that they end what would hold it up."""

from __future__ import annotations

from collections.abc import Callable

RUNNING = 0
CALLED = 1  # The program has called `shutdown`.
GATHERED = 2  # So has every program that this worker will wait for.
DRAINED = 3  # All calls are over.


class ShutdownPhases:
    def __init__(self) -> None:
        self.phase = RUNNING
        self._actions: dict[int, list[Callable[[], object]]] = {CALLED: [], GATHERED: [], DRAINED: []}

    def at(self, phase: int, action: Callable[[], object]) -> None:
        """It runs on the thread that shuts down, and may wait. It never runs if the phase has passed."""
        self._actions[phase].append(action)

    def first_at(self, phase: int, action: Callable[[], object]) -> None:
        """Like `at`, but it runs before the actions that the phase has so far."""
        self._actions[phase].insert(0, action)

    def reach(self, phase: int) -> None:
        while self.phase < phase:
            self.phase += 1
            for action in list(self._actions[self.phase]):
                action()
