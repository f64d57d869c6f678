"""`RemoteModule`: an `nn.Module` whose parameters and computation are on another worker."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from farcall import _private_names, rpc
from farcall.rpc import hooks

from .engine import torch_private
from .engine.blocks import OutsideContexts
from .engine.contexts import Contexts
from .engine.stepping import Stepping
from .engine.torch_private import tree_leaves, tree_map_only

# torch hands a child only its own entry of a state dict's metadata, so the entries of its submodules go inside that.
_NESTED_METADATA = "remote_metadata"

_State = tuple[dict[str, Any], dict[str, Any]]  # The entries of a state dict, and its metadata.
# For each state dict that is being filled: the states of the modules that its parent has yet to come to.
_fetched_ahead: Any = WeakIdKeyDictionary()


class RemoteModule(nn.Module):
    """Builds `module_cls(*args, **kwargs)` on `remote_device`, such as "worker1/cpu" or "rank:1/cuda:0"."""

    module_rref: rpc.RRef[nn.Module]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        worker, device = _parse(remote_device)
        if isinstance(module_cls, nn.Module):
            name = type(module_cls).__name__
            raise TypeError(
                f"RemoteModule takes a module's class, not an instance of {name}, since it builds the module on the "
                f"worker. Write RemoteModule({remote_device!r}, {name}, args=(...))."
            )
        with OutsideContexts():
            # With `remote`, a leak report names the program's line.
            module_rref = rpc.remote(worker, _create, (module_cls, args or (), kwargs or {}, device))
            try:
                module_rref.rpc_sync().extra_repr()  # Any method waits for the module, and raises its error.
            except Exception as error:
                del module_rref  # An error that is kept must not hold the reference, through any frame.
                error.__traceback__ = None
                raise
        self._attach(module_rref, device)

    def _attach(self, module_rref: rpc.RRef[nn.Module], device: str) -> Self:
        _private_names.require(torch_private.REMOTE_MODULE)
        nn.Module.__init__(self)
        self.module_rref = module_rref
        self.on = module_rref.owner_name()
        self.device = device
        return self

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.RRef[nn.Module]) -> RemoteModule:
        """Wrap a module that already exists. It runs on its owner, so only the device in `remote_device` counts."""
        _, device = _parse(remote_device)
        return _rebuild(RemoteModule, module_rref, device, True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._call_forward("rpc_sync", args, kwargs)
        return output if torch.is_grad_enabled() else _without_gradients(output)

    def forward_async(self, *args: Any, **kwargs: Any) -> rpc.Future[Any]:
        """Like calling the module, but returns a future."""
        future: rpc.Future[Any] = self._call_forward("rpc_async", args, kwargs)
        return future

    def _call_forward(self, mode: Literal["rpc_sync", "rpc_async"], args: Any, kwargs: Any) -> Any:
        if self.device == "cpu":
            return getattr(self.module_rref, mode)().__call__(*args, **kwargs)
        return hooks.call_as_method(self.module_rref, mode, _forward_on_gpu, self.device, args, kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[nn.Parameter]]:
        """References to the parameters, for a `DistributedOptimizer`."""
        return rpc.rpc_sync(self.on, _parameters, (self.module_rref, recurse))

    def get_module_rref(self) -> rpc.RRef[nn.Module]:
        """A reference to the module on its owner."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        hooks.call_as_method(self.module_rref, "rpc_sync", _train, mode)
        self.training = mode
        return self

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """A parent passes `memo`. It finds nothing here, so its `parameters()` are the local ones, as DDP needs."""
        if memo is None:
            _refuse("named_modules")
        return iter(())

    def state_dict(*args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        """A parent passes `destination`. It gets a copy of the owner's state, under the keys of a local module."""
        if destination is None:
            _refuse("state_dict")  # Whatever the arguments, as with the other refused methods.
        self = args[0]
        values, metadata = _state_for(destination, self)
        for key, value in values.items():
            destination[prefix + key] = value
        parents_metadata = torch_private.metadata_of(destination)
        if parents_metadata is not None:
            for name, entry in metadata.items():
                parents_metadata[(prefix + name).removesuffix(".")] = entry
            parents_metadata[prefix[:-1]] = metadata.get("", {}) | {_NESTED_METADATA: metadata}
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """A parent's `load_state_dict` calls this."""
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        own = tree_map_only(Tensor, lambda each: each.detach().cpu(), own)
        with OutsideContexts():
            arguments = (self.module_rref, self.device, own, local_metadata)
            missing, unexpected, errors = rpc.rpc_sync(self.on, _load, arguments)
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unexpected)
        error_msgs.extend(f"In the RemoteModule {prefix[:-1]!r} on {self.on!r}: {error}" for error in errors)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return self  # A parent's `to` moves only what is local.

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self.on}/{self.device}')"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if not hooks.is_sending():
            raise RuntimeError(
                "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC. "
                "Save a parent module's state_dict() instead, or get_module_rref().rpc_sync().state_dict()."
            )
        return _rebuild, (type(self), self.module_rref, self.device, self.training)


