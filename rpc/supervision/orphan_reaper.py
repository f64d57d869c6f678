"""Ends what a worker has started, also once the worker or its launcher is dead.

Each incarnation of a worker has a *mark*. Its subprocesses inherit that as a variable, and its forks as an open file.
A process group would not do: it takes the worker from its terminal, and a subprocess may leave it.

This file is also the program of the reaper, which acts if the launcher dies. It runs apart from the package, and so
starts at once and takes little memory.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import IO

_MARK_PREFIX = "FARCALL_INCARNATION_"
_MOST_SWEEPS = 10  # Each finds what was started during the one before.


def new_mark() -> str:
    return _MARK_PREFIX + os.urandom(8).hex()


def _has_mark(process: Path, marks: Collection[str]) -> bool:
    text = (process / "environ").read_bytes()
    if b"--multiprocessing-fork" in (process / "cmdline").read_bytes():
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                text += os.readlink(os.fsencode(link))
    return any(mark.encode() in text for mark in marks)


def _find(marks: Collection[str]) -> set[int]:
    """The processes that have one of the marks, and their descendants."""
    found: list[int] = []
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(process.name))
            if _has_mark(process, marks):
                found.append(int(process.name))
    for pid in found:
        found += children.pop(pid, ())
    return set(found)


def kill_marked(marks: Collection[str]) -> None:
    killed: set[int] = set()
    for _ in range(_MOST_SWEEPS if marks else 0):
        fresh = _find(marks) - killed
        if not fresh:
            return
        for pid in fresh:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= fresh


class OrphanReaper:
    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", __file__]
        # A launcher may itself be a worker. Its reaper has no mark, so it lives to end the workers below.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_MARK_PREFIX)}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, env=environment, start_new_session=True
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        _pipes.add(self._pipe)

    def watch(self, mark: str) -> None:
        with contextlib.suppress(OSError):
            self._pipe.write(f"{mark}\n".encode())

    def close(self) -> None:
        """End the reaper before it can act."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def hang_up_all() -> None:
    """For a forked child, whose copies of the pipes would keep the reapers from seeing the launcher die."""
    while _pipes:
        _pipes.pop().close()


_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

if __name__ == "__main__":
    kill_marked(sys.stdin.read().split())
