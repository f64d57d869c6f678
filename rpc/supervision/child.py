"""A process that farcall has started: it joins the job, does its work, and tells its parent how that goes."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import dataclasses
import faulthandler
import inspect
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from farcall.backends.datapath import arena
from farcall.rpc import api, timing
from farcall.rpc.codec import failures, portable
from farcall.rpc.codec.encoder import encoding_error
from farcall.rpc.core import current
from farcall.rpc.core.calls.startup_queue import StartupQueue
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.startup import backend_registry, lifecycle
from farcall.rpc.startup.launch import Launch

from .endings import Endings
from .exiting import wait_for_threads
from .log_records import LogSettings, RecordSender
from .output import OutputPipes
from .pickling import dump_result, load_task

# What a child tells its parent, in this order. DONE means that the program's function has returned. The parent sends
# two messages: the task, in answer to STARTED, and later an empty one that lets the child shut down.
STARTED, JOINED, READY, DONE, RETURNED, RAISED = range(6)
# These can come at any point after JOINED. CLEANING_UP means that all calls are over, and values are being dropped.
EVICTED, CLEANING_UP = range(6, 8)
_PR_SET_PDEATHSIG = 1


class ChildTask(NamedTuple):
    work: Callable[..., object]  # It is given the `Child`, this task and `args`. Its result goes to the parent.
    args: tuple[Any, ...]
    backend: str
    options: RpcBackendOptions


class Assignment(NamedTuple):
    """One incarnation's place in the job."""

    name: str
    rank: int | str
    world_size: int | None
    environment: dict[str, str]
    launch: Launch = Launch()
    was_still_starting: bool = False  # Whether the one before it served calls beside an `on_start` that never returned.

    @property
    def title(self) -> str:
        return f"{self.name!r} (rank {self.rank})" if isinstance(self.rank, int) else repr(self.name)


class Inheritance(NamedTuple):
    """What a child gets from its parent for showing what happens."""

    pipes: OutputPipes
    log_settings: LogSettings
    endings: Endings
    has_user: bool  # Whether the parent can give a debugger's prompt.


def _connect(launch: Launch, inheritance: Inheritance) -> Launch:
    """Send this process's output and logs to the parent. Returns the launch with its ways to the parent."""
    pipes = inheritance.pipes
    for stream, number, pipe in ((sys.stdout, 1, pipes.stdout), (sys.stderr, 2, pipes.stderr)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # A worker that dies would lose what it had buffered.
        with pipe:
            os.dup2(pipe.fileno(), number)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    with pipes.records:
        sender = RecordSender(open(os.dup(pipes.records.fileno()), "wb", closefd=False))
    sender.install(inheritance.log_settings)
    show = (lambda worker: sender.send({"breakpoint": worker})) if inheritance.has_user else None
    return dataclasses.replace(launch, find_cause=inheritance.endings.find_cause, on_breakpoint=show)


class Child:
    def __init__(self, channel: Connection, assignment: Assignment) -> None:
        self._channel = channel
        self.assignment = assignment
        self._sending = threading.Lock()

    def tell(self, kind: int, data: object = None) -> None:
        with self._sending:
            self._channel.send((kind, data))

    def may_shut_down(self, timeout: float | None = 0) -> bool:
        """Whether the parent has said so. It waits for that up to `timeout`."""
        return self._channel.poll(timeout)

    def join(self, task: ChildTask, startup_queue: StartupQueue | None = None) -> None:
        mine = self.assignment
        lifecycle.is_spawned = mine.world_size is not None
        launch = dataclasses.replace(
            mine.launch, startup_queue=startup_queue, on_evicted=lambda reason: self.tell(EVICTED, reason)
        )
        api._join(mine.name, backend_registry._find(task.backend), mine.rank, mine.world_size, task.options, launch)
        self.tell(JOINED)

    def shut_down(self) -> None:
        """For when the program has nothing more to do here, so that all that follows is cleaning up."""
        agent = current.agent_or_none()
        if agent is not None:
            agent.shutdown_phases.first_at(DRAINED, lambda: self.tell(CLEANING_UP))
        api.shutdown()

    def run(self) -> bytes:
        self.tell(STARTED)
        task = load_task(self._channel.recv_bytes())
        result = task.work(self, task, *task.args)
        self.shut_down()
        try:
            return dump_result(result)  # Only now, since calls served during shutdown may still change it.
        except Exception as error:
            raise encoding_error(error, f"the result of {self.assignment.name!r}", self.assignment.name) from None


def run_to_its_end(function: Callable[..., object], *args: object) -> object:
    """For the program's function, which may be an `async def`."""
    with EndingForkedChild():  # It must not report in this process's place.
        returned = function(*args)
        return asyncio.run(returned) if inspect.iscoroutine(returned) else returned


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) == 0:
        if not parent.is_alive():
            os._exit(1)
    else:
        threading.Thread(target=watch, name="farcall-parent-watch", daemon=True).start()


def main(channel: Connection, assignment: Assignment, mark: str, inheritance: Inheritance) -> None:
    _follow_parent()
    os.environ[mark] = "1"  # See `orphan_reaper.py`.
    if arena.available():
        arena.new_memfd(mark)
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent answers Ctrl-C. Children would inherit SIG_IGN.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    assignment = assignment._replace(launch=_connect(assignment.launch, inheritance))
    os.environ.update(assignment.environment)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Under torchrun too, this job has a store of its own.
    child = Child(channel, assignment)
    try:
        child.tell(RETURNED, child.run())
    except BaseException as error:
        links = portable.pack(failures.stored(error, f"on {assignment.title}"), dump_result, dump_result)
        with contextlib.suppress(OSError, EOFError):
            child.tell(RAISED, links)
            while True:  # Leaving before the parent knows, and hangs up, would make the other ranks fail first.
                channel.recv_bytes()
        api.shutdown(graceful=False)
        wait_for_threads(assignment.name, timing.SPAWN_TERMINATE)  # The program is waiting to hear of the error.
    else:
        wait_for_threads(assignment.name, timing.SPAWN_EXIT)
