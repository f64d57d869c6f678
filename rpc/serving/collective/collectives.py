"""Barrier, all-gather and broadcast, for small objects.

Each member counts its calls for a group, and a call meets those with the same number at the member whose name sorts
first, the leader. The leader alone decides how a round ends, so it ends alike for all.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.constants import UNSET_RPC_TIMEOUT
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.worker_info import WorkerInfo

from . import rounds
from .rounds import RoundTicket, Uids

Worker = str | int | WorkerInfo


class _GroupCounter:
    """This worker's calls for one group, since any of its members last changed incarnation."""

    def __init__(self, uids: Uids, start: int | None, is_whole_job: bool, lost: int = 0) -> None:
        self.uids = uids
        self.lost = lost  # The uid of a former member, if it was a loss that changed the group.
        self.start = start  # As in `RoundTicket`.
        self.is_whole_job = is_whole_job
        self.calls = 0
        self.skipped = 0  # As in `RoundTicket`.
        self.last_job_call: int | None = None  # This worker's latest call for the default group with these members.
        self.first_round = start  # A newcomer learns it from the first answer.

    def next_ticket(self) -> RoundTicket:
        self.calls += 1
        return RoundTicket(self.uids, self.calls - 1, self.start, self.is_whole_job, self.lost, self.skipped)

    def catch_up(self, job_call: int) -> None:
        """An elastic job can come back to these members. Its rounds with other members in between count too."""
        if self.last_job_call is not None and job_call > self.last_job_call + 1:
            self.calls += job_call - self.last_job_call - 1
            self.skipped = self.calls
        self.last_job_call = job_call

    def next_round(self) -> int | None:
        return None if self.first_round is None else self.first_round + self.calls


class _GroupCounters:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_names: dict[tuple[str, ...], _GroupCounter] = {}
        # In an elastic job the default group is one series of rounds, although its members change.
        self._whole_job: _GroupCounter | None = None
        self._job_calls = itertools.count()
        agent = current.agent()
        former_names = (agent.membership.peer_of(uid).name for uid in agent.control.lost.copy())
        self._was_restarted = agent.me.name in former_names

    @hooks.locked
    def count_call(self, members: list[Peer], is_whole_job: bool) -> tuple[_GroupCounter, RoundTicket]:
        names = tuple(member.name for member in members)
        uids = tuple(member.uid for member in members)
        count = self._by_names.get(names)
        if count is None or count.uids != uids:
            former = self._whole_job if is_whole_job else count
            if former is not None:
                lost = max(set(former.uids) - set(uids), default=0)
                count = _GroupCounter(uids, former.next_round(), is_whole_job, lost)
            elif is_whole_job or self._was_restarted:  # The others may have had rounds without this worker.
                count = _GroupCounter(uids, None, is_whole_job)
            else:
                count = _GroupCounter(uids, 0, is_whole_job)
            self._by_names[names] = count
        if is_whole_job:
            count.catch_up(next(self._job_calls))
            self._whole_job = count
        return count, count.next_ticket()


def _members(operation: str, workers: Iterable[Worker] | None) -> list[Peer]:
    agent = current.agent()
    if isinstance(workers, str | int | WorkerInfo):
        raise TypeError(f"`workers` is a list of workers, such as [{workers!r}].")
    if workers is None:
        # In a fixed-size job "all" includes the lost, since workers learn of a loss at different times.
        workers = range(agent.record.world_size) if agent.record.world_size else agent.get_worker_infos()
    by_name = {peer.name: peer for peer in map(agent.membership.find, workers)}
    names = sorted(by_name)
    if agent.me.name not in by_name:
        raise ValueError(f"{agent.me.name!r} called {operation} for {names}, and is not among them. Add it.")
    return [by_name[name] for name in names]


def _gather(
    operation: str,
    contribute: Callable[[list[Peer]], tuple[str, object]],
    workers: Iterable[Worker] | None,
    timeout: Seconds,
) -> dict[str, Any]:
    """`contribute` gives what all members must agree on, and this one's value.

    It runs once the call has its number, so that a call with a bad argument uses up a round as it does on the others.
    """
    agent = current.agent()
    members = _members(operation, workers)
    leader = members[0]
    is_whole_job = workers is None and not agent.record.world_size
    with hooks.Deferred():
        count, ticket = hooks.state(_GroupCounters).count_call(members, is_whole_job)
        try:
            operation, value = contribute(members)
            seconds = agent.caller.seconds(timeout)
            call_timeout = seconds + timing.MEETING_GRACE if seconds else 0
            arguments = (ticket, operation, value, seconds)
            outcome: rounds.RoundOutcome = agent.caller.sync(leader, rounds.arrive, arguments, None, call_timeout)
        except BaseException as error:
            if not leader.gone:
                with contextlib.suppress(RpcError):  # This worker may have shut down.
                    hooks.notify(leader.name, rounds.give_up, ticket, agent.uid)
            if isinstance(error, RpcTimeoutError):
                raise RpcTimeoutError(
                    f"RPC ran for more than set timeout: {operation} on {agent.me.name!r} was still waiting for "
                    f"{leader.name!r}, where the members meet, so it is unknown how the round ended for the others. "
                    "Check that worker, or pass a larger `timeout`."
                ) from None
            raise
        if outcome.first_round is not None:
            count.first_round = outcome.first_round
    if outcome.failure is not None:
        raise outcome.failure.as_error(operation)
    return {member.name: outcome.values[member.uid] for member in sorted(members, key=lambda peer: peer.info.id)}


def barrier(workers: Iterable[Worker] | None = None, timeout: Seconds = UNSET_RPC_TIMEOUT) -> None:
    """Wait until each of `workers`, by default all, has called this."""
    _gather("barrier", lambda _: ("barrier", None), workers, timeout)


def all_gather(
    obj: object, workers: Iterable[Worker] | None = None, timeout: Seconds = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Each member's `obj` by its name, in order of rank."""
    return _gather("all_gather", lambda _: ("all_gather", obj), workers, timeout)


def broadcast(
    obj: object, src: Worker = 0, workers: Iterable[Worker] | None = None, timeout: Seconds = UNSET_RPC_TIMEOUT
) -> Any:
    """The `obj` that member `src` passed."""
    find = current.agent().membership.find

    def contribute(members: list[Peer]) -> tuple[str, object]:
        source = find(src)
        if source.name not in {member.name for member in members}:
            raise ValueError(f"The source {source.name!r} is not among `workers`. Add it.")
        return f"broadcast from {source.name}", (obj,) if source.is_self else ()

    # Only the source's tuple has an item.
    (value,) = itertools.chain.from_iterable(_gather("broadcast", contribute, workers, timeout).values())
    return value


def _all_gather(
    obj: object, worker_names: Iterable[str] | None = None, timeout: Seconds = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    return all_gather(obj, worker_names, timeout)


def _barrier(worker_names: Iterable[str]) -> None:
    barrier(worker_names)


def _wait_all_workers(timeout: Seconds = 0) -> None:
    barrier(None, timeout)
