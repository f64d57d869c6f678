"""farcall's futures: torch's, with exceptions that keep their type and waits that obey Ctrl-C."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Generator, Iterable
from datetime import timedelta
from functools import partial
from time import monotonic, sleep
from typing import Any, TypeVar

import torch

from farcall.backends import interrupts
from farcall.backends.interrupts import Allowed, CriticalSection, Deferred
from farcall.rpc import streams, torch_private
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.errors import RpcCancelledError, RpcError, RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.streams import Marks
from farcall.rpc.timing import NEVER

from . import activities, context
from .compiling import hidden_from_dynamo
from .executor import Executor
from .outcome import Outcome
from .waits import Notifier, Waitable, state_lock, this_thread

log = logging.getLogger("farcall")

T = TypeVar("T")
S = TypeVar("S")
_Base: Any = torch.Future
_POLLS_A_YIELD = 64


class _Callback(Waitable):
    """It runs with the baggage and globals of whoever added it, and until then is pending for that task."""

    def __init__(self, function: Callable[[Any], object], child: Future[Any] | None, is_users: bool = True) -> None:
        if not callable(function):
            raise TypeError(f"A callback must be callable, not {function!r}.")
        self._function = function
        self.key = id(self) if is_users else function  # One of farcall's is removed by its function.
        self._child = child
        self._is_users = is_users
        self._baggage = context.baggage.get()
        self._bindings = shared_globals.of_call.get()
        thread = this_thread()
        self.pending = thread.pending if thread.is_in_task() else {}

    def run(self, future: Future[Any], pool: Executor | None) -> None:
        """Raises nothing but an interruption."""
        outer_baggage = context.baggage.get()
        outer_bindings = shared_globals.of_call.get()
        context.baggage.set(self._baggage)
        shared_globals.of_call.set(self._bindings)
        try:
            self._call(future, pool)
        except BaseException as error:
            self._fail(error, pool)
            if interrupts.is_interruption(error):
                raise
        finally:
            context.baggage.set(outer_baggage)
            shared_globals.of_call.set(outer_bindings)
            self.pending.pop(self, None)

    def _call(self, future: Future[Any], pool: Executor | None) -> None:
        if self._child is not None:
            self._child._notifier.causes = (activities.OnThread(this_thread(), monotonic()),)
        outcome = future._outcome
        if outcome is not None and outcome.marks is not None:
            with contextlib.suppress(torch.AcceleratorError):  # The callback gets it from `value`.
                outcome.marks.follow(outcome.result)
        with Allowed() if self._is_users else Deferred():
            result = self._function(future)
        if self._child is not None:
            self._child._finish(result, None, pool, streams.mark())

    def _fail(self, error: BaseException, pool: Executor | None) -> None:
        if interrupts.is_interruption(error):
            if self._child is not None:
                self._child._finish(None, RpcError("The callback of `then` was interrupted."), pool)
        elif self._child is not None:
            self._child._finish(None, failures.stored(error, "in a callback"), pool)
        else:
            log.error("A future's callback failed. %s", failures.summary(failures.stored(error, "in a callback")))


def _raise_copy(error: BaseException) -> None:
    failures.throw(failures.clone(error))


class Future(torch.futures.Future[T], activities.Watched):
    """The outcome of a call. It is a `torch.futures.Future` that can also be awaited and cancelled."""

    # The outcome is kept in Python, and also given to the base class for `torch.futures.wait_all`. `state_lock` guards
    # the setting of the outcome, so each callback and each listener runs exactly once.

    __slots__ = ("_callbacks", "_is_private", "_made_notifier", "_outcome", "_polls", "_source")

    def __init__(self, *, devices: list[int | str | torch.device] | None = None) -> None:
        """`devices` is accepted as torch's is. The streams of every GPU are kept in order without it."""
        _Base.__init__(self, [])
        self._outcome: Outcome | None = None
        self._source: Waitable | None = None  # The call, or other work of farcall's, that will finish it.
        self._callbacks: dict[object, _Callback] = {}
        self._made_notifier: Notifier | None = None
        self._polls = 0
        self._is_private = False  # If only farcall ever holds it, the base class need not hear of its outcome.

    @property
    def _notifier(self) -> Notifier:
        """Made when it is first needed. Of many futures, most are done before anybody waits."""
        if self._made_notifier is None:
            with CriticalSection(state_lock):
                if self._made_notifier is None:
                    self._made_notifier = Notifier("a future", () if self._source is None else (self._source,))
        return self._made_notifier

    def done(self) -> bool:
        if self._outcome is None:
            self._polls += 1
            if self._polls % _POLLS_A_YIELD == 0:  # A loop of these would keep the GIL from the thread with the reply.
                sleep(0)
        return self._outcome is not None

    @hidden_from_dynamo
    def wait(self) -> T:
        """Wait for the result and return it, or raise the call's error."""
        source = self._source
        if source is not None:
            source.poll()
        if self._outcome is None:
            self._notifier.wait_until(self.done)
        return self.value()

    @hidden_from_dynamo
    def value(self) -> T:
        outcome = self._outcome
        if outcome is None:
            raise RuntimeError("This future is not done yet. Use wait().")
        if outcome.error is not None:
            _raise_copy(outcome.error)
        if outcome.marks is not None:
            outcome.marks.follow(outcome.result)
        result: T = outcome.result
        return result

    def result(self, timeout: Seconds | None = None) -> T:
        """Like `wait`, but raises `RpcTimeoutError` if the future is not done in time. The call then goes on."""
        self._wait_at_most(timeout)
        return self.wait()

    def exception(self, timeout: Seconds | None = None) -> BaseException | None:
        """Wait as `result` does, and return the future's error or None. If it was cancelled, that is raised."""
        self._wait_at_most(timeout)
        assert self._outcome is not None
        error = self._outcome.error
        if isinstance(error, RpcCancelledError):
            _raise_copy(error)
        return None if error is None else failures.clone(error)

    def cancelled(self) -> bool:
        """Whether it has ended with `RpcCancelledError`."""
        return self._outcome is not None and isinstance(self._outcome.error, RpcCancelledError)

    def _wait_at_most(self, timeout: Seconds | None) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = NEVER if seconds is None else monotonic() + seconds
        if self._outcome is None and not self._notifier.wait_until(self.done, deadline):
            raise RpcTimeoutError(f"The wait for {self._notifier.describe()} has timed out, but its future lives on.")

    def cancel(self) -> bool:
        """Give up on the call, and return whether this future was still waiting for it.

        The call is dropped if it has not started, and cancelled if it is an `async def`. Any other function runs on.
        """
        with Deferred():
            source = self._source
            return source is not None and source.cancel()

    @hidden_from_dynamo
    def then(self, callback: Callable[[torch.futures.Future[T]], S]) -> Future[S]:
        """A future for what `callback(self)` returns, once this one is done."""
        child: Future[S] = Future()
        child._notifier.causes = (self._notifier,)
        self._add(_Callback(callback, child))
        return child

    def add_done_callback(self, callback: Callable[[torch.futures.Future[T]], object]) -> None:
        self._add(_Callback(callback, None))

    def _add_own_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """For a callback of farcall's, which no signal interrupts."""
        self._add(_Callback(callback, None, is_users=False))

    def _remove_own_callback(self, callback: Callable[[Future[T]], object]) -> None:
        with CriticalSection(state_lock):
            if self._outcome is None and callback in self._callbacks:  # Otherwise it has run, or is about to.
                added = self._callbacks.pop(callback)
                added.pending.pop(added, None)

    def set_result(self, result: T) -> None:
        self._set(result, None)

    def set_exception(self, result: Any) -> None:
        if not failures.is_exception(result):
            raise TypeError(f"set_exception takes an exception, not {result!r}.")
        self._set(None, result)

    def _set(self, result: object, error: BaseException | None) -> None:
        if not self._finish(result, error, None, streams.mark() if error is None else None):
            raise RuntimeError("Future can only be marked completed once.")

    def _add(self, callback: _Callback) -> None:
        with Deferred():
            with CriticalSection(state_lock):
                if self._outcome is None:
                    self._callbacks[callback.key] = callback
                    callback.pending[callback] = monotonic()
                    return
            callback.run(self, None)

    def _listen(self, listener: Callable[[], object]) -> None:
        """For farcall's own quick listeners, which run on whichever thread finishes the future."""
        with CriticalSection(state_lock):
            if self._outcome is None:
                self._notifier.listeners[listener] = None
                return
        with Deferred():
            listener()

    def _stop_listening(self, listener: Callable[[], object]) -> None:
        self._notifier.listeners.pop(listener, None)

    def _is_heeded(self) -> bool:
        return bool(self._callbacks or self._notifier.listeners)

    def _finish(
        self, result: object, error: BaseException | None, pool: Executor | None, marks: Marks | None = None
    ) -> bool:
        """Returns False if it was done already. Callbacks are user code, so they go to the `pool` if there is one."""
        with Deferred():
            return self._finish_with(Outcome(result, error, marks), pool)

    def _finish_with(self, outcome: Outcome, pool: Executor | None) -> bool:
        """Like `_finish`, where signals are deferred already."""
        with CriticalSection(state_lock):
            if self._outcome is not None:
                return False
            self._outcome = outcome
            self._source = None
        # From here on no callback or listener is added.
        if self._made_notifier is not None:
            self._made_notifier.notify_for_good()
        if self._is_private and not self._callbacks:
            return True
        if pool is None or pool.is_stopped:
            self._finish_base()
            if self._callbacks:
                self._run_callbacks(None)
            return True
        if self._callbacks:
            pool.submit(pool.nested, self._run_callbacks, pool)
        thread = this_thread()
        is_own_wait = self._made_notifier is not None and thread.waiting_on is self._made_notifier
        if is_own_wait or (thread.is_in_task() and thread.may_wait() and not pool.urgent):
            self._finish_base()
        else:
            # The base class lets go of the GIL, which would wake a waiter once for each of many replies. It also runs
            # the callbacks of `torch.futures.collect_all`, which are user code.
            pool.submit_batched(Future._finish_base, self)
        return True

    def _finish_base(self) -> None:
        outcome = self._outcome
        assert outcome is not None
        if outcome.error is not None:
            torch_private.set_unwrap_function(self, _raise_copy)
            # The collector cannot see into the base class, so it must not be given a traceback's frames.
            _Base.set_result(self, failures.bare(outcome.error))
            return
        if outcome.marks is not None:
            torch_private.set_unwrap_function(self, outcome.marks.follow)
        _Base.set_result(self, outcome.result)

    def _run_callbacks(self, pool: Executor | None) -> None:
        """On a pool, the callbacks of `then`'s futures are queued too, so that no chain overflows the stack."""
        callbacks = self._callbacks
        self._callbacks = {}
        interruptions = []
        token = context.is_in_callback.set(True)
        for callback in callbacks.values():
            try:
                callback.run(self, pool)
            except BaseException as interruption:  # It must not keep the later callbacks from running.
                interruptions.append(interruption)
        context.is_in_callback.reset(token)
        while interruptions:
            interrupts.pass_on(interruptions.pop())

    def __await__(self) -> Generator[Any, None, T]:
        if self._outcome is None:
            loop = asyncio.get_running_loop()
            enclosing = activities.enclosing.get()
            stand_in = loop.create_future()
            listener = partial(_finish_soon, loop, stand_in)
            try:
                self._listen(listener)
                for activity in enclosing:
                    activity.awaits[stand_in] = self._notifier
                yield from stand_in
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                self._stop_listening(listener)
                for activity in enclosing:
                    activity.awaits.pop(stand_in, None)
        return self.value()

    def __reduce_ex__(self, protocol: object) -> Any:
        raise RuntimeError("Can not pickle torch.futures.Future. Send its result, or an RRef, instead.")


