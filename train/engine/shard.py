"""The part of a `DistributedOptimizer` that lives with the parameters: an ordinary optimizer, fed from a context.

A method whose name begins with `plan_` changes nothing. It checks that a change can be made, and returns a function
that makes it. Both run under the lock. `commits` has the change made on all owners or on none.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from . import contexts, torch_private
from .incarnations import Incarnation
from .participant import ChangeId, Participant, PreparedChange
from .stepping import Stepping

Group = dict[str, Any]
Stamp = tuple[int, list[int]]  # A shard's count of changes, and its parameters' versions. Any change alters it.

_ABSENT = object()
_PLAIN_TYPES = (int, float, str, type(None))


class _Stamped(weakref.WeakSet["Shard"]):
    """A worker's shards that have given out a stamp, and so must hear of changes that other shards make."""


def settings_of(group: Group) -> Group:
    """All that a parameter group holds beside the parameters."""
    settings = dict(group)
    settings.pop("params", None)
    settings.pop("param_names", None)
    return settings


def _is_same(value: Any, other: Any) -> bool:
    """A value that is not plain data always counts as changed."""
    if type(value) is not type(other):
        return False
    if isinstance(value, _PLAIN_TYPES):
        return bool(value == other)
    return isinstance(value, tuple | list) and len(value) == len(other) and all(map(_is_same, value, other))


def _resolved(group: Group) -> Group:
    return group | {"params": [rref.local_value() for rref in group["params"]]}


