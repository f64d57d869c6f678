"""Lets the threads that work for a call see the notebook's globals as that call does.

Python gives a new thread an empty context. So once this process has fetched from a notebook, `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped to pass the call's bindings on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .shared_globals import Bindings, of_call, run_with, weakly


def _run_thread(bindings: Bindings | None, thread: threading.Thread, run: Callable[[], object]) -> None:
    vars(thread).pop("run", None)  # It refers to the thread, which would otherwise be left to the garbage collector.
    run_with(bindings, run)


@functools.cache
def install() -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_call(thread: Any) -> None:
        bindings = of_call.get()
        if bindings:
            # The thread may outlive its call and work for later ones, so it must not keep a replaced value alive.
            thread.run = functools.partial(_run_thread, weakly(bindings), thread, thread.run)
        start(thread)

    @functools.wraps(submit)
    def submit_for_call(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, run_with, of_call.get(), function, *args, **kwargs)

    threading.Thread.start = start_for_call  # type: ignore[assignment,method-assign]
    ThreadPoolExecutor.submit = submit_for_call  # type: ignore[assignment,method-assign]
