"""Who owns and who holds each value: a state machine with no I/O, threads or clock.

The owner lists the workers that hold a value. A sender *pins* a reference until the owner knows of the receiver.
Control messages go through a `Mailbox`, so those between two workers arrive once and in order. Frames that carry
references may overtake them.

A lost worker may have passed a reference on, so its shares and the pins for it stay until a *sweep* has ended. In a
sweep, each live worker confirms that it refuses the lost one, and that the owners know of all that it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from .messages import Abort, Drop, Fence, Fenced, Held, Hold, LedgerMessage, Unpin

ID_BITS = 44


def make_id(creator: int, number: int) -> int:
    return creator << ID_BITS | number


def creator_of(ref: int) -> int:
    return ref >> ID_BITS


class RefTicket(NamedTuple):
    """A reference on its way."""

    ref: int
    owner: int
    pin: int


class Pin(NamedTuple):
    ref: int
    to: int


@dataclass(slots=True)
class OwnedValue:
    """A value of this worker's that others hold or may hold. Handles on the owner keep it alive by themselves."""

    awaited: bool = False  # Its creation has yet to arrive.
    holders: set[int] = field(default_factory=set)
    pins: int = 0


@dataclass(slots=True)
class Share:
    """This worker's share in another's value."""

    owner: int
    creating: bool = False  # The owner has yet to answer the call that makes the value.
    handles: int = 0
    pins: int = 0
    listed: bool = False  # The owner knows of this worker, or will before it could free the value.
    asking: bool = False  # A `Hold` waits for its answer.
    senders: list[tuple[int, int]] = field(default_factory=list)  # The senders and pins to undo once it is listed.


@dataclass(slots=True)
class _PendingFence:
    sweep: int
    lost: Collection[int]
    unanswered: set[int] | None = None  # The `Hold`s to wait for. None until this worker knows of all those losses.


