"""What the hosts run. The first is the publisher. Times are on the clock that all of them share."""

import logging
import os
import time
import zlib
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.rpc as torch_rpc

from benchmarks import netns
from farcall import rpc

_URL = f"tcp://{netns.ADDRESSES[0]}:29500"
_TENSORS = 64
_own = SimpleNamespace(weights={}, latest=None, version=0)


def join_farcall(rank: int, world_size: int) -> None:
    logging.getLogger("farcall").addFilter(lambda record: "lost" not in record.getMessage())
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size, init_method=_URL)


def join_torch(rank: int, world_size: int) -> None:
    """With what torch would use between hosts. The others would go round the links."""
    options = torch_rpc.TensorPipeRpcBackendOptions(
        init_method=_URL, rpc_timeout=300, _transports=["uv"], _channels=["mpt_uv", "basic"]
    )
    torch_rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


def join_gloo(rank: int, world_size: int) -> None:
    dist.init_process_group("gloo", init_method=_URL, rank=rank, world_size=world_size)


def make_weights(size: int) -> None:
    _own.weights = {f"layer{number}": torch.randn(size // _TENSORS // 2).bfloat16() for number in range(_TENSORS)}


def make_overlapping_weights(size: int) -> None:
    """They take almost no memory of their own, which leaves room for the versions of two hosts on one machine."""
    count = size // _TENSORS // 2
    memory = torch.frombuffer(bytearray(os.urandom(2 * (count + _TENSORS))), dtype=torch.bfloat16)
    _own.weights = {f"layer{number}": memory[number : number + count] for number in range(_TENSORS)}


def load_weights(path: str) -> None:
    _own.weights = torch.load(path)


def change_weights(share: float) -> None:
    for tensor in _own.weights.values():
        tensor[torch.rand(tensor.shape) < share] *= -1.5


def checksum() -> int:
    return zlib.crc32(b"".join(each.flatten().view(torch.uint8).numpy() for each in _own.weights.values()))


def new_latest() -> None:
    latest = rpc.Latest[Any]()
    for worker in rpc.workers():
        rpc.rpc_sync(worker, _follow, (latest,))


def _follow(latest: rpc.Latest[Any]) -> None:
    _own.latest = latest
    _own.version = 0


def publish() -> float:
    began = time.monotonic()
    _own.latest.publish(_own.weights)
    return began


def get() -> float:
    _own.version, _own.weights = _own.latest.get(_own.version)
    return time.monotonic()


def get_and_drop(count: int) -> int:
    for _ in range(count):
        _own.version = _own.latest.get(_own.version)[0]
    return int(_own.version)


def push_by_torch(world_size: int) -> float:
    began = time.monotonic()
    torch.futures.wait_all([torch_rpc.rpc_async(rank, _take, (_own.weights,)) for rank in range(1, world_size)])
    return time.monotonic() - began


def _take(weights: dict[str, torch.Tensor]) -> None:
    _own.weights = weights


def broadcast() -> tuple[float, float]:
    """The tensors go one by one and all at once, so that gloo can pass one on while it gets the next."""
    dist.barrier()
    began = time.monotonic()
    for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in _own.weights.values()]:
        work.wait()
    return began, time.monotonic()


def time_loading(rounds: int) -> tuple[list[float], list[float]]:
    """For `get(into=)` and for `load_state_dict`, by turns."""
    model = torch.nn.ParameterDict({name: each.clone() for name, each in _own.weights.items()})
    local = {name: each.clone() for name, each in _own.weights.items()}
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        for samples, load in zip(
            times, (lambda: _own.latest.get(into=model), lambda: model.load_state_dict(local)), strict=True
        ):
            began = time.monotonic()
            load()
            samples.append(time.monotonic() - began)
    return times
