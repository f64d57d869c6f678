"""Waits that take several calls. Each is written once, as a generator, and then runs with or without a thread.

Such a generator yields a future, and goes on when that is done.
"""

from __future__ import annotations

import logging
import math
import numbers
import operator
import threading
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from farcall.backends.interrupts import CriticalSection, is_interruption
from farcall.backends.locks import critical
from farcall.rpc import hooks, streams, timing
from farcall.rpc.codec import encoder, failures, parcels
from farcall.rpc.codec.message import Encoded
from farcall.rpc.core import current
from farcall.rpc.errors import ClosedError, RpcCancelledError
from farcall.rpc.options import Seconds, to_seconds
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.runtime.waits import Waitable, this_thread

log = logging.getLogger("farcall")

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]


def deadline_after(timeout: Seconds | None) -> float:
    """As in Python's `queue`: None is no limit, and 0 does not wait."""
    if timeout is None:
        return timing.NEVER
    if isinstance(timeout, bool):
        raise TypeError("`timeout` is seconds. There is no `block`: pass timeout=0 not to wait, or None for no limit.")
    if isinstance(timeout, numbers.Real) and not float(timeout) >= 0:
        raise ValueError(
            f"`timeout` must be non-negative, not {timeout!r}. Here 0 does not wait, and None is no limit."
        )
    seconds = to_seconds(timeout, "timeout")
    return monotonic() + seconds if seconds or not timeout else timing.NEVER


def left_until(deadline: float) -> float:
    """As the timeout of a call. There 0 is no limit, so a deadline that has passed gives a tiny one."""
    return 0 if deadline == timing.NEVER else max(deadline - monotonic(), 1e-6)


def to_count(value: Any, complaint: str, least: float = -math.inf) -> int:
    """Any kind of integer as an `int`. `complaint` is the error's text, with a place for the value."""
    if not hasattr(value, "__index__"):
        raise TypeError(complaint.format(value))
    if value < least:
        raise ValueError(complaint.format(value))
    return operator.index(value)


def done_future(result: T) -> Future[T]:
    future: Future[T] = Future()
    future._finish(result, None, None)
    return future


def outcome_of(future: Future[T]) -> Steps[T]:
    yield future
    return future.value()


def run_here(steps: Steps[T]) -> T:
    """If a signal's handler ends this, the call that it was waiting for is cancelled."""
    while True:
        try:
            future = next(steps)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            future.wait()
        except BaseException as error:
            # The generator gets the future's own error from its `value`.
            if is_interruption(error) or not future.done():
                future.cancel()
                steps.close()
                raise


class Waiter(Waitable, Generic[T]):
    """The source of a future that no single call finishes. A shutdown ends it, if nothing else has."""

    def __init__(
        self, what: str, on_cancel: Callable[[], object] = lambda: None, future: Future[T] | None = None
    ) -> None:
        self.may_give_up: Callable[[], bool] = lambda: True  # False once the work has gone too far to be cancelled.
        self._what = what
        self._on_cancel = on_cancel
        self._awaited: Future[Any] | None = None
        self._serving = hooks.state(ServingContext)
        self.future: Future[T] = future or Future()
        self.future._source = self
        self._serving.waiters[self] = None
        if self._serving.is_closed:
            self.fail(shut_down_error(what))

    def describe(self) -> str:
        return self._what

    def finish(self, result: object) -> bool:
        """Returns False if it is too late."""
        return self._end(result, None)

    def fail(self, error: BaseException) -> bool:
        return self._end(None, failures.bare(error))

    def _end(self, result: object, error: BaseException | None) -> bool:
        self._serving.waiters.pop(self, None)
        return self.future._finish(result, error, self._serving.pool, streams.mark())

    def give_up(self, error: BaseException) -> bool:
        with hooks.Deferred():
            gave_up = self.may_give_up() and self.fail(error)
            if gave_up:
                self._on_cancel()
                awaited = self._awaited
                if awaited is not None:
                    awaited.cancel()
            return gave_up

    def cancel(self) -> bool:
        return self.give_up(RpcCancelledError(f"The wait for {self._what} was cancelled."))

    def follow(self, steps: Steps[T], awaited: Future[Any]) -> None:
        """End as the steps do. They have just yielded `awaited`, and go on on a pool thread when that is done."""
        self._awaited = awaited
        awaited._listen(partial(self._serving.soon, partial(self._take_step, steps)))
        if self.future.done():  # It was given up before `_awaited` was set.
            awaited.cancel()

    def _take_step(self, steps: Steps[T]) -> None:
        self._awaited = None
        try:
            if self.future.done():
                steps.close()
            else:
                self.follow(steps, next(steps))
        except StopIteration as stop:
            self.finish(stop.value)
        except BaseException as error:
            self.fail(error)


