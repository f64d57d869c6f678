"""What runs on a server: a shard of the model, which is a service, and its checkpoint."""

import argparse
import functools
import os
import threading
import zipfile
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.futures import Future

from farcall import rpc

STEPS_PER_CHECKPOINT = 200

Tensors = dict[str, Tensor]


class CheckpointError(Exception):
    pass


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def parameters_of(model: nn.Module, index: int, shards: int) -> Tensors:
    return dict(list(model.named_parameters())[index::shards])


class Shard:
    """farcall builds it again when its worker returns, and it then resumes from its checkpoint."""

    def __init__(self, index: int, args: argparse.Namespace) -> None:
        torch.manual_seed(args.seed)
        self.parameters = parameters_of(make_model().to(args.device), index, args.shards)
        self.optimizer = torch.optim.Adam(self.parameters.values(), lr=3e-3, fused=True)
        self.lock = threading.RLock()  # @rpc.serial would replace it, but async mode also runs on torch RPC.
        self.steps = 0
        self.last_step = args.steps
        self.path = args.out / f"{args.mode}-seed{args.seed}-shard{index}of{args.shards}.ckpt"
        if self.path.exists():
            self.resume()

    def resume(self) -> None:
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load does not look at the checksums.
                if archive.testzip() is not None:
                    raise ValueError("a checksum is wrong")
            saved = torch.load(self.path, map_location="cpu")
            self.optimizer.load_state_dict(saved["optimizer"])
            for name, parameter in self.parameters.items():
                parameter.detach().copy_(saved["parameters"][name])
            self.steps = int(saved["steps"])
        except Exception as error:
            raise CheckpointError(f"The checkpoint {self.path} is damaged ({error}). Restore or delete it.") from None
        print(f"Resuming from {self.path} at step {self.steps}. Delete that file to start anew.")

    def save(self) -> None:
        """The old file stays until the new one is whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        with open(partial, "wb") as file:
            torch.save({"parameters": self.pull(), "optimizer": self.optimizer.state_dict(), "steps": self.steps}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)

    def pull(self) -> Tensors:
        """A copy, since the next step may begin before the reply is sent."""
        with self.lock:
            return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def count_steps(self) -> int:
        return self.steps

    def stop(self) -> None:
        with self.lock:
            self.last_step = self.steps
            self.save()

    def begin_step(self) -> bool:
        """Returns False once training is over."""
        if self.steps >= self.last_step:
            return False
        if self.steps % STEPS_PER_CHECKPOINT == 0:
            self.save()
        self.steps += 1
        return True

    def push(self, gradients: Tensors) -> Tensors | None:
        """Async mode: a step for each call. Returns the parameters after it."""
        with self.lock:
            if not self.begin_step():
                return None
            for name, parameter in self.parameters.items():
                parameter.grad = gradients[name]
            self.optimizer.step()
            return self.pull()

    @rpc.functions.async_execution
    def push_together(self, gradients: Tensors) -> Future[Tensors | None]:
        """Sync mode: a step for one call from each live trainer."""
        trainers = sum(worker.name.startswith("trainer") for worker in rpc.workers())
        return batched_push(self, max(trainers, 1))(gradients)

    def references(self) -> list[rpc.RRef]:
        """Autograd mode: what a DistributedOptimizer updates."""
        return [rpc.RRef(parameter) for parameter in self.parameters.values()]

    def lend(self) -> Tensors | None:
        """Autograd mode: copies through which gradients reach the parameters."""
        with self.lock:
            return {name: each.clone() for name, each in self.parameters.items()} if self.begin_step() else None


@functools.cache
def batched_push(shard: Shard, trainers: int) -> Callable[[Tensors], Future[Tensors | None]]:
    @rpc.batched(max_size=trainers, max_wait=0.5)  # A trainer that dies or stalls holds the others up no longer.
    def push(batch: list[Tensors]) -> list[Tensors | None]:
        mean = {name: torch.stack([each[name] for each in batch]).mean(dim=0) for name in batch[0]}
        return [shard.push(mean)] * len(batch)

    return push
