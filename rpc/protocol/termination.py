"""Agrees that a fixed-size job is finished: a state machine with no I/O, threads or clock.

The coordinator polls every live worker in waves. A worker reports once it has called `shutdown` and is idle, with a
count of all that it has done. Two waves with equal counts mean that nothing runs or is on its way, and end a stage.
The first stage only asks who has called `shutdown`, so one wave ends it, and nobody need be idle.
"""

from __future__ import annotations

from collections.abc import Callable, Set

from .messages import Done, Poll, Report, TerminationMessage

# The workers call `shutdown`; calls finish; references are released or collected; carriers get ready to close.
GATHERING, SERVING, RELEASING, CLOSING, FINISHED = range(5)


class Termination:
    def __init__(self, me: int, live: Set[int], post: Callable[[int, TerminationMessage], None]) -> None:
        self._me = me
        self._live = live
        self._post = post
        self.stage = GATHERING
        self.check_leaks = False
        self.polls: dict[int, int] = {}  # The waves that wait for this worker's report, by who asked.
        self.unreported: set[int] = set()
        self._has_begun = False  # Whether this worker has called `shutdown`.
        self._is_leading = False  # Whether it is the coordinator, and has begun to poll.
        self._wave = 0
        self._counts: dict[int, int] = {}
        self._previous: dict[int, int] | None = None  # The counts of the wave before.

    def begin(self, check_leaks: bool, coordinator: int) -> None:
        self._has_begun = True
        self.check_leaks |= check_leaks
        self.follow(coordinator)

    def follow(self, coordinator: int) -> None:
        if self._has_begun and coordinator == self._me and not self._is_leading:
            self._is_leading = True
            self._start_wave()

    def _start_wave(self) -> None:
        self._wave += 1
        self._counts = {}
        self.unreported = {self._me, *self._live}
        self.polls[self._me] = self._wave
        for peer in sorted(self._live):
            self._post(peer, Poll(self._wave, self.stage, self.check_leaks))

    def report(self, count: int) -> None:
        """The caller has done its part of `stage`, and is idle."""
        polls = self.polls
        self.polls = {}
        for asker, wave in polls.items():
            message = Report(wave, self.stage, self.check_leaks, count)
            if asker == self._me:
                self.handle(asker, message)
            else:
                self._post(asker, message)

    def handle(self, sender: int, message: TerminationMessage) -> None:
        if isinstance(message, Done):
            self.stage = FINISHED
            return
        self.check_leaks |= message.check_leaks
        # A coordinator that died may have told only some workers of a new stage.
        if message.stage > self.stage:
            self.stage = message.stage
            if self._is_leading:
                self._previous = None
                self._start_wave()
        if isinstance(message, Poll):
            self.polls[sender] = message.wave
        elif message.wave == self._wave and sender in self.unreported:
            self._counts[sender] = message.work_done
            self._reported(sender)

    def _reported(self, peer: int) -> None:
        self.unreported.remove(peer)
        if self.unreported or self.stage == FINISHED:
            return
        if self.stage == CLOSING:
            self.stage = FINISHED
            for other in sorted(self._live):
                self._post(other, Done())
            return
        if self.stage == GATHERING or self._counts == self._previous:
            self.stage += 1
            self._previous = None
        else:
            self._previous = self._counts
        self._start_wave()

    def admit(self, peer: int) -> None:
        if self._is_leading:
            self.unreported.add(peer)
            self._post(peer, Poll(self._wave, self.stage, self.check_leaks))

    def lose(self, peer: int, was_coordinator: bool) -> None:
        self.polls.pop(peer, None)
        self._previous = None
        if was_coordinator and self.stage == CLOSING:
            self.stage = FINISHED
        elif self.stage == GATHERING and self._is_leading:
            self.unreported.discard(peer)
            self.unreported.add(self._me)  # This worker is asked again, since it may now have a restart to wait for.
            self.polls[self._me] = self._wave
        elif peer in self.unreported:
            self._reported(peer)
