"""This worker's view of the job's service names, and the way to change them."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from farcall.rpc import timing
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import ClosedError
from farcall.rpc.protocol.directory import LOOK
from farcall.rpc.protocol.messages import ServiceEntry, Version
from farcall.rpc.protocol.termination import RELEASING
from farcall.rpc.runtime.waits import Notifier, check_may_wait


class KnownService(NamedTuple):
    """A service as some worker's table listed it. That table may be newer than this worker's."""

    entry: ServiceEntry
    version: Version


class Names:
    def __init__(self) -> None:
        agent = current.agent()
        self._control_plane = agent.control_plane
        self._status = agent.status
        self.directory = agent.control.directory
        agent.shutdown_phases.at(GATHERED, agent.control_plane.changed.notify)

    def get(self, name: str) -> ServiceEntry | None:
        return self.directory.entries.get(name)

    def find(self, name: str) -> KnownService | None:
        """None until the service has been built for the first time."""
        version = self.directory.version  # It is read first, so that the entry is at least as new.
        entry = self.get(name)
        return None if entry is None or entry.is_new else KnownService(entry, version)

    def is_being_built(self, name: str) -> bool:
        entry = self.get(name)
        return entry is not None and entry.is_new

    def latest(self, service: ServiceEntry) -> ServiceEntry | None:
        """The table's entry for this very service, and not for another that has its name."""
        entry = self.get(service.name)
        return entry if entry is not None and entry.id == service.id else None

    def all(self) -> list[ServiceEntry]:
        return list(self.directory.entries.values())

    def _is_closed(self) -> bool:
        return bool(self._status.closed) or self._control_plane.control.termination.stage >= RELEASING

    def check_open(self) -> None:
        if self._is_closed():
            raise ClosedError("The job's services have ended, since this worker has shut down.")

    def wait_until(self, what: str, condition: Callable[[], object], deadline: float = timing.NEVER) -> bool:
        """For a condition on the names or the members. Returns False if the deadline came first."""
        check_may_wait(what)
        changed = self._control_plane.changed
        has_held = changed.wait_until(lambda: self._is_closed() or condition(), deadline, on=Notifier(what))
        self.check_open()
        return has_held

    def propose(self, kind: int, entry: ServiceEntry | None, deadline: float = timing.NEVER) -> bool:
        """Ask the coordinator for a change, and wait until the table shows its decision. False on a timeout."""
        self.check_open()
        number = self._control_plane.run(self._control_plane.control.request_name_change, kind, entry)
        return self.wait_until("the table of names", lambda: number not in self.directory.requests, deadline)

    def propose_soon(self, kind: int, entry: ServiceEntry) -> None:
        """Like `propose`, without waiting. Later proposals of this worker take effect after this one."""
        self._control_plane.tell(self._control_plane.control.request_name_change, kind, entry)

    def catch_up(self) -> None:
        """Wait until this worker's table has all that any other worker has seen, unless the coordinator is stuck."""
        self.propose(LOOK, None, monotonic() + timing.CURRENT_NAMES)
