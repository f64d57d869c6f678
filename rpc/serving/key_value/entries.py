"""The entries of `kv`, and how they travel between the workers that keep them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from farcall.rpc import hooks
from farcall.rpc.codec import failures
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.codec.encoder import Terms
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.core import current
from farcall.rpc.errors import SerializationError
from farcall.rpc.runtime import modes
from farcall.rpc.serving.steps import ServingContext

log = logging.getLogger("farcall")

# The uid of the primary that made a change, and its count of changes. A later primary has a higher uid.
Version = tuple[int, int]
# The program's keys are strings. An int is a worker's uid, and its value lists that worker's changes that are done.
Key = str | int

_BATCH_BYTES = 16 << 20
_BATCH_KEYS = 1000
_KEY_OVERHEAD = 1024  # More than a message spends on one entry beside its key and its value.


class KvEntry(NamedTuple):
    version: Version
    value: object  # Or a `Sealed` one.


class Sealed(NamedTuple):
    """A value that a worker can keep and pass on without having its classes or its GPU."""

    parcel: Parcel | None
    sealed_by: int
    is_on_gpu: bool = False
    problem: str = ""  # Why there is no parcel.


KeyChange = tuple[Key, KvEntry | None]  # None removes the key.


def opened(entry: KvEntry) -> KvEntry:
    sealed = entry.value
    if type(sealed) is not Sealed:
        return entry
    if sealed.parcel is None:
        raise SerializationError(f"{sealed.problem} It was lost with the worker that had it. Set it again.")
    sender = current.agent().membership.peer_of(sealed.sealed_by)
    with modes.UsingModes():
        return KvEntry(entry.version, sealed.parcel.open(sender.definitions))


def _without_copy(key: Key, problem: str) -> Sealed:
    log.warning("The value of the kv key %r cannot be copied, and will be lost with this worker. %s", key, problem)
    return Sealed(None, 0, problem=problem)


def _seal(key: str, value: object) -> Sealed:
    if type(value) is Sealed:
        return value
    me = current.agent().uid
    try:
        encoded = hooks.state(ServingContext).encode(value, f"the value of the key {key!r}")
        return Sealed(Parcel.of(encoded), me, DeviceBuffer in map(type, encoded.parts))
    except Exception as error:  # One bad value must not hold up the other keys.
        return _without_copy(key, failures.describe(error))


def pack_batch(changes: Sequence[KeyChange], start: int, terms: Terms) -> list[KeyChange]:
    """As many of the changes from `start` on as suit one message. It runs the values' own code."""
    batch: list[KeyChange] = []
    total_size = 0
    total_parts = 0
    while start + len(batch) < len(changes) and total_size < _BATCH_BYTES and len(batch) < _BATCH_KEYS:
        key, entry = changes[start + len(batch)]
        total_size += _KEY_OVERHEAD + len(str(key).encode(errors="replace"))
        if entry is not None and isinstance(key, str):
            sealed = _seal(key, entry.value)
            if sealed.parcel is not None:
                total_size += len(sealed.parcel.data) + sum(part.nbytes for part in sealed.parcel.parts)
                total_parts += len(sealed.parcel.parts)
            entry = KvEntry(entry.version, sealed)
        if total_size > terms.max_message_bytes or total_parts > terms.max_tensors:
            if not batch and entry is not None:
                problem = f"The value of {key!r} is over the max_message_bytes or max_tensors of {terms.receiver!r}."
                entry = KvEntry(entry.version, _without_copy(key, problem))
            return batch or [(key, entry)]
        batch.append((key, entry))
    return batch


def unpack_batch(batch: Sequence[KeyChange]) -> list[KeyChange]:
    return [(key, None if entry is None else _opened_if_possible(entry)) for key, entry in batch]


def _opened_if_possible(entry: KvEntry) -> KvEntry:
    """Opening fetches what the value needs from its sender's `__main__`, which cannot wait until the sender is dead."""
    if type(entry.value) is not Sealed or entry.value.is_on_gpu:
        return entry
    try:
        return opened(entry)
    except Exception:  # This worker may never have to read it, and can still pass it on.
        return entry
