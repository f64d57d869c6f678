"""Which worker is the primary of `kv`, how the next takes over, and the calls that reach it."""

from __future__ import annotations

import contextlib
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED, GATHERED
from farcall.rpc.errors import RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import (
    ServingContext,
    Steps,
    done_future,
    left_until,
    outcome_of,
    pause,
    run_here,
    run_in_background,
)

from .entries import KeyChange, KvEntry, Version, opened, pack_batch, unpack_batch
from .primary import WHAT, Primary, successors
from .replica import NO_COPY, Receipt, Replica, TableTransfer


def primary_peer() -> Peer:
    """The oldest worker that is in the job, as far as this one knows."""
    agent = current.agent()

    def is_in_job(peer: Peer) -> bool:
        return not (peer.gone or (peer.is_self and agent.control._leaving))

    coordinator = agent.membership.live.get(agent.control.coordinator)
    if coordinator is not None and is_in_job(coordinator):
        return coordinator
    peers = filter(is_in_job, agent.membership.live.copy().values())
    return min(peers, key=lambda peer: peer.uid, default=agent.me)


def ask_primary(method: str, args: tuple[object, ...], deadline: float) -> Steps[Any]:
    """Call a method of `Primary`. It is repeated if that worker is lost, or says None since it is not the primary."""
    caller = current.agent().caller
    pauses = timing.poll_pauses()
    while True:
        primary = primary_peer()
        try:
            answer = yield from outcome_of(caller.start(primary, use_kv, (method, args), None, left_until(deadline)))
        except WorkerLostError:
            if not primary.gone:
                raise
            continue
        if answer is not None:
            return answer
        yield from pause(WHAT, max(min(next(pauses), deadline - monotonic()), 0))
        if monotonic() >= deadline:
            raise RpcTimeoutError(f"{WHAT} are still on their way to {primary.name!r}.")


