"""A call as its callee sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import size_of
from farcall.rpc.codec import names
from farcall.rpc.protocol.frames import METHOD, PICKLE_APART, REQUEST
from farcall.rpc.protocol.states import (
    ARRIVED,
    NEEDS_TURN,
    NEEDS_VALUE,
    QUEUED,
    RUNNING,
    Stateful,
)
from farcall.rpc.runtime.activities import OnThread
from farcall.rpc.runtime.context import Baggage
from farcall.rpc.runtime.event_loop import Running
from farcall.rpc.runtime.gate import Turn
from farcall.rpc.runtime.waits import Strand, Waitable
from farcall.rpc.timing import NEVER
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import RRef

from .packer import split_pickle
from .peer import Peer
from .slot import Slot

# What the callee has heard of the caller's interest. It only ever rises. In the end the callee may give up too.
WANTED, WITHDRAWN, CANCELLED, DISMISSED = range(4)
_LABEL_START = REQUEST.size


class Request(Waitable, Stateful):
    """Reads its frame. What needs other parts, the extras and the target, is left to `Callee`."""

    __slots__ = (
        "after", "arrival", "arrived", "baggage", "began", "callers_deadline", "creates", "data", "deadline", "depth",
        "due", "extras", "flags", "future", "handles", "id", "interest", "is_small", "kind", "label", "last_search",
        "on_unwanted", "parts", "peer", "ref", "route", "running", "size", "strand", "tally", "target", "times", "turn",
    )  # fmt: skip

    def __init__(self, peer: Peer, head: bytes, parts: Sequence[Part], route: Any) -> None:
        self.kind, self.flags, self.id, extras_size, label_size, self.depth, left, deadline, self.ref, self.after = (
            REQUEST.unpack_from(head)
        )
        start = _LABEL_START + label_size
        self.state, self.interest = ARRIVED, WANTED
        self.peer, self.route = peer, route
        self.label = label = head[_LABEL_START:start]
        self.extras = head[start : start + extras_size] if extras_size else b""
        self.data: bytes | memoryview = head[start + extras_size :]
        self.parts, self.is_small = parts, not parts
        self.tally = tally = peer.served[label]
        self.size = size = len(self.data) + size_of(parts) if parts else len(self.data)
        tally.bytes_in += size
        if parts and self.flags & PICKLE_APART:
            self.data, self.parts = split_pickle(parts)

        # The caller has stopped waiting for certain by `deadline`, and probably by `due`. See `lateness`.
        self.arrived = self.began = now = monotonic()
        self.callers_deadline, self.deadline = deadline, now + left if left else NEVER
        if left and self.deadline - deadline < peer.clock_offset:
            peer.clock_offset = self.deadline - deadline
        self.due = deadline + peer.clock_offset

        self.handles: Sequence[RRef[Any]] = ()
        self.arrival: bytes | None = None  # The baggage, before it is unpacked.
        self.baggage: Baggage | None = None
        self.target: Slot | None = None
        self.creates: Slot | None = None
        self.turn: Turn | None = None
        self.strand: Strand | None = None  # The thread that runs it, since `began`.
        self.running: Running | None = None  # While it is awaiting.
        self.future: Waitable | None = None  # While it is deferred, if the future is farcall's.
        self.times: list[float] | None = None  # Only while someone observes.
        self.last_search: object = None  # For a cycle.
        self.on_unwanted: Callable[[], object] | None = None

    def when_unwanted(self, action: Callable[[], object]) -> None:
        """Run a quick action if the caller gives up or is lost, or has already. It may run more than once."""
        self.on_unwanted = action
        if self.interest != WANTED:
            action()

    @property
    def name(self) -> str:
        return names.display(self.label)

    @property
    def title(self) -> str:
        """The name, and for a method its class, which only the callee knows."""
        class_name = slot.class_name() if (slot := self.target) is not None and self.kind == METHOD else ""
        return f"{class_name}.{self.name}" if class_name else self.name

    def describe(self) -> str:
        return f"{self.name} (called by {self.peer.name!r})"

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        state = self.state
        if state == RUNNING and self.strand is not None:
            return (OnThread(self.strand, self.began),)
        blocker = (
            self.target if state == NEEDS_VALUE else self.turn if state == NEEDS_TURN else self.running or self.future
        )
        return () if blocker is None else (blocker,)

    def likeness(self) -> object:
        return self.label

    def is_heeded(self) -> bool:
        """Whether it has yet to start on a value that someone waits for."""
        return self.state == QUEUED and (slot := self.creates) is not None and slot.is_heeded()


# The request that the running code serves. A context variable, so that it follows `async def` handlers too.
current_request: ContextVar[Request | None] = ContextVar("farcall_request", default=None)


def this_request() -> Request:
    """For a function that only ever runs as a call."""
    request = current_request.get()
    assert request is not None
    return request


class CurrentCall:
    """What a running function can learn about the call that it serves."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @property
    def caller(self) -> WorkerInfo:
        return self._request.peer.info

    @property
    def deadline(self) -> float | None:
        """When the caller stops waiting, on this worker's `time.monotonic()`. None if it never does."""
        return None if self._request.deadline == NEVER else self._request.deadline

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the result any more: the caller cancelled, timed out or was lost."""
        request = self._request
        return request.interest != WANTED or monotonic() > request.deadline
