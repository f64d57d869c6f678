"""Membership, wired to the ledger, the directory and termination: a state machine with no I/O, threads or clock.

The coordinator is the live worker with the lowest uid. It watches everyone and everyone watches it, and word of a loss
goes through it, so start-up, a loss and shutdown each cost messages in proportion to the number of workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from farcall.rref.ledger import Ledger
from farcall.rref.mailbox import Batch, Mailbox
from farcall.rref.notes import LedgerNote

from . import notes
from .directory import Directory
from .heartbeats import HeartbeatMonitor
from .joining import Joining
from .notes import DirectoryNote, MembershipNote, Note, Notify, TerminationNote, Withdraw
from .records import Record
from .termination import CLOSING, RELEASING, Termination


class Watch(NamedTuple):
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
    is_news: bool  # It is none to a worker that is joining or leaving.
    evicted_by: int = 0


class NamesChanged(NamedTuple):
    """The directory has changed, or has granted a wish."""

    services: list[notes.Entry]  # Those that were added, replaced or removed. The table says what became of each.


class Deliver(NamedTuple):
    """A note that is for the agent, and not for this machine."""

    peer: int
    note: Withdraw | Notify


Instruction = Watch | PeerExpected | PeerJoined | PeerLeaving | PeerLost | NamesChanged | Deliver
UNHURRIED = LedgerNote | Notify  # Nobody waits for these, so they wait for a batch.


class Control:
    def __init__(self, me: int, others: Iterable[int], lost: Iterable[int], incarnations: Mapping[int, str]) -> None:
        self.me = me
        self.incarnations = dict(incarnations)  # Of every worker that this one has known.
        self.live, self.lost = set(others), set(lost)
        self.coordinator = min({me, *self.live})
        # While a join is under way, shutdown stands still: a coordinator that died may have ended a stage without it.
        self._newcomers: set[int] = set()
        self._postponed: list[tuple[int, TerminationNote]] = []
        self.mailbox = Mailbox()
        self.ledger = Ledger(me, self.live, self.lost, self._newcomers, self.post)
        self.termination = Termination(me, self.live, self.post)
        self.directory = Directory(me, self.live, self.lost, self.post)
        self.heartbeats = HeartbeatMonitor(self.post)
        self.is_out = False  # Evicted, or about to end the job. It says nothing more, and its losses are no news.
        self.instructions: list[Instruction] = []
        self.activity = 0  # Counts what could set new work going.
        self.awaited: set[int] = set()  # Who has yet to answer this worker's start, join or leave.
        self.rejection = ""
        self.is_pressing = False  # Someone waits for a note in the mailbox.
        self._gathering = self._leaving = False
        self._join: Joining | None = None
        self._unwelcomed_by: set[int] = set()  # The busy members that this worker's join went on without.
        self._held: dict[int, list[Note]] = {}  # For joiners that have not greeted yet, and for the presumed dead.
        self._seen: object = None
        self._rumours: dict[int, dict[int, str]] = {}

    def post(self, peer: int, note: Note) -> None:
        if self.is_out and peer != self.me:
            return
        if peer in self.live and (self._join is None or peer not in self._join.presumed_dead):
            self.mailbox.post(peer, note)
            self.is_pressing = self.is_pressing or not isinstance(note, UNHURRIED)
        elif peer == self.me:
            self._take(peer, note)
        elif peer not in self.lost:
            self._held.setdefault(peer, []).append(note)

    def _post_all(self, note: Note) -> None:
        for peer in sorted(self.live):
            self.post(peer, note)

    def _post_held(self, peer: int) -> None:
        for note in self._held.pop(peer, ()):
            self.post(peer, note)

    def found(self) -> None:
        """Start a fixed-size job: wait for the coordinator, which waits for all."""
        self.directory.found(self.coordinator)
        if self.coordinator == self.me:
            self.awaited, self._gathering = set(self.live), True
            self.instructions += map(Watch, self.live)
        else:
            self.awaited = {self.coordinator}
            self.post(self.coordinator, notes.Ready())

    def join(self, record: Record, presumed_dead: Iterable[int] = ()) -> None:
        """Enter a job that is running, or start an elastic one."""
        self._join = Joining(self.live, presumed_dead, needs_company=bool(record.world_size) and not record.life)
        self._post_all(notes.Join(record, sorted(self.lost), dict(self.incarnations)))
        self._review()

    def deny(self, reason: str) -> None:
        """A member is alive and will not have this worker. A joiner that went on would record it as gone."""
        if self._join is not None or self._unwelcomed_by:
            self._be_rejected(reason, has_gone_on=self._join is None)
            self._review()

    def _be_rejected(self, reason: str, has_gone_on: bool) -> None:
        """A joiner that has gone on without a busy member is already at work, and must now find all others lost."""
        self.rejection = reason
        for peer in sorted(self.live) if has_gone_on else ():
            self._strike_off(peer, reason, tell=False)

    def excuse(self, busy: Iterable[int]) -> None:
        """Let the join go on without these members, which are alive and silent."""
        if self._join is not None:
            self._join.excuse(busy)
            self._review()

    def stop_expecting(self, joiner: int) -> None:
        if joiner not in self.live:
            self._newcomers.discard(joiner)
            self.ledger.answer_fences()
            self._review()

    def leave(self) -> None:
        self._leaving = True
        self.awaited = set(self.live)
        self._post_all(notes.Leaving())

    def wish(self, kind: int, entry: notes.Entry | None = None) -> int:
        number = self.directory.wish(kind, entry)
        self._review()
        return number

    def evict(self, peer: int, reason: str) -> None:
        if peer in self.live and not self.is_out:
            self._hear_of_loss(peer, reason, tell=False, evicted_by=self.me)
            self._post_all(notes.Evict(peer, reason, self.me))
            self._review()

    def _stop_waiting_for(self, peer: int) -> None:
        self.awaited.discard(peer)
        if self._join is not None:
            self._join.stop_waiting_for(peer)
        if self._gathering and not self.awaited:
            self._gathering = False
            self._post_all(notes.Go())

    def receive(self, sender: int, batch: Batch) -> None:
        if sender in self.lost:
            return
        for note in self.mailbox.receive(sender, batch):
            if sender in self.lost:
                break
            self._take(sender, note)
        self._review()

    def _take(self, sender: int, note: Note) -> None:
        if isinstance(note, LedgerNote):
            self.activity += 1
            self.ledger.handle(sender, note)
        elif isinstance(note, TerminationNote):
            self._postponed.append((sender, note))
        elif isinstance(note, MembershipNote):
            self._handle(sender, note)
        elif isinstance(note, DirectoryNote):
            self.activity += 1
            self.directory.handle(sender, note)
        else:
            self.activity += 1
            self.instructions.append(Deliver(sender, note))

    def _review(self) -> None:
        if self._join is not None:
            self._review_join(self._join)
        # A joiner that takes itself for the coordinator may only be out of the others' reach.
        if self.termination.stage < RELEASING and (self._join is None or self.coordinator != self.me):
            self.directory.follow(self.coordinator)
        if self.directory.has_news:
            self.directory.has_news = False
            self.instructions.append(NamesChanged(self.directory.changed))
            self.directory.changed = []
        while self._postponed and not self._newcomers:
            sender, note = self._postponed.pop(0)
            if sender in self.live:
                self.termination.handle(sender, note)

    def _review_join(self, join: Joining) -> None:
        while (lost := join.next_believed()) is not None:
            self._were_gone(lost)
        for peer in sorted(join.revive()):
            self._post_held(peer)
        self.awaited = join.awaited()
        if self.awaited:
            return
        self._were_gone(join.presumed_dead)
        self._join, self._unwelcomed_by = None, join.busy
        if join.needs_company and not self.live:
            self.rejection = self.rejection or "none of its workers is left"
        if join.busy:
            self._post_all(notes.Excused(sorted(join.busy)))
        self._announce_if_welcomed()

    def _were_gone(self, peers: Iterable[int]) -> None:
        for peer in sorted(peers):
            self._hear_of_loss(peer, "it was gone before this worker joined", tell=False)

    def _announce_if_welcomed(self) -> None:
        if not (self._unwelcomed_by or self.rejection):
            self._post_all(notes.Joined(sorted(self.lost)))

    def _stop_expecting_welcome(self, peer: int) -> None:
        if peer in self._unwelcomed_by:
            self._unwelcomed_by.remove(peer)
            self._announce_if_welcomed()

    def _handle(self, sender: int, note: MembershipNote) -> None:
        match note:
            case notes.Join():
                self._admit(sender, note)
            case notes.Excused():
                for peer in self.live.intersection(note.busy):
                    self.post(peer, notes.Expect(sender))
            case notes.Expect() if note.joiner not in self.live and note.joiner not in self.lost:
                self._newcomers.add(note.joiner)
                self.instructions.append(PeerExpected(note.joiner))
            case notes.Joined():
                for peer in note.lost:
                    self._hear_of_loss(peer, "a joining worker found it gone", tell=True)
                self._newcomers.discard(sender)
                self.ledger.answer_fences()
            case notes.Lost():
                self._rumours.setdefault(sender, {}).update(note.reasons)
                self._believe_rumours()
            case notes.Evict() if note.peer != self.me:
                is_news = note.peer not in self.lost  # If not, a joiner may still be waiting for the job to agree.
                self._hear_of_loss(note.peer, note.reason, tell=False, evicted_by=note.by)
                if is_news:
                    self._tell(note)  # The evictor may die half way, or not know of a joiner.
            case notes.Ping():
                self.post(sender, notes.Pong())
            case notes.Pong():
                self.heartbeats.stop_waiting_for(sender)
            case notes.Leaving():
                self.instructions.append(PeerLeaving(sender))
            case notes.Welcome() if self._join is None:  # From a member that was busy.
                self._were_gone(note.lost if sender == self.coordinator else ())
                self._stop_expecting_welcome(sender)
            case notes.Welcome() if self._join is not None:
                self._join.welcome(sender, note.lost, note.live)
                self._stop_waiting_for(sender)
            case notes.Reject():
                self._be_rejected(note.reason, has_gone_on=sender in self._unwelcomed_by)
                self._stop_waiting_for(sender)
            case notes.Ready() | notes.Go() | notes.Farewell():
                self._stop_waiting_for(sender)

    def _admit(self, peer: int, greeting: notes.Join) -> None:
        # Uids follow the order of the store's log. If that was changed, what the joiner says of a uid is about another.
        is_misled = any(
            self.incarnations.get(uid, claimed) != claimed for uid, claimed in greeting.incarnations.items()
        )
        for other in () if is_misled else greeting.gone:
            self._hear_of_loss(other, "another process took its place", tell=True)
        if peer in self.lost:  # Those losses have brought a new coordinator, whose word of this one was waiting.
            return
        self.live.add(peer)
        self.incarnations[peer] = greeting.record.incarnation
        self._post_held(peer)
        self.activity += 1
        self.instructions.append(PeerJoined(peer, greeting.record))
        self.termination.admit(peer)
        if is_misled or self.termination.stage >= RELEASING:
            self._newcomers.discard(peer)
            reason = "the store's records of this job have been changed" if is_misled else "the job is shutting down"
            self.post(peer, notes.Reject(reason))
            return
        self._newcomers.add(peer)
        self.ledger.admit(peer)
        self.directory.admit(peer)
        if self._leaving:
            self.post(peer, notes.Leaving())
        known_alive = self.live if self._join is None else self.live - self._join.presumed_dead
        self.post(peer, notes.Welcome(sorted(self.lost), sorted(known_alive)))

    def _believe_rumours(self) -> None:
        """A worker that was cut off thinks all others lost. So only the coordinator is believed, or believes."""
        for sender in list(self._rumours):
            if self.coordinator in (sender, self.me):
                for peer, reason in self._rumours.pop(sender, {}).items():
                    if sender not in self.lost:
                        self._hear_of_loss(peer, reason, tell=self.coordinator == self.me)

    def lose(self, peer: int, reason: str) -> None:
        """This worker's own connection to the peer has failed."""
        if peer in self.lost:
            return
        if self._join is not None:
            self._join.unreachable.add(peer)
        self._strike_off(peer, reason, tell=True)
        self._review()

    def _hear_of_loss(self, peer: int, reason: str, tell: bool, evicted_by: int = 0) -> None:
        if self._join is not None:
            self._join.unreachable.discard(peer)
        self._strike_off(peer, reason, tell, evicted_by)

    def _strike_off(self, peer: int, reason: str, tell: bool, evicted_by: int = 0) -> None:
        if peer in self.lost or peer == self.me:
            return
        self.lost.add(peer)
        self.live.discard(peer)
        self._newcomers.discard(peer)
        self._held.pop(peer, None)
        self.mailbox.forget(peer)
        self._rumours.pop(peer, None)
        self.activity += 1
        is_news = self._join is None and not (self._leaving or self.is_out)
        self.instructions.append(PeerLost(peer, reason, is_news, evicted_by))
        self.heartbeats.stop_waiting_for(peer)
        self._stop_waiting_for(peer)
        self._stop_expecting_welcome(peer)
        news = {peer: reason}
        if succession := peer == self.coordinator:
            self.coordinator = min({self.me, *self.live})
            news = dict.fromkeys(self.lost, "another worker lost its connection to it") | news
        self.termination.lose(peer, succession)
        if self.termination.stage >= CLOSING:
            return
        self.ledger.lose(peer)
        self.directory.lose(peer)
        if (tell or succession) and (self._join is None or self.coordinator == self.me):
            self._tell(notes.Lost(news))
        self.termination.follow(self.coordinator)
        self._believe_rumours()

    def _tell(self, news: notes.Lost | notes.Evict) -> None:
        """Posting also opens the connections by which a new coordinator watches and is watched."""
        if self.coordinator == self.me:
            self._post_all(news)
        else:
            self.post(self.coordinator, news)

    def settled(self) -> bool:
        return self.termination.stage >= CLOSING or (
            not self._newcomers and self.mailbox.settled() and self.ledger.settled()
        )

    def needs_attention(self) -> bool:
        """Whether a thread that starts, joins, leaves or shuts down may have something to do."""
        was, self._seen = self._seen, (len(self.awaited), self.rejection, self.termination.stage)
        return was != self._seen or bool(self.termination.polls)