class Failover:
    """This worker's role in `kv`. It exists on the primary and its followers, from the first use of `kv`."""

    def __init__(self) -> None:
        self._agent = current.agent()
        self._serving = hooks.state(ServingContext)
        self.replica = Replica()
        self.lock = self.replica.lock
        self.primary: Primary | None = None
        self._has_taken_over = False  # Or has begun to.
        self._departing: set[int] = set()  # The workers that are about to leave the job.
        self._alerted = 0  # The latest primary that this worker has told that there is a table.
        self._agent.control_plane.changed.listeners[partial(self._serving.soon, self.review)] = None
        self._agent.membership.watchers.append(self._on_loss)
        self._agent.shutdown_phases.at(GATHERED, self._hand_over)
        self._agent.shutdown_phases.at(DRAINED, self._drop_copy)

    def _is_over(self) -> bool:
        return self._agent.shutdown_phases.phase >= DRAINED or bool(self._agent.status.closed)

    @hooks.locked
    def review(self) -> Primary | None:
        """Act on who is in the job. Returns the table, if this worker is its primary and is ready."""
        if self._is_over():
            return None
        oldest = primary_peer()
        last_writer, _ = self.replica.version
        if oldest.is_self:
            if not self._has_taken_over:
                self._begin_taking_over()
        elif self.primary is not None:
            self.primary.close()
            self.primary = None
        elif self.replica.version != NO_COPY and oldest.uid not in (self._alerted, last_writer):
            self._alerted = oldest.uid  # It may never have had a copy, and so not be watching.
            hooks.notify(oldest.name, _review)
        if self.primary is not None:
            self.primary.review()
        return self.primary

    @hooks.locked
    def serve(self, method: str, args: tuple[object, ...]) -> Future[Any]:
        primary = self.primary
        if primary is None or self._agent.control._leaving or self._is_over():
            primary = self.review()
        return done_future(None) if primary is None else getattr(primary, method)(*args)

    @hooks.locked
    def _on_loss(self, peer: Peer) -> None:
        primary = self.review()
        if primary is not None:
            primary.forget(peer.uid)

    def _begin_taking_over(self) -> None:
        self._has_taken_over = True
        me = self._agent.uid
        self.replica.promise(me)
        control = self._agent.control
        if any(uid < me for uid in (*control.lost.copy(), *control.live.copy())):
            self._serving.soon(partial(run_in_background, WHAT, self._take_over()))
        else:  # The job's first worker has nobody to take over from.
            self._become_primary()

    def _take_over(self) -> Steps[None]:
        """Only the oldest workers can have a copy, since a follower stays one and every joiner is younger."""
        versions: dict[Peer, Version] = {}
        pauses = timing.poll_pauses()
        while primary_peer().is_self:
            peers = successors(self._departing)
            unheard = [peer for peer in peers if peer not in versions]
            peer = unheard[0] if unheard else max(peers, key=versions.__getitem__, default=self._agent.me)
            try:
                if unheard:
                    versions[peer] = yield from self._obtain_promise(peer)
                elif versions.get(peer, NO_COPY) > self.replica.version:
                    yield from self._fetch_table(peer, versions[peer])
                else:
                    self._become_primary()
                    return
            except Exception:  # Whatever went wrong, `kv` has no primary until this succeeds.
                yield from pause(WHAT, next(pauses))

    def _obtain_promise(self, peer: Peer) -> Steps[Version]:
        asking: Future[tuple[Version, bool]] = self._agent.caller.start(peer, _promise, (), None, timing.KV_BATCH)
        version, is_leaving = yield from outcome_of(asking)
        if is_leaving:
            self._departing.add(peer.uid)
        return version

    def _fetch_table(self, peer: Peer, version: Version) -> Steps[None]:
        changes: list[KeyChange] = []
        while True:
            batch = yield from outcome_of(self._agent.caller.start(peer, _give_batch, (version, len(changes)), None, 0))
            if not batch:
                break
            changes += unpack_batch(batch)
        self.replica.apply(changes, version, is_whole=True)

    @hooks.locked
    def _become_primary(self) -> None:
        self.primary = Primary(self.replica, self._departing, _take_batch)
        self.primary.review()
        for key in list(self.replica.entries):
            if isinstance(key, int) and key in self._agent.control.lost:
                self.primary.forget(key)
        self._serving.soon(self.review)

    def _hand_over(self) -> None:
        """The primary and its followers may all leave at once, so none goes before workers that stay have the table."""
        version, is_leaving = self.replica.promise(0)  # This promises nothing, and reads both under the lock.
        if is_leaving and version != NO_COPY:
            with contextlib.suppress(RpcError):
                run_here(ask_primary("release", (self._agent.uid,), monotonic() + timing.KV_HANDOVER))

    def _drop_copy(self) -> None:
        """A reference that is left in `kv` counts as held by the primary alone."""
        primary = self.primary
        if primary is not None:
            primary.close()
        if primary is None or self.replica.is_leaving():
            self.replica.apply([], NO_COPY, is_whole=True)


def _review() -> None:
    hooks.state(Failover).review()


@hooks.bookkeeping
def _promise() -> tuple[Version, bool]:
    return hooks.state(Failover).replica.promise(this_request().peer.uid)


@hooks.bookkeeping
def _give_batch(version: Version, start: int) -> list[KeyChange]:
    """After its promise the table does not change, but a worker that leaves the job drops it."""
    replica = hooks.state(Failover).replica
    changes = replica.snapshot()
    if replica.version != version:
        raise RpcError(f"{WHAT} are no longer on {current.agent().me.name!r}.")
    return pack_batch(changes, start, this_request().peer.reply_terms)


@hooks.bookkeeping
def _take_batch(transfer: TableTransfer, batch: list[KeyChange], is_last: bool) -> Receipt:
    failover = hooks.state(Failover)
    receipt, _ = failover.replica.take(transfer, unpack_batch(batch), is_last)
    if transfer.is_whole:  # The primary may have died before this worker began to watch.
        failover.review()
    return receipt


@hooks.bookkeeping
@async_execution
def use_kv(method: str, args: tuple[object, ...]) -> Future[Any]:
    answer = hooks.state(Failover).serve(method, args)
    # Only an entry that was there already can still be sealed. Opening it runs its own code, so no lock is held.
    result = answer.value() if answer.done() else None
    return done_future(opened(result)) if type(result) is KvEntry else answer
