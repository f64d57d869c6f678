"""`@batched`: concurrent calls become one."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from farcall.rpc import hooks, streams
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.codec.shared_globals import Binding
from farcall.rpc.core import current
from farcall.rpc.core.calls.invoker import ASYNC_MARK
from farcall.rpc.core.calls.request import DISMISSED, Request, current_request
from farcall.rpc.errors import RpcError
from farcall.rpc.options import Seconds, to_seconds
from farcall.rpc.runtime import context, fifo_lock, modes
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled, TimerThread
from farcall.rpc.timing import NEVER

from .serial.serial_objects import REBATCH

Key = tuple[int, context.Baggage | None, frozenset[Binding]]
Guard = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Row(NamedTuple):
    arguments: tuple[Any, ...]
    future: Future[Any]
    request: Request | None
    marks: streams.Marks | None

    def is_wanted(self) -> bool:
        return self.request is None or self.request.interest != DISMISSED


class _Batch:
    def __init__(self, host: _Host, instance: tuple[Any, ...]) -> None:
        self.host, self.instance, self.baggage = host, instance, context.baggage.get()
        self.bindings = shared_globals.of_call.get()
        self.rows: list[_Row] = []
        self.timer: Scheduled | None = None


class _Host:
    """Where one agent's batches wait and run."""

    def __init__(self, clock: TimerThread, executor: Executor, event_loop: EventLoop) -> None:
        self.timer, self.executor, self.event_loop = clock, executor, event_loop
        self.waiting: set[_Batch] = set()

    def close(self) -> None:
        for batch in list(self.waiting):
            _fail([row.future for row in batch.rows], RpcError("This worker shut down before the batch ran."))


def _new_host() -> _Host:
    agent = current.agent()
    return _Host(agent.timer, agent.executor, agent.event_loop)


def _fail(futures: list[Future[Any]], error: BaseException) -> None:
    stored = failures.stored(error, f"in a batch of {len(futures)}")
    for future in futures:
        future._finish(None, stored, None)


