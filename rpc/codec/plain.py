"""The fast pickler, which is written in C, and the reducer that it calls for objects that it does not know.

It writes the same kind of pickle as `Encoder`, which starts again whenever the fast pickler gives up. So nothing here
may run a `__reduce__` or `__getstate__` of the program's, which would then run twice.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import operator
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PosixPath
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

import cloudpickle
import numpy as np
import torch

from farcall.backends.datapath import compiled
from farcall.rref.handle import RRef

from . import code, decoder, library, lookup, modules, names, tensors
from .cached import Cached
from .encoder import SPECIAL, Terms
from .message import Encoded

# Up to this many bytes of a message's tensors go into the pickle, which saves taking shared memory for them.
_INLINE_A_MESSAGE = 32 << 10
_HEAP_TYPE = 1 << 9
# Their reducers are the library's, and may run twice.
_HARMLESS = frozenset({OrderedDict, defaultdict, deque, set, frozenset, slice, range, bytearray, functools.partial})
_HARMLESS |= {Counter, SimpleNamespace, date, datetime, timedelta, timezone, Decimal, PosixPath, UUID}
_HARMLESS |= {torch.Size, torch.device}
_PICKLE_COMPLEX = copyreg.dispatch_table[complex]
_SCALARS = frozenset(np.dtype(each).type for each in "?bBhHiIlLefd")
_FOR_THE_ENCODER = frozenset({*SPECIAL, Cached, *library.KINDS})
_REDUCE_BY_DEFAULT = operator.methodcaller("__reduce_ex__", 5)
_known_to_cloudpickle = cloudpickle.Pickler.dispatch_table.maps[0]
_registered = copyreg.dispatch_table
_are_modules_by_value = cloudpickle.list_registry_pickle_by_value
_TENSOR = torch.Tensor
_PARAMETER = torch.nn.Parameter
_ARRAY = np.ndarray


def _reduce(value: Any, handles: list[RRef[Any]], differentiable: list[torch.Tensor]) -> object:
    """Returns what `__reduce__` would, or opcodes to write as they are, or None to give up.

    It may also return a function that does the same for every value of this type in the message.
    """
    kind: Any = type(value)
    if kind in _registered:
        return (complex, (value.real, value.imag)) if _registered[kind] is _PICKLE_COMPLEX else None
    if kind is _TENSOR or kind is _PARAMETER:
        return _reduce_tensor(value, kind is _PARAMETER, differentiable)
    if kind is FunctionType or kind is BuiltinFunctionType or issubclass(kind, type):
        return _OPCODES.get(id(value)) or _reduce_definition(value)
    if kind in _HARMLESS or _pickles_as(object, kind):
        return _reduce_named_tuple if _is_bare_named_tuple(kind) else _REDUCE_BY_DEFAULT
    if kind.__reduce_ex__ is Enum.__reduce_ex__:
        return library.reduce_member
    if issubclass(kind, torch.nn.Module) and _pickles_as(torch.nn.Module, kind):
        return modules.reduce_ordinary
    if kind is RRef:
        handles.append(value)
        return decoder.handle, (len(handles) - 1,)
    if kind in _SCALARS and value == value:  # A NaN's bits might change on the way through a Python float.
        return kind, (value.item(),)
    if kind is int:  # It is beyond 64 bits, as a seed may be.
        return int, (hex(value), 16)
    if kind is torch.dtype:
        return _by_name(f"torch:{tensors.DTYPE_NAMES[value]}".encode())
    if kind is ModuleType:
        name = value.__name__
        if sys.modules.get(name) is value and not _are_modules_by_value():
            return importlib.import_module, (name,)
    return None


def _reduce_tensor(tensor: torch.Tensor, is_parameter: bool, differentiable: list[torch.Tensor]) -> object:
    """The fast pickler meets the detached tensor next, and gives up unless that is plain."""
    if vars(tensor) or tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_cpu:
        return None
    size = tensor.nbytes
    room = tensor.untyped_storage().nbytes()
    # A parameter with room to spare may lie inside another tensor; see `ties`.
    if (is_parameter and size < room) or room < tensor.storage_offset() * tensor.itemsize + size:
        return None
    index = None
    if tensor.requires_grad:
        index = len(differentiable)
        differentiable.append(tensor)
    return decoder.retyped, (tensor.detach(), is_parameter, index)


def _pickles_as(base: Any, kind: Any) -> bool:
    """Whether a class leaves its pickling to this base class."""
    return bool(
        kind.__flags__ & _HEAP_TYPE
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and kind.__getstate__ is base.__getstate__
        and kind not in _known_to_cloudpickle
        and _FOR_THE_ENCODER.intersection(kind.__mro__) <= {base}
    )


def _is_bare_named_tuple(kind: Any) -> bool:
    """A subclass of one may have a `__new__` or attributes of its own."""
    is_named_tuple = kind.__bases__ == (tuple,) and "_field_defaults" in vars(kind)
    return bool(is_named_tuple and not kind.__dictoffset__ and not hasattr(kind, "__getnewargs_ex__"))


def _reduce_named_tuple(value: tuple[Any, ...]) -> object:
    """Python's own way calls the same constructor, through two more of its functions."""
    return type(value), tuple(value)


def _reduce_definition(value: Any) -> object:
    if _are_modules_by_value():
        return None
    if type(value) is FunctionType and value.__name__ == "<lambda>":
        return code.reduce(value)
    if getattr(value, "__module__", None) in lookup.MAIN_MODULES:
        in_main = decoder.reduce_main(value)
        if in_main is not None:
            return in_main
    else:
        named = names.label_of(value)
        if named is not None:
            label, _ = named
            return _by_name(label)
    return code.reduce(value) if type(value) is FunctionType else None


def _by_name(label: bytes) -> bytes | None:
    return None if b"\n" in label else pickle.GLOBAL + label.replace(b":", b"\n", 1) + b"\n"


# Many messages name these, so their opcodes are prepared once.
_OPCODES = {
    id(each): _by_name(f"{each.__module__}:{each.__name__}".encode())
    for each in (decoder.retyped, decoder.handle, OrderedDict)
}
_OPCODES |= {id(each): pickle.BINGET + bytes([index]) for index, each in enumerate(decoder.MEMOIZED)}


def _give_up(*_: object) -> None:
    return None


_dump = _give_up if compiled.absence else compiled.extension.dump
_PROLOGUE = pickle.PROTO + b"\5" + decoder.PROLOGUE
_MEMO_SIZE = len(decoder.MEMOIZED)
_SMALL = tensors.INLINE_BYTES


def encode(value: object, terms: Terms) -> Encoded | None:
    """None if the value is not plain or is over a limit, or if the extension was not built."""
    if terms.maps_the_cpu or _TENSOR in _registered or _ARRAY in _registered or OrderedDict in _registered:
        return None
    fields = _dump(
        _reduce, _PROLOGUE, _MEMO_SIZE, _SMALL, _INLINE_A_MESSAGE, value, terms.max_message_bytes, terms.max_tensors
    )
    if fields is None:
        return None
    data, parts, size, handles, differentiable = fields
    return Encoded(data, parts, size, handles, differentiable)
