"""farcall's futures: torch's, with exceptions that keep their type and waits that obey Ctrl-C."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Generator, Iterable
from functools import partial
from time import monotonic, sleep
from typing import Any, TypeVar, overload

import torch

from farcall.rpc import streams
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.errors import RpcError
from farcall.rpc.streams import Marks

from . import activities, context
from .compiling import never_compiled
from .executor import Executor
from .waits import Signal, Waitable, local

log = logging.getLogger("farcall")

T = TypeVar("T")
S = TypeVar("S")
_Base: Any = torch._C.Future
_POLLS_A_YIELD = 64

Outcome = tuple[Any, BaseException | None, Marks | None]


class Source(Waitable):
    """The call behind a future."""

    __slots__ = ()

    def hurry(self, future: Future[Any]) -> None:
        """A thread is about to wait for it."""

    def cancel(self) -> bool:
        raise NotImplementedError


class _Callback(Waitable):
    """It runs once, by whoever claims it. Until then it is an errand of the task that added it."""

    __slots__ = ("baggage", "bindings", "child", "errands", "function", "is_claimed")

    def __init__(self, function: Callable[[Any], object], child: Future[Any] | None) -> None:
        if not callable(function):
            raise TypeError(f"A callback must be callable, not {function!r}.")
        self.function, self.child = function, child
        self.baggage, self.is_claimed = context.baggage.get(), False
        self.bindings = shared_globals.of_call.get()
        self.errands = strand.errands if (strand := local.strand).is_in_task() else {}


def _raise_copy(error: BaseException) -> None:
    failures.throw(failures.clone(error))


class Future(torch.futures.Future[T], activities.Watched):
    """The outcome is kept in Python, and also given to the base class for `torch.futures.wait_all`."""

    __slots__ = ("_callbacks", "_made_signal", "_outcome", "_polls", "_source")

    def __init__(self, *, devices: list[int | str | torch.device] | None = None) -> None:
        """`devices` is accepted as torch's is. The streams of every GPU are kept in order without it."""
        _Base.__init__(self, [])
        self._outcome: Outcome | None = None
        self._source: Source | None = None
        self._callbacks: list[_Callback] = []
        self._made_signal: Signal | None = None
        self._polls = 0

    @property
    def _signal(self) -> Signal:
        """Made when it is first needed. Of many futures, most are done before anybody waits."""
        if self._made_signal is None:
            signal = Signal("a future", () if (source := self._source) is None else (source,))
            self._made_signal = self._made_signal or signal  # With no call in it, this line lets only one thread win.
            if self._outcome is not None:
                signal.causes = ()
        return self._made_signal

    def done(self) -> bool:
        if self._outcome is None:
            self._polls += 1
            if self._polls % _POLLS_A_YIELD == 0:  # A loop of these would keep the GIL from the thread with the reply.
                sleep(0)
        return self._outcome is not None

    @never_compiled
    def wait(self) -> T:
        if self._outcome is None:
            if (source := self._source) is not None:
                source.hurry(self)
            if self._outcome is None:
                self._signal.wait_until(self.done)
        return self.value()

    @never_compiled
    def value(self) -> T:
        if self._outcome is None:
            raise RuntimeError("This future is not done yet. Use wait().")
        result: T
        result, error, marks = self._outcome
        if error is not None:
            failures.throw(failures.clone(error))
        if marks is not None:
            marks.follow(result)
        return result

    def cancel(self) -> bool:
        """Give up on the call, and return whether this future was still waiting for it.

        The call is dropped if it has not started, and cancelled if it is an `async def`. Any other function runs on.
        """
        return (source := self._source) is not None and source.cancel()

    @never_compiled
    def then(self, callback: Callable[[torch.futures.Future[T]], S]) -> Future[S]:
        child: Future[S] = Future()
        child._signal.causes = (self._signal,)
        self._add(_Callback(callback, child))
        return child

    def add_done_callback(self, callback: Callable[[torch.futures.Future[T]], object]) -> None:
        self._add(_Callback(callback, None))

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
        if self._outcome is None:
            self._callbacks.append(callback)
            callback.errands[callback] = monotonic()
            if self._outcome is None:
                return
            callback.errands.pop(callback, None)
        self._run_callbacks(([callback], None))

    def _listen(self, listener: Callable[[], object]) -> None:
        """For farcall's own quick listeners, which are called at least once."""
        self._signal.listeners[listener] = None
        if self._outcome is not None:
            self._signal.listeners.pop(listener, None)
            listener()

    def _is_heeded(self) -> bool:
        return bool(self._callbacks or self._signal.listeners)

    def _finish(
        self, result: object, error: BaseException | None, pool: Executor | None, marks: Marks | None = None
    ) -> bool:
        """Returns False if it was done already. Callbacks are user code, so they go to the `pool` if there is one."""
        outcome = (result, error, marks)
        try:
            self._outcome = self._outcome or outcome  # With no call in it, this line lets only one thread win.
            if self._outcome is not outcome:
                return False
            self._announce(pool)
        except BaseException:  # Ctrl-C, which must leave nobody waiting for a future that is done.
            if self._outcome is outcome:
                self._announce(pool)
            raise
        return True

    def _announce(self, pool: Executor | None) -> None:
        if pool is not None and pool.is_stopped:
            pool = None
        self._source = None
        if (signal := self._made_signal) is not None:
            signal.notify_for_good()
        callbacks = self._callbacks
        if callbacks and pool is not None:
            pool.submit(pool.nested, self._run_callbacks, (callbacks, pool))
        strand = local.strand
        is_own_wait = signal is not None and strand.waiting_on is signal
        if pool is not None and not is_own_wait and (pool.urgent or not strand.is_in_task()):
            # The base class lets go of the GIL, which would wake a waiter once for each of many replies. It also runs
            # the callbacks of `torch.futures.collect_all`, which are user code.
            pool.submit(pool.urgent, Future._finish_base, self)
        else:
            self._finish_base()
        if callbacks and pool is None:
            self._run_callbacks((callbacks, None))

    def _finish_base(self) -> None:
        assert self._outcome is not None
        result, error, marks = self._outcome
        if error is not None:
            _Base._set_unwrap_func(self, _raise_copy)
        elif marks is not None:
            _Base._set_unwrap_func(self, marks.follow)
        # The collector cannot see into the base class, so it must not be given a traceback's frames.
        try:
            _Base.set_result(self, result if error is None else failures.bare(error))
        except RuntimeError:
            if not _Base.done(self):  # Else this is the second time, after Ctrl-C.
                raise

    def _run_callbacks(self, work: tuple[list[_Callback], Executor | None]) -> None:
        """On a pool, the callbacks of `then`'s futures are queued too, so that no chain overflows the stack."""
        callbacks, pool = work
        interrupted, outer = False, context.baggage.get()
        outer_bindings = shared_globals.of_call.get()
        for callback in callbacks.copy():
            if callback.is_claimed:  # No call from here to the claim, so no other thread comes between.
                continue
            child = callback.child
            try:
                callback.is_claimed = True
                context.baggage.set(callback.baggage)
                shared_globals.of_call.set(callback.bindings)
                if child is not None:
                    child._signal.causes = (activities.OnThread(local.strand, monotonic()),)
                if self._outcome is not None and (marks := self._outcome[2]) is not None:
                    with contextlib.suppress(torch.AcceleratorError):  # The callback gets it from `value`.
                        marks.follow(self._outcome[0])
                result = callback.function(self)
                if child is not None:
                    child._finish(result, None, pool, streams.mark())
            except KeyboardInterrupt:
                interrupted = True
                if child is not None:
                    child._finish(None, RpcError("The callback of `then` was interrupted."), pool)
            except BaseException as error:
                stored = failures.stored(error, "in a callback")
                if child is None:
                    log.error("A future's callback failed. %s", failures.summary(stored))
                else:
                    child._finish(None, stored, pool)
            finally:
                context.baggage.set(outer)
                shared_globals.of_call.set(outer_bindings)
                callback.errands.pop(callback, None)
        callbacks.clear()  # One that was added meanwhile is run by whoever added it.
        if interrupted and local.strand.is_interruptible:
            raise KeyboardInterrupt

    def __await__(self) -> Generator[Any, None, T]:
        if self._outcome is None:
            loop, enclosing = asyncio.get_running_loop(), activities.enclosing.get()
            stand_in = loop.create_future()
            listener = partial(_finish_soon, loop, stand_in)
            try:
                self._listen(listener)
                for activity in enclosing:
                    activity.awaits[stand_in] = (self._signal, asyncio.current_task())
                yield from stand_in
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                self._signal.listeners.pop(listener, None)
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


