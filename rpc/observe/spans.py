"""What a trace is made of: the calls as each worker saw them, and its deliveries of those to the one that traces."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from farcall.rpc.timing import NEVER

MAX_SPANS = 500_000  # Of each worker.
STILL_OPEN = "still open"


class CallSpan(NamedTuple):
    is_served: bool
    call_id: int  # Throughout the job.
    function: str
    other_worker: str
    times: list[float]  # The bounds of its phases.
    outcome: str  # The class of its error, or STILL_OPEN.


# The fields of a `CallSpan`, which is several times slower to make and to pickle. They are read only through one.
RawSpan = tuple[bool, int, str, str, list[float], str]


class TraceId(NamedTuple):
    owner: int
    number: int  # It rises with each of that worker's traces.


class Delivery(NamedTuple):
    worker: int
    number: int
    sent: float
    ended: list[RawSpan]  # Since the delivery before.
    open: list[RawSpan]


class Timeline:
    """All that has come from one incarnation of a worker. Deliveries may come twice, and in any order."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock_offset = -NEVER  # How far its clock is ahead. A delivery's journey makes that seem less.
        self.marks: list[tuple[float, str]] = []  # On the clock of the worker that traces.
        self._ended: deque[RawSpan] = deque(maxlen=MAX_SPANS)
        self._open: list[RawSpan] = []
        self._numbers: set[int] = set()
        self._latest = -1

    def add(self, delivery: Delivery, now: float) -> None:
        self.clock_offset = max(self.clock_offset, delivery.sent - now)
        if delivery.number not in self._numbers:
            self._numbers.add(delivery.number)
            self._ended += delivery.ended
        if delivery.number > self._latest:
            self._latest = delivery.number
            self._open = delivery.open

    def spans(self) -> list[CallSpan]:
        ended = [CallSpan(*each) for each in self._ended]
        still_open = [CallSpan(*each) for each in self._open]
        known = {(each.is_served, each.call_id) for each in ended}
        return ended + [each for each in still_open if (each.is_served, each.call_id) not in known]