class _Batcher:
    """`guard` wraps the running of a batch together with the sending of its results."""

    def __init__(self, function: Callable[..., Any], max_size: int, max_wait: float, guard: Guard | None) -> None:
        self._function, self._max_size, self._max_wait, self._guard = function, max_size, max_wait, guard
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters):
            raise TypeError(f"@rpc.batched needs plain parameters, and {function.__qualname__} has * or **.")
        self._arity = len(parameters)
        self._bound = int(bool(parameters) and parameters[0].name in ("self", "cls"))
        if guard is not None and not self._bound:
            raise TypeError(f"Name the first parameter of the batched method {function.__qualname__} `self`.")
        self.lock = threading.RLock()
        self._open: dict[Key, _Batch] = {}  # By the instance's id, which the batch keeps alive.

        def run(*args: Any, futures: list[Future[Any]]) -> None:
            with EndingForkedChild():
                results = function(*args)
            self._share(futures, results)

        async def run_async(*args: Any, futures: list[Future[Any]]) -> None:
            with EndingForkedChild():
                results = await function(*args)
            self._share(futures, results)

        self._is_async = inspect.iscoroutinefunction(function)
        whole: Callable[..., Any] = run_async if self._is_async else run
        whole.__qualname__ = function.__qualname__
        self._whole = whole if guard is None else guard(whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batcher, (self._function, self._max_size, self._max_wait, self._guard)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if kwargs or len(args) != self._arity:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        # Calls from two autograd contexts cannot share a graph, so they cannot share a batch.
        # Nor can calls that see different globals of a notebook, unless keeping them apart would never fill a batch.
        bindings = shared_globals.of_call.get() if self._max_wait != NEVER else None
        key = (
            id(args[0]) if self._bound else 0,
            context.baggage.get(),
            frozenset(bindings.values() if bindings else ()),
        )
        row = _Row(args[self._bound :], Future(), current_request.get(), streams.mark())
        row.future._notifier.what = f"a batch of {self._function.__qualname__}"
        batch, size = self._join(hooks.state(_new_host), key, args[: self._bound], row)
        if size == self._max_size:
            self._run(batch)
        elif size == 1 and self._max_wait != NEVER:
            pool = batch.host.executor
            batch.timer = batch.host.timer.later(
                self._max_wait, lambda: pool.submit(pool.nested, self._expire, (key, batch)) if batch.rows else None
            )
            if not batch.rows:  # Another thread has filled the batch and run it meanwhile.
                batch.timer.cancel()
        return row.future

    @hooks.locked
    def _join(self, host: _Host, key: Key, instance: tuple[Any, ...], row: _Row) -> tuple[_Batch, int]:
        if (batch := self._open.get(key)) is None or batch.host is not host:
            batch = self._open[key] = _Batch(host, instance)
            host.waiting.add(batch)
        batch.rows.append(row)
        if len(batch.rows) == self._max_size and self._max_wait == NEVER:  # Such a batch is never run short.
            batch.rows = [each for each in batch.rows if each.is_wanted()]
        if len(batch.rows) == self._max_size:
            del self._open[key]
        return batch, len(batch.rows)

    @hooks.locked
    def _take(self, key: Key, batch: _Batch) -> bool:
        return self._open.get(key) is batch and self._open.pop(key) is batch

    def _expire(self, expired: tuple[Key, _Batch]) -> None:
        if self._take(*expired):
            self._run(expired[1])

    def _run(self, batch: _Batch) -> None:
        batch.host.waiting.discard(batch)
        instance, rows, batch.instance, batch.rows = batch.instance, batch.rows, (), []
        if batch.timer is not None:
            batch.timer.cancel()
        if not (rows := [row for row in rows if row.is_wanted()]):
            return
        futures = [row.future for row in rows]
        columns = map(list, zip(*(row.arguments for row in rows), strict=True))
        baggage = context.baggage.set(batch.baggage)
        bindings = shared_globals.of_call.set(batch.bindings)
        turns = fifo_lock.held.set(
            () if self._is_async else fifo_lock.held.get()
        )  # A coroutine outlives the last caller's turn.
        try:
            for row in rows:
                if row.marks is not None:
                    row.marks.follow(row.arguments)
            # The last caller's thread runs the batch, but the others must not get its modes.
            with modes.Using(modes.without_blocks()):
                outcome = self._whole(*instance, *columns, futures=futures)
            if self._is_async:
                batch.host.event_loop.run(outcome, id, functools.partial(_fail, futures))
        except BaseException as error:
            _fail(futures, error)
        finally:
            context.baggage.reset(baggage)
            shared_globals.of_call.reset(bindings)
            fifo_lock.held.reset(turns)

    def _share(self, futures: list[Future[Any]], results: Any) -> None:
        try:
            if isinstance(results, Mapping | Set | str | bytes):
                raise TypeError(f"it returned a {type(results).__name__}; return a list")
            results = [None] * len(futures) if results is None else list(results)
            if len(results) != len(futures):
                raise TypeError(f"it has {len(results)} items")
        except Exception as error:
            name = self._function.__qualname__
            rule = f"{name} is batched, so it must return one result for each of its {len(futures)} calls"
            _fail(futures, RpcError(f"{rule}, but {failures.text_of(error)}."))
            return
        for future, result in zip(futures, results, strict=True):
            future._set(*((None, result) if issubclass(type(result), Exception) else (result, None)))


def batched(max_size: int, max_wait: Seconds) -> Callable[[Callable[..., Any]], Callable[..., Future[Any]]]:
    """Gather concurrent calls to a function or method into one.

    Each parameter but `self` becomes a list with one item for each call. The function returns one result for each, and
    an exception among them is raised in that caller alone. A batch runs when it has `max_size` calls, or `max_wait`
    seconds after its first; with `math.inf` it waits until it is full. A direct call returns a future.
    """
    if not isinstance(max_size, int) or max_size < 1:
        raise ValueError(f"Write @rpc.batched(max_size, max_wait) with a positive max_size, not {max_size!r}.")
    if isinstance(max_wait, int | float) and not max_wait >= 0:
        raise ValueError(f"`max_wait` is seconds, or math.inf to wait for a full batch, not {max_wait!r}.")
    seconds = to_seconds(max_wait, "max_wait") or (NEVER if max_wait else 0.0)  # Here 0 means "do not wait".

    def decorate(function: Callable[..., Any], guard: Guard | None = None) -> Callable[..., Future[Any]]:
        batcher = _Batcher(function, max_size, seconds, guard)

        @functools.wraps(function)
        def add_to_batch(*args: Any, **kwargs: Any) -> Future[Any]:
            return batcher.add(args, kwargs)

        vars(add_to_batch).update({ASYNC_MARK: function, REBATCH: functools.partial(decorate, function)})
        return add_to_batch

    return decorate