def finishes_a_future(action: object) -> bool:
    """Whether a task must run even at shutdown, since a thread may be waiting for it."""
    return getattr(action, "__func__", action) in (Future._finish_base, Future._run_callbacks)


def _finish_soon(loop: asyncio.AbstractEventLoop, stand_in: asyncio.Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(lambda: None if stand_in.done() else stand_in.set_result(None))


@hidden_from_dynamo
def wait_all(futures: Iterable[Any]) -> list[Any]:
    """The futures' results, in order. Raises as soon as one fails."""
    futures = list(futures)
    for future in futures:
        if not isinstance(future, _Base):
            raise RuntimeError(
                f"wait_all takes futures from calls and references, not {future!r}. "
                "For those of a pool, use concurrent.futures.wait."
            )
    pending = {id(each): each for each in futures if not each.done() or _failure_of(each) is not None}
    if pending:
        _wait_for_all_or_a_failure(pending)
    return [future.wait() for future in futures]


def _wait_for_all_or_a_failure(pending: dict[int, Any]) -> None:
    ours = [each for each in pending.values() if isinstance(each, Future)]
    torchs = [each for each in pending.values() if not isinstance(each, Future)]
    over: Future[None] = Future()
    over._made_notifier = Notifier(f"{len(pending)} futures", [each._notifier for each in ours])

    def on_finished(future: Any) -> None:
        error = _failure_of(future)
        pending.pop(id(future), None)
        if error is not None:
            over._finish(None, error, None)
        elif not pending:
            over._finish(None, None, None)

    listeners = [(each, partial(on_finished, each)) for each in ours]
    try:
        for future, listener in listeners:
            future._listen(listener)
        for future in torchs:
            future.add_done_callback(on_finished)
        over.wait()
    except BaseException:  # Some of the futures may stay open for long.
        for future, listener in listeners:
            future._stop_listening(listener)
        raise


def _failure_of(future: Any) -> BaseException | None:
    if isinstance(future, Future):
        return None if future._outcome is None else future._outcome.error
    try:
        future.wait()
    except Exception as error:
        return error
    return None
