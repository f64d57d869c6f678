"""Finds this user's workers on this host, and asks them questions. It is quick, since it does not import torch.

Each worker keeps its address in an anonymous file, which others find through /proc. Only its user can read that, and it
goes with the process. It holds no key: a question passes the same handshake as any connection.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from farcall.backends import observer
from farcall.backends.base import Contact
from farcall.backends.net.errors import ProtocolError, RefusedError

FILE_NAME = "worker of farcall"
QUESTION = 8  # The kind of frame. The others are in `rpc/protocol/frames.py`.
UNREACHABLE = (OSError, ProtocolError, RefusedError)


class WorkerAddress(NamedTuple):
    """All that it takes to reach one incarnation of a worker, beside the key."""

    name: str
    store: str  # The job's address, as a URL.
    job: str
    uid: int
    host: str
    port: int
    local: str
    incarnation: str
    trusts_network: bool

    def ask(self, secret: bytes, timeout: float, question: str, **details: object) -> Any:
        """Raises one of `UNREACHABLE`."""
        contact = Contact(self.host, self.port, self.local, incarnation=self.incarnation)
        head = bytes([QUESTION]) + json.dumps([question, details]).encode()
        return json.loads(observer.ask(contact, self.job, self.uid, secret, self.trusts_network, head, timeout)[1:])


def configuration_folder() -> Path:
    chosen = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".config") / "farcall"


def likely_secret() -> bytes:
    """The key in the usual cases. If a worker refuses it, `rpc/keys.py` has the whole rule, and the right error."""
    given = os.fsencode(os.environ.get("FARCALL_SECRET", "")).strip()
    if given or os.environ.get("FARCALL_TRUST_NETWORK") == "1":
        return given
    try:
        return (configuration_folder() / "key").read_bytes().strip()
    except (OSError, RuntimeError):
        return b""


def find_jobs() -> list[list[WorkerAddress]]:
    """For each job, its workers that this process can see and reach."""
    jobs: dict[str, list[WorkerAddress]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.stat().st_uid == os.geteuid() and (process / "ns/net").samefile("/proc/self/ns/net"):
                for worker in _addresses_in(process):
                    jobs.setdefault(worker.job, []).append(worker)
    return list(jobs.values())


def _addresses_in(process: Path) -> list[WorkerAddress]:
    found = []
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError, ValueError, TypeError):  # It is closed, unfinished, or of another version.
            if os.readlink(link) == f"/memfd:{FILE_NAME} (deleted)":
                pid, fields = json.loads(link.read_bytes())
                if pid == int(process.name):  # A forked child has its parent's file too, and may outlive the job.
                    found.append(WorkerAddress(*fields))
    return found
