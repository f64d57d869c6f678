"""The user's side of `breakpoint()` on a worker: shows the debugger's output, and sends it what is typed."""

from __future__ import annotations

import shlex
import time
import unicodedata
from collections.abc import Callable

from farcall.backends import timing

from ._local_jobs import WorkerAddress


def _as_text(output: str) -> str:
    """It shows values from another process, which must not steer the terminal."""
    return "".join(
        repr(each)[1:-1] if unicodedata.category(each) == "Cc" and each not in "\n\t" else each for each in output
    )


def how_to_attach(worker: WorkerAddress) -> str:
    command = shlex.join(["farcall", "debug", worker.store.removeprefix("tcp://"), f"--worker={worker.name}"])
    return f"{worker.name!r} has stopped at a breakpoint. To attach, run: {command}"


def attach(worker: WorkerAddress, secret: bytes, timeout: float, read_line: Callable[[str], str] = input) -> None:
    """Serve the worker's prompts until it has run on. An error of `read_line`, such as EOFError, leaves it stopped."""
    command: dict[str, object] = {}
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < timing.DEBUGGER_LINGER:
        answer = worker.ask(secret, timeout, "debug", is_attached=True, **command)
        command = {}
        if answer["prompt"] is None:
            time.sleep(timing.DEBUGGER_POLL)
        else:
            shown, _, prompt = _as_text(answer["output"]).rpartition("\n")
            if shown:
                print(shown, flush=True)
            command = {"prompt": answer["prompt"], "line": read_line(f"[{worker.name}] {prompt}")}
        if answer["is_stopped"]:
            idle_since = time.monotonic()
