"""Rows that train a small model whose parameters are on several workers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import remote
from benchmarks.links import SERVER, TORCH
from benchmarks.measure import Context, Series, timed
from benchmarks.resources import proc_mib

WARM_UP_STEPS = 50  # torch compiles its optimizer during the first steps.
MEMORY_STEPS = 10_000


def second_stage(width: int) -> nn.Module:
    torch.set_num_threads(1)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def _training_api(impl: str) -> tuple[Any, Any, Any]:
    if impl in TORCH:
        from torch.distributed import autograd, optim
        from torch.distributed.nn.api.remote_module import RemoteModule

        return autograd, optim.DistributedOptimizer, RemoteModule
    from farcall import train

    return train.autograd, train.DistributedOptimizer, train.RemoteModule


def _warm_step(context: Context) -> Callable[[], None]:
    """The first stage is on the caller, and the second on the server."""
    rpc = context.link.rpc
    autograd, optimizer_class, module_class = _training_api(context.place.impl)
    torch.set_num_threads(1)
    device, batch, width = ("cuda:0", 256, 1024) if context.place.device == "cuda" else ("cpu", 32, 64)
    first = nn.Sequential(nn.Linear(width, width), nn.ReLU()).to(device)
    second = module_class(f"{SERVER}/{device}", second_stage, (width,))
    parameters = [*map(rpc.RRef, first.parameters()), *second.remote_parameters()]
    optimizer = optimizer_class(torch.optim.SGD, parameters, lr=0.01)
    inputs = torch.rand(batch, width).to(device)
    labels = torch.randint(10, (batch,)).to(device)

    def step() -> None:
        with autograd.context() as context_id:
            autograd.backward(context_id, [nn.functional.cross_entropy(second(first(inputs)), labels)])
            optimizer.step(context_id)
        if device != "cpu":
            torch.cuda.synchronize()

    for _ in range(WARM_UP_STEPS):
        step()
    return step


def step_time(context: Context) -> list[Series]:
    return timed(context, "two-stage training step", _warm_step(context))


def optimizer_step(context: Context) -> list[Series]:
    """`step` alone, over and over with the same gradients. Each rank but the first caller owns one small layer."""
    _ = context.link  # Every rank must join the job.
    if context.place.rank != 1:
        return []
    autograd, optimizer_class, module_class = _training_api(context.place.impl)
    torch.set_num_threads(1)
    owners = [rank for rank in range(context.place.world_size) if rank != 1]
    modules = [module_class(f"rank:{rank}/cpu", second_stage, (64,)) for rank in owners]
    parameters = [each for module in modules for each in module.remote_parameters()]
    optimizer = optimizer_class(torch.optim.SGD, parameters, lr=1e-6)
    title = "optimizer step, one owner" if len(owners) == 1 else f"optimizer step, {len(owners)} owners"
    with autograd.context() as context_id:
        autograd.backward(context_id, [sum(module(torch.rand(64)).sum() for module in modules)])
        for _ in range(WARM_UP_STEPS):
            optimizer.step(context_id)
        return timed(context, title, lambda: optimizer.step(context_id))


def memory_growth(context: Context) -> list[Series]:
    """The rise in resident memory, after 500 steps that fill the pools."""
    step = _warm_step(context)
    pids = {"caller": remote.pid(), "server": context.link.call(remote.pid)}

    def resident_after(steps: int) -> dict[str, float]:
        for _ in range(steps):
            step()
        return {side: proc_mib(f"{pid}/status", "VmRSS") for side, pid in pids.items()}

    before = resident_after(500)
    after = resident_after(MEMORY_STEPS)
    title = f"memory growth in {MEMORY_STEPS:,} training steps"
    return [Series(f"{title}, {side}", "MiB", [after[side] - before[side]]) for side in pids]
