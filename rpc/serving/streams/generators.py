"""A stream, on the worker that runs its generator.

The call that starts it stays open until the generator has ended and all its items have arrived. So the generator's
exception, the loss of either worker and cancelling all take the way that they take for any call.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import Any

import torch

from farcall.rpc import hooks, streams
from farcall.rpc.codec import failures, shared_globals
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import unlogged
from farcall.rpc.core.calls.request import WANTED, Request, current_request
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import ClosedError, RpcError
from farcall.rpc.runtime import activities, fifo_lock, modes
from farcall.rpc.runtime.event_loop import Running
from farcall.rpc.runtime.exits import EndingForkedChild, end_forked_child
from farcall.rpc.runtime.fifo_lock import LockTicket
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import Waitable
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.serial import serial_objects
from farcall.rpc.serving.steps import Backstage
from farcall.rref.handle import RRef

from .item_buffers import deliver

RETURN_VALUE = -1  # The place in the reader's inbox of what the generator returns.


class _Producer:
    """Counts the items, and decides when the call ends. Nothing under the lock waits or runs the generator."""

    def __init__(self, request: Request, number: int, prefetch: int, subject: object, ended: Future[None]) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self.request, self.key, self._subject = request, (request.peer.uid, number), subject
        self._caller, self._stage, self._table = agent.caller, hooks.state(Backstage), hooks.state(_Producers)
        self._status, self.ended = agent.status, ended
        self._allowed, self._sent = prefetch, 0
        self._undelivered: dict[int, Future[None]] = {}
        self._is_stopped = self._is_over = False
        self._modes = modes.OwnModes(modes.DEFAULT)
        self._error: tuple[int, BaseException] | None = None  # With the place of the item that it stands for.

    def start(self) -> None:
        raise NotImplementedError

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
            self._note(self._sent, error)
        self._is_stopped = True
        self._resume()

    def _note(self, place: int, error: BaseException) -> None:
        if self._error is None or place < self._error[0]:
            self._error = place, error

    def _send(self, item: object, is_returned: bool = False) -> None:
        """Outside the generator's modes, which must not see how it is encoded, but in the order of its CUDA streams."""
        if self._status.is_forked_child:
            end_forked_child(
                RuntimeError("A forked child cannot yield, because the stream is its parent's. Return or exit.")
            )
        if self._is_stopped:
            return
        place = self._sent
        arguments = self.key[1], RETURN_VALUE if is_returned else place, item
        try:
            with streams.Using(self._modes.streams):
                delivery = self._caller.start(self.request.peer, deliver, arguments, None, 0)
        except RpcError as error:
            what = "the return value" if is_returned else f"item {place}"
            error.add_note(f"That call carries {what} of a stream, which ends here.")
            raise
        self._undelivered[place], self._sent = delivery, place + 1
        delivery._listen(partial(self._stage.soon, partial(self._on_delivery, place)))

    @hooks.locked
    def _on_delivery(self, place: int) -> None:
        if (delivery := self._undelivered.pop(place, None)) is not None and delivery._outcome is not None:
            if (error := delivery._outcome.error) is not None:
                self._note(place, error)
                self.stop()
            self._end_if_delivered()

    @hooks.locked
    def _finish(self, error: BaseException | None) -> None:
        if error is not None:
            self._note(self._sent, error)
        self._is_over, self._subject = True, None
        self._end_if_delivered()

    def _end_if_delivered(self) -> None:
        if self._is_over and not self._undelivered:
            self._table.remove(self)
            self.ended._finish(None, self._error and self._error[1], self._stage.pool)
            self._error = None


class _Reader(Waitable):
    """Like the callee of a call, the reader may need this worker to serve it before it answers."""

    def is_call(self) -> bool:
        return True

    def describe(self) -> str:
        return "the reader of a stream"


