"""Puts stuck workers out of the job, and hears when that is done to this one."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from farcall.backends.base import Backend, SendError
from farcall.rpc import timing
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.control import PeerJoined, PeerLost
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.termination import CLOSING
from farcall.rpc.runtime.timer_thread import TimerThread

from .control_plane import ControlPlane
from .membership import Membership

log = logging.getLogger("farcall")


@dataclass(eq=False, repr=False)
class Evictions:
    """Everything but `evict` runs in the control plane."""

    _control_plane: ControlPlane
    _membership: Membership
    _backend: Backend
    _timer: TimerThread
    _tell_launcher: Callable[[str], None] | None  # Asks the launcher, if any, to end this process for a given reason.

    def __post_init__(self) -> None:
        self._control = self._control_plane.control
        self._shortest_limit = timing.NEVER
        self._control_plane.subscribe(PeerJoined, lambda joined: self._add_limit(joined.record))
        self._control_plane.subscribe(PeerLost, self._cut_off)

    def start(self) -> None:
        for peer in self._membership.live.values():
            self._add_limit(peer.record)

    def evict(self, uid: int, reason: str) -> None:
        self._control_plane.run(self._control.evict, uid, reason)

    def _cut_off(self, lost: PeerLost) -> None:
        """An evicted worker may be awake. If its connections just broke, it would report the others as lost."""
        if not lost.evicted_by:
            self._backend.drop_peer(lost.peer)
            return
        if lost.evicted_by == self._control.me:
            with contextlib.suppress(SendError):
                self._backend.post(lost.peer, frames.BATCH.pack(frames.DISMISSAL) + lost.reason.encode())
        self._timer.later(timing.DISMISSAL, partial(self._backend.drop_peer, lost.peer))

    def on_dismissal(self, sender: int, reason: str) -> None:
        control = self._control
        if sender not in control.live or control.is_out:
            return
        control.is_out = True
        if self._tell_launcher is not None:
            self._tell_launcher(reason)
            return
        log.error("%r is out of the job: %s. Only a new process can return.", self._membership.me.name, reason)
        for peer in sorted(control.live):
            control.lose(peer, "this worker has been evicted")

    def _add_limit(self, record: Record) -> None:
        if record.unresponsive_timeout:
            was_off = self._shortest_limit == timing.NEVER
            self._shortest_limit = min(self._shortest_limit, record.unresponsive_timeout)
            if was_off:
                self._check_heartbeats(0.0)

    def _check_heartbeats(self, since_last: float) -> None:
        """The coordinator watches all, and all watch it."""
        control = self._control
        live = self._membership.live
        if control.termination.stage >= CLOSING:
            return
        watched = control.live if control.coordinator == control.me else {control.coordinator}
        limits = {
            uid: live[uid].record.unresponsive_timeout or self._shortest_limit
            for uid in watched
            if uid in live and not live[uid].record.is_launcher
        }
        for uid in control.heartbeats.make_round(limits, since_last):
            why = f"it did not answer for {limits[uid]:g} s (unresponsive_timeout)"
            control.evict(uid, f"{self._membership.me.name!r} evicted it, as {why}")
        interval = min(self._shortest_limit / timing.PINGS_PER_TIMEOUT, timing.LONGEST_PING_PAUSE)
        self._timer.later(interval, partial(self._control_plane.tell, self._check_heartbeats, interval))
