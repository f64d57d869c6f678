"""A queue, on its owner.

No item is ever pushed to a worker that waits, since that may have died. It is only told that there are items, and asks.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.core.calls.current_call import CurrentCall
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.owned_state import OwnedState, leaving_error
from farcall.rpc.serving.serial.serial_objects import called_in_order
from farcall.rpc.serving.steps import Backlog, ServingContext

_REMEMBERED_PUTS = 4096


class _BlockedPut(NamedTuple):
    value: hooks.Handover[Any]
    worker: int
    call: CurrentCall
    admitted: Future[bool]
    timer: Scheduled | None


@called_in_order
class QueueState(OwnedState):
    """A put is known by its token, with which its sender can take it back. Each worker's tokens rise."""

    def __init__(self, maxsize: int) -> None:
        super().__init__("queue")
        self.lock = threading.RLock()
        self._maxsize = maxsize
        self._pool = hooks.state(ServingContext).pool
        self._backlog = Backlog()
        self._items: OrderedDict[int, hooks.Handover[Any]] = OrderedDict()  # By token, as are the blocked puts.
        self._blocked: OrderedDict[int, _BlockedPut] = OrderedDict()
        self._own_tokens = itertools.count(-1, -1)  # For items that are given back.
        self._watchers: dict[int, Future[None]] = {}  # By worker, since all of a worker's gets share one call.
        # For `retract`: the senders of the latest items by token, and each worker's highest token that is older.
        self._admitted: OrderedDict[int, int] = OrderedDict()
        self._forgotten: dict[int, int] = {}

    @async_execution
    @hooks.locked
    def put(self, value: object, token: int, seconds: float, worker: int) -> Future[bool]:
        """The result is False if the time ran out."""
        if self.close_reason:
            raise self.closed_error()
        request = this_request()
        admitted: Future[bool] = Future()
        put = _BlockedPut(hooks.Handover(value), worker, CurrentCall(request), admitted, None)
        self._blocked[token] = put
        self._admit()
        if admitted.done():
            return admitted
        if worker in self.leaving_workers:
            self._refuse(token, leaving_error())
        elif not seconds:
            self._refuse(token)
        else:
            if seconds != timing.NEVER:
                self._blocked[token] = put._replace(timer=self._backlog.later(seconds, self._refuse, token))
            request.when_unwanted(self._backlog.callback(self._refuse, token))
        return admitted

    def _unblock(self, token: int) -> _BlockedPut:
        put = self._blocked.pop(token)
        if put.timer is not None:
            put.timer.cancel()
        return put

    @hooks.locked
    def _refuse(self, token: int, error: BaseException | None = None) -> None:
        if token in self._blocked:
            self._unblock(token).admitted._finish(False, error, self._pool)

    def _admit(self) -> None:
        while self._blocked and not 0 < self._maxsize <= len(self._items):
            token = next(iter(self._blocked))
            put = self._unblock(token)
            is_wanted = not put.call.cancelled
            if is_wanted:
                self._items[token] = put.value
                self._remember(token, put.worker)
            put.admitted._finish(is_wanted, None, self._pool)
        if self._items:
            self._wake_watchers(None)

    def _remember(self, token: int, worker: int) -> None:
        self._admitted[token] = worker
        if len(self._admitted) > _REMEMBERED_PUTS:
            oldest, its_worker = self._admitted.popitem(last=False)
            self._forgotten[its_worker] = max(oldest, self._forgotten.get(its_worker, 0))

    def _wake_watchers(self, error: BaseException | None) -> None:
        watchers = self._watchers
        self._watchers = {}
        for watcher in watchers.values():
            watcher._finish(None, error, self._pool)

    @hooks.locked
    def retract(self, token: int, worker: int) -> bool | None:
        """For a put that its worker has given up. Returns whether a getter has its item, or None if that is unknown."""
        if token in self._blocked:
            self._refuse(token)
            return False
        if token in self._items:
            del self._items[token]
            self._admitted.pop(token, None)
            self._admit()
            return False
        if token in self._admitted:
            return True
        return None if token <= self._forgotten.get(worker, 0) else False

    @hooks.locked
    def take(self) -> tuple[Any, ...]:
        """One item, or none."""
        if not self._items:
            if self.close_reason:
                raise self.closed_error()
            return ()
        _, item = self._items.popitem(last=False)
        self._admit()
        return (item.take(),)

    @hooks.locked
    def give_back(self, value: object) -> None:
        """For an item that reached its worker when nobody wanted it any more."""
        token = next(self._own_tokens)
        self._items[token] = hooks.Handover(value)
        self._items.move_to_end(token, last=False)
        self._admit()

    @async_execution
    @hooks.locked
    def watch(self, worker: int) -> Future[None]:
        """It ends when there is an item."""
        watcher: Future[None] = Future()
        self._watchers[worker] = watcher
        if self._items or self.close_reason:
            self._wake_watchers(None if self._items else self.closed_error())
        elif worker in self.leaving_workers:
            self.end_waits_of(worker)
        else:
            this_request().when_unwanted(self._backlog.callback(self._drop_watcher, worker, watcher))
        return watcher

    @hooks.locked
    def _drop_watcher(self, worker: int, watcher: Future[None]) -> None:
        if self._watchers.get(worker) is watcher:
            del self._watchers[worker]
        watcher._finish(None, None, self._pool)

    @hooks.locked
    def end_waits_of(self, worker: int) -> None:
        self.leaving_workers.add(worker)
        for token in [token for token, put in self._blocked.items() if put.worker == worker]:
            self._refuse(token, leaving_error())
        watcher = self._watchers.pop(worker, None)
        if watcher is not None:
            watcher._finish(None, leaving_error(), self._pool)

    def qsize(self) -> int:
        return len(self._items)

    @hooks.locked
    def close(self, reason: str = "it was closed") -> None:
        self.close_reason = self.close_reason or reason
        for token in list(self._blocked):
            self._refuse(token, self.closed_error())
        self._wake_watchers(self.closed_error())

    @hooks.locked
    def take_after_shutdown(self) -> Any:
        self.close_reason = self.close_reason or "its owner has shut down"
        self._blocked.clear()
        return self.take()[0]

    def describe(self) -> dict[str, Any]:
        sizes = {"depth": len(self._items), "maxsize": self._maxsize, "blocked_puts": len(self._blocked)}
        return sizes | {"closed": bool(self.close_reason), "source": self.source}
