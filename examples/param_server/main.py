"""Trainers fit a digit classifier whose parameters live on one or several servers.

Each trainer sends its gradients and gets fresh parameters back. A server applies them as they come (async), or
averages one from every live trainer (sync). In autograd mode the trainers only fetch parameters: distributed autograd
takes the gradients back, and a DistributedOptimizer applies them. The first ranks are the servers (server.py); rank 0
also watches the accuracy. Any rank may be killed, and a job that is run again resumes from the checkpoints in --out.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import torch
from server import CheckpointError, Shard, Tensors, make_model, parameters_of
from torch import Tensor, nn
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, run_job, world_size
from digits import load_data

BATCH_SIZE = 64
SECONDS_PER_EVALUATION = 0.05

Shards = list[rpc.Service[Shard]]


def call_all(shards: Shards, method: str) -> list[Any]:
    """For methods that may run twice. A call that follows a loss waits for the shard's return."""
    while True:
        with contextlib.suppress(rpc.WorkerLostError):
            return rpc.wait_all([getattr(shard.rpc_async(), method)() for shard in shards])
        time.sleep(SECONDS_PER_EVALUATION)


def load(model: nn.Module, parts: list[Tensors]) -> None:
    model.load_state_dict({name: tensor for part in parts for name, tensor in part.items()})


def train(model: nn.Module, shards: Shards, images: Tensor, labels: Tensor, sync: bool) -> None:
    """A trainer keeps nothing between steps, so a replacement just starts here."""
    pushes = [getattr(shard.rpc_async(), "push_together" if sync else "push") for shard in shards]
    owned = [parameters_of(model, index, len(shards)) for index in range(len(shards))]
    parts = call_all(shards, "pull")
    while None not in parts:
        load(model, parts)
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        model.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        gradients = [{name: parameter.grad for name, parameter in each.items()} for each in owned]
        parts = rpc.wait_all([push(each) for push, each in zip(pushes, gradients, strict=True)])


def train_with_autograd(model: nn.Module, shards: Shards, images: Tensor, labels: Tensor) -> None:
    from farcall.train import DistributedOptimizer, autograd  # Here, so that async mode also runs on torch RPC.

    parameters = [each for part in call_all(shards, "references") for each in part]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=2e-3, fused=True)
    while True:
        with autograd.context() as context_id:
            parts = call_all(shards, "lend")
            if None in parts:
                return
            rows = torch.randint(len(labels), (BATCH_SIZE,))
            scores = torch.func.functional_call(model, parts, images[rows])
            autograd.backward(context_id, [nn.functional.cross_entropy(scores, labels[rows])])
            optimizer.step(context_id)


def watch(model: nn.Module, shards: Shards, args: argparse.Namespace) -> list[tuple[int, float]]:
    """Plot held-out accuracy. It never decides when to stop, or it would not be held out."""
    images, labels = load_data(held_out=True, device=args.device)
    deadline = time.monotonic() + args.max_seconds
    curve = []
    with tqdm(total=args.steps, desc="training", unit="step") as bar:
        while True:
            steps = max(call_all(shards, "count_steps"))
            over = steps >= args.steps or time.monotonic() >= deadline
            if over:
                call_all(shards, "stop")
            load(model, call_all(shards, "pull"))
            with torch.no_grad():
                accuracy = (model(images).argmax(dim=1) == labels).float().mean().item()
            curve.append((steps, accuracy))
            bar.set_postfix_str(f"steps={steps}, accuracy={accuracy:.3f}", refresh=False)
            bar.update(min(steps, args.steps) - bar.n)
            if over:
                return curve
            time.sleep(SECONDS_PER_EVALUATION)


def run(rank: int, args: argparse.Namespace) -> tuple[nn.Module, list[tuple[int, float]], float] | None:
    torch.set_num_threads(1)  # The model is tiny, and the ranks share the cores.
    if rank < args.shards:  # After a restart the service exists, and this raises if it could not be built again.
        rpc.service(f"shard{rank}", rank, Shard, (rank, args), exist_ok=True).rpc_sync().count_steps()
    torch.manual_seed(1000 * args.seed + rank)
    model = make_model().to(args.device)
    shards = [rpc.lookup(f"shard{index}") for index in range(args.shards)]
    if rank == 0:
        start = time.perf_counter()
        curve = watch(model, shards, args)
        return model.cpu(), curve, time.perf_counter() - start
    while rank >= args.shards:
        with contextlib.suppress(rpc.WorkerLostError):  # The step is lost, and the shard goes back to its checkpoint.
            data = load_data(held_out=False, device=args.device)
            if args.mode == "autograd":
                return train_with_autograd(model, shards, *data)
            return train(model, shards, *data, sync=args.mode == "sync")
    return None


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
    parser.add_argument(
        "--out", type=Path, default=Path("runs/param_server"), help="folder for results and checkpoints"
    )
    args = parser.parse_args()
    ranks = range(world_size(args.shards + args.trainers, least=args.shards + 1))
    names = [f"server{rank}" if rank < args.shards else f"trainer{rank}" for rank in ranks]
    options = {}
    if args.device.type == "cuda":  # CUDA tensors travel only where a map says which device they land on.
        gpu = args.device.index or 0
        options = {"devices": [gpu], "device_maps": {name: {gpu: gpu} for name in names[: args.shards]}}
    try:
        finish(args.out, "held-out accuracy", args.target, *run_job(run, args, names, max_restarts=100, **options))
    except CheckpointError as error:
        sys.exit(str(error))
