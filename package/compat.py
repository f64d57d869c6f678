"""Gives farcall to code that imports `torch.distributed.rpc`. `farcall run` installs it in every process."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import torch
import torch.distributed

from farcall import rpc, train
from farcall.backends.tensorpipe import bindings
from farcall.rpc.startup import backend_registry

from . import _torch_names as names
from ._torch_names import AUTOGRAD, RPC, Refused, counterpart

__all__ = ["install"]

_CLASSES = {  # The module that defines each, and the package that exports it.
    "DistributedOptimizer": ("torch.distributed.optim.optimizer", "torch.distributed.optim"),
    "RemoteModule": ("torch.distributed.nn.api.remote_module", "torch.distributed.nn"),
}
_API_PACKAGE = "torch.distributed.nn.api"
_PRIVATE_CLASSES = {
    "DistributedOptimizer": ("_LocalOptimizer", "_ScriptLocalOptimizer"),
    "RemoteModule": ("_RemoteModule",),
}


class _StandIn(ModuleType):
    """Takes the place of one of torch's modules. It has all the names of the first of the `sources`, too."""

    def __init__(self, theirs: ModuleType, sources: Sequence[ModuleType]) -> None:
        super().__init__(theirs.__name__, theirs.__doc__)
        self._farcall_modules = (theirs, sources)
        self.__spec__ = theirs.__spec__
        self.__package__ = theirs.__package__

    def __getattr__(self, name: str) -> Any:
        theirs, sources = self._farcall_modules
        if sources and name != "__path__" and hasattr(sources[0], name):
            return getattr(sources[0], name)
        if name.startswith("__"):
            return getattr(theirs, name)
        if not hasattr(theirs, name):
            return vars(self).setdefault(name, names.former(name, sources))
        return vars(self).setdefault(name, counterpart(name, getattr(theirs, name), sources))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_default_pickler":
            raise rpc.RpcError(names.refusal_text(name))
        if name == "_ignore_rref_leak":
            setattr(rpc.api, name, value)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        theirs, sources = self._farcall_modules
        return sorted({*dir(theirs), *(dir(sources[0]) if sources else ())})

    def __reduce__(self) -> tuple[Any, ...]:
        """For a function that is sent by value, with the modules that it uses."""
        return importlib.import_module, (self.__name__,)


class _ClassFinder(Loader):
    """Makes the modules that define `_CLASSES`, so that torch's are never loaded."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == f"{RPC}._testing":  # Its C++ would build on the bindings that were replaced, and crash.
            raise ImportError(names.refusal_text(name), name=name)
        if name in [source for source, _ in _CLASSES.values()]:
            return ModuleSpec(name, self)
        if name == _API_PACKAGE:
            return ModuleSpec(name, self, is_package=True)
        spec = PathFinder.find_spec(name, path) if name in [package for _, package in _CLASSES.values()] else None
        if spec is not None and spec.origin is not None:
            spec.loader = _ExportingLoader(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        for name, (source, _) in _CLASSES.items():
            if source == module.__name__:
                setattr(module, name, getattr(train, name))
                vars(module).update({each: Refused(each, (), {}) for each in _PRIVATE_CLASSES[name]})


class _ExportingLoader(SourceFileLoader):
    """Loads one of the packages of `_CLASSES`. Once torch's RPC is gone, those do not export them by themselves."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name, (_, package) in _CLASSES.items():
            if package == module.__name__:
                setattr(module, name, getattr(train, name))


def install() -> None:
    """Make torch's names for RPC, distributed autograd, `DistributedOptimizer` and `RemoteModule` give farcall's.

    `torch.futures.wait_all` becomes `rpc.wait_all`. Warns of modules that have already imported torch's.
    """
    _redirect()
    for _, package in _CLASSES.values():
        importlib.import_module(package)


def _install_for_run() -> None:
    backend_registry.let_variable_replace_tensorpipe()
    _redirect()


