"""An owner's side of a change that all owners make, or none. `commits` is the trainer's side.

An owner that is ready keeps its plan and holds no lock, so trainers cannot deadlock and a dead one holds nobody up. If
a trainer is lost, each owner that still has one of its plans asks the other owners, and carries it out if any did.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from farcall import rpc
from farcall.rpc import hooks

from .incarnations import Incarnation, is_alive, name_of
from .stepping import Stepping

ChangeId = tuple[Incarnation, int]  # The trainer, and its count.

# A decision matters only while messages about its change are on their way, so the oldest can be forgotten.
_DECISIONS_PER_TRAINER = 256
_TRAINERS = 1024


class PreparedChange(NamedTuple):
    change: Callable[[], Any]
    owners: list[str]


class Participant:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ready: dict[ChangeId, PreparedChange] = {}
        self._decisions: dict[Incarnation, dict[int, bool]] = {}  # Whether each change was made, or called off.
        self.someone_lost = hooks.Signal("the news of a trainer's loss")
        hooks.watch_losses(self._on_loss)

    @hooks.locked
    def keep(self, change_id: ChangeId, ready: PreparedChange) -> None:
        """The trainer may have called the change off, or been lost, while its request was on the way."""
        trainer, number = change_id
        if is_alive(trainer) and number not in self._decisions.get(trainer, ()):
            self.ready[change_id] = ready

    @hooks.locked
    def decide(self, change_id: ChangeId, is_made: bool) -> PreparedChange | None:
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

    @hooks.locked
    def decision(self, change_id: ChangeId) -> bool:
        trainer, number = change_id
        return self._decisions.get(trainer, {}).get(number, False)

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        self.someone_lost.notify()
        for change_id in self._orphaned():
            rpc.rpc_async(rpc.get_worker_info(), _settle, (change_id,), timeout=0)

    @hooks.locked
    def _orphaned(self) -> list[ChangeId]:
        return [(trainer, number) for trainer, number in list(self.ready) if not is_alive(trainer)]

    def close(self) -> None:
        self.ready.clear()
        self.someone_lost.notify()


def _forget_oldest(table: dict[Any, Any], most: int) -> None:
    if len(table) > most:
        del table[next(iter(table))]


def _says_it_was_made(owner: str, change_id: ChangeId) -> bool:
    try:
        return rpc.rpc_sync(owner, _was_made, (change_id,), timeout=0)
    except rpc.RpcError:  # It is gone too, and its parameters with it.
        return False


def _was_made(change_id: ChangeId) -> bool:
    """The answer is final only once this worker, too, has stopped listening to the trainer."""
    trainer, _ = change_id
    participant = hooks.state(Participant)
    participant.someone_lost.wait_until(lambda: not is_alive(trainer))
    return participant.decision(change_id)


def _settle(change_id: ChangeId) -> None:
    """Each loss asks for this, and the first call gets the plan."""
    trainer, _ = change_id
    ready = hooks.state(Participant).ready.pop(change_id, None)
    if ready is None:
        return
    others = [name for name in ready.owners if name not in (rpc.get_worker_info().name, name_of(trainer))]
    if any(_says_it_was_made(name, change_id) for name in others):
        hooks.state(Stepping).change(ready.change, timeout=0)


def commit(change_id: ChangeId) -> Any:
    """Other owners make the change too, so this waits without limit. A repeated call only waits for the first."""
    return hooks.state(Stepping).change(partial(carry_out, change_id), timeout=0)


def carry_out(change_id: ChangeId) -> Any:
    """For `Stepping.change`. The plan is taken only here, so it is still there if Ctrl-C ends the wait before."""
    ready = hooks.state(Participant).decide(change_id, is_made=True)
    return None if ready is None else ready.change()


def call_off(change_id: ChangeId) -> None:
    hooks.state(Participant).decide(change_id, is_made=False)