class _PlainProducer(_Producer):
    """Each step is a task of its own, so a generator that has run ahead, or waits for its turn, holds no thread."""

    def __init__(self, iterable: Iterable[Any], *common: Any) -> None:
        super().__init__(*common)
        with EndingForkedChild():
            self._iterator, self._context = iter(iterable), contextvars.copy_context()
        self._is_queued = False
        self._kept_thread: Future[LockTicket | None] | None = (
            None  # What a thread that stays for the next step waits for.
        )

    @hooks.locked
    def start(self) -> None:
        self._resume()

    def _resume(self) -> None:
        if not (self._is_queued or self._is_over) and (self._is_stopped or self._sent < self._allowed):
            self._is_queued = True
            serial_objects.when_turn_comes(self._subject, self._give_to_thread)

    def _give_to_thread(self, turn: LockTicket | None) -> None:
        pool = self._stage.pool
        if self._kept_thread is None:
            pool.submit(pool.nested, self._run, turn)
        else:
            self._kept_thread._finish(turn, None, pool)

    def _run(self, turn: LockTicket | None) -> None:
        """torch's profiler and some of its guards cannot move, so a generator that has one open keeps its thread."""
        was_profiling = torch.autograd._profiler_enabled()
        while self._take_step(turn):
            has_profiler = torch.autograd._profiler_enabled() and not was_profiling
            if not (has_profiler or self._modes.have_guard_on_thread()):
                self._go_on(None)
                return
            next_turn: Future[LockTicket | None] = Future()
            self._go_on(next_turn)
            next_turn._notifier.wait_until(next_turn.done, on=_Reader())
            turn = next_turn.value()

    def _take_step(self, turn: LockTicket | None) -> bool:
        """Returns whether there are more."""
        error = None
        try:
            if self._context.run(serial_objects.in_turn, self._subject, turn, self._step):
                return True
        except BaseException as raised:
            error = failures.stored(raised, "in a stream")
        self._iterator = iter(())
        self._finish(error)
        return False

    @hooks.locked
    def _go_on(self, kept_thread: Future[LockTicket | None] | None) -> None:
        self._kept_thread = kept_thread
        self._is_queued = False
        self._resume()

    def _step(self) -> bool:
        has_more = False
        with EndingForkedChild():
            try:
                has_more = not self._is_stopped and self._send_next()
            finally:
                if not has_more and (close := getattr(self._iterator, "close", None)) is not None:
                    self._modes.step(close)
        return has_more

    def _send_next(self) -> bool:
        try:
            item = self._modes.step(next, self._iterator)
        except StopIteration as stop:
            returned = stop.value
        else:
            self._send(item)
            return True
        if returned is not None and not self._status.is_forked_child:
            self._send(returned, is_returned=True)
        return False


