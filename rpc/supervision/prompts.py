"""Gives the parent's terminal or notebook to a worker that has stopped at `breakpoint()`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading

from farcall import _debug_prompt
from farcall._local_jobs import UNREACHABLE, WorkerAddress
from farcall.rpc import timing


def has_user() -> bool:
    """Whether `input` would reach somebody. A job in a shell's background would be stopped for calling it."""
    if "ipykernel" in sys.modules and type(sys.stdout).__module__.startswith("ipykernel"):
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
        with self._turn, contextlib.suppress(*UNREACHABLE):
            try:
                _debug_prompt.attach(worker, self._secret, timing.STORE_REQUEST)
            except RuntimeError:  # A notebook takes no input between cells, or when it is run by a script.
                print(_debug_prompt.how_to_attach(worker), file=sys.stderr, flush=True)
