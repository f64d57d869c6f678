"""Membership, wired to the ledger, the directory and termination: a state machine with no I/O, threads or clock.

The coordinator is the live worker with the lowest uid. It watches everyone and everyone watches it, and word of a loss
goes through it, so start-up, a loss and shutdown each cost messages in proportion to the number of workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from farcall.rref.ledger import Ledger
from farcall.rref.mailbox import ControlBatch, ControlMailbox
from farcall.rref.messages import LedgerMessage

from . import messages
from .directory import Directory
from .heartbeats import HeartbeatMonitor
from .joining import Joining
from .messages import ControlMessage, DirectoryMessage, MembershipMessage, Notify, TerminationMessage, Withdraw
from .records import Record
from .termination import CLOSING, RELEASING, Termination


class WatchPeer(NamedTuple):
    """Connect to this peer, so that its death is noticed."""

    peer: int


class PeerJoined(NamedTuple):
    peer: int
    record: Record


class PeerExpected(NamedTuple):
    """Its greeting should come soon. If it does not, call `stop_expecting`."""

    peer: int


class PeerLeaving(NamedTuple):
    peer: int


class PeerLost(NamedTuple):
    peer: int
    reason: str
    is_news: bool  # False on a worker that is itself joining, leaving or evicted.
    evicted_by: int = 0


class NamesChanged(NamedTuple):
    """The directory has changed, or has granted a request."""

    # Those that were added, replaced or removed. The table says what became of each.
    services: list[messages.ServiceEntry]


class Deliver(NamedTuple):
    """A control message that is for the agent, and not for this state machine."""

    peer: int
    message: Withdraw | Notify


Instruction = WatchPeer | PeerExpected | PeerJoined | PeerLeaving | PeerLost | NamesChanged | Deliver
BATCHED = LedgerMessage | Notify  # Nobody waits for these, so they are left to gather into a batch.


class Control:
    def __init__(self, me: int, others: Iterable[int], lost: Iterable[int], incarnations: Mapping[int, str]) -> None:
        self.me = me
        self.incarnations = dict(incarnations)  # By uid, for every worker that this one has known.
        self.live = set(others)
        self.lost = set(lost)
        self.coordinator = min({me, *self.live})
        # While a join is under way, shutdown stands still: a coordinator that died may have ended a stage without it.
        self._joiners: set[int] = set()
        self._postponed: list[tuple[int, TerminationMessage]] = []
        self.mailbox = ControlMailbox()
        self.ledger = Ledger(me, self.live, self.lost, self._joiners, self.post)
        self.termination = Termination(me, self.live, self.post)
        self.directory = Directory(me, self.live, self.lost, self.post)
        self.heartbeats = HeartbeatMonitor(self.post)
        self.is_out = False  # Evicted, or about to end the job. It posts nothing more.
        self.instructions: list[Instruction] = []
        self.activity = 0  # Counts the events that could start new work. Shutdown waits until it stands still.
        self.awaited: set[int] = set()  # Who has yet to answer this worker's start, join or leave.
        self.rejection = ""
        self.is_urgent = False  # Someone waits for a message in the mailbox.
        self._gathering = False  # As the coordinator, it waits for the founders to start.
        self._leaving = False
        self._join: Joining | None = None
        self._unwelcomed_by: set[int] = set()  # The busy members that this worker's join went on without.
        # For joiners that have not greeted yet, and for the presumed dead.
        self._held: dict[int, list[ControlMessage]] = {}
        self._seen: object = None  # What `needs_attention` saw last.
        self._loss_reports: dict[int, dict[int, str]] = {}  # By sender, those that are not believed yet.

    def post(self, peer: int, message: ControlMessage) -> None:
        if self.is_out and peer != self.me:
            return
        if peer in self.live and (self._join is None or peer not in self._join.presumed_dead):
            self.mailbox.post(peer, message)
            if not isinstance(message, BATCHED):
                self.is_urgent = True
        elif peer == self.me:
            self._dispatch(peer, message)
        elif peer not in self.lost:
            self._held.setdefault(peer, []).append(message)

    def _post_all(self, message: ControlMessage) -> None:
        for peer in sorted(self.live):
            self.post(peer, message)

    def _post_held(self, peer: int) -> None:
        for message in self._held.pop(peer, ()):
            self.post(peer, message)

    def found(self) -> None:
        """Start a fixed-size job: wait for the coordinator, which waits for all."""
        self.directory.found(self.coordinator)
        if self.coordinator == self.me:
            self.awaited = set(self.live)
            self._gathering = True
            self.instructions += [WatchPeer(peer) for peer in self.live]
        else:
            self.awaited = {self.coordinator}
            self.post(self.coordinator, messages.Started())

    def join(self, record: Record, presumed_dead: Iterable[int] = ()) -> None:
        """Enter a job that is running, or start an elastic one."""
        needs_live_member = bool(record.world_size) and not record.restarts
        self._join = Joining(self.live, presumed_dead, needs_live_member)
        self._post_all(messages.Join(record, sorted(self.lost), dict(self.incarnations)))
        self._review()

    def deny(self, reason: str) -> None:
        """A live member has refused this worker. The join must fail, or it would record that member as gone."""
        if self._join is not None or self._unwelcomed_by:
            self._fail_join(reason, has_gone_on=self._join is None)
            self._review()

    def _fail_join(self, reason: str, has_gone_on: bool) -> None:
        """A joiner that has gone on without a busy member is already at work, and must now find all others lost."""
        self.rejection = reason
        if has_gone_on:
            for peer in sorted(self.live):
                self._mark_lost(peer, reason, tell=False)

    def excuse(self, busy: Iterable[int]) -> None:
        """Let the join go on without these members, which are alive and silent."""
        if self._join is not None:
            self._join.excuse(busy)
            self._review()

    def stop_expecting(self, joiner: int) -> None:
        if joiner not in self.live:
            self._joiners.discard(joiner)
            self.ledger.answer_fences()
            self._review()

    def leave(self) -> None:
        self._leaving = True
        self.awaited = set(self.live)
        self._post_all(messages.Leaving())

    def request_name_change(self, kind: int, entry: messages.ServiceEntry | None = None) -> int:
        number = self.directory.request(kind, entry)
        self._review()
        return number

    def evict(self, peer: int, reason: str) -> None:
        if peer in self.live and not self.is_out:
            self._hear_of_loss(peer, reason, tell=False, evicted_by=self.me)
            self._post_all(messages.Evict(peer, reason, self.me))
            self._review()

    def _stop_waiting_for(self, peer: int) -> None:
        self.awaited.discard(peer)
        if self._join is not None:
            self._join.stop_waiting_for(peer)
        if self._gathering and not self.awaited:
            self._gathering = False
            self._post_all(messages.AllStarted())

    def receive(self, sender: int, batch: ControlBatch) -> None:
        if sender in self.lost:
            return
        for message in self.mailbox.receive(sender, batch):
            if sender in self.lost:
                break
            self._dispatch(sender, message)
        self._review()

    def _dispatch(self, sender: int, message: ControlMessage) -> None:
        if isinstance(message, LedgerMessage):
            self.activity += 1
            self.ledger.handle(sender, message)
        elif isinstance(message, TerminationMessage):
            self._postponed.append((sender, message))
        elif isinstance(message, MembershipMessage):
            self._handle_membership(sender, message)
        elif isinstance(message, DirectoryMessage):
            self.activity += 1
            self.directory.handle(sender, message)
        else:
            self.activity += 1
            self.instructions.append(Deliver(sender, message))

    def _review(self) -> None:
        """Take the steps that the last event has made possible."""
        if self._join is not None:
            self._review_join(self._join)
        # A joiner that takes itself for the coordinator may only be out of the others' reach.
        if self.termination.stage < RELEASING and (self._join is None or self.coordinator != self.me):
            self.directory.follow(self.coordinator)
        if self.directory.has_news:
            self.directory.has_news = False
            self.instructions.append(NamesChanged(self.directory.changed))
            self.directory.changed = []
        while self._postponed and not self._joiners:
            sender, message = self._postponed.pop(0)
            if sender in self.live:
                self.termination.handle(sender, message)

    def _review_join(self, join: Joining) -> None:
        for lost in iter(join.next_believed, None):
            self._mark_gone_before_join(lost)
        for peer in sorted(join.revive()):
            self._post_held(peer)
        self.awaited = join.awaited()
        if self.awaited:
            return
        self._mark_gone_before_join(join.presumed_dead)
        self._join = None
        self._unwelcomed_by = join.busy
        if join.needs_live_member and not self.live and not self.rejection:
            self.rejection = "none of its workers is left"
        if join.busy:
            self._post_all(messages.Excused(sorted(join.busy)))
        self._announce_if_welcomed()

    def _mark_gone_before_join(self, peers: Iterable[int]) -> None:
        for peer in sorted(peers):
            self._hear_of_loss(peer, "it was gone before this worker joined", tell=False)

    def _announce_if_welcomed(self) -> None:
        if not (self._unwelcomed_by or self.rejection):
            self._post_all(messages.Joined(sorted(self.lost)))

    def _stop_expecting_welcome(self, peer: int) -> None:
        if peer in self._unwelcomed_by:
            self._unwelcomed_by.remove(peer)
            self._announce_if_welcomed()

    def _handle_membership(self, sender: int, message: MembershipMessage) -> None:
        match message:
            case messages.Join():
                self._admit(sender, message)
            case messages.Excused():
                for peer in self.live.intersection(message.busy):
                    self.post(peer, messages.Expect(sender))
            case messages.Expect() if message.joiner not in self.live and message.joiner not in self.lost:
                self._joiners.add(message.joiner)
                self.instructions.append(PeerExpected(message.joiner))
            case messages.Joined():
                for peer in message.lost:
                    self._hear_of_loss(peer, "a joining worker found it gone", tell=True)
                self._joiners.discard(sender)
                self.ledger.answer_fences()
            case messages.Lost():
                self._loss_reports.setdefault(sender, {}).update(message.reasons)
                self._believe_loss_reports()
            case messages.Evict() if message.peer != self.me:
                is_news = message.peer not in self.lost  # If not, a joiner may still be waiting for the job to agree.
                self._hear_of_loss(message.peer, message.reason, tell=False, evicted_by=message.by)
                if is_news:
                    self._tell(message)  # The evictor may die half way, or not know of a joiner.
            case messages.Ping():
                self.post(sender, messages.Pong())
            case messages.Pong():
                self.heartbeats.stop_waiting_for(sender)
            case messages.Leaving():
                self.instructions.append(PeerLeaving(sender))
            case messages.Welcome() if self._join is None:  # From a member that was busy.
                if sender == self.coordinator:
                    self._mark_gone_before_join(message.lost)
                self._stop_expecting_welcome(sender)
            case messages.Welcome() if self._join is not None:
                self._join.welcome(sender, message.lost, message.live)
                self._stop_waiting_for(sender)
            case messages.Reject():
                self._fail_join(message.reason, has_gone_on=sender in self._unwelcomed_by)
                self._stop_waiting_for(sender)
            case messages.Started() | messages.AllStarted() | messages.Farewell():
                self._stop_waiting_for(sender)

    def _admit(self, peer: int, greeting: messages.Join) -> None:
        # Uids follow the order of the store's log. If that was changed, what the joiner says of a uid is about another.
        has_other_uids = any(
            self.incarnations.get(uid, claimed) != claimed for uid, claimed in greeting.incarnations.items()
        )
        if not has_other_uids:
            for other in greeting.gone:
                self._hear_of_loss(other, "another process took its place", tell=True)
        if peer in self.lost:  # Those losses have brought a new coordinator, which had reported the joiner lost.
            return
        self.live.add(peer)
        self.incarnations[peer] = greeting.record.incarnation
        self._post_held(peer)
        self.activity += 1
        self.instructions.append(PeerJoined(peer, greeting.record))
        self.termination.admit(peer)
        if has_other_uids or self.termination.stage >= RELEASING:
            self._joiners.discard(peer)
            reason = "the job is shutting down"
            if has_other_uids:
                reason = "the store's records of this job have been changed"
            self.post(peer, messages.Reject(reason))
            return
        self._joiners.add(peer)
        self.ledger.admit(peer)
        self.directory.admit(peer)
        if self._leaving:
            self.post(peer, messages.Leaving())
        known_alive = self.live if self._join is None else self.live - self._join.presumed_dead
        self.post(peer, messages.Welcome(sorted(self.lost), sorted(known_alive)))

    def _believe_loss_reports(self) -> None:
        """A worker that was cut off thinks all others lost. So only reports to or from the coordinator count."""
        for sender in list(self._loss_reports):
            if self.coordinator in (sender, self.me):
                for peer, reason in self._loss_reports.pop(sender, {}).items():
                    if sender not in self.lost:
                        self._hear_of_loss(peer, reason, tell=self.coordinator == self.me)

    def lose(self, peer: int, reason: str) -> None:
        """This worker's own connection to the peer has failed."""
        if peer in self.lost:
            return
        if self._join is not None:
            self._join.unreachable.add(peer)
        self._mark_lost(peer, reason, tell=True)
        self._review()

    def _hear_of_loss(self, peer: int, reason: str, tell: bool, evicted_by: int = 0) -> None:
        if self._join is not None:
            self._join.unreachable.discard(peer)
        self._mark_lost(peer, reason, tell, evicted_by)

    def _mark_lost(self, peer: int, reason: str, tell: bool, evicted_by: int = 0) -> None:
        if peer in self.lost or peer == self.me:
            return
        self.lost.add(peer)
        self.live.discard(peer)
        self._joiners.discard(peer)
        self._held.pop(peer, None)
        self.mailbox.forget(peer)
        self._loss_reports.pop(peer, None)
        self.activity += 1
        is_news = self._join is None and not (self._leaving or self.is_out)
        self.instructions.append(PeerLost(peer, reason, is_news, evicted_by))
        self.heartbeats.stop_waiting_for(peer)
        self._stop_waiting_for(peer)
        self._stop_expecting_welcome(peer)
        news = {peer: reason}
        was_coordinator = peer == self.coordinator
        if was_coordinator:
            self.coordinator = min({self.me, *self.live})
            news = dict.fromkeys(self.lost, "another worker lost its connection to it") | news
        self.termination.lose(peer, was_coordinator)
        if self.termination.stage >= CLOSING:
            return
        self.ledger.lose(peer)
        self.directory.lose(peer)
        if (tell or was_coordinator) and (self._join is None or self.coordinator == self.me):
            self._tell(messages.Lost(news))
        self.termination.follow(self.coordinator)
        self._believe_loss_reports()

    def _tell(self, news: messages.Lost | messages.Evict) -> None:
        """Posting also opens the connections by which a new coordinator watches and is watched."""
        if self.coordinator == self.me:
            self._post_all(news)
        else:
            self.post(self.coordinator, news)

    def settled(self) -> bool:
        return self.termination.stage >= CLOSING or (
            not self._joiners and self.mailbox.settled() and self.ledger.settled()
        )

    def needs_attention(self) -> bool:
        """Whether a thread that starts, joins, leaves or shuts down may have something to do."""
        was = self._seen
        self._seen = (len(self.awaited), self.rejection, self.termination.stage)
        return was != self._seen or bool(self.termination.polls)