class Shard:
    """It has every group of the whole, some perhaps empty, so a group has the same index everywhere."""

    @hooks.on_default_streams
    def __init__(self, optimizer_class: Any, groups: list[Group], args: Any, kwargs: Any) -> None:
        self._optimizer: torch.optim.Optimizer = optimizer_class([_resolved(each) for each in groups], *args, **kwargs)
        self._stepping = hooks.state(Stepping)
        self._stamped = hooks.state(_Stamped)
        self.lock = self._stepping.lock
        self._shown: list[Group] = []  # What `param_groups` showed on the last worker that used this shard.
        self._change_count = 0
        hooks.guard_tensors(self._parameters)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def settings(self) -> tuple[Group, list[Group]]:
        return copy.deepcopy((self._optimizer.defaults, [settings_of(each) for each in self._optimizer.param_groups]))

    def check_group_count(self, count: int) -> None:
        if count != len(self._optimizer.param_groups):
            raise ValueError(
                f"This DistributedOptimizer shows {count} parameter groups, but its owners have "
                f"{len(self._optimizer.param_groups)}, since add_param_group was called on another copy of it. "
                "Use that copy, or pass it to this worker again."
            )

    @hooks.on_default_streams
    def add_group(self, group: Group) -> None:
        resolved = _resolved(group)  # A reference may have to wait for its value, so not under the lock.
        self._stepping.change(partial(self._optimizer.add_param_group, resolved))

    @hooks.locked
    def keep_groups(self, count: int) -> None:
        del self._optimizer.param_groups[count:]

    @hooks.locked
    def remember_new_groups(self, shown: list[Group]) -> None:
        self._shown += copy.deepcopy(shown[len(self._shown) :])

    def _follow(self, shown: list[Group]) -> None:
        """Apply only what differs from the last time, since some optimizers keep running values in their groups."""
        for group, earlier, settings in zip(self._optimizer.param_groups, self._shown, shown, strict=True):
            changed = {key: new for key, new in settings.items() if not _is_same(new, earlier.get(key, _ABSENT))}
            if changed:
                group.update(copy.deepcopy(changed))
                earlier.update(copy.deepcopy(changed))

    def _count_change(self) -> None:
        """torch's own count misses a change that is made through `.data`."""
        if self._stamped:
            changed = set(self._parameters())
            for shard in self._stamped:
                if not changed.isdisjoint(shard._parameters()):
                    shard._change_count += 1

    @hooks.on_default_streams
    @hooks.locked
    def prepare(self, change_id: ChangeId, owners: list[str], plan: str, args: tuple[Any, ...]) -> None:
        hooks.state(Participant).keep(change_id, PreparedChange(getattr(self, plan)(*args), owners))

    @hooks.on_default_streams
    @hooks.locked
    def change_alone(self, plan: str, args: tuple[Any, ...]) -> Any:
        """For the only owner, which has nobody to agree with."""
        return hooks.update_tensors(getattr(self, plan)(*args))

    def _gradients(self, context_id: int, creator: Incarnation) -> list[Tensor | None]:
        """In the order of the parameters."""
        gradients = hooks.state(contexts.Contexts).gradients_in(context_id, creator)
        return list(map(gradients.get, self._parameters()))

    def plan_step(self, context_id: int, creator: Incarnation, shown: list[Group]) -> Callable[[], bool]:
        """The plan holds the gradients, so it can be carried out even if the context ends first."""
        self.check_group_count(len(shown))
        return partial(self._step, self._gradients(context_id, creator), shown)

    def _step(self, gradients: list[Tensor | None], shown: list[Group]) -> bool:
        """Returns whether any parameter had a gradient."""
        self._follow(shown)
        self._count_change()
        parameters = self._parameters()
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            self._optimizer.step()
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
        return any(gradient is not None for gradient in gradients)

    @hooks.on_default_streams
    def norms(self, context_id: int, creator: Incarnation, norm_type: float) -> list[float]:
        gradients = (each for each in self._gradients(context_id, creator) if each is not None)
        values = (each.coalesce().values() if each.is_sparse else each for each in gradients)
        return [torch.linalg.vector_norm(each, norm_type).item() for each in values if each.numel()]

    @hooks.on_default_streams
    def scale(self, context_id: int, creator: Incarnation, factor: float) -> None:
        for gradient in self._gradients(context_id, creator):
            if gradient is not None:
                gradient.mul_(factor)

    @hooks.on_default_streams
    def clear_gradients(self, context_id: int, set_to_none: bool) -> None:
        context = hooks.state(contexts.Contexts).live.get(context_id)
        if context is not None:
            context.clear_gradients(self._parameters(), set_to_none)

    def _stamp(self) -> Stamp:
        return self._change_count, torch_private.versions_of(self._parameters())

    def _check_stamp(self, stamp: Stamp) -> None:
        if stamp != self._stamp():
            raise rpc.RpcError(
                f"Something else changed the parameters on {rpc.get_worker_info().name!r} in the middle of this LBFGS "
                "step, and going on would undo that. Let one trainer step at a time, and do not change parameters in "
                "the closure."
            )

    @hooks.on_default_streams
    @hooks.locked
    def values(self) -> tuple[list[Tensor], Stamp]:
        self._stamped.add(self)
        stamp = self._stamp()
        return [each.detach().to("cpu", copy=True).contiguous() for each in self._parameters()], stamp

    def plan_assignment(self, values: list[Tensor], stamp: Stamp) -> Callable[[], Stamp]:
        self._check_stamp(stamp)
        return partial(self._assign, values, stamp)

    def _assign(self, values: list[Tensor], stamp: Stamp) -> Stamp:
        self._check_stamp(stamp)
        self._count_change()
        with torch.no_grad():
            for parameter, value in zip(self._parameters(), values, strict=True):
                parameter.copy_(value)
        return self._stamp()

    @hooks.on_default_streams
    def dense_gradients(self, context_id: int, creator: Incarnation) -> list[Tensor | None]:
        found = self._gradients(context_id, creator)
        return [None if each is None else each.to_dense().cpu().contiguous() for each in found]

    @hooks.on_default_streams
    @hooks.locked
    def state_dict(self, shown: list[Group]) -> dict[str, Any]:
        """A copy, since the next step may run while it is on its way. On the CPU, so that it needs no device map."""
        self.check_group_count(len(shown))
        self._follow(shown)
        with hooks.Allowed():  # It runs the program's hooks, and the state may be large.
            state = copy.deepcopy(self._optimizer.state_dict())
            for entry in state["state"].values():
                entry.update({key: value.cpu() for key, value in entry.items() if isinstance(value, Tensor)})
        return state

    def plan_load(self, state: dict[str, Any]) -> Callable[[], None]:
        self.check_group_count(len(state["param_groups"]))
        return partial(self._load, copy.deepcopy(state))

    def _load(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
        for earlier, loaded in zip(self._shown, state["param_groups"], strict=True):
            earlier.update(copy.deepcopy(settings_of(loaded)))


def create(optimizer_class: Any, groups: list[Group], args: Any, kwargs: Any) -> rpc.RRef[Shard]:
    return rpc.RRef(Shard(optimizer_class, groups, args, kwargs))


def shard_or_proxy(shard: rpc.RRef[Shard]) -> Any:
    """For a synchronous call of a method. On the shard's owner that is a direct one, which copies nothing."""
    return shard.local_value() if shard.is_owner() else shard.rpc_sync()
