"""`Queue`."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from numbers import Integral
from typing import Any, Generic, TypeVar

from farcall.backends.interrupts import is_interruption
from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.core import current
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving import owned_state
from farcall.rpc.serving.steps import (
    ServingContext,
    Steps,
    Waiter,
    check_may_wait,
    deadline_after,
    outcome_of,
    run_here,
    run_in_background,
)
from farcall.rref.handle import RRef
from farcall.rref.ledger import make_id

from .getters import Getter, PendingGets
from .putters import PendingPuts
from .queue_state import QueueState

Pending = TypeVar("Pending", PendingGets, PendingPuts)
_ROOM = "room in a queue"


class _PendingByQueue:
    """This worker's `PendingGets` and `PendingPuts` for each queue. One lives only while it has something to do."""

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


class Queue(owned_state.StateHandle, Generic[T]):
    """A queue that lives on the worker that made it, and can be sent to others. A `maxsize` of 0 is no limit.

    As in Python's `queue`, a timeout of None is no limit, and 0 does not wait.
    """

    def __init__(self, maxsize: int = 0) -> None:
        if not isinstance(maxsize, Integral):
            raise TypeError(f"`maxsize` is a number of items, or 0 for no limit, not {maxsize!r}.")
        super().__init__(QueueState(max(maxsize, 0)))

    def put(self, item: T, timeout: Seconds | None = None) -> None:
        """Add a copy of the item. If the queue stays full for that long, add nothing and raise `queue.Full`.

        `RpcTimeoutError` means that the owner did not say in time whether the item was added.
        """
        check_may_wait(_ROOM)
        token = self._new_token()
        try:
            run_here(self._put(item, token, deadline_after(timeout)))
        except BaseException as error:
            if is_interruption(error):
                self._take_back(token)
            raise

    def put_async(self, item: T, timeout: Seconds | None = None) -> Future[None]:
        """Like `put`, but returns a future. The item is copied before this returns.

        It first waits while this worker's open puts to the queue hold `MAX_BLOCKED_PUT_BYTES`.
        """
        token = self._new_token()
        steps = self._put(item, token, deadline_after(timeout))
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
        owned_state.check_in_job(self._ref)
        agent = current.agent()
        return make_id(agent.uid, agent.call_table.new_id())

    def _take_back(self, token: int) -> None:
        """This is a call of its own, since this worker's next get could overtake the cancelling of the put."""
        with contextlib.suppress(RpcError):
            self._call("retract", token, current.agent().uid)

    def _put(self, item: T, token: int, deadline: float) -> Steps[None]:
        puts = hooks.state(_PendingByQueue).get(PendingPuts, self._ref)
        puts.wait_for_room(deadline)
        seconds = owned_state.seconds_until(deadline)
        timeout = owned_state.call_timeout(deadline)
        try:
            call = self._call("put", item, token, seconds, current.agent().uid, timeout=timeout)
            puts.count_until_answered(call)
            was_added = yield from outcome_of(call)
        except RpcTimeoutError:
            # The owner starts no call that is overdue, but it may have added the item and be late with the answer.
            was_added = yield from self._retract(token)
            cause = "did not answer in time"
        except RpcError:
            owned_state.check_in_job(self._ref)
            raise
        else:
            cause = "is full"
        owner = self._ref.owner_name()
        if was_added is None:
            raise RpcTimeoutError(
                f"The queue on {owner!r} did not answer in time, so it is unknown whether the item was added. "
                "It is taken back when that worker answers, unless a getter has it by then. "
                "Put it again only if a duplicate does no harm, or pass a larger `timeout`."
            )
        if not was_added:
            raise queue.Full(f"The queue on {owner!r} {cause}, so the item was not added. Pass a larger `timeout`.")

    def _retract(self, token: int) -> Steps[bool | None]:
        """Whether a getter has the item, or None if the owner does not say so soon.

        The call has no timeout and is never cancelled, so that it is carried out however late.
        """
        call = self._call("retract", token, current.agent().uid)
        answer_or_timeout: Waiter[None] = Waiter(_ROOM)
        call._listen(lambda: answer_or_timeout.finish(None))
        hooks.state(ServingContext).later(timing.OWNERS_GRACE / 2, lambda: answer_or_timeout.finish(None))
        yield from outcome_of(answer_or_timeout.future)
        was_taken: bool | None = call.value() if call.done() else None
        return was_taken

    def get(self, timeout: Seconds | None = None) -> T:
        """Remove and return the oldest item. If there is none for that long, raise `queue.Empty`."""
        check_may_wait("an item")
        if self._ref.is_owner() and current.agent_or_none() is None:
            left: T = self._ref._slot.value.take_after_shutdown()
            return left
        getter = self._new_getter(timeout)
        try:
            getter.start()
            item: T = getter.future.wait()
        except BaseException:  # Ctrl-C may have come just after the item.
            getter.undo()
            raise
        return item

    def get_async(self, timeout: Seconds | None = None) -> Future[T]:
        """Like `get`, but returns a future. One that is cancelled takes nothing."""
        getter = self._new_getter(timeout)
        try:
            getter.start()
        except BaseException:
            getter.undo()
            raise
        return getter.future

    def _new_getter(self, timeout: Seconds | None) -> Getter:
        owned_state.check_in_job(self._ref)
        return Getter(hooks.state(_PendingByQueue).get(PendingGets, self._ref), deadline_after(timeout))

    def qsize(self) -> int:
        """How many items it holds just now."""
        if self._ref.is_owner() and current.agent_or_none() is None:
            return int(self._ref._slot.value.qsize())
        return int(self._call("qsize", timeout=-1).wait())
