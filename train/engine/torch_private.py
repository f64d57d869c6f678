"""Every private name of torch's that `train` uses, by the feature that needs it.

A `find` whose result is dropped only records whether the name is there.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from farcall._private_names import attributes_for, find

AUTOGRAD = "Distributed autograd"  # No context opens or arrives on a torch that lacks one of these.
LEAF = find(AUTOGRAD, "torch:_C._functions.AccumulateGrad")
run_engine = find(AUTOGRAD, "torch.autograd.graph:_engine_run_backward")
current_engine_run = find(AUTOGRAD, "torch:_C._current_graph_task_id")
_count_storage_users = find(AUTOGRAD, "torch:_C._storage_Use_Count")
find(AUTOGRAD, "torch:UntypedStorage._cdata")
find(AUTOGRAD, "torch:_C._functions.AccumulateGrad._sequence_nr")
find(AUTOGRAD, "torch:_C._functions.AccumulateGrad._set_sequence_nr")

REMOTE_MODULE = "RemoteModule"  # None is made on a torch that lacks one of these.
find(REMOTE_MODULE, "torch.nn:Module._load_from_state_dict")
tree_leaves = find(REMOTE_MODULE, "torch.utils._pytree:tree_leaves")
tree_map_only = find(REMOTE_MODULE, "torch.utils._pytree:tree_map_only")


def is_tied(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool(_count_storage_users(storage._cdata) > 2)  # The tensor and `storage` count as one user each.


def priority_of(node: Any) -> int:
    """Of the nodes that are ready, the engine runs the one with the highest."""
    return int(node._sequence_nr())


def set_priority(node: Any, priority: int) -> None:
    node._set_sequence_nr(priority)


def versions_of(tensors: list[Tensor]) -> list[int]:
    with attributes_for("LBFGS"):
        return [tensor._version for tensor in tensors]


def children_of(module: nn.Module) -> list[nn.Module | None]:
    """Unlike `children`, this lists a child as often as the module has it."""
    with attributes_for(REMOTE_MODULE):
        return list(module._modules.values())


def has_state_dict_pre_hooks(module: nn.Module) -> bool:
    with attributes_for(REMOTE_MODULE):
        return bool(module._state_dict_pre_hooks)


def metadata_of(state_dict: object) -> dict[str, Any] | None:
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: Any, metadata: dict[str, Any]) -> None:
    state_dict._metadata = metadata


def present_metadata(module: nn.Module) -> dict[str, Any]:
    with attributes_for(REMOTE_MODULE):
        return {name: {"version": each._version} for name, each in module.named_modules()}
