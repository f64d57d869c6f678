"""Keeps tied tensors tied: those of one message that cover the same bytes, and parameters inside another tensor."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reducing import Reduced
from .tensors import DTYPE_NAMES, DTYPES, bytes_spanned, is_dense


def _footprint(tensor: Tensor) -> Hashable | None:
    """Equal for tensors that cover the same bytes. None for one whose elements are not simply those bytes."""
    if tensor.is_conj() or tensor.is_neg() or not (tensor.nbytes and tensor.data_ptr()):
        return None
    if is_dense(tensor):
        return tensor.device, tensor.data_ptr(), tensor.nbytes
    steps = {stride: size for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1}
    if 0 in steps or len(steps) < sum(size > 1 for size in tensor.shape):
        return None
    return tensor.device, tensor.data_ptr(), tensor.itemsize, frozenset(steps.items())


class _Extent(NamedTuple):
    device: str
    start: int
    end: int
    tensor: Tensor


def _extent(tensor: Tensor) -> _Extent:
    start = tensor.data_ptr()
    return _Extent(str(tensor.device), start, start + bytes_spanned(tensor), tensor)


class Ties:
    """Finds the ties among the strided tensors of one message. `add` needs subclasses' `__torch_function__` off."""

    __slots__ = ("_by_footprint", "_others", "by_address", "inner")

    def __init__(self) -> None:
        self.by_address: dict[int, Tensor] = {}  # The first tensor at each address. Most messages need no more.
        self.inner: list[Tensor] = []  # Parameters that are only a part of their storage.
        self._others: list[Tensor] = []
        self._by_footprint: dict[Hashable, Tensor] = {}

    def add(self, tensor: Tensor) -> Reduced | None:
        """How to make it from an earlier tensor, if one covers the same bytes."""
        if isinstance(tensor, torch.nn.Parameter) and tensor.nbytes < tensor.untyped_storage().nbytes():
            self.inner.append(tensor)
        neighbour = self.by_address.setdefault(tensor.data_ptr(), tensor)
        if neighbour is tensor:
            return None
        self._others.append(tensor)
        self._by_footprint.setdefault(_footprint(neighbour), neighbour)
        footprint = _footprint(tensor)
        earlier = self._by_footprint.setdefault(footprint, tensor)
        if footprint is None or earlier is tensor:
            return None
        if is_dense(tensor):
            return view_of, (earlier, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), 0)
        # The earlier tensor arrives without its gaps, and so with other strides.
        dims = {stride: dim for dim, stride in enumerate(earlier.stride()) if earlier.shape[dim] > 1}
        order = [dims.get(stride, 0) for stride in tensor.stride()]
        return reordered, (earlier, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), order)

    def at(self, addresses: Collection[int]) -> list[Tensor]:
        """The tensors that begin at these addresses."""
        with torch.DisableTorchFunctionSubclass():
            return [each for each in (*self.by_address.values(), *self._others) if each.data_ptr() in addresses]

    def nestings(self) -> list[tuple[Any, ...]]:
        """The arguments of `nest`. A parameter may come before the tensor around it, so these follow the value."""
        with torch.DisableTorchFunctionSubclass():
            wanted = set(map(_footprint, self.inner))
            found = []
            extents = [_extent(each) for each in (*self.by_address.values(), *self._others) if _footprint(each)]
            outer = None
            for each in sorted(extents, key=lambda each: (each.device, each.start, -each.end)):
                tensor = each.tensor
                if outer is None or each.device != outer.device or each.end > outer.end:
                    if is_dense(tensor):
                        outer = each
                    continue
                offset, misalignment = divmod(each.start - outer.start, tensor.itemsize)
                if _footprint(tensor) in wanted and not misalignment:
                    place = (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), offset)
                    found.append((tensor, outer.tensor, *place))
        return found


def view_of(other: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """It shares the storage, so that `torch.save` sees the tie too, but not the version counter."""
    with torch.DisableTorchFunctionSubclass():
        empty = torch.empty(0, dtype=DTYPES[dtype], device=other.device)
        return empty.set_(other.untyped_storage(), offset, shape, strides)


def reordered(other: Tensor, dtype: str, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    with torch.DisableTorchFunctionSubclass():
        return view_of(other, dtype, shape, [other.stride(dim) for dim in order], 0)


def nest(nestings: Iterable[tuple[Any, ...]]) -> None:
    with torch.DisableTorchFunctionSubclass():
        for inner, *place in nestings:
            inner.data = view_of(*place)
