"""Frames as TensorPipe's messages. It reads a tensor after the send has returned, so it is given copies."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from farcall.backends.base import ARRIVING_ON, Part
from farcall.backends.datapath.buffers import LARGE_PART, BufferPool, copy_into, scatter


class CarriedFrame(NamedTuple):
    head: bytes
    sizes: Sequence[int] = ()  # With -1 for a part that has a tensor of its own.
    joined: torch.Tensor | None = None  # The other parts.
    tensors: Sequence[torch.Tensor] = ()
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
    tensors = []
    for part in parts:
        if isinstance(part, memoryview) and len(part) < LARGE_PART:
            sizes.append(len(part))
            continue
        if isinstance(part, memoryview):
            copy = next(unused)
            copy_into(copy, 0, part)
            part = torch.frombuffer(copy, dtype=torch.uint8)
        sizes.append(-1)
        tensors.append(part)
    as_tensor = torch.frombuffer(joined, dtype=torch.uint8) if together else None
    return CarriedFrame(head, sizes, as_tensor, tensors, together + sum(large))


def unpack(packed: CarriedFrame, pool: BufferPool) -> list[Part]:
    """The small parts are copied out, so that keeping one does not keep all that travelled with it."""
    joined = memoryview(b"") if packed.joined is None else packed.joined.numpy().data
    sizes = [size for size in packed.sizes if size >= 0]
    starts = list(accumulate(sizes[:-1], initial=0))
    small = iter(pool.gather(joined, starts, sizes) if sizes else ())
    own = map(_as_part, packed.tensors)
    return [next(small) if size >= 0 else next(own) for size in packed.sizes]


def _as_part(tensor: torch.Tensor) -> Part:
    if tensor.is_cpu:
        return tensor.numpy().data
    # The carrier's streams are current only on its own thread.
    setattr(tensor, ARRIVING_ON, torch.cuda.current_stream(tensor.device))
    return tensor
