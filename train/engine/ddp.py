"""Finds the `DistributedDataParallel` modules, whose reducers see a gradient only if it goes through `.grad`."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .graph import Node

_modules: list[weakref.ref[nn.Module]] = []


def _register(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _modules.append(weakref.ref(parent, _modules.remove))


_set_state = DistributedDataParallel.__setstate__


@functools.wraps(_set_state)
def _set_state_and_register(self: DistributedDataParallel, state: dict[str, Any]) -> None:
    _set_state(self, state)  # type: ignore[no-untyped-call]
    _register(self, "module", None)


def parameters_beside(leaves: Iterable[Node]) -> set[Tensor]:
    """All the parameters of each DDP module that has one among the leaves."""
    found: set[Tensor] = set()
    if _modules:
        tensors = {leaf.variable for leaf in leaves}
        for reference in _modules.copy():
            module = reference()
            parameters = [] if module is None else list(module.parameters())
            if not tensors.isdisjoint(parameters):
                found.update(parameters)
    return found


# A reducer leaves no mark on its parameters. This hook runs when a module is built, not when it is called.
nn.modules.module.register_module_module_registration_hook(_register)
# A copied or unpickled module gets a reducer too, but registers nothing, and torch has no hook for that.
DistributedDataParallel.__setstate__ = _set_state_and_register  # type: ignore[method-assign]
if torch.distributed.is_available() and torch.distributed.is_initialized():
    for _each in gc.get_objects():
        if issubclass(type(_each), DistributedDataParallel):
            _register(_each, "module", None)
    del _each
