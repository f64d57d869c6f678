"""A correct program, for type checkers. It is never run."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar, assert_type

import torch

from farcall import rpc
from farcall.train import DistributedOptimizer, RemoteModule, autograd

T = TypeVar("T")


def add(a: int, b: int = 1) -> int:
    return a + b


async def fetch(url: str) -> bytes:
    return url.encode()


def first(items: list[T]) -> T:
    return items[0]


def lines() -> Iterator[str]:
    yield "line"


@rpc.functions.async_execution
def forward(to: str) -> torch.futures.Future[int]:
    return rpc.rpc_async(to, add, args=(1,))


@rpc.serial
class Counter:
    @rpc.batched(max_size=8, max_wait=0.01)
    def act(self, states: list[int]) -> list[int]:
        return states


def results() -> None:
    assert_type(rpc.rpc_sync("w", add, args=(1, 2)), int)
    assert_type(rpc.rpc_sync(1, add, [1], {"b": 2}, timedelta(seconds=1)), int)
    assert_type(rpc.rpc_sync(rpc.get_worker_info(), fetch, args=("url",)), bytes)
    assert_type(rpc.rpc_sync("w", fetch, kwargs={"url": "url"}), bytes)
    assert_type(rpc.rpc_sync("w", forward, args=("v",)), int)
    assert_type(rpc.rpc_sync("w", first, args=([1.5],)), float)
    assert_type(rpc.rpc_sync("w", torch.add, args=(torch.ones(1), 1)), torch.Tensor)
    assert_type(rpc.rpc_sync("w", torch.ones, args=(2, 3)), torch.Tensor)
    assert_type(rpc.rpc_sync("w", "registered", args=(1,)), Any)
    rpc.rpc_sync("w", lambda: "text").upper()


async def futures_and_references() -> None:
    future = rpc.rpc_async("w", fetch, args=("url",))
    assert_type(future, rpc.Future[bytes])
    assert_type(await future, bytes)
    assert_type(future.then(lambda done: len(done.wait())).wait(), int)
    assert_type(rpc.wait_all([future]), list[bytes])
    rpc.wait_all([future, rpc.rpc_async("w", add, args=(1,))])
    assert_type(rpc.wait([future])[0][0].wait(), bytes)
    assert_type(torch.futures.wait_all([future]), list[Any])

    counter = rpc.remote("w", Counter)
    assert_type(counter, rpc.RRef[Counter])
    assert_type(await counter, Counter)
    assert_type(rpc.remote("w", fetch, args=("url",)).to_here(), bytes)
    counter.rpc_sync().act(1)
    layer: rpc.RRef[torch.nn.Module] = rpc.remote(counter.owner(), torch.nn.Linear, args=(2, 3))
    layer.rpc_sync()(torch.ones(2))
    assert_type(next(rpc.stream("w", lines)), str)
    rpc.Queue[int]().put(rpc.service("counter", "w", Counter).rpc_sync().act(1))


def training() -> None:
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, rpc_timeout=5)
    device_map = {0: 1}
    options.set_device_map("w", device_map)
    queue = rpc.Queue(maxsize=4)
    weights = rpc.Latest()
    queue.put(weights.get()[1].anything)
    rpc.init_rpc("v", backend=rpc.BackendType.TENSORPIPE, rank=0, world_size=2, rpc_backend_options=options)
    module = RemoteModule("w/cpu", torch.nn.Linear, args=(2, 1))
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=0.1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(torch.ones(2)).sum()])
        optimizer.step(context_id)
    rpc.shutdown()
