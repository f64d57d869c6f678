"""Breaks the cycles of waits that would hang a `@serial` object.

While turns are queued at a gate, a search sets out now and then from its holder. It follows what that waits on, to
other workers too, along the calls that it meets. If it comes back to a turn in the same gate's queue, that turn can
never come. A copy is then let past the holder, which is waiting for it. A method is refused.

Where farcall cannot see what a long wait is for, the search guesses. A guess may be wrong, so it can only refuse a
turn: to let a copy past would give away a half-changed object.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from farcall.rpc import timing
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.request import Request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.states import SENT, WAITING
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import Waitable

_MOST_HOPS = 256


class Path(NamedTuple):
    """What a search has met on its way."""

    has_guess: bool = False
    has_copy: bool = False  # That copy's own gate will break the cycle, so no method need fail.


class Search(NamedTuple):
    origin: int  # The worker of the gate.
    holder: int  # The turn that holds it.
    number: int
    may_guess: bool  # Whether the holder has kept others waiting for long enough.
    hops: int = 0
    path: Path = Path()


@dataclass(slots=True)
class _Watch:
    holder: LockTicket | None
    since: float
    pause: float
    due: float


class CycleBreaker:
    def __init__(
        self, me: Peer, peers: Mapping[int, Peer], clock: TimerThread, pass_on: Callable[[int, Search, list[int]], None]
    ) -> None:
        """`pass_on` has a worker `resume` a search at these calls of ours."""
        self._me, self._peers, self._timer, self._pass_on = me, peers, clock, pass_on
        self._watched: dict[FifoLock, _Watch] = {}
        self._numbers = itertools.count()
        clock.tickers.append(self._tick)

    def watch(self, turn: LockTicket) -> None:
        """The turn is queued."""
        now, gate = monotonic(), turn.lock
        if (watch := self._watched.get(gate)) is None:
            watch = self._watched[gate] = _Watch(gate.holder, now, timing.CYCLE_SEARCH, now + timing.CYCLE_SEARCH)
        if turn.is_copy:
            watch.pause, watch.due = timing.TICK, now
        self._timer.wake_if_asleep()

    def _tick(self, now: float) -> float:
        if not self._watched:
            return timing.NEVER
        for gate, watch in self._watched.copy().items():
            if now < watch.due:
                continue
            if len(gate.tickets) < 2:
                del self._watched[gate]
                if len(gate.tickets) < 2:  # Else a turn was queued meanwhile, and found this watch.
                    continue
                self._watched[gate] = watch
            watch.pause = min(2 * watch.pause, timing.CYCLE_SEARCH)
            watch.due = now + watch.pause
            if (holder := gate.holder) is not watch.holder:
                watch.holder, watch.since = holder, now
            if holder is not None:
                may_guess = now - watch.since >= timing.UNSEEN_WAIT
                self._follow(Search(self._me.uid, holder.id, next(self._numbers), may_guess), [holder])
        return min((watch.due for watch in self._watched.copy().values()), default=timing.NEVER)

    def resume(self, search: Search, caller: int, call_ids: list[int]) -> None:
        if (peer := self._peers.get(caller)) is not None:
            self._follow(search, [request for each in call_ids if (request := peer.serving.get(each)) is not None])

    def _follow(self, search: Search, start: Iterable[Waitable]) -> None:
        onward: dict[tuple[int, Path], list[int]] = defaultdict(list)
        steps = [(node, search.path) for node in start]
        seen = set(steps)
        for node, path in steps:
            if isinstance(node, Call) and node.state is SENT:
                onward[node.peer.uid, path].append(node.id)
            elif isinstance(node, Request):
                if node.last_search == (mark := (search.origin, search.number, path)):
                    continue
                node.last_search = mark
            elif isinstance(node, LockTicket) and node.state == WAITING and (holder := node.lock.holder) is not None:
                if (self._me.uid, holder.id) == (search.origin, search.holder):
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
        for (uid, path), call_ids in onward.items() if search.hops < _MOST_HOPS else ():
            self._pass_on(uid, search._replace(hops=search.hops + 1, path=path), call_ids)

    def _break(self, turn: LockTicket, holder: LockTicket, is_guess: bool) -> None:
        if turn is holder or not turn.leave_queue():
            return
        if is_guess:
            turn.refuse(self._suspected_cycle_error(turn, holder))
        elif turn.is_copy:
            turn.begin()
        else:
            turn.refuse(self._cycle_error(turn, holder))

    def _cycle_error(self, turn: LockTicket, holder: LockTicket) -> RpcError:
        return RpcError(
            f"A cycle of calls would hang a @rpc.serial object on {self._me.name!r}: {turn.name} waits for its "
            f"turn, while {holder.name} has the turn and waits for it. Make one of the calls without waiting for "
            "it, or use @rpc.functions.async_execution."
        )

    def _suspected_cycle_error(self, turn: LockTicket, holder: LockTicket) -> RpcError:
        advice = "Make one of the calls without waiting for it, or use @rpc.functions.async_execution."
        if turn.is_copy:
            advice = "To have the copy taken during the method, call wait() on the call's own future, or await it."
        return RpcError(
            f"A cycle of calls seems to hang a @rpc.serial object on {self._me.name!r}: {turn.name} waits for its "
            f"turn, while {holder.name}, which led to that call, has had the turn for {timing.UNSEEN_WAIT:g} s and "
            f"is in a wait that farcall cannot see into. {advice}"
        )
