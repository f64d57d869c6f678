"""`@batched`: concurrent calls become one."""

from __future__ import annotations

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from farcall.backends import interrupts
from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc import hooks, streams
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.codec.shared_globals import Binding
from farcall.rpc.core import current
from farcall.rpc.core.calls.invoker import ASYNC_MARK
from farcall.rpc.core.calls.request import DISMISSED, Request, served_request
from farcall.rpc.errors import RpcError
from farcall.rpc.options import Seconds, to_seconds
from farcall.rpc.runtime import context, fifo_lock, modes
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.timing import NEVER

from .serial.serial_objects import REBATCH
from .steps import to_count

Guard = Callable[[Callable[..., Any]], Callable[..., Any]]


class _BatchKey(NamedTuple):
    """Calls share a batch if they agree in these."""

    batcher: _Batcher
    instance_id: int  # The batch keeps the instance alive.
    baggage: context.Baggage | None  # Calls from two autograd contexts cannot share a graph.
    bindings: frozenset[Binding]  # The globals of a notebook that the calls see.


class _Row(NamedTuple):
    arguments: tuple[Any, ...]
    future: Future[Any]
    request: Request | None
    marks: streams.Marks | None

    def is_wanted(self) -> bool:
        return self.request is None or self.request.interest != DISMISSED


@dataclass
class _CallBatch:
    key: _BatchKey
    instance: tuple[Any, ...]  # Empty for a plain function.
    bindings: shared_globals.Bindings | None
    rows: list[_Row] = field(default_factory=list)
    timer: Scheduled | None = None


