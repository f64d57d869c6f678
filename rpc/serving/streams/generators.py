"""A stream, on the worker that runs its generator.

The call that starts it stays open until the generator has ended and all its items have arrived. So the generator's
exception, the loss of either worker and cancelling all take the way that they take for any call.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import types
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from farcall.rpc import hooks, streams, timing, torch_private
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.codec.decoder import SELF_CONTAINED
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import internal
from farcall.rpc.core.calls.request import Request, this_request
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import ClosedError, RpcError
from farcall.rpc.runtime import activities, fifo_lock, modes
from farcall.rpc.runtime.event_loop import RunningCoroutine
from farcall.rpc.runtime.exits import EndingForkedChild, end_forked_child
from farcall.rpc.runtime.fifo_lock import LockTicket
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Waitable
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.serial import serial_objects
from farcall.rpc.serving.steps import ServingContext
from farcall.rref.handle import RRef

from .item_buffers import RETURN_VALUE, deliver, deliver_batch

log = logging.getLogger("farcall")

_EXHAUSTED = object()
_LARGEST_IN_BATCH = 4096
_MOST_IN_BATCH = 64


class _StreamCall(NamedTuple):
    request: Request
    number: int  # The reader's for the stream.
    prefetch: int
    subject: object  # The value whose method has made the generator, or None.
    ended: Future[None]


class _Producer:
    """Counts the items, and decides when the call ends. Nothing under the lock waits or runs the generator."""

    def __init__(self, call: _StreamCall) -> None:
        self.lock = threading.RLock()
        self.request = call.request
        self.ended = call.ended
        self.key = call.request.peer.uid, call.number
        self._number = call.number
        self._subject = call.subject
        self._agent = current.agent()
        self._serving = hooks.state(ServingContext)
        self._producers = hooks.state(_Producers)
        self._allowed = call.prefetch
        self._sent = 0
        self._undelivered: dict[int, Future[None]] = {}
        self._batch: deque[tuple[int, bytes]] = deque()  # Pickled items that have yet to leave, with their indices.
        self._may_batch = True  # Until an item does not fit, since each such item is pickled twice.
        self._is_flush_due = False
        self._last_sent_at = 0.0
        self._is_stopped = False
        self._is_over = False
        self._context = contextvars.copy_context()
        self._modes = modes.OwnModes(modes.DEFAULT)
        self._errors: dict[int, BaseException] = {}  # By the index of the item that each stands for. The first counts.

    def start(self) -> None:
        self.allow(0)

    def _resume(self) -> None:
        """There may be room for another item, or it has been stopped."""
        raise NotImplementedError

    @hooks.locked
    def allow(self, count: int) -> None:
        self._allowed = max(self._allowed, count)
        self._resume()

    @hooks.locked
    def stop(self, error: BaseException | None = None) -> None:
        if error is not None and not self._is_over:
            self._errors.setdefault(self._sent, error)
        self._is_stopped = True
        self._resume()

    def _send(self, item: object, is_returned: bool = False) -> None:
        """The item is encoded on the generator's CUDA streams, but outside its modes, which must not see that."""
        if self._agent.status.is_forked_child:
            end_forked_child(
                RuntimeError("A forked child cannot yield, because the stream is its parent's. Return or exit.")
            )
        if self._is_stopped:
            return
        now = monotonic()
        is_quick = now - self._last_sent_at < timing.QUICK_FUNCTION
        self._may_batch = self._may_batch and not is_returned and self._add_to_batch(item)
        if not self._may_batch:
            self._flush()
            self._send_alone(item, is_returned)
        elif is_quick and self._sent < self._allowed and len(self._batch) < _MOST_IN_BATCH:
            self._flush_soon()
        else:
            self._flush()
        self._last_sent_at = monotonic()

    def _add_to_batch(self, item: object) -> bool:
        """Returns False if it is large, or needs more than a pickle."""
        terms = self.request.peer.request_terms
        try:
            encoded = self._agent.packer.encode_if_plain(item, terms)
        except Exception:  # The attempt to send it alone says what is wrong.
            return False
        largest = min(_LARGEST_IN_BATCH, terms.max_message_bytes // (2 * _MOST_IN_BATCH))
        if encoded is None or encoded.parts or encoded.size > largest or encoded.data[-1] != SELF_CONTAINED:
            return False
        self._batch.append((self._sent, encoded.data))
        self._sent += 1
        return True

    def _flush_soon(self) -> None:
        """The next item will probably come at once and join the batch. If it does not, a tick sends what there is."""
        if not self._is_flush_due:
            self._is_flush_due = True
            self._serving.later(timing.TICK, self._flush_when_due)

    def _flush_when_due(self) -> None:
        self._is_flush_due = False  # First, so that an item that is added meanwhile is either sent or asks again.
        self._flush()

    @hooks.locked
    def _flush(self) -> None:
        batch = [self._batch.popleft() for _ in range(len(self._batch))]
        if not batch:
            return
        first_index, _ = batch[0]
        arguments = self._number, first_index, [data for _, data in batch]
        try:
            self._follow(first_index, self._agent.caller.start(self.request.peer, deliver_batch, arguments, None, 0))
        except RpcError as error:
            self._errors.setdefault(first_index, failures.bare(error))
            self.stop()

    def _send_alone(self, item: object, is_returned: bool) -> None:
        index = self._sent
        arguments = self._number, RETURN_VALUE if is_returned else index, item
        try:
            with streams.UsingStreams(self._modes.streams):
                delivery = self._agent.caller.start(self.request.peer, deliver, arguments, None, 0)
        except RpcError as error:
            what = "the return value" if is_returned else f"item {index}"
            error.add_note(f"That call carries {what} of a stream, which ends here.")
            raise
        self._sent += 1
        self._follow(index, delivery)

    def _follow(self, index: int, delivery: Future[None]) -> None:
        delivery._is_private = True
        self._undelivered[index] = delivery
        delivery._listen(partial(self._on_delivery, index))

    def _on_delivery(self, index: int) -> None:
        """This runs wherever the reply was read, so whatever needs the lock goes to the pool."""
        outcome = self._undelivered[index]._outcome
        if outcome is not None and outcome.error is not None:
            self._serving.soon(partial(self._on_failed_delivery, index, outcome.error))
            return
        # `_finish` sets its flag and then looks for deliveries, so one of the two sees the other's change.
        del self._undelivered[index]
        if self._is_over:
            self._serving.soon(self._end_if_delivered)

    @hooks.locked
    def _on_failed_delivery(self, index: int, error: BaseException) -> None:
        self._errors.setdefault(index, error)
        del self._undelivered[index]
        self.stop()
        self._end_if_delivered()

    @hooks.locked
    def _finish(self, error: BaseException | None) -> None:
        self._flush()
        if self._is_stopped and isinstance(error, Exception) and not isinstance(error, RpcError):
            log.error("A stream's generator failed after its reader had stopped. %s", failures.summary(error))
        if error is not None:
            self._errors.setdefault(self._sent, error)
        self._is_over = True
        self._subject = None
        self._end_if_delivered()

    @hooks.locked
    def _end_if_delivered(self) -> None:
        if self._is_over and not self._undelivered:
            self._producers.by_key.pop(self.key, None)
            error = self._errors[min(self._errors)] if self._errors else None
            self._errors.clear()
            self.ended._finish(None, error, self._serving.pool)


class _StreamReader(Waitable):
    """Like the callee of a call, the reader may need this worker to serve it before it answers."""

    def is_call(self) -> bool:
        return True

    def describe(self) -> str:
        return "the reader of a stream"


class _PlainProducer(_Producer):
    """A generator holds no thread while it is ahead or its object is busy, since each step or batch is a task."""

    def __init__(self, iterable: Iterable[Any], call: _StreamCall) -> None:
        super().__init__(call)
        with EndingForkedChild():
            self._iterator: Iterator[Any] = self._context.run(iter, iterable)
        self._is_queued = False
        self._next_ticket: Future[LockTicket | None] | None = None  # Set if a thread stays for the next step.

    def _resume(self) -> None:
        if not (self._is_queued or self._is_over) and (self._is_stopped or self._sent < self._allowed):
            self._is_queued = True
            serial_objects.when_granted(self._subject, self._give_to_thread)

    def _give_to_thread(self, ticket: LockTicket | None) -> None:
        pool = self._serving.pool
        if self._next_ticket is None:
            pool.submit(pool.nested, self._run, ticket)
        else:
            self._next_ticket._finish(ticket, None, pool)

    def _run(self, ticket: LockTicket | None) -> None:
        """torch's profiler and some of its guards cannot move, so a generator that has one open keeps its thread."""
        was_profiling = torch_private.is_thread_profiled()
        while self._take_step(ticket):
            has_profiler = torch_private.is_thread_profiled() and not was_profiling
            if not (has_profiler or self._modes.have_guard_on_thread()):
                self._go_on(None)
                return
            next_ticket: Future[LockTicket | None] = Future()
            self._go_on(next_ticket)
            next_ticket._notifier.wait_until(next_ticket.done, on=_StreamReader())
            ticket = next_ticket.value()

    def _may_step_at_once(self) -> bool:
        """A batch is filling, no function waits for a thread, and the object is not @serial."""
        has_room = bool(self._batch) and self._sent < self._allowed
        is_serial = serial_objects.is_serial(self._subject)
        return has_room and not is_serial and not self._serving.pool.has_functions_queued()

    def _take_step(self, ticket: LockTicket | None) -> bool:
        """Returns whether there are more."""
        error = None
        try:
            if self._context.run(serial_objects.run_with_ticket, self._subject, ticket, self._step):
                return True
        except BaseException as raised:
            error = failures.stored(raised, "in a stream")
        self._iterator = iter(())
        self._finish(error)
        return False

    @hooks.locked
    def _go_on(self, next_ticket: Future[LockTicket | None] | None) -> None:
        self._next_ticket = next_ticket
        self._is_queued = False
        self._resume()

    def _step(self) -> bool:
        has_more = False
        with EndingForkedChild():
            try:
                has_more = self._send_batch()
            finally:
                if not has_more and hasattr(self._iterator, "close"):
                    self._modes.step(self._iterator.close)
        return has_more

    def _send_batch(self) -> bool:
        """Returns whether there are more items."""
        while not self._is_stopped and self._send_next():
            if not self._may_step_at_once():
                return True
        return False

    def _send_next(self) -> bool:
        try:
            item = self._modes.step(next, self._iterator)
        except StopIteration as stop:
            returned = stop.value
        else:
            self._send(item)
            return True
        if returned is not None and not self._agent.status.is_forked_child:
            self._send(returned, is_returned=True)
        return False


@types.coroutine
def _await_through(run: Callable[..., Any], awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Await something, and have `run(function, *args)` carry out each stretch of it between two suspensions."""
    steps = _awaiting(awaitable)
    thrown: list[BaseException] = []  # An error's traceback leads to this frame, which must not keep the error.
    while True:
        try:
            future = run(_go_on_with, steps, thrown)
        except StopIteration as stop:
            return stop.value
        try:
            yield future
        except BaseException as error:
            thrown.append(error)


async def _awaiting(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _go_on_with(steps: Coroutine[Any, None, Any], thrown: list[BaseException]) -> Any:
    return steps.throw(thrown.pop()) if thrown else steps.send(None)


class _AsyncProducer(_Producer):
    def __init__(self, iterable: AsyncIterable[Any], call: _StreamCall) -> None:
        super().__init__(call)
        self._coroutine = self._run(iterable)
        self._room: Future[None] = Future()
        self._running: RunningCoroutine | None = None
        self._may_cancel = False  # The task is cancelled only once, and only while the generator runs.

    def start(self) -> None:
        def failed(error: BaseException) -> None:
            is_ours = self._is_stopped and isinstance(error, asyncio.CancelledError)
            self._finish(None if is_ours else failures.stored(error, "in a stream"))

        self._running = self._agent.event_loop.run(self._coroutine, self._finish, failed)

    def _resume(self) -> None:
        self._room._finish(None, None, self._serving.pool)
        task = None if self._running is None else self._running.task
        if self._is_stopped and task is not None:
            task.get_loop().call_soon_threadsafe(self._cancel, task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        if self._may_cancel:
            self._may_cancel = False
            task.cancel()

    async def _run(self, iterable: AsyncIterable[Any]) -> None:
        with EndingForkedChild():
            iterator = aiter(iterable)
        aclose: Any = getattr(iterator, "aclose", None)

        async def step() -> bool:
            with EndingForkedChild():
                item = await self._as_generator(anext(iterator, _EXHAUSTED))
                if item is not _EXHAUSTED:
                    self._send(item)
            return item is not _EXHAUSTED

        async def close() -> None:
            with EndingForkedChild():
                await self._as_generator(aclose())

        try:
            while await self._has_room():
                self._may_cancel = True
                if not await serial_objects.await_with_ticket(self._subject, step):
                    break
                self._may_cancel = False
        finally:
            self._may_cancel = False
            if aclose is not None:
                await serial_objects.await_with_ticket(self._subject, close)

    def _as_generator(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        """Await it in the generator's modes and context. On an object's own thread, each step is in another task."""
        self._context.run(fifo_lock.held.set, fifo_lock.held.get())
        self._context.run(activities.enclosing.set, activities.enclosing.get())
        return _await_through(lambda *call: self._context.run(self._modes.step, *call), awaitable)

    async def _has_room(self) -> bool:
        while True:
            self._room = Future()  # It is set before the look, so that whoever makes room after that finishes it.
            if self._is_stopped or self._sent < self._allowed:
                return not self._is_stopped
            await self._room


class _Producers:
    def __init__(self) -> None:
        self.by_key: dict[tuple[int, int], _Producer] = {}  # By the reader, and its number for the stream.
        self._phases = current.agent().shutdown_phases
        self._phases.at(GATHERED, self._stop_if_ending)

    def start(self, producer: _Producer) -> None:
        self.by_key[producer.key] = producer
        producer.start()
        request = producer.request
        request.when_unwanted(partial(self._stop, producer.key))  # The request must not keep the generator alive.
        if request.peer.lost:
            producer.stop()
        self._stop_if_ending()

    def _stop(self, key: tuple[int, int]) -> None:
        producer = self.by_key.get(key)
        if producer is not None:
            producer.stop()

    def _stop_if_ending(self) -> None:
        if self._phases.phase >= GATHERED:
            for producer in self.by_key.copy().values():
                producer.stop(ClosedError("This stream has ended, since the worker that runs it is shutting down."))


@internal
@async_execution
def produce(made: RRef[Any], subject: RRef[Any] | int, number: int, prefetch: int) -> Future[None]:
    """`subject` is the value whose method makes the generator: its handle, a service's id for it, or 0."""
    agent = current.agent()
    request = this_request()
    ended: Future[None] = Future()
    slot = subject._slot if isinstance(subject, RRef) else agent.references.named(subject)
    context = contextvars.copy_context()

    def begin() -> None:
        try:
            iterable = made.local_value()
            if not isinstance(iterable, AsyncIterable | Iterable):
                raise TypeError(f"A stream needs a generator, but got {type(iterable).__name__}. Use `yield`.")
            shared_globals.of_call.set(made._slot.bindings)
            call = _StreamCall(request, number, prefetch, None if slot is None else slot.value, ended)
            kind: Any = _AsyncProducer if isinstance(iterable, AsyncIterable) else _PlainProducer
            hooks.state(_Producers).start(kind(iterable, call))
        except BaseException as error:
            ended._finish(None, failures.bare(error), agent.executor)

    ended._notifier.causes = (made._slot,)  # So that a method that reads a stream of its own object is seen as a cycle.
    made._slot.when_filled(partial(agent.executor.submit, agent.executor.nested, context.run, begin))
    return ended


@hooks.bookkeeping
def allow(reader: int, number: int, count: int) -> None:
    producer = hooks.state(_Producers).by_key.get((reader, number))
    if producer is not None:
        producer.allow(count)


@hooks.bookkeeping
@async_execution
def until_ended(reader: int, number: int) -> Future[None]:
    over: Future[None] = Future()
    producer = hooks.state(_Producers).by_key.get((reader, number))
    if producer is None:
        over.set_result(None)
    else:
        producer.stop()
        producer.ended._listen(partial(over._finish, None, None, current.agent().executor))
    return over
