"""This worker's view of the job's service names, and the way to change them."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from farcall.rpc import timing
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import ClosedError
from farcall.rpc.protocol.directory import LOOK, RELEASE
from farcall.rpc.protocol.notes import Entry
from farcall.rpc.protocol.termination import RELEASING
from farcall.rpc.runtime.waits import Notifier
from farcall.rpc.serving.steps import check_may_wait


class Names:
    def __init__(self) -> None:
        agent = current.agent()
        self._control_plane, self._status, self.directory = agent.control_plane, agent.status, agent.control.directory
        agent.shutdown_phases.at(GATHERED, agent.control_plane.changed.notify)

    def get(self, name: str) -> Entry | None:
        return self.directory.entries.get(name)

    def latest(self, service: Entry) -> Entry | None:
        """The table's entry for this very service, and not for another that has its name."""
        entry = self.get(service.name)
        return entry if entry is not None and entry.id == service.id else None

    def all(self) -> list[Entry]:
        return list(self.directory.entries.values())

    def check_open(self) -> None:
        if self._status.closed or self._control_plane.control.termination.stage >= RELEASING:
            raise ClosedError("The job's services have ended, since this worker has shut down.")

    def wait_until(self, what: str, condition: Callable[[], object], deadline: float = timing.NEVER) -> bool:
        """For a condition on the names or the members. Returns False if the deadline came first."""
        check_may_wait(what)
        control_plane = self._control_plane

        def is_over() -> object:
            return self._status.closed or control_plane.control.termination.stage >= RELEASING or condition()

        has_held = control_plane.changed.wait_until(is_over, deadline, on=Notifier(what))
        self.check_open()
        return has_held

    def wish(self, kind: int, entry: Entry | None, deadline: float = timing.NEVER) -> bool:
        """When this returns True, the table shows what became of the wish."""
        self.check_open()
        number = self._control_plane.run(self._control_plane.control.wish, kind, entry)
        return self.wait_until("the table of names", lambda: number not in self.directory.wishes, deadline)

    def release_soon(self, service: Entry) -> None:
        """Free the service's name, without waiting. Later wishes of this worker take effect after this one."""
        self._control_plane.tell(self._control_plane.control.wish, RELEASE, service)

    def catch_up(self, deadline: float = timing.NEVER) -> None:
        """What another worker has seen in its table is then in this one too."""
        seconds = min(max(deadline - monotonic(), timing.CURRENT_NAMES_IN_A_HURRY), timing.CURRENT_NAMES)
        self.wish(LOOK, None, monotonic() + seconds)
