"""Finds the workers whose Python has stopped answering: a state machine with no I/O, threads or clock."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .messages import Ping


class HeartbeatMonitor:
    def __init__(self, post: Callable[[int, Ping], None]) -> None:
        self._post = post
        self._silent_for: dict[int, float] = {}  # Those with an unanswered ping.

    def make_round(self, limits: Mapping[int, float], interval: float) -> list[int]:
        """Pings each peer that has answered its last ping. Returns the peers that have been silent for their limit.

        Silence is counted in rounds, and not on a clock, so a watcher that was itself held up blames nobody.
        """
        for peer in sorted(limits):
            if peer in self._silent_for:
                self._silent_for[peer] += interval
            else:
                self._silent_for[peer] = 0.0
                self._post(peer, Ping())
        return [peer for peer in sorted(limits) if self._silent_for[peer] >= limits[peer]]

    def stop_waiting_for(self, peer: int) -> None:
        self._silent_for.pop(peer, None)
