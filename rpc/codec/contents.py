"""Reads a value as a pickle of it would, in order to tell later whether it has changed."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from farcall.backends import interrupts
from farcall.backends.datapath.buffers import all_memory
from farcall.backends.interrupts import Allowed, Deferred, Reraising
from farcall.rpc import torch_private
from farcall.rref.handle import RRef

from . import library, lookup, modules, pickling_thread, snapshots, tensors, wrappers
from .cached import Cached
from .pickling_thread import this_thread
from .reducing import Reduced
from .snapshots import Snapshot, set_aside


class Contents(cloudpickle.Pickler):  # type: ignore[misc]
    """What one value holds now. Classes, modules and references count by identity, and all else by content."""

    def __init__(
        self, value: object, copy_up_to: int = 0, unless_digest: bytes | None = None, with_main_globals: bool = False
    ) -> None:
        """It also takes a snapshot of a value of at most `copy_up_to` bytes, unless that has the given digest.

        `with_main_globals` says that a function of `__main__` that has no name there takes its globals along.
        """
        self._with_main_globals = with_main_globals
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, 5, self._buffers.append)
        self._hash = hashlib.sha256(usedforsecurity=False)
        self._aside: list[Any] = []  # Tensors, references and definitions, which the pickle only refers to by index.
        self._insides: list[object] = []  # What those hold, as far as it is yet to be read.
        self.size = 0  # The size of the pickle, which leaves out tensors and arrays.
        # A snapshot needs only the first of the objects, the asides and the buffers: those of the value's own pickle.
        self._own_object_count = 0
        self._own_aside_count = 0
        self._own_buffer_count = 0
        self.is_readable = True
        self.snapshot: Snapshot | None = None
        self.objects: list[object] = []  # All that it reaches, except builtin scalars and containers.
        self.definitions: list[Any] = []  # The functions and classes among those that have no importable name.
        self.releases: list[Callable[[], object]] = []
        self._guard = pickling_thread.new_guard()
        outer = this_thread.encoder
        with Deferred():
            this_thread.encoder = self
            try:
                with Reraising(), Allowed():
                    self.digest = self._read(value)
                    if copy_up_to and self.digest != unless_digest:
                        self.snapshot = self._copy(copy_up_to)
            except Exception as error:
                # What cannot be read counts as changed. If it cannot be sent either, that attempt says why.
                interrupts.pass_on(error)
                self.digest = os.urandom(16)
                self.is_readable = False
            finally:
                this_thread.encoder = outer
                for release in self.releases:
                    release()

    def _read(self, value: object) -> bytes:
        self.dump(value)
        self.size = self._file.tell()
        self._own_object_count = len(self.objects)
        self._own_aside_count = len(self._aside)
        self._own_buffer_count = len(self._buffers)
        while self._insides:
            self.dump(self._insides.pop())
        for buffer in self._buffers:
            self._hash.update(buffer.raw())
        self._hash.update(self._file.getbuffer())
        return self._hash.digest()

    def reducer_override(self, value: Any) -> Any:
        if value is set_aside:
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
        elif issubclass(kind, (RRef, ModuleType, *modules.SCRIPT_KINDS)):
            self._hash.update(b"%d," % id(value))
            if issubclass(kind, torch_private.ScriptModule):
                self._insides.append(value.state_dict())
        elif issubclass(kind, torch.nn.Module):
            return modules.reduce(value)
        else:
            return library.reduce(value)
        return self._put_aside(value)

    def _put_aside(self, value: object) -> Reduced:
        self._aside.append(value)
        return set_aside, (len(self._aside) - 1,)

    def _reduce_definition(self, value: Any) -> Reduced:
        is_imported = lookup.is_imported(value)
        if not is_imported:
            self.definitions.append(value)
        if is_imported or isinstance(value, type):
            self._hash.update(b"%d," % id(value))
        else:
            self._insides.append(_inside_of(value, self._with_main_globals and not lookup.importable(value)))
        return self._put_aside(value)

    def _read_tensor(self, tensor: torch.Tensor) -> None:
        with torch.DisableTorchFunction(), torch_private.without_dispatch_modes():
            self._insides.append((type(tensor), tensor.requires_grad, vars(tensor)))
            if tensor.is_nested:
                self._insides.append(tensor.detach().unbind())
                return
            self._hash.update(repr((tensor.dtype, tensor.device, tensor.layout, tensor.shape)).encode())
            if tensor.is_quantized:
                self._insides.append((tensor.int_repr(), tensor.dequantize()))
            elif tensor.is_mkldnn:
                self._insides.append(tensor.detach().to_dense())
            elif tensor.layout is not torch.strided:
                self._insides.append(tensors.reduce_sparse(tensor.detach())[1])
            elif tensors.has_own_memory(tensor) and tensor.numel() and not torch_private.is_zero_tensor(tensor):
                self._hash.update(repr(tensor.stride()).encode())
                dense = tensors.as_dense(tensors.without_repeats(tensor.detach())).cpu()
                start = dense.data_ptr() - 1
                self._hash.update(all_memory(dense)[start : start + dense.nbytes])

    def _copy(self, most_bytes: int) -> Snapshot | None:
        """None if the value is larger than that, or cannot be copied."""
        own_aside = self._aside[: self._own_aside_count]
        own_buffers = self._buffers[: self._own_buffer_count]
        try:
            size = self.size + sum(each.raw().nbytes for each in own_buffers)
            size += sum(map(snapshots.size_of, own_aside))
            if size > most_bytes:
                return None
            copies: dict[int, Any] = {}
            with torch.inference_mode(False):
                aside = [snapshots.copy_of(each, copies) for each in own_aside]
        except Exception:
            return None
        numbered = {snapshots.number_of(each): each for each in self.objects[: self._own_object_count]}
        numbered.pop(None, None)
        start = self._file.tell()
        self.dump(numbered)  # The objects are in the pickler's memo, so this only refers to them.
        written = self._file.getbuffer()
        data = bytes(written[: self.size]) + bytes(written[start:])
        return Snapshot(data, [bytes(each.raw()) for each in own_buffers], aside, size)


def _inside_of(function: Any, with_main_globals: bool) -> object:
    """What travels with a function. The globals that all of a notebook's functions share count only if asked for."""
    if wrappers.reduce(function) is not None:
        return function.__wrapped__, dict(vars(function).get("registry", {}))
    code = function.__code__
    used = {}
    scope = function.__globals__
    if with_main_globals or scope is not vars(sys.modules[lookup.MAIN]):
        used = {name: scope[name] for name in lookup.globals_in(code) if name in scope}
    defaults = (function.__defaults__, function.__kwdefaults__)
    return id(code), hash(code), defaults, function.__closure__, vars(function), used
