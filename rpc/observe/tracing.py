"""`trace`: has every worker record its calls, collects them as they come, and writes them on one timeline."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from farcall.backends.interrupts import Deferred
from farcall.backends.locks import locked
from farcall.rpc import timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import bookkeeping, read_clock
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.request import Request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED, GATHERED
from farcall.rpc.errors import RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.protocol.control import PeerJoined
from farcall.rpc.protocol.frames import INTERNAL
from farcall.rpc.protocol.messages import Notify
from farcall.rpc.runtime.futures import Future
from farcall.rref.ledger import make_id

from . import trace_format
from .spans import MAX_SPANS, STILL_OPEN, Delivery, RawSpan, Timeline, TraceId

log = logging.getLogger("farcall")

_CLOCK_SAMPLES = 15
_MOST_OPEN_MEANWHILE = 1000  # In each direction. The last delivery has them all.


def _outcome(error: BaseException | None) -> str:
    return "" if error is None else type(error).__name__


class _Recorder:
    """Records a worker's calls while some worker, the owner, is tracing, and delivers them to it as it goes."""

    def __init__(self) -> None:
        self._agent = current.agent()
        self._uid = self._agent.me.uid
        self.lock = threading.RLock()  # For all but appending to `_ended`.
        self._trace: TraceId | None = None
        self._last_over: dict[int, int] = {}  # By owner. To a worker that was stuck, an end may come before its begin.
        self._ended: deque[RawSpan] = deque(maxlen=MAX_SPANS)
        self._numbers = itertools.count()
        self._unanswered: dict[Future[Any], Delivery] = {}  # At most one.
        self._agent.membership.watchers.append(self._on_lost)
        self._agent.shutdown_phases.at(DRAINED, self._deliver_the_rest)

    @locked
    def begin(self, trace: TraceId) -> None:
        if trace == self._trace or trace.number <= self._last_over.get(trace.owner, -1):
            return
        if self._trace is not None and self._trace.owner != trace.owner:
            other = self._agent.membership.peer_of(self._trace.owner)
            raise RpcError(f"{other.name!r} is already tracing the job. Use rpc.trace on one worker, once at a time.")
        self._trace = trace
        self._ended.clear()
        self._unanswered = {}
        self._agent.call_table.on_ended = self._called
        self._agent.replier.on_answered = self._served
        self._deliver_after(0, trace)

    @locked
    def end(self, trace: TraceId) -> list[Delivery]:
        """All that the owner may lack."""
        self._last_over[trace.owner] = max(trace.number, self._last_over.get(trace.owner, -1))
        if self._trace != trace:
            return []
        deliveries = [*self._unanswered.values(), self._take(MAX_SPANS)]
        self._trace = None
        self._unanswered = {}
        self._agent.call_table.on_ended = None
        self._agent.replier.on_answered = None
        return deliveries

    def _on_lost(self, peer: Peer) -> None:
        trace = self._trace
        if trace is not None and trace.owner == peer.uid:
            self.end(trace)

    def _deliver_after(self, seconds: float, trace: TraceId) -> None:
        pool = self._agent.executor
        self._agent.timer.later(seconds, lambda: pool.submit(pool.urgent, self._keep_delivering, trace))

    @locked
    def _keep_delivering(self, trace: TraceId) -> None:
        if self._trace != trace:
            return
        self._unanswered = {future: each for future, each in self._unanswered.items() if not future.done()}
        # Deliveries must not pile up for an owner that is stuck, nor keep shutdown from finding the job at rest.
        if not self._unanswered and (self._ended or self._agent.shutdown_phases.phase < GATHERED):
            delivery = self._take(_MOST_OPEN_MEANWHILE)
            with contextlib.suppress(RpcError):  # This worker has shut down.
                owner = self._agent.membership.peer_of(trace.owner)
                future = self._agent.caller.start(owner, _receive, (trace, delivery), None, 0)
                self._unanswered[future] = delivery
        self._deliver_after(timing.TRACE_DELIVERY, trace)

    @locked
    def _deliver_the_rest(self) -> None:
        """It goes as a control message, since shutdown allows no more calls by now."""
        if self._trace is not None:
            rest = (self._trace, self._take(_MOST_OPEN_MEANWHILE))
            self._agent.control_plane.post(self._trace.owner, Notify(pickle.dumps((_receive, rest))))

    def _take(self, most_open: int) -> Delivery:
        """The open ones first, so that a call that ends meanwhile is in both lists and not in neither."""
        calls = [each for each in self._agent.call_table.awaited() if not each.flags & INTERNAL][:most_open]
        requests = [each for each in self._agent.callee.unanswered() if not each.flags & INTERNAL][:most_open]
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


@bookkeeping
def _begin(trace: TraceId) -> None:
    current.agent().extensions.get(_Recorder).begin(trace)


@bookkeeping
def _end(trace: TraceId) -> list[Delivery]:
    agent = current.agent_or_none()
    return [] if agent is None else agent.extensions.get(_Recorder).end(trace)