class _OpenBatches:
    """The batches that wait on one agent, which fail when it shuts down."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._agent = current.agent()
        self._by_key: dict[_BatchKey, _CallBatch] = {}

    @hooks.locked
    def join(self, key: _BatchKey, instance: tuple[Any, ...], row: _Row) -> _CallBatch | None:
        """Returns the batch if the row has filled it."""
        batcher = key.batcher
        batch = self._by_key.get(key)
        if batch is None:
            batch = _CallBatch(key, instance, shared_globals.of_call.get())
            self._by_key[key] = batch
        batch.rows.append(row)
        if len(batch.rows) == batcher.max_size and batcher.max_wait == NEVER:  # Such a batch is never run short.
            batch.rows = [each for each in batch.rows if each.is_wanted()]
        if len(batch.rows) == batcher.max_size:
            return self._by_key.pop(key)
        if batch.timer is None and batcher.max_wait != NEVER:
            pool = self._agent.executor
            expire = functools.partial(pool.submit, pool.nested, self._expire, batch)
            batch.timer = self._agent.timer.later(batcher.max_wait, expire)
        return None

    def _expire(self, batch: _CallBatch) -> None:
        with self.lock:
            if self._by_key.get(batch.key) is not batch:  # It has filled meanwhile.
                return
            del self._by_key[batch.key]
        contextvars.copy_context().run(batch.key.batcher.run, batch)

    def close(self) -> None:
        for batch in self._by_key.copy().values():
            _fail([row.future for row in batch.rows], RpcError("This worker shut down before the batch ran."))


def _fail(futures: list[Future[Any]], error: BaseException) -> None:
    stored = failures.stored(error, f"in a batch of {len(futures)}")
    for future in futures:
        future._finish(None, stored, None)


class _Batcher:
    """`guard` wraps the running of a batch together with the sending of its results."""

    def __init__(self, function: Callable[..., Any], max_size: int, max_wait: float, guard: Guard | None) -> None:
        self._function = function
        self.max_size = max_size
        self.max_wait = max_wait
        self._guard = guard
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters):
            raise TypeError(f"@rpc.batched needs plain parameters, and {function.__qualname__} has * or **.")
        self._arity = len(parameters)
        self._bound = int(bool(parameters) and parameters[0].name in ("self", "cls"))
        if guard is not None and not self._bound:
            raise TypeError(f"Name the first parameter of the batched method {function.__qualname__} `self`.")

        def run_and_share(*args: Any, futures: list[Future[Any]]) -> None:
            with EndingForkedChild():
                results = function(*args)
            self._share(futures, results)

        async def await_and_share(*args: Any, futures: list[Future[Any]]) -> None:
            with EndingForkedChild():
                results = await function(*args)
            self._share(futures, results)

        self._is_async = inspect.iscoroutinefunction(function)
        whole: Callable[..., Any] = await_and_share if self._is_async else run_and_share
        whole.__qualname__ = function.__qualname__
        self._whole = whole if guard is None else guard(whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batcher, (self._function, self.max_size, self.max_wait, self._guard)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if kwargs or len(args) != self._arity:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        # A batch with no time limit takes calls whatever globals they see, or it might never fill.
        bindings = shared_globals.of_call.get() if self.max_wait != NEVER else None
        instance_id = id(args[0]) if self._bound else 0
        key = _BatchKey(self, instance_id, context.baggage.get(), frozenset(bindings.values() if bindings else ()))
        row = _Row(args[self._bound :], Future(), served_request(), streams.mark())
        row.future._notifier.what = f"a batch of {self._function.__qualname__}"
        with Deferred():
            full = hooks.state(_OpenBatches).join(key, args[: self._bound], row)
            if full is not None:
                contextvars.copy_context().run(self.run, full)
        return row.future

    def run(self, batch: _CallBatch) -> None:
        """This sets context variables, so it needs a context of its own."""
        if batch.timer is not None:
            batch.timer.cancel()
        rows = [row for row in batch.rows if row.is_wanted()]
        if not rows:
            return
        futures = [row.future for row in rows]
        columns = [list(column) for column in zip(*(row.arguments for row in rows), strict=True)]
        context.baggage.set(batch.key.baggage)
        shared_globals.of_call.set(batch.bindings)
        if self._is_async:  # The coroutine outlives the last caller's ticket for a @serial object.
            fifo_lock.held.set(())
        try:
            for row in rows:
                if row.marks is not None:
                    row.marks.follow(row.arguments)
            # The last caller's thread runs the batch, but the others must not get its modes.
            with modes.UsingModes(modes.without_blocks()), Allowed():
                outcome = self._whole(*batch.instance, *columns, futures=futures)
            if self._is_async:
                current.agent().event_loop.run(outcome, lambda _: None, functools.partial(_fail, futures))
        except BaseException as error:
            _fail(futures, error)
            interrupts.pass_on(error)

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
            if issubclass(type(result), Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


def batched(max_size: int, max_wait: Seconds) -> Callable[[Callable[..., Any]], Callable[..., Future[Any]]]:
    """Gather concurrent calls to a function or method into one.

    Each parameter but `self` becomes a list with one item for each call. The function returns one result for each, and
    an exception among them is raised in that caller alone. A batch runs when it has `max_size` calls, or `max_wait`
    seconds after its first; with `math.inf` it waits until it is full. A direct call returns a future.

    Without `@serial`, two batches can run at once. Calls from different autograd contexts go in different batches, and
    `current_call()` means nothing in a batch.
    """
    max_size = to_count(max_size, "Write @rpc.batched(max_size, max_wait) with a positive max_size, not {!r}.", least=1)
    if isinstance(max_wait, int | float) and not max_wait >= 0:
        raise ValueError(f"`max_wait` is seconds, or math.inf to wait for a full batch, not {max_wait!r}.")
    seconds = to_seconds(max_wait, "max_wait")
    if max_wait and not seconds:  # `to_seconds` gives 0 for no limit, but here 0 means "do not wait".
        seconds = NEVER

    def decorate(function: Callable[..., Any], guard: Guard | None = None) -> Callable[..., Future[Any]]:
        batcher = _Batcher(function, max_size, seconds, guard)

        @functools.wraps(function)
        def add_to_batch(*args: Any, **kwargs: Any) -> Future[Any]:
            return batcher.add(args, kwargs)

        vars(add_to_batch).update({ASYNC_MARK: function, REBATCH: functools.partial(decorate, function)})
        return add_to_batch

    return decorate
