"""One worker's gets from one queue. They stand in line, and have at most one call open between them.

So they are served in order, and an item that comes too late for one goes to the next, or back to the head of the queue.
"""

from __future__ import annotations

import asyncio
import queue
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Generator
from time import monotonic
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.errors import ClosedError, RpcCancelledError, RpcError, WorkerLostError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.outcome import Outcome
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.serving import resident
from farcall.rpc.serving.steps import Backlog, Waiter, shut_down_error
from farcall.rref.handle import RRef


class _Promise(Future[Any]):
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
    def __init__(self, line: Line, deadline: float) -> None:
        super().__init__(line.what, lambda: None, _Promise())
        self._line = line
        self.began = monotonic()
        self.deadline = deadline

    def give_up(self, error: BaseException) -> bool:
        try:
            return super().give_up(error)
        finally:
            self._line.leave(self)

    def undo(self) -> None:
        """Its item, if it has one, has not reached the program and never will."""
        if not self.cancel() and (outcome := self.future._outcome) is not None and outcome.error is None:
            self.future._outcome = Outcome(None, RpcCancelledError("The get was cancelled."))
            self._line.give_back(outcome.result)


class Line:
    """Other threads only add to `_arrivals` and `_departures`, and ask for a review. The rest is under the lock."""

    def __init__(self, ref: RRef[Any]) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._ref, self._owner, self._me, self._status = ref, ref.owner_name(), agent.uid, agent.status
        self.what = f"an item from the queue on {self._owner!r}"
        self._backlog = Backlog()
        self._arrivals: deque[Getter] = deque()
        self._departures: deque[Getter] = deque()
        self._getters: OrderedDict[Getter, Scheduled | None] = OrderedDict()  # Each with its timer.
        self._overdue: dict[Getter, None] = {}  # Those whose time is up, and that are still owed a look at the queue.
        self._spare: deque[object] = deque()  # Items that have left the queue, and that nobody has.
        self._call: Future[Any] | None = None
        self._is_watching = False  # Whether that call waits for items, or takes one.
        self._asked_at = self._empty_at = 0.0  # When the latest take began, and the latest that found nothing.

    def join(self, getter: Getter) -> None:
        self._arrivals.append(getter)
        self.review_soon()

    def leave(self, getter: Getter) -> None:
        self._departures.append(getter)
        self.review_soon()

    def give_back(self, item: object) -> None:
        self._spare.append(item)
        self.review_soon()

    def review_soon(self) -> None:
        self._backlog.add(self._review)

    @hooks.locked
    def _review(self) -> None:
        while self._arrivals:
            self._enter(self._arrivals.popleft())
        while self._departures:
            self._remove(self._departures.popleft())
        try:
            is_empty = self._is_watching and self._call is not None
            if (call := self._call) is not None and call.done():
                self._call = None
                is_empty = self._digest(call)
                self._hand_out()
                for getter in list(self._overdue) if is_empty else ():
                    self._expire(getter)
            self._hand_out()
            self._call_owner(is_empty and not self._overdue)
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

    def _remove(self, getter: Getter) -> None:
        self._overdue.pop(getter, None)
        if (timer := self._getters.pop(getter, None)) is not None:
            timer.cancel()

    def _pop_first(self) -> Getter:
        getter = next(iter(self._getters))
        self._remove(getter)
        return getter

    def _set_timer(self, getter: Getter, due: float) -> None:
        self._getters[getter] = self._backlog.later(due - monotonic(), self._on_time_up, getter)

    def _make_overdue(self, getter: Getter) -> None:
        self._overdue[getter] = None
        self._set_timer(getter, getter.deadline + timing.OWNERS_GRACE)

    @hooks.locked
    def _on_time_up(self, getter: Getter) -> None:
        """A get is owed one look at the queue, and waits a little longer for the answer to a look."""
        self._review()
        if getter in self._overdue:
            self._remove(getter)
            getter.fail(queue.Empty(f"The queue on {self._owner!r} gave no item in time: that worker is slow."))
        elif getter in self._getters:
            self._make_overdue(getter)
            if self._is_watching and self._call is not None and not self._call.done():
                self._expire(getter)
        self._review()

    def _expire(self, getter: Getter) -> None:
        """Fail an overdue getter if the queue has been found empty since it began."""
        if getter.began <= self._empty_at:
            self._remove(getter)
            getter.fail(queue.Empty(f"The queue on {self._owner!r} is empty. Pass a larger `timeout`."))

    def _digest(self, call: Future[Any]) -> bool:
        """Returns whether the queue was found empty."""
        try:
            taken = call.value()
        except (ClosedError, WorkerLostError) as error:
            self._hand_out()
            self._fail_all(error)
        except Exception as error:  # An item that cannot travel costs one get.
            while self._getters and not self._pop_first().fail(self._explained(error)):
                pass
        else:
            if not self._is_watching:
                self._spare += taken
                self._empty_at = self._empty_at if taken else self._asked_at
                return not taken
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
            watching, self._call = self._call, None
            watching.cancel()
        if self._call is not None:
            return
        while self._spare:
            resident.call(self._ref, "give_back", self._spare.pop())
        if self._getters:
            self._is_watching = may_watch
            if may_watch:
                self._call = resident.call(self._ref, "watch", self._me)
            else:
                self._asked_at, self._call = monotonic(), resident.call(self._ref, "take")
            self._call._listen(self.review_soon)


class Lines:
    """A line lives while it has a getter or a call, and holds its queue only that long."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_ref: weakref.WeakValueDictionary[int, Line] = weakref.WeakValueDictionary()

    @hooks.locked
    def of(self, ref: RRef[Any]) -> Line:
        return self._by_ref.get(ref._id) or self._by_ref.setdefault(ref._id, Line(ref))
