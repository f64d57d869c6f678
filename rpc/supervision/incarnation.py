"""One process of a worker, as its parent sees it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
from multiprocessing import resource_tracker
from time import monotonic
from typing import Any

from farcall.backends.interrupts import Allowed, is_interruption
from farcall.rpc import timing
from farcall.rpc.codec import failures, portable
from farcall.rpc.codec.decoder import decoding_error
from farcall.rpc.errors import SerializationError

from . import child, cores, pickling
from .child import Assignment
from .pickling import PickledTask

log = logging.getLogger("farcall")


class _TaskPickler:
    """Takes a task's bytes while a process starts. They are sent later, or each start would wait for an import."""

    def __init__(self, task: PickledTask) -> None:
        self._task = task
        self.data = b""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            with Allowed():  # It may take long, and no process exists yet.
                self.data = self._task.for_process()
        except Exception as error:
            if is_interruption(error):
                raise
            raise SerializationError(
                f"Cannot pickle the workers' function, its arguments or a global that it uses "
                f"({failures.describe(error)}). Make that object inside the function."
            ) from error
        return tuple, ()


def _start(process: Any, threads: int | None) -> None:
    scope = vars(sys.modules["__main__"])
    # For a program read from stdin, multiprocessing would try to run a file named "<stdin>".
    hidden = {"__file__": scope.pop("__file__")} if "__file__" in scope and not pickling.main_is_importable() else {}
    resource_tracker.ensure_running()  # It unblocks SIGINT as it starts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Inherited, so Ctrl-C breaks no import.
    try:
        with cores.inheriting(threads):
            process.start()
    finally:
        scope.update(hidden)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Incarnation:
    """The thread that starts it must outlast it, since Linux kills the process when that thread ends."""

    def __init__(self, assignment: Assignment, task: PickledTask) -> None:
        self.assignment = assignment
        self._task = _TaskPickler(task)
        self.stage = -1  # How far it has come, up to DONE.
        self.has_reported = False  # Whether it has sent its result or its error.
        self._is_cleaning_up = False
        self._next_reminder = timing.NEVER
        self.began = monotonic()
        self.result: Any = None
        self.error: BaseException | None = None
        self.death = ""  # How it ended, if it did so without a report.
        self.exit_code = 0
        self._is_open = False
        context = multiprocessing.get_context("spawn")
        self.channel, self._theirs = context.Pipe()
        self._process = context.Process(target=child.main, args=(self._theirs, assignment), name=assignment.name)
        vars(self._process)["_farcall_task"] = self._task  # `start` pickles the process, and so this too.

    def start(self) -> None:
        with self._theirs:
            _start(self._process, cores.threads_each(self.assignment.world_size or 1))
        self._is_open = True

    @property
    def is_over(self) -> bool:
        return self.has_reported or bool(self.death)

    @property
    def is_exiting(self) -> bool:
        """Whether its work is over, and it is running destructors or exit handlers, which must not be cut short."""
        has_finished = (self.has_reported or self._is_cleaning_up) and not self.death
        return has_finished and self._is_open and self._process.is_alive()

    def let_exit(self) -> None:
        """Call again and again. While it is exiting, this says now and then what the program is waiting for."""
        if not self.is_exiting:
            return
        if self.has_reported:
            self.channel.close()  # A process that has raised waits for this.
        now = monotonic()
        if now >= self._next_reminder:
            log.warning(
                "Waiting for %r to exit. Its threads, exit handlers or destructors are still running, in process %d.%s",
                self.assignment.name,
                self._process.pid,
                "" if self.error is None else f" It has failed. {failures.summary(self.error)}",
            )
        if now >= self._next_reminder or self._next_reminder == timing.NEVER:
            self._next_reminder = now + timing.PROGRESS_REPORT

    def tell(self, data: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # Its death is found by listening.
            self.channel.send_bytes(data)

    def listen(self) -> None:
        if self.is_over or not self._is_open:
            return
        has_exited = not self._process.is_alive()  # Its children may keep the pipe open.
        try:
            while not self.is_over and self.channel.poll():
                self._take(*self.channel.recv())
        except (EOFError, OSError):
            has_exited = True
        if has_exited and not self.is_over:
            self.wait(timing.SPAWN_TERMINATE)
            code = self._process.exitcode or 0
            self.exit_code = code
            self.kill(f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}")

    def _take(self, kind: int, data: Any) -> None:
        name = self.assignment.name
        if kind == child.EVICTED:
            self.kill(data)
        elif kind == child.CLEANING_UP:
            self._is_cleaning_up = True
        elif kind == child.RAISED:
            self.has_reported = True
            self.error = portable.unpack(data, pickle.loads, name, "The function")
        elif kind == child.RETURNED:
            self.has_reported = True
            try:
                self.result = pickle.loads(data)
            except Exception as error:
                self.error = decoding_error(error, f"the result of {name!r}", len(data), "the parent")
        else:
            self.stage = max(self.stage, kind)
        if kind == child.STARTED:
            self.tell(self._task.data)
            self._task.data = b""

    def kill(self, why: str) -> None:
        self.death = self.death or why
        if self._is_open:
            self._process.kill()

    def terminate(self) -> None:
        if self._is_open and self._process.is_alive() and self._process.pid:
            self._process.terminate()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGCONT)

    def wait(self, seconds: float) -> None:
        """Wait for its exit. One `join` would also wait for the children that it has forked."""
        deadline = monotonic() + seconds
        while self._is_open and self._process.is_alive() and monotonic() < deadline:
            self._process.join(min(deadline - monotonic(), timing.SPAWN_POLL))

    def close(self) -> None:
        if self._is_open:
            self._process.kill()
            self._process.join()
            self._is_open = False
        self.channel.close()
        with contextlib.suppress(ValueError):  # Another thread has reaped it, and has yet to record that.
            self._process.close()
