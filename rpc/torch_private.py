"""Every private name of torch's that `rpc` uses, by the feature that needs it.

A `find` whose result is dropped only records whether the name is there.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch
from torch.autograd import profiler

from farcall._private_names import attributes_for, find, lacking_for

CALLS: Final = "Every call"  # `init_rpc` refuses a torch that lacks one of these.


def _for_calls(name: str) -> Any:
    return find(CALLS, f"torch:{name}")


# Tensors and futures.

dispatch_keys: Final = _for_calls("_C._dispatch_keys")
is_zero_tensor: Final = _for_calls("Tensor._is_zerotensor")
make_subclass: Final = _for_calls("Tensor._make_subclass")
set_unwrap_function: Final = _for_calls("Future._set_unwrap_func")

sparse_indices: Final = find("Sending a sparse tensor", "torch:Tensor._indices")
sparse_values: Final = find("Sending a sparse tensor", "torch:Tensor._values")
without_dispatch_modes: Final = find(
    "Sending a function whose globals hold a tensor", "torch.utils._python_dispatch:_disable_current_modes"
)
OPERATOR_KINDS: Final = tuple(
    find("Sending an operator", f"torch._ops:{name}", type(name, (), {})) for name in ("OpOverloadPacket", "OpOverload")
)
collect_all: Final = find("Ctrl-C in torch.futures.wait_all", "torch:_C._collect_all")


_STATE_HOOKS: Final = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_STATE_METHODS: Final = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)


def has_plain_state(module: torch.nn.Module) -> bool:
    """Whether loading a `state_dict` surely does no more than copy into the parameters and buffers."""
    modules = list(module.modules())
    if any(vars(each).get(name, True) for each in modules for name in _STATE_HOOKS):
        return False
    kinds = set(map(type, modules))
    return all(getattr(kind, name, 0) is vars(torch.nn.Module).get(name) for kind in kinds for name in _STATE_METHODS)


def buffers_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """Given a module's `vars`. Its public methods could run the program's code, and fail before its `__init__`."""
    buffers: dict[str, Any] = attributes.get("_buffers", {})
    return buffers


def replace_collect_all(function: Callable[[list[Any]], Any]) -> None:
    vars(torch._C)["_collect_all"] = function


_DTENSORS: Final = "Publishing or loading a DTensor"


def chunks_of(dtensor: Any) -> Any:
    """Where this worker's elements lie. `torch.distributed.checkpoint` plans what a rank saves and loads with it."""
    with attributes_for(_DTENSORS):
        chunks = dtensor.__create_chunk_list__()
    return chunks


def split_factor_of(placement: Any) -> int:
    """Above 1 for a strided shard. A kind of placement that is not known raises, and is not taken for a plain one."""
    from torch.distributed.tensor import Replicate, Shard  # It is slow to import, unless there are placements.

    if type(placement) in (Replicate, Shard):
        return 1
    with attributes_for(_DTENSORS):
        factor = int(placement.split_factor)
    return factor


# A thread's modes. One call's must never reach the next.

is_autocasting: Final = _for_calls("_C._is_any_autocast_enabled")
default_device_holder: Final = _for_calls("_GLOBAL_DEVICE_CONTEXT")  # It has the mode of `set_default_device`.
InferenceGuard: Final = _for_calls("_C._InferenceMode")

count_function_modes: Final = _for_calls("_C._len_torch_function_stack")
function_mode_at: Final = _for_calls("_C._get_function_stack_at")
push_function_mode: Final = _for_calls("_C._push_on_torch_function_stack")
pop_function_mode: Final = _for_calls("_C._pop_torch_function_stack")

