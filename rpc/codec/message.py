"""A value as it goes into a frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import private_copies
from farcall.rref.handle import RRef


class Encoded:
    def __init__(
        self,
        data: bytes,
        parts: Sequence[Part],
        size: int,
        handles: Sequence[RRef[Any]],
        differentiable: Sequence[torch.Tensor],
    ) -> None:
        self.data = data  # The pickle.
        self.parts = parts  # They may be the value's own memory, or device buffers that only the CUDA sender can send.
        self.size = size  # Of the pickle and the parts together.
        self.handles = handles  # The references in the value.
        self.differentiable = differentiable  # Its tensors that require grad.

    def with_parts(self, parts: Sequence[Part]) -> Encoded:
        return Encoded(self.data, parts, self.size, self.handles, self.differentiable)

    def copied(self) -> Encoded:
        """The same message, in memory of its own."""
        return self.with_parts(private_copies(self.parts))


def only_pickle(data: bytes) -> Encoded:
    return Encoded(data, (), len(data), (), ())


NOTHING: Final = only_pickle(b"")
