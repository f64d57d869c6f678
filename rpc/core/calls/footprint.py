"""Tells whether a value shares memory with some tensors, as a `state_dict`'s entries do with a module's parameters."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from farcall.rpc import torch_private

# The values through which a message can read a tensor's memory.
HOLDERS = (
    Tensor,
    np.ndarray,
    torch.UntypedStorage,
    torch.TypedStorage,
    torch_private.ScriptModule,
    torch_private.NativeScriptModule,
)

AddressRange = tuple[int, int]  # The address of the first byte, and of the one after the last.


class Footprint:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._addresses = _addresses_of(tensors)
        self._ids = set(map(id, tensors))
        found = [_span_of_tensor(tensor) for tensor in tensors]
        # A sparse tensor, or a subclass that wraps others, does not say where its memory is.
        self._is_unknown = None in found
        spans = sorted(span for span in found if span is not None)
        self._starts = [start for start, _ in spans]
        self._furthest_ends = list(itertools.accumulate((end for _, end in spans), max))

    def describes(self, tensors: Sequence[Tensor]) -> bool:
        """A quick look at whether these are still the same tensors, in the same places."""
        return self._addresses == _addresses_of(tensors) and self._ids.issuperset(map(id, tensors))

    def overlaps(self, value: Any) -> bool:
        """For one of `HOLDERS`, or a part of a frame. When in doubt, it says yes."""
        if self._is_unknown or id(value) in self._ids:
            return True
        if isinstance(value, Tensor):
            span = _span_of_tensor(value)  # Without one, the pickler goes on to meet the tensors that it is made of.
        elif isinstance(value, memoryview):
            span = _span_of_array(np.asarray(value))
        elif isinstance(value, np.ndarray):
            span = _span_of_array(value)
        elif isinstance(value, torch.UntypedStorage):
            span = _span_of_storage(value)
        else:
            return True
        if span is None:
            return False
        start, end = span
        count = bisect.bisect_left(self._starts, end)
        return count > 0 and self._furthest_ends[count - 1] > start


def _addresses_of(tensors: Sequence[Tensor]) -> list[int] | None:
    try:
        with torch.DisableTorchFunction():
            return list(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # One of them has no storage.
        return None


def _span_of_tensor(tensor: Tensor) -> AddressRange | None:
    try:
        with torch.DisableTorchFunction():
            return _span_of_storage(Tensor.untyped_storage(tensor))
    except RuntimeError:  # It has no storage, or one that is only a stand-in.
        return None


def _span_of_storage(storage: torch.UntypedStorage) -> AddressRange:
    start = storage.data_ptr()
    return start, start + storage.nbytes()


def _span_of_array(array: np.ndarray[Any, Any]) -> AddressRange:
    start = np.asarray(array).ctypes.data
    return start, start + array.nbytes
