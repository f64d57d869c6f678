"""The `kv` table on its *primary*, the oldest live worker, which alone changes it.

The two next oldest workers are its *followers*, and each has a copy. A change is answered once they have it, or if one
is stuck, once the other has. The first of them is the next primary, and `failover` has it go on from the newer copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import NamedTuple, cast

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.held_calls import HeldCalls
from farcall.rpc.serving.steps import (
    DeadlineTimer,
    ServingContext,
    Steps,
    done_future,
    outcome_of,
    pause,
    run_in_background,
)

from .entries import Key, KeyChange, KvEntry, Version, pack_batch
from .replica import NO_COPY, Receipt, Replica, TableTransfer

WHAT = "the keys of rpc.kv"
_FOLLOWERS = 2


class Attempt(NamedTuple):
    """Names a change, so that one that is sent again after its primary's death is carried out only once."""

    worker: int
    number: int
    oldest_open: int  # The worker will never repeat a lower number.


@dataclass(eq=False)
class _Follower:
    peer: Peer
    version: Version = NO_COPY  # What it is known to have.
    changed: set[Key] | None = None  # Since its latest transfer began. None if it needs the whole table.
    is_replicating: bool = False
    silent_since: float = 0.0  # It counts only while `is_replicating`.
    call: Future[Receipt] | None = None


def successors(departing: set[int]) -> list[Peer]:
    """The other workers, oldest first, up to the second that is not about to leave."""
    found: list[Peer] = []
    staying = 0
    for peer in sorted(current.agent().membership.live.copy().values(), key=lambda each: each.uid):
        if staying < _FOLLOWERS and not (peer.is_self or peer.gone):
            found.append(peer)
            if peer.uid not in departing:
                staying += 1
    return found


