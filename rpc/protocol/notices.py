"""What the members of a job and the launchers of its workers tell each other, through the store.

A launcher is no member, and may be on another host. Each notice is signed for the launcher's own random token.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import signing
from .records import Record
from .rendezvous import read_log


class Loss(NamedTuple):
    """To a launcher: the job has lost this incarnation of your worker, whose process may still be there."""

    name: str
    restarts: int  # As in its `Record`.
    reason: str
    is_eviction: bool


def _losses_key(launcher: str) -> str:
    return f"farcall/losses/{launcher}"


def post_loss(store: Any, secret: bytes, record: Record, reason: str, is_eviction: bool) -> None:
    key = _losses_key(record.launcher)
    store.append(key, signing.sign(secret, key, Loss(record.name, record.restarts, reason, is_eviction)._asdict()))


def losses(store: Any, secret: bytes, launcher: str, seen: set[bytes]) -> list[Loss]:
    """The losses that are not yet in `seen`, to which they are added. So a line that someone copies counts once."""
    key = _losses_key(launcher)
    found = []
    for text in map(bytes.strip, read_log(store, key).splitlines()):
        line = None if text in seen else signing.read(secret, key, text)
        if line is not None and line.is_authentic:
            seen.add(text)
            found.append(Loss(**line.fields))
    return found


def _end_key(secret: bytes, launcher: str, name: str) -> str:
    return "farcall/end/" + signing.signature(secret, "end", f"{launcher} {name}".encode()).decode()


def post_end(store: Any, secret: bytes, launcher: str, name: str) -> None:
    """To the members: this worker will not be started again, whatever restarts it has left."""
    store.set(_end_key(secret, launcher, name), "")


def has_ended(store: Any, secret: bytes, record: Record) -> bool:
    return bool(store.check([_end_key(secret, record.launcher, record.name)]))
