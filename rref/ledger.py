"""Who owns and who holds each value: a state machine with no I/O, threads or clock.

The owner lists the workers that hold a value. A sender pins a reference until the owner knows of the receiver. Notes
go through a `Mailbox`, so those of one pair arrive once and in order; frames that carry references may overtake them.

A lost worker's shares and the pins for it stay until a sweep ends, since it may have passed the reference on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Set
from typing import NamedTuple

from .notes import Abort, Drop, Fence, Fenced, Held, Hold, LedgerNote, Unpin

ID_BITS = 44


def make_id(creator: int, number: int) -> int:
    return creator << ID_BITS | number


def creator_of(ref: int) -> int:
    return ref >> ID_BITS


class Ticket(NamedTuple):
    """A reference on its way."""

    ref: int
    owner: int
    pin: int


class Pin(NamedTuple):
    ref: int
    to: int


class Owned:
    """A value of this worker's that others hold or may hold. Handles on the owner keep it alive by themselves."""

    __slots__ = ("awaited", "holders", "pins")

    def __init__(self, awaited: bool) -> None:
        self.holders: set[int] = set()
        self.pins = 0
        self.awaited = awaited  # Its creation has yet to arrive.


class Share:
    """This worker's share in another's value."""

    __slots__ = ("asking", "creating", "handles", "listed", "owner", "pins", "senders")

    def __init__(self, owner: int, creating: bool) -> None:
        self.owner = owner
        self.handles = self.pins = 0
        self.creating = creating
        self.listed = self.asking = False
        self.senders: list[tuple[int, int]] = []  # The senders and pins to undo once listed.