count_dispatch_modes: Final = _for_calls("_C._len_torch_dispatch_stack")
dispatch_mode_at: Final = _for_calls("_C._get_dispatch_stack_at")
push_dispatch_mode: Final = _for_calls("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode: Final = _for_calls("_C._pop_torch_dispatch_stack")

top_saved_tensors_hooks: Final = _for_calls("_C._autograd._top_saved_tensors_default_hooks")
push_saved_tensors_hooks: Final = _for_calls("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks: Final = _for_calls("_C._autograd._pop_saved_tensors_default_hooks")
allow_saved_tensors_hooks: Final = _for_calls("_C._autograd._saved_tensors_hooks_enable")
forbid_saved_tensors_hooks: Final = _for_calls("_C._autograd._saved_tensors_hooks_disable")
why_saved_tensors_hooks_are_forbidden: Final = _for_calls(
    "_C._autograd._saved_tensors_hooks_get_disabled_error_message"
)

included_keys: Final = _for_calls("_C._dispatch_tls_local_include_set")
excluded_keys: Final = _for_calls("_C._dispatch_tls_local_exclude_set")
KeysGuard: Final = _for_calls("_C._ForceDispatchKeyGuard")
_PreserveKeys: Final = _for_calls("_C._PreserveDispatchKeyGuard")
_DisableAutocast: Final = _for_calls("_C._DisableAutocast")


def usual_excluded_keys(inference: bool) -> int:
    """This runs at import, which may happen in any mode, and must not raise."""
    if lacking_for(CALLS):
        return 0
    with _PreserveKeys(), InferenceGuard(inference), _DisableAutocast():
        keys: int = excluded_keys().raw_repr()
    return keys


class Switch(NamedTuple):
    """A mode that is one value."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    default: Any


_is_torch_function_enabled: Final = _for_calls("_C._is_torch_function_enabled")
_get_function_state: Final = _for_calls("_C._get_torch_function_state")
_set_function_state: Final = _for_calls("_C._set_torch_function_state")
_USUAL_FUNCTION_STATE: Final = _for_calls("_C._TorchFunctionState.ENABLED")


def _torch_function_state() -> object:
    """None stands for the usual state, which is slow to read and to compare."""
    return None if _is_torch_function_enabled() else _get_function_state()


def _set_torch_function_state(state: object) -> None:
    _set_function_state(_USUAL_FUNCTION_STATE if state is None else state)


def switches() -> list[Switch]:
    """torch adds and drops such modes often, so one that is gone is only left out."""
    names = [
        ("_is_fwd_grad_enabled", "_set_fwd_grad_enabled", True),
        ("_is_multithreading_enabled", "_set_multithreading_enabled", True),
        ("_is_view_replay_enabled", "_set_view_replay_enabled", False),
        ("_get_dtensor_allow_implicit_replication", "_set_dtensor_allow_implicit_replication", False),
        ("_only_lift_cpu_tensors", "_set_only_lift_cpu_tensors", False),  # `FakeTensorMode` sets it.
    ]
    if hasattr(torch._C, "_is_grad_layout_enforcement_enabled"):  # torch 2.11 does not have this mode.
        names.append(("_is_grad_layout_enforcement_enabled", "_set_grad_layout_enforcement_enabled", True))
    found = [Switch(_torch_function_state, _set_torch_function_state, None)]
    for getter, setter, default in names:
        feature = f"Keeping the mode {getter} to its own call"
        switch = Switch(find(feature, f"torch:_C.{getter}"), find(feature, f"torch:_C.{setter}"), default)
        if not lacking_for(feature):
            found.append(switch)
    return found


# GPUs.


def _public_raw_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def _find_raw_stream() -> Callable[[int], int]:
    if not torch.backends.cuda.is_built():
        return _public_raw_stream
    found: Callable[[int], int] = find(
        "A quick look at streams", "torch:_C._cuda_getCurrentRawStream", _public_raw_stream
    )
    return found


_GPU: Final = "Using a GPU"
current_raw_stream: Final = _find_raw_stream()
exchange_device: Final = find(_GPU, "torch.cuda:_maybe_exchange_device")
copy_each: Final = find(_GPU, "torch:_foreach_copy_")
DisableDispatch: Final = find(_GPU, "torch:_C._DisableTorchDispatch")
release_ipc_counter: Final = find("CUDA IPC", "torch:UntypedStorage._release_ipc_counter_cuda")

find("Counting GPUs without the driver", "torch.cuda:_device_count_nvml")


def count_gpus_by_nvml() -> int:
    """Negative if that fails."""
    return int(getattr(torch.cuda, "_device_count_nvml", lambda: -1)())


# The profiler.

is_thread_profiled: Final = find(
    "A profiler in a stream's generator", "torch.autograd:_profiler_enabled", lambda: False
)
_profiler_globals: Final[dict[str, Any]] = vars(profiler)
find("Showing calls in torch's profiler", "torch.autograd.profiler:_is_profiler_enabled")


def is_profiler_on() -> bool:
    return bool(_profiler_globals.get("_is_profiler_enabled"))


# TorchScript. Its names were public, and torch is removing them. No value is of a class that is gone.

ScriptFunction: Final[Any] = getattr(torch.jit, "ScriptFunction", type("ScriptFunction", (), {}))
ScriptModule: Final[Any] = getattr(torch.jit, "ScriptModule", type("ScriptModule", (), {}))
NativeScriptModule: Final[Any] = getattr(torch, "ScriptModule", ScriptModule)


def load_script(saved: bytes) -> Any:
    load = getattr(torch.jit, "load", None)
    if load is None:
        raise NotImplementedError(f"torch {torch.__version__} cannot load TorchScript. Send a plain function or module")
    return load(io.BytesIO(saved))


# Parametrized and compiled modules.

_PARAMETRIZED: Final = "Sending a parametrized module"
inject_parametrized_class: Final = find(_PARAMETRIZED, "torch.nn.utils.parametrize:_inject_new_class")
inject_parametrized_property: Final = find(_PARAMETRIZED, "torch.nn.utils.parametrize:_inject_property")

_COMPILED: Final = "Sending a compiled module or function"
DYNAMO: Final = "torch._dynamo.eval_frame"  # Slow to import, and no value needs it unless the program has imported it.


def compiler_settings(context: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """The backend and the settings of an earlier `torch.compile`. None if the context turns compiling off."""
    with attributes_for(_COMPILED):
        if not isinstance(context, sys.modules[DYNAMO].OptimizeContext):
            return None
        backend = context.callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        settings = {"nopython": context.fullgraph, "dynamic": context._dynamic}
        if context._hooks is not None:
            settings.update(vars(context._hooks))
    return backend, settings


def new_compiler(backend: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return find(_COMPILED, "torch._dynamo:optimize")(backend, **settings)


def parts_of_compiled(module: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Its context, the module that it wraps, and its own state, which has its hooks."""
    with attributes_for(_COMPILED):
        state = {name: value for name, value in vars(module).items() if name not in module._opt_mod_attributes}
        parts = module.dynamo_ctx, module._orig_mod, state
    return parts


def original_of_compiled(function: Callable[..., Any]) -> Any:
    return vars(function).get("_torchdynamo_orig_callable")


_HIDING: Final = "Keeping torch.compile out of calls"
_set_strategy: Final = find(_HIDING, "torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy: Final = find(_HIDING, "torch:_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP: Final = find(_HIDING, "torch:_C._dynamo.eval_frame._FrameAction.SKIP")


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    vars(function)["_torchdynamo_disable"] = True
    if not lacking_for(_HIDING):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
