"""`@batched`: concurrent calls become one."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from . import context, current, failures
from .agent import Agent
from .callee import ASYNC_MARK
from .errors import RpcError
from .futures import Future
from .options import Seconds, to_seconds


class _Batch:
    def __init__(self, agent: Agent, instance: tuple[Any, ...]) -> None:
        self.agent, self.instance = agent, instance
        self.rows: list[tuple[Any, ...]] = []
        self.futures: list[Future[Any]] = []


class _Batcher:
    def __init__(self, function: Callable[..., Any], max_size: int, max_wait: float) -> None:
        self._function, self._max_size, self._max_wait = function, max_size, max_wait
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters):
            raise TypeError(f"@rpc.batched needs plain parameters, and {function.__qualname__} has * or **.")
        self._arity = len(parameters)
        self._bound = int(bool(parameters) and parameters[0].name in ("self", "cls"))
        self._lock = threading.Lock()
        self._open: dict[int, _Batch] = {}  # By the instance's id, which the batch keeps alive.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batcher, (self._function, self._max_size, self._max_wait)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if kwargs or len(args) != self._arity:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        agent = current.agent()
        key = id(args[0]) if self._bound else 0
        future: Future[Any] = Future()
        with self._lock:
            if (batch := self._open.get(key)) is None or batch.agent is not agent:
                batch = self._open[key] = _Batch(agent, args[: self._bound])
            batch.rows.append(args[self._bound :])
            batch.futures.append(future)
            size = len(batch.rows)
            if size == self._max_size:
                del self._open[key]
        if size == self._max_size:
            self._run(batch)
        elif size == 1:
            agent.clock.later(self._max_wait, functools.partial(self._expire, key, batch))
        return future

    def _expire(self, key: int, batch: _Batch) -> None:
        with self._lock:
            if self._open.get(key) is not batch:
                return
            del self._open[key]
        batch.agent.executor.submit(batch.agent.executor.nested, self._run, batch)

    def _run(self, batch: _Batch) -> None:
        # The timer still holds the batch, and must not keep the arguments.
        instance, rows, futures = batch.instance, batch.rows, batch.futures
        batch.instance, batch.rows, batch.futures = (), [], []
        # The batch belongs to no single caller's autograd context.
        token = context.baggage.set(None)
        try:
            results = self._function(*instance, *map(list, zip(*rows, strict=True)))
            if inspect.iscoroutine(results):
                share, fail = functools.partial(self._share, futures), functools.partial(self._fail, futures)
                batch.agent.event_loop.run(results, share, fail)
                return
        except BaseException as error:
            self._fail(futures, error)
            return
        finally:
            context.baggage.reset(token)
        self._share(futures, results)

    def _share(self, futures: list[Future[Any]], results: Any) -> None:
        try:
            results = [None] * len(futures) if results is None else list(results)
            if len(results) != len(futures):
                raise TypeError(f"it has {len(results)} items")
        except Exception as error:
            name = self._function.__qualname__
            text = f"{name} is batched, so it must return one result for each of its {len(futures)} calls, but {error}."
            self._fail(futures, RpcError(text))
            return
        for future, result in zip(futures, results, strict=True):
            future._set(*((None, result) if isinstance(result, Exception) else (result, None)))

    @staticmethod
    def _fail(futures: list[Future[Any]], error: BaseException) -> None:
        stored = failures.stored(error, f"in a batch of {len(futures)}")
        for future in futures:
            future.set_exception(stored)


def batched(max_size: int, max_wait: Seconds) -> Callable[[Callable[..., Any]], Callable[..., Future[Any]]]:
    """Gather concurrent calls to a function or method into one.

    Each parameter but `self` becomes a list with one item for each call. The function returns one result for each, and
    an exception among them is raised in that caller alone. A batch runs when it has `max_size` calls, or `max_wait`
    seconds after its first. A direct call returns a future.
    """
    if not isinstance(max_size, int) or max_size < 1:
        raise ValueError(f"Write @rpc.batched(max_size, max_wait) with a positive max_size, not {max_size!r}.")
    seconds = to_seconds(max_wait, "max_wait")

    def decorate(function: Callable[..., Any]) -> Callable[..., Future[Any]]:
        batcher = _Batcher(function, max_size, seconds)

        @functools.wraps(function)
        def add_to_batch(*args: Any, **kwargs: Any) -> Future[Any]:
            return batcher.add(args, kwargs)

        vars(add_to_batch).update({ASYNC_MARK: function, "_farcall_rebatch": lambda wrap: decorate(wrap(function))})
        return add_to_batch

    return decorate
