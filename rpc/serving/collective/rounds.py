"""The rounds of collectives, on a group's leader.

A round succeeds only when all members wait in it. So if one member's call for a round is over and another's has yet to
come, the round has failed. That is why nothing need be kept of a round, but only how far each member has got.

A group is known by its members' incarnations, so after a restart it meets afresh. Those that were in it before say
which round they have reached. The furthest of those is the first that the newcomer takes part in, and the earlier ones
were lost with its predecessor.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.core.calls.current_call import CurrentCall
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.errors import RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import Backlog, ServingContext

Uids = tuple[int, ...]  # The uids of a group's members.


class RoundTicket(NamedTuple):
    """Which round a call is for."""

    uids: Uids
    place: int  # Among the member's calls for these incarnations, from 0.
    start: int | None  # The round of the first of those calls, or None if the member is new to the group.
    is_whole_job: bool  # Whether `start` counts the rounds of an elastic job's default group.
    lost: int  # The uid of a former member, if the caller has seen its loss change the group.
    skipped: int  # The member's calls below this place are over, or went to the job with other members.


class RoundFailure(NamedTuple):
    kind: type[RpcError]
    text: str
    lost: int = 0  # The uid of a member.

    def as_error(self, operation: str) -> RpcError:
        """On the member that raises it."""
        agent = current.agent()
        if self.lost:
            peer = agent.membership.peer_of(self.lost)
            if peer.gone:
                return peer.lost_error(self.text)
            return WorkerLostError(f"Worker {peer.name!r} is lost. {self.text}", worker=peer.info)
        if self.kind is RpcTimeoutError:
            return RpcTimeoutError(
                f"RPC ran for more than set timeout: {operation} on {agent.me.name!r} {self.text}. "
                "The round fails on every member. Check that all make the same calls, or pass a larger `timeout`."
            )
        return self.kind(self.text)


class RoundOutcome(NamedTuple):
    values: dict[int, Any]  # By uid.
    failure: RoundFailure | None
    first_round: int | None  # The member's `start`, once the meeting has settled it.


class _MemberCall(NamedTuple):
    operation: str
    value: object
    call: CurrentCall
    answer: Future[RoundOutcome]
    timer: Scheduled | None


class _Round(NamedTuple):
    """A member numbers either this group's rounds, or those of an elastic job's default group.

    Until all members have been heard from, only numbers that were counted in the same way can be compared.
    """

    counting: bool | None  # None for newcomers, and for all once their starts are settled. Else `is_whole_job`.
    number: int


class _MemberProgress:
    """Which of one member's calls are over."""

    def __init__(self, ticket: RoundTicket) -> None:
        self.counting = None if ticket.start is None else ticket.is_whole_job
        self.start = ticket.start or 0
        self.over_below = 0
        self._over: set[int] = set()  # Calls can end out of order.

    def round_of(self, place: int) -> _Round:
        return _Round(self.counting, self.start + place)

    def is_past(self, round_: _Round) -> bool:
        place = round_.number - self.start
        return round_.counting == self.counting and (0 <= place < self.over_below or place in self._over)

    def skip_to(self, place: int) -> None:
        self.over_below = place
        self._over = {each for each in self._over if each >= place}

    def finish(self, round_: _Round) -> None:
        if not self.is_past(round_):
            self._over.add(round_.number - self.start)
        while self.over_below in self._over:
            self._over.remove(self.over_below)
            self.over_below += 1