def _state_for(destination: dict[str, Any], module: RemoteModule) -> _State:
    """The modules of one owner are fetched in one call, so that no step comes between them."""
    can_keep = isinstance(destination, OrderedDict)  # torch makes one. A plain dict allows no weak reference.
    waiting: dict[RemoteModule, list[_State]] = _fetched_ahead.setdefault(destination, {}) if can_keep else {}
    if module not in waiting:
        root = _root_that_fills(destination)
        together = [each for each in _fetched_with(module, root) if each.on == module.on]
        if not can_keep or module not in together:
            together = [module]
        with OutsideContexts():
            states = rpc.rpc_sync(module.on, _states_of, ([each.module_rref for each in together],))
        for each, state in zip(together, states, strict=True):
            waiting.setdefault(each, []).append(state)
    state = waiting[module].pop()
    if not waiting[module]:
        del waiting[module]
    return state


def _fetched_with(first: RemoteModule, module: nn.Module | None) -> list[RemoteModule]:
    """The remote modules in this one. One that is a child twice is listed twice."""
    if module is None or isinstance(module, RemoteModule):
        return [] if module is None else [module]
    found = [each for child in torch_private.children_of(module) for each in _fetched_with(first, child)]
    has_own_hooks = (
        torch_private.has_state_dict_pre_hooks(module) or type(module).state_dict is not nn.Module.state_dict
    )
    # A module's own hooks may change its children, so those are not fetched before the hooks have run.
    return [] if has_own_hooks and first not in found else found


def _root_that_fills(destination: object) -> nn.Module | None:
    """torch tells a child neither who its parent is nor when that has finished, so only the stack can say."""
    root = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is nn.Module.state_dict.__code__ and frame.f_locals["destination"] is destination:
            root = frame.f_locals["self"]
    return root


def _refuse(name: str) -> NoReturn:
    advice = f"Call it on the owner, as get_module_rref().rpc_sync().{name}(...)."
    if name == "parameters":
        advice = "Please use ``remote_parameters`` instead."
    elif name in ("state_dict", "load_state_dict"):
        advice += f" A parent module's {name}() covers it too."
    raise ValueError(f"Method ``{name}`` not supported for RemoteModule. {advice}")


def _refusal(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: _refuse(name)


# Each would act on the local stand-in, and so seem to work.
for _name in (
    *("register_buffer", "register_parameter", "add_module", "apply", "load_state_dict"),
    *("cuda", "ipu", "xpu", "cpu", "type", "float", "double", "half", "bfloat16", "to", "share_memory"),
    *("register_backward_hook", "register_forward_pre_hook", "register_forward_hook", "extra_repr"),
    *("parameters", "named_parameters", "buffers", "named_buffers", "children", "named_children", "modules"),
    *("requires_grad_", "zero_grad"),
):
    setattr(RemoteModule, _name, _refusal(_name))


def _cover_remote_modules(requires_grad_: Callable[[nn.Module, bool], nn.Module]) -> Callable[..., nn.Module]:
    """torch's method goes through `parameters()` and asks no child, so a frozen model would go on training remotely."""

    @functools.wraps(requires_grad_)
    def covering(module: nn.Module, requires_grad: bool = True) -> nn.Module:
        for remote in _remote_modules_in(module):
            hooks.call_as_method(remote.module_rref, "rpc_sync", _set_requires_grad, requires_grad)
        return requires_grad_(module, requires_grad)

    return covering


nn.Module.requires_grad_ = _cover_remote_modules(nn.Module.requires_grad_)  # type: ignore[assignment,method-assign]


def _remote_modules_in(module: nn.Module) -> list[RemoteModule]:
    children = [child for each in module.modules() for child in torch_private.children_of(each)]
    return [child for child in children if isinstance(child, RemoteModule)]


def _parse(remote_device: str) -> tuple[str | int, str]:
    if not isinstance(remote_device, str):
        example = f"rank:{remote_device}/cpu" if isinstance(remote_device, int) else "worker1/cpu"
        raise TypeError(f"`remote_device` is a string, not {remote_device!r}. Write RemoteModule({example!r}, ...).")
    match = re.fullmatch(r"(?:rank:(\d+)|([^/]+))(?:/([^/]+))?", remote_device)
    if match is None:
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is '<workername>/<device>' or "
            "'rank:<rank>/<device>', such as 'worker1/cpu'."
        )
    rank, name, device = match.groups()
    return name or int(rank), str(torch.device(device or "cpu"))


