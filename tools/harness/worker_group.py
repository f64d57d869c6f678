"""pytest's view of one test's worker processes: starts them, follows their stages and turns them into an outcome."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Pipe, wait
from typing import IO, NoReturn

import pytest

from . import timing
from . import worker_protocol as protocol
from .fork_server import ForkServer
from .job_settings import JobSettings
from .module_copy import ModuleCopy


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


class WorkerHandle:
    def __init__(self, server: ForkServer, spec: protocol.WorkerSpec) -> None:
        self.name = spec.name
        self.rank = spec.rank
        self.stage = protocol.STARTED
        self.text = ""
        self.exit_code: int | None = None
        self.may_die = spec.name in spec.settings.may_die
        self._server = server
        self._output = tempfile.TemporaryFile("a+b")
        self._stacks = tempfile.TemporaryFile("a+b")
        self.channel, theirs = Pipe()
        with theirs:
            self.pid = server.fork([theirs.fileno(), self._output.fileno(), self._stacks.fileno()])
        self.tell(protocol.ProcessState(dict(os.environ), os.getcwd(), sys.path))
        self.tell(spec)

    def tell(self, message: object = None) -> None:
        with contextlib.suppress(OSError):  # Its death is found by listening.
            self.channel.send(message)

    def listen(self) -> None:
        """Take in what it has reported, or that it is dead."""
        if self.exit_code is not None:
            return
        exited = not self.channel.poll() and self._server.has_exited(self.pid)  # Its children may keep the pipe open.
        try:
            while self.channel.poll():
                self.stage, self.text = self.channel.recv()
        except (EOFError, OSError):
            exited = True
        if exited:
            self.end()

    def end(self) -> None:
        if self.exit_code is None:
            self.exit_code = self._server.end(self.pid) if self._server.usable else -signal.SIGKILL

    def problem(self) -> str:
        if self.stage == protocol.FAILED:
            return f"{self.name} failed:\n{self.text}"
        if self.exit_code is None or self.may_die or self.stage >= protocol.CLOSED:
            return ""
        code = self.exit_code
        how = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        return f"{self.name} died ({how}). If the test means it to, mark it with may_die=[{self.name!r}]."

    def output(self) -> str:
        return _read(self._output)

    def stacks(self) -> str:
        self._stacks.truncate(0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, protocol.STACKS_SIGNAL)
        text = ""
        for _ in range(50):  # Nothing marks the end of the dump, so it is taken to be whole when it stops growing.
            time.sleep(0.02)
            earlier = text
            text = _read(self._stacks)
            if text and text == earlier:
                break
        return text or "It does not respond to signals: it is stopped or dead.\n"

    def close(self) -> None:
        self.end()
        for each in (self.channel, self._output, self._stacks):
            each.close()


class WorkerGroup:
    def __init__(self, server: ForkServer, settings: JobSettings, module: ModuleCopy) -> None:
        self.settings = settings
        self._server = server
        self._module = module
        self.workers: list[WorkerHandle] = []  # It includes those that have been replaced.
        # On Linux a bound socket keeps the port from being handed out, while rank 0 can still listen on it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        if sys.platform != "linux":
            self._reservation.close()
        self.init_method: str = settings.options.get("init_method", f"tcp://127.0.0.1:{port}")

    def start(self, name: str, rank: int, body: bytes = b"") -> WorkerHandle:
        spec = protocol.WorkerSpec(name, rank, self.init_method, self.settings, self._module, body)
        worker = WorkerHandle(self._server, spec)
        self.workers.append(worker)
        return worker

    def admit(self, workers: Sequence[WorkerHandle]) -> None:
        """Let them go on once all have joined."""
        self.wait_for(protocol.JOINED, workers)
        for worker in workers:
            worker.tell()

    def running(self) -> list[WorkerHandle]:
        return [each for each in self.workers if each.exit_code is None]

    def tell(self, message: object = None) -> None:
        for worker in self.running():
            worker.tell(message)

    def wait_for(self, stage: int, workers: Sequence[WorkerHandle] | None = None) -> None:
        """Wait until each has reached the stage, or has died as the test allows. Anything else ends the test."""
        workers = self.workers if workers is None else workers
        deadline = time.monotonic() + (self.settings.timeout or float("inf"))
        while True:
            for worker in workers:
                worker.listen()
            if any(each.problem() or each.stage in (protocol.SKIPPED, protocol.XFAILED) for each in workers):
                self._conclude(workers)
            behind = [each for each in workers if each.stage < stage and each.exit_code is None]
            if not behind:
                return
            if time.monotonic() > deadline:
                late = ", ".join(each.name for each in behind)
                pytest.fail(self.hang_report(f"waiting for {late}"), pytrace=False)
            wait([each.channel for each in workers if each.exit_code is None], timing.POLL)

    def _conclude(self, workers: Sequence[WorkerHandle]) -> NoReturn:
        first = [each for each in workers if each.problem()]
        time.sleep(timing.NEWS_OF_DEATH)
        for worker in workers:
            worker.listen()
        for worker in workers:
            if worker.stage == protocol.SKIPPED:
                raise pytest.skip.Exception(f"{worker.name}: {worker.text}", _use_item_location=True)
            if worker.stage == protocol.XFAILED:
                pytest.xfail(f"{worker.name}: {worker.text}")
        by_blame = sorted(workers, key=lambda each: (each.stage == protocol.FAILED, each not in first))
        pytest.fail("\n\n".join(filter(None, (each.problem() for each in by_blame))), pytrace=False)

    def stacks(self) -> str:
        return "\n".join(f"Stacks of {each.name}:\n{each.stacks()}" for each in self.running())

    def hang_report(self, doing: str) -> str:
        return (
            f"The job hung: it was still {doing} after {self.settings.timeout:g} s. "
            f"If it is only slow, raise the marker's `timeout`.\n\n{self.stacks()}"
        )

    def run_on_every_rank(self, body: bytes) -> None:
        self.admit([self.start(f"worker{rank}", rank, body) for rank in range(self.settings.world_size)])
        self.wait_for(protocol.DONE)
        if self.settings.elastic:
            self.tell(self.settings.check_leaks)
            self.wait_for(protocol.CHECKED)
            self.tell()
        self.wait_for(protocol.CLOSED)

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()
        self._reservation.close()
