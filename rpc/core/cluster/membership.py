"""A worker's peers, and who is told when one joins or is lost. The tables change only in the control plane."""

from __future__ import annotations

import dataclasses
import difflib
import logging
import operator
from collections import deque
from collections.abc import Callable

from farcall.backends.base import Backend
from farcall.rpc import devices
from farcall.rpc.codec.fetching import PackedDefinition, Wanted
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.control import PeerJoined, PeerLeaving, PeerLost, WatchPeer
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.protocol.termination import CLOSING
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.worker_info import WorkerInfo

from .control_plane import ControlPlane
from .peer import Peer

log = logging.getLogger("farcall")

Callback = Callable[[WorkerInfo], object]
LEFT = "it left the job"
_REMEMBERED_LOSSES = 4096
_MOST_LISTED = 32


@dataclasses.dataclass(eq=False, repr=False)
class Membership:
    _admission: Admission
    _backend: Backend
    _control_plane: ControlPlane
    _executor: Executor
    _ask_for_definition: Callable[[Peer, Wanted], PackedDefinition]

    def __post_init__(self) -> None:
        self.live: dict[int, Peer] = {}
        self.addressed: dict[str | int, Peer] = {}  # By name and by rank: the latest incarnation, which may be lost.
        self._former: dict[int, tuple[Record, str]] = {}  # The lost ones, and why they were lost.
        self.watchers: list[Callable[[Peer], object]] = []  # Quick callbacks for a loss, which wait for no user thread.
        self.find_cause: Callable[[Record], str] | None = None  # See `Launch`.
        self.on_lost: list[Callback] = []
        self.on_joined: list[Callback] = []
        self._events: deque[tuple[list[Callback], WorkerInfo]] = deque()
        self.me = self._add(self._admission.uid, self._admission.record)
        self._control_plane.subscribe(WatchPeer, lambda watch: self._backend.link(watch.peer))
        self._control_plane.subscribe(PeerJoined, self._on_joined)
        self._control_plane.subscribe(PeerLeaving, self._on_leaving)
        self._control_plane.subscribe(PeerLost, self._on_lost)

    def introduce(self) -> None:
        """Add those that the registry showed, once the backend has started."""
        for uid, record in self._admission.former.items():
            self._former[uid] = (record, "it was gone before this worker joined")
        for uid, record in self._admission.members.items():
            if uid != self.me.uid:
                self._add(uid, record)
        # A call to a worker that was lost before this one joined must say so, and not that there is no such worker.
        for uid, record in sorted(self._admission.former.items(), reverse=True):
            if record.name not in self.addressed or record.rank not in self.addressed:
                lost = self.peer_of(uid)
                self.addressed.setdefault(record.name, lost)
                self.addressed.setdefault(record.rank, lost)

    def _new_peer(self, uid: int, record: Record) -> Peer:
        return Peer(uid, record, self._admission.record, self.addressed, self._ask_for_definition)

    def _add(self, uid: int, record: Record) -> Peer:
        peer = self._new_peer(uid, record)
        if not peer.is_self:
            self._backend.add_peer(uid, record.name, record.contact, devices.between_gpus(peer.reply_terms.device_map))
            peer.may_carry_devices = self._backend.carries_devices
        self.live[uid] = peer
        self.addressed[record.name] = peer
        self.addressed[record.rank] = peer
        return peer

    def peer_of(self, uid: int) -> Peer:
        """Live or not."""
        peer = self.live.get(uid)
        if peer is None:
            unknown = (dataclasses.replace(self.me.record, name=f"incarnation-{uid}", launcher=""), "it is long gone")
            record, reason = self._former.get(uid, unknown)
            peer = self._new_peer(uid, record)
            peer.gone = reason
            peer.lost = True
        return peer

    def find(self, to: object) -> Peer:
        """The latest incarnation with this name, rank or `WorkerInfo`, which may be lost."""
        if type(to) is str and to in self.addressed:
            return self.addressed[to]
        if isinstance(to, Peer):
            return to
        key = to.name if isinstance(to, WorkerInfo) else to
        if hasattr(key, "__index__") and not isinstance(key, bool):
            key = operator.index(key)
        elif not isinstance(key, str):
            raise ValueError(f"Cannot get WorkerInfo from name {to!r}. Give a worker's name, rank or WorkerInfo.")
        peer = self.addressed.get(key)
        if peer is not None:
            return peer
        workers = self.workers()
        names = [info.name for info in workers]
        nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(key), names, 1))
        listed = ", ".join(f"{info.name!r} (rank {info.id})" for info in workers[:_MOST_LISTED])
        raise RpcError(f"RPC could not find destination {key!r}.{nearest} The workers are {listed}.")

    def workers(self) -> list[WorkerInfo]:
        return sorted((peer.info for peer in list(self.live.values()) if not peer.gone), key=lambda info: info.id)

    def names_of(self, uids: set[int]) -> str:
        return ", ".join(repr(self.peer_of(uid).name) for uid in sorted(uids)[:_MOST_LISTED])

    def _on_joined(self, joined: PeerJoined) -> None:
        log.info("Worker %r joined.", joined.record.name)
        self._announce(self.on_joined, self._add(joined.peer, joined.record).info)

    def _on_leaving(self, leaving: PeerLeaving) -> None:
        if leaving.peer in self.live:
            self.live[leaving.peer].gone = LEFT

    def _on_lost(self, lost: PeerLost) -> None:
        peer = self.live.get(lost.peer)
        if peer is None:
            return
        level = logging.WARNING if lost.is_news and not peer.gone else logging.INFO
        peer.gone = peer.gone or self._with_cause(peer, lost)
        peer.lost = True
        self._former[peer.uid] = (peer.record, peer.gone)
        del self.live[peer.uid]
        peer.reservations.clear()
        if len(self._former) > _REMEMBERED_LOSSES:
            oldest = next(iter(self._former))
            forgotten, _ = self._former.pop(oldest)
            for key in (forgotten.name, forgotten.rank):
                if key in self.addressed and self.addressed[key].uid == oldest:
                    del self.addressed[key]
        if self._control_plane.control.termination.stage >= CLOSING:
            return
        log.log(level, "%r lost worker %r: %s.", self.me.name, peer.name, peer.gone)
        self._executor.submit(self._executor.urgent, self._tell_watchers, peer)
        self._announce(self.on_lost, peer.info)

    def _with_cause(self, peer: Peer, lost: PeerLost) -> str:
        is_expected = lost.evicted_by or not lost.is_news or self._control_plane.control.termination.stage >= CLOSING
        cause = "" if is_expected or self.find_cause is None else self.find_cause(peer.record)
        return f"{lost.reason} ({cause})" if cause else lost.reason

    def _tell_watchers(self, peer: Peer) -> None:
        for watcher in list(self.watchers):
            _call_guarded(watcher, peer, peer.name)

    def _announce(self, callbacks: list[Callback], info: WorkerInfo) -> None:
        """One task at a time runs the callbacks, so a program sees a loss before the return that follows it."""
        if callbacks:
            self._events.append((list(callbacks), info))
            if len(self._events) == 1:
                self._executor.submit(self._executor.nested, self._run_callbacks, None)

    def _run_callbacks(self, _: None) -> None:
        while True:
            callbacks, info = self._events[0]
            for callback in callbacks:
                _call_guarded(callback, info, info.name)
            if not self._control_plane.run(self._finish_event):
                return

    def _finish_event(self) -> bool:
        """Returns whether there are more."""
        self._events.popleft()
        return bool(self._events)


def _call_guarded(callback: Callable[..., object], argument: object, name: str) -> None:
    try:
        callback(argument)
    except BaseException:
        log.exception("A callback for worker %r failed.", name)