def _rebuild(kind: type[RemoteModule], module_rref: rpc.RRef[nn.Module], device: str, training: bool) -> RemoteModule:
    module = kind.__new__(kind)._attach(module_rref, device)
    module.training = training
    return module


def _create(module_cls: Callable[..., object], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but it returns an instance of {type(module)}."
        )
    module.to(device)
    hooks.state(Contexts).claim(list(module.parameters()))
    return module


def _without_gradients(output: Any) -> Any:
    """The owner computes with gradients on, whatever the caller's mode. Each tensor arrives as a leaf."""
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
            leaf.requires_grad_(False)
    return output


def _forward_on_gpu(module: nn.Module, device: str, args: Any, kwargs: Any) -> Any:
    """An input that arrived on a GPU shows that a device map exists. Without one, the output returns on the CPU."""
    mapped = any(isinstance(each, Tensor) and not each.is_cpu for each in tree_leaves((args, kwargs)))
    args, kwargs = tree_map_only(Tensor, lambda each: each.to(device), (args, kwargs))
    output = module(*args, **kwargs)
    return output if mapped else tree_map_only(Tensor, Tensor.cpu, output)


def _parameters(module_rref: rpc.RRef[nn.Module], recurse: bool) -> list[rpc.RRef[nn.Parameter]]:
    return [rpc.RRef(parameter) for parameter in module_rref.local_value().parameters(recurse)]


def _copy_of_state(module: nn.Module) -> _State:
    """On the CPU, so that it needs no device map."""
    state = module.state_dict()
    values = tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), dict(state))
    return values, dict(torch_private.metadata_of(state) or {})


@hooks.on_default_streams
@hooks.locked
def _copy_between_steps(stepping: Stepping, modules: list[nn.Module]) -> list[_State]:
    return [_copy_of_state(module) for module in modules]


def _states_of(module_rrefs: list[rpc.RRef[nn.Module]]) -> list[_State]:
    return _copy_between_steps(hooks.state(Stepping), [each.local_value() for each in module_rrefs])


def _load(
    module_rref: rpc.RRef[nn.Module], device: str, values: dict[str, Any], metadata: dict[str, Any]
) -> tuple[list[str], list[str], list[str]]:
    """Returns the missing keys, the unexpected keys and the errors."""
    module = module_rref.local_value()
    assign = metadata.get("assign_to_params_buffers", False)
    state: Any = OrderedDict(tree_map_only(Tensor, lambda each: each.to(device), values) if assign else values)
    if _NESTED_METADATA in metadata:
        torch_private.set_metadata(state, metadata[_NESTED_METADATA])
    elif "version" in metadata:
        # It was saved from a local module. With no versions at all, the submodules would take it for an old one.
        torch_private.set_metadata(state, torch_private.present_metadata(module) | {"": metadata})
    try:
        keys = hooks.state(Stepping).change(lambda: module.load_state_dict(state, strict=False, assign=assign))
    except rpc.RpcError:
        raise
    except RuntimeError as error:
        return [], [], [str(error)]
    return keys.missing_keys, keys.unexpected_keys, []


def _set_requires_grad(module: nn.Module, requires_grad: bool) -> None:
    module.requires_grad_(requires_grad)


def _train(module: nn.Module, mode: bool) -> None:
    module.train(mode)
