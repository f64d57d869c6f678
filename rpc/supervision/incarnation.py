"""One process of a worker, as its parent sees it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
from dataclasses import dataclass
from multiprocessing import resource_tracker
from time import monotonic
from typing import Any

from farcall.rpc import timing
from farcall.rpc.codec import failures, portable
from farcall.rpc.codec.decoder import decoding_error
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.worker_info import WorkerInfo

from . import child, cores, pickling, prompts
from .child import Assignment, Inheritance
from .endings import Endings
from .log_records import LogSettings
from .orphan_reaper import new_mark
from .output import WorkerOutput
from .pickling import PickledTask

log = logging.getLogger("farcall")

GUARD_ADVICE = 'A script must start workers under `if __name__ == "__main__":`, since each of them imports it.'


@dataclass
class History:
    """What the incarnations of one worker hand on to each other."""

    task: PickledTask
    furthest: int = -1  # The latest stage that any has reached.
    import_time: float = timing.NEVER  # How long the first took to import the program.
    pause: float = timing.FIRST_RESTART_PAUSE  # Before the next restart.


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

    def __init__(self, assignment: Assignment, history: History, due: float = 0.0) -> None:
        self.assignment = assignment
        self.name = assignment.name
        self.history = history
        self.due = due  # When it is to start.
        self.began = timing.NEVER
        self.mark = new_mark()
        self.stage = -1  # How far it has come, up to DONE.
        self.may_shut_down = False
        self.has_reported = False  # Whether it has sent its result or its error.
        self.has_bad_script = False  # Whether it has failed in imports that no incarnation has got through.
        self.is_last = False  # The worker has ended for good.
        self.result: Any = None
        self.error: BaseException | None = None
        self.death = ""  # How it ended, if it did so without a report. `error` is then a `WorkerLostError`.
        self._is_cleaning_up = False
        self._next_reminder = timing.NEVER
        # These are made only at the start, or a fork in the pause before a restart would keep the child's end open.
        self.channel: Any = None
        self._process: Any = None

    def start(self, output: WorkerOutput, endings: Endings) -> None:
        self.began = monotonic()
        context = multiprocessing.get_context("spawn")
        self.channel, theirs = context.Pipe()
        pipes = output.connect(self.name)
        with theirs, pipes.stdout, pipes.stderr, pipes.records:
            inheritance = Inheritance(pipes, LogSettings.current(), endings, prompts.has_user())
            args = (theirs, self.assignment, self.mark, inheritance)
            process = context.Process(target=child.main, args=args, name=self.name)
            vars(process)["_farcall_task"] = self.history.task  # `start` pickles the process, and so this too.
            _start(process, cores.threads_each(self.assignment.world_size or 1))
        self._process = process

    @property
    def is_over(self) -> bool:
        return self.has_reported or bool(self.death)

    @property
    def is_exiting(self) -> bool:
        """Whether its work is over, and it is running destructors or exit handlers, which must not be cut short."""
        return (self.has_reported or self._is_cleaning_up) and not self.death and self._is_alive()

    def _is_alive(self) -> bool:
        return self._process is not None and self._process.is_alive()

    def allow_shutdown(self) -> None:
        if not self.may_shut_down:
            self.may_shut_down = True
            self._tell(b"")

    def let_exit(self) -> None:
        """Call again and again. While it is exiting, this says now and then what the program is waiting for."""
        if not self.is_exiting:
            return
        if self.has_reported:
            self.channel.close()  # A process that has raised waits for this.
        now = monotonic()
        self._next_reminder = min(self._next_reminder, now + timing.PROGRESS_REPORT)
        if now >= self._next_reminder:
            self._next_reminder = now + timing.PROGRESS_REPORT
            log.warning(
                "Waiting for %r to exit. Its threads, exit handlers or destructors are still running, in process %d.%s",
                self.name,
                self._process.pid,
                "" if self.error is None else f" It has failed. {failures.summary(self.error)}",
            )

    def _tell(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # Its death is found by listening.
            self.channel.send_bytes(data)

    def listen(self) -> None:
        if self.is_over or self._process is None:
            return
        has_exited = not self._is_alive()  # Its children may keep the pipe open.
        try:
            while not self.is_over and self.channel.poll():
                self._take(*self.channel.recv())
        except (EOFError, OSError):
            has_exited = True
        if has_exited and not self.is_over:
            self.wait(timing.SPAWN_TERMINATE)
            code = self._process.exitcode or 0
            self.has_bad_script = code > 0 and self.history.furthest < child.STARTED
            self.kill(f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}")

    def _take(self, kind: int, data: Any) -> None:
        if kind == child.EVICTED:
            self.kill(data)
        elif kind == child.CLEANING_UP:
            self._is_cleaning_up = True
        elif kind == child.RAISED:
            self.has_reported = True
            self.error = portable.unpack(data, pickle.loads, self.name, "The function")
        elif kind == child.RETURNED:
            self.has_reported = True
            try:
                self.result = pickle.loads(data)
            except Exception as error:
                self.error = decoding_error(error, f"the result of {self.name!r}", len(data), "the parent")
        else:
            self.stage = max(self.stage, kind)
            self.history.furthest = max(self.history.furthest, kind)
        if kind == child.STARTED:
            if self.history.import_time == timing.NEVER:
                self.history.import_time = monotonic() - self.began
            self._tell(self.history.task.for_latest_process())

    def kill(self, why: str) -> None:
        if not self.death:
            self.error = self._lost_error(why)
            self.death = why
        if self._is_alive():
            self._process.kill()

    def _lost_error(self, why: str) -> WorkerLostError:
        launch = self.assignment.launch
        rank = self.assignment.rank
        has_used_up = launch.restarts and not launch.restarts_left
        used_up = f" All {launch.restarts} restarts are used up." if has_used_up else ""
        advice = f"It had not yet joined. {GUARD_ADVICE}" if self.has_bad_script else "Its own output may say why."
        info = WorkerInfo(self.name, rank if isinstance(rank, int) else -1)
        return WorkerLostError(f"Worker {self.assignment.title} died ({why}).{used_up} {advice}", worker=info)

    def terminate(self) -> None:
        if self._is_alive():
            self._process.terminate()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGCONT)

    def wait(self, seconds: float) -> None:
        """Wait for its exit. One `join` would also wait for the children that it has forked."""
        deadline = monotonic() + seconds
        while self._is_alive() and monotonic() < deadline:
            self._process.join(min(deadline - monotonic(), timing.SPAWN_POLL))

    def close(self) -> None:
        if self._is_alive():
            self._process.kill()
            self._process.join()
        if self.channel is not None:
            self.channel.close()
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(ValueError):  # Another thread has reaped it, and has yet to record that.
                process.close()