class Ledger:
    """`live` (the other workers), `lost` and `joining` are views, which the caller updates first."""

    def __init__(
        self, me: int, live: Set[int], lost: Set[int], joining: Set[int], post: Callable[[int, LedgerNote], None]
    ) -> None:
        self._me, self._live, self._lost, self._joining, self._post = me, live, lost, joining, post
        self.owned: dict[int, Owned] = {}
        self.held: dict[int, Share] = {}
        self.pins: dict[int, Pin] = {}
        self._asking: set[int] = set()
        self._sweep = 0
        self._swept: set[int] = set()
        self._unfenced: set[int] = set()
        self._fences: dict[int, tuple[int, Collection[int], set[int] | None]] = {}
        # Instructions for the caller, who empties these lists.
        self.freed: list[int] = []
        self.failed: list[tuple[int, str | None]] = []  # None: the creator was lost.

    def begin_creation(self, ref: int, owner: int) -> None:
        """This worker asks another to make a value, and has one handle."""
        share = self.held[ref] = Share(owner, True)
        share.handles = 1

    def end_creation(self, ref: int) -> None:
        """The owner answered the creation, or was sent an `Abort` in its place."""
        if share := self.held.get(ref):
            share.creating, share.listed = False, True
            self._drop_if_unused(ref, share)

    def abort_creation(self, ref: int, text: str) -> None:
        if (share := self.held.get(ref)) and share.creating:
            self._post(share.owner, Abort(ref, text))

    def created(self, ref: int) -> None:
        """A creation arrived at this worker, its owner."""
        if (entry := self.owned.get(ref)) is None:
            entry = self.owned[ref] = Owned(False)
        entry.awaited = False
        entry.holders.add(creator_of(ref))

    def expect(self, ref: int) -> Owned:
        """Someone names a value of this worker's, whose creation may be on its way."""
        if (entry := self.owned.get(ref)) is None:
            creator = creator_of(ref)
            entry = self.owned[ref] = Owned(creator in self._live)
            if not entry.awaited:
                self.failed.append((ref, None))
        return entry

    def expect_briefly(self, ref: int) -> None:
        self._free_if_unused(ref, self.expect(ref))

    def send(self, ticket: Ticket, to: int) -> None:
        """Pin a reference that this worker has a handle to, under a number that it has not used before."""
        ref, owner, pin = ticket
        if owner == self._me:
            if (entry := self.owned.get(ref)) is None:
                entry = self.owned[ref] = Owned(False)
            entry.pins += 1
        elif share := self.held.get(ref):
            share.pins += 1
        else:  # Its owner is lost.
            return
        self.pins[pin] = Pin(ref, to)
        if to in self._lost:
            self.unpin(pin)

    def unpin(self, pin: int) -> None:
        """Also for a frame that was never sent."""
        if (pinned := self.pins.pop(pin, None)) is None:
            return
        ref = pinned.ref
        if entry := self.owned.get(ref):
            entry.pins -= 1
            self._free_if_unused(ref, entry)
        elif share := self.held.get(ref):
            share.pins -= 1
            self._drop_if_unused(ref, share)

    def receive(self, ticket: Ticket, sender: int) -> None:
        """A reference arrived from a live worker, and becomes a handle."""
        ref, owner, pin = ticket
        if owner == self._me:
            self.expect_briefly(ref)
        elif owner not in self._lost:  # It may be a joiner that the sender has met and this worker has not.
            if (share := self.held.get(ref)) is None:
                share = self.held[ref] = Share(owner, False)
            share.handles += 1
            if not share.listed and sender == owner:
                # The owner's pin covers this worker until the `Unpin`, which follows the `Hold`.
                share.listed = True
                self._post(owner, Hold(ref, False))
            elif not share.listed:
                if not share.asking:
                    share.asking = True
                    self._asking.add(ref)
                    self._post(owner, Hold(ref, True))
                share.senders.append((sender, pin))
                return
        self._thank(sender, pin)

    def _thank(self, sender: int, pin: int) -> None:
        if sender == self._me:
            self.unpin(pin)
        else:
            self._post(sender, Unpin(pin))

    def drop_handle(self, ref: int) -> None:
        if (share := self.held.get(ref)) and share.handles:
            share.handles -= 1
            self._drop_if_unused(ref, share)

    def _drop_if_unused(self, ref: int, share: Share) -> None:
        if not (share.handles or share.pins or share.creating or share.asking):
            del self.held[ref]
            self._post(share.owner, Drop(ref))

    def _free_if_unused(self, ref: int, entry: Owned) -> None:
        if not (entry.holders or entry.pins or entry.awaited):
            del self.owned[ref]
            self.freed.append(ref)

    def handle(self, sender: int, note: LedgerNote) -> None:
        match note:
            case Drop():
                if entry := self.owned.get(note.ref):
                    entry.holders.discard(sender)
                    self._free_if_unused(note.ref, entry)
            case Hold():
                self.expect(note.ref).holders.add(sender)
                if note.wants_answer:
                    self._post(sender, Held(note.ref))
            case Held():
                share = self.held[note.ref]
                self._stop_asking(note.ref, share)
                if note.ref in self.held:  # Undoing a pin to this very worker may have dropped it.
                    self._drop_if_unused(note.ref, share)
                self.answer_fences()
            case Unpin():
                self.unpin(note.pin)
            case Abort():
                self.created(note.ref)
                self.failed.append((note.ref, note.text))
            case Fence():
                self._fences[sender] = (note.sweep, note.lost, None)
                self.answer_fences()
            case Fenced() if note.sweep == self._sweep:
                self._unfenced.discard(sender)
                self._end_sweep_if_fenced()

    def _stop_asking(self, ref: int, share: Share) -> None:
        share.listed, share.asking = True, False
        self._asking.discard(ref)
        for _, _, unanswered in self._fences.values():
            if unanswered:
                unanswered.discard(ref)
        senders, share.senders = share.senders, []
        for sender, pin in senders:
            self._thank(sender, pin)

    def admit(self, joiner: int) -> None:
        """A join does not wait for a busy member, so a joiner may hold references before their owner has met it."""
        if self._swept:
            self._unfenced.add(joiner)
            self._post(joiner, Fence(self._sweep, tuple(sorted(self._swept))))

    def answer_fences(self) -> None:
        """Not during a join, which the asker may have yet to hear of."""
        for asker, (sweep, lost, unanswered) in [] if self._joining else list(self._fences.items()):
            # This worker waits for its own word of the loss: the asker may be the one that is cut off.
            if unanswered is None and all(peer in self._lost for peer in lost):
                unanswered = set(self._asking)
                self._fences[asker] = (sweep, lost, unanswered)
            if unanswered is not None and not unanswered:
                del self._fences[asker]
                if asker != self._me:
                    self._post(asker, Fenced(sweep))
                elif sweep == self._sweep:
                    self._unfenced.discard(asker)
                    self._end_sweep_if_fenced()

    def lose(self, peer: int) -> None:
        """From now on the caller refuses this worker's frames and notes."""
        self._fences.pop(peer, None)
        for ref, share in [entry for entry in self.held.items() if entry[1].owner == peer]:
            del self.held[ref]
            self._stop_asking(ref, share)
        self.pins = {
            pin: pinned for pin, pinned in self.pins.items() if pinned.ref in self.owned or pinned.ref in self.held
        }
        involved = any(pinned.to == peer for pinned in self.pins.values())
        for ref, entry in list(self.owned.items()):
            involved = involved or peer in entry.holders
            if entry.awaited and creator_of(ref) == peer:
                # The creator's share is kept for a sweep too, as it may have passed the reference to others.
                entry.awaited, involved = False, True
                entry.holders.add(peer)
                self.failed.append((ref, None))
        if involved or self._swept:
            # A loss during a sweep starts it again: this worker may have had the reference from the first.
            self._swept.add(peer)
            self._sweep += 1
            self._unfenced = {self._me, *self._live}
            lost = tuple(sorted(self._swept))
            self._fences[self._me] = (self._sweep, lost, None)
            for other in sorted(self._live):
                self._post(other, Fence(self._sweep, lost))
        self.answer_fences()

    def _end_sweep_if_fenced(self) -> None:
        if self._unfenced:
            return
        swept, self._swept = self._swept, set()
        for pin in [pin for pin, pinned in self.pins.items() if pinned.to in swept]:
            self.unpin(pin)
        for ref, entry in list(self.owned.items()):
            if not entry.holders.isdisjoint(swept):
                entry.holders -= swept
                self._free_if_unused(ref, entry)

    def settled(self) -> bool:
        """Whether this worker waits for no note."""
        return not (self._asking or self._swept)
