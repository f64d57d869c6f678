"""The thread of an object whose class is `@serial(own_thread=True)`. It ends with the object."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

import torch

from farcall.backends.locks import locked
from farcall.rpc import streams
from farcall.rpc.runtime import activities, modes
from farcall.rpc.runtime.event_loop import run_until_interrupted
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.runtime.tasks import new_loop
from farcall.rpc.runtime.threads import start_thread
from farcall.rpc.runtime.waits import Notifier, ThreadState, this_thread
from farcall.rpc.serving.destructors import post_awaited
from farcall.rpc.serving.steps import check_may_wait

from . import serial_state

log = logging.getLogger("farcall")

Outcome = tuple[Any, BaseException | None]


class _Job:
    """It runs with its caller's context variables, torch modes and CUDA streams."""

    def __init__(self, function: Callable[[], Any], on_end: Callable[[], object]) -> None:
        self._function, self._on_end = function, on_end
        self._context, self._modes, self._streams = contextvars.copy_context(), modes.current(), streams.current()
        self.outcome: list[Outcome] = []

    def __call__(self) -> None:
        torch.init_num_threads()
        try:
            with modes.Using(self._modes), streams.Using(self._streams), EndingForkedChild():
                self.outcome.append((self._context.run(self._function), None))
        except BaseException as error:
            self.outcome.append((None, error))
        self._on_end()


def _result_of(outcome: list[Outcome]) -> Any:
    result, error = outcome.pop()
    try:
        if error is not None:
            raise error
        return result
    finally:
        del error  # Or this frame and the exception would keep each other, and the object, alive.


def _take(only: list[Any]) -> Any:
    """The item for one caller, whatever their threads, and None for the rest."""
    with contextlib.suppress(IndexError):
        return only.pop()
    return None


def _open_loop(thread_modes: modes.ThreadModes) -> asyncio.AbstractEventLoop:
    loop = new_loop(thread_modes)
    asyncio.set_event_loop(loop)
    return loop


def _serve(
    claim: threading.Lock,
    jobs: SimpleQueue[Callable[[], object] | None],
    strand: ThreadState,
    loop: asyncio.Runner,
    loop_modes: modes.ThreadModes,
) -> None:
    if not claim.acquire(blocking=False):
        return
    strand.attach()
    try:
        while (job := jobs.get()) is not None:
            job()
            del job
    finally:
        with loop_modes:  # Closing runs the loop once more, to cancel its tasks.
            loop.close()


class OwnThread:
    def __init__(self, name: str) -> None:
        self._name, self._pid = name, os.getpid()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._strand = ThreadState()
        self._loop_modes = modes.ThreadModes()
        self._loop = asyncio.Runner(loop_factory=partial(_open_loop, self._loop_modes))
        self.lock = threading.RLock()  # So that no job is queued behind a start that then fails.
        self._is_started = False
        self._claim = threading.Lock()  # A start that Ctrl-C cut short is made again, and only one thread may serve.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def is_current(self) -> bool:
        """A forked child has only the thread that forked, so that must do."""
        return this_thread() is self._strand or os.getpid() != self._pid

    def post(self, function: Callable[[], object]) -> None:
        self._start()
        self._jobs.put(function)

    @locked
    def _start(self) -> None:
        if self._is_started:
            return
        serve = partial(_serve, self._claim, self._jobs, self._strand, self._loop, self._loop_modes)
        start_thread(threading.Thread(target=serve, name=f"farcall-{self._name}", daemon=True))
        self._is_started = True

    def run(self, function: Callable[[], Any]) -> Any:
        if self.is_current():
            return function()
        check_may_wait(f"the thread of a {self._name}")
        ended = Notifier(f"the thread of a {self._name}", (activities.OnThread(self._strand, monotonic()),))
        self.post(job := _Job(function, ended.notify))
        ended.wait_until(lambda: job.outcome)
        return _result_of(job.outcome)

    async def run_async(self, make: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """The thread has an event loop for this, which runs only meanwhile."""
        if self.is_current():
            return await make()
        outer, ended = asyncio.get_running_loop(), asyncio.Event()
        tasks: list[Any] = []
        unstarted = [make]  # The thread takes it to run it, unless a cancellation has taken it first.
        outcome: list[Outcome] = []  # Not left to the task, which would keep an error that keeps the task.

        async def supervised() -> None:
            tasks.append(asyncio.current_task())
            if (start := _take(unstarted)) is not None:
                try:
                    with EndingForkedChild():
                        outcome.append((await start(), None))
                except BaseException as error:
                    outcome.append((None, error))

        def wake() -> None:
            with contextlib.suppress(RuntimeError):
                outer.call_soon_threadsafe(ended.set)

        self.post(job := _Job(lambda: self._run_to_its_end(supervised()), wake))
        while not job.outcome:
            try:
                await ended.wait()
            except asyncio.CancelledError:
                if _take(unstarted) is not None:
                    raise
                tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
        return _result_of(outcome or job.outcome)

    def _run_to_its_end(self, coroutine: Coroutine[Any, Any, None]) -> None:
        loop = self._loop.get_loop()
        task = loop.create_task(coroutine)  # It begins in the caller's modes, and the loop runs in the default ones.
        task.add_done_callback(lambda _: loop.stop())
        with self._loop_modes:
            while not task.done():
                run_until_interrupted(loop)
        task.result()


def thread_of(instance: object) -> OwnThread:
    state = serial_state.state_of(instance)
    if state.thread is None:
        made = OwnThread(type(instance).__name__)
        state.thread = state.thread or made  # With no call in it, this line lets only one thread win.
    thread: OwnThread = state.thread
    return thread


def run(instance: object, function: Callable[[], Any]) -> Any:
    return thread_of(instance).run(function)


def finalize(instance: object, destructor: Callable[[], object]) -> None:
    """A destructor can strike anywhere, so it must not wait."""
    thread = thread_of(instance)
    if sys.is_finalizing() or thread.is_current():  # No other thread runs while Python clears its modules.
        destructor()
    else:
        post_awaited(thread.post, partial(_guarded, destructor, type(instance).__name__))


def _guarded(destructor: Callable[[], object], class_name: str) -> None:
    try:
        destructor()
    except BaseException:
        log.exception("The __del__ method of a %s failed.", class_name)
