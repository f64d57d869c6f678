"""The roles that a worker has for each `Latest`, and how other workers call them.

They are found by an address and not through a reference, so that no relay or publisher keeps its `Latest` alive.
"""

from __future__ import annotations

import itertools
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED, GATHERED
from farcall.rpc.protocol.messages import Notify
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import done_future

LatestId = tuple[int, int]  # The owner's uid, and a number.
# A role is one of these, or the number of a relay.
OWNER = -1
PUBLISHER = 0


class VersionHolder(Protocol):
    def close(self) -> None: ...


class LatestOwner(Protocol):
    def lose(self, worker: int) -> None: ...


H = TypeVar("H", bound=VersionHolder)


class Roles:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._agent = current.agent()
        self._numbers = itertools.count()
        self._owners: weakref.WeakValueDictionary[LatestId, LatestOwner] = weakref.WeakValueDictionary()
        self._holders: dict[LatestId, dict[int, Any]] = {}
        self._agent.membership.watchers.append(self._lose)
        self._agent.shutdown_phases.at(GATHERED, self._stop_relays_if_leaving)
        self._agent.shutdown_phases.at(DRAINED, self.close)

    @hooks.locked
    def add_owner(self, owner: LatestOwner) -> LatestId:
        latest = (self._agent.me.uid, next(self._numbers))
        self._owners[latest] = owner
        return latest

    def find(self, latest: LatestId, role: int) -> Any:
        return self._owners.get(latest) if role == OWNER else self._holders.get(latest, {}).get(role)

    @hooks.locked
    def holder(self, latest: LatestId, role: int, make: Callable[[], H]) -> H:
        """It stays until it is dismissed, or the owner is lost."""
        holders = self._holders.setdefault(latest, {})
        if role not in holders:
            holders[role] = make()
        holder: H = holders[role]
        return holder

    def may_relay(self) -> bool:
        """A worker that leaves an elastic job waits for its calls, so it does not go on fetching for others."""
        is_elastic = not self._agent.record.world_size
        return self._agent.shutdown_phases.phase < (GATHERED if is_elastic else DRAINED)

    def dismiss(self, worker: int, latest: LatestId, role: int) -> None:
        """End a role of any worker. In a shutdown each ends its own."""
        if worker == self._agent.me.uid:
            self.end(latest, role)
        elif self._agent.shutdown_phases.phase < DRAINED and worker in self._agent.membership.live:
            self._agent.control_plane.post(worker, Notify(pickle.dumps((_end_role, (latest, role)))))

    @hooks.locked
    def end(self, latest: LatestId, role: int) -> None:
        holders = self._holders.get(latest, {})
        if role in holders:
            holders.pop(role).close()
        if not holders:
            self._holders.pop(latest, None)

    @hooks.locked
    def _end_all(self, should_end: Callable[[LatestId, int], bool]) -> None:
        for latest, holders in list(self._holders.items()):
            for role in list(holders):
                if should_end(latest, role):
                    self.end(latest, role)

    def _lose(self, peer: Peer) -> None:
        self._end_all(lambda latest, _: latest[0] == peer.uid)
        for reference in self._owners.valuerefs():  # A snapshot, since other threads add more.
            owner = reference()
            if owner is not None:
                owner.lose(peer.uid)

    def _stop_relays_if_leaving(self) -> None:
        if not self.may_relay():
            self._end_all(lambda _, role: role != PUBLISHER)

    def close(self) -> None:
        self._end_all(lambda *_: True)


def _end_role(latest: LatestId, role: int) -> None:
    hooks.state(Roles).end(latest, role)


@hooks.bookkeeping
@async_execution
def serve_role(latest: LatestId, role: int, method: str, args: tuple[object, ...]) -> Future[Any]:
    found = hooks.state(Roles).find(latest, role)
    result = None if found is None else getattr(found, method)(*args)
    return result if isinstance(result, Future) else done_future(result)


def call_role(worker: int, latest: LatestId, role: int, method: str, *args: object, timeout: float = 0) -> Future[Any]:
    """The result is None if the worker does not have that role."""
    agent = current.agent()
    future = agent.caller.start(
        agent.membership.peer_of(worker), serve_role, (latest, role, method, args), None, timeout
    )
    future._is_private = True
    return future
