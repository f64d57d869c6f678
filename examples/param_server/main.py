"""Trainers fit a digit classifier whose parameters live on one or several servers.

Each trainer sends its gradients and gets fresh parameters back. A server applies them as they come (async), or
averages one from every live trainer (sync). In autograd mode the trainers only fetch parameters: distributed autograd
takes the gradients back, and a DistributedOptimizer applies them. The first ranks are the servers; rank 0 also watches
the accuracy.
"""

import argparse
import sys
import threading
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.futures import Future
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, launch
from digits import load_data

BATCH_SIZE = 64
STEPS_PER_EVALUATION = 50

Tensors = dict[str, Tensor]


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def parameters_of(model: nn.Module, index: int, shards: int) -> Tensors:
    return dict(list(model.named_parameters())[index::shards])


class Shard:
    """Some of the model's parameters, and their optimizer."""

    def __init__(self, parameters: Tensors, sync: bool) -> None:
        self.parameters = parameters
        self.optimizer = torch.optim.Adam(parameters.values(), lr=3e-3, fused=True)
        self.sync = sync
        self.changed = threading.Condition()  # Also the lock: calls arrive on many threads.
        self.batch: list[tuple[str, Tensors, Future]] = []
        self.steps = 0
        self.stopped = False

    def snapshot(self) -> Tensors:
        """A copy, since the next step may run while a reply is still being sent."""
        with self.changed:
            return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def count_step(self) -> None:
        with self.changed:
            self.steps += 1
            if self.steps % STEPS_PER_EVALUATION == 0:
                self.changed.notify()

    def step_if_ready(self) -> None:
        with self.changed:
            if not self.batch:
                return
            senders, gradients, replies = zip(*self.batch, strict=True)
            if self.stopped:
                result = None
            elif self.sync and any(w.name.startswith("trainer") and w.name not in senders for w in rpc.workers()):
                return
            else:
                for name, parameter in self.parameters.items():
                    parameter.grad = torch.stack([each[name] for each in gradients]).mean(dim=0)
                self.optimizer.step()
                result = self.snapshot()
                self.count_step()
            self.batch = []
        for reply in replies:
            reply.set_result(result)


shard: Shard  # Each server's own. The five functions below run there.


def pull() -> Tensors:
    return shard.snapshot()


@rpc.functions.async_execution
def push(trainer: str, gradients: Tensors) -> Future:
    """Reply with the parameters after the step that uses these gradients, or with None once training is over."""
    reply = Future(devices=list({gradient.device for gradient in gradients.values() if gradient.is_cuda}))
    with shard.changed:
        shard.batch.append((trainer, gradients, reply))
        if not shard.sync:
            shard.step_if_ready()  # Still under the lock, so that no other gradient joins this one.
            return reply
    shard.step_if_ready()
    return reply


def references() -> list[rpc.RRef]:
    return [rpc.RRef(parameter) for parameter in shard.parameters.values()]


def lend() -> Tensors | None:
    """Copies through which gradients reach the parameters, or None once training is over."""
    if shard.stopped:
        return None
    shard.count_step()
    return {name: parameter.clone() for name, parameter in shard.parameters.items()}


def stop() -> None:
    shard.stopped = True
    shard.step_if_ready()


def load(model: nn.Module, parts: list[Tensors]) -> None:
    model.load_state_dict({name: tensor for part in parts for name, tensor in part.items()})


def train(name: str, model: nn.Module, servers: list[str], images: Tensor, labels: Tensor) -> None:
    """A trainer keeps nothing between steps, so a replacement just starts here."""
    parts = rpc.wait_all([rpc.rpc_async(server, pull) for server in servers])
    owned = {server: parameters_of(model, index, len(servers)) for index, server in enumerate(servers)}
    while None not in parts:
        load(model, parts)
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        model.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        gradients = {server: {key: value.grad for key, value in owned[server].items()} for server in servers}
        parts = rpc.wait_all([rpc.rpc_async(server, push, (name, gradients[server])) for server in servers])


def train_with_autograd(model: nn.Module, servers: list[str], images: Tensor, labels: Tensor) -> None:
    from farcall.train import DistributedOptimizer, autograd  # Here, so that the other modes also run on torch RPC.

    parameters = [each for server in servers for each in rpc.rpc_sync(server, references)]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=2e-3, fused=True)
    while True:
        with autograd.context() as context_id:
            parts = rpc.wait_all([rpc.rpc_async(server, lend) for server in servers])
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
            steps = shard.steps
            over = steps >= args.steps or time.monotonic() >= deadline
            if over:
                rpc.wait_all([rpc.rpc_async(server, stop) for server in servers])
            load(model, rpc.wait_all([rpc.rpc_async(server, pull) for server in servers]))
            with torch.no_grad():
                accuracy = (model(images).argmax(dim=1) == labels).float().mean().item()
            curve.append((steps, accuracy))
            bar.set_postfix_str(f"steps={steps}, accuracy={accuracy:.3f}", refresh=False)
            bar.update(min(steps, args.steps) - bar.n)
            if over:
                return curve
            with shard.changed:
                shard.changed.wait(timeout=1)


def run(rank: int, world_size: int, args: argparse.Namespace) -> None:
    global shard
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
        for server in servers:
            options.set_device_map(server, {index: index})

    if name not in servers:
        images, labels = load_data(held_out=False, device=args.device)
        rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
        if args.mode == "autograd":
            train_with_autograd(model, servers, images, labels)
        else:
            train(name, model, servers, images, labels)
        rpc.shutdown()
        return

    # Made first, because calls can arrive before init_rpc returns.
    shard = Shard(parameters_of(model, rank, args.shards), sync=args.mode == "sync")
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
    rpc.on_worker_lost(lambda _: shard.step_if_ready())  # The batch may have lacked only that trainer.
    shard.step_if_ready()  # Likewise for one lost before the line above.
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
