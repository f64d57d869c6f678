"""Helpers for the tests in `gpu/`, which run on a real GPU and on the stand-in."""

import gc
import importlib
import os

import pytest
import torch

from farcall import rpc
from farcall.rpc.core import current

IS_STANDIN = "CUDA_STANDIN" in os.environ
only_on_standin = pytest.mark.skipif(not IS_STANDIN, reason="counts what only the stand-in can")
# In floats: a tensor that is always staged, one that is carried or else staged in the frame, and one of several pieces.
SIZES = (4, 1 << 18, 5 << 19)
_CYCLES_A_SECOND = 2e9
kept = {}


def job(device_map=None, to=("worker0", "worker1"), **options):
    """Every worker has this map to each worker in `to`."""
    return pytest.mark.farcall(device_maps=dict.fromkeys(to, device_map or {0: 0}), rpc_timeout=30, **options)


def on(worker, function, *args):
    return rpc.rpc_sync(worker, function, args)


def keep(name, value):
    kept[name] = value


def recall(name):
    """A lambda would bring its own copy of `kept`."""
    return kept.get(name)


def full(value, size=1 << 18, device="cuda"):
    return torch.empty(size, device=device).fill_(value)


def keep_busy(seconds=2.0):
    """Returns an event that stays unfinished for that long, as does all that follows on the current stream."""
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
    return torch.cuda.current_stream().record_event()


def slowly(value, size=1 << 18):
    """A reader that does not wait for the current stream sees zeros."""
    tensor = full(0, size)
    keep_busy(0.2)
    return tensor.add_(value)


def value_of(tensor):
    (only,) = tensor.detach().cpu().unique().tolist()
    return only


def on_a_side_stream(function, *args):
    with torch.cuda.stream(torch.cuda.Stream()):
        return function(*args)


def allocated():
    """Beside the buffers for CUDA IPC, which last as long as their peers."""
    gc.collect()
    return torch.cuda.memory_allocated() - sum(slot.memory.nbytes for route in ipc_routes() for slot in route.slots)


def ipc_routes():
    return [route for peer in current.agent().membership.live.values() for route in peer.ipc_routes.values()]


def counts():
    return importlib.import_module("standin").counts()._asdict()


def counted(action, worker=0):
    """By how much the action raises the stand-in's counts on that worker."""
    before = on(worker, counts)
    action()
    return {name: count - before[name] for name, count in on(worker, counts).items()}


def frames_carried():
    carrier = current.agent().backend.carrier
    return 0 if carrier is None else carrier.frames_received
