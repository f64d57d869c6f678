"""The part of a `DistributedOptimizer` that lives with the parameters: an ordinary optimizer, fed from a context."""

from __future__ import annotations

import copy
import threading
from typing import Any

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from . import contexts
from .lives import Life

Group = dict[str, Any]


class _Stepping:
    """One lock for the worker, since several optimizers may lend `.grad` to the same parameter."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _resolved(group: Group) -> Group:
    return group | {"params": [rref.local_value() for rref in group["params"]]}


class Shard:
    """It has every group of the whole, some perhaps empty, so a group has the same index everywhere."""

    @hooks.on_default_streams
    def __init__(self, optimizer_class: Any, groups: list[Group], args: Any, kwargs: Any) -> None:
        self._optimizer: torch.optim.Optimizer = optimizer_class([_resolved(each) for each in groups], *args, **kwargs)
        self.lock = hooks.state(_Stepping).lock

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def settings(self) -> tuple[Group, list[Group]]:
        return copy.deepcopy((self._optimizer.defaults, [settings_of(each) for each in self._optimizer.param_groups]))

    @hooks.on_default_streams
    def add_group(self, group: Group) -> None:
        self._add_resolved_group(_resolved(group))

    @hooks.locked
    def _add_resolved_group(self, group: Group) -> None:
        self._optimizer.add_param_group(group)

    @hooks.locked
    def keep_groups(self, count: int) -> None:
        del self._optimizer.param_groups[count:]

    def _update(self, changes: dict[int, Group]) -> None:
        for index, changed in changes.items():
            self._optimizer.param_groups[index].update(changed)

    @hooks.on_default_streams
    @hooks.locked
    def step(self, context_id: int, creator: Life, changes: dict[int, Group]) -> bool:
        """Returns whether any parameter had a gradient."""
        gradients, parameters = hooks.state(contexts.Contexts).gradients_in(context_id, creator), self._parameters()
        self._update(changes)
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            self._optimizer.step()
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
        return any(parameter in gradients for parameter in parameters)

    def _gradients(self, context_id: int) -> list[Tensor]:
        gradients = contexts.find(context_id).gradients
        return [gradients[parameter] for parameter in self._parameters() if parameter in gradients]

    @hooks.on_default_streams
    def norms(self, context_id: int, norm_type: float) -> list[float]:
        values = (each.coalesce().values() if each.is_sparse else each for each in self._gradients(context_id))
        return [torch.linalg.vector_norm(each, norm_type).item() for each in values if each.numel()]

    @hooks.on_default_streams
    def scale(self, context_id: int, factor: float) -> None:
        for gradient in self._gradients(context_id):
            gradient.mul_(factor)

    @hooks.on_default_streams
    @hooks.locked
    def values(self) -> list[Tensor]:
        return [each.detach().to("cpu", copy=True).contiguous() for each in self._parameters()]

    @hooks.on_default_streams
    @hooks.locked
    def assign(self, values: list[Tensor]) -> None:
        with torch.no_grad():
            for parameter, value in zip(self._parameters(), values, strict=True):
                parameter.copy_(value)

    @hooks.on_default_streams
    def dense_gradients(self, context_id: int) -> list[Tensor | None]:
        found = map(contexts.find(context_id).gradients.get, self._parameters())
        return [None if each is None else each.to_dense().cpu().contiguous() for each in found]

    @hooks.on_default_streams
    @hooks.locked
    def state_dict(self, changes: dict[int, Group]) -> dict[str, Any]:
        """A copy, since the next step may run while it is on its way. On the CPU, so that it needs no device map."""
        self._update(changes)
        state = copy.deepcopy(self._optimizer.state_dict())
        for entry in state["state"].values():
            entry.update({key: value.cpu() for key, value in entry.items() if isinstance(value, Tensor)})
        return state

    @hooks.on_default_streams
    @hooks.locked
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(copy.deepcopy(state))


def create(optimizer_class: Any, groups: list[Group], args: Any, kwargs: Any) -> rpc.RRef[Shard]:
    return rpc.RRef(Shard(optimizer_class, groups, args, kwargs))
