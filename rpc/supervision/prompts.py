"""Gives the parent's terminal or notebook to a worker that has stopped at `breakpoint()`."""

from __future__ import annotations

import os
import select
import sys
import threading
from functools import partial

from farcall import _debug_prompt
from farcall._local_jobs import UNREACHABLE, WorkerAddress
from farcall.rpc import timing

_LONGEST_LINE = 4096


def _is_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def has_user() -> bool:
    """Whether a prompt would reach somebody. A shell stops a background job that reads its terminal."""
    if _is_notebook():
        return True
    try:
        return sys.stdin is sys.__stdin__ and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class Prompts:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._turn = threading.Lock()  # The user talks to one worker at a time.

    def show(self, worker: WorkerAddress) -> None:
        threading.Thread(target=self._attach, args=(worker,), name="farcall-debugger", daemon=True).start()

    def _attach(self, worker: WorkerAddress) -> None:
        read_line = input if _is_notebook() else partial(self._read_terminal, worker)
        with self._turn:
            try:
                _debug_prompt.attach(worker, self._secret, timing.STORE_REQUEST, read_line)
            except (ConnectionRefusedError, ConnectionResetError):  # It has ended.
                pass
            except (EOFError, RuntimeError, *UNREACHABLE):  # The second is a notebook's, when it takes no input.
                print(f"\n{_debug_prompt.how_to_attach(worker)}", file=sys.stderr, flush=True)

    def _read_terminal(self, worker: WorkerAddress, prompt: str) -> str:
        """`input` would go on reading after the worker's death, and take a line that is meant for the program."""
        print(prompt, end="", flush=True)
        while not select.select([0], [], [], timing.SPAWN_POLL)[0]:
            worker.ask(self._secret, timing.STORE_REQUEST, "ping")
        line = os.read(0, _LONGEST_LINE)  # A terminal gives one line at a time.
        if not line:
            raise EOFError
        return line.decode(sys.stdin.encoding, "replace").rstrip("\n")