class Ledger:
    """`live` (the other workers), `lost` and `joining` are views, which the caller updates first."""

    def __init__(
        self, me: int, live: Set[int], lost: Set[int], joining: Set[int], post: Callable[[int, LedgerMessage], None]
    ) -> None:
        self._me = me
        self._live = live
        self._lost = lost
        self._joining = joining
        self._post = post
        self.owned: dict[int, OwnedValue] = {}
        self.held: dict[int, Share] = {}
        self.pins: dict[int, Pin] = {}
        self._asking: set[int] = set()  # The references whose shares are `asking`.
        self._sweep = 0  # The number of this worker's latest sweep.
        self._swept: set[int] = set()  # The lost workers that it is for, until it ends.
        self._unfenced: set[int] = set()  # The workers that have yet to answer it.
        self._fences: dict[int, _PendingFence] = {}  # Those that this worker has yet to answer, by who asked.
        # Instructions for the caller, who empties these lists.
        self.freed: list[int] = []
        self.failed: list[tuple[int, str | None]] = []  # The text is None if the creator was lost.

    def begin_creation(self, ref: int, owner: int) -> None:
        """This worker asks another to make a value, and has one handle."""
        self.held[ref] = Share(owner, creating=True, handles=1)

    def end_creation(self, ref: int) -> None:
        """The owner's reply to the creation has come, or never will."""
        share = self.held.get(ref)
        if share is not None:
            share.creating = False
            share.listed = True
            self._drop_if_unused(ref, share)

    def abort_creation(self, ref: int, text: str) -> None:
        share = self.held.get(ref)
        if share is not None and share.creating:
            self._post(share.owner, Abort(ref, text))

    def created(self, ref: int) -> None:
        """A creation arrived at this worker, its owner."""
        entry = self._entry(ref)
        entry.awaited = False
        entry.holders.add(creator_of(ref))

    def _entry(self, ref: int) -> OwnedValue:
        if ref not in self.owned:
            self.owned[ref] = OwnedValue()
        return self.owned[ref]

    def expect(self, ref: int) -> OwnedValue:
        """Someone names a value of this worker's, whose creation may be on its way."""
        if ref not in self.owned:
            is_creator_live = creator_of(ref) in self._live
            self.owned[ref] = OwnedValue(awaited=is_creator_live)
            if not is_creator_live:
                self.failed.append((ref, None))
        return self.owned[ref]

    def expect_briefly(self, ref: int) -> None:
        """Like `expect`, but the entry stays only if the creation is still to come, or the value is held."""
        self._free_if_unused(ref, self.expect(ref))

    def send(self, ticket: RefTicket, to: int) -> None:
        """Pin a reference that this worker has a handle to, under a number that it has not used before."""
        ref, owner, pin = ticket
        if owner == self._me:
            self._entry(ref).pins += 1
        elif ref in self.held:
            self.held[ref].pins += 1
        else:  # Its owner is lost.
            return
        self.pins[pin] = Pin(ref, to)
        if to in self._lost:
            self.unpin(pin)

    def unpin(self, pin: int) -> None:
        """The receiver has no more need of the pin, or the frame was never sent."""
        if pin not in self.pins:
            return
        ref = self.pins.pop(pin).ref
        if ref in self.owned:
            entry = self.owned[ref]
            entry.pins -= 1
            self._free_if_unused(ref, entry)
        elif ref in self.held:
            share = self.held[ref]
            share.pins -= 1
            self._drop_if_unused(ref, share)

    def receive(self, ticket: RefTicket, sender: int) -> None:
        """A reference arrived from a live worker, and becomes a handle."""
        ref, owner, pin = ticket
        if owner == self._me:
            self.expect_briefly(ref)
        elif owner not in self._lost:  # It may be a joiner that the sender has met and this worker has not.
            if ref not in self.held:
                self.held[ref] = Share(owner)
            share = self.held[ref]
            share.handles += 1
            if not share.listed and sender == owner:
                # The owner's pin covers this worker until the `Unpin`, which follows the `Hold`.
                share.listed = True
                self._post(owner, Hold(ref, wants_answer=False))
            elif not share.listed:
                if not share.asking:
                    share.asking = True
                    self._asking.add(ref)
                    self._post(owner, Hold(ref, wants_answer=True))
                share.senders.append((sender, pin))
                return
        self._release_sender(sender, pin)

    def _release_sender(self, sender: int, pin: int) -> None:
        if sender == self._me:
            self.unpin(pin)
        else:
            self._post(sender, Unpin(pin))

    def drop_handle(self, ref: int) -> None:
        share = self.held.get(ref)
        if share is not None and share.handles:
            share.handles -= 1
            self._drop_if_unused(ref, share)

    def _drop_if_unused(self, ref: int, share: Share) -> None:
        if not (share.handles or share.pins or share.creating or share.asking):
            del self.held[ref]
            self._post(share.owner, Drop(ref))

    def _free_if_unused(self, ref: int, entry: OwnedValue) -> None:
        if not (entry.holders or entry.pins or entry.awaited):
            del self.owned[ref]
            self.freed.append(ref)

    def handle(self, sender: int, message: LedgerMessage) -> None:
        match message:
            case Drop():
                entry = self.owned.get(message.ref)
                if entry is not None:
                    entry.holders.discard(sender)
                    self._free_if_unused(message.ref, entry)
            case Hold():
                self.expect(message.ref).holders.add(sender)
                if message.wants_answer:
                    self._post(sender, Held(message.ref))
            case Held():
                share = self.held[message.ref]
                self._stop_asking(message.ref, share)
                if message.ref in self.held:  # Undoing a pin to this very worker may have dropped it.
                    self._drop_if_unused(message.ref, share)
                self.answer_fences()
            case Unpin():
                self.unpin(message.pin)
            case Abort():
                self.created(message.ref)
                self.failed.append((message.ref, message.text))
            case Fence():
                self._fences[sender] = _PendingFence(message.sweep, message.lost)
                self.answer_fences()
            case Fenced() if message.sweep == self._sweep:
                self._unfenced.discard(sender)
                self._end_sweep_if_fenced()

    def _stop_asking(self, ref: int, share: Share) -> None:
        share.listed = True
        share.asking = False
        self._asking.discard(ref)
        for fence in self._fences.values():
            if fence.unanswered:
                fence.unanswered.discard(ref)
        senders = share.senders
        share.senders = []
        for sender, pin in senders:
            self._release_sender(sender, pin)

    def admit(self, joiner: int) -> None:
        """A join does not wait for a busy member, so a joiner may hold references before their owner has met it."""
        if self._swept:
            self._unfenced.add(joiner)
            self._post(joiner, Fence(self._sweep, tuple(sorted(self._swept))))

    def answer_fences(self) -> None:
        """None is answered during a join, since the asker may not know of the joiner, and so not have asked it."""
        if self._joining:
            return
        for asker, fence in list(self._fences.items()):
            # This worker does not take the asker's word for the loss, since the asker may be the one that is cut off.
            if fence.unanswered is None and all(peer in self._lost for peer in fence.lost):
                fence.unanswered = set(self._asking)
            if fence.unanswered is not None and not fence.unanswered:
                del self._fences[asker]
                if asker == self._me:
                    self.handle(asker, Fenced(fence.sweep))
                else:
                    self._post(asker, Fenced(fence.sweep))

    def lose(self, peer: int) -> None:
        """From now on the caller refuses that worker's frames and control messages."""
        self._fences.pop(peer, None)
        for ref in [ref for ref, share in self.held.items() if share.owner == peer]:
            self._stop_asking(ref, self.held.pop(ref))
        self.pins = {
            pin: pinned for pin, pinned in self.pins.items() if pinned.ref in self.owned or pinned.ref in self.held
        }
        involved = any(pinned.to == peer for pinned in self.pins.values())
        for ref, entry in list(self.owned.items()):
            involved = involved or peer in entry.holders
            if entry.awaited and creator_of(ref) == peer:
                # The creator's share is kept for a sweep too, as it may have passed the reference to others.
                involved = True
                entry.awaited = False
                entry.holders.add(peer)
                self.failed.append((ref, None))
        if involved or self._swept:
            # A loss during a sweep starts it again, since this peer may have had a reference from the one lost before.
            self._swept.add(peer)
            self._sweep += 1
            self._unfenced = {self._me, *self._live}
            lost = tuple(sorted(self._swept))
            self._fences[self._me] = _PendingFence(self._sweep, lost)
            for other in sorted(self._live):
                self._post(other, Fence(self._sweep, lost))
        self.answer_fences()

    def _end_sweep_if_fenced(self) -> None:
        if self._unfenced:
            return
        swept = self._swept
        self._swept = set()
        for pin in [pin for pin, pinned in self.pins.items() if pinned.to in swept]:
            self.unpin(pin)
        for ref, entry in list(self.owned.items()):
            if not entry.holders.isdisjoint(swept):
                entry.holders -= swept
                self._free_if_unused(ref, entry)

    def settled(self) -> bool:
        """Whether this worker waits for no control message."""
        return not (self._asking or self._swept)
