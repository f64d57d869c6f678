"""What surrounds each step of a task on one of farcall's event loops."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine, Generator, Sequence
from typing import Any

import torch

from . import modes
from .exits import end_forked_child


class TaskCoroutine(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, so that it keeps its torch modes while it is suspended.

    A child that is forked in a step ends with that step. Back in the loop it would run its parent's other tasks, and
    take the wake-ups that are meant for the parent.
    """

    def __init__(self, coroutine: Any, own_modes: modes.OwnModes) -> None:
        self._coroutine = coroutine
        self._own_modes = own_modes
        self._pid = os.getpid()

    def _step(self, resume: Any, args: Sequence[object]) -> Any:
        torch.init_num_threads()
        return self._own_modes.step(self._resume, resume, args)

    def _resume(self, resume: Any, args: Sequence[object]) -> Any:
        try:
            awaited = resume(*args)
        except BaseException as error:
            if os.getpid() != self._pid:
                end_forked_child(None if isinstance(error, StopIteration) else error)
            raise
        if os.getpid() != self._pid:
            end_forked_child(
                RuntimeError(
                    "A forked child cannot await, because the event loop is its parent's. "
                    "Give it a loop of its own, with `asyncio.run`."
                )
            )
        return awaited

    def send(self, value: object) -> Any:
        return self._step(self._coroutine.send, (value,))

    def throw(self, *error: Any) -> Any:
        """From Python 3.12 the error's traceback leads to these frames, so they must not lead back to it."""
        args = list(error)
        del error
        try:
            return self._step(self._coroutine.throw, args)
        finally:
            args.clear()

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("This coroutine belongs to a task. Await the task.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # asyncio and debuggers look at `cr_frame` and the like.


def new_loop(thread_modes: modes.ThreadModes) -> asyncio.AbstractEventLoop:
    """The loop must run inside `with thread_modes:`."""

    def new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """A task begins in the modes of the one that starts it, as it does with context variables."""
        if asyncio.iscoroutine(coroutine):
            coroutine = TaskCoroutine(coroutine, modes.OwnModes(modes.current(), thread_modes))
        if options.get("eager_start"):  # Its first step would run inside the starter's, whose modes it would reset.
            options["eager_start"] = False
        return asyncio.Task(coroutine, loop=loop, **options)

    loop = asyncio.new_event_loop()
    loop.set_task_factory(new_task)
    return loop
