"""A queue, on its owner.

No item is ever pushed to a worker that waits, since that may have died. It is only told that there are items, and asks.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.core.calls.current_call import CurrentCall
from farcall.rpc.core.calls.request import Request, this_request
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.owned_state import OwnedState
from farcall.rpc.serving.serial.serial_objects import called_in_order
from farcall.rpc.serving.steps import done_future

_REMEMBERED_PUTS = 4096


@called_in_order
class QueueState(OwnedState):
    """A put is known by its token, with which its sender can take it back. Each worker's tokens rise."""

    def __init__(self, maxsize: int) -> None:
        super().__init__("queue")
        self._maxsize = maxsize
        self._added = done_future(True)  # The usual answer to a put. A new future would cost more than the put.
        self._items: OrderedDict[int, hooks.Handover[Any]] = OrderedDict()  # By token, as are the blocked puts.
        self._own_tokens = itertools.count(-1, -1)  # For items that are given back.
        # For `retract`: the senders of the latest items by token, and each worker's highest token that is older.
        self._admitted: OrderedDict[int, int] = OrderedDict()
        self._forgotten: dict[int, int] = {}

    def _is_full(self) -> bool:
        return 0 < self._maxsize <= len(self._items)

    @async_execution
    @hooks.locked
    def put(self, value: object, token: int, seconds: float) -> Future[Any]:
        """The result is true if the item was added in time."""
        self._check_open()
        if self._is_full():
            return self._hold(self._writers, token, seconds, hooks.Handover(value))
        return self._added if self._admit(token, hooks.Handover(value), this_request()) else done_future(False)

    def _admit(self, token: int, item: hooks.Handover[Any], request: Request) -> bool:
        """Returns False if its sender has given up."""
        if CurrentCall(request).cancelled:
            return False
        self._items[token] = item
        self._admitted[token] = request.peer.uid
        if len(self._admitted) > _REMEMBERED_PUTS:
            oldest, its_worker = self._admitted.popitem(last=False)
            self._forgotten[its_worker] = max(oldest, self._forgotten.get(its_worker, 0))
        if self._readers.by_key:
            self._readers.end_all()
        return True

    def _admit_blocked(self) -> None:
        while self._writers.by_key and not self._is_full():
            token = next(iter(self._writers.by_key))
            (put,) = self._writers.under(token)
            self._writers.end(put, self._admit(token, put.value, put.request))

    @hooks.locked
    def retract(self, token: int) -> bool | None:
        """For a put that its worker has given up. Returns whether a getter has its item, or None if that is unknown."""
        if token in self._writers.by_key:
            self._writers.answer(token, False)
            return False
        if token in self._items:
            del self._items[token]
            self._admitted.pop(token, None)
            self._admit_blocked()
            return False
        if token in self._admitted:
            return True
        return None if token <= self._forgotten.get(this_request().peer.uid, 0) else False

    @hooks.locked
    def take(self) -> tuple[Any, ...]:
        """One item, or none."""
        if not self._items:
            self._check_open()
            return ()
        _, item = self._items.popitem(last=False)
        self._admit_blocked()
        return (item.take(),)

    @hooks.locked
    def give_back(self, value: object) -> None:
        """For an item that reached its worker when nobody wanted it any more."""
        token = next(self._own_tokens)
        self._items[token] = hooks.Handover(value)
        self._items.move_to_end(token, last=False)
        self._readers.end_all()

    @async_execution
    @hooks.locked
    def watch(self) -> Future[None]:
        """It ends when there is an item."""
        return done_future(None) if self._items else self._hold(self._readers, None, timing.NEVER)

    def qsize(self) -> int:
        return len(self._items)

    @hooks.locked
    def take_after_shutdown(self) -> Any:
        self.close_reason = self.close_reason or "its owner has shut down"
        self._writers.by_key.clear()
        return self.take()[0]

    def describe(self) -> dict[str, Any]:
        sizes = {"depth": len(self._items), "maxsize": self._maxsize, "blocked_puts": len(self._writers.by_key)}
        return sizes | {"closed": bool(self.close_reason), "source": self.source}