class _Meeting:
    """The rounds of one group."""

    def __init__(self, uids: Uids) -> None:
        self.lock = threading.RLock()
        agent = current.agent()
        self._membership = agent.membership
        self._names = agent.membership.names_of
        self._lost = agent.control.lost
        self._serving = hooks.state(ServingContext)
        self._backlog = Backlog()
        self._uids = uids
        self._members: dict[int, _MemberProgress] = {}
        self._first_common_round: int | None = None
        self._replaced = 0  # The uid of a former member whose loss changed the group.
        self.rounds: dict[_Round, dict[int, _MemberCall]] = {}  # Those that are open, with who waits in each.

    def gone_member(self) -> int | None:
        for uid in self._uids:
            peer = self._membership.live.get(uid)
            if uid in self._lost or (peer is not None and peer.gone):
                return uid
        return None

    @hooks.locked
    def arrive(self, ticket: RoundTicket, operation: str, value: object, seconds: float) -> Future[RoundOutcome]:
        request = this_request()
        uid = request.peer.uid
        timer = self._backlog.later(seconds, self._time_out, ticket, uid) if seconds else None
        arrival = _MemberCall(operation, value, CurrentCall(request), Future(), timer)
        self._enter(self._round_of(ticket, uid), uid, arrival)
        request.when_unwanted(self._backlog.callback(self.give_up, ticket, uid))
        return arrival.answer

    def _round_of(self, ticket: RoundTicket, uid: int) -> _Round:
        if uid not in self._members:
            self._members[uid] = _MemberProgress(ticket)
            self._replaced = max(self._replaced, ticket.lost)
            if len(self._members) == len(self._uids):
                self._settle_starts()
        member = self._members[uid]
        if ticket.skipped > member.over_below:
            self._skip(uid, ticket.skipped)
        return member.round_of(ticket.place)

    def _skip(self, uid: int, place: int) -> None:
        member = self._members[uid]
        member.skip_to(place)
        for round_, arrivals in list(self.rounds.items()):
            if uid not in arrivals and member.is_past(round_):
                self._end(round_, self._why_given_up(uid))

    def _settle_starts(self) -> None:
        """All members have been heard from. Give them one numbering, and enter the waiting calls again under it."""
        waiting = [
            (uid, round_.number - self._members[uid].start, arrival)
            for round_, arrivals in self.rounds.items()
            for uid, arrival in arrivals.items()
        ]
        self.rounds = {}
        members = self._members.values()
        can_compare = len({member.counting for member in members} - {None}) <= 1
        self._first_common_round = max(member.start for member in members)
        for member in members:
            if member.counting is None or not can_compare:
                member.start = self._first_common_round
            member.counting = None
        for uid, place, arrival in waiting:
            self._enter(self._members[uid].round_of(place), uid, arrival)

    def _enter(self, round_: _Round, uid: int, arrival: _MemberCall) -> None:
        is_open = round_ in self.rounds
        arrivals = self.rounds.setdefault(round_, {})
        failure = None if is_open and not self._members[uid].is_past(round_) else self._why_closed(round_)
        arrivals[uid] = arrival
        if failure is not None:
            self._end(round_, failure)
        elif len(arrivals) == len(self._uids):
            self._end(round_, self._why_failed(arrivals))

    def _why_closed(self, round_: _Round) -> RoundFailure | None:
        gone = self.gone_member()
        if gone is not None:
            return _lost(gone)
        if self._first_common_round is not None and round_.number < self._first_common_round:
            text = "This round of barrier, all_gather or broadcast has failed on the others, before the group changed."
            return RoundFailure(WorkerLostError if self._replaced else RpcError, text, self._replaced)
        past = {uid for uid, member in self._members.items() if member.is_past(round_)}
        if past:
            return RoundFailure(RpcTimeoutError, f"came when its round had already failed on {self._names(past)}")
        return None

    def _why_failed(self, arrivals: dict[int, _MemberCall]) -> RoundFailure | None:
        for uid, arrival in arrivals.items():
            if arrival.call.cancelled:
                return self._why_given_up(uid)
        if len({arrival.operation for arrival in arrivals.values()}) > 1:
            asked = ", ".join(f"{self._names({uid})} called {arrivals[uid].operation}" for uid in self._uids)
            return RoundFailure(RpcError, f"The workers disagree: {asked}. All must make the same calls in order.")
        return None

    def _why_given_up(self, uid: int) -> RoundFailure:
        gone = self.gone_member()
        if gone is not None:
            return _lost(gone)
        text = f"has ended, since the call of {self._names({uid})} timed out, was interrupted or could not be delivered"
        return RoundFailure(RpcTimeoutError, text)

    def _end(self, round_: _Round, failure: RoundFailure | None) -> None:
        arrivals = self.rounds.pop(round_, {})
        values = {uid: arrival.value for uid, arrival in arrivals.items()} if failure is None else {}
        for uid, arrival in arrivals.items():
            member = self._members[uid]
            member.finish(round_)
            if arrival.timer is not None:
                arrival.timer.cancel()
            first_round = None if self._first_common_round is None else member.start
            arrival.answer._finish(RoundOutcome(values, failure, first_round), None, self._serving.pool)

    @hooks.locked
    def _time_out(self, ticket: RoundTicket, uid: int) -> None:
        round_ = self._round_of(ticket, uid)
        arrivals = self.rounds.get(round_, {})
        if uid in arrivals:
            absent = self._names(set(self._uids) - set(arrivals))
            text = f"was still waiting for {absent} when the time of {self._names({uid})} ran out"
            self._end(round_, RoundFailure(RpcTimeoutError, text))

    @hooks.locked
    def give_up(self, ticket: RoundTicket, uid: int) -> None:
        """The member's call may be here, be still on its way, or never come."""
        round_ = self._round_of(ticket, uid)
        self._members[uid].finish(round_)
        self._end(round_, self._why_given_up(uid))

    @hooks.locked
    def fail_all(self, gone: int) -> None:
        for round_ in list(self.rounds):
            self._end(round_, _lost(gone))


def _lost(uid: int) -> RoundFailure:
    return RoundFailure(WorkerLostError, "It was a member of this barrier, all_gather or broadcast.", uid)


class Meetings:
    def __init__(self) -> None:
        self.by_uids: dict[Uids, _Meeting] = {}
        current.agent().membership.watchers.append(lambda peer: self._on_loss(peer.uid))

    def of(self, uids: Uids) -> _Meeting:
        meeting = self.by_uids.get(uids)
        if meeting is None:
            meeting = self.by_uids.setdefault(uids, _Meeting(uids))
            if meeting.gone_member() is not None:  # `_on_loss` may have run already, and would then never remove it.
                self.by_uids.pop(uids, None)
        return meeting

    def _on_loss(self, uid: int) -> None:
        for uids in list(self.by_uids):
            meeting = self.by_uids.pop(uids, None) if uid in uids else None
            if meeting is not None:
                meeting.fail_all(uid)


@hooks.bookkeeping
@async_execution
def arrive(ticket: RoundTicket, operation: str, value: object, seconds: float) -> Future[RoundOutcome]:
    return hooks.state(Meetings).of(ticket.uids).arrive(ticket, operation, value, seconds)


def give_up(ticket: RoundTicket, uid: int) -> None:
    hooks.state(Meetings).of(ticket.uids).give_up(ticket, uid)
