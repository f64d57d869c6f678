"""Breaks the cycles of waits that would hang a `@serial` object.

While tickets are queued at an object's lock, a search sets out now and then from its holder. It follows what that waits
on, to other workers too, along the calls that it meets. If it comes back to a ticket in the same queue, that ticket can
never be granted. A copy is then let past the holder, which is waiting for it. A method is refused.

Where farcall cannot see what a long wait is for, the search guesses. A guess may be wrong, so it can only refuse a
ticket: to let a copy past would give away a half-changed object.

It sees through farcall's waits, torch's `wait_all` and `collect_all`, `asyncio.gather`, `wait_for` and task groups, and
through `Thread.join` and `asyncio.wait` if they have no timeout and wait for all. It guesses at an event, a condition
or a plain torch future, if a call of the holder's that has a callback or a waiter leads back. A call that nobody waits
for is no cycle.
"""

from __future__ import annotations

import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from farcall.backends.interrupts import CriticalSection
from farcall.rpc import timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.request import Request
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.messages import Notify
from farcall.rpc.protocol.states import SENT, WAITING
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.waits import Waitable, state_lock

_MOST_HOPS = 256


class Path(NamedTuple):
    """What a search has met on its way."""

    has_guess: bool = False
    has_copy: bool = False  # The search from that copy's own object will break the cycle, so no method need fail.


class Search(NamedTuple):
    origin: int  # The worker that has the object.
    holder: int  # The id of the ticket that holds its lock.
    number: int
    may_guess: bool  # Whether the holder has kept others waiting for long enough.
    hops: int = 0
    path: Path = Path()


@dataclass(slots=True)
class _SearchSchedule:
    """For a lock that has a queue. `state_lock` guards it."""

    holder: LockTicket | None
    held_since: float
    pause: float
    due: float


class CycleBreaker:
    def __init__(self) -> None:
        agent = current.agent()
        self._me = agent.me
        self._timer = agent.timer
        self._control_plane = agent.control_plane
        self._schedules: dict[FifoLock, _SearchSchedule] = {}
        self._numbers = itertools.count()
        agent.timer.tickers.append(self._tick)

    def watch(self, ticket: LockTicket) -> None:
        """The ticket is queued."""
        now = monotonic()
        with CriticalSection(state_lock):
            schedule = self._schedules.get(ticket.lock)
            if schedule is None:
                schedule = _SearchSchedule(ticket.lock.holder, now, timing.CYCLE_SEARCH, now + timing.CYCLE_SEARCH)
                self._schedules[ticket.lock] = schedule
            if ticket.is_copy:  # A method that waits for a copy is no mistake, so it must not be held up.
                schedule.pause = timing.TICK
                schedule.due = now
        self._timer.wake_if_asleep()

    def _tick(self, now: float) -> float:
        due = timing.NEVER
        for lock, schedule in self._schedules.copy().items():
            if now >= schedule.due:
                self._search_from(lock, schedule, now)
            due = min(due, schedule.due)
        return due

    def _search_from(self, lock: FifoLock, schedule: _SearchSchedule, now: float) -> None:
        with CriticalSection(state_lock):
            schedule.pause = min(2 * schedule.pause, timing.CYCLE_SEARCH)
            schedule.due = now + schedule.pause
            holder = lock.holder
            if holder is None or len(lock.tickets) < 2:
                del self._schedules[lock]
                return
            if holder is not schedule.holder:
                schedule.holder = holder
                schedule.held_since = now
        may_guess = now - schedule.held_since >= timing.UNSEEN_WAIT
        self.follow(Search(self._me.uid, holder.id, next(self._numbers), may_guess), [holder])

    def follow(self, search: Search, start: Iterable[Waitable]) -> None:
        onward: dict[tuple[int, Path], list[int]] = defaultdict(list)
        steps = [(node, search.path) for node in start]
        seen = set(steps)
        for node, path in steps:
            if isinstance(node, Call) and node.state == SENT:
                onward[node.peer.uid, path].append(node.id)
            elif isinstance(node, Request):
                mark = (search.origin, search.number, path)
                if node.last_search == mark:
                    continue
                node.last_search = mark
            elif isinstance(node, LockTicket) and node.state == WAITING:
                holder = node.lock.holder
                if holder is not None and holder.id == search.holder and self._me.uid == search.origin:
                    if node.is_copy or not path.has_copy:
                        self._break(node, holder, path.has_guess)
                    continue
                path = path._replace(has_copy=path.has_copy or node.is_copy)
            following = [(each, path) for each in node.blockers(False)]
            if not following and search.may_guess:
                following = [(each, path._replace(has_guess=True)) for each in node.blockers(True)]
            for step in following:
                if step not in seen:
                    seen.add(step)
                    steps.append(step)
        if search.hops < _MOST_HOPS:
            for (uid, path), call_ids in onward.items():
                arguments = search._replace(hops=search.hops + 1, path=path), self._me.uid, call_ids
                self._control_plane.post(uid, Notify(pickle.dumps((_resume, arguments))))

    def _break(self, ticket: LockTicket, holder: LockTicket, is_guess: bool) -> None:
        if ticket is holder or not ticket.leave_queue():
            return
        if ticket.is_copy and not is_guess:
            ticket.begin()
            return
        queued = f"a @rpc.serial object on {self._me.name!r}: {ticket.name} waits for its turn, while {holder.name}"
        problem = f"would hang {queued} has the turn and waits for it."
        if is_guess:
            problem = (
                f"seems to hang {queued}, which led to that call, has had the turn for {timing.UNSEEN_WAIT:g} s and "
                "is in a wait that farcall cannot see into."
            )
        advice = "Make one of the calls without waiting for it, or use @rpc.functions.async_execution."
        if ticket.is_copy:
            advice = "To have the copy taken during the method, call wait() on the call's own future, or await it."
        ticket.refuse(RpcError(f"A cycle of calls {problem} {advice}"))


def _resume(search: Search, caller: int, call_ids: list[int]) -> None:
    """Go on with a search on the worker that serves these calls."""
    agent = current.agent_or_none()
    if agent is None:
        return
    peer = agent.membership.live.get(caller)
    if peer is not None:
        requests = [peer.serving.get(each) for each in call_ids]
        agent.extensions.get(CycleBreaker).follow(search, [each for each in requests if each is not None])
