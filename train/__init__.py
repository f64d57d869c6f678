"""Gradients, optimizers and modules across workers."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["DistributedOptimizer", "RemoteModule", "autograd", "remote_recv", "remote_send"]

if TYPE_CHECKING:
    from . import autograd
    from .optimizer import DistributedOptimizer
    from .remote_module import RemoteModule
    from .send_recv import remote_recv, remote_send
else:
    # A server may first import this package in two handlers at once, each for another submodule. If the package
    # imported its submodules, their import locks would deadlock.
    _SUBMODULES = {
        "DistributedOptimizer": "optimizer",
        "RemoteModule": "remote_module",
        "remote_recv": "send_recv",
        "remote_send": "send_recv",
    }

    def __getattr__(name: str) -> object:
        if name == "autograd":
            return import_module(f"{__name__}.autograd")
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_SUBMODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
