"""Calls that this worker will answer later, such as a blocked put or the read of a key that is not set."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import Request, this_request
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled

from .steps import Backlog, done_future


@dataclass(eq=False)
class HeldCall:
    key: Any
    value: Any
    request: Request
    answer: Future[Any] = field(default_factory=Future)
    timer: Scheduled | None = None


class HeldCalls:
    """Each is kept under a key that says what it waits for. Use the table only under its owner's `lock`."""

    def __init__(self, lock: threading.RLock) -> None:
        self.lock = lock
        self._pool = current.agent().executor
        self._backlog = Backlog()
        self.by_key: OrderedDict[Any, dict[HeldCall, None]] = OrderedDict()  # The oldest first.

    def hold(self, key: object, seconds: float = timing.NEVER, value: object = None) -> Future[Any]:
        """The answer to the current call. It is None if the time runs out or the caller gives up."""
        if not seconds:
            return done_future(None)
        call = HeldCall(key, value, this_request())
        self.by_key.setdefault(key, {})[call] = None
        if seconds != timing.NEVER:
            call.timer = self._backlog.later(seconds, self.end, call)
        call.request.when_unwanted(self._backlog.callback(self.end, call))
        return call.answer

    def under(self, key: object) -> list[HeldCall]:
        return list(self.by_key.get(key, ()))

    def all(self) -> list[HeldCall]:
        return [call for calls in self.by_key.values() for call in calls]

    @hooks.locked
    def end(self, call: HeldCall, result: object = None, error: BaseException | None = None) -> None:
        """Only the first ending counts."""
        calls = self.by_key.get(call.key, {})
        calls.pop(call, None)
        if not calls:
            self.by_key.pop(call.key, None)
        if call.timer is not None:
            call.timer.cancel()
        call.request.on_unwanted = None  # Or the call and its request would keep each other alive.
        call.answer._finish(result, error, self._pool)

    def answer(self, key: object, result: object) -> None:
        for call in self.under(key):
            self.end(call, result)

    def end_all(self, error: BaseException | None = None, caller: int | None = None) -> None:
        """With a `caller`, only those of the worker with that uid."""
        for call in self.all():
            if caller in (None, call.request.peer.uid):
                self.end(call, None, error)
