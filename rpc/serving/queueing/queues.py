"""`Queue`."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable
from typing import Any, Generic

from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.core import current
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving import resident
from farcall.rpc.serving.steps import (
    Backstage,
    Steps,
    Waiter,
    check_may_wait,
    deadline_after,
    outcome_of,
    run_here,
    run_in_background,
)
from farcall.rref.ledger import make_id

from .getters import Getter, Lines
from .putters import Rooms
from .queue_state import QueueState


class Queue(resident.Handle, Generic[T]):
    """A queue that lives on the worker that made it, and can be sent to others. A `maxsize` of 0 is no limit.

    As in Python's `queue`, a timeout of None is no limit, and 0 does not wait.
    """

    def __init__(self, maxsize: int = 0) -> None:
        if not isinstance(maxsize, int):
            raise TypeError(f"`maxsize` is a number of items, or 0 for no limit, not {maxsize!r}.")
        self._found(QueueState(max(maxsize, 0)))

    def put(self, item: T, timeout: Seconds | None = None) -> None:
        """Add a copy of the item. If the queue stays full for that long, add nothing and raise `queue.Full`.

        `RpcTimeoutError` means that the owner did not say in time whether the item was added.
        """
        check_may_wait("room in a queue")
        token = self._new_token()
        try:
            run_here(self._put(item, token, deadline_after(timeout)))
        except KeyboardInterrupt:
            self._take_back(token)
            raise

    def put_async(self, item: T, timeout: Seconds | None = None) -> Future[None]:
        """Like `put`, but returns a future. The item is copied before this returns.

        It first waits while this worker's open puts to the queue hold `MAX_BLOCKED_PUT_BYTES`.
        """
        token = self._new_token()
        steps = self._put(item, token, deadline_after(timeout))
        try:
            return run_in_background("room in a queue", steps, on_cancel=lambda: self._take_back(token))
        except KeyboardInterrupt:
            self._take_back(token)
            raise
        except queue.Full as error:
            failed: Future[None] = Future()
            failed.set_exception(failures.bare(error))
            return failed

    def _new_token(self) -> int:
        resident.check_in_job(self._ref)
        agent = current.agent()
        return make_id(agent.uid, agent.call_table.new_id())

    def _take_back(self, token: int) -> None:
        """Unlike the news that a call is cancelled, this cannot be overtaken by the worker's next get."""
        with contextlib.suppress(RpcError):
            self._call("retract", token, current.agent().uid)

    def _put(self, item: T, token: int, deadline: float) -> Steps[None]:
        room = hooks.state(Rooms).of(self._ref)
        room.wait(deadline)
        seconds, call_timeout = resident.time_left(deadline)
        try:
            call = self._call("put", item, token, seconds, current.agent().uid, timeout=call_timeout)
            room.hold_until_answered(call)
            was_added = yield from outcome_of(call)
        except RpcTimeoutError:
            # The owner starts no call that is overdue. But it may be only the answer that is late.
            was_added = yield from self._retract(token)
            cause = "did not answer in time"
        except RpcError:
            resident.check_in_job(self._ref)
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
        patience: Waiter[None] = Waiter("room in a queue", lambda: None)
        call._listen(lambda: patience.finish(None))
        hooks.state(Backstage).later(timing.OWNERS_GRACE / 2, lambda: patience.finish(None))
        yield from outcome_of(patience.future)
        was_taken: bool | None = call.value() if call.done() else None
        return was_taken

    def get(self, timeout: Seconds | None = None) -> T:
        """Remove and return the oldest item. If there is none for that long, raise `queue.Empty`."""
        check_may_wait("an item")
        if self._ref.is_owner() and current.agent_or_none() is None:
            left: T = self._ref._slot.value.take_after_shutdown()
            return left
        item: T = self._get(timeout, Future.wait)
        return item

    def get_async(self, timeout: Seconds | None = None) -> Future[T]:
        """Like `get`, but returns a future. One that is cancelled takes nothing."""
        future: Future[T] = self._get(timeout, lambda future: future)
        return future

    def _get(self, timeout: Seconds | None, finish: Callable[[Future[Any]], Any]) -> Any:
        resident.check_in_job(self._ref)
        getter = Getter(line := hooks.state(Lines).of(self._ref), deadline_after(timeout))
        try:
            line.join(getter)
            return finish(getter.future)
        except BaseException:  # Ctrl-C may have come just after the item.
            getter.undo()
            raise

    def qsize(self) -> int:
        """How many items it holds just now."""
        if self._ref.is_owner() and current.agent_or_none() is None:
            return int(self._ref._slot.value.qsize())
        return int(self._call("qsize", timeout=-1).wait())
