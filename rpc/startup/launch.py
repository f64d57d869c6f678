"""What a worker is told by the part of farcall that started it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from farcall._local_jobs import WorkerAddress
from farcall.rpc.core.calls.startup_queue import StartupQueue
from farcall.rpc.keys import Key
from farcall.rpc.protocol.records import Record


@dataclass(frozen=True)
class Launch:
    """The defaults are those of a worker that the program started. The first four fields go into its `Record`."""

    launcher: str = ""
    restarts: int = 0
    restarts_left: int = -1
    is_launcher: bool = False
    key: Key | None = None  # The launcher's, so that a new key file does not lock a restarted worker out.
    startup_queue: StartupQueue | None = None
    on_evicted: Callable[[str], None] | None = None
    find_cause: Callable[[Record], str] | None = None  # How a lost worker has died, if its launcher knows.
    on_breakpoint: Callable[[WorkerAddress], None] | None = None  # If the launcher can give a prompt.
    check: Callable[[], None] | None = None  # Raises once the job is known never to start.
