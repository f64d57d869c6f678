"""An owner's side of a change that all owners make, or none. `commits` is the trainer's side.

An owner that is ready keeps its plan and holds no lock, so trainers cannot deadlock and a dead one holds nobody up. If
a trainer is lost, each owner that has a plan of its asks the others, and carries it out if any was told to.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from farcall import rpc
from farcall.rpc import hooks

from .lives import Life, is_alive, own_life
from .stepping import Stepping

ChangeId = tuple[Life, int]  # The trainer, and its count.

# A decision matters only while messages about its change are on their way, so the oldest can be forgotten.
_DECISIONS_PER_TRAINER = 256
_TRAINERS = 1024


class Ready(NamedTuple):
    change: Callable[[], Any]
    owners: list[str]


class Participant:
    def __init__(self) -> None:
        self.me = own_life()
        self.lock = threading.RLock()
        self.ready: dict[ChangeId, Ready] = {}
        self._decisions: dict[Life, dict[int, bool]] = {}  # True for a change that was made, False for one called off.
        self._settling: set[ChangeId] = set()
        self._someone_lost = hooks.Signal("the news of a trainer's loss")
        hooks.watch_losses(self._on_loss)

    @hooks.locked
    def keep(self, change_id: ChangeId, ready: Ready) -> None:
        """The trainer may have called the change off, or been lost, while its request was on the way."""
        trainer, number = change_id
        if is_alive(trainer) and number not in self._decisions.get(trainer, ()):
            self.ready[change_id] = ready

    @hooks.locked
    def decide(self, change_id: ChangeId, is_made: bool) -> Ready | None:
        """Only the first decision counts, and gets the plan."""
        trainer, number = change_id
        if is_made and not is_alive(trainer):
            return None  # The other owners may have been told already that this one did not make the change.
        decisions = self._decisions.pop(trainer, {})
        self._decisions[trainer] = decisions
        decisions.setdefault(number, is_made)
        _forget_oldest(decisions, _DECISIONS_PER_TRAINER)
        _forget_oldest(self._decisions, _TRAINERS)
        return self.ready.pop(change_id, None)

    def was_made(self, change_id: ChangeId) -> bool:
        """The answer is final only once this worker, too, has stopped listening to the trainer."""
        self._someone_lost.wait_until(lambda: not is_alive(change_id[0]))
        return self._decision(change_id)

    @hooks.locked
    def _decision(self, change_id: ChangeId) -> bool:
        trainer, number = change_id
        return self._decisions.get(trainer, {}).get(number, False)

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        self._someone_lost.notify()
        for change_id in self._newly_orphaned():
            rpc.rpc_async(self.me[0], _settle, (change_id,), timeout=0)

    @hooks.locked
    def _newly_orphaned(self) -> list[ChangeId]:
        orphaned = [each for each in self.ready if each not in self._settling and not is_alive(each[0])]
        self._settling.update(orphaned)
        return orphaned

    def settle(self, change_id: ChangeId) -> None:
        ready = self.ready.pop(change_id, None)
        self._settling.discard(change_id)
        if ready is None:
            return
        others = [name for name in ready.owners if name not in (self.me[0], change_id[0][0])]
        if any(_says_it_was_made(name, change_id) for name in others):
            hooks.state(Stepping).change_as_decided(ready.change)

    def close(self) -> None:
        self.ready.clear()
        self._someone_lost.notify()


def _forget_oldest(table: dict[Any, Any], most: int) -> None:
    if len(table) > most:
        del table[next(iter(table))]


def _says_it_was_made(owner: str, change_id: ChangeId) -> bool:
    try:
        return rpc.rpc_sync(owner, _was_made, (change_id,), timeout=0)
    except rpc.RpcError:  # It is gone too, and its parameters with it.
        return False


def _was_made(change_id: ChangeId) -> bool:
    return hooks.state(Participant).was_made(change_id)


def _settle(change_id: ChangeId) -> None:
    hooks.state(Participant).settle(change_id)


def commit(change_id: ChangeId) -> Any:
    """Safe to call twice. The second call waits for the first."""
    return _commit(hooks.state(Stepping), change_id)


@hooks.bookkeeping
def commit_own(change_id: ChangeId) -> Any:
    """For a trainer that is also an owner. The call stands in for its own thread, so it waits in no queue."""
    return commit(change_id)


@hooks.locked
def _commit(stepping: Stepping, change_id: ChangeId) -> Any:
    ready = hooks.state(Participant).decide(change_id, is_made=True)
    return None if ready is None else stepping.change_as_decided(ready.change)


def call_off(change_id: ChangeId) -> None:
    hooks.state(Participant).decide(change_id, is_made=False)
