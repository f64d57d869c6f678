"""Pickles what torch itself does not: TorchScript functions and modules, and operators."""

from __future__ import annotations

import functools
import io
from typing import Any

import torch

from .reducing import Reduced

KINDS = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch._ops.OpOverloadPacket, torch._ops.OpOverload)


def reduce(value: Any) -> Reduced:
    if isinstance(value, torch.jit.ScriptFunction):
        return _function, (value.save_to_buffer({}),)
    if isinstance(value, torch.jit.ScriptModule):
        return _module, (value.save_to_buffer(),)
    return _operator, (str(value),)


def _module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


@functools.lru_cache(maxsize=64)
def _function(saved: bytes) -> Any:
    return _module(saved)


def _operator(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)
