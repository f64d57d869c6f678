"""The thread of an object whose class is `@serial(own_thread=True)`. It ends with the object."""

from __future__ import annotations

import asyncio
import atexit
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

from farcall.backends import forks
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.backends.locks import locked
from farcall.rpc import streams
from farcall.rpc.runtime import activities, modes
from farcall.rpc.runtime.event_loop import run_until_interrupted
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.outcome import Outcome
from farcall.rpc.runtime.tasks import new_loop
from farcall.rpc.runtime.threads import start_thread
from farcall.rpc.runtime.waits import Notifier, ThreadState, check_may_wait, state_lock, this_thread

from . import serial_state

log = logging.getLogger("farcall")

_unfinished_destructors: set[threading.Event] = set()
forks.in_child.append(_unfinished_destructors.clear)


class _OwnThreadJob:
    """It runs with its caller's context variables, torch modes and CUDA streams."""

    def __init__(self, function: Callable[[], Any], on_end: Callable[[], object]) -> None:
        self._function = function
        self._on_end = on_end
        self._context = contextvars.copy_context()
        self._modes = modes.current()
        self._streams = streams.current()
        self.outcome: Outcome | None = None

    def __call__(self) -> None:
        torch.init_num_threads()
        try:
            with modes.UsingModes(self._modes), streams.UsingStreams(self._streams), EndingForkedChild():
                self.outcome = Outcome(self._context.run(self._function))
        except BaseException as error:
            self.outcome = Outcome(None, error)
        self._on_end()


class _AsyncMethod:
    """One call of an `async def` method. The object's thread claims it to run it, or the caller to cancel it."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._unclaimed = [start]
        self.activity = activities.InTask()
        self.outcome: Outcome | None = None  # The task would keep an error, whose traceback would keep the task.

    def claim(self) -> Callable[[], Coroutine[Any, Any, Any]] | None:
        with CriticalSection(state_lock):
            return self._unclaimed.pop() if self._unclaimed else None

    async def run(self) -> None:
        self.activity.begin()
        start = self.claim()
        try:
            if start is not None:
                with EndingForkedChild():
                    self.outcome = Outcome(await start())
        except BaseException as error:
            self.outcome = Outcome(None, error)
        self.activity.task = None


def _result_of(outcome: Outcome | None) -> Any:
    assert outcome is not None
    if outcome.error is not None:
        raise outcome.take_error()
    return outcome.result


def _open_loop(thread_modes: modes.ThreadModes) -> asyncio.AbstractEventLoop:
    loop = new_loop(thread_modes)
    asyncio.set_event_loop(loop)
    return loop


def _serve(
    jobs: SimpleQueue[Callable[[], object] | None],
    state: ThreadState,
    loop: asyncio.Runner,
    loop_modes: modes.ThreadModes,
) -> None:
    """This is no method, since the thread must not keep its `OwnThread` alive."""
    state.attach()
    for job in iter(jobs.get, None):
        job()
        del job  # It would keep the object alive.
    with loop_modes:  # Closing runs the loop once more, to cancel its tasks.
        loop.close()


class OwnThread:
    def __init__(self, name: str) -> None:
        self._name = name
        self._pid = os.getpid()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._state = ThreadState()
        self._loop_modes = modes.ThreadModes()
        self._loop = asyncio.Runner(loop_factory=partial(_open_loop, self._loop_modes))
        self.lock = threading.RLock()  # So that no job is queued behind a start that then fails.
        self._is_started = False
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def is_current(self) -> bool:
        """A forked child has only the thread that forked, so there that one stands in."""
        return this_thread() is self._state or os.getpid() != self._pid

    @locked
    def post(self, function: Callable[[], object]) -> None:
        if not self._is_started:
            serve = partial(_serve, self._jobs, self._state, self._loop, self._loop_modes)
            start_thread(threading.Thread(target=serve, name=f"farcall-{self._name}", daemon=True))
            self._is_started = True
        self._jobs.put(function)

    def run(self, function: Callable[[], Any]) -> Any:
        if self.is_current():
            return function()
        what = f"the thread of a {self._name}"
        check_may_wait(what)
        ended = Notifier(what, (activities.OnThread(self._state, monotonic()),))
        with Deferred():  # Reading the caller's modes disturbs them for a moment.
            job = _OwnThreadJob(function, ended.notify)
            self.post(job)
        ended.wait_until(lambda: job.outcome)
        return _result_of(job.outcome)

    async def run_async(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """The thread has an event loop for this, which runs only meanwhile."""
        if self.is_current():
            return await start()
        method = _AsyncMethod(start)
        ended: Future[None] = Future()
        ended._notifier.causes = (method.activity,)
        job = _OwnThreadJob(partial(self._run_to_its_end, method), partial(ended.set_result, None))
        self.post(job)
        while not ended.done():
            try:
                await ended
            except asyncio.CancelledError:
                if method.claim() is not None:
                    raise
                task = method.activity.task
                if task is not None:
                    task.get_loop().call_soon_threadsafe(task.cancel)
        return _result_of(method.outcome or job.outcome)

    def _run_to_its_end(self, method: _AsyncMethod) -> None:
        loop = self._loop.get_loop()
        task = loop.create_task(method.run())  # It begins in the caller's modes, and the loop runs in the default ones.
        task.add_done_callback(lambda _: loop.stop())
        with self._loop_modes:
            while not task.done():
                run_until_interrupted(loop)
        task.result()


def thread_of(instance: object) -> OwnThread:
    state = serial_state.state_of(instance)
    if state.thread is None:
        made = OwnThread(type(instance).__name__)
        with CriticalSection(state_lock):
            if state.thread is None:
                state.thread = made
    thread: OwnThread = state.thread
    return thread


def finalize(instance: object, destructor: Callable[[], object]) -> None:
    """A destructor can run anywhere, so this must not wait for the thread."""
    thread = thread_of(instance)
    if sys.is_finalizing() or thread.is_current():  # No other thread runs while Python clears its modules.
        destructor()
        return
    finished = threading.Event()
    _unfinished_destructors.add(finished)
    try:
        thread.post(partial(_run_destructor, destructor, type(instance).__name__))
        thread.post(partial(_report_end, finished))  # A job of its own, so that the object's attributes go first.
    except BaseException:
        _unfinished_destructors.discard(finished)
        raise


def _run_destructor(destructor: Callable[[], object], class_name: str) -> None:
    try:
        destructor()
    except BaseException:
        log.exception("The __del__ method of a %s failed.", class_name)


def _report_end(finished: threading.Event) -> None:
    _unfinished_destructors.discard(finished)
    finished.set()


@atexit.register
def _wait_for_destructors() -> None:
    """They run on daemon threads, and the process must not end in the middle of one."""
    while _unfinished_destructors:  # One destructor may free the next object.
        for finished in _unfinished_destructors.copy():
            finished.wait()
