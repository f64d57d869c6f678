"""`DistributedOptimizer`: one optimizer over parameters on many workers."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from farcall import rpc

from . import autograd
from .engine import central, contexts, shard
from .engine.blocks import OutsideContexts
from .engine.commits import TwoPhaseChange
from .engine.shard import Group, Shard, Stamp, settings_of, shard_or_proxy

Closure = Callable[[int], Any]

_STATE_IS_ELSEWHERE = "A DistributedOptimizer's state is on the owners. Use state_dict() and load_state_dict()."


class DistributedOptimizer(torch.optim.Optimizer):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of the parameters.

    `params_rref` holds references to parameters, or groups of them as in `torch.optim`. Each step takes the settings in
    `param_groups` to the owners, so torch's learning-rate schedulers work on it.

    After `add_param_group` on one copy, the other copies raise `ValueError` until they are passed again. Steps on one
    worker run one at a time, and calls that `optimizer_class` makes in its `step` are outside the context. It may send
    its own parameters from there, but cannot wait for another worker to fetch them.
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
        self._has_warned = False
        self.param_groups = []
        self._members: list[list[rpc.RRef[Any]]] = []  # Each group's parameters, as the owners know them.
        self._add_groups(given if given and isinstance(given[0], dict) else [{"params": given}])
        # LBFGS takes dot products over all parameters, so it runs here, on copies of them.
        self._central: rpc.RRef[central.Central] | None = None
        if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
            values, _ = self._values()
            copies = self.param_groups[0] | {"params": values}
            self._central = rpc.RRef(central.Central(optimizer_class([copies], *args, **kwargs)))

    def add_param_group(self, param_group: Group) -> None:
        if self._central is not None:
            raise ValueError("LBFGS has one parameter group. Give it all the parameters at the start.")
        self._add_groups([param_group])

    def _add_groups(self, given: list[Group]) -> None:
        self._check_members()
        groups = [group | {"params": _references(group["params"])} for group in given]
        every = self.param_groups + groups
        owners = dict.fromkeys(rref.owner_name() for group in every for rref in group["params"])
        if not owners:
            raise ValueError("The optimizer got an empty parameter list. Pass RRefs to the parameters.")
        self._on_shards("check_group_count", len(self.param_groups))
        optimizer_class, args, kwargs = self._recipe
        with OutsideContexts():
            made = {
                owner: rpc.rpc_async(
                    owner, shard.create, (optimizer_class, [_part(each, owner) for each in every], args, kwargs)
                )
                for owner in owners
                if owner not in self._shards
            }
            shards = dict(zip(made, rpc.wait_all(made.values()), strict=True))
            try:
                for group, (owner, existing) in itertools.product(groups, self._shards.items()):
                    shard_or_proxy(existing).add_group(_part(group, owner))
            except Exception:  # Some owners may have accepted the group.
                self._on_shards("keep_groups", len(self.param_groups))
                raise
            self._shards |= shards
            self.defaults, settings = shard_or_proxy(next(iter(self._shards.values()))).settings()
        for group, complete in zip(groups, settings[len(self.param_groups) :], strict=True):
            self.param_groups.append(group | complete)
            self._members.append(list(group["params"]))
        self._on_shards("remember_new_groups", self._shown())

    def _on_shards(self, method: str, *args: Any) -> dict[str, Any]:
        """Each owner's result. Waits for all even if one fails, so that nothing is still running afterwards."""
        results = dict.fromkeys(self._shards)
        futures = {}
        with OutsideContexts():
            try:
                for owner, each in self._shards.items():
                    if len(self._shards) > 1 and not each.is_owner():
                        futures[owner] = getattr(each.rpc_async(), method)(*args)
                for owner, each in self._shards.items():
                    if owner not in futures:
                        results[owner] = getattr(shard_or_proxy(each), method)(*args)
                return results | {owner: future.wait() for owner, future in futures.items()}
            except Exception:
                rpc.wait(futures.values(), count=len(futures))
                raise

    def _shown(self) -> list[Group]:
        """All settings go with every step, since another copy of this optimizer may have given the owners others."""
        self._check_members()
        return [settings_of(group) for group in self.param_groups]

    def _check_members(self) -> None:
        if [group["params"] for group in self.param_groups] != self._members:
            raise ValueError(
                "The parameters in this DistributedOptimizer's param_groups were edited, which its owners cannot "
                "follow. Undo that, and use add_param_group or build a new optimizer."
            )

    def step(self, context_id: int | Closure) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient in the context. No owner steps until all are ready to.

        In place of an id it takes a closure, as LBFGS needs. That is called with the id of a new context, runs the
        forward and backward passes, and returns the loss. `step` then returns the first loss.
        """
        loss = None
        if self._central is not None:
            if not callable(context_id):
                raise TypeError(
                    "LBFGS runs the model several times in a step. Outside any context, call step(closure), where "
                    "closure(context_id) runs the forward and backward passes and returns the loss."
                )
            loss, found_gradient = central.use(self._central, partial(self._step_copies, context_id))
        elif callable(context_id):
            with autograd.context() as fresh, torch.enable_grad():
                loss = context_id(fresh)
                found_gradient = self._step_shards(fresh)
        else:
            found_gradient = self._step_shards(context_id)
        if not found_gradient and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "DistributedOptimizer.step found no gradient in the context for any of its parameters. Run the forward "
                "pass inside `with autograd.context() as context_id`, and call autograd.backward(context_id, [loss]) "
                "in place of loss.backward().",
                stacklevel=2,
            )
        return loss

    def _step_shards(self, context_id: int) -> bool:
        """Returns whether any parameter had a gradient."""
        arguments = dict.fromkeys(self._shards, (context_id, _complete_context(context_id).creator, self._shown()))
        return any(TwoPhaseChange(self._shards, "plan_step", arguments).make().values())

    def _step_copies(self, closure: Closure, optimizer: torch.optim.Optimizer) -> tuple[Any, bool]:
        """Returns the first loss, and whether any parameter had a gradient."""
        optimizer.param_groups[0].update(self._shown()[0])
        copies = optimizer.param_groups[0]["params"]
        values, stamps = self._values()
        for each, value in zip(copies, values, strict=True):
            each.copy_(value)

        def evaluate() -> Any:
            stamps.update(self._assign(copies, stamps))
            with autograd.context() as context_id:
                loss = closure(context_id)
                parts = self._on_shards("dense_gradients", context_id, _complete_context(context_id).creator)
            for each, gradient in zip(copies, self._in_order(parts), strict=True):
                each.grad = gradient
            return loss.detach() if isinstance(loss, Tensor) else loss

        loss = optimizer.step(evaluate)
        self._assign(copies, stamps)
        return loss, any(each.grad is not None for each in copies)

    def _in_order(self, parts: dict[str, list[Any]]) -> list[Any]:
        """From a list for each owner, one in the order of the parameters."""
        remaining = {owner: iter(part) for owner, part in parts.items()}
        return [next(remaining[owner]) for owner in self._owners()]

    def _values(self) -> tuple[list[Tensor], dict[str, Stamp]]:
        answers = self._on_shards("values")
        stamps = {owner: stamp for owner, (_, stamp) in answers.items()}
        return self._in_order({owner: values for owner, (values, _) in answers.items()}), stamps

    def _assign(self, values: list[Tensor], stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        """An owner refuses if its parameters have changed since it gave its stamp. Returns the new stamps."""
        parts: dict[str, list[Tensor]] = {owner: [] for owner in self._shards}
        for owner, value in zip(self._owners(), values, strict=True):
            parts[owner].append(value.detach())
        arguments = {owner: (part, stamps[owner]) for owner, part in parts.items()}
        return TwoPhaseChange(self._shards, "plan_assignment", arguments, "take LBFGS's next values").make()

    def clip_grad_norm_(
        self, context_id: int, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Scale the context's gradients so that their norm, over all owners, is at most `max_norm`.

        Returns the norm that they had. With `error_if_nonfinite`, a norm that is NaN or infinite raises instead.
        """
        context = _complete_context(context_id)
        norm_type = float(norm_type)
        parts = self._on_shards("norms", context_id, context.creator, norm_type)
        norms = [norm for part in parts.values() for norm in part]
        flat = torch.tensor(norms or [0.0], dtype=torch.float64, device="cpu")
        total: Tensor = torch.linalg.vector_norm(flat, norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"The total norm of order {norm_type} for the context's gradients is non-finite, so it cannot be "
                "clipped. Skip this step, or pass error_if_nonfinite=False to scale by that norm anyway."
            )
        factor = max_norm / (total.item() + 1e-6)
        if factor < 1 or math.isnan(factor):
            self._change_gradients(context, "clip_grad_norm_", "scale", context.creator, factor)
        return total

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop these parameters' gradients from the current context. Only a second backward pass in it needs that."""
        context = contexts.current()
        if context is not None:
            self._change_gradients(context, "zero_grad", "clear_gradients", set_to_none)

    def _change_gradients(self, context: contexts.Context, what: str, method: str, *args: object) -> None:
        try:
            self._on_shards(method, context.id, *args)
        except BaseException as error:  # Some owners may have changed their gradients, and others not.
            context.fail(what, error)
            raise

    @property
    def state(self) -> NoReturn:
        raise AttributeError(_STATE_IS_ELSEWHERE)

    @state.setter
    def state(self, value: object) -> NoReturn:
        raise AttributeError(_STATE_IS_ELSEWHERE)

    def _owners(self) -> list[str]:
        return [rref.owner_name() for group in self.param_groups for rref in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """What `optimizer_class` would give if all the parameters were on this worker's CPU."""
        if self._central is not None:
            return central.use(self._central, self._state_of_copies)
        try:
            return self._joined(self._on_shards("state_dict", self._shown()))
        except rpc.WorkerLostError as error:
            error.add_note("The optimizer's partial_state_dict() gives the state of the owners that are left.")
            raise

    def _state_of_copies(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        optimizer.param_groups[0].update(settings_of(self.param_groups[0]))
        return copy.deepcopy(optimizer.state_dict())

    def _joined(self, parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
        owners = self._owners()
        state: dict[int, Any] = {}
        for owner, part in parts.items():
            indices = [index for index, each in enumerate(owners) if each == owner]
            state |= {indices[local]: entry for local, entry in part["state"].items()}
        settings = next(iter(parts.values()))["param_groups"] if parts else copy.deepcopy(self._shown())
        count = itertools.count()
        groups = [
            settings_of(there) | {"params": [next(count) for _ in here["params"]]}
            for here, there in zip(self.param_groups, settings, strict=True)
        ]
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def partial_state_dict(self) -> dict[str, Any]:
        """The state on the owners that answer. Its keys differ from a `state_dict`'s, so that it cannot pass for one.

        `load_state_dict` takes it with `allow_partial=True`.
        """
        missing_owners = []
        if self._central is not None:
            found = self.state_dict()
        else:
            with OutsideContexts():
                calls = {owner: each.rpc_async().state_dict(self._shown()) for owner, each in self._shards.items()}
            parts = {}
            for owner in self._shards:
                try:
                    parts[owner] = calls.pop(owner).wait()
                except (rpc.WorkerLostError, rpc.RpcTimeoutError):
                    missing_owners.append(owner)
            found = self._joined(parts)
        return {
            "partial_state": found["state"],
            "partial_param_groups": found["param_groups"],
            "missing_owners": missing_owners,
            "missing_params": [index for index, owner in enumerate(self._owners()) if owner in missing_owners],
        }

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_partial: bool = False) -> None:
        """Takes the result of `state_dict`, or an ordinary optimizer's. The parameters may have moved since.

        With `allow_partial` it also takes that of `partial_state_dict`. What that lacks is left as it is.
        """
        if "partial_state" in state_dict:
            if not allow_partial:
                raise ValueError(
                    f"This is a partial state dict, which lacks the state of the owners {state_dict['missing_owners']}"
                    ". Load a whole checkpoint, or pass allow_partial=True to go on without that state."
                )
            present = self.state_dict()["state"]
            kept = {index: present[index] for index in state_dict["missing_params"] if index in present}
            state = state_dict["partial_state"] | kept
            state_dict = {"state": state, "param_groups": state_dict["partial_param_groups"]}
        saved = state_dict["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != own_sizes:
            raise ValueError(
                f"The state dict has groups of {saved_sizes} parameters, and this optimizer of {own_sizes}. "
                "Build it with the same groups."
            )
        owner_of = dict(zip((key for group in saved for key in group["params"]), self._owners(), strict=True))

        def part(owner: str) -> dict[str, Any]:
            return {
                "state": {key: entry for key, entry in state_dict["state"].items() if owner_of.get(key) == owner},
                "param_groups": [
                    settings_of(group) | {"params": [key for key in group["params"] if owner_of[key] == owner]}
                    for group in saved
                ],
            }

        if self._central is not None:
            central.use(self._central, lambda optimizer: optimizer.load_state_dict(copy.deepcopy(state_dict)))
        else:
            TwoPhaseChange(self._shards, "plan_load", {owner: (part(owner),) for owner in self._shards}, "load").make()
        for group, loaded in zip(self.param_groups, saved, strict=True):
            group.update(copy.deepcopy(settings_of(loaded)))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}  # A scheduler wraps `step`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _complete_context(context_id: int) -> contexts.Context:
    """Calls to the shards name it by its id and its creator, since calls without baggage are quicker."""
    context = contexts.find(context_id)
    context.check_complete()
    return context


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
