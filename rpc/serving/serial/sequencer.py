"""Lets calls through references into `@serial` objects, in the order in which each caller sent them.

Frames can overtake each other, so each call names the one before it to the same value.
"""

from __future__ import annotations

import threading
from functools import partial

from farcall.backends.locks import critical
from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import Request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.protocol.frames import FETCH
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket

from .cycles import CycleBreaker
from .serial_state import lock_of


class _Order:
    """One caller's calls to one value."""

    def __init__(self, lock: FifoLock) -> None:
        self.lock = lock
        self.last_id = 0  # Of the calls that have been let in.
        self.parked: dict[int, Request] = {}  # Those that wait for an earlier one to arrive.


class CallSequencer:
    def __init__(self) -> None:
        agent = current.agent()
        self._run = agent.callee.enqueue
        self._fail = agent.replier.fail
        self._live = agent.membership.live
        self._cycles = hooks.state(CycleBreaker)
        self.lock = threading.RLock()
        self._with_parked: dict[_Order, Peer] = {}
        agent.callee.on_withdrawal.append(self.review)

    @critical
    def admit(self, request: Request, slot: Slot) -> None:
        orders = slot.orders or {}
        order = orders.get(request.peer.uid)
        if order is None:
            order = _Order(lock_of(slot.value))
            # A value can outlive any number of callers, so the lost ones are dropped as new ones come.
            slot.orders = {uid: each for uid, each in orders.items() if uid in self._live or each.parked}
            slot.orders[request.peer.uid] = order
        order.parked[request.id] = request
        if len(order.parked) == 1 or _is_next(order, request):
            self._let_in(order, request.peer)

    def review(self, peer: Peer) -> None:
        """Some calls of this peer's will never come. Thousands can be given up at once, and seldom need the lock."""
        if self._with_parked:
            self._review(peer)

    @critical
    def _review(self, peer: Peer) -> None:
        for order in [order for order, caller in self._with_parked.items() if caller is peer]:
            self._let_in(order, peer)

    def _let_in(self, order: _Order, peer: Peer) -> None:
        self._with_parked[order] = peer  # Before looking at the withdrawals, since `review` takes no lock.
        for call_id in sorted(order.parked):
            request = order.parked[call_id]
            if not _is_next(order, request):
                return
            del order.parked[call_id]
            order.last_id = max(order.last_id, call_id)
            begin = partial(self._run, request)
            refuse = partial(self._fail, request)
            ticket = LockTicket(order.lock, request.name, request.kind == FETCH, begin, refuse)
            request.lock_ticket = ticket
            ticket.user = request
            if not order.lock.enter(ticket):
                self._cycles.watch(ticket)
        self._with_parked.pop(order, None)


def _is_next(order: _Order, request: Request) -> bool:
    """Whether each earlier call has been let in, or will never come."""
    previous_id: int | None = request.previous_id
    while previous_id is not None and previous_id > order.last_id:
        previous_id = request.peer.withdrawn.get(previous_id)
    return previous_id is not None or request.peer.lost