class Primary:
    """`Failover` calls it under the lock. A result of None means that this worker has ceased to be the primary."""

    def __init__(self, replica: Replica, departing: set[int], take_batch: Callable[..., Receipt]) -> None:
        """`take_batch` is what it calls on a follower."""
        agent = current.agent()
        self.lock = replica.lock
        self._replica = replica
        self._departing = departing
        self._take_batch = take_batch
        self._caller = agent.caller
        self._me = agent.uid
        self._serving = hooks.state(ServingContext)
        self._timer = DeadlineTimer(self._confirm)
        self._transfers = itertools.count(1)
        self._is_closed = False
        self.followers: dict[int, _Follower] = {}
        self.readers = HeldCalls(self.lock)  # By key.
        self._unconfirmed = HeldCalls(self.lock)  # By the version that the followers must have first.
        replica.version = (self._me, 0)

    def read(self, key: str) -> Future[KvEntry | None]:
        entry = self._replica.entries.get(key)
        return self.readers.hold(key) if entry is None else done_future(entry)

    def write(self, attempt: Attempt, key: str, value: object, replace: bool) -> Future[bool | None]:
        if attempt.number not in self._carried_out(attempt.worker):
            self._record(attempt)
            if replace or key not in self._replica.entries:
                self._change(key, value)
                self.readers.answer(key, self._replica.entries[key])
        return self._when_copied()

    def remove(self, attempt: Attempt, key: str, version: Version) -> Future[bool | None]:
        """The result is False if the key no longer has that version."""
        if attempt.number not in self._carried_out(attempt.worker):
            entry = self._replica.entries.get(key)
            if entry is None or entry.version != version:
                return done_future(False)
            self._record(attempt)
            self._change(key, None, is_removal=True)
        return self._when_copied()

    def release(self, worker: int) -> Future[bool | None]:
        """For a worker that is about to leave. It ends when workers that stay have the table."""
        self._departing.add(worker)
        self.review()
        return self._when_copied()

    def _carried_out(self, worker: int) -> list[int]:
        entry = self._replica.entries.get(worker)
        return [] if entry is None else cast(list[int], entry.value)

    def _record(self, attempt: Attempt) -> None:
        numbers = [number for number in self._carried_out(attempt.worker) if number >= attempt.oldest_open]
        self._change(attempt.worker, [*numbers, attempt.number])

    def forget(self, worker: int) -> None:
        """A lost worker repeats nothing."""
        self._departing.discard(worker)
        if worker in self._replica.entries:
            self._change(worker, None, is_removal=True)

    def _change(self, key: Key, value: object, is_removal: bool = False) -> None:
        _, count = self._replica.version
        version = (self._me, count + 1)
        entry = None if is_removal else KvEntry(version, value)
        replaced = self._replica.apply([(key, entry)], version, is_whole=False)
        if replaced and isinstance(key, str):
            self._serving.soon(replaced.clear)  # Its destructors must not run under the lock.
        for follower in self.followers.values():
            if follower.changed is not None:
                follower.changed.add(key)
                # For one that is stuck, the keys that have come and gone must not pile up.
                if len(follower.changed) > 2 * len(self._replica.entries) + 64:
                    follower.changed = None
            self._start_replicating(follower)

    def _when_copied(self) -> Future[bool | None]:
        answer = self._unconfirmed.hold(self._replica.version)
        self._confirm()
        return answer

    @hooks.locked
    def _confirm(self) -> None:
        while self._unconfirmed.by_key:
            version = next(iter(self._unconfirmed.by_key))
            if not self._is_copied(version):
                return
            self._unconfirmed.answer(version, True)

    def _is_copied(self, version: Version) -> bool:
        followers = list(self.followers.values())
        behind = [each for each in followers if each.version < version]
        if not behind:
            return True
        staying = [each for each in followers if each.peer.uid not in self._departing]
        if all(each in behind for each in staying or followers):  # No copy that will last has it yet.
            return False
        deadline = max(each.silent_since for each in behind) + timing.KV_SECOND_COPY
        if monotonic() >= deadline:
            return True
        self._timer.fire_by(deadline)
        return False

    def review(self) -> None:
        """Bring the followers in line with the job's members. One that has a copy stays one until it is gone."""
        if self._is_closed:
            return
        self.followers = {uid: each for uid, each in self.followers.items() if not each.peer.gone}
        for peer in successors(self._departing):
            if peer.uid not in self.followers and peer.uid not in self._departing:
                self.followers[peer.uid] = _Follower(peer)
                self._start_replicating(self.followers[peer.uid])
        self._confirm()

    @hooks.locked
    def close(self) -> None:
        """Send everyone who waits to the next primary."""
        self._is_closed = True
        self._unconfirmed.end_all()
        self.readers.end_all()
        for follower in self.followers.values():
            if follower.call is not None:
                follower.call.cancel()
        self.followers.clear()

    def _start_replicating(self, follower: _Follower) -> None:
        if not follower.is_replicating:
            follower.is_replicating = True
            follower.silent_since = monotonic()
            self._serving.soon(partial(run_in_background, WHAT, self._replicate(follower)))

    def _replicate(self, follower: _Follower) -> Steps[None]:
        """One transfer at a time, each with all that has changed since the last."""
        timeout = timing.KV_BATCH
        pauses = timing.poll_pauses()
        while True:
            due = self._next_transfer(follower)
            if due is None:
                return
            transfer, changes = due
            try:
                receipt = yield from self._send(follower, transfer, changes, timeout)
            except Exception as error:  # Whatever went wrong, writers wait until this succeeds.
                receipt = None
                if isinstance(error, TimeoutError):
                    timeout *= 2
            self._on_receipt(follower, transfer, changes, receipt)
            if receipt is not Receipt.TAKEN and not follower.peer.gone:
                yield from pause(WHAT, next(pauses))

    @hooks.locked
    def _next_transfer(self, follower: _Follower) -> tuple[TableTransfer, list[KeyChange]] | None:
        replica = self._replica
        is_dropped = follower.peer.gone or self.followers.get(follower.peer.uid) is not follower
        if is_dropped or follower.version == replica.version:
            follower.is_replicating = False
            return None
        keys = follower.changed
        follower.changed = set()
        changes = replica.snapshot() if keys is None else [(key, replica.entries.get(key)) for key in keys]
        return TableTransfer((self._me, next(self._transfers)), replica.version, keys is None), changes

    def _send(
        self, follower: _Follower, transfer: TableTransfer, changes: list[KeyChange], timeout: float
    ) -> Steps[Receipt]:
        sent = 0
        while True:
            batch = pack_batch(changes, sent, follower.peer.request_terms)
            sent += len(batch)
            is_last = sent == len(changes)
            follower.call = self._caller.start(
                follower.peer, self._take_batch, (transfer, batch, is_last), None, timeout
            )
            receipt = yield from outcome_of(follower.call)
            if is_last or receipt is not Receipt.TAKEN:
                return receipt

    @hooks.locked
    def _on_receipt(
        self, follower: _Follower, transfer: TableTransfer, sent: list[KeyChange], receipt: Receipt | None
    ) -> None:
        if receipt is Receipt.TAKEN:
            follower.version = transfer.version
            follower.silent_since = monotonic()
            self._confirm()
            return
        if receipt is Receipt.LEAVING:
            self._departing.add(follower.peer.uid)
            self.followers.pop(follower.peer.uid, None)
        elif transfer.is_whole:
            follower.changed = None
        elif follower.changed is not None:
            follower.changed.update(key for key, _ in sent)
        self.review()
