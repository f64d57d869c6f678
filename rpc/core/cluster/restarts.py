"""Which of the lost workers a launcher is going to start again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from farcall.rpc import timing
from farcall.rpc.protocol.control import PeerJoined, PeerLost
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.rendezvous import Admission

from .control_plane import ControlPlane
from .membership import LEFT, Membership

# It calls the function, on any thread, if that worker's launcher has given it up.
AskIfEnded = Callable[[Record, Callable[[], None]], None]


@dataclass
class _Absence:
    record: Record
    is_given_up: bool = False
    asked_at: float = 0.0


class PendingRestarts:
    """A launcher's decision comes through the store, which is polled only while something here keeps asking."""

    def __init__(
        self, admission: Admission, control_plane: ControlPlane, membership: Membership, ask_if_ended: AskIfEnded
    ) -> None:
        self._control_plane = control_plane
        self._membership = membership
        self._ask_if_ended = ask_if_ended
        present = {each.name for each in admission.members.values()}
        latest = {record.name: record for _, record in sorted(admission.former.items()) if record.name not in present}
        self._absent = {name: _Absence(each) for name, each in latest.items() if each.restarts_left >= 0}
        control_plane.subscribe(PeerJoined, lambda joined: self._absent.pop(joined.record.name, None))
        control_plane.subscribe(PeerLost, self._on_lost)

    def _on_lost(self, lost: PeerLost) -> None:
        record = self._membership.peer_of(lost.peer).record
        latest = self._membership.addressed.get(record.name)
        if latest is not None and latest.uid == lost.peer and latest.gone != LEFT and record.restarts_left >= 0:
            self._absent[record.name] = _Absence(record)

    def is_gone_for_good(self, name: str) -> bool:
        """False too if nothing is known, as of a worker that something other than farcall may start again."""
        absence = self._absent.get(name)
        if absence is None:
            return False
        if absence.is_given_up or absence.record.restarts_left == 0:
            return True
        if monotonic() - absence.asked_at >= timing.ASK_LAUNCHER:
            absence.asked_at = monotonic()
            self._ask_if_ended(absence.record, lambda: self._give_up(absence))
        return absence.is_given_up

    def _give_up(self, absence: _Absence) -> None:
        absence.is_given_up = True
        self._control_plane.changed.notify()

    def awaited(self) -> list[str]:
        return [name for name in list(self._absent) if not self.is_gone_for_good(name)]
