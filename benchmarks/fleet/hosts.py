"""Processes in network namespaces, which run functions for the benchmark outside the job that it measures."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import netns

_fork = multiprocessing.get_context("fork")
_PATIENCE = 300


class Host:
    def __init__(self, namespace: str) -> None:
        self._pipe, theirs = _fork.Pipe()
        self._process = _fork.Process(target=_serve, args=(namespace, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid or 0

    def start(self, function: Callable[..., Any], *args: object) -> None:
        self._pipe.send((function, args))

    def is_done(self) -> bool:
        return self._pipe.poll()

    def result(self) -> Any:
        if not self._pipe.poll(_PATIENCE):
            raise SystemExit(f"A host gave no result in {_PATIENCE} s.")
        failure, result = self._pipe.recv()
        if failure:
            raise SystemExit(failure)
        return result

    def run(self, function: Callable[..., Any], *args: object) -> Any:
        self.start(function, *args)
        return self.result()

    def shared_bytes(self) -> int:
        """In the files that this process has open and has made, which a reader opens for reading only."""
        total = 0
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:farcall-" in os.readlink(link) and link.lstat().st_mode & 0o200:
                    total += link.stat().st_blocks * 512
        return total

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(namespace: str, pipe: Connection) -> None:
    netns.enter(namespace)
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = netns.INTERFACE
    torch.set_num_threads(1)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(("", function(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


@contextlib.contextmanager
def started(megabits: Sequence[float], join: Callable[[int, int], None], readers_each: int = 1) -> Iterator[list[Host]]:
    """One process on the first host, and `readers_each` on each other. All have called `join(rank, world_size)`."""
    with netns.switched(megabits) as names, contextlib.ExitStack() as cleanup:
        hosts = []
        for name in [names[0], *names[1:] * readers_each]:
            hosts.append(Host(name))
            cleanup.callback(hosts[-1].kill)
        for rank, host in enumerate(hosts):
            host.start(join, rank, len(hosts))
        for host in hosts:
            host.result()
        yield hosts