@bookkeeping
def _receive(trace: TraceId, delivery: Delivery) -> None:
    agent = current.agent_or_none()
    if agent is not None:
        agent.extensions.get(_Collector).add(trace, delivery)


class _Collector:
    """The side of the worker that traces."""

    def __init__(self) -> None:
        agent = current.agent()
        self._membership = agent.membership
        self._caller = agent.caller
        self._control_plane = agent.control_plane
        self.lock = threading.RLock()
        self._numbers = itertools.count()
        self._trace: TraceId | None = None
        self._timelines: dict[int, Timeline] = {}
        agent.control_plane.subscribe(PeerJoined, self._on_joined)
        agent.membership.watchers.append(self._on_lost)

    @locked
    def open(self) -> TraceId:
        me = self._membership.me
        if self._trace is not None:
            raise RpcError(f"{me.name!r} is already tracing the job. Use rpc.trace on one worker, once at a time.")
        self._timelines = {}
        self._trace = TraceId(me.uid, next(self._numbers))
        return self._trace

    def _timeline(self, uid: int) -> Timeline:
        return self._timelines.get(uid) or self._timelines.setdefault(uid, Timeline(self._membership.peer_of(uid).name))

    @locked
    def add(self, trace: TraceId, delivery: Delivery) -> None:
        if trace == self._trace:
            self._timeline(delivery.worker).add(delivery, monotonic())

    def _tell(self, uid: int, function: Callable[[TraceId], object], trace: TraceId) -> None:
        """Unlike a call, a control message has no timeout, and so reaches a stuck worker when it wakes."""
        self._control_plane.post(uid, Notify(pickle.dumps((function, (trace,)))))

    def _on_joined(self, joined: PeerJoined) -> None:
        """In the control plane, so the message goes with the answer that the joiner's `init_rpc` waits for."""
        trace = self._trace
        if trace is not None:
            self._timeline(joined.peer).marks.append((monotonic(), "joined"))
            self._tell(joined.peer, _begin, trace)

    def _on_lost(self, peer: Peer) -> None:
        if self._trace is not None:
            self._timeline(peer.uid).marks.append((monotonic(), f"lost: {peer.gone}"))

    def _ask_all(self, function: Callable[[TraceId], object], trace: TraceId) -> Iterator[tuple[Peer, Any]]:
        """The answers of the workers that are neither lost nor stuck."""
        peers = list(self._membership.live.values())
        futures = [self._caller.start(peer, function, (trace,), None, timing.TRACE_ANSWER) for peer in peers]
        for peer, future in zip(peers, futures, strict=True):
            self._timeline(peer.uid)
            try:
                yield peer, future.wait()
            except RpcTimeoutError:
                log.warning("Worker %r does not answer, so the trace may lack some of its calls.", peer.name)
                self._timeline(peer.uid).marks.append((monotonic(), "does not answer"))
                self._tell(peer.uid, function, trace)
            except WorkerLostError:
                pass

    def begin(self, trace: TraceId) -> None:
        for _ in self._ask_all(_begin, trace):
            pass

    def finish(self, trace: TraceId) -> None:
        with contextlib.suppress(RpcError):  # This worker has shut down, and has what was delivered until then.
            for peer, deliveries in self._ask_all(_end, trace):
                for delivery in deliveries:
                    self.add(trace, delivery)
                with contextlib.suppress(RpcError):
                    self._timeline(peer.uid).clock_offset = self._clock_offset(peer)

    def _clock_offset(self, peer: Peer) -> float:
        """Judged from the quickest of a few round trips."""
        offsets = {}  # By the time that the round trip took.
        for _ in range(_CLOCK_SAMPLES):
            before = monotonic()
            theirs: float = self._caller.sync(peer, read_clock, timeout=timing.TRACE_ANSWER)
            after = monotonic()
            offsets[after - before] = theirs - (before + after) / 2
        return offsets[min(offsets)]

    @locked
    def conclude(self, trace: TraceId) -> dict[int, Timeline]:
        timelines = self._timelines
        self._trace = None
        self._timelines = {}
        for uid in list(self._membership.live):  # For one that has just joined, or if Ctrl-C cut `finish` short.
            self._tell(uid, _end, trace)
        return dict(sorted(timelines.copy().items()))


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the calls of all workers, those that join or die meanwhile too, and write them to `path` at the end.

    The file is for Perfetto. It has the last 500,000 calls of each worker, each with its outcome, and lacks only the
    last half second of a worker that died. Use it on one worker.
    """
    agent = current.agent()
    origin = monotonic()
    path = os.path.abspath(path)
    with open(path, "a", encoding="utf-8"):  # A bad path should fail before the run, not after it.
        pass
    collector = agent.extensions.get(_Collector)
    this_trace = None
    has_begun = False
    try:
        with Deferred():
            this_trace = collector.open()
        collector.begin(this_trace)
        has_begun = True
        yield
    finally:
        if this_trace is not None and not agent.status.is_forked_child:  # A child leaves the trace to its parent.
            try:
                collector.finish(this_trace)
            finally:
                timelines = collector.conclude(this_trace)
                if has_begun:
                    trace_format.write(path, timelines, origin)
