"""Values that are encoded now and decoded later, perhaps many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import private_copies
from farcall.rref.handle import RRef

from .decoder import Incoming, Sender
from .device_buffers import DeviceBuffer
from .message import Encoded
from .shared_globals import Bindings


class Parcel(NamedTuple):
    """A message in host memory of its own. A worker can keep it and pass it on without having its classes."""

    data: bytes
    parts: list[np.ndarray[Any, Any]]
    handles: Sequence[RRef[Any]]

    @classmethod
    def of(cls, encoded: Encoded) -> Parcel:
        on_host = [part if isinstance(part, memoryview) else part.cpu() for part in _own_parts(encoded.parts)]
        return cls(encoded.data, list(map(np.asarray, on_host)), encoded.handles)

    def open(self, sender: Sender, bindings: Bindings | None = None) -> Any:
        """Each opening gives a value of its own."""
        parts = private_copies([part.data for part in self.parts])
        return Incoming(sender, parts, self.handles, None, bindings).decode(self.data)


def _own_parts(parts: Sequence[Any]) -> list[Part]:
    return private_copies([part.finished() if type(part) is DeviceBuffer else part for part in parts])


def copy_of(encoded: Encoded, sender: Sender) -> Any:
    """What a message would be on arrival, if this worker had sent it to itself."""
    return Incoming(sender, _own_parts(encoded.parts), encoded.handles, None).decode(encoded.data)