class _AwaitedThrough:
    """Awaits something, and has `run(function, *args)` carry out each stretch of it between two suspensions."""

    def __init__(self, awaitable: Awaitable[Any], run: Callable[..., Any]) -> None:
        self._awaitable = awaitable
        self._run = run

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = _awaiting(self._awaitable)
        thrown: list[BaseException] = []  # An error's traceback leads to this frame, which must not keep the error.
        while True:
            try:
                future = self._run(_go_on_with, steps, thrown)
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
    def __init__(self, iterable: AsyncIterable[Any], *common: Any) -> None:
        super().__init__(*common)
        self._iterable: AsyncIterable[Any] | None = iterable
        self._context = contextvars.copy_context()
        self._room: Future[None] = Future()
        self._running: Running | None = None
        self._may_cancel = False  # Only while the generator runs, and only once.

    def start(self) -> None:
        def failed(error: BaseException) -> None:
            is_ours = self._is_stopped and isinstance(error, asyncio.CancelledError)
            self._finish(None if is_ours else failures.stored(error, "in a stream"))

        self._loop = current.agent().event_loop
        self._running = self._loop.run(self._run(), self._finish, failed)

    def _resume(self) -> None:
        self._room._finish(None, None, self._stage.pool)
        if self._is_stopped and (running := self._running) is not None and (task := running.task) is not None:
            task.get_loop().call_soon_threadsafe(self._cancel, task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        if self._may_cancel:
            self._may_cancel = False
            task.cancel()

    async def _run(self) -> None:
        assert self._iterable is not None
        with EndingForkedChild():
            iterator, self._iterable = aiter(self._iterable), None
        aclose: Any = getattr(iterator, "aclose", None)

        async def step() -> bool:
            with EndingForkedChild():
                if (item := await self._as_generator(anext(iterator, self))) is not self:
                    self._send(item)
            return item is not self

        async def close() -> None:
            with EndingForkedChild():
                await self._as_generator(aclose())

        try:
            while await self._has_room():
                self._may_cancel = True
                if not await serial_objects.in_turn_async(self._subject, step):
                    break
                self._may_cancel = False
        finally:
            self._may_cancel = False
            if aclose is not None:
                await serial_objects.in_turn_async(self._subject, close)

    def _as_generator(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        """Await it in the generator's modes and context. On an object's own thread, each step is in another task."""
        self._context.run(fifo_lock.held.set, fifo_lock.held.get())
        self._context.run(activities.enclosing.set, activities.enclosing.get())
        return _AwaitedThrough(awaitable, self._resume_generator)

    def _resume_generator(self, function: Callable[..., Any], *args: object) -> Any:
        return self._context.run(self._modes.step, function, *args)

    async def _has_room(self) -> bool:
        while True:
            self._room = room = Future[None]()
            if self._is_stopped or self._sent < self._allowed:
                return not self._is_stopped
            await room


class _Producers:
    def __init__(self) -> None:
        agent = current.agent()
        self._phases = agent.shutdown_phases
        self._by_reader: dict[int, dict[int, _Producer]] = {}
        self.lock = threading.RLock()
        agent.shutdown_phases.at(GATHERED, self._stop_if_ending)

    def start(self, producer: _Producer) -> None:
        self._add(producer)
        producer.start()
        request = producer.request
        request.on_unwanted = partial(self._stop, *producer.key)
        if request.peer.lost or request.interest != WANTED:
            producer.stop()
        self._stop_if_ending()

    @hooks.locked
    def _add(self, producer: _Producer) -> None:
        self._by_reader.setdefault(producer.key[0], {})[producer.key[1]] = producer

    @hooks.locked
    def remove(self, producer: _Producer) -> None:
        (theirs := self._by_reader.get(producer.key[0], {})).pop(producer.key[1], None)
        if not theirs:
            self._by_reader.pop(producer.key[0], None)

    def find(self, reader: int, number: int) -> _Producer | None:
        return self._by_reader.get(reader, {}).get(number)

    def _stop(self, reader: int, number: int) -> None:
        if (producer := self.find(reader, number)) is not None:
            producer.stop()

    def _stop_if_ending(self) -> None:
        for theirs in list(self._by_reader.values()) if self._phases.phase >= GATHERED else ():
            for producer in list(theirs.values()):
                producer.stop(ClosedError("This stream has ended, since the worker that runs it is shutting down."))


@unlogged
@async_execution
def produce(made: RRef[Any], subject: RRef[Any] | int, number: int, prefetch: int) -> Future[None]:
    """`subject` is the value whose method makes the generator: its handle, a service's id for it, or 0."""
    agent, request, ended = current.agent(), current_request.get(), Future[None]()
    assert request is not None
    slot = subject._slot if isinstance(subject, RRef) else agent.references.named(subject)
    unstarted = [contextvars.copy_context()]

    def begin() -> None:
        try:
            if not isinstance(iterable := made.local_value(), AsyncIterable | Iterable):
                raise TypeError(f"A stream needs a generator, but got {type(iterable).__name__}. Use `yield`.")
            shared_globals.of_call.set(made._slot.bindings)
            kind: Any = _AsyncProducer if isinstance(iterable, AsyncIterable) else _PlainProducer
            hooks.state(_Producers).start(kind(iterable, request, number, prefetch, slot and slot.value, ended))
        except BaseException as error:
            ended._finish(None, failures.bare(error), agent.executor)

    def begin_soon() -> None:
        with contextlib.suppress(IndexError):  # A listener may be called twice.
            agent.executor.submit(agent.executor.nested, unstarted.pop().run, begin)

    ended._notifier.causes = (made._slot,)  # So that a method that reads a stream of its own object is seen as a cycle.
    made._slot.when_filled(begin_soon)
    return ended


def allow(reader: int, number: int, count: int) -> None:
    if (producer := hooks.state(_Producers).find(reader, number)) is not None:
        producer.allow(count)


@hooks.bookkeeping
@async_execution
def until_ended(reader: int, number: int) -> Future[None]:
    over: Future[None] = Future()
    if (producer := hooks.state(_Producers).find(reader, number)) is None:
        over.set_result(None)
    else:
        producer.stop()
        producer.ended._listen(partial(over._finish, None, None, current.agent().executor))
    return over
