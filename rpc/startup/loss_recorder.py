"""Writes the losses of workers to the registry. A port that a worker once had may soon be anyone's, so whoever joins
later must know whom not to dial.
"""

from __future__ import annotations

from collections import deque

from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.protocol.control import PeerLost
from farcall.rpc.protocol.records import Death, Departure
from farcall.rpc.protocol.rendezvous import Admission

from .registry import Registry

_RECENT_LOSSES = 64


class LossRecorder:
    """Its methods run in the control plane."""

    def __init__(
        self, registry: Registry, admission: Admission, control_plane: ControlPlane, membership: Membership
    ) -> None:
        self._registry = registry
        self._admission = admission
        self._control_plane = control_plane
        self._membership = membership
        # Only the coordinator writes these. Every worker keeps them, in case it has to take over.
        self._unrecorded: deque[Death] = deque(maxlen=_RECENT_LOSSES)

    def start(self) -> None:
        """Call it once this worker is in the job."""
        members = self._admission.members
        control = self._control_plane.control
        for uid in sorted(control.lost & members.keys()):
            if self._admission.is_founder:
                self._on_lost(PeerLost(uid, "", False))
            elif not control.rejection:  # A joiner has heard from the whole job, so what it has concluded is final.
                self._registry.write(Departure(members[uid].incarnation))
        self._control_plane.subscribe(PeerLost, self._on_lost)

    def _on_lost(self, lost: PeerLost) -> None:
        control = self._control_plane.control
        if control.is_out:
            return
        record = self._membership.peer_of(lost.peer).record
        if lost.peer in self._admission.members and record.rank == 0:
            self._registry.rank_0_is_gone()
        if record.launcher and control.me in (control.coordinator, lost.evicted_by):
            self._registry.tell_launcher(record, lost.reason, is_eviction=bool(lost.evicted_by))
        incarnation = control.incarnations.get(lost.peer)
        if incarnation:  # It is unknown if the worker died before it greeted this one.
            self._unrecorded.append(Death(incarnation, self._admission.record.incarnation))
        while self._unrecorded and control.coordinator == control.me:
            self._registry.write(self._unrecorded.popleft())
