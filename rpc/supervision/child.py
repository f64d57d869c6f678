"""A process that farcall has started: it joins the job, does its work, and tells its parent how that goes."""

from __future__ import annotations

import contextlib
import ctypes
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from farcall.backends.datapath import arena
from farcall.rpc import api, timing
from farcall.rpc.codec import failures, portable
from farcall.rpc.codec.encoder import encoding_error
from farcall.rpc.core import current
from farcall.rpc.core.calls.startup_queue import StartupQueue
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.keys import Key
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.startup import backend_registry, lifecycle
from farcall.rpc.startup.launch import Launch

from .exiting import wait_for_threads
from .pickling import dump_result, load_task

# What it tells, in this order. DONE is of the program's function. The parent answers STARTED with the task, and has one
# more word: that the process may shut down.
STARTED, JOINED, READY, DONE, RETURNED, RAISED = range(6)
# These can come at any point after JOINED. With the second, all calls are over, and the worker drops its values.
EVICTED, CLEANING_UP = range(6, 8)
_PR_SET_PDEATHSIG = 1


class Task(NamedTuple):
    work: Callable[..., object]  # It is given the `Child`, this task and `args`. Its result goes to the parent.
    args: tuple[Any, ...]
    backend: str
    options: RpcBackendOptions


@dataclass(frozen=True)
class Post:
    """One life's place in the job."""

    name: str
    rank: int | str
    world_size: int | None
    environment: dict[str, str]
    launcher: str
    life: int
    restarts_left: int
    mark: str  # See `warden`.
    was_still_starting: bool  # Whether the life before served calls beside an `on_start` that never returned.
    key: Key


class Child:
    def __init__(self, channel: Connection, post: Post) -> None:
        self._channel, self.post = channel, post
        self._sending = threading.Lock()

    def tell(self, kind: int, data: object = None) -> None:
        with self._sending:
            self._channel.send((kind, data))

    def has_word(self, timeout: float | None = None) -> bool:
        """Whether the parent has said anything more."""
        return self._channel.poll(timeout)

    def join(self, task: Task, hold: StartupQueue | None = None) -> None:
        post = self.post
        lifecycle.is_spawned = post.world_size is not None
        launch = Launch(
            post.launcher,
            post.life,
            post.restarts_left,
            key=post.key,
            lowest_rank=1,  # The program that these workers serve may come later, and ask for rank 0.
            hold=hold,
            on_evicted=lambda reason: self.tell(EVICTED, reason),
        )
        api._join(post.name, backend_registry._find(task.backend), post.rank, post.world_size, task.options, launch)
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
            raise encoding_error(error, f"the result of {self.post.name!r}", self.post.name) from None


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


def main(channel: Connection, post: Post) -> None:
    _follow_parent()
    os.environ[post.mark] = "1"
    if arena.available():
        arena.new_memfd(post.mark)
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent answers Ctrl-C. Children would inherit SIG_IGN.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker that is stopped would lose what it had buffered.
    os.environ.update(post.environment)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Under torchrun too, this job has a store of its own.
    child = Child(channel, post)
    try:
        child.tell(RETURNED, child.run())
    except BaseException as error:
        place = f"on {post.name!r}" + (f" (rank {post.rank})" if isinstance(post.rank, int) else "")
        links = portable.pack(failures.stored(error, place), dump_result, dump_result)
        with contextlib.suppress(OSError, EOFError):
            child.tell(RAISED, links)
            while True:  # Leaving before the parent knows, and hangs up, would make the other ranks fail first.
                channel.recv_bytes()
        api.shutdown(graceful=False)
        wait_for_threads(post.name, timing.SPAWN_TERMINATE)  # The program is waiting to hear of the error.
    else:
        wait_for_threads(post.name, timing.SPAWN_EXIT)
