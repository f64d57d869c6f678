"""`DistributedOptimizer`: one optimizer over parameters on many workers."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from farcall import rpc

from . import autograd
from .engine import contexts, shard
from .engine.blocks import Carrying
from .engine.shard import Group, Shard, settings_of

Closure = Callable[[int], Any]


class DistributedOptimizer(torch.optim.Optimizer):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of the parameters.

    `params_rref` holds references to parameters, or groups of them as in `torch.optim`. Changes to `param_groups` go to
    the owners with the next step, so torch's learning-rate schedulers work on it.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[rpc.RRef[Any]] | Iterable[Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(optimizer_class, torch.optim.Optimizer):
            name = type(optimizer_class).__name__
            raise TypeError(
                f"DistributedOptimizer takes an optimizer's class, not an instance of {name}, since it builds one on "
                f"each owner. Write DistributedOptimizer({name}, params_rref, lr=...)."
            )
        # The base class's constructor wants tensors. It is a base so that the schedulers accept this object.
        given: list[Any] = [params_rref] if isinstance(params_rref, rpc.RRef) else list(params_rref)
        self._recipe = (optimizer_class, args, kwargs)
        self._shards: dict[str, rpc.RRef[Shard]] = {}
        self._sent: list[Group] = []
        self._has_warned = False
        self.defaults, self.param_groups = {}, []
        self._add_groups(given if given and isinstance(given[0], dict) else [{"params": given}])
        # LBFGS takes dot products over all parameters, so it runs here, on copies of them.
        self._central: torch.optim.Optimizer | None = None
        if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
            copies = self.param_groups[0] | {"params": self._gather("values")}
            self._central = optimizer_class([copies], *args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        if self._central is not None:
            raise ValueError("LBFGS has one parameter group. Give it all the parameters at the start.")
        self._add_groups([param_group])

    def _add_groups(self, given: list[Group]) -> None:
        groups = [group | {"params": _references(group["params"])} for group in given]
        every = self.param_groups + groups
        owners = dict.fromkeys(rref.owner_name() for group in every for rref in group["params"])
        if not owners:
            raise ValueError("The optimizer got an empty parameter list. Pass RRefs to the parameters.")
        optimizer_class, args, kwargs = self._recipe
        with Carrying(None):
            made = {
                owner: rpc.rpc_async(
                    owner, shard.create, (optimizer_class, [_part(each, owner) for each in every], args, kwargs)
                )
                for owner in owners
                if owner not in self._shards
            }
            shards = dict(zip(made, rpc.wait_all(made.values()), strict=True))
        try:
            for group in groups:
                self._on_shards("add_group", {owner: (_part(group, owner),) for owner in self._shards})
        except Exception:  # Some owners may have accepted the group.
            self._on_shards("keep_groups", dict.fromkeys(self._shards, (len(self.param_groups),)))
            raise
        self._shards |= shards
        self.defaults, settings = self._on_shards("settings", {next(iter(self._shards)): ()})[0]
        for group, complete in zip(groups, settings[len(self.param_groups) :], strict=True):
            self.param_groups.append(group | complete)
            self._sent.append(copy.deepcopy(complete))

    def _on_shards(
        self, method: str, arguments: dict[str, tuple[Any, ...]], context: contexts.Context | None = None
    ) -> list[Any]:
        """The results, in order. Waits for all even if one fails, so that no step is still running afterwards."""
        shards = {owner: self._shards[owner] for owner in arguments}
        with Carrying(context):
            if len(shards) == 1 and not (only := next(iter(shards.values()))).is_owner():
                return [getattr(only.rpc_sync(), method)(*next(iter(arguments.values())))]
            futures = {
                owner: getattr(each.rpc_async(), method)(*arguments[owner])
                for owner, each in shards.items()
                if not each.is_owner()
            }
            results, errors = {}, []
            for owner in sorted(shards, key=futures.__contains__):
                try:
                    if owner in futures:
                        results[owner] = futures[owner].wait()
                    else:
                        results[owner] = getattr(shards[owner].local_value(), method)(*arguments[owner])
                except Exception as error:
                    errors.append(error)
        try:
            if errors:
                raise errors[0]
        finally:
            errors.clear()  # Or the exception and this frame would keep each other alive.
        return [results[owner] for owner in shards]

    def _changes(self) -> dict[int, Group]:
        """Only what the program changed, since some optimizers keep running values of their own in their groups."""
        changes: dict[int, Group] = {}
        for index, (group, sent) in enumerate(zip(self.param_groups, self._sent, strict=True)):
            for key, value in settings_of(group).items():
                if key not in sent or not (value is sent[key] or _is_same(value, sent[key])):
                    changes.setdefault(index, {})[key] = copy.deepcopy(value)
        return changes

    def _with_changes(self, method: str, *args: object) -> list[Any]:
        changes = self._changes()
        for index, changed in changes.items():
            for key in changed:  # After a failure, an owner may have either value.
                self._sent[index].pop(key, None)
        results = self._on_shards(method, dict.fromkeys(self._shards, (*args, changes)))
        for index, changed in changes.items():
            self._sent[index].update(copy.deepcopy(changed))
        return results

    def step(self, context_id: int | Closure) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient in the context.

        In place of an id it takes a closure, as LBFGS needs. That is called with the id of a new context, runs the
        forward and backward passes, and returns the loss. `step` then returns the first loss.
        """
        if self._central is not None:
            return self._step_centrally(self._central, context_id)
        if not callable(context_id):
            self._step_shards(context_id)
            return None
        with autograd.context() as fresh, torch.enable_grad():
            loss = context_id(fresh)
            self._step_shards(fresh)
        return loss

    def _step_shards(self, context_id: int) -> None:
        """The context does not travel, so that this thread can read the replies itself."""
        self._warn_unless(any(self._with_changes("step", context_id, contexts.find(context_id).creator)))

    def _warn_unless(self, found_gradient: bool) -> None:
        if not found_gradient and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "DistributedOptimizer.step found no gradient in the context for any of its parameters. Run the forward "
                "pass inside `with autograd.context() as context_id`, and call autograd.backward(context_id, [loss]) "
                "in place of loss.backward().",
                stacklevel=4,
            )

    def _step_centrally(self, central: torch.optim.Optimizer, closure: int | Closure) -> Any:
        if not callable(closure):
            raise TypeError(
                "LBFGS runs the model several times in a step. Outside any context, call step(closure), where "
                "closure(context_id) runs the forward and backward passes and returns the loss."
            )
        central.param_groups[0].update(settings_of(self.param_groups[0]))
        copies = central.param_groups[0]["params"]
        for each, value in zip(copies, self._gather("values"), strict=True):
            each.copy_(value)

        def evaluate() -> Any:
            self._assign(copies)
            with autograd.context() as context_id:
                loss = closure(context_id)
                gradients = self._gather("dense_gradients", context_id, context=contexts.find(context_id))
            for each, gradient in zip(copies, gradients, strict=True):
                each.grad = gradient
            return loss.detach() if isinstance(loss, Tensor) else loss

        loss = central.step(evaluate)
        self._assign(copies)
        self._warn_unless(any(each.grad is not None for each in copies))
        return loss

    def _gather(self, method: str, *args: object, context: contexts.Context | None = None) -> list[Any]:
        """From a list on each owner, one in the order of the parameters."""
        parts = self._on_shards(method, dict.fromkeys(self._shards, args), context)
        remaining = dict(zip(self._shards, map(iter, parts), strict=True))
        return [next(remaining[owner]) for owner in self._owners()]

    def _assign(self, values: list[Tensor]) -> None:
        parts: dict[str, list[Tensor]] = {owner: [] for owner in self._shards}
        for owner, value in zip(self._owners(), values, strict=True):
            parts[owner].append(value.detach())
        self._on_shards("assign", {owner: (part,) for owner, part in parts.items()})

    def clip_grad_norm_(self, context_id: int, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the context's gradients so that their norm, over all owners, is at most `max_norm`.

        Returns the norm that they had.
        """
        context, norm_type = contexts.find(context_id), float(norm_type)
        norms = self._on_shards("norms", dict.fromkeys(self._shards, (context_id, norm_type)), context)
        flat = torch.tensor([*itertools.chain(*norms)] or [0.0], dtype=torch.float64, device="cpu")
        total: Tensor = torch.linalg.vector_norm(flat, norm_type)
        if (factor := max_norm / (total.item() + 1e-6)) < 1 or math.isnan(factor):
            self._on_shards("scale", dict.fromkeys(self._shards, (context_id, factor)), context)
        return total

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: each context starts without gradients."""

    def _owners(self) -> list[str]:
        return [rref.owner_name() for group in self.param_groups for rref in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """What `optimizer_class` would give if all the parameters were on this worker's CPU."""
        if self._central is not None:
            self._central.param_groups[0].update(settings_of(self.param_groups[0]))
            return copy.deepcopy(self._central.state_dict())
        parts = self._with_changes("state_dict")
        owners = self._owners()
        state: dict[int, Any] = {}
        for owner, part in zip(self._shards, parts, strict=True):
            indices = [index for index, each in enumerate(owners) if each == owner]
            state |= {indices[local]: entry for local, entry in part["state"].items()}
        count = itertools.count()
        groups = [
            settings_of(there) | {"params": [next(count) for _ in here["params"]]}
            for here, there in zip(self.param_groups, parts[0]["param_groups"], strict=True)
        ]
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the result of `state_dict`, or an ordinary optimizer's. The parameters may have moved since."""
        saved, state = state_dict["param_groups"], state_dict["state"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The state dict has groups of {sizes[0]} parameters, and this optimizer of {sizes[1]}. "
                "Build it with the same groups."
            )
        owner_of = dict(zip((key for group in saved for key in group["params"]), self._owners(), strict=True))

        def part(owner: str) -> dict[str, Any]:
            return {
                "state": {key: entry for key, entry in state.items() if owner_of.get(key) == owner},
                "param_groups": [
                    settings_of(group) | {"params": [key for key in group["params"] if owner_of[key] == owner]}
                    for group in saved
                ],
            }

        if self._central is not None:
            self._central.load_state_dict(copy.deepcopy(state_dict))
        else:
            self._on_shards("load_state_dict", {owner: (part(owner),) for owner in self._shards})
        for group, sent, loaded in zip(self.param_groups, self._sent, saved, strict=True):
            group.update(copy.deepcopy(settings_of(loaded)))
            sent.update(copy.deepcopy(settings_of(loaded)))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}  # A scheduler wraps `step`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _references(parameters: Any) -> list[rpc.RRef[Any]]:
    found: list[Any] = [parameters] if isinstance(parameters, rpc.RRef | Tensor) else list(parameters)
    for each in found:
        if not isinstance(each, rpc.RRef):
            raise TypeError(
                f"DistributedOptimizer takes RRefs to parameters, not a {type(each).__name__}. "
                "Wrap a local one as rpc.RRef(parameter)."
            )
    return found


def _part(group: Group, owner: str) -> Group:
    return group | {"params": [rref for rref in group["params"] if rref.owner_name() == owner]}


def _is_same(value: object, other: object) -> bool:
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    return value is other or (isinstance(value, int | float | str) and type(value) is type(other) and value == other)
