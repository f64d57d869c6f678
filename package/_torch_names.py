"""What each name in torch's RPC modules gives once `compat` is installed: farcall's, torch's own, or a refusal."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any, NoReturn

from farcall import rpc, train

RPC = "torch.distributed.rpc"
AUTOGRAD = "torch.distributed.autograd"
RPC_BINDINGS = "torch._C._distributed_rpc"
AUTOGRAD_BINDINGS = "torch._C._distributed_autograd"

# Where farcall keeps the counterparts. torch's modules import from each other, so a name may be asked of any of them.
RPC_SOURCES = (rpc, rpc.api, rpc.constants, rpc.backend_registry)
AUTOGRAD_SOURCES = (train.autograd,)
MODULES: dict[str, Sequence[ModuleType]] = {
    RPC: RPC_SOURCES,
    f"{RPC}.api": (rpc.api, *RPC_SOURCES),
    f"{RPC}.backend_registry": (rpc.backend_registry, *RPC_SOURCES),
    f"{RPC}.constants": (rpc.constants,),
    f"{RPC}.functions": (rpc.functions,),
    f"{RPC}.options": (importlib.import_module("farcall.rpc.options"),),
    f"{RPC}.server_process_global_profiler": (),
    AUTOGRAD: AUTOGRAD_SOURCES,
}

OTHER_MODULES = (f"{RPC}.internal", f"{RPC}.rref_proxy")  # These stay torch's own for as long as it has them.
BINDINGS = {RPC_BINDINGS: RPC_SOURCES, AUTOGRAD_BINDINGS: AUTOGRAD_SOURCES}

# For a torch whose RPC is gone: what libraries could import from it, beside the names that farcall has.
_FORMER_CONSTANTS = {
    "_DEFAULT_INIT_METHOD": rpc.constants.DEFAULT_INIT_METHOD,
    "_DEFAULT_NUM_WORKER_THREADS": rpc.constants.DEFAULT_NUM_WORKER_THREADS,
    "_DEFAULT_RPC_TIMEOUT_SEC": rpc.constants.DEFAULT_RPC_TIMEOUT_SEC,
    "_UNSET_RPC_TIMEOUT": rpc.constants.UNSET_RPC_TIMEOUT,
    "DEFAULT_PROCESS_GROUP_TIMEOUT": timedelta(milliseconds=2**31 - 1),
    "_is_tensorpipe_available": True,
}
_FORMER_NAMES = """
AllGatherStates BackendValue DistAutogradContext PythonUDF RPCExecMode RRefProxy RemoteException RemoteProfilerManager
RpcAgent TensorPipeAgent _ALL_WORKER_NAMES _InternalRPCPickler _TensorPipeRpcBackendOptionsBase
_build_rpc_profiling_key _current_context _default_pickler _get_debug_info _internal_rpc_pickler _is_valid_context
_new_context _release_context _server_process_global_profile _use_rpc_pickler deserialize enable_gil_profiling
init_backend serialize
""".split()

# They neither need torch's agent nor change what it does.
_HARMLESS = {
    "BackendValue",
    "DeviceType",
    "GenericWithOneTypeVar",
    "PythonUDF",
    "RPCExecMode",
    "T",
    "_build_rpc_profiling_key",
    "_to_device_list",
    "_to_device_map",
    "logger",
}
_ALTERNATIVES = {  # By a part of the name. The first that fits is given.
    "_testing": "Use FaultyRpcBackendOptions, or farcall's pytest plugin",
    "remotemodule": "Use RemoteModule",
    "localoptimizer": "Use DistributedOptimizer",
    "jit_rref": "References do not work inside TorchScript; make the calls from Python",
    "torchscript": "Pass the script function to rpc_sync, rpc_async or remote",
    "pickler": "farcall pickles with cloudpickle. For a class of your own, use copyreg.pickle or define __reduce__",
    "reducer": "Use copyreg.pickle, or define __reduce__",
    "profil": "Use `with farcall.rpc.trace(path):`, which records the calls of all workers, or farcall.rpc.stats()",
    "debug_info": "Use farcall.rpc.stats() or farcall.rpc.rref_report()",
    "metrics": "Use farcall.rpc.stats()",
    "store": "Use farcall.rpc.kv",
    "serialize": "Send the reference itself, as an argument or a result",
    "_invoke": "Use rpc_sync, rpc_async or remote",
    "typeof": "Use ref._get_type()",
    "worker_names": "Use farcall.rpc.workers()",
    "gather": "Use farcall.rpc.all_gather",
    "broadcast": "Use farcall.rpc.broadcast",
    "rref_context": "Use shutdown",
    "context": "Use `with dist_autograd.context() as context_id:`, and get_gradients",
    "": "Use init_rpc and shutdown, with the options in farcall's manual",
}


def refusal_text(name: str) -> str:
    alternative = next(text for part, text in _ALTERNATIVES.items() if part in name.lower())
    return f"`{name}` belongs to torch's own RPC, which farcall has replaced in this process. {alternative}."


class Refused(type):
    """Stands for a name that farcall cannot honour. Libraries import such names that they never use, so use raises."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise rpc.RpcError(refusal_text(cls.__name__))

    __iter__ = __call__

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(refusal_text(cls.__name__))


def is_of_rpc(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith((RPC, AUTOGRAD, RPC_BINDINGS, AUTOGRAD_BINDINGS))


def former(name: str, sources: Sequence[object]) -> Any:
    """What is to stand for a name that this torch does not have."""
    for source in sources:
        if hasattr(source, name) and not isinstance(getattr(source, name), ModuleType):
            return getattr(source, name)
    if name in _FORMER_NAMES:
        return Refused(name, (), {})
    if name in _FORMER_CONSTANTS:
        return _FORMER_CONSTANTS[name]
    raise AttributeError(f"Neither torch's RPC nor farcall has {name!r}.")


def counterpart(name: str, torchs: object, sources: Sequence[object]) -> Any:
    """What is to stand in place of `torchs`. Whatever a later torch adds to its RPC is refused."""
    if isinstance(torchs, ModuleType):
        return sys.modules.get(torchs.__name__, torchs)
    is_imported = hasattr(torchs, "__name__") and not is_of_rpc(torchs)
    if is_imported or name in _HARMLESS:
        return torchs
    for source in sources:
        if hasattr(source, name):
            return getattr(source, name)
    return torchs if isinstance(torchs, int | float | str | timedelta | None) else Refused(name, (), {})
