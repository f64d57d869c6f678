"""Lets calls through references into `@serial` objects, in the order in which each caller sent them.

Frames can overtake each other, so each call names the one before it to the same value.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from farcall.backends.locks import critical
from farcall.rpc.core.calls.request import Request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.protocol.frames import FETCH
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket

from .serial_state import lock_of


class _Order:
    """One caller's calls to one value."""

    def __init__(self, gate: FifoLock) -> None:
        self.lock = gate
        self.last = 0
        self.parked: dict[int, Request] = {}


class CallSequencer:
    def __init__(
        self,
        run: Callable[[Request], None],
        fail: Callable[[Request, BaseException], None],
        on_queued: Callable[[LockTicket], None],
    ) -> None:
        self._run, self._fail, self._on_queued = run, fail, on_queued
        self.lock = threading.RLock()
        self._with_parked: dict[_Order, Peer] = {}

    @critical
    def admit(self, request: Request, slot: Slot) -> None:
        slot.orders = slot.orders or {}
        if (order := slot.orders.get(request.peer.uid)) is None:
            order = slot.orders[request.peer.uid] = _Order(lock_of(slot.value))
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
            order.last = max(order.last, call_id)
            begin, refuse = partial(self._run, request), partial(self._fail, request)
            request.lock_ticket = turn = LockTicket(order.lock, request.name, request.kind == FETCH, begin, refuse)
            turn.user = request
            if not order.lock.enter(turn):
                self._on_queued(turn)
        self._with_parked.pop(order, None)


def _is_next(order: _Order, request: Request) -> bool:
    after = request.previous_id
    while after > order.last and (earlier := request.peer.withdrawn.get(after)) is not None:
        after = earlier
    return after <= order.last or request.peer.lost
