"""Keeps CUDA work in order when a value passes from one thread's streams to another's."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Marks:
    """The point that the current streams have reached, and the tensors that other streams may go on to use."""

    def __init__(self, devices: Sequence[torch.device], tensors: Sequence[torch.Tensor] = ()) -> None:
        self._events = [(device, torch.cuda.current_stream(device).record_event()) for device in devices]
        self._tensors = tensors

    def follow(self) -> None:
        """Make this thread's current streams wait for that point."""
        for device, event in self._events:
            torch.cuda.current_stream(device).wait_event(event)
        for tensor in self._tensors:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
