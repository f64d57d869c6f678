"""One worker's gets from one queue. They wait in order, and have at most one call open between them.

That call either takes an item, or *watches*: it waits until the queue has one. An item that comes too late for one get
goes to the next, or back to the head of the queue.
"""

from __future__ import annotations

import asyncio
import queue
from collections import OrderedDict, deque
from collections.abc import Callable, Generator
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.errors import ClosedError, RpcCancelledError, RpcError, WorkerLostError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.outcome import Outcome
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.runtime.waits import this_thread
from farcall.rpc.serving import owned_state
from farcall.rpc.serving.steps import Backlog, Waiter, shut_down_error
from farcall.rref.handle import RRef


class _ItemFuture(Future[Any]):
    """asyncio may cancel a task after its item has come, and before it has woken."""

    def __await__(self) -> Generator[Any, None, Any]:
        getter = self._source
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            if isinstance(getter, Getter):
                getter.undo()
            raise


class Getter(Waiter[Any]):
    def __init__(self, gets: PendingGets, deadline: float) -> None:
        self._gets = gets
        self.began = monotonic()
        self.deadline = deadline
        super().__init__(gets.what, future=_ItemFuture())

    def poll(self) -> None:
        self._gets.poll()

    def give_up(self, error: BaseException) -> bool:
        gave_up = super().give_up(error)
        self._gets.remove(self)
        return gave_up

    def undo(self) -> None:
        """Its item, if it has one, has not reached the program and never will."""
        with hooks.Deferred():
            self.cancel()
            outcome = self.future._outcome
            if outcome is not None and outcome.error is None:
                self.future._outcome = Outcome(None, RpcCancelledError("The get was cancelled."))
                self._gets.give_back(outcome.result)


class PendingGets:
    """All its state is changed by actions of its backlog, which run one at a time, so it needs no lock.

    That also lets a destructor cancel a get.
    """

    def __init__(self, ref: RRef[Any]) -> None:
        self._status = current.agent().status
        self._ref = ref
        self._owner = ref.owner_name()
        self.what = f"an item from the queue on {self._owner!r}"
        self._backlog = Backlog()
        self._getters: OrderedDict[Getter, Scheduled | None] = OrderedDict()  # Each with its timer.
        self._overdue: dict[Getter, None] = {}  # Their time is up, but the queue has yet to be found empty for them.
        self._spare: deque[object] = deque()  # Items that have left the queue, and that nobody has.
        self._call: Future[Any] | None = None
        self._is_watching = False  # Whether that call watches, or takes.
        self._asked_at = 0.0  # When the latest take began.
        self._empty_at = 0.0  # When the latest take began that found nothing.

    def add(self, getter: Getter) -> None:
        self._backlog.add_and_work(partial(self._change, self._enter, getter))

    def poll(self) -> None:
        """Read the answer to a take on this thread if it comes soon, which saves waking two others."""
        call = self._call
        source = None if call is None or self._is_watching else call._source
        if source is not None:
            source.poll()

    def remove(self, getter: Getter) -> None:
        self._backlog.add(partial(self._change, self._forget, getter))

    def give_back(self, item: object) -> None:
        self._backlog.add(partial(self._change, self._spare.append, item))

    def _change(self, action: Callable[[Any], None], argument: object) -> None:
        action(argument)
        self._review()

    def _review(self) -> None:
        """Deal with the owner's answer if there is one, and make the call that the getters need now."""
        try:
            self._hand_out()
            is_empty = self._is_watching and self._call is not None
            call = self._call
            if call is not None and call.done():
                self._call = None
                is_empty = self._read_answer(call)
            self._call_owner(may_watch=is_empty and not self._overdue)
        except RpcError as error:
            self._spare.clear()
            self._fail_all(error)

    def _enter(self, getter: Getter) -> None:
        if getter.future.done():
            return
        self._getters[getter] = None
        if getter.deadline <= monotonic():
            self._make_overdue(getter)
        elif getter.deadline != timing.NEVER:
            self._set_timer(getter, getter.deadline)

    def _forget(self, getter: Getter) -> None:
        self._overdue.pop(getter, None)
        timer = self._getters.pop(getter, None)
        if timer is not None:
            timer.cancel()

    def _pop_first(self) -> Getter:
        getter = next(iter(self._getters))
        self._forget(getter)
        return getter

    def _set_timer(self, getter: Getter, due: float) -> None:
        self._getters[getter] = self._backlog.later(due - monotonic(), self._on_time_up, getter)

    def _make_overdue(self, getter: Getter) -> None:
        self._overdue[getter] = None
        self._set_timer(getter, getter.deadline + timing.OWNERS_GRACE)

    def _on_time_up(self, getter: Getter) -> None:
        """Even a get with no time left asks the owner once, and waits `OWNERS_GRACE` longer for the answer."""
        self._review()
        if getter in self._overdue:
            self._forget(getter)
            getter.fail(queue.Empty(f"The queue on {self._owner!r} gave no item in time: that worker is slow."))
        elif getter in self._getters:
            self._make_overdue(getter)
            if self._is_watching and self._call is not None and not self._call.done():
                self._expire(getter)
        self._review()

    def _expire(self, getter: Getter) -> None:
        """Fail an overdue getter if the queue has been found empty since it began."""
        if getter.began <= self._empty_at:
            self._forget(getter)
            getter.fail(queue.Empty(f"The queue on {self._owner!r} is empty. Pass a larger `timeout`."))

    def _read_answer(self, call: Future[Any]) -> bool:
        """Returns whether the queue was found empty."""
        try:
            taken = call.value()
        except (ClosedError, WorkerLostError) as error:
            self._fail_all(error)
        except Exception as error:  # An item that cannot travel costs one get.
            while self._getters:
                if self._pop_first().fail(self._explained(error)):
                    break
        else:
            if taken:
                self._spare += taken
                self._hand_out()
            elif not self._is_watching:
                self._empty_at = self._asked_at
                for getter in list(self._overdue):
                    self._expire(getter)
                return True
        return False

    def _explained(self, error: BaseException) -> BaseException:
        return shut_down_error(self.what) if self._status.closed else error

    def _fail_all(self, error: BaseException) -> None:
        while self._getters:
            self._pop_first().fail(self._explained(error))

    def _hand_out(self) -> None:
        while self._getters and self._spare:
            if self._pop_first().finish(self._spare[0]):
                self._spare.popleft()

    def _call_owner(self, may_watch: bool) -> None:
        if self._call is not None and self._is_watching and not (self._getters and may_watch):
            self._call.cancel()
            self._call = None
        if self._call is not None:
            return
        if self._spare and not this_thread().may_wait():  # Pickling an item may have to wait.
            self._backlog.later(0, self._review)
            return
        while self._spare:
            owned_state.call(self._ref, "give_back", self._spare.pop())
        if self._getters:
            self._is_watching = may_watch
            if may_watch:
                self._call = owned_state.call(self._ref, "watch")
            else:
                self._asked_at = monotonic()
                self._call = owned_state.call(self._ref, "take")
            self._call._listen(partial(self._backlog.add_and_work, self._review))
