"""An optimizer that looks across all parameters, and so runs in one place, on copies of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from farcall import rpc
from farcall.rpc import hooks

T = TypeVar("T")


class Central:
    """It stays on the worker that built it, so that all copies of a `DistributedOptimizer` share one history."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.lock = hooks.WaitedLock("another optimizer step")
        self._optimizer = optimizer

    @hooks.locked
    def use(self, action: Callable[[torch.optim.Optimizer], T]) -> T:
        with hooks.Allowed():  # It runs the program's closure.
            return action(self._optimizer)

    @hooks.locked
    def lend(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        """Its class and its attributes, since an optimizer's own pickle would leave out those of a subclass."""
        return type(self._optimizer), copy.deepcopy(vars(self._optimizer))

    @hooks.locked
    def take_back(self, attributes: dict[str, Any]) -> None:
        vars(self._optimizer).update(attributes)


def use(central: rpc.RRef[Central], action: Callable[[torch.optim.Optimizer], T]) -> T:
    """Run the action on this worker. If the optimizer is another worker's, it is fetched first and returned after."""
    if central.is_owner():
        return central.local_value().use(action)
    kind, attributes = central.rpc_sync().lend()
    optimizer = kind.__new__(kind)
    vars(optimizer).update(attributes)
    result = action(optimizer)
    central.rpc_sync().take_back(vars(optimizer))
    return result
