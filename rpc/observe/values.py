"""The values that a worker owns: their sizes, their holders, and which of them have leaked."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np
import torch

from farcall.rpc import streams
from farcall.rpc.codec import failures
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.values.references import References
from farcall.rpc.errors import RRefLeakError

_MOST_OBJECTS = 100_000
MOST_LISTED = 20
_qualname_of = vars(type)["__qualname__"].__get__  # This bypasses a metaclass, which could run a user's code.


@dataclass(frozen=True)
class RRefInfo:
    """One live value. `holders` are the other workers that hold it, and `source` the line that made it."""

    owner: str
    type: str
    tensor_bytes: int
    age: float
    holders: tuple[str, ...]
    source: str

    def __str__(self) -> str:
        held = f"held by {', '.join(self.holders)}" if self.holders else "held only there"
        return (
            f"{self.type} ({self.tensor_bytes} B, {self.age:.1f} s old) on {self.owner}, {held}, made at {self.source}"
        )


def tensor_bytes(value: object) -> int:
    """The bytes of the tensors and arrays that the value leads to, without running any of its code."""
    sizes: dict[int, int] = {}
    for kind, alike in streams.objects_in(value, _MOST_OBJECTS):
        if kind is np.ndarray:
            sizes |= {id(array): array.nbytes for array in alike}
        elif issubclass(kind, torch.Tensor):
            for tensor in alike:
                # It may have no storage that can be seen.
                with failures.whatever_it_raises(), torch.DisableTorchFunctionSubclass():
                    pieces = [tensor] if tensor.layout is torch.strided else streams.dense_pieces(tensor)
                    storages = [each.untyped_storage() for each in pieces]
                    sizes |= {each.data_ptr(): each.nbytes() for each in storages if each.data_ptr()}
    return sum(sizes.values())


class Values:
    def __init__(self, control_plane: ControlPlane, membership: Membership, references: References) -> None:
        self._control_plane = control_plane
        self._ledger = control_plane.control.ledger
        self._membership = membership
        self._references = references

    def _holders(self) -> dict[int, set[int]]:
        holders = {ref: set(entry.holders) for ref, entry in self._ledger.owned.items()}
        for pin in self._ledger.pins.values():
            if pin.ref in holders and pin.to != self._membership.me.uid:
                holders[pin.ref].add(pin.to)
        return holders

    def report(self) -> list[RRefInfo]:
        holders = self._control_plane.run(self._holders)
        found = []
        for ref, slot in self._references.slots().items():
            content = slot.value if slot.error is None else slot.error
            kind = _qualname_of(type(content)) if slot.is_filled else "(being made)"
            names = tuple(sorted(self._membership.peer_of(uid).name for uid in holders.get(ref, ())))
            file, line = slot.origin
            source = f"{file}:{line}" if line else file
            age = time.monotonic() - slot.born
            found.append(RRefInfo(self._membership.me.name, kind, tensor_bytes(slot.value), age, names, source))
        return found

    def leak_error(self) -> RRefLeakError | None:
        leaks = [each for each in self.report() if each.holders] if self._ledger.owned else []
        if not leaks:
            return None
        lines = [f"Leaking RRef: {each}" for each in leaks[:MOST_LISTED]]
        if len(leaks) > MOST_LISTED:
            lines.append(f"... and {len(leaks) - MOST_LISTED} more.")
        lines.append("Drop these references before shutdown, and break cycles across workers.")
        return RRefLeakError("\n".join(lines))

    def counts(self) -> dict[str, int]:
        """Under torch's names."""
        ledger = self._ledger
        return self._control_plane.run(
            lambda: {
                "num_owner_rrefs": len(ledger.owned),
                "num_forks": sum(len(entry.holders) for entry in ledger.owned.values()),
                "num_pending_users": sum(share.asking for share in ledger.held.values()),
            }
        )
