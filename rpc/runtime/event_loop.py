"""The asyncio loop on which `async def` handlers run. Its thread starts with the first of them."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from farcall.backends.interrupts import CriticalSection
from farcall.backends.locks import locked
from farcall.rpc import streams, timing

from . import modes
from .activities import InTask, enclosing
from .exits import EndingForkedChild
from .tasks import new_loop
from .threads import start_thread
from .waits import this_thread


def run_until_interrupted(loop: asyncio.AbstractEventLoop) -> None:
    """A task that a function started may raise SystemExit. That ends a forked child, and must not end a worker."""
    with contextlib.suppress(SystemExit, KeyboardInterrupt), EndingForkedChild():
        loop.run_forever()


class RunningCoroutine(InTask):
    """A coroutine that was given to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> None:
        super().__init__()
        self._loop = loop
        self.coroutine = coroutine

    def stop(self) -> None:
        """Cancel it two iterations of the loop later, when its task has begun and will see the cancellation."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._loop.call_soon, self._cancel)

    def _cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()


class EventLoop:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._modes = modes.ThreadModes()
        self._unfinished: set[RunningCoroutine] = set()  # Keeps alive their tasks, which the loop holds weakly.
        self._closed = False
        self._stopping = False

    @locked
    def run(
        self,
        coroutine: Coroutine[Any, Any, Any],
        on_result: Callable[[Any], object],
        on_error: Callable[[BaseException], object],
    ) -> RunningCoroutine:
        """The coroutine gets the calling thread's context variables and CUDA streams, and torch's default modes."""
        try:
            if self._closed:
                raise RuntimeError("This worker has shut down.")
            loop = self._loop or self._open()
        except RuntimeError:
            coroutine.close()
            raise
        running = RunningCoroutine(loop, coroutine)
        callers_streams = streams.current()

        async def supervise() -> None:
            enclosing.set(())  # The caller does not await this task.
            running.begin()
            try:
                result = await coroutine
            except BaseException as error:  # SystemExit would stop the loop for every other handler.
                on_error(error)
            else:
                on_result(result)
            finally:
                running.task = None
                self._unfinished.discard(running)

        def start() -> None:
            with streams.UsingStreams(callers_streams):
                loop.create_task(supervise())

        self._unfinished.add(running)
        loop.call_soon_threadsafe(start)
        return running

    def _open(self) -> asyncio.AbstractEventLoop:
        loop = new_loop(self._modes)
        thread = threading.Thread(target=self._serve, args=(loop,), name="farcall-asyncio", daemon=True)
        try:
            start_thread(thread)
        except RuntimeError:
            loop.close()
            raise
        self._loop = loop
        self._thread = thread
        return loop

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        this_thread().runs_event_loop = True
        asyncio.set_event_loop(loop)
        with self._modes:
            while not self._stopping:
                run_until_interrupted(loop)
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=timing.CLOSING_COROUTINES))
        loop.close()

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._stopping = True
        loop.stop()

    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def close(self) -> None:
        with CriticalSection(self.lock):
            self._closed = True
        if self._loop is not None and self._thread is not None:
            self._loop.call_soon_threadsafe(self._stop, self._loop)
            if self._thread is not threading.current_thread():
                self._thread.join(2 * timing.CLOSING_COROUTINES)
