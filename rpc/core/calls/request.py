"""A call as its callee sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any, Final

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import size_of
from farcall.rpc.codec import names
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import ARRIVED, NEEDS_TICKET, NEEDS_VALUE, QUEUED, RUNNING
from farcall.rpc.runtime import context
from farcall.rpc.runtime.activities import OnThread
from farcall.rpc.runtime.context import Baggage
from farcall.rpc.runtime.event_loop import RunningCoroutine
from farcall.rpc.runtime.fifo_lock import LockTicket
from farcall.rpc.runtime.waits import Stateful, ThreadState, Waitable
from farcall.rpc.timing import NEVER
from farcall.rref.handle import RRef

from .packer import split_pickle

# What the callee has heard of the caller's interest in the outcome. It only ever rises.
WANTED: Final = 0
WITHDRAWN: Final = 1  # The call has timed out.
CANCELLED: Final = 2  # It was cancelled, or its caller is lost.
DISMISSED: Final = 3  # The callee has given up too.


class Request(Stateful):
    """Reads its frame. What needs other parts, the extras and the target, is left to `Callee`."""

    def __init__(self, peer: Peer, head: bytes, parts: Sequence[Part], route: Any) -> None:
        super().__init__(ARRIVED)
        kind, flags, call_id, extras_size, label_size, depth, left, deadline, ref, previous_id = (
            frames.REQUEST.unpack_from(head)
        )
        self.peer = peer
        self.route = route  # The backend's way back for the reply.
        self.kind: int = kind
        self.flags: int = flags
        self.id: int = call_id
        self.depth: int = depth
        self.ref: int = ref
        self.previous_id: int = previous_id
        self.interest = WANTED

        extras_start: int = frames.REQUEST_BYTES + label_size
        data_start: int = extras_start + extras_size
        self.label = head[frames.REQUEST_BYTES : extras_start]
        self.extras = head[extras_start:data_start]
        self.data: bytes | memoryview = head[data_start:]
        self.parts = parts
        self.is_small = not parts
        self.size = len(head) - data_start + (size_of(parts) if parts else 0)
        if parts and self.flags & frames.PICKLE_APART:
            self.data, self.parts = split_pickle(parts)
        self.stats = peer.served.of(self.label)

        # By `deadline` the caller has stopped waiting for certain, and by `likely_deadline` probably. The two are on
        # this worker's clock, and `callers_deadline` is on the caller's. See `deadline_check.py`.
        self.arrived = monotonic()
        self.began = self.arrived
        self.callers_deadline: float = deadline
        self.deadline: float = self.arrived + left if left else NEVER
        if left:
            peer.clock_offset = min(peer.clock_offset, self.deadline - self.callers_deadline)
        self.likely_deadline = self.callers_deadline + peer.clock_offset

        self.handles: Sequence[RRef[Any]] = ()
        self.methods: frames.Methods = ()
        self.packed_baggage: bytes | None = None
        self.baggage: Baggage | None = None
        self.target: Slot | None = None  # The value that a method or a fetch is about.
        self.creates: Slot | None = None  # Where the result of a `remote` call goes.
        self.lock_ticket: LockTicket | None = None  # If the target is @serial.
        self.thread: ThreadState | None = None  # The one that runs it, since `began`.
        self.running: RunningCoroutine | None = None  # While it is awaiting.
        self.future: Waitable | None = None  # While it is deferred, if the future is farcall's.
        self.stop_deferring: Callable[[], object] | None = None  # Makes its future let go of it.
        self.times: list[float] | None = None  # Only while someone observes.
        self.last_search: object = None  # The latest search for a cycle that has passed through it.
        self.on_unwanted: Callable[[], object] | None = None

    def when_unwanted(self, action: Callable[[], object]) -> None:
        """Run a quick action if the caller gives up or is lost, or has already. It may run more than once."""
        self.on_unwanted = action
        if self.interest != WANTED:
            action()

    def let_go(self) -> None:
        """It is answered. A context or a traceback may keep it for long, and must not keep these."""
        self.route = None
        self.target = None
        self.creates = None
        self.baggage = None
        self.lock_ticket = None
        self.running = None
        self.future = None
        if self.stop_deferring is not None:
            self.stop_deferring()
            self.stop_deferring = None

    def note_time(self) -> None:
        if self.times is not None:
            self.times.append(monotonic())

    @property
    def name(self) -> str:
        return names.display(self.label)

    def class_name(self) -> str:
        """For a method whose value has been made. Otherwise it is empty."""
        slot = self.target
        return slot.class_name() if slot is not None and self.kind == frames.METHOD else ""

    @property
    def title(self) -> str:
        class_name = self.class_name()
        return f"{class_name}.{self.name}" if class_name else self.name

    def count(self, reply_size: int, has_failed: bool) -> None:
        """Add it to the stats. One that never got a thread has spent all its time in the queue."""
        now = monotonic()
        began = now if self.thread is None else self.began
        self.stats.count(now - self.arrived, self.size, reply_size, has_failed)
        self.stats.queue_seconds += began - self.arrived
        self.stats.run_seconds += now - began

    def describe(self) -> str:
        return f"{self.name} (called by {self.peer.name!r})"

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        blocker: Waitable | None
        if self.state == RUNNING and self.thread is not None:
            blocker = OnThread(self.thread, self.began)
        elif self.state == NEEDS_VALUE:
            blocker = self.target
        elif self.state == NEEDS_TICKET:
            blocker = self.lock_ticket
        else:
            blocker = self.running or self.future
        return () if blocker is None else (blocker,)

    def likeness(self) -> object:
        return self.label

    def is_heeded(self) -> bool:
        """Whether it has yet to start on a value that someone waits for."""
        slot = self.creates
        return self.state == QUEUED and slot is not None and slot.is_heeded()


# The request that the running code serves. A context variable, so that it follows `async def` handlers too.
# New calls take their depth from it, and that decides how they are scheduled.
current_request: Final[ContextVar[Request | None]] = ContextVar("farcall_request", default=None)


def served_request() -> Request | None:
    """Like `current_request`, but None in a future's callback, which is no part of the call that has finished it."""
    return None if context.is_in_callback.get() else current_request.get()


def this_request() -> Request:
    """For a function that only ever runs as a call."""
    request = current_request.get()
    assert request is not None
    return request
