"""Reads a value as a pickle of it would, in order to tell later whether it has changed."""

from __future__ import annotations

import copy
import hashlib
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from farcall.backends.datapath.buffers import all_memory
from farcall.rref.handle import RRef

from . import library, lookup, modules, pickling_thread, script, tensors
from .cached import Cached
from .pickling_thread import this_thread


def _set_aside(index: int) -> Any:
    """Stands in a pickle for an object that was left out of it. Unpickling a snapshot replaces this function."""
    raise NotImplementedError


class Contents(cloudpickle.Pickler):  # type: ignore[misc]
    """What one value holds now. Classes, modules and references count by identity, and all else by content."""

    def __init__(self, value: object, copy_up_to: int = 0, unless_digest: bytes | None = None) -> None:
        """It also takes a snapshot of a value of at most `copy_up_to` bytes, unless that has the given digest."""
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, 5, self._buffers.append)
        self._hash = hashlib.sha256(usedforsecurity=False)
        self._aside: list[Any] = []
        self._insides: list[object] = []  # What the objects that were set aside hold, and is yet to be read.
        self.size = 0  # Of its pickle, which leaves out tensors and arrays.
        self.is_readable = True
        self.snapshot: Snapshot | None = None
        self.objects: list[object] = []  # All that it reaches, except builtin scalars and containers.
        self.definitions: list[Any] = []  # The functions and classes among those that have no importable name.
        self.releases: list[Callable[[], object]] = []
        self._guard = pickling_thread.new_guard()
        outer = this_thread.encoder
        try:
            this_thread.encoder = self
            self.digest = self._read(value)
            if copy_up_to and self.digest != unless_digest:
                self.snapshot = self._copy(copy_up_to)
        except Exception:  # What cannot be read counts as changed. If it cannot be sent either, that attempt says why.
            self.digest = os.urandom(16)
            self.is_readable = False
        finally:
            this_thread.encoder = outer
            for release in self.releases:
                release()

    def _read(self, value: object) -> bytes:
        self.dump(value)
        self.size = self._file.tell()
        while self._insides:
            self.dump(self._insides.pop())
        for buffer in self._buffers:
            self._hash.update(buffer.raw())
        self._hash.update(self._file.getbuffer())
        return self._hash.digest()

    def reducer_override(self, value: Any) -> Any:
        if value is _set_aside:
            return NotImplemented
        kind = type(value)
        if kind is FunctionType or kind is Cached or issubclass(kind, type):
            return self._reduce_definition(value)
        self.objects.append(value)
        if self._guard is not None:
            self._guard(self, value)
        if issubclass(kind, torch.Tensor):
            self._read_tensor(value)
        elif issubclass(kind, torch.UntypedStorage):
            self._read_tensor(tensors.bytes_of(value))
        elif issubclass(kind, (RRef, ModuleType, *script.KINDS)):
            self._hash.update(b"%d," % id(value))
            if issubclass(kind, torch.jit.ScriptModule):
                self._insides.append(value.state_dict())
        elif issubclass(kind, torch.nn.Module):
            return modules.reduce(value)
        else:
            return library.reduce(value)
        return self._put_aside(value)

    def _put_aside(self, value: object) -> tensors.Reduced:
        self._aside.append(value)
        return _set_aside, (len(self._aside) - 1,)

    def _reduce_definition(self, value: Any) -> tensors.Reduced:
        if lookup.is_imported(value):
            self._hash.update(b"%d," % id(value))
        elif isinstance(value, type):
            self.definitions.append(value)
            self._hash.update(b"%d," % id(value))
        else:
            self.definitions.append(value)
            self._insides.append(_inside_of(value))
        return self._put_aside(value)

    def _read_tensor(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            self._insides.append((type(tensor), tensor.requires_grad, vars(tensor)))
            if tensor.is_nested:
                self._insides.append(tensor.detach().unbind())
                return
            self._hash.update(repr((tensor.dtype, tensor.device, tensor.layout, tensor.shape)).encode())
            if tensor.is_quantized:
                self._insides.append((tensor.int_repr(), tensor.dequantize()))
            elif tensor.is_mkldnn:
                self._insides.append(tensor.detach().to_dense())
            elif tensor.layout in tensors.SPARSE_LAYOUTS:
                self._insides.append(tensors.reduce_sparse(tensor.detach())[1])
            elif tensors.has_own_memory(tensor) and tensor.numel() and not tensor._is_zerotensor():
                self._read_elements(tensor.detach())

    def _read_elements(self, tensor: torch.Tensor) -> None:
        self._hash.update(repr(tensor.stride()).encode())
        dense = tensors.without_repeats(tensor).resolve_conj().resolve_neg().cpu()
        if not tensors.is_dense(dense):
            dense = dense.contiguous()
        start = dense.data_ptr() - 1
        self._hash.update(all_memory(dense)[start : start + dense.nbytes])

    def _copy(self, most_bytes: int) -> Snapshot | None:
        """None if the value is larger than that, or cannot be copied."""
        try:
            size = self.size + sum(each.raw().nbytes for each in self._buffers) + sum(map(_size_of, self._aside))
            if size > most_bytes:
                return None
            copies: dict[int, Any] = {}
            with torch.inference_mode(False):
                aside = [_Kept(_weak_reference(each), _copy_of(each, copies)) for each in self._aside]
        except Exception:
            return None
        data = bytes(self._file.getbuffer()[: self.size])
        return Snapshot(data, [bytes(each.raw()) for each in self._buffers], aside, size)


def _inside_of(function: Any) -> object:
    """What travels with a function, apart from the globals that all of a notebook's functions share."""
    if type(function) is Cached or library.reduce_function(function) or modules.reduce_compiled_function(function):
        return function.__wrapped__, dict(vars(function).get("registry", {}))
    code = function.__code__
    used = {}
    if function.__globals__ is not vars(sys.modules[lookup.MAIN]):
        used = {name: function.__globals__.get(name) for name in lookup.globals_in(code)}
    defaults = (function.__defaults__, function.__kwdefaults__)
    return id(code), hash(code), defaults, function.__closure__, vars(function), used


def _size_of(value: object) -> int:
    if isinstance(value, torch.jit.ScriptModule):
        return sum(map(_size_of, value.state_dict().values()))
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes() if tensors.has_own_memory(value) else value.numel() * value.itemsize
    return value.nbytes() if isinstance(value, torch.UntypedStorage) else 0


def _weak_reference(value: object) -> weakref.ref[Any] | None:
    return weakref.ref(value) if isinstance(value, torch.Tensor | RRef) else None


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` keeps tied tensors tied."""
    if isinstance(value, RRef):  # A snapshot must not keep the reference's value alive.
        return lookup.MISSING
    if type(value) is torch.Tensor and not vars(value):  # This leaves its gradient and its graph behind.
        return copy.deepcopy(value.detach(), copies).requires_grad_(value.requires_grad)
    if isinstance(value, torch.Tensor | torch.UntypedStorage | torch.jit.ScriptModule):
        return copy.deepcopy(value, copies)
    return value


class _Kept(NamedTuple):
    """An object that was set aside from a snapshot's pickle."""

    original: weakref.ref[Any] | None  # For a tensor or a reference.
    copy: Any  # MISSING for a reference.


class Snapshot(NamedTuple):
    """A value as it was. It is kept pickled, so that no copy's destructor runs unless the copy was needed."""

    data: bytes
    buffers: list[bytes]
    aside: list[_Kept]
    size: int


class Restorer:
    """Gives the values of snapshots from one moment. What those shared then, they share again."""

    def __init__(self, unchanged: Container[int]) -> None:
        """`unchanged` has the ids of the objects that are still as they were at that moment."""
        self._unchanged = unchanged
        self._copies: dict[int, _Kept] = {}  # By the id of the weak reference, of which an object has only one.

    def value_of(self, snapshot: Snapshot) -> Any:
        """MISSING if it held a reference that is gone."""
        aside = [self._restore(each) for each in snapshot.aside]
        if any(each is lookup.MISSING for each in aside):
            return lookup.MISSING
        return _SnapshotUnpickler(snapshot, aside).load()

    def _restore(self, kept: _Kept) -> Any:
        if kept.original is None:
            return kept.copy
        original = kept.original()
        if original is not None and (kept.copy is lookup.MISSING or id(original) in self._unchanged):
            return original
        return self._copies.setdefault(id(kept.original), kept).copy


class _SnapshotUnpickler(pickle.Unpickler):
    def __init__(self, snapshot: Snapshot, aside: list[Any]) -> None:
        super().__init__(io.BytesIO(snapshot.data), buffers=map(bytearray, snapshot.buffers))
        self._aside = aside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._aside.__getitem__ if found is _set_aside else found
