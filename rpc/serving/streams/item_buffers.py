"""Where the items of this worker's streams arrive. They may overtake each other, so each has its place."""

from __future__ import annotations

from typing import Any

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier


class ItemBuffer:
    def __init__(self, what: str, call: Future[None]) -> None:
        self.items: dict[int, hooks.Handover[Any]] = {}
        self.changed, self.call = Notifier(what), call
        self.is_cut_short = False


class ItemBuffers:
    def __init__(self) -> None:
        agent = current.agent()
        self.by_number: dict[int, ItemBuffer] = {}
        if not agent.record.world_size:  # Nobody else would end them, and a worker that leaves waits for its calls.
            agent.shutdown_phases.at(GATHERED, self._cancel_all)

    def _cancel_all(self) -> None:
        for inbox in list(self.by_number.values()):
            inbox.is_cut_short = True
            inbox.call.cancel()

    def drop(self, number: int) -> None:
        """Safe in a destructor."""
        if (inbox := self.by_number.pop(number, None)) is not None:
            inbox.call.cancel()
            inbox.items.clear()


@hooks.bookkeeping
def deliver(number: int, place: int, item: object) -> None:
    if (inbox := hooks.state(ItemBuffers).by_number.get(number)) is not None:
        inbox.items[place] = hooks.Handover(item)
        inbox.changed.notify()
