"""Fills a module or a dict in place from a published value. Everything is checked before anything is changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from farcall.rpc import hooks, torch_private
from farcall.rpc.codec import tensors

from .boxes import Box, is_distributed, local_boxes
from .messages import Region
from .shards import ChunkedTensor, Path, elements_of, is_extra_state, is_ordinary, leaves, name_of


class _TensorCopy(NamedTuple):
    path: Path
    target: Tensor
    address: int  # Of the whole tensor that the target is a part of, or 0 if that is sparse or the like.
    source: Tensor | Region
    is_left_to_module: bool = False


def check_target(target: object) -> None:
    if not isinstance(target, nn.Module | MutableMapping | list | Tensor):
        raise TypeError(f"`into` takes a module, a dict of tensors or a tensor, not {type(target)}.")


def _holds_tensors(value: object) -> bool:
    return isinstance(value, Tensor) or any(isinstance(each, Tensor | nn.Module) for each in leaves(value))


class Filling:
    """The value may have a `ChunkedTensor` for a tensor. The `regions` of those must then be given to `apply`."""

    def __init__(self, target: object, value: object, what: str) -> None:
        self._what = what
        self._copies: list[_TensorCopy] = []
        self._afterwards: list[Callable[[], object]] = []
        self._match((), target, value)

    def regions(self) -> list[Region]:
        return sorted({each.source for each in self._copies if isinstance(each.source, Region)})

    def _mismatch(self, path: Path, complaint: str) -> ValueError:
        return ValueError(f"Cannot load {self._what} into the target, which is unchanged. {name_of(path)} {complaint}.")

    def _difference(self, path: Path, published: str, own: str) -> ValueError:
        return self._mismatch(path, f"is {published} in the version, and {own} in the target")

    def _match(self, path: Path, target: Any, value: Any) -> None:
        if isinstance(target, Tensor):
            self._match_tensor(path, target, value)
            return
        if isinstance(value, nn.Module):
            value = value.state_dict()
        if isinstance(target, nn.Module):
            self._match_module(path, target, value)
        else:
            self._match_entries(path, target, value)

    def _match_module(self, path: Path, module: nn.Module, value: Any) -> None:
        """Unless it only has parameters and buffers, its own `load_state_dict` has the last word."""
        state = module.state_dict(keep_vars=True)
        first = len(self._copies)
        self._match_entries(path, state, value)
        if torch_private.has_plain_state(module):
            return
        if any(isinstance(each, ChunkedTensor) for each in value.values()) or any(map(is_distributed, state.values())):
            # Whole tensors would take the model's memory again. So it is filled first, and then loads its own.
            self._afterwards.append(partial(module.load_state_dict, state))
        else:
            self._copies[first:] = [each._replace(is_left_to_module=True) for each in self._copies[first:]]
            self._afterwards.append(partial(module.load_state_dict, value))

    def _match_entries(self, path: Path, target: Any, value: Any) -> None:
        is_alike = isinstance(value, Mapping if isinstance(target, Mapping) else list | tuple)
        if not is_alike or isinstance(value, ChunkedTensor):
            raise self._difference(path, _kind(value), _kind(target))
        wanted = _keys(target)
        given = _keys(value)
        for key in wanted:
            if key not in given:
                unexpected = [each for each in given if each not in wanted]
                hint = f", which has {name_of((*path, unexpected[0]))} instead" if unexpected else ""
                raise self._mismatch((*path, key), f"is missing from the version{hint}")
        for key in given:
            if key not in wanted:
                raise self._mismatch((*path, key), "is missing from the target")
            self._match_entry((*path, key), target, value[key])

    def _match_entry(self, path: Path, container: Any, value: Any) -> None:
        key = path[-1]
        if not is_extra_state(key) and _holds_tensors(container[key]):
            self._match(path, container[key], value)
        elif isinstance(value, Tensor | ChunkedTensor) and not is_extra_state(key):
            raise self._difference(path, _kind(value), _kind(container[key]))
        elif any(isinstance(each, ChunkedTensor) for each in leaves(value)):
            raise self._mismatch(path, "holds tensors in the version, and none in the target")
        elif not isinstance(container, MutableMapping | list):
            raise self._mismatch(path, "cannot be replaced where the target has it. Use a dict or a list")
        else:
            self._afterwards.append(partial(container.__setitem__, key, value))

    def _match_tensor(self, path: Path, target: Tensor, value: Any) -> None:
        if is_distributed(value):
            raise self._mismatch(path, "is one shard of a DTensor in the version. Publish all of them, with `step`")
        if not isinstance(value, Tensor | ChunkedTensor):
            raise self._difference(path, _kind(value), _kind(target))
        if getattr(value, "is_meta", False):
            raise self._mismatch(path, "was published from the meta device, and has no values")
        if nn.parameter.is_lazy(target) or target.is_meta:
            raise self._mismatch(path, "has no memory in the target. Use `to_empty`, or run a lazy module once")
        if _form(value) != _form(target):
            raise self._difference(path, _describe(value), _describe(target))
        for box, local in local_boxes(name_of(path), target):
            self._match_box(path, local, box, value)

    def _match_box(self, path: Path, local: Tensor, box: Box, value: Tensor | ChunkedTensor) -> None:
        address = 0
        if is_ordinary(local):
            if tensors.is_expanded(local):
                raise self._mismatch(path, "is an expanded view in the target. Clone it")
            tensors.check_storage(local)
            address = local.data_ptr()
        if isinstance(value, ChunkedTensor):
            for region, place in value.regions(box):
                self._copies.append(_TensorCopy(path, local.detach()[place.slices()], address, region))
        else:
            source = value if box.sizes == value.shape else value[box.slices()]
            self._copies.append(_TensorCopy(path, local, address, source))

    def apply(self, read: Callable[[Region, torch.dtype], Tensor] | None = None) -> None:
        copies = self._copies
        if read is not None:
            copies = [_with_bytes(each, read) for each in copies]
        copies = [each for each in self._without_ties(copies) if not each.is_left_to_module]
        needs_inference_mode = any(each.target.is_inference() for each in self._copies)
        # Ctrl-C waits, so that the target is never a mix of two versions.
        with hooks.Deferred(), torch.inference_mode() if needs_inference_mode else torch.no_grad():
            for copy in copies:
                copy.target.copy_(cast(Tensor, copy.source))
            for action in self._afterwards:
                action()

    def _without_ties(self, copies: list[_TensorCopy]) -> list[_TensorCopy]:
        """Most tensors are alone at their address, and need no closer look."""
        counts = Counter(each.address for each in copies if each.address)
        untied = [each for each in copies if counts[each.address] < 2]
        by_elements: dict[object, _TensorCopy] = {}
        for copy in [each for each in copies if counts[each.address] >= 2]:
            first = by_elements.setdefault(elements_of(copy.target), copy)
            if not _is_same(first.source, copy.source):
                raise self._mismatch(
                    copy.path, f"is tied to {name_of(first.path)} in the target, but not in the version"
                )
        return [*untied, *by_elements.values()]


def _with_bytes(copy: _TensorCopy, read: Callable[[Region, torch.dtype], Tensor]) -> _TensorCopy:
    return copy._replace(source=read(copy.source, copy.target.dtype)) if isinstance(copy.source, Region) else copy


def _keys(container: Any) -> Any:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _kind(value: object) -> str:
    return "a tensor" if isinstance(value, Tensor | ChunkedTensor) else f"of type {type(value).__name__}"


def _form(tensor: Any) -> tuple[object, ...]:
    """What two tensors must have in common for `copy_` to make one equal to the other."""
    if getattr(tensor, "is_quantized", False):
        return tensor.dtype, tensor.shape, tensor.qscheme()
    if tensor.layout is torch.strided:
        return tensor.dtype, tensor.shape
    if tensor.layout is torch.sparse_coo:
        return tensor.dtype, tensor.shape, tensor.layout
    return tensor.dtype, tensor.shape, tensor.layout, f"values of shape {tuple(tensor.values().shape)}"


def _describe(tensor: Tensor | ChunkedTensor) -> str:
    dtype, _, *more = _form(tensor)
    return ", ".join([f"{dtype} of shape {tuple(tensor.shape)}", *map(str, more)])


def _is_same(one: Any, other: Any) -> bool:
    """Bytes are compared, since NaN equals nothing."""
    if elements_of(one) == elements_of(other):
        return True
    return torch.equal(*(tensors.as_dense(each).flatten().contiguous().view(torch.uint8) for each in (one, other)))
