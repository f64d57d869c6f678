"""Joins the ledger to real values and handles. Methods whose names begin with `_do` run in the control plane."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np

from farcall.rpc.codec.encoder import LimitError
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import ClosedError, RpcError, RpcTimeoutError
from farcall.rpc.protocol.frames import Origin, Tickets
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rref.handle import RRef, RRefRuntime
from farcall.rref.ledger import ID_BITS, RefTicket, creator_of, make_id

from .claim import Claim
from .slot import Slot

RELEASED: Final = "shutdown has released the RRef. Finish with references before rpc.shutdown()."
_ON_ITS_WAY: Final = ("a remote() call that is on its way", 0)
_NAMED: Final[int] = 1 << (ID_BITS - 1)  # In the id of a service's object. No call's number gets that high.


class References:
    def __init__(
        self,
        control_plane: ControlPlane,
        membership: Membership,
        executor: Executor,
        timer: TimerThread,
        runtime: Callable[[], RRefRuntime],
    ) -> None:
        """`runtime` gives what the handles call. That makes calls, and so is built after this."""
        self._control_plane = control_plane
        self._membership = membership
        self._executor = executor
        self._timer = timer
        self._runtime = runtime
        self._me = control_plane.control.me
        self._ledger = control_plane.control.ledger
        self._lost = control_plane.control.lost
        self._drop = partial(control_plane.tell, self._do_drop)
        self._slots: dict[int, weakref.ref[Slot]] = {}  # All that are alive.
        self._shared: dict[int, Slot] = {}  # Those in the ledger.
        self._named: dict[int, Slot] = {}  # Those of services, which the ledger does not count.
        self._claims: dict[int, Claim] = {}  # Those that the ledger counts, by their `id`.
        self._pins = itertools.count(1)
        control_plane.subscribe_to_ledger(self._do_follow_ledger)

    def new_slot(self, ref: int, origin: Origin) -> Slot:
        slot = Slot(origin)
        self.enter_slot(ref, slot)
        return slot

    def enter_slot(self, ref: int, slot: Slot) -> None:
        """The collector takes a slot out of the table before it runs the destructors that may still use it."""
        if ref not in self._slots:
            self._slots[ref] = weakref.ref(slot, partial(self._slots.pop, ref))

    def _find_slot(self, ref: int) -> Slot | None:
        known = self._slots.get(ref)
        return None if known is None else known()

    def slots(self) -> dict[int, Slot]:
        found = {ref: known() for ref, known in self._slots.copy().items()}
        return {ref: slot for ref, slot in found.items() if slot is not None}

    def new_handle(self, ref: int, owner: int, slot: Slot | None) -> RRef[Any]:
        handle: RRef[Any] = RRef._unbound()._bind(self._runtime(), ref, owner, slot)
        if slot is None:
            # The collector does not track an array. So if the handle is part of a cycle, this goes only after the
            # cycle's destructors have run, and they may still use the value.
            handle._lifeline = np.empty(0)
            claim = Claim(handle._lifeline, self._timer.soon)
            claim.ref = ref
            claim.is_released = False
            claim.drop = self._drop
            handle._claim = claim
        return handle

    def _do_share(self, ref: int) -> Slot:
        """The ledger must be told next."""
        slot = self._shared.get(ref) or self._find_slot(ref) or self.new_slot(ref, _ON_ITS_WAY)
        self._shared[ref] = slot
        return slot

    def _do_follow_ledger(self) -> None:
        ledger = self._ledger
        while ledger.failed:
            ref, text = ledger.failed.pop()
            self._do_share(ref).fill(None, self.creation_error(ref, text))
        if ledger.freed:
            freed = [self._shared.pop(each, None) for each in ledger.freed if each not in ledger.owned]
            ledger.freed.clear()
            # A value's destructor is user code, so it runs neither here nor on the timer thread.
            self._executor.submit(self._executor.urgent, list.clear, freed)

    def creation_error(self, ref: int, text: str | None) -> BaseException:
        creator = self._membership.peer_of(creator_of(ref))
        if text is None and not creator.lost:
            return RpcError("The value of this RRef has been freed.")
        if text is None:
            return creator.lost_error("Its remote() call never reached the value's owner.")
        message = f"RRef creation via rpc.remote(), called by {creator.name!r}, failed. {text}"
        return RpcTimeoutError(message) if text.startswith(RpcTimeoutError.__name__) else RpcError(message)

    # The owner's side of a call.

    def slot_for(self, ref: int) -> Slot:
        """The value that a call is about, whose creation may be on its way."""
        slot = self._shared.get(ref)
        if slot is not None:
            return slot
        if ref & _NAMED:
            return self._named.get(ref) or _closed_slot()
        return self._control_plane.run(self._do_find, ref)

    def _do_find(self, ref: int) -> Slot:
        slot = self._find_slot(ref)
        if slot is not None and ref not in self._ledger.owned:
            return slot  # Only this worker holds it, and is calling itself.
        slot = self._do_share(ref)
        self._ledger.expect_briefly(ref)
        return slot

    def named(self, ref: int) -> Slot | None:
        return self._named.get(ref)

    def add_named(self, number: int, slot: Slot) -> int:
        """Let calls reach a value that the ledger does not count, until `remove_named`. Returns its id."""
        ref = make_id(self._me, _NAMED | number)
        self._named[ref] = slot
        return ref

    def remove_named(self, ref: int) -> Slot:
        """Calls that have yet to start on it will fail."""
        slot = self._named.pop(ref)
        slot.error = _closed_slot().error
        return slot

    def accept_creation(self, origin: Origin, sender: Peer, call_id: int) -> Slot | None:
        """The slot for the value that a call makes. None if the call must be dropped, since its sender is lost."""
        return self._control_plane.run(self._do_accept_creation, origin, sender, make_id(sender.uid, call_id))

    def _do_accept_creation(self, origin: Origin, sender: Peer, ref: int) -> Slot | None:
        if sender.lost:
            return None
        if sender.is_self:
            return self._find_slot(ref) or self.new_slot(ref, origin)
        slot = self._do_share(ref)
        slot.origin = origin
        self._ledger.created(ref)
        return slot

    # The creator's side.

    def begin_creation(self, ref: int, owner: Peer, origin: Origin) -> RRef[Any]:
        if owner.is_self:
            return self.new_handle(ref, owner.uid, self.new_slot(ref, origin))
        handle = self.new_handle(ref, owner.uid, None)
        self._control_plane.tell(self._do_begin_creation, handle._claim, owner.uid)
        return handle

    def _do_begin_creation(self, claim: Claim, owner: int) -> None:
        if owner not in self._lost:
            self._claims[id(claim)] = claim
            self._ledger.begin_creation(claim.ref, owner)

    def end_creation(self, ref: int) -> None:
        self._control_plane.tell(self._ledger.end_creation, ref)

    def abort_creation(self, ref: int, text: str) -> None:
        self._control_plane.tell(self._do_abort_creation, ref, text)

    def _do_abort_creation(self, ref: int, text: str) -> None:
        slot = self._find_slot(ref)
        if slot is not None:
            slot.fill(None, self.creation_error(ref, text))
        self._ledger.abort_creation(ref, text)

    # References in messages.

    def check_sendable(self, handles: Sequence[RRef[Any]]) -> None:
        runtime = self._runtime()
        for handle in handles:
            if handle._runtime is not runtime:
                raise LimitError("it holds an RRef from before the last shutdown. Make the value again.")
            if handle._slot is None and handle._claim.is_released and handle._owner not in self._lost:
                raise LimitError(RELEASED)

    def pin(self, handles: Sequence[RRef[Any]], to: Peer) -> Tickets:
        """The message must then be sent, or else its tickets be given to `unpin`."""
        tickets = [(handle._id, handle._owner, next(self._pins)) for handle in handles]
        self._control_plane.tell(self._do_pin, tickets, [handle._slot for handle in handles], to.uid)
        return tickets

    def _do_pin(self, tickets: Tickets, slots: list[Slot | None], to: int) -> None:
        for (ref, owner, pin), slot in zip(tickets, slots, strict=True):
            if slot is not None:
                self._shared[ref] = slot
                self.enter_slot(ref, slot)
            self._ledger.send(RefTicket(ref, owner, pin), to)
        slots.clear()  # So that no value's destructor runs in the control plane.

    def unpin(self, tickets: Tickets) -> None:
        """Their message is certain never to leave."""
        for _, _, pin in tickets:
            self._control_plane.tell(self._ledger.unpin, pin)

    def receive(self, tickets: Tickets, sender: Peer) -> list[RRef[Any]] | None:
        """None if the message must be dropped, since its sender is lost and its pins may be gone."""
        return self._control_plane.run(self._do_receive, tickets, sender)

    def _do_receive(self, tickets: Tickets, sender: Peer) -> list[RRef[Any]] | None:
        if sender.lost:
            return None
        handles = []
        for ref, owner, pin in tickets:
            handle = self.new_handle(ref, owner, self._do_share(ref) if owner == self._me else None)
            if owner != self._me:
                self._claims[id(handle._claim)] = handle._claim
            self._ledger.receive(RefTicket(ref, owner, pin), sender.uid)
            handles.append(handle)
        return handles

    def _do_drop(self, claim: Claim) -> None:
        if self._claims.pop(id(claim), None) is not None:
            self._ledger.drop_handle(claim.ref)

    def is_listed(self, ref: int) -> bool:
        """Whether the owner knows that this worker holds the reference."""
        share = self._control_plane.run(self._ledger.held.get, ref)
        return share is not None and share.listed

    # Shutting down.

    def release_all(self) -> None:
        self._control_plane.run(self._do_release_all)

    def _do_release_all(self) -> None:
        for claim in list(self._claims.values()):
            claim.is_released = True
            self._do_drop(claim)

    def close(self, reason: str) -> None:
        shared = self._control_plane.run(self._do_forget_all)
        for slot in self.slots().values():
            slot.fill(None, RpcError(f"This worker shut down before the value was made. {reason}"))
        shared.clear()

    def _do_forget_all(self) -> dict[int, Slot]:
        shared = self._shared
        self._shared = {}
        self._ledger.owned.clear()
        self._claims.clear()
        return shared


def _closed_slot() -> Slot:
    slot = Slot(_ON_ITS_WAY)
    slot.fill(None, ClosedError("The service has been closed. Make it again with rpc.service."))
    return slot
