"""Looks at a running job from outside it, without joining."""

from __future__ import annotations

import os
import socket
import tempfile
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from farcall._local_jobs import WorkerAddress
from farcall.backends.net.errors import DeniedError, ProtocolError, RefusedError
from farcall.rpc import keys
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol import strangers
from farcall.rpc.protocol.records import Record, Roster, parser
from farcall.rpc.protocol.rendezvous import CURRENT_LOG_KEY, read_log
from farcall.rpc.startup import store

_LARGEST_FILE = 256 << 20


def advertised_address(address: str | None = None) -> str:
    """The address that a worker on this host would advertise in the job whose store is at `address`.

    With none, it is the one for a job on several hosts that meets in a file.
    """
    location = store.Location(path=os.devnull) if address is None else store.locate_address(address)
    return store.listening_addresses(location)[1]


def _current_log(location: store.Location) -> bytes:
    opened = store.OpenStore(location, host=False).store
    key = read_log(opened, CURRENT_LOG_KEY).decode(errors="replace")
    return read_log(opened, key) if key else b""


def _log_in_file(path: str) -> bytes:
    """Reads a copy, since a FileStore writes to the file that it opens, and may delete it."""
    import fcntl

    with tempfile.TemporaryDirectory() as directory, open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        data = file.read(_LARGEST_FILE)
        fcntl.flock(file, fcntl.LOCK_UN)
        if CURRENT_LOG_KEY.encode() not in data:
            return b""
        copy = Path(directory, "store")
        copy.write_bytes(data)
        return _current_log(store.Location(path=str(copy)))


def _read_roster(location: store.Location, key: keys.Key, trusts_network: bool, timeout: float) -> Roster:
    if not (Path(location.path).is_file() if location.path else location.is_up()):
        raise RpcError(f"No store answers at {location}. Give the job's MASTER_ADDR:MASTER_PORT, while rank 0 runs.")
    outcome: Future[bytes] = Future()

    def read() -> None:
        try:
            outcome.set_result(_log_in_file(location.path) if location.path else _current_log(location))
        except (RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0]
            outcome.set_exception(RpcError(f"The store at {location} cannot be read ({cause}). Check the address."))

    # Store calls block in C++, where neither Ctrl-C nor a deadline reaches.
    threading.Thread(target=read, name="farcall-store-reader", daemon=True).start()
    try:
        roster = Roster.replay(outcome.result(timeout), parser(key.secret))
    except TimeoutError:
        raise RpcTimeoutError(
            f"The store at {location} gave no answer in {timeout:g} s. Rank 0 is stopped, or the port is not the job's."
        ) from None
    if roster.strangers:
        me = f"this process on {socket.gethostname()!r}"
        error = strangers.mismatch(me, trusts_network, list(roster.strangers.values()))
        raise RpcError(f"{error} {key.origin} If the job was given `secret=`, put that in FARCALL_SECRET.")
    if roster.first is None:
        raise RpcError(f"The store at {location} holds no farcall job. Check the address, or start a worker.")
    return roster


def inspect_job(
    address: str,
    question: Literal["ping", "status", "stacks", "debug"],
    secret: str | None = None,
    timeout: float = 5.0,
) -> dict[str, Any]:
    """Ask every worker in the registry. Each entry of `workers` has a `report`, or an `error` and a `gone` flag."""
    location = store.locate_address(address)
    trusts_network = keys.trusts_network()
    key = keys.find_key(secret, trusts_network)
    return ask_all(location, key, trusts_network, question, timeout)


def address_of(record: Record, uid: int, job: str, location: store.Location) -> WorkerAddress:
    place = (record.host, record.port, record.local, record.incarnation)
    return WorkerAddress(record.name, location.url, job, uid, *place, record.trusts_network)


def ask_all(
    location: store.Location, key: keys.Key, trusts_network: bool, question: str, timeout: float
) -> dict[str, Any]:
    roster = _read_roster(location, key, trusts_network, timeout)
    assert roster.first is not None
    presumed_dead = roster.presumed_dead()
    incarnations = Counter(each.name for each in (*roster.former.values(), *roster.members.values()))

    def ask(record: Record) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": record.name, "rank": record.rank, "host": record.host, "port": record.port}
        entry["restarts"] = max(incarnations[record.name] - 1, record.restarts)
        if not roster.started:
            return entry | {"error": "it is waiting for the job to start", "gone": False}
        if record.incarnation in roster.former or record.incarnation in presumed_dead:
            return entry | {"error": "it died or left", "gone": True}  # Its port may be anyone's now.
        address = address_of(record, roster.uids[record.incarnation], roster.job, location)
        try:
            report = address.ask(key.secret, timeout, question)
        except TimeoutError:
            return entry | {"error": f"no answer in {timeout:g} s: it is stopped, busy or cut off", "gone": False}
        except (OSError, ProtocolError, RefusedError) as error:
            is_gone = isinstance(error, ConnectionRefusedError | RefusedError) and not isinstance(error, DeniedError)
            return entry | {"error": str(error), "gone": is_gone}
        return entry | {"report": report, "contact": address}

    names = {each.name for each in roster.members.values()}
    unreplaced = {each.rank: each for each in roster.former.values() if roster.started and each.name not in names}
    with ThreadPoolExecutor(32, "farcall-inspect") as pool:
        workers = list(pool.map(ask, (record for _, record in sorted((unreplaced | roster.members).items()))))
    # A refusal can also come from a firewall, so the other workers have the last word.
    live = {name for each in workers for name in each.get("report", {}).get("workers", ())}
    for each in workers:
        if each.get("gone") and each["name"] in live:
            each["gone"] = False
    return {
        "address": location.url.removeprefix("tcp://"),
        "backend": roster.first.backend,
        "world_size": roster.first.world_size or None,
        "started": roster.started,
        "workers": workers,
    }
