"""`stream`, and the iterator that it gives."""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar, overload

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.errors import ClosedError, RpcError
from farcall.rpc.protocol.notes import Notify
from farcall.rpc.runtime import waits
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import check_may_wait
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import DEFAULT_PREFETCH, RRef

from . import generators
from .item_buffers import ItemBuffer, ItemBuffers

T = TypeVar("T")


class Stream(Generic[T]):
    """The items of a generator on another worker, for `for` and `async for`. `stream` makes one."""

    def __init__(self, made: RRef[Any], subject: RRef[Any] | int, prefetch: int) -> None:
        agent = current.agent()
        self._control_plane, self._timer, self._caller, self._status = (
            agent.control_plane,
            agent.timer,
            agent.caller,
            agent.status,
        )
        self._owner, self._me, self._prefetch = agent.handles.owner_peer(made), agent.uid, prefetch
        self._number, self._taken, self._is_over = agent.call_table.new_id(), 0, False
        self._inboxes = inboxes = hooks.state(ItemBuffers)
        self._returned: hooks.Handover[Any] | None = None
        self._inbox = inbox = inboxes.by_number[self._number] = ItemBuffer(
            f"an item from {self._owner.name!r}", Future()
        )
        self._drop = weakref.finalize(self, inboxes.drop, self._number)
        self._drop.atexit = False
        inbox.call = agent.caller.start(
            self._owner, generators.produce, (made, subject, self._number, prefetch), None, 0
        )
        inbox.changed.causes = (inbox.call._notifier,)
        inbox.call._listen(inbox.changed.notify)

    def _is_ready(self) -> bool:
        return self._taken in self._inbox.items or self._inbox.call.done()

    def _take(self, end: type[Exception]) -> list[T]:
        """Nothing if the next item has yet to come, or if another thread was quicker.

        Ctrl-C strikes, and threads switch, only at a call or a loop. There is none between the taking of the item
        and the return from `__next__`, so an interrupted call takes nothing. Leaving a lock would be such a call.
        """
        has_ended = self._inbox.call.done()  # Read first, since that comes after all the items.
        items = self._inbox.items
        place = self._taken
        arrived = items.get(place)
        if self._is_over:
            raise end
        if arrived is None:
            if has_ended and self._taken == place:
                self._raise_ending(end)
            return []
        if not has_ended:
            self._allow(place + 1 + self._prefetch)
        taken = [arrived.take()]
        if place not in items:
            return []
        del items[place]
        self._taken = place + 1
        return taken

    def _allow(self, count: int) -> None:
        """Let the generator make this many items in all. Twice does no harm."""
        allowance = generators.allow, (self._me, self._number, count)
        self._control_plane.post(self._owner.uid, Notify(pickle.dumps(allowance)))
        if len(self._inbox.items) <= self._prefetch // 2 + 1:  # Else the next tick is soon enough.
            self._timer.wake()

    def _raise_ending(self, end: type[Exception]) -> NoReturn:
        """The stream counts as over only at the last moment, so that Ctrl-C loses neither an error nor a result."""
        if (returned := self._inbox.items.get(generators.RETURN_VALUE)) is not None:
            self._returned = returned
        self._inboxes.drop(self._number)
        try:
            self._check_call()
            raise end() if self._returned is None else end(self._returned.take())
        except Exception:
            self._is_over = True
            self._returned = None
            raise

    def _check_call(self) -> None:
        try:
            self._inbox.call.value()
        except RpcError:
            if self._status.closed or self._inbox.is_cut_short:
                raise ClosedError("This stream has ended, since this worker has shut down.") from None
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not (taken := self._take(StopIteration)):
            check_may_wait("an item")
            self._inbox.changed.wait_until(self._is_ready)
        return taken[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not (taken := self._take(StopAsyncIteration)):
            changed: Future[None] = Future()
            changed._notifier.causes, listeners = (self._inbox.changed,), self._inbox.changed.listeners
            listeners[listener := partial(changed._finish, None, None, None)] = None
            try:
                if not self._is_ready():
                    await changed
            finally:
                listeners.pop(listener, None)
        return taken[0]

    def _stop(self) -> Future[None] | None:
        """Returns a short wait for the generator's `finally`, if that has yet to run."""
        was_running, self._is_over = not self._inbox.call.done(), True
        self._drop()
        if not was_running or self._status.closed:
            return None
        return self._caller.start(
            self._owner, generators.until_ended, (self._me, self._number), None, timing.CLOSING_STREAM
        )

    def close(self) -> None:
        """Stop the generator, which runs its `finally`. Dropping the iterator does the same."""
        strand = waits.this_thread()
        if (ending := self._stop()) is not None and strand.may_wait() and not strand.runs_event_loop:
            with contextlib.suppress(RpcError):
                ending.wait()

    async def aclose(self) -> None:
        if (ending := self._stop()) is not None:
            with contextlib.suppress(RpcError):
                await ending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("Can not pickle a stream. Open it on the worker that reads it, or use rpc.Queue")


def checked_prefetch(prefetch: int) -> int:
    if not isinstance(prefetch, int) or prefetch < 1:
        raise ValueError(f"`prefetch` is how many items the generator may run ahead, at least 1, not {prefetch!r}.")
    return prefetch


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
    checked_prefetch(prefetch)
    return Stream(current.agent().caller.call("remote", to, func, args, kwargs, 0), 0, prefetch)


def stream_method(handle: RRef[Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any], prefetch: int) -> Any:
    checked_prefetch(prefetch)
    return Stream(handle._home.call_method(handle, "remote", name, args, kwargs, 0), handle, prefetch)
