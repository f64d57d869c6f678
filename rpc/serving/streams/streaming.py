"""`stream`, and the iterator that it gives."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar, overload

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import ClosedError, RpcError
from farcall.rpc.runtime import waits
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import check_may_wait
from farcall.rpc.serving.steps import ServingContext, to_count
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import DEFAULT_PREFETCH, RRef

from . import generators
from .item_buffers import RETURN_VALUE, ItemBuffer, ItemBuffers

T = TypeVar("T")
_NOT_YET = object()


class _Allowance:
    """Tells a generator how many items it may have made in all. It must not keep its `Stream` alive."""

    def __init__(self, owner: Peer, number: int, buffer: ItemBuffer, prefetch: int) -> None:
        self._agent = current.agent()
        self._owner = owner
        self._number = number
        self._buffer = buffer
        self._prefetch = prefetch
        self._is_due = False

    def post(self) -> None:
        arguments = self._agent.uid, self._number, self._buffer.next_index + self._prefetch
        with contextlib.suppress(RpcError):  # The stream's own call says why it has ended.
            call = self._agent.caller.start(self._owner, generators.allow, arguments, None, 0)
            call._is_private = True

    def post_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            hooks.state(ServingContext).later(timing.TICK, self._post_when_due)

    def _post_when_due(self) -> None:
        self._is_due = False  # First, so that an item that is taken meanwhile is either counted or told later.
        self.post()


class Stream(Generic[T]):
    """The items of a generator on another worker, for `for` and `async for`. `stream` makes one."""

    def __init__(self, made: RRef[Any], subject: RRef[Any] | int, prefetch: int) -> None:
        agent = current.agent()
        self._agent = agent
        self._owner = agent.handles.owner_peer(made)
        self._prefetch = prefetch
        self._number = agent.call_table.new_id()
        self._is_over = False
        self._returned: hooks.Handover[Any] | None = None
        self._buffer = ItemBuffer(f"an item from {self._owner.name!r}")
        self._buffers = hooks.state(ItemBuffers)
        self._allowance = _Allowance(self._owner, self._number, self._buffer, prefetch)
        with hooks.Deferred():
            self._buffers.by_number[self._number] = self._buffer
            weakref.finalize(self, self._buffers.drop, self._number).atexit = False
            arguments = made, subject, self._number, prefetch
            self._buffer.follow(agent.caller.start(self._owner, generators.produce, arguments, None, 0))

    def _take(self, end: type[Exception]) -> Any:
        """The next item, or `_NOT_YET`. If it is interrupted, it takes nothing."""
        # This is read first, since the call ends after all items have arrived, and after `close` has set its flag.
        has_ended = self._buffer.call.done()
        if self._is_over:
            raise end
        item = None
        try:
            with hooks.Deferred():
                item = self._buffer.pop()
            if item is not None:
                if not has_ended:
                    self._allow_more()
                return item.take()
        except BaseException:
            if item is not None:
                self._buffer.put_back(item)
            raise
        if has_ended:
            self._raise_ending(end)
        return _NOT_YET

    def _allow_more(self) -> None:
        """Two messages in each `prefetch` keep a quick generator busy. The rest is told at the next tick."""
        with hooks.Deferred():
            if self._buffer.next_index % max(self._prefetch // 2, 1) == 0 and waits.this_thread().may_wait():
                self._allowance.post()
            else:
                self._allowance.post_soon()

    def _raise_ending(self, end: type[Exception]) -> NoReturn:
        """The stream counts as over only at the last moment, so that Ctrl-C loses neither an error nor a result."""
        self._returned = self._buffer.items.get(RETURN_VALUE, self._returned)
        self._buffers.drop(self._number)
        try:
            self._check_call()
            raise end() if self._returned is None else end(self._returned.take())
        except Exception:
            self._is_over = True
            self._returned = None
            raise

    def _check_call(self) -> None:
        try:
            self._buffer.call.value()
        except RpcError:
            if self._agent.status.closed or self._buffer.is_cut_short:
                raise ClosedError("This stream has ended, since this worker has shut down.") from None
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            item: T = self._take(StopIteration)
            if item is not _NOT_YET:
                return item
            check_may_wait("an item")
            self._buffer.changed.wait_until(self._buffer.is_ready)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            item: T = self._take(StopAsyncIteration)
            if item is not _NOT_YET:
                return item
            await self._until_changed()

    async def _until_changed(self) -> None:
        notifier = self._buffer.changed
        changed: Future[None] = Future()
        changed._notifier.causes = (notifier,)
        listener = partial(changed._finish, None, None, None)
        try:
            notifier.listeners[listener] = None
            if not self._buffer.is_ready():
                await changed
        finally:
            notifier.listeners.pop(listener, None)

    def _stop(self) -> Future[None] | None:
        """Returns a short wait for the generator's `finally`, if that has yet to run."""
        was_running = not self._buffer.call.done()
        self._is_over = True
        self._buffers.drop(self._number)
        if not was_running or self._agent.status.closed:
            return None
        arguments = self._agent.uid, self._number
        return self._agent.caller.start(self._owner, generators.until_ended, arguments, None, timing.CLOSING_STREAM)

    def close(self) -> None:
        """Stop the generator, which runs its `finally`. Dropping the iterator does the same."""
        ending = self._stop()
        thread = waits.this_thread()
        if ending is not None and thread.may_wait() and not thread.runs_event_loop:
            with contextlib.suppress(RpcError):
                ending.wait()

    async def aclose(self) -> None:
        ending = self._stop()
        if ending is not None:
            with contextlib.suppress(RpcError):
                await ending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("Can not pickle a stream. Open it on the worker that reads it, or use rpc.Queue")


def checked_prefetch(prefetch: int) -> int:
    return to_count(prefetch, "`prefetch` is how many items the generator may run ahead, at least 1, not {!r}.", 1)


@overload
def stream(
    to: str | int | WorkerInfo,
    func: Callable[..., Iterable[T] | AsyncIterable[T]],
    args: Any = None,
    kwargs: Any = None,
    *,
    prefetch: int = DEFAULT_PREFETCH,
) -> Stream[T]: ...
@overload
def stream(
    to: str | int | WorkerInfo, func: str, args: Any = None, kwargs: Any = None, *, prefetch: int = DEFAULT_PREFETCH
) -> Stream[Any]: ...
def stream(
    to: str | int | WorkerInfo, func: Any, args: Any = None, kwargs: Any = None, *, prefetch: int = DEFAULT_PREFETCH
) -> Stream[Any]:
    """Run a generator, plain or async, on a worker, at most `prefetch` items ahead of whoever iterates here."""
    prefetch = checked_prefetch(prefetch)
    return Stream(current.agent().caller.call("remote", to, func, args, kwargs, 0), 0, prefetch)


def stream_method(handle: RRef[Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any], prefetch: int) -> Any:
    prefetch = checked_prefetch(prefetch)
    return Stream(handle._runtime.call_method(handle, "remote", name, args, kwargs, 0), handle, prefetch)
