"""What torch's modules and functions need beyond their own pickling.

That is parametrizations, `torch.compile`, TorchScript, operators and resizable buffers.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from farcall.rpc import torch_private

from . import lookup, ties
from .reducing import PickledCall, Reduced, set_attributes
from .tensors import DTYPE_NAMES, bytes_of, has_own_memory

SCRIPT_KINDS = (torch_private.ScriptFunction, torch_private.ScriptModule, *torch_private.OPERATOR_KINDS)


def reduce(module: nn.Module) -> Any:
    """NotImplemented for a module that pickles well by itself."""
    kind = type(module)
    if getattr(vars(kind).get("__getstate__"), "__module__", None) == parametrize.__name__:
        return _reduce_parametrized(module)
    if kind.__module__ == torch_private.DYNAMO and kind.__name__ == "OptimizedModule":
        return _reduce_compiled(module)
    return NotImplemented


def reduce_ordinary(module: nn.Module) -> Reduced:
    """For the fast pickler, which does not track buffers. They arrive before the module, and are made resizable."""
    reduced: Any = module.__reduce_ex__(5)
    make, args, *rest = reduced
    attributes = vars(module)
    if torch_private.buffers_in(attributes) or Tensor in map(type, attributes.values()):
        return _make_after_buffers, (buffers_of(module), make, args), *rest
    return make, args, *rest


def _make_after_buffers(buffers: list[Tensor], make: Callable[..., nn.Module], args: Any) -> nn.Module:
    make_resizable(buffers)
    return make(*args)


def _reduce_parametrized(module: Any) -> Reduced:
    """torch gives each such module a class of its own, which refuses to be pickled. The receiver makes its own."""
    original_class: Any = type(module).__bases__[0]
    return _new_parametrized, (original_class, list(module.parametrizations)), original_class.__getstate__(module)


def _new_parametrized(original_class: Any, tensor_names: list[str]) -> Any:
    module = original_class.__new__(original_class)
    torch_private.inject_parametrized_class(module)
    for name in tensor_names:
        torch_private.inject_parametrized_property(module, name)
    return module


def _compiler_like(context: Any) -> PickledCall:
    """Pickles as a new decorator with the settings of an earlier `torch.compile`, and none of its process's state."""
    recipe = torch_private.compiler_settings(context)
    return PickledCall(type(context)) if recipe is None else PickledCall(torch_private.new_compiler, *recipe)


def _reduce_compiled(module: Any) -> Reduced:
    context, original, state = torch_private.parts_of_compiled(module)
    return operator.call, (_compiler_like(context), original), state, None, None, set_attributes


def reduce_compiled_function(function: FunctionType) -> Reduced | None:
    """None unless `torch.compile` made it and it has no importable name."""
    if function.__globals__.get("__name__") != torch_private.DYNAMO or lookup.is_imported(function):
        return None
    original = torch_private.original_of_compiled(function)
    context = inspect.getclosurevars(function).nonlocals.get("self")
    if original is None or context is None:
        return None
    return operator.call, (_compiler_like(context), original)


def reduce_script(value: Any) -> Reduced:
    if isinstance(value, torch_private.ScriptFunction):
        return _load_script_function, (value.save_to_buffer({}),)
    if isinstance(value, torch_private.ScriptModule):
        return torch_private.load_script, (value.save_to_buffer(),)
    return _operator, (str(value),)


@functools.lru_cache(maxsize=64)
def _load_script_function(saved: bytes) -> Any:
    return torch_private.load_script(saved)


def _operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def buffers_of(module: nn.Module) -> list[Tensor]:
    """The tensors that it may resize: its own buffers, and those that it holds as ordinary attributes."""
    attributes = vars(module)
    held = [*torch_private.buffers_in(attributes).values(), *attributes.values()]
    with torch.DisableTorchFunctionSubclass():
        return [each for each in held if _is_buffer(each)]


def _is_buffer(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, Tensor) or issubclass(kind, nn.Parameter | nn.UninitializedBuffer):
        return False
    return has_own_memory(value) and not value.is_quantized


def resizable(build: Callable[..., Tensor], args: Any) -> Tensor:
    """A received tensor lies in memory that torch did not allocate and cannot resize, so it is copied."""
    tensor = build(*args)
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def make_resizable(tensors: Iterable[Tensor]) -> None:
    """Like `resizable`, for tensors that have been rebuilt already. Those that are tied stay tied."""
    copies: dict[torch.UntypedStorage, Tensor] = {}
    with torch.DisableTorchFunctionSubclass():
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.resizable():
                continue
            if storage not in copies:
                copies[storage] = bytes_of(storage).clone()
            layout = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            tensor.data = ties.view_of(copies[storage], DTYPE_NAMES[tensor.dtype], *layout)
