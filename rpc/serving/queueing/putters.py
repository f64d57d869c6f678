"""The limit on what waits in blocked puts.

A blocked put's item is on the queue's owner. The sender keeps the count, since only it can hold an item back. It counts
each queue by itself, so a full queue never holds up an item that a getter of another is waiting for.
"""

from __future__ import annotations

import queue
import threading
import weakref
from functools import partial
from typing import Any

from farcall.backends.datapath.buffers import size_text
from farcall.rpc import constants, hooks
from farcall.rpc.core.calls.call import Call
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier, this_thread
from farcall.rref.handle import RRef

_PUT_OVERHEAD = 4096  # About what the owner keeps for a blocked put beside its item.


class Room:
    """This worker's unanswered puts to one queue.

    An item's size is known only once it has been sent, so the last put of each thread may pass the limit.
    """

    def __init__(self, owner: str) -> None:
        self.lock = threading.RLock()
        self._owner = owner
        self._sizes: dict[int, int] = {}  # By call.
        self._total = 0
        self._changed = Notifier(f"room for a put to the queue on {owner!r}")

    def _has_room(self) -> bool:
        return self._total < constants.MAX_BLOCKED_PUT_BYTES or not self._sizes

    def wait(self, deadline: float) -> None:
        """As with a call's window, a put goes without room if its thread must not wait."""
        if self._has_room() or this_thread().runs_event_loop or not this_thread().may_wait():
            return
        if not self._changed.wait_until(self._has_room, deadline):
            raise queue.Full(
                f"This worker's blocked puts to the queue on {self._owner!r} have reached MAX_BLOCKED_PUT_BYTES "
                f"({size_text(constants.MAX_BLOCKED_PUT_BYTES)}), so the item was not added. "
                "Wait for earlier puts, or pass a larger `timeout`."
            )

    def hold_until_answered(self, future: Future[Any]) -> None:
        call = future._source
        if not isinstance(call, Call):  # It has been answered already.
            return
        release = partial(self._release, call.id)
        try:
            self._hold(call.id, call.size + _PUT_OVERHEAD)
            future._listen(release)
        except BaseException:
            release()
            raise

    @hooks.locked
    def _hold(self, call_id: int, size: int) -> None:
        self._sizes[call_id] = size
        self._total += size

    @hooks.locked
    def _release(self, call_id: int) -> None:
        if call_id in self._sizes:
            self._total -= self._sizes[call_id]
            del self._sizes[call_id]
        if self._has_room():
            self._changed.notify()


class Rooms:
    """A room lives while a put to its queue is open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_ref: weakref.WeakValueDictionary[int, Room] = weakref.WeakValueDictionary()

    @hooks.locked
    def of(self, ref: RRef[Any]) -> Room:
        return self._by_ref.get(ref._id) or self._by_ref.setdefault(ref._id, Room(ref.owner_name()))
