"""Boxes of elements in a tensor, and the box that a worker has of a `DTensor`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from farcall.rpc import torch_private


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    def volume(self) -> int:
        return math.prod(self.sizes)

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))

    def overlap(self, other: Box) -> Box:
        """Its volume is 0 if there is none."""
        pairs = list(zip(self.slices(), other.slices(), strict=True))
        starts = tuple(max(one.start, two.start) for one, two in pairs)
        stops = [min(one.stop, two.stop) for one, two in pairs]
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def within(self, outer: Box) -> Box:
        """The same box, counted from the corner of the other."""
        return Box(tuple(own - corner for own, corner in zip(self.offsets, outer.offsets, strict=True)), self.sizes)


def is_distributed(value: object) -> bool:
    """The module is slow to import, and until then there can be no `DTensor`. Another thread may be importing it."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_boxes(name: str, tensor: Any) -> list[tuple[Box, torch.Tensor]]:
    """The elements that this worker has of a tensor, with their place in it. The list is empty if it has none."""
    if not is_distributed(tensor):
        return [(Box.whole(tensor.shape), tensor)] if tensor.numel() else []
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name} is a DTensor of partial values. Reduce it first, with `redistribute`.")
    local = tensor.detach().to_local()
    if tensor.device_mesh.get_coordinate() is None or not local.numel():
        return []
    boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in torch_private.chunks_of(tensor)]
    if _has_gaps(tensor) or [box.sizes for box in boxes] != [tuple(local.shape)]:
        raise ValueError(
            f"{name} has the placements {tensor.placements}, and its local shard of shape {tuple(local.shape)} is not "
            "one box of the whole. Redistribute it first, to Shard or Replicate placements."
        )
    return [(boxes[0], local)]


def _has_gaps(tensor: Any) -> bool:
    """A strided shard is one box only if later dimensions of the mesh split it as far, as under FSDP over TP."""
    placements = tensor.placements
    for index, placement in enumerate(placements):
        factor = torch_private.split_factor_of(placement)
        later = [
            each
            for each in range(index + 1, len(placements))
            if factor > 1 and getattr(placements[each], "dim", None) == placement.dim
        ]
        if math.prod(map(tensor.device_mesh.size, later)) != factor:
            return True
    return False