def _redirect() -> None:
    """All of `install` except importing the packages of `_CLASSES`, which takes a second."""
    if isinstance(sys.modules.get(RPC), _StandIn):
        return
    if bindings.has_rpc():
        _replace_modules()
    else:
        _supply_modules()
    vars(sys.modules[f"{RPC}.api"])["_ignore_rref_leak"] = rpc.api._ignore_rref_leak  # So `mock.patch` sets it back.
    sys.meta_path.insert(0, _ClassFinder())
    for name, places in _CLASSES.items():
        for place in sys.modules.keys() & places:
            setattr(sys.modules[place], name, getattr(train, name))
    torch.futures.wait_all = rpc.wait_all
    # DDP looks inside the references that a module returns.
    vars(torch.nn.parallel.distributed).update(RRef=rpc.RRef, RPC_AVAILABLE=True)


def _stand_in(theirs: ModuleType, sources: Sequence[ModuleType]) -> None:
    parent, _, leaf = theirs.__name__.rpartition(".")
    sys.modules[theirs.__name__] = _StandIn(theirs, sources)
    setattr(sys.modules[parent], leaf, sys.modules[theirs.__name__])


def _supply_modules() -> None:
    """For a torch whose RPC is gone. It may have kept a module that says so, which goes too."""
    for name, sources in (names.MODULES | names.BINDINGS | dict.fromkeys(names.OTHER_MODULES, ())).items():
        _stand_in(module_from_spec(ModuleSpec(name, None, is_package=name == RPC)), sources)


def _replace_modules() -> None:
    # torch's C++ imports some of the others later, when their package is no longer torch's.
    for name in (*names.MODULES, *names.OTHER_MODULES):
        importlib.import_module(name)
    if sys.modules[RPC]._is_current_rpc_agent_set() and not rpc._is_current_rpc_agent_set():
        raise RuntimeError(
            "farcall.compat.install() was called too late: torch.distributed.rpc is already running. "
            "Call it at the top of the program, or start that with `farcall run`."
        )
    holders = _holders()
    if holders:
        warnings.warn(
            f"farcall.compat.install() was called too late for {', '.join(holders)}, which already imported torch's "
            "RPC and will keep using it. Call install(), or under `farcall run` import torch, before those imports.",
            RuntimeWarning,
            stacklevel=4,
        )
    _refuse_what_is_lacking(rpc.RRef, sys.modules[RPC].PyRRef)
    _refuse_what_is_lacking(vars(rpc.api)["Agent"], getattr(sys.modules[RPC], "TensorPipeAgent", object))
    sys.modules[f"{RPC}.internal"]._internal_rpc_pickler._register_reducer = Refused("_register_reducer", (), {})
    for name, sources in names.MODULES.items():
        _stand_in(sys.modules[name], sources)
    for name, sources in names.BINDINGS.items():
        _replace_bindings(sys.modules[name], sources)


def _refuse_what_is_lacking(ours: type, theirs: type) -> None:
    for name in dir(theirs):
        if not (hasattr(ours, name) or name.startswith(("__", "_pybind"))):
            setattr(ours, name, Refused(name, (), {}))


def _replace_bindings(module: ModuleType, sources: Sequence[ModuleType]) -> None:
    for name, torchs in list(vars(module).items()):
        if not name.startswith("__"):
            setattr(module, name, counterpart(name, torchs, sources))


def _holders() -> list[str]:
    """The modules, other than torch's and farcall's, with a global that is about to be replaced."""
    stale: list[object] = [sys.modules[name] for name in names.MODULES]
    for name in (RPC, AUTOGRAD):
        exported = vars(sys.modules[name]).items()
        stale += [each for key, each in exported if not key.startswith("_") and names.is_of_rpc(each)]
    for name, (source, _) in _CLASSES.items():
        if source in sys.modules:
            stale += [sys.modules[source], getattr(sys.modules[source], name)]
    identities = set(map(id, stale))
    return sorted(
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("torch", "farcall", "__mp_main__") and type(module) is ModuleType
        if not identities.isdisjoint(map(id, list(vars(module).values())))
    )
