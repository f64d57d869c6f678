"""Passes some context variables on to the threads that work for their holder.

Python gives a new thread an empty context. So once a variable has been registered here, `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

Values = dict[ContextVar[Any], Any]
# For each variable, the function that makes the inherited value from the holder's own.
Inheritors = dict[ContextVar[Any], Callable[[Any], Any]]

_for_threads: Inheritors = {}
_for_tasks: Inheritors = {}


def pass_on(variable: ContextVar[Any], for_thread: Callable[[Any], Any], for_task: Callable[[Any], Any]) -> None:
    """The variable's default must be None."""
    _for_threads[variable] = for_thread
    _for_tasks[variable] = for_task
    _wrap_thread_starters()


def _inherited(inheritors: Inheritors) -> Values:
    return {variable: inherit(variable.get()) for variable, inherit in inheritors.copy().items()}


def _run_with(values: Values, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [variable.set(value) for variable, value in values.items()]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


def _run_thread(values: Values, thread: threading.Thread, run: Callable[[], object]) -> None:
    vars(thread).pop("run", None)  # It refers to the thread, which would otherwise be left to the garbage collector.
    _run_with(values, run)


@functools.cache
def _wrap_thread_starters() -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_with_variables(thread: Any) -> None:
        values = _inherited(_for_threads)
        if any(value is not None for value in values.values()):
            thread.run = functools.partial(_run_thread, values, thread, thread.run)
        start(thread)

    @functools.wraps(submit)
    def submit_with_variables(
        pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return submit(pool, _run_with, _inherited(_for_tasks), function, *args, **kwargs)

    threading.Thread.start = start_with_variables  # type: ignore[assignment,method-assign]
    ThreadPoolExecutor.submit = submit_with_variables  # type: ignore[assignment,method-assign]
