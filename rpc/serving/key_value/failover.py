"""Which worker is the home of `kv`, how the next takes over, and the calls that reach it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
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
from farcall.rpc.serving.steps import Backstage, Steps, outcome_of, pause, run_here, run_in_background

from .entries import Change, Entry, Version, pack_batch, unpack_batch, value_of
from .primary import WHAT, Attempt, Home, successors
from .replica import NO_COPY, Receipt, Replica, Transfer


def home_peer() -> Peer:
    """The oldest worker that is in the job, as far as this one knows."""
    agent = current.agent()

    def is_in_job(peer: Peer) -> bool:
        return not (peer.gone or (peer.is_self and agent.control._leaving))

    coordinator = agent.membership.live.get(agent.control.coordinator)
    if coordinator is not None and is_in_job(coordinator):
        return coordinator
    peers = filter(is_in_job, agent.membership.live.copy().values())
    return min(peers, key=lambda peer: peer.uid, default=agent.me)


def ask_home(function: Callable[..., Any], args: tuple[object, ...], deadline: float) -> Steps[Any]:
    """Call the function on the home, and again on the next if that is lost, or is not the home yet or any more."""
    caller = current.agent().caller
    delay = timing.FIRST_KV_PAUSE
    while True:
        home = home_peer()
        # Even the shortest timeout is owed one attempt.
        timeout = 0 if deadline == timing.NEVER else max(deadline - monotonic(), 1e-6)
        try:
            answer = yield from outcome_of(caller.start(home, function, args, None, timeout))
        except WorkerLostError:
            if not home.gone:
                raise
            continue
        if answer is not None:
            return answer
        yield from pause(WHAT, max(min(delay, deadline - monotonic()), 0))
        if monotonic() >= deadline:
            raise RpcTimeoutError(f"{WHAT} are still on their way to {home.name!r}.")
        delay = min(2 * delay, timing.LONGEST_KV_PAUSE)


class Keeper:
    """It exists on the home and its followers, from the first use of `kv`."""

    def __init__(self) -> None:
        self._agent = current.agent()
        self._stage = hooks.state(Backstage)
        self.replica = Replica()
        self.lock = self.replica.lock
        self.home: Home | None = None
        self._has_taken_over = False  # Or has begun to.
        self._departing: set[int] = set()  # The workers that are about to leave the job.
        self._woken = 0  # The latest home that this worker has told that there is a table.
        self._agent.control_plane.changed.listeners[partial(self._stage.soon, self.review)] = None
        self._agent.membership.watchers.append(self._on_loss)
        self._agent.shutdown_phases.at(GATHERED, self._hand_over)
        self._agent.shutdown_phases.at(DRAINED, self._drop_copy)

    def _is_over(self) -> bool:
        return self._agent.shutdown_phases.phase >= DRAINED or bool(self._agent.status.closed)

    @hooks.locked
    def review(self) -> Home | None:
        """Act on who is in the job. Returns the table, if this worker is its home and is ready."""
        if self._is_over():
            return None
        oldest = home_peer()
        if oldest.is_self:
            if not self._has_taken_over:
                self._begin_taking_over()
        elif self.home is not None:
            self.home.close()
            self.home = None
        elif self.replica.version != NO_COPY and oldest.uid not in (self._woken, self.replica.version[0]):
            self._woken = oldest.uid  # It may never have had a copy, and so not be watching.
            hooks.notify(oldest.name, _wake)
        if self.home is not None:
            self.home.review()
        return self.home

    def ready_home(self) -> Home | None:
        """Like `review`, but quick while nothing has changed."""
        home = self.home
        return home if home is not None and not self._agent.control._leaving else self.review()

    def _on_loss(self, peer: Peer) -> None:
        if (home := self.review()) is not None:
            home.forget(peer.uid)

    def _begin_taking_over(self) -> None:
        self._has_taken_over = True
        me = self._agent.uid
        self.replica.promise(me)
        control = self._agent.control
        if any(uid < me for uid in (*control.lost.copy(), *control.live.copy())):
            self._stage.soon(partial(run_in_background, WHAT, self._take_over()))
        else:  # The job's first worker has nobody to take over from.
            self._become_home()

    def _take_over(self) -> Steps[None]:
        """Only the oldest workers can have a copy, since a follower stays one and every joiner is younger."""
        versions: dict[Peer, Version] = {}
        delay = timing.FIRST_KV_PAUSE
        while home_peer().is_self:
            peers = successors(self._departing)
            unheard = [peer for peer in peers if peer not in versions]
            peer = unheard[0] if unheard else max(peers, key=versions.__getitem__, default=self._agent.me)
            try:
                if unheard:
                    versions[peer] = yield from self._obtain_promise(peer)
                elif versions.get(peer, NO_COPY) > self.replica.version:
                    yield from self._fetch_table(peer, versions[peer])
                else:
                    self._become_home()
                    return
            except Exception:  # Whatever went wrong, `kv` has no home until this succeeds.
                yield from pause(WHAT, delay)
                delay = min(2 * delay, timing.LONGEST_KV_PAUSE)

    def _obtain_promise(self, peer: Peer) -> Steps[Version]:
        asking: Future[tuple[Version, bool]] = self._agent.caller.start(peer, _promise, (), None, timing.KV_BATCH)
        version, is_leaving = yield from outcome_of(asking)
        if is_leaving:
            self._departing.add(peer.uid)
        return version

    def _fetch_table(self, peer: Peer, version: Version) -> Steps[None]:
        changes: list[Change] = []
        start = partial(self._agent.caller.start, peer, _give_batch)
        while batch := (yield from outcome_of(start((version, len(changes)), None, 0))):
            changes += unpack_batch(batch)
        self.replica.apply(changes, version, is_whole=True)

    @hooks.locked
    def _become_home(self) -> None:
        self.home = Home(self.replica, self._departing, _take_batch)
        self.home.review()
        for key in list(self.replica.entries):
            if isinstance(key, int) and key in self._agent.control.lost:
                self.home.forget(key)
        self._stage.soon(self.review)

    def _hand_over(self) -> None:
        """The home and its followers may all leave at once, so none goes before workers that stay have the table."""
        version, is_leaving = self.replica.promise(0)
        if is_leaving and version != NO_COPY:
            with contextlib.suppress(RpcError):
                run_here(ask_home(_release, (), monotonic() + timing.KV_HANDOVER))

    def _drop_copy(self) -> None:
        """A reference that is left in `kv` counts as held by the home alone."""
        home = self.home
        if home is not None:
            home.close()
        if home is None or self.replica.is_leaving():
            self.replica.apply([], NO_COPY, is_whole=True)


def _wake() -> None:
    hooks.state(Keeper).review()


@hooks.bookkeeping
def _promise() -> tuple[Version, bool]:
    return hooks.state(Keeper).replica.promise(this_request().peer.uid)


@hooks.bookkeeping
def _give_batch(version: Version, start: int) -> list[Change]:
    """After its promise the table does not change, but a worker that leaves the job drops it."""
    replica = hooks.state(Keeper).replica
    changes = replica.snapshot()
    if replica.version != version:
        raise RpcError(f"{WHAT} are no longer on {current.agent().me.name!r}.")
    return pack_batch(changes, start, this_request().peer.reply_terms)


@hooks.bookkeeping
def _take_batch(transfer: Transfer, batch: list[Change], is_last: bool) -> Receipt:
    keeper = hooks.state(Keeper)
    receipt, _ = keeper.replica.take(transfer, unpack_batch(batch), is_last)
    if transfer.is_whole:  # The home may have died before this worker began to watch.
        keeper.review()
    return receipt


def _at_home(method: Callable[..., Future[Any]], *args: object) -> Future[Any]:
    if (home := hooks.state(Keeper).ready_home()) is not None:
        return method(home, *args)
    not_here: Future[None] = Future()
    not_here.set_result(None)
    return not_here


@hooks.bookkeeping
@async_execution
def _release() -> Future[bool | None]:
    return _at_home(Home.release, this_request().peer.uid)


@hooks.bookkeeping
@async_execution
def write(attempt: Attempt, key: str, value: object, replace: bool) -> Future[bool | None]:
    return _at_home(Home.write, attempt, key, value, replace)


@hooks.bookkeeping
@async_execution
def remove(attempt: Attempt, key: str, version: Version) -> Future[bool | None]:
    return _at_home(Home.remove, attempt, key, version)


@hooks.bookkeeping
@async_execution
def read(key: str) -> Future[Entry | None]:
    answer: Future[Entry | None] = _at_home(Home.read, key)
    entry = answer.value() if answer.done() else None
    if entry is not None:  # Only an entry that was there already can be one that is still sealed.
        answer = Future()
        answer.set_result(Entry(entry.version, value_of(entry)))
    return answer