@overload
def wait_all(futures: Iterable[torch.futures.Future[T]]) -> list[T]: ...
@overload
def wait_all(futures: Iterable[object]) -> list[Any]: ...  # mypy finds no better type for a list of unlike futures.
@never_compiled
def wait_all(futures: Iterable[Any]) -> list[Any]:
    """The futures' results, in order. Raises as soon as one fails."""
    futures = list(futures)
    for future in futures:
        if not isinstance(future, _Base):
            raise RuntimeError(f"wait_all takes futures, not {future!r}.")
    pending = {id(each): each for each in futures if not each.done() or _failure_of(each) is not None}
    over: Future[None] = Future()
    over._made_signal = Signal(
        f"{len(pending)} futures", [each._signal for each in pending.values() if isinstance(each, Future)]
    )

    def finished(future: Any) -> None:
        if (error := _failure_of(future)) is not None:
            over._finish(None, error, None)
        pending.pop(id(future), None)
        if not pending:
            over._finish(None, None, None)

    waited_for = list(pending.values())
    listeners = [(each, partial(finished, each)) for each in waited_for if isinstance(each, Future)]
    try:
        for future, listener in listeners:
            future._listen(listener)
        for future in waited_for:
            if not isinstance(future, Future):
                future.add_done_callback(finished)
        if waited_for:
            over.wait()
    except BaseException:  # Some of the futures may stay open for long.
        for future, listener in listeners:
            future._signal.listeners.pop(listener, None)
        raise
    return [future.wait() for future in futures]


def _failure_of(future: Any) -> BaseException | None:
    if isinstance(future, Future):
        return future._outcome and future._outcome[1]
    try:
        future.wait()
    except Exception as error:
        return error
    return None
