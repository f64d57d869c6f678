"""Waits for the other workers to answer a start or a join, and from then on keeps the registry told of losses."""

from __future__ import annotations

import logging
import time
from collections import deque

from farcall.backends.net import network
from farcall.rpc import timing
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol.control import PeerLost
from farcall.rpc.protocol.records import Death, Departure
from farcall.rpc.protocol.rendezvous import Admission

from .registry import Registry

log = logging.getLogger("farcall")

_RECENT_LOSSES = 64


def wait_for_answers(control_plane: ControlPlane, membership: Membership, is_founder: bool, deadline: float) -> None:
    control, me = control_plane.control, membership.me.name
    next_report = time.monotonic() + timing.PROGRESS_REPORT

    def is_over() -> bool:
        return bool(control.rejection or not control.awaited)

    while not control_plane.run(is_over):  # Only the control plane sees the machine between steps.
        if control_plane.changed.wait_until(is_over, min(deadline, time.monotonic() + timing.BUSY_MEMBER)):
            continue
        silent = control_plane.run(lambda: set(control.awaited))
        waiting = f"for {membership.names_of(silent)} to answer. Check firewalls, and TP_SOCKET_IFNAME"
        if (now := time.monotonic()) >= deadline:
            raise RpcTimeoutError(f"init_rpc on {me!r} ran past init_timeout, waiting {waiting}.")
        if now >= next_report:
            log.warning("%r is waiting %s.", me, waiting)
            next_report = now + timing.PROGRESS_REPORT
        for uid in () if is_founder else silent:
            if (peer := membership.live.get(uid)) and (left := deadline - time.monotonic()) > 0:
                if network.is_alive(peer.record.contact, membership.me.record.host, min(left, timing.BUSY_MEMBER)):
                    control_plane.run(control.excuse, [uid])
    if control.rejection:
        raise RpcError(f"{me!r} cannot join the job: {control.rejection}. Start a new job.")


class LossRecorder:
    """A port that a worker once had may soon be anyone's, so the registry must say whom not to dial."""

    def __init__(
        self, registry: Registry, admission: Admission, control_plane: ControlPlane, membership: Membership
    ) -> None:
        self._membership = membership
        self._registry, self._admission, self._control_plane, self._control = (
            registry,
            admission,
            control_plane,
            control_plane.control,
        )
        self._unrecorded: deque[Death] = deque(maxlen=_RECENT_LOSSES)  # A coordinator may die before it has written.

    def start(self) -> None:
        """In the control plane, once this worker is in the job."""
        members, control = self._admission.members, self._control
        for uid in sorted(control.lost & members.keys()):
            if self._admission.is_founder:
                self._on_lost(PeerLost(uid, "", False))
            elif not control.rejection:  # A joiner has heard the whole job, so what it has concluded is final.
                self._registry.write(Departure(members[uid].incarnation))
        self._control_plane.subscribe(PeerLost, self._on_lost)

    def _on_lost(self, lost: PeerLost) -> None:
        if self._control.is_out:
            return
        if (record := self._admission.members.get(lost.peer)) is not None and record.rank == 0:
            self._registry.rank_0_is_gone()
        record = self._membership.peer_of(lost.peer).record
        if record.launcher and self._control.me in (self._control.coordinator, lost.evicted_by):
            self._registry.tell_launcher(record, lost.reason, is_eviction=bool(lost.evicted_by))
        if incarnation := self._control.incarnations.get(lost.peer):  # It may have died before it greeted this worker.
            self._unrecorded.append(Death(incarnation, self._admission.record.incarnation))
        while self._unrecorded and self._control.coordinator == self._control.me:
            self._registry.write(self._unrecorded.popleft())
