"""Waiting for the first of many futures and references."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import torch

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier
from farcall.rref.handle import RRef

from .functions import async_execution
from .steps import deadline_after

Awaited = TypeVar("Awaited", bound=torch.futures.Future[Any] | RRef[Any])

# Neither torch's callbacks nor a question to an owner can be taken back, so each is made once, for however many waits.
_stand_ins: weakref.WeakKeyDictionary[Any, Future[Any]] = weakref.WeakKeyDictionary()


@hooks.bookkeeping
@async_execution
def _when_made(handle: RRef[Any]) -> Future[None]:
    made: Future[None] = Future()
    handle._slot.when_filled(partial(made._finish, None, None, current.agent().executor))
    return made


def _new_stand_in(item: Any) -> Future[Any]:
    if not isinstance(item, RRef):
        ended: Future[None] = Future()
        item.add_done_callback(lambda _: ended._finish(None, None, None))
        return ended
    if item.is_owner():
        return _when_made(item)
    made: Future[None] = item._get_future() if item._creation is not None else _ask_owner(item)
    return made


def _ask_owner(handle: RRef[Any]) -> Future[None]:
    """It is asked by incarnation, so a lost one ends the future with `WorkerLostError`."""
    agent = current.agent()
    return agent.caller.start(agent.handles.owner_peer(handle), _when_made, (handle,), None, 0)


def _future_of(item: object) -> Future[Any]:
    """One that ends when the item does."""
    if isinstance(item, Future):
        return item
    if not isinstance(item, torch._C.Future | RRef):
        raise TypeError(
            f"Only futures and RRefs can be waited for, not {item!r}. Pass what rpc_async or remote returns."
        )
    return _stand_ins.get(item) or _stand_ins.setdefault(item, _new_stand_in(item))


def _listed(items: Iterable[Awaited]) -> list[Awaited]:
    if isinstance(items, torch._C.Future | RRef):
        raise TypeError("`futures` is a list. For one future write [future].")
    return list(items)


class _Watch:
    """Notes the places of futures as they end. It leaves nothing on those that are still pending."""

    def __init__(self, futures: Sequence[Future[Any]]) -> None:
        self.ended: deque[int] = deque()
        # It names no causes, since any one future will do, and the search for deadlocks takes each as needed.
        self.changed = Notifier(f"the first of {len(futures)} futures")
        self._pending = {place: (future, partial(self._note, place)) for place, future in enumerate(futures)}

    def start(self) -> None:
        for future, listener in list(self._pending.values()):
            future._listen(listener)

    def _note(self, place: int) -> None:
        if self._pending.pop(place, None):  # A listener may be called twice.
            self.ended.append(place)
        self.changed.notify()

    def stop(self) -> None:
        pending, self._pending = self._pending, {}
        for future, listener in list(pending.values()):
            future._notifier.listeners.pop(listener, None)


def wait(
    futures: Iterable[Awaited], count: int = 1, timeout: Seconds | None = None
) -> tuple[list[Awaited], list[Awaited]]:
    """The lists `(done, pending)`, once `count` futures have ended, or all have, or the time is up.

    A failure ends a future too, and a reference ends when its value is made. A `timeout` of 0 does not wait.
    """
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"`count` is how many futures to wait for, not {count!r}. Pass seconds as `timeout=`.")
    items, deadline = _listed(futures), deadline_after(timeout)
    watched = list(map(_future_of, items))
    pending = [each for each in watched if not each.done()]
    if (missing := min(count, len(items)) - len(items) + len(pending)) > 0 and deadline > monotonic():
        watch = _Watch(pending)
        try:
            watch.start()
            watch.changed.wait_until(lambda: len(watch.ended) >= missing, deadline)
        finally:
            watch.stop()
    lists: tuple[list[Awaited], list[Awaited]] = [], []
    for item, future in zip(items, watched, strict=True):
        lists[not future.done()].append(item)
    return lists


def as_completed(futures: Iterable[Awaited], timeout: Seconds | None = None) -> Iterator[Awaited]:
    """Yield the futures and references as they end. `timeout` is for all of them, and counts from this call."""
    items = _listed(futures)
    return _in_order_of_ending(items, list(map(_future_of, items)), deadline_after(timeout))


def _in_order_of_ending(items: list[Any], watched: list[Future[Any]], deadline: float) -> Iterator[Any]:
    watch = _Watch(watched)
    watched.clear()
    try:
        watch.start()
        for left in range(len(items), 0, -1):
            if not watch.changed.wait_until(lambda: watch.ended, deadline):
                raise RpcTimeoutError(f"{left} of {len(items)} futures did not end in time. Pass a larger `timeout`.")
            place = watch.ended.popleft()
            item, items[place] = items[place], None  # So that a result goes when the program is done with it.
            yield item
    finally:
        watch.stop()
