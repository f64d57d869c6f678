"""The limit on what waits in blocked puts.

A blocked put's item is on the queue's owner. The sender keeps the count, since only it can hold an item back. It counts
each queue by itself, so a full queue never holds up an item that a getter of another is waiting for.
"""

from __future__ import annotations

import queue
from functools import partial
from typing import Any

from farcall.backends.datapath.buffers import size_text
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc import constants
from farcall.rpc.core.calls.call import Call
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier, state_lock, this_thread
from farcall.rref.handle import RRef

_PUT_OVERHEAD = 4096  # About what the owner keeps for a blocked put beside its item.


class PendingPuts:
    """This worker's unanswered calls of `put_async` to one queue.

    An item's size is known only once it has been sent, so the last put of each thread may pass the limit. A thread that
    is in `put` has only that one.
    """

    def __init__(self, ref: RRef[Any]) -> None:
        self._owner = ref.owner_name()
        self._bytes = 0
        self._changed = Notifier(f"room for a put to the queue on {self._owner!r}")

    def _has_room(self) -> bool:
        return self._bytes < constants.MAX_BLOCKED_PUT_BYTES or not self._bytes

    def wait_for_room(self, deadline: float) -> None:
        """As with a call's window, a put goes without room if its thread must not wait."""
        if self._has_room() or this_thread().runs_event_loop or not this_thread().may_wait():
            return
        if not self._changed.wait_until(self._has_room, deadline):
            raise queue.Full(
                f"This worker's blocked puts to the queue on {self._owner!r} have reached MAX_BLOCKED_PUT_BYTES "
                f"({size_text(constants.MAX_BLOCKED_PUT_BYTES)}), so the item was not added. "
                "Wait for earlier puts, or pass a larger `timeout`."
            )

    def count_until_answered(self, future: Future[Any]) -> None:
        call = future._source
        if isinstance(call, Call):  # Otherwise it has been answered already.
            size = call.size + _PUT_OVERHEAD
            with Deferred():
                self._add(size)
                future._listen(partial(self._add, -size))

    def _add(self, size: int) -> None:
        with CriticalSection(state_lock):
            self._bytes += size
        if self._has_room():
            self._changed.notify()
