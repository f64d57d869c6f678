"""Fills a module or a dict in place from a published value. Everything is checked before anything is changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from farcall.rpc import hooks, torch_private
from farcall.rpc.codec import tensors

from .boxes import Box, is_distributed, local_boxes
from .messages import Region
from .shards import ChunkedTensor, Path, elements_of, is_extra_state, leaves, name_of


class _TensorCopy(NamedTuple):
    path: Path
    target: Tensor
    source: Tensor | Region


def check_target(target: object) -> None:
    if not isinstance(target, nn.Module | MutableMapping | list | Tensor):
        raise TypeError(f"`into` takes a module, a dict of tensors or a tensor, not a {type(target).__name__}.")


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

    def _match(self, path: Path, target: Any, value: Any) -> None:
        if isinstance(target, Tensor):
            self._match_tensor(path, target, value)
            return
        if isinstance(value, nn.Module):
            value = value.state_dict()
        if isinstance(target, nn.Module):
            state = target.state_dict(keep_vars=True)
            self._match_entries(path, state, value)
            if not torch_private.has_plain_state(target):
                # This copies nothing again. But hooks run, and extra state and entries that are copies arrive.
                self._afterwards.append(partial(target.load_state_dict, state))
        else:
            self._match_entries(path, target, value)

    def _match_entries(self, path: Path, target: Any, value: Any) -> None:
        if not isinstance(value, Mapping if isinstance(target, Mapping) else list | tuple) or isinstance(
            value, ChunkedTensor
        ):
            raise self._mismatch(path, f"is a {_kind(value)} there, and a {_kind(target)} in the target")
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
            raise self._mismatch(path, f"is a tensor there, and a {_kind(container[key])} in the target")
        elif any(isinstance(each, ChunkedTensor) for each in leaves(value)):
            raise self._mismatch(path, "holds tensors there, and none in the target")
        elif not isinstance(container, MutableMapping | list):
            raise self._mismatch(path, f"cannot be replaced in a {_kind(container)}. Use a dict or a list")
        else:
            self._afterwards.append(partial(container.__setitem__, key, value))

    def _match_tensor(self, path: Path, target: Tensor, value: Any) -> None:
        if is_distributed(value):
            raise self._mismatch(path, "is one shard of a DTensor there. Publish all of them, with `step`")
        if not isinstance(value, Tensor | ChunkedTensor):
            raise self._mismatch(path, f"is a {_kind(value)} there, and a tensor in the target")
        if nn.parameter.is_lazy(target) or target.is_meta or getattr(value, "is_meta", False):
            raise self._mismatch(path, "has no memory yet. Use `to_empty` on a meta module, and run a lazy one once")
        if (value.dtype, value.shape, value.layout) != (target.dtype, target.shape, target.layout):
            raise self._mismatch(path, f"is {_form(value)} there, and {_form(target)} in the target")
        for box, local in local_boxes(name_of(path), target):
            self._match_box(path, local, box, value)

    def _match_box(self, path: Path, local: Tensor, box: Box, value: Tensor | ChunkedTensor) -> None:
        if local.layout is torch.strided and tensors.is_expanded(local):
            raise self._mismatch(path, "is an expanded view in the target. Clone it")
        if tensors.has_own_memory(local):
            tensors.check_storage(local)
        if isinstance(value, ChunkedTensor):
            self._copies += [_TensorCopy(path, local[place.slices()], region) for region, place in value.regions(box)]
        else:
            self._copies.append(_TensorCopy(path, local, value if box.sizes == value.shape else value[box.slices()]))

    def apply(self, read: Callable[[Region, torch.dtype], Tensor] | None = None) -> None:
        pairs: dict[object, tuple[Path, Tensor, Tensor]] = {}
        for path, target, source in self._copies:
            if isinstance(source, Region):
                assert read is not None
                source = read(source, target.dtype)
            key = elements_of(target) if tensors.has_own_memory(target) else id(target)
            first, _, tied = pairs.setdefault(key, (path, target, source))
            if tied is not source and not _is_same(tied, source):
                raise self._mismatch(path, f"is tied to {name_of(first)} in the target, but differs from it there")
        needs_inference_mode = any(target.is_inference() for _, target, _ in pairs.values())
        # Ctrl-C waits, so that the target is never a mix of two versions.
        with hooks.Deferred(), torch.inference_mode() if needs_inference_mode else torch.no_grad():
            for _, target, source in pairs.values():
                target.copy_(source)
            for action in self._afterwards:
                action()


def _keys(container: Any) -> Any:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _kind(value: object) -> str:
    return "tensor" if isinstance(value, Tensor | ChunkedTensor) else type(value).__name__


def _form(tensor: Tensor | ChunkedTensor) -> str:
    layout = "" if tensor.layout is torch.strided else f" in {tensor.layout}"
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}{layout}"


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Bytes are compared, since NaN equals nothing."""
    if elements_of(one) == elements_of(other):
        return True
    return torch.equal(*(tensors.as_dense(each).flatten().contiguous().view(torch.uint8) for each in (one, other)))
