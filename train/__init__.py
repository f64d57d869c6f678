"""Gradients, optimizers and modules across workers."""

from . import autograd
from .optimizer import DistributedOptimizer
from .remote_module import RemoteModule
from .send_recv import remote_recv, remote_send

__all__ = ["DistributedOptimizer", "RemoteModule", "autograd", "remote_recv", "remote_send"]
