"""For libraries that import `torch.distributed.rpc` themselves: call `install()` before importing them."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch
import torch.distributed.autograd
import torch.distributed.rpc

from farcall import rpc, train

__all__ = ["install"]

_RPC = "torch.distributed.rpc"
_AUTOGRAD = "torch.distributed.autograd"
_CLASSES = {  # The module that defines each, and the package that exports it.
    "DistributedOptimizer": ("torch.distributed.optim.optimizer", "torch.distributed.optim"),
    "RemoteModule": ("torch.distributed.nn.api.remote_module", "torch.distributed.nn"),
}


class _StandIn(ModuleType):
    """farcall's module under torch's name. It keeps torch's private names, which torch's C++ and TensorPipe import."""

    def __init__(self, ours: ModuleType, theirs: ModuleType) -> None:
        super().__init__(theirs.__name__, ours.__doc__)
        self._farcall_modules = ours, theirs
        self.__spec__ = theirs.__spec__

    def __getattr__(self, name: str) -> Any:
        ours, theirs = self._farcall_modules
        if name == "__path__" or (not hasattr(ours, name) and name.startswith("_")):
            return getattr(theirs, name)
        return getattr(ours, name)

    def __dir__(self) -> list[str]:
        return dir(self._farcall_modules[0])


def install() -> None:
    """Make torch's names for RPC, distributed autograd, `DistributedOptimizer` and `RemoteModule` give farcall's.

    `torch.futures.wait_all` becomes `rpc.wait_all`. Warns of modules that have already imported torch's.
    """
    if isinstance(sys.modules[_RPC], _StandIn):
        return
    if sys.modules[_RPC]._is_current_rpc_agent_set() and not rpc._is_current_rpc_agent_set():
        raise RuntimeError(
            "farcall.compat.install() was called too late: torch.distributed.rpc is already running. "
            "Call it at the top of the program."
        )
    modules = {_RPC: rpc, _AUTOGRAD: train.autograd}
    modules |= {f"{_RPC}.{name}": getattr(rpc, name) for name in ("api", "backend_registry", "constants", "functions")}
    modules[f"{_RPC}.options"] = importlib.import_module("farcall.rpc.options")
    if holders := _holders(modules):
        warnings.warn(
            f"farcall.compat.install() was called too late for {', '.join(holders)}, which already imported torch's "
            "RPC and will keep using it. Call install() before those imports.",
            RuntimeWarning,
            stacklevel=2,
        )

    importlib.import_module(f"{_RPC}.rref_proxy")  # torch's C++ imports it later, and it needs torch's own package.
    for name, ours in modules.items():
        _bind(name, _StandIn(ours, sys.modules[name]))
    vars(sys.modules[_RPC])["PyRRef"] = rpc.RRef  # torch's base class of RRef, which libraries use in type checks.
    for name, (home, package) in _CLASSES.items():
        # In place before its package is first imported, so that torch's version is never loaded.
        module = sys.modules.setdefault(home, ModuleType(home))
        setattr(module, name, getattr(train, name))
        setattr(importlib.import_module(package), name, getattr(train, name))
        _bind(home, module)
    torch.futures.wait_all = rpc.wait_all
    vars(torch.nn.parallel.distributed)["RRef"] = rpc.RRef  # DDP looks inside the references that a module returns.


def _bind(name: str, module: ModuleType) -> None:
    parent, _, leaf = name.rpartition(".")
    sys.modules[name] = module
    setattr(importlib.import_module(parent), leaf, module)


def _holders(replaced: Collection[str]) -> list[str]:
    """The modules, other than torch's and farcall's, with a global that is about to be replaced."""
    stale: list[object] = [sys.modules[name] for name in replaced]
    for name in (_RPC, _AUTOGRAD):
        exported = vars(sys.modules[name]).items()
        stale += [each for key, each in exported if not key.startswith("_") and _is_of_rpc(each)]
    for name, (home, _) in _CLASSES.items():
        stale += [sys.modules[home], getattr(sys.modules[home], name)] if home in sys.modules else []
    identities = set(map(id, stale))
    return sorted(
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("torch", "farcall", "__mp_main__") and type(module) is ModuleType
        if not identities.isdisjoint(map(id, list(vars(module).values())))
    )


def _is_of_rpc(value: object) -> bool:
    homes = (_RPC, _AUTOGRAD, "torch._C._distributed_rpc", "torch._C._distributed_autograd")
    return str(getattr(value, "__module__", "")).startswith(homes)
