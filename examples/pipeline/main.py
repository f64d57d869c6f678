"""A digit classifier split over two workers.

Rank 0 has the data and the first stage, and rank 1 the second. Each batch is cut into micro-batches, so the first
stage works on one while the second works on the one before. One backward pass and one optimizer step cover both stages.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange

from farcall import rpc
from farcall.train import DistributedOptimizer, RemoteModule, autograd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, run_job
from digits import load_data

BATCH_SIZE = 128
STEPS_PER_EVALUATION = 25


def first_stage() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU())


def second_stage(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


class Pipeline(nn.Module):
    def __init__(self, micro_batches: int, second_seed: int) -> None:
        super().__init__()
        self.micro_batches = micro_batches
        self.first = first_stage()
        self.second = RemoteModule("stage1/cpu", second_stage, (second_seed,))

    def forward(self, images: Tensor) -> Tensor:
        futures = [self.second.forward_async(self.first(part)) for part in images.chunk(self.micro_batches)]
        return torch.cat(rpc.wait_all(futures))

    def parameter_rrefs(self) -> list[rpc.RRef]:
        return [*map(rpc.RRef, self.first.parameters()), *self.second.remote_parameters()]

    def gathered(self) -> nn.Module:
        return nn.Sequential(self.first, self.second.get_module_rref().to_here())


def train(model: Pipeline, steps: int) -> list[tuple[int, float]]:
    images, labels = load_data(held_out=False)
    test_images, test_labels = load_data(held_out=True)
    optimizer = DistributedOptimizer(torch.optim.Adam, model.parameter_rrefs())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
    curve = []
    bar = trange(1, steps + 1, desc="training", unit="step")
    for step in bar:
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        with autograd.context() as context_id:
            autograd.backward(context_id, [nn.functional.cross_entropy(model(images[rows]), labels[rows])])
            optimizer.clip_grad_norm_(context_id, 1.0)
            optimizer.step(context_id)
        scheduler.step()
        if step % STEPS_PER_EVALUATION == 0 or step == steps:
            with torch.no_grad():
                accuracy = (model(test_images).argmax(dim=1) == test_labels).float().mean().item()
            curve.append((step, accuracy))
            bar.set_postfix_str(f"accuracy={accuracy:.3f}", refresh=False)
    return curve


def run(rank: int, args: argparse.Namespace) -> tuple[nn.Module, list[tuple[int, float]], float] | None:
    torch.set_num_threads(1)  # The model is tiny, and the ranks share the cores.
    if rank > 0:
        return None
    torch.manual_seed(2 * args.seed)
    model = Pipeline(args.micro_batches, second_seed=2 * args.seed + 1)
    start = time.perf_counter()
    curve = train(model, args.steps)
    return model.gathered(), curve, time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--micro-batches", type=int, default=4, help="parts that each batch is cut into")
    parser.add_argument("--steps", type=int, default=300, help="optimizer steps")
    parser.add_argument("--target", type=float, default=0.95, help="held-out accuracy")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument("--out", type=Path, default=Path("runs/pipeline"), help="folder for the results")
    args = parser.parse_args()
    if min(args.micro_batches, args.steps) < 1:
        parser.error("--micro-batches and --steps must be positive")
    finish(args.out, "held-out accuracy", args.target, *run_job(run, args, ["stage0", "stage1"], max_restarts=0))
