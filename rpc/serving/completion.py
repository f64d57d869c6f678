"""Waiting for many futures and references."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar, overload

import torch

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.runtime import futures as plain_futures
from farcall.rpc.runtime.compiling import hidden_from_dynamo
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Notifier
from farcall.rref.handle import RRef

from .functions import async_execution
from .steps import deadline_after, to_count

T = TypeVar("T")
Awaited = TypeVar("Awaited", bound=torch.futures.Future[Any] | RRef[Any])

# Neither torch's callbacks nor a question to an owner can be taken back, so each is made once, for however many waits.
_stand_ins: weakref.WeakKeyDictionary[Any, Future[Any]] = weakref.WeakKeyDictionary()


@hooks.bookkeeping
@async_execution
def _when_made(handle: RRef[Any]) -> Future[None]:
    made: Future[None] = Future()
    slot = handle._slot
    pool = current.agent().executor
    slot.when_filled(lambda: made._finish(None, slot.error, pool))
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
    """The question goes to the incarnation that made the handle, so its loss ends the future with `WorkerLostError`."""
    agent = current.agent()
    return agent.caller.start(agent.handles.owner_peer(handle), _when_made, (handle,), None, 0)


def _future_of(item: object) -> Future[Any]:
    """One that ends when the item does."""
    if isinstance(item, Future):
        return item
    if not isinstance(item, torch.Future | RRef):
        raise TypeError(
            f"Only futures and RRefs can be waited for, not {item!r}. Pass what rpc_async or remote returns."
        )
    known = _stand_ins.get(item)
    return _stand_ins.setdefault(item, _new_stand_in(item)) if known is None else known


def _listed(items: Iterable[Awaited]) -> list[Awaited]:
    if isinstance(items, torch.Future | RRef):
        raise TypeError("`futures` is a list. For one future write [future].")
    return list(items)


class _EndingOrder:
    """Lists the indices of futures as they end. After `stop` it leaves nothing on those that are still pending."""

    def __init__(self, futures: Sequence[Future[Any]]) -> None:
        self.ended: deque[int] = deque()
        # It names no causes, since any one future will do, and the search for deadlocks takes each as needed.
        self.changed = Notifier(f"the first of {len(futures)} futures")
        self._pending = {index: (future, partial(self._on_ended, index)) for index, future in enumerate(futures)}

    def start(self) -> None:
        for future, listener in self._pending.copy().values():
            future._listen(listener)

    def _on_ended(self, index: int) -> None:
        self._pending.pop(index, None)
        self.ended.append(index)
        self.changed.notify()

    def stop(self) -> None:
        for future, listener in self._pending.copy().values():
            future._stop_listening(listener)
        self._pending.clear()


@overload
def wait_all(futures: Iterable[torch.futures.Future[T]]) -> list[T]: ...
@overload
def wait_all(futures: Iterable[object]) -> list[Any]: ...  # mypy finds no better type for a list of unlike futures.
@hidden_from_dynamo
def wait_all(futures: Iterable[Any]) -> list[Any]:
    """Wait for all, and return the results in order. The first failure is raised as soon as there is one.

    A reference counts as done when its value is made, and its result is that reference. Nothing is fetched.
    """
    items = list(futures)
    if not any(isinstance(each, RRef) for each in items):
        return plain_futures.wait_all(items)
    results = plain_futures.wait_all(_future_of(each) if isinstance(each, RRef) else each for each in items)
    return [item if isinstance(item, RRef) else result for item, result in zip(items, results, strict=True)]


def wait(
    futures: Iterable[Awaited], count: int = 1, timeout: Seconds | None = None
) -> tuple[list[Awaited], list[Awaited]]:
    """The lists `(done, pending)`, once `count` futures have ended, or all have, or the time is up.

    A failure ends a future too, and a reference ends when its value is made. A `timeout` of 0 does not wait.
    """
    count = to_count(count, "`count` is how many futures to wait for, not {!r}. Pass seconds as `timeout=`.", least=0)
    items = _listed(futures)
    deadline = deadline_after(timeout)
    watched = [_future_of(item) for item in items]
    unfinished = [future for future in watched if not future.done()]
    missing = min(count, len(items)) - (len(items) - len(unfinished))
    if missing > 0 and deadline > monotonic():
        order = _EndingOrder(unfinished)
        try:
            order.start()
            order.changed.wait_until(lambda: len(order.ended) >= missing, deadline)
        finally:
            order.stop()
    done = []
    pending = []
    for item, future in zip(items, watched, strict=True):
        if future.done():
            done.append(item)
        else:
            pending.append(item)
    return done, pending


def as_completed(futures: Iterable[Awaited], timeout: Seconds | None = None) -> Iterator[Awaited]:
    """Yield the futures and references as they end. `timeout` is for all of them, and counts from this call."""
    items = _listed(futures)
    return _in_order_of_ending(items, [_future_of(item) for item in items], deadline_after(timeout))


def _in_order_of_ending(items: list[Any], watched: list[Future[Any]], deadline: float) -> Iterator[Any]:
    order = _EndingOrder(watched)
    watched.clear()
    try:
        order.start()
        for left in range(len(items), 0, -1):
            if not order.changed.wait_until(lambda: order.ended, deadline):
                raise RpcTimeoutError(f"{left} of {len(items)} futures did not end in time. Pass a larger `timeout`.")
            index = order.ended.popleft()
            item = items[index]
            items[index] = None  # So that a result goes when the program is done with it.
            yield item
    finally:
        order.stop()
