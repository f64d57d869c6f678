"""The one function that picks a frame's route."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import torch

from .base import Part

INLINE = "inline"  # The parts are joined to the head, among the small frames.
SHARED = "shared"  # The parts go through shared memory, and the head among the small frames.
STREAMED = "streamed"  # On a connection of its own, so that small frames never wait behind it.
CARRIED = "carried"  # By TensorPipe.

# Below these sizes the route's own work costs more than the copies that it saves.
SHARED_FROM = 32 << 10
STREAMED_FROM = 128 << 10
NEVER = float("inf")
_bytes_in = attrgetter("nbytes")


def gpu_of(parts: Sequence[Part]) -> torch.device | None:
    """The device of the first GPU tensor, if there is one. Such a frame always goes by the carrier."""
    return next((part.device for part in parts if not isinstance(part, memoryview)), None)


def pick(parts: Sequence[Part], carried_from: float, can_share: bool) -> str:
    """`carried_from` is the size from which the pair uses the carrier: 0 for every frame, or NEVER."""
    size = sum(map(_bytes_in, parts))
    if size >= carried_from:
        return CARRIED
    if size < SHARED_FROM:
        return INLINE
    if can_share:
        return SHARED
    return INLINE if size < STREAMED_FROM else STREAMED
