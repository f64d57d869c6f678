"""`trace`: has every worker record its calls, collects them as they come, and writes them on one timeline."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from farcall.backends.interrupts import Deferred
from farcall.backends.locks import locked
from farcall.rpc import timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import bookkeeping, read_clock
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.errors import RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.protocol.control import PeerJoined
from farcall.rpc.protocol.messages import Notify
from farcall.rpc.runtime.futures import Future

from . import trace_format
from .recorder import Recorder
from .spans import Delivery, Timeline, TraceId

log = logging.getLogger("farcall")

_CLOCK_SAMPLES = 15


def _new_recorder() -> Recorder:
    agent = current.agent()
    pool = agent.executor

    def later(seconds: float, action: Callable[[], None]) -> None:
        agent.timer.later(seconds, lambda: pool.submit(pool.urgent, lambda _: action(), None))

    def send(trace: TraceId, delivery: Delivery) -> Future[Any]:
        return agent.caller.start(agent.membership.peer_of(trace.owner), _receive, (trace, delivery), None, 0)

    def send_the_rest() -> None:
        """It goes as a control message, since shutdown allows no more calls by now."""
        rest = recorder.take_the_rest()
        if rest is not None:
            trace, _ = rest
            agent.control_plane.post(trace.owner, Notify(pickle.dumps((_receive, rest))))

    recorder = Recorder(
        agent.membership, agent.call_table, agent.callee, agent.replier, agent.shutdown_phases, later, send
    )
    agent.shutdown_phases.at(DRAINED, send_the_rest)
    return recorder


@bookkeeping
def _begin(trace: TraceId) -> None:
    current.agent().extensions.get(_new_recorder).begin(trace)


@bookkeeping
def _end(trace: TraceId) -> list[Delivery]:
    agent = current.agent_or_none()
    return [] if agent is None else agent.extensions.get(_new_recorder).end(trace)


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
    """Record the calls of all workers, those that join or die meanwhile too, and write them to `path` at the end."""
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
