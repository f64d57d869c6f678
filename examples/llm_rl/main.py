"""GRPO on a small transformer, with two FSDP2 trainers and generators that come and go.

The trainers publish their shards to a Latest. Each generator loads the newest weights in place, and puts its samples
in a Queue. On the way, this program kills one generator and adds another.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import grpo
import torch
from policy import Policy
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish

TRAINERS = ["trainer0", "trainer1"]


def serve(name: str, rank: int, url: str) -> None:
    """With no world_size the job is elastic, so workers may join at any time. Each stays for as long as `main` does."""
    torch.set_num_threads(1)
    rpc.init_rpc(name, rank=rank, init_method=url)
    is_over = threading.Event()
    rpc.on_worker_lost(lambda worker: worker.name == "main" and is_over.set())
    is_over.wait()
    rpc.shutdown()


class Job:
    def __init__(self, folder: str, seed: int) -> None:
        self.url = f"file://{folder}/job"
        self.seed = seed
        self.processes: dict[str, multiprocessing.process.BaseProcess] = {}
        rpc.init_rpc("main", rank=0, init_method=self.url)
        self.weights = rpc.Latest(publishers=len(TRAINERS))
        self.rollouts = rpc.Queue(maxsize=1)
        self.start(*TRAINERS)
        self.trainers = [
            rpc.remote(
                name, grpo.Trainer, (rank, len(TRAINERS), f"file://{folder}/gloo", self.weights, self.rollouts, seed)
            )
            for rank, name in enumerate(TRAINERS)
        ]

    def start(self, *names: str) -> None:
        for name in names:
            args = (name, len(self.processes) + 1, self.url)
            self.processes[name] = multiprocessing.get_context("spawn").Process(target=serve, args=args, daemon=True)
            self.processes[name].start()
        for name in names:
            rpc.wait_for_worker(name)

    def add_generators(self, *names: str) -> None:
        self.start(*names)
        for name in names:
            seed = self.seed + rpc.get_worker_info(name).id
            rpc.rpc_async(name, grpo.generate, (self.weights, self.rollouts, seed), timeout=0)

    def end(self) -> None:
        self.rollouts.close()
        rpc.shutdown()
        for process in self.processes.values():
            process.join()


def train(job: Job, args: argparse.Namespace) -> list[tuple[int, float]]:
    curve = [(0, 0.0)]
    with tqdm(
        total=round(100 * args.target), desc="reward in percent", bar_format="{l_bar}{bar}| {n}/{total}{postfix}"
    ) as bar:
        for step in range(1, args.max_steps + 1):
            if step == 20:
                bar.write("Killing generator0.")
                job.processes["generator0"].kill()
            if step == 40:
                bar.write("Adding generator2.")
                job.add_generators("generator2")
            rewards = rpc.wait_all([trainer.rpc_async().learn(step) for trainer in job.trainers])
            running_reward = 0.9 * curve[-1][1] + 0.1 * sum(rewards) / len(rewards)
            curve.append((step, running_reward))
            bar.n = min(int(100 * running_reward), bar.total)
            bar.set_postfix_str(f"steps={step}")
            if running_reward >= args.target:
                break
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--target", type=float, default=0.95, help="running reward")
    parser.add_argument("--max-steps", type=int, default=2000, help="give up after this many steps")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the prompts")
    parser.add_argument("--out", type=Path, default=Path("runs/llm_rl"), help="folder for the results")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, args.seed)
        job.add_generators("generator0", "generator1")
        start = time.perf_counter()
        curve = train(job, args)
        _, policy = job.weights.get(into=Policy())
        seconds = time.perf_counter() - start
        job.end()
    finish(args.out, "running reward", args.target, policy, curve, seconds)
