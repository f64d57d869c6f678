"""Frames as TensorPipe's messages. It reads a tensor after the send has returned, so it is given copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from farcall.backends.base import ARRIVING_ON, Part
from farcall.backends.datapath.buffers import LARGE_PART, BufferPool, copy_into, scatter


class CarriedFrame(NamedTuple):
    head: bytes
    sizes: Sequence[int] = ()  # With 0 for a part that has a tensor of its own.
    joined: torch.Tensor | None = None  # The other parts.
    tensors: Mapping[int, torch.Tensor] = {}  # By the part's index.
    size: int = 0  # Of all the parts in host memory.
    is_refused: bool = False  # The receiver has no room for the parts, which are left out.


def pack(head: bytes, parts: Sequence[Part], pool: BufferPool) -> CarriedFrame:
    small = [part for part in parts if type(part) is memoryview and len(part) < LARGE_PART]
    large = [len(part) for part in parts if type(part) is memoryview and len(part) >= LARGE_PART]
    *starts, together = accumulate(map(len, small), initial=0)
    joined, *copies = pool.take([together, *large])
    scatter(joined, starts, small)
    unused = iter(copies)
    sizes = []
    tensors = {}
    for index, part in enumerate(parts):
        if not isinstance(part, memoryview):
            tensors[index] = part
        elif len(part) >= LARGE_PART:
            copy = next(unused)
            copy_into(copy, 0, part)
            tensors[index] = torch.frombuffer(copy, dtype=torch.uint8)
        sizes.append(0 if index in tensors else len(part))
    as_tensor = torch.frombuffer(joined, dtype=torch.uint8) if together else None
    return CarriedFrame(head, sizes, as_tensor, tensors, together + sum(large))


def unpack(packed: CarriedFrame, pool: BufferPool) -> list[Part]:
    """The small parts are copied out, so that keeping one does not keep all that travelled with it."""
    joined = memoryview(b"") if packed.joined is None else packed.joined.numpy().data
    starts = list(accumulate(packed.sizes[:-1], initial=0))
    kept = {index: _as_part(tensor) for index, tensor in packed.tensors.items()}
    return pool.gather(joined, starts, packed.sizes, kept)


def _as_part(tensor: torch.Tensor) -> Part:
    if tensor.is_cpu:
        return tensor.numpy().data
    # The carrier's streams are current only on its own thread.
    setattr(tensor, ARRIVING_ON, torch.cuda.current_stream(tensor.device))
    return tensor
