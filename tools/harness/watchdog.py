"""Ends a `farcall_job` test that hangs, and shows where each worker stood."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

import pytest

from . import timing
from .worker_group import WorkerGroup
from .worker_protocol import STACKS_SIGNAL


def own_stacks() -> str:
    lines = ["Stacks of worker0:\n"]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            stack = [each for each in traceback.extract_stack(frame) if not _is_pytest(each.filename)]
            lines += [f"Thread {names.get(ident, ident)}:\n", *traceback.format_list(stack)]
    return "".join(lines)


def _is_pytest(path: str) -> bool:
    return not {"_pytest", "pluggy"}.isdisjoint(path.split(os.sep))


class Watchdog:
    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._over = threading.Event()
        self._report = ""

    def cancel(self) -> None:
        self._over.set()

    def _interrupt(self, *_: object) -> None:
        if not self._over.is_set():
            pytest.fail(self._report, pytrace=False)

    def _watch(self) -> None:
        if self._over.wait(self._group.settings.timeout):
            return
        self._report = f"{self._group.hang_report('running')}\n{own_stacks()}"
        signal.pthread_kill(threading.main_thread().ident or 0, STACKS_SIGNAL)
        if not self._over.wait(timing.INTERRUPT):
            for worker in self._group.running():
                os.kill(worker.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self._group.settings.timeout or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._over.clear()
        previous = signal.signal(STACKS_SIGNAL, self._interrupt)
        thread = threading.Thread(target=self._watch, name="farcall-test-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._over.set()
            thread.join()
            signal.signal(STACKS_SIGNAL, previous)
