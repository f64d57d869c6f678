"""Records a worker's calls while some worker, the owner, is tracing, and delivers them to it as it goes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from farcall.backends.locks import locked
from farcall.rpc import timing
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.call_table import CallTable
from farcall.rpc.core.calls.callee import Callee
from farcall.rpc.core.calls.replier import Replier
from farcall.rpc.core.calls.request import Request
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import GATHERED, ShutdownPhases
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.frames import INTERNAL
from farcall.rpc.runtime.futures import Future
from farcall.rref.ledger import make_id

from .spans import MAX_SPANS, STILL_OPEN, Delivery, RawSpan, TraceId

_MOST_OPEN_MEANWHILE = 1000  # In each direction. The last delivery has them all.


def _outcome(error: BaseException | None) -> str:
    return "" if error is None else type(error).__name__


@dataclass(eq=False, repr=False)
class Recorder:
    _membership: Membership
    _call_table: CallTable
    _callee: Callee
    _replier: Replier
    _phases: ShutdownPhases
    _later: Callable[[float, Callable[[], None]], None]
    _send: Callable[[TraceId, Delivery], Future[Any]]

    def __post_init__(self) -> None:
        self._uid = self._membership.me.uid
        self.lock = threading.RLock()  # For all but appending to `_ended`.
        self._trace: TraceId | None = None
        self._last_over: dict[int, int] = {}  # By owner. To a worker that was stuck, an end may come before its begin.
        self._ended: deque[RawSpan] = deque(maxlen=MAX_SPANS)
        self._numbers = itertools.count()
        self._unanswered: dict[Future[Any], Delivery] = {}  # At most one.
        self._membership.watchers.append(self._on_lost)

    @locked
    def begin(self, trace: TraceId) -> None:
        if trace == self._trace or trace.number <= self._last_over.get(trace.owner, -1):
            return
        if self._trace is not None and self._trace.owner != trace.owner:
            other = self._membership.peer_of(self._trace.owner)
            raise RpcError(f"{other.name!r} is already tracing the job. Use rpc.trace on one worker, once at a time.")
        self._trace = trace
        self._ended.clear()
        self._unanswered = {}
        self._call_table.on_ended = self._called
        self._replier.on_answered = self._served
        self._later(0, partial(self._keep_delivering, trace))

    @locked
    def end(self, trace: TraceId) -> list[Delivery]:
        """All that the owner may lack."""
        self._last_over[trace.owner] = max(trace.number, self._last_over.get(trace.owner, -1))
        if self._trace != trace:
            return []
        deliveries = [*self._unanswered.values(), self._take(MAX_SPANS)]
        self._trace = None
        self._unanswered = {}
        self._call_table.on_ended = None
        self._replier.on_answered = None
        return deliveries

    def _on_lost(self, peer: Peer) -> None:
        trace = self._trace
        if trace is not None and trace.owner == peer.uid:
            self.end(trace)

    @locked
    def _keep_delivering(self, trace: TraceId) -> None:
        if self._trace != trace:
            return
        self._unanswered = {future: each for future, each in self._unanswered.items() if not future.done()}
        # Deliveries must not pile up for an owner that is stuck, nor keep shutdown from finding the job at rest.
        if not self._unanswered and (self._ended or self._phases.phase < GATHERED):
            delivery = self._take(_MOST_OPEN_MEANWHILE)
            with contextlib.suppress(RpcError):  # This worker has shut down.
                future = self._send(trace, delivery)
                self._unanswered[future] = delivery
        self._later(timing.TRACE_DELIVERY, partial(self._keep_delivering, trace))

    @locked
    def take_the_rest(self) -> tuple[TraceId, Delivery] | None:
        return None if self._trace is None else (self._trace, self._take(_MOST_OPEN_MEANWHILE))

    def _take(self, most_open: int) -> Delivery:
        """The open ones first, so that a call that ends meanwhile is in both lists and not in neither."""
        calls = [each for each in self._call_table.awaited() if not each.flags & INTERNAL][:most_open]
        requests = [each for each in self._callee.unanswered() if not each.flags & INTERNAL][:most_open]
        still_open = [self._span_of_call(each, STILL_OPEN) for each in calls]
        still_open += [self._span_of_request(each, STILL_OPEN) for each in requests]
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        return Delivery(self._uid, next(self._numbers), monotonic(), ended, still_open)

    def _called(self, call: Call, error: BaseException | None) -> None:
        if not call.flags & INTERNAL:
            self._ended.append(self._span_of_call(call, _outcome(error)))

    def _served(self, request: Request, error: BaseException | None) -> None:
        if not request.flags & INTERNAL:
            self._ended.append(self._span_of_request(request, _outcome(error)))

    def _span_of_call(self, call: Call, outcome: str) -> RawSpan:
        times = [call.started, call.encoded_at, monotonic()] if call.encoded_at else [call.started, monotonic()]
        return False, make_id(self._uid, call.id), call.name, call.peer.name, times, outcome

    def _span_of_request(self, request: Request, outcome: str) -> RawSpan:
        times = [request.arrived, *(request.times or ())[:3], monotonic()]
        return True, make_id(request.peer.uid, request.id), request.title, request.peer.name, times, outcome
