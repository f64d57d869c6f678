"""Gives each frame that arrives to the callee, the call table or the control plane, on whichever thread read it."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from farcall.backends.base import OBSERVER, Part
from farcall.backends.datapath.buffers import Margin, size_of
from farcall.rpc import timing
from farcall.rpc.codec.decoder import Undelivered
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.evictions import Evictions
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.status import Status
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames, messages
from farcall.rpc.protocol.control import Deliver, PeerExpected, PeerJoined, PeerLeaving, PeerLost
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.timer_thread import TimerThread

from .call_table import CallTable
from .callee import Callee

log = logging.getLogger("farcall")

_ALWAYS_TAKEN: Final = 512  # So that a worker that is out of memory can still be told to free some.


class Dispatcher:
    """The backend's `Receiver`."""

    def __init__(
        self,
        status: Status,
        control_plane: ControlPlane,
        membership: Membership,
        evictions: Evictions,
        call_table: CallTable,
        callee: Callee,
        executor: Executor,
        timer: TimerThread,
        answer_tool: Callable[[Any, bytes], None],
    ) -> None:
        self._status = status
        self._control_plane = control_plane
        self._control = control_plane.control
        self._membership = membership
        self._evictions = evictions
        self._call_table = call_table
        self._callee = callee
        self._executor = executor
        self._timer = timer
        self._answer_tool = answer_tool
        self._is_serving = False
        self._margin = Margin()
        # The deliveries, by sender, of frames that came before this worker began to serve or overtook their sender's
        # greeting. The control plane's lock guards this.
        self._early: dict[int, list[Callable[[], None]]] = {}
        control_plane.subscribe(Deliver, self._on_control_message)
        control_plane.subscribe(PeerExpected, self._on_expected)
        control_plane.subscribe(PeerJoined, self._review_early)
        control_plane.subscribe(PeerLost, self._review_early)
        control_plane.subscribe(PeerLeaving, self._on_leaving)
        membership.watchers.append(call_table.fail_calls_to)
        membership.watchers.append(callee.on_caller_lost)

    def serve(self) -> None:
        self._control_plane.run(self._begin_serving)

    def _begin_serving(self) -> None:
        self._is_serving = True
        self._review_early(None)

    def on_frame(self, peer: int, head: bytes, parts: Sequence[Part], route: Any) -> None:
        try:
            self._dispatch(peer, head, parts, route)
        except Exception as error:
            self._on_own_fault(peer, head, route, error)

    def _dispatch(self, peer: int, head: bytes, parts: Sequence[Part], route: Any) -> None:
        sender = self._membership.live.get(peer)
        if peer == OBSERVER:
            self._executor.submit(self._executor.urgent, partial(self._answer_tool, route), head)
        elif head[0] == frames.DISMISSAL:
            self._control_plane.run(self._evictions.on_dismissal, peer, head[1:].decode())
        elif head[0] >= frames.CONTROL:
            self._control_plane.run(self._control.receive, peer, messages.from_frame(head))
        elif sender is None or not self._is_serving:
            self._control_plane.run(self._keep, peer, partial(self.on_frame, peer, head, parts, route))
        elif not (self._status.closed or sender.has_sent_before(head)):
            self._dispatch_call(sender, head, parts, route)

    def _dispatch_call(self, sender: Peer, head: bytes, parts: Sequence[Part], route: Any) -> None:
        if parts or len(head) > _ALWAYS_TAKEN:
            size = len(head) + size_of(parts)
            if not self._margin.remains_after(size):
                head = self._undelivered(head, size)
                parts = ()
        if sender.reservations:
            parts = sender.with_reserved_parts(head, parts)
        if head[0] < frames.RESULT:
            self._callee.on_request(sender, head, parts, route)
        else:
            self._call_table.on_reply(sender, head, parts)

    def _on_own_fault(self, peer: int, head: bytes, route: Any, error: Exception) -> None:
        """The fault costs the frame's own call. Only a control message cannot be done without, and costs the link."""
        me = self._membership.me.name
        log.error("farcall failed to handle a message on %r; please report this.", me, exc_info=error)
        fault = f"farcall itself failed on {me!r} as it handled a message ({error!r})"
        sender = self._membership.live.get(peer)
        try:
            if sender is not None and head[0] < frames.RESULT:
                failure = RpcError(f"{fault}. That worker's log has the traceback.")
                self._callee.fail_unread(sender, head, route, failure)
                return
            if sender is not None and head[0] < frames.CONTROL:
                self._call_table.fail_unread(head, error)
                return
        except Exception:
            log.exception("The call could not be ended either.")
        self.on_lost(peer, f"{fault}, and has given up the link; the other worker is not at fault")

    def on_no_memory(self, peer: int, head: bytes, size: int, route: Any) -> None:
        self.on_frame(peer, self._undelivered(head, size), (), route)

    def _undelivered(self, head: bytes, size: int) -> bytes:
        """The frame goes its usual way, so that its references are seen to, and fails only as it is decoded."""
        return frames.with_pickle(head, pickle.dumps(Undelivered(size, self._membership.me.name)))

    def on_lost(self, peer: int, reason: str) -> None:
        if not self._status.closed:
            self._control_plane.run(self._control.lose, peer, reason)

    def on_denied(self, reason: str) -> None:
        if not self._status.closed:
            self._control_plane.run(self._control.deny, reason)

    # These run in the control plane.

    def _keep(self, peer: int, deliver: Callable[[], None]) -> None:
        self._early.setdefault(peer, []).append(deliver)
        self._review_early(None)  # The sender may have been admitted since the frame was looked at.

    def _review_early(self, _: object) -> None:
        for peer in list(self._early):
            if peer in self._control.lost:
                del self._early[peer]
            elif self._is_serving and peer in self._membership.live:
                self._executor.submit(self._executor.urgent, _call_each, self._early.pop(peer))

    def _on_control_message(self, delivered: Deliver) -> None:
        pool = self._executor
        sender = self._membership.live.get(delivered.peer)
        if isinstance(delivered.message, messages.Notify):
            pool.submit(pool.urgent, _call_notified, delivered.message)
        elif sender is not None:
            pool.submit(pool.urgent, partial(self._callee.withdraw, sender), delivered.message)

    def _on_expected(self, expected: PeerExpected) -> None:
        stop_expecting = partial(self._control_plane.tell, self._control.stop_expecting, expected.peer)
        self._timer.later(timing.EXPECTED_JOINER, stop_expecting)

    def _on_leaving(self, leaving: PeerLeaving) -> None:
        self._say_farewell(self._membership.peer_of(leaving.peer))

    def _say_farewell(self, peer: Peer) -> None:
        """Tell a leaving worker when its last reply is here, since closing could cut one short."""
        if not peer.lost and any(call.peer is peer for call in self._call_table.awaited()):
            self._timer.later(timing.TICK, partial(self._say_farewell, peer))
        else:
            self._control_plane.post(peer.uid, messages.Farewell())


def _call_each(actions: list[Callable[[], None]]) -> None:
    for action in actions:
        action()


def _call_notified(message: messages.Notify) -> None:
    try:
        function, args = pickle.loads(message.pickled)
        function(*args)
    except BaseException:
        log.exception("A function given to hooks.notify failed.")
