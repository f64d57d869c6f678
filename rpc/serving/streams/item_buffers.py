"""Where the items of this worker's streams arrive. They may overtake each other, so each comes with its index."""

from __future__ import annotations

import pickle
from typing import Any

from farcall.backends.interrupts import CriticalSection
from farcall.rpc import hooks
from farcall.rpc.codec.decoder import MEMOIZED
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier, state_lock

RETURN_VALUE = -1  # The index of what the generator returns.


class ItemBuffer:
    def __init__(self, what: str) -> None:
        self.items: dict[int, hooks.Handover[Any]] = {}
        self.next_index = 0
        self.changed = Notifier(what)
        self.call: Future[None] = Future()  # A placeholder, since items may arrive before the call has been made.
        self.is_cut_short = False

    def follow(self, call: Future[None]) -> None:
        """The call runs the generator, and ends after all its items have arrived."""
        self.call = call
        self.changed.causes = (call._notifier,)
        call._listen(self.changed.notify)

    def is_ready(self) -> bool:
        return self.next_index in self.items or self.call.done()

    def pop(self) -> hooks.Handover[Any] | None:
        with CriticalSection(state_lock):
            item = self.items.pop(self.next_index, None)
            if item is not None:
                self.next_index += 1
            return item

    def put_back(self, item: hooks.Handover[Any]) -> None:
        with CriticalSection(state_lock):
            self.next_index -= 1
            self.items[self.next_index] = item
        self.changed.notify()


class ItemBuffers:
    def __init__(self) -> None:
        agent = current.agent()
        self.by_number: dict[int, ItemBuffer] = {}
        if not agent.record.world_size:  # A worker that leaves an elastic job waits for its calls, so these must end.
            agent.shutdown_phases.at(GATHERED, self._cancel_all)

    def _cancel_all(self) -> None:
        for buffer in self.by_number.copy().values():
            buffer.is_cut_short = True
            buffer.call.cancel()

    def drop(self, number: int) -> None:
        """Safe in a destructor."""
        with hooks.Deferred():
            buffer = self.by_number.pop(number, None)
            if buffer is not None:
                buffer.call.cancel()
                buffer.items.clear()


@hooks.bookkeeping
def deliver(number: int, index: int, item: object) -> None:
    buffer = hooks.state(ItemBuffers).by_number.get(number)
    if buffer is not None:
        buffer.items[index] = hooks.Handover(item)
        buffer.changed.notify()


@hooks.bookkeeping
def deliver_batch(number: int, first_index: int, pickles: list[bytes]) -> None:
    """Each is a self-contained pickle, which names no class and so cannot fail to load."""
    buffer = hooks.state(ItemBuffers).by_number.get(number)
    if buffer is not None:
        for index, data in enumerate(pickles, first_index):
            buffer.items[index] = hooks.Handover(pickle.loads(data, buffers=MEMOIZED))
        buffer.changed.notify()
