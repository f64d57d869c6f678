"""`Queue`."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from functools import cached_property
from typing import Any, Generic, TypeVar

from farcall.backends.interrupts import is_interruption
from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.core import current
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import check_may_wait
from farcall.rpc.serving.owned_state import StateHandle, call, call_and_wait, call_timeout, check_in_job, seconds_until
from farcall.rpc.serving.steps import (
    Steps,
    deadline_after,
    outcome_of,
    pause,
    run_here,
    run_in_background,
    to_count,
)
from farcall.rref.handle import RRef
from farcall.rref.ledger import make_id

from .getters import Getter, PendingGets
from .putters import PendingPuts
from .queue_state import QueueState

Pending = TypeVar("Pending", PendingGets, PendingPuts)
_ROOM = "room in a queue"


class _PendingByQueue:
    """This worker's `PendingGets` and `PendingPuts` for each queue. All handles of the queue share them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._table: weakref.WeakValueDictionary[tuple[type, int], Any] = weakref.WeakValueDictionary()

    @hooks.locked
    def get(self, kind: type[Pending], ref: RRef[Any]) -> Pending:
        pending: Pending | None = self._table.get((kind, ref._id))
        if pending is None:
            pending = kind(ref)
            self._table[kind, ref._id] = pending
        return pending


class Queue(StateHandle, Generic[T]):
    """A queue that lives on the worker that made it, and can be sent to others. A `maxsize` of 0 is no limit.

    As in Python's `queue`, a timeout of None is no limit, and 0 does not wait.
    """

    def __init__(self, maxsize: int = 0) -> None:
        maxsize = to_count(maxsize, "`maxsize` is a number of items, or 0 for no limit, not {!r}.")
        super().__init__(QueueState(max(maxsize, 0)))

    @cached_property
    def _gets(self) -> PendingGets:
        return hooks.state(_PendingByQueue).get(PendingGets, self._ref)

    @cached_property
    def _puts(self) -> PendingPuts:
        return hooks.state(_PendingByQueue).get(PendingPuts, self._ref)

    def put(self, item: T, timeout: Seconds | None = None) -> None:
        """Add a copy of the item. If the queue stays full for that long, add nothing and raise `queue.Full`.

        `RpcTimeoutError` means that the owner did not say in time whether the item was added.
        """
        check_may_wait(_ROOM)
        token = self._new_token()
        try:
            run_here(self._put(item, token, deadline_after(timeout), is_blocking=True))
        except BaseException as error:
            if is_interruption(error):
                self._take_back(token)
            raise

    def put_async(self, item: T, timeout: Seconds | None = None) -> Future[None]:
        """Like `put`, but returns a future. The item is copied before this returns.

        It first waits while this worker's open puts to the queue hold `MAX_BLOCKED_PUT_BYTES`.
        """
        token = self._new_token()
        steps = self._put(item, token, deadline_after(timeout), is_blocking=False)
        try:
            return run_in_background(_ROOM, steps, on_cancel=lambda: self._take_back(token))
        except queue.Full as error:
            failed: Future[None] = Future()
            failed.set_exception(failures.bare(error))
            return failed
        except BaseException as error:
            if is_interruption(error):
                self._take_back(token)
            raise

    def _new_token(self) -> int:
        check_in_job(self._ref)
        agent = current.agent()
        return make_id(agent.uid, agent.call_table.new_id())

    def _take_back(self, token: int) -> None:
        """This is a call of its own, since this worker's next get could overtake the cancelling of the put."""
        with contextlib.suppress(RpcError):
            call(self._ref, "retract", token)

    def _put(self, item: T, token: int, deadline: float, is_blocking: bool) -> Steps[None]:
        self._puts.wait_for_room(deadline)
        try:
            arguments = item, token, seconds_until(deadline)
            if is_blocking:
                was_added = call_and_wait(self._ref, "put", *arguments, timeout=call_timeout(deadline))
            else:
                putting = call(self._ref, "put", *arguments, timeout=call_timeout(deadline))
                self._puts.count_until_answered(putting)
                was_added = yield from outcome_of(putting)
            cause = "is full"
        except RpcTimeoutError:
            # The owner starts no call that is overdue, but it may have added the item and be late with the answer.
            was_added = yield from self._retract(token)
            cause = "did not answer in time"
        except RpcError:
            check_in_job(self._ref)
            raise
        if not was_added:
            owner = self._ref.owner_name()
            raise queue.Full(f"The queue on {owner!r} {cause}, so the item was not added. Pass a larger `timeout`.")

    def _retract(self, token: int) -> Steps[bool]:
        """Whether a getter has the item.

        The call has no timeout and is never cancelled, so that it is carried out however late.
        """
        retracting = call(self._ref, "retract", token)
        yield from pause(_ROOM, timing.OWNERS_GRACE / 2, until=retracting)
        was_taken: bool | None = retracting.value() if retracting.done() else None
        if was_taken is None:
            raise RpcTimeoutError(
                f"The queue on {self._ref.owner_name()!r} did not answer in time, so it is unknown whether the item "
                "was added. It is taken back when that worker answers, unless a getter has it by then. "
                "Put it again only if a duplicate does no harm, or pass a larger `timeout`."
            )
        return was_taken

    def get(self, timeout: Seconds | None = None) -> T:
        """Remove and return the oldest item. If there is none for that long, raise `queue.Empty`."""
        check_may_wait("an item")
        if self._ref.is_owner() and current.agent_or_none() is None:
            left: T = self._ref._slot.value.take_after_shutdown()
            return left
        getter = self._new_getter(timeout)
        getter.future._is_private = True
        try:
            self._gets.add(getter)
            item: T = getter.future.wait()
        except BaseException:  # Ctrl-C may have come just after the item.
            getter.undo()
            raise
        return item

    def get_async(self, timeout: Seconds | None = None) -> Future[T]:
        """Like `get`, but returns a future. One that is cancelled takes nothing."""
        getter = self._new_getter(timeout)
        try:
            self._gets.add(getter)
        except BaseException:
            getter.undo()
            raise
        return getter.future

    def _new_getter(self, timeout: Seconds | None) -> Getter:
        check_in_job(self._ref)
        return Getter(self._gets, deadline_after(timeout))

    def qsize(self) -> int:
        """How many items it holds just now."""
        if self._ref.is_owner() and current.agent_or_none() is None:
            return int(self._ref._slot.value.qsize())
        return int(call(self._ref, "qsize", timeout=-1).wait())
