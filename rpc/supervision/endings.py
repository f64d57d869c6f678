"""How a launcher's workers have died, for the errors of those that survive them."""

from __future__ import annotations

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
        with tempfile.TemporaryFile() as file:
            self._file = Connection(os.dup(file.fileno()))  # As which multiprocessing can pass it to a child.

    def add(self, name: str, restarts: int, cause: str) -> None:
        os.write(self._file.fileno(), json.dumps([name, restarts, cause]).encode() + b"\n")

    def find_cause(self, record: Record) -> str:
        """A worker's connections close a moment before its launcher has its exit status, so this waits for that."""
        deadline = time.monotonic() + timing.EXIT_STATUS
        while record.launcher == self._launcher and time.monotonic() < deadline:
            try:
                lines = os.pread(self._file.fileno(), os.fstat(self._file.fileno()).st_size, 0).split(b"\n")[:-1]
            except OSError:  # The launcher has ended.
                break
            for name, restarts, cause in map(json.loads, reversed(lines)):
                if (name, restarts) == (record.name, record.restarts):
                    return str(cause)
            time.sleep(timing.FIRST_POLL_PAUSE)
        return ""

    def close(self) -> None:
        self._file.close()