def pause(what: str, seconds: float, until: Future[Any] | None = None) -> Steps[None]:
    """A step that only lets time pass. It ends early when `until` is done, and never cancels that."""
    waiter: Waiter[None] = Waiter(what)
    hooks.state(ServingContext).later(seconds, partial(waiter.finish, None))
    if until is not None:
        until._listen(partial(waiter.finish, None))
    yield from outcome_of(waiter.future)


def shut_down_error(what: str) -> ClosedError:
    return ClosedError(f"The wait for {what} has ended, since this worker has shut down.")


def run_in_background(
    what: str,
    steps: Steps[T],
    on_cancel: Callable[[], object] = lambda: None,
    may_give_up: Callable[[], bool] = lambda: True,
) -> Future[T]:
    """The first step runs at once, so it sees the arguments as they are now, and its error is raised."""
    try:
        awaited = next(steps)
    except StopIteration as stop:
        return done_future(stop.value)
    with hooks.Deferred():
        waiter: Waiter[T] = Waiter(what, on_cancel)
        waiter.may_give_up = may_give_up
        waiter.follow(steps, awaited)
    return waiter.future


class ServingContext:
    """What the features of one worker share: its threads, its encoder, and the waits that a shutdown must end."""

    def __init__(self) -> None:
        agent = current.agent()
        self.pool = agent.executor
        self.timer = agent.timer
        self._packer = agent.packer
        self._me = agent.me
        self.waiters: dict[Waiter[Any], None] = {}
        self.is_closed = False

    def soon(self, action: Callable[[], object]) -> None:
        """Run a quick action on a pool thread, ahead of users' functions and whatever the limit on threads."""
        self.pool.submit(self.pool.urgent, operator.call, action)

    def later(self, seconds: float, action: Callable[[], object]) -> Scheduled:
        return self.timer.later(seconds, partial(self.soon, action))

    def encode(self, value: object, what: str, terms: encoder.Terms | None = None) -> Encoded:
        """Its parts may be the value's own memory."""
        return self._packer.encode_or_explain(value, terms or self._me.request_terms, what)

    def copy(self, encoded: Encoded) -> Any:
        with modes.UsingModes():
            return parcels.copy_of(encoded, self._me.definitions)

    def close(self) -> None:
        self.is_closed = True
        for waiter in list(self.waiters):
            waiter.give_up(shut_down_error(waiter.describe()))


class Backlog:
    """Runs one object's actions in order and one at a time, usually on pool threads. Adding one is safe anywhere.

    Thousands of waits can end at once. If each had a task that took the object's lock, the pool would see blocked
    threads and start more, which would only slow the one that holds the lock.
    """

    def __init__(self) -> None:
        self._serving = hooks.state(ServingContext)
        self._actions: deque[Callable[[], object]] = deque()
        self._working = threading.Lock()

    def add(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        self._serving.soon(self._work)

    @hooks.on_default_streams
    def add_and_work(self, action: Callable[[], object]) -> None:
        """Like `add`, but saves waking a pool thread if this one may do the work. No action here may ever wait."""
        thread = this_thread()
        if not thread.may_wait():
            self.add(action)
            return
        with hooks.Deferred():
            self._actions.append(action)
            thread.serves_others = True
            try:
                self._work()
            finally:
                thread.serves_others = False

    def callback(self, function: Callable[..., object], *args: object) -> Callable[[], None]:
        """A callback that adds this call."""
        return partial(self.add, partial(function, *args))

    def later(self, seconds: float, function: Callable[..., object], *args: object) -> Scheduled:
        return self._serving.timer.later(seconds, self.callback(function, *args))

    def _work(self) -> None:
        # An action may be added just before the release, and its own task find the lock taken. So this looks again.
        while self._actions and self._working.acquire(blocking=False):
            try:
                while self._actions:
                    self._actions.popleft()()
            except Exception:
                log.exception("farcall's bookkeeping failed; please report this.")
            finally:
                self._working.release()


class DeadlineTimer:
    """Runs an action at the earliest time that was asked for. It has one entry on the timer thread at most."""

    def __init__(self, action: Callable[[], object]) -> None:
        self.lock = threading.RLock()
        self._serving = hooks.state(ServingContext)
        self._action = action
        self._due = timing.NEVER
        self._scheduled: Scheduled | None = None

    @critical
    def fire_by(self, deadline: float) -> None:
        """The action may be run early, and must ask again for the times that it still needs."""
        if deadline < self._due:
            self._due = deadline
            if self._scheduled is not None:
                self._scheduled.cancel()
            self._scheduled = self._serving.later(max(deadline - monotonic(), timing.TICK), self._fire)

    def _fire(self) -> None:
        with CriticalSection(self.lock):
            self._due = timing.NEVER
        self._action()
