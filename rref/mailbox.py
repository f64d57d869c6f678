"""Delivers each peer's control messages in order and exactly once, even if batches are reordered or repeated."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

MAX_BATCH = 4096


class ControlBatch(NamedTuple):
    first: int  # The number of its first message.
    messages: list[Any]
    received: int  # How many messages its sender has received in the other direction.


@dataclass(slots=True)
class _PeerQueue:
    unacknowledged: deque[Any] = field(default_factory=deque)
    acknowledged: int = 0
    sent: int = 0
    received: int = 0
    early: dict[int, Any] = field(default_factory=dict)  # Messages that have overtaken others, by number.


class ControlMailbox:
    def __init__(self) -> None:
        self._queues: defaultdict[int, _PeerQueue] = defaultdict(_PeerQueue)
        self.due: set[int] = set()  # The peers that are owed messages or an acknowledgement.
        self._unsettled: set[int] = set()

    def post(self, peer: int, message: object) -> None:
        self._queues[peer].unacknowledged.append(message)
        self.due.add(peer)
        self._unsettled.add(peer)

    def take(self) -> list[tuple[int, ControlBatch]]:
        batches = []
        due = sorted(self.due)
        self.due = set()
        for peer in due:
            queue = self._queues[peer]
            start = queue.sent - queue.acknowledged
            messages = list(islice(queue.unacknowledged, start, start + MAX_BATCH))
            batches.append((peer, ControlBatch(queue.sent, messages, queue.received)))
            queue.sent += len(messages)
            if len(messages) == MAX_BATCH:
                self.due.add(peer)
        return batches

    def retry(self, peer: int, batch: ControlBatch) -> None:
        """The batch could not be sent."""
        queue = self._queues.get(peer)
        if queue is not None:
            queue.sent = max(min(queue.sent, batch.first), queue.acknowledged)
            self.due.add(peer)

    def receive(self, peer: int, batch: ControlBatch) -> list[Any]:
        """The messages that are now next in order."""
        queue = self._queues[peer]
        while queue.acknowledged < batch.received:
            queue.unacknowledged.popleft()
            queue.acknowledged += 1
        queue.sent = max(queue.sent, queue.acknowledged)
        if not queue.unacknowledged:
            self._unsettled.discard(peer)
        if not batch.messages:
            return []
        self.due.add(peer)
        if batch.first == queue.received and not queue.early:
            queue.received += len(batch.messages)
            return batch.messages
        for number, message in enumerate(batch.messages, batch.first):
            if number >= queue.received:
                queue.early[number] = message
        ready = []
        while queue.received in queue.early:
            ready.append(queue.early.pop(queue.received))
            queue.received += 1
        return ready

    def forget(self, peer: int) -> None:
        self._queues.pop(peer, None)
        self.due.discard(peer)
        self._unsettled.discard(peer)

    def settled(self) -> bool:
        """Whether every message posted here has been handled at the other end."""
        return not self._unsettled
