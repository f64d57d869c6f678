"""A copy of a global as it was at a call, for a receiver that fetches it after the program has changed it."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from farcall.rpc import torch_private
from farcall.rref.handle import RRef

from . import tensors
from .cached import Cached
from .lookup import MISSING

_NOT_NUMBERED = (type, FunctionType, Cached, CodeType, ModuleType, RRef)  # These keep their identity otherwise.
_next_numbers = itertools.count(1)
_numbers: Any = WeakIdKeyDictionary()


def number_of(value: object) -> int | None:
    """A number that tells an object apart on other workers too, so that globals which share it still do there."""
    kind = type(value)
    if not kind.__weakrefoffset__ or issubclass(kind, _NOT_NUMBERED):
        return None
    number: int = _numbers.setdefault(value, next(_next_numbers))
    return number


def set_aside(index: int) -> Any:
    """Stands in a pickle for an object that was left out of it. Restoring a snapshot replaces this function."""
    raise NotImplementedError


def size_of(value: object) -> int:
    """The bytes that a copy of an object that was set aside would take."""
    if isinstance(value, torch_private.ScriptModule):
        return sum(map(size_of, value.state_dict().values()))
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes() if tensors.has_own_memory(value) else value.numel() * value.itemsize
    return value.nbytes() if isinstance(value, torch.UntypedStorage) else 0


class _Weak(weakref.ref[Any]):
    """A snapshot must not keep a reference's value alive, nor a class that the notebook has defined anew."""


def copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """Copies an object that was set aside. `copies` keeps tied tensors tied."""
    if isinstance(value, RRef | type | FunctionType | Cached):
        return _Weak(value)
    if type(value) is torch.Tensor and not vars(value):  # This leaves its gradient and its graph behind.
        return copy.deepcopy(value.detach(), copies).requires_grad_(value.requires_grad)
    if isinstance(value, torch.Tensor | torch.UntypedStorage | torch_private.ScriptModule):
        return copy.deepcopy(value, copies)
    return value


class Snapshot(NamedTuple):
    """It is kept pickled, so that no copy's destructor runs unless the copy was needed."""

    data: bytes  # A pickle of the value, and then one of a dict of its objects by their numbers.
    buffers: list[bytes]
    aside: list[Any]
    size: int

    def restore(self) -> tuple[Any, dict[int, object]]:
        """The value, and its objects by their originals' numbers. The value is MISSING if a reference in it is gone."""
        aside = [each() if type(each) is _Weak else each for each in self.aside]
        if any(each is None for each in aside):
            return MISSING, {}
        unpickler = _SnapshotUnpickler(self, aside)
        value = unpickler.load()
        return value, unpickler.load()


class _SnapshotUnpickler(pickle.Unpickler):
    def __init__(self, snapshot: Snapshot, aside: list[Any]) -> None:
        super().__init__(io.BytesIO(snapshot.data), buffers=map(bytearray, snapshot.buffers))
        self._aside = aside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._aside.__getitem__ if found is set_aside else found
