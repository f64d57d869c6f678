"""Looks at a running job from outside it, without joining."""

from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from farcall.backends import observer
from farcall.backends.handshake import RefusedError
from farcall.backends.wire import ProtocolError

from . import frames, store
from .errors import RpcError
from .records import Record, Roster
from .rendezvous import CURRENT_LOG_KEY, read_log


def _locate(address: str) -> store.Location:
    return store.locate(address if "://" in address else f"tcp://{address}")


def advertised_address(address: str = "localhost:29500") -> str:
    """The address that a worker on this host would advertise in the job whose store is at `address`."""
    return store.listening_addresses(_locate(address))[1]


def _read_roster(location: store.Location, secret: bytes) -> Roster:
    if not (Path(location.path).is_file() if location.path else location.is_up()):
        raise RpcError(f"No store answers at {location}. Give the job's MASTER_ADDR:MASTER_PORT, while rank 0 runs.")
    try:
        opened = store.OpenStore(location, host=False).store
        key = read_log(opened, CURRENT_LOG_KEY).decode()
        roster = Roster.replay(read_log(opened, key) if key else b"", secret)
    except dist.DistError as error:
        raise RpcError(f"The store at {location} cannot be read ({str(error).splitlines()[0]}).") from None
    if roster.first is None:
        raise RpcError(roster.foreign or f"The store at {location} holds no farcall job.")
    return roster


def inspect_job(
    address: str,
    question: Literal["ping", "status", "stacks"],
    secret: str | None = None,
    timeout: float = 5.0,
) -> dict[str, Any]:
    """Ask every worker in the registry. Each entry of `workers` has a `report`, or an `error` and a `gone` flag."""
    key = os.fsencode(os.environ.get("FARCALL_SECRET", "") if secret is None else secret)
    roster = _read_roster(_locate(address), key)
    first = roster.first
    assert first is not None

    def ask(record: Record) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": record.name, "rank": record.rank, "host": record.host, "port": record.port}
        if not roster.started:
            return entry | {"error": "it is waiting for the job to start", "gone": False}
        head = frames.BATCH.pack(frames.QUESTION) + question.encode()
        try:
            answer = observer.ask(
                record.contact, first.incarnation, roster.uids[record.incarnation], key, head, timeout
            )
        except TimeoutError:
            return entry | {"error": f"no answer in {timeout:g} s: it is stopped, busy or cut off", "gone": False}
        except (OSError, ProtocolError, RefusedError) as error:
            return entry | {"error": str(error), "gone": isinstance(error, ConnectionRefusedError | RefusedError)}
        return entry | {"report": json.loads(answer[1:])}

    with ThreadPoolExecutor(32) as pool:
        workers = list(pool.map(ask, (roster.members[rank] for rank in sorted(roster.members))))
    return {
        "backend": first.backend,
        "world_size": first.world_size or None,
        "started": roster.started,
        "workers": workers,
    }
