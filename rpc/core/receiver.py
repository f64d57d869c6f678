"""What the backend delivers to: hands each frame and each note to the part that it is for."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farcall.backends.base import OBSERVER, Part
from farcall.backends.datapath.buffers import Margin, size_of
from farcall.rpc import timing
from farcall.rpc.codec.decoder import Undelivered
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames, notes
from farcall.rpc.protocol.control import Deliver, PeerExpected, PeerJoined, PeerLeaving, PeerLost
from farcall.rpc.runtime.clock import Clock
from farcall.rpc.runtime.executor import Executor

from .callee import Callee
from .desk import Desk
from .evictions import Evictions
from .loopback import Loopback
from .membership import Membership
from .open_calls import OpenCalls
from .peer import Peer
from .status import Status

log = logging.getLogger("farcall")

_ALWAYS_TAKEN = 512  # So that a worker that is out of memory can still be told to free some.

Arrived = tuple[int, bytes, Sequence[Part], Any]


class Receiver:
    def __init__(
        self,
        status: Status,
        desk: Desk,
        membership: Membership,
        evictions: Evictions,
        open_calls: OpenCalls,
        callee: Callee,
        loopback: Loopback,
        executor: Executor,
        clock: Clock,
    ) -> None:
        self._status, self._desk, self._membership, self._live = status, desk, membership, membership.live
        self._open_calls, self._callee, self._executor, self._clock = open_calls, callee, executor, clock
        self._evictions = evictions
        self.on_question: Callable[[Any, bytes], None] = lambda route, head: None  # From a tool outside the job.
        self._is_serving, self._margin = False, Margin()
        self._early: list[Arrived] = []  # They came before `serve`, or overtook their sender's greeting.
        loopback.deliver = lambda frame: self.on_frame(membership.me.uid, *frame, None)
        desk.subscribe(Deliver, self._on_note)
        desk.subscribe(PeerExpected, self._on_expected)
        desk.subscribe(PeerJoined, self._review_early)
        desk.subscribe(PeerLost, self._review_early)
        desk.subscribe(PeerLeaving, lambda leaving: self._bid_farewell(membership.peer_of(leaving.peer)))
        membership.watchers += (open_calls.fail_calls_to, callee.abandon)

    def serve(self) -> None:
        self._desk.run(self._begin_serving)

    def _begin_serving(self) -> None:
        self._is_serving = True
        self._review_early(None)

    def on_frame(self, peer: int, head: bytes, parts: Sequence[Part], route: Any) -> None:
        try:
            if peer == OBSERVER:
                self._executor.submit(self._executor.urgent, partial(self.on_question, route), head)
            elif (kind := head[0]) >= frames.NOTES:
                if kind == frames.DISMISSAL:
                    self._desk.run(self._evictions.on_dismissal, peer, head[1:].decode())
                else:
                    self._desk.run(self._desk.control.receive, peer, notes.from_frame(head))
            elif (sender := self._live.get(peer)) is None or not self._is_serving:
                self._desk.run(self._keep, (peer, head, parts, route))
            elif not (self._status.closed or (sender.repeats and sender.has_sent_before(head))):
                if parts or len(head) > _ALWAYS_TAKEN:
                    size = len(head) + size_of(parts)
                    if not self._margin.remains_after(size):
                        head, parts = self._undelivered(head, size), ()
                if kind < frames.RESULT:
                    self._callee.on_request(sender, head, parts, route)
                else:
                    self._open_calls.on_reply(sender, head, parts)
        except Exception as error:
            self._give_up_on(peer, head, route, error)

    def _give_up_on(self, peer: int, head: bytes, route: Any, error: Exception) -> None:
        """The fault is this worker's, so it costs the frame's own call. Only bookkeeping cannot be done without."""
        me = self._membership.me.name
        log.error("farcall failed to handle a message on %r; please report this.", me, exc_info=error)
        fault = f"farcall itself failed on {me!r} as it handled a message ({error!r})"
        sender = self._live.get(peer)
        try:
            if sender is not None and head[0] < frames.RESULT:
                self._callee.fail_unread(
                    sender, head, route, RpcError(f"{fault}. That worker's log has the traceback.")
                )
                return
            if sender is not None and head[0] < frames.NOTES:
                self._open_calls.fail_unread(head, error)
                return
        except Exception:
            log.exception("The call could not be ended either.")
        self.on_lost(peer, f"{fault}, and has given up the link; the other worker is not at fault")

    def on_no_memory(self, peer: int, head: bytes, size: int, route: Any) -> None:
        self.on_frame(peer, self._undelivered(head, size), (), route)

    def _undelivered(self, head: bytes, size: int) -> bytes:
        """The frame goes its usual way, so that its references and its turn are seen to, and fails as it is decoded."""
        return frames.with_pickle(head, pickle.dumps(Undelivered(size, self._membership.me.name)))

    def on_lost(self, peer: int, reason: str) -> None:
        if not self._status.closed:
            self._desk.run(self._desk.control.lose, peer, reason)

    def on_denied(self, reason: str) -> None:
        if not self._status.closed:
            self._desk.run(self._desk.control.deny, reason)

    def _keep(self, frame: Arrived) -> None:
        """At the desk, where its sender may have been admitted meanwhile."""
        if self._is_serving and frame[0] in self._live:
            self._executor.submit(self._executor.urgent, self._deliver_all, [frame])
        elif frame[0] not in self._desk.control.lost:
            self._early.append(frame)

    def _review_early(self, _: object) -> None:
        early, self._early = self._early, []
        ready: list[Arrived] = []
        for frame in early:
            if frame[0] not in self._desk.control.lost:
                (ready if self._is_serving and frame[0] in self._live else self._early).append(frame)
        if ready:
            self._executor.submit(self._executor.urgent, self._deliver_all, ready)

    def _deliver_all(self, arrived: list[Arrived]) -> None:
        for frame in arrived:
            self.on_frame(*frame)

    def _on_note(self, delivered: Deliver) -> None:
        pool, note = self._executor, delivered.note
        if isinstance(note, notes.Notify):
            pool.submit(pool.urgent, _call_notified, note)
        elif peer := self._live.get(delivered.peer):
            pool.submit(pool.urgent, partial(self._callee.withdraw, peer), note)

    def _on_expected(self, expected: PeerExpected) -> None:
        desk = self._desk
        self._clock.later(timing.EXPECTED_JOINER, partial(desk.tell, desk.control.stop_expecting, expected.peer))

    def _bid_farewell(self, peer: Peer) -> None:
        """Tell a leaving worker when its last reply is here, since closing could cut one short."""
        if not peer.lost and any(call.peer is peer for call in self._open_calls.awaited()):
            self._clock.later(timing.TICK, partial(self._bid_farewell, peer))
        else:
            self._desk.post(peer.uid, notes.Farewell())


def _call_notified(note: notes.Notify) -> None:
    try:
        function, args = pickle.loads(note.pickled)
        function(*args)
    except BaseException:
        log.exception("A function given to hooks.notify failed.")
