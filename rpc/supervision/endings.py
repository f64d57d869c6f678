"""How a launcher's workers have died, for the errors of those that survive them."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from multiprocessing.connection import Connection

from farcall.rpc import timing
from farcall.rpc.protocol.records import Record


class Endings:
    """A file without a name, which the launcher writes and its workers inherit."""

    def __init__(self, launcher: str) -> None:
        self._launcher = launcher
        self._missed_at = -timing.NEVER
        with tempfile.TemporaryFile() as file:
            self._file = Connection(os.dup(file.fileno()))  # As which multiprocessing can pass it to a child.

    def add(self, name: str, restarts: int, cause: str) -> None:
        with contextlib.suppress(OSError):  # A full disk may be why the worker died.
            os.write(self._file.fileno(), json.dumps([name, restarts, cause]).encode() + b"\n")

    def find_cause(self, record: Record) -> str:
        """A worker's connections close a moment before its launcher has its exit status, so this waits for that."""
        if record.launcher != self._launcher:
            return ""
        # A worker that is cut off loses all the others at once, and must not wait in vain for each.
        has_just_missed = time.monotonic() - self._missed_at < timing.EXIT_STATUS
        deadline = time.monotonic() + (0 if has_just_missed else timing.EXIT_STATUS)
        while True:
            cause = self._look_up(record)
            if cause is not None:
                return cause
            if time.monotonic() >= deadline:
                self._missed_at = time.monotonic()
                return ""
            time.sleep(timing.FIRST_POLL_PAUSE)

    def _look_up(self, record: Record) -> str | None:
        with contextlib.suppress(OSError, ValueError):  # The launcher has ended, or is in the middle of a line.
            lines = os.pread(self._file.fileno(), os.fstat(self._file.fileno()).st_size, 0).splitlines()
            for name, restarts, cause in map(json.loads, reversed(lines)):
                if (name, restarts) == (record.name, record.restarts):
                    return str(cause)
        return None

    def close(self) -> None:
        self._file.close()
