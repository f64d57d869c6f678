"""Trainers fit a digit classifier whose parameters live on one or several servers.

Each trainer sends its gradients and gets fresh parameters back. A server applies them as they come (async), or
averages one from every live trainer (sync). In autograd mode the trainers only fetch parameters: distributed autograd
takes the gradients back, and a DistributedOptimizer applies them. The first ranks are the servers (server.py); rank 0
also watches the accuracy.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import server
import torch
from server import Tensors
from torch import Tensor, nn
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, launch
from digits import load_data

BATCH_SIZE = 64
SECONDS_PER_EVALUATION = 0.05


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def parameters_of(model: nn.Module, index: int, shards: int) -> Tensors:
    return dict(list(model.named_parameters())[index::shards])


def call_all(servers: list[str], function: Callable[[], Any]) -> list[Any]:
    return rpc.wait_all([rpc.rpc_async(name, function) for name in servers])


def load(model: nn.Module, parts: list[Tensors]) -> None:
    model.load_state_dict({name: tensor for part in parts for name, tensor in part.items()})


def train(model: nn.Module, servers: list[str], images: Tensor, labels: Tensor, sync: bool) -> None:
    """A trainer keeps nothing between steps, so a replacement just starts here."""
    push = server.push_together if sync else server.push
    owned = {name: parameters_of(model, index, len(servers)) for index, name in enumerate(servers)}
    parts = call_all(servers, server.pull)
    while None not in parts:
        load(model, parts)
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        model.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        gradients = {name: {key: value.grad for key, value in owned[name].items()} for name in servers}
        parts = rpc.wait_all([rpc.rpc_async(name, push, (gradients[name],)) for name in servers])


def train_with_autograd(model: nn.Module, servers: list[str], images: Tensor, labels: Tensor) -> None:
    from farcall.train import DistributedOptimizer, autograd  # Here, so that async mode also runs on torch RPC.

    parameters = [each for part in call_all(servers, server.references) for each in part]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=2e-3, fused=True)
    while True:
        with autograd.context() as context_id:
            parts = call_all(servers, server.lend)
            if None in parts:
                return
            rows = torch.randint(len(labels), (BATCH_SIZE,))
            scores = torch.func.functional_call(model, parts, images[rows])
            autograd.backward(context_id, [nn.functional.cross_entropy(scores, labels[rows])])
            optimizer.step(context_id)


def watch(model: nn.Module, servers: list[str], args: argparse.Namespace) -> list[tuple[int, float]]:
    """Plot held-out accuracy. It never decides when to stop, or it would not be held out."""
    images, labels = load_data(held_out=True, device=args.device)
    deadline = time.monotonic() + args.max_seconds
    curve = []
    with tqdm(total=args.steps, desc="training", unit="step") as bar:
        while True:
            steps = server.shard.steps
            over = steps >= args.steps or time.monotonic() >= deadline
            if over:
                call_all(servers, server.stop)
            load(model, call_all(servers, server.pull))
            with torch.no_grad():
                accuracy = (model(images).argmax(dim=1) == labels).float().mean().item()
            curve.append((steps, accuracy))
            bar.set_postfix_str(f"steps={steps}, accuracy={accuracy:.3f}", refresh=False)
            bar.update(min(steps, args.steps) - bar.n)
            if over:
                return curve
            time.sleep(SECONDS_PER_EVALUATION)


def run(rank: int, world_size: int, args: argparse.Namespace) -> None:
    if world_size <= args.shards:
        sys.exit(f"This needs at least {args.shards + 1} ranks: the servers and a trainer.")
    torch.set_num_threads(1)  # The model is tiny, and the ranks share the cores.
    torch.manual_seed(args.seed * world_size + rank)
    servers = [f"server{index}" for index in range(args.shards)]
    name = servers[rank] if rank < args.shards else f"trainer{rank}"
    model = make_model().to(args.device)

    options = rpc.TensorPipeRpcBackendOptions() if args.device.type == "cuda" else None
    if options:  # CUDA tensors travel only where a map says which device they land on.
        index = args.device.index or 0
        options.set_devices([index])
        for peer in servers:
            options.set_device_map(peer, {index: index})

    if name not in servers:
        images, labels = load_data(held_out=False, device=args.device)
        rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
        if args.mode == "autograd":
            train_with_autograd(model, servers, images, labels)
        else:
            train(model, servers, images, labels, sync=args.mode == "sync")
        rpc.shutdown()
        return

    # First, because calls can arrive before init_rpc returns.
    server.set_up(parameters_of(model, rank, args.shards))
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
    if rank > 0:
        rpc.shutdown()  # Serves calls until every rank is done.
        return

    rpc.on_worker_lost(lambda worker: tqdm.write(f"{worker.name} left", file=sys.stderr))
    rpc.on_worker_joined(lambda worker: tqdm.write(f"{worker.name} joined", file=sys.stderr))
    model = make_model().to(args.device)  # The first one's parameters now belong to the shard.
    start = time.perf_counter()
    curve = watch(model, servers, args)
    seconds = time.perf_counter() - start
    rpc.shutdown()
    finish(args.out, model.cpu(), curve, "held-out accuracy", args.target, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mode", choices=["async", "sync", "autograd"], default="async", help="how steps are made")
    parser.add_argument("--trainers", type=int, default=2, help="how many to start, unless WORLD_SIZE is set")
    parser.add_argument("--shards", type=int, choices=range(1, 7), default=1, help="servers to split the model over")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=2000, help="optimizer steps")
    parser.add_argument("--target", type=float, default=0.95, help="held-out accuracy")
    parser.add_argument("--max-seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument("--out", type=Path, default=Path("runs/param_server"), help="folder for the results")
    args = parser.parse_args()
    launch(run, args, world_size=args.shards + args.trainers, first_replaceable=args.shards)
