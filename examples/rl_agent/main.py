"""One agent learns CartPole from several observers, which ask it for every action.

Rank 0 holds the policy. Each round it has every observer play some steps, then learns from what they saw.
Only torch RPC's own API is used: apart from the import line, this is a torch.distributed.rpc program.
"""

import argparse
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from ppo import PPO, Rollout
from torch import Tensor
from torch.futures import Future
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, launch

ENVIRONMENT = "CartPole-v1"
STEPS_PER_ROUND = 2048


class Observer:
    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.env = gymnasium.make(ENVIRONMENT)
        self.state, _ = self.env.reset(seed=seed)
        self.episode_reward = 0.0

    def play(self, agent: rpc.RRef, steps: int, batched: bool) -> tuple[Rollout, list[float]]:
        """Return what happened at each step, and the rewards of the episodes that ended."""
        act = partial(agent.rpc_sync().act_in_batch, self.name) if batched else agent.rpc_sync().act
        rows, episode_rewards = [], []
        for _ in range(steps):
            action = act(torch.from_numpy(self.state))  # Runs on the agent.
            next_state, reward, terminated, truncated, _ = self.env.step(action)
            rows.append((self.state, action, np.float32(reward), next_state, terminated, terminated or truncated))
            self.state = next_state
            self.episode_reward += reward
            if terminated or truncated:
                episode_rewards.append(self.episode_reward)
                self.state, _ = self.env.reset()
                self.episode_reward = 0.0
        return Rollout(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True))), episode_rewards


# Each observer process makes its own, so a replacement needs nothing from the agent to start.
observer: Observer


def play(agent: rpc.RRef, steps: int, batched: bool) -> tuple[Rollout, list[float]]:
    return observer.play(agent, steps, batched)


class Agent:
    def __init__(self, observers: list[str], batched: bool) -> None:
        self.ppo = PPO(state_size=4)
        self.observers = observers
        self.batched = batched
        self.absent: set[str] = set()
        self.lock = threading.Lock()
        self.playing: set[str] = set()
        self.batch: list[tuple[str, Tensor, Future]] = []

    def act(self, state: Tensor) -> int:
        return int(self.ppo.sample(state))

    @rpc.functions.async_execution
    def act_in_batch(self, name: str, state: Tensor) -> Future:
        """The reply leaves when the future completes. No thread waits for it meanwhile."""
        action = Future()
        with self.lock:
            self.batch.append((name, state, action))
        self.answer_if_full()
        return action

    def answer_if_full(self) -> None:
        with self.lock:
            if not self.batch or not self.playing <= {name for name, _, _ in self.batch}:
                return
            batch, self.batch = self.batch, []
        _, states, futures = zip(*batch, strict=True)
        for future, (action,) in zip(futures, self.ppo.sample(torch.stack(states)).tolist(), strict=True):
            future.set_result(int(action))

    def play_round(self) -> list[tuple[Rollout, list[float]]]:
        """Ask every observer, the lost ones too: a replacement answers to the same name."""
        self.playing = set(self.observers)
        args = (rpc.RRef(self), STEPS_PER_ROUND // len(self.observers), self.batched)
        calls = [rpc.rpc_async(name, play, args).then(partial(self.on_played, name)) for name in self.observers]
        return [result for result in torch.futures.wait_all(calls) if result]

    def on_played(self, name: str, call: Future) -> tuple[Rollout, list[float]] | None:
        with self.lock:
            self.playing.discard(name)
        self.answer_if_full()  # Finished or dead, this observer must not hold up a batch.
        try:
            result = call.wait()
        except RuntimeError as error:  # farcall's WorkerLostError is one.
            if name not in self.absent:
                self.absent.add(name)
                tqdm.write(f"{name} left: {error}", file=sys.stderr)
            return None
        if name in self.absent:
            self.absent.remove(name)
            tqdm.write(f"{name} joined", file=sys.stderr)
        return result


def train(agent: Agent, args: argparse.Namespace) -> list[tuple[int, float]]:
    steps, running_reward = 0, 0.0
    curve = [(steps, running_reward)]
    deadline = time.monotonic() + args.max_seconds
    with tqdm(total=round(args.target), desc="running reward", bar_format="{l_bar}{bar}| {n}/{total}{postfix}") as bar:
        while running_reward < args.target and steps < args.max_steps and time.monotonic() < deadline:
            results = agent.play_round()
            if not results:
                time.sleep(0.1)  # Every observer is gone. Wait for a replacement.
                continue
            agent.ppo.learn([rollout for rollout, _ in results])
            for rollout, episode_rewards in results:
                steps += len(rollout.states)
                for reward in episode_rewards:
                    running_reward += 0.05 * (reward - running_reward)
            curve.append((steps, running_reward))
            bar.n = min(int(running_reward), bar.total)
            bar.set_postfix_str(f"steps={steps}")
    return curve


def run(rank: int, world_size: int, args: argparse.Namespace) -> None:
    global observer
    if world_size < 2:
        sys.exit("This needs at least two ranks: the agent and an observer.")
    torch.set_num_threads(1)  # The networks are tiny, and the ranks share the cores.
    torch.manual_seed(args.seed)
    if rank > 0:
        observer = Observer(f"observer{rank}", seed=args.seed * world_size + rank)
        rpc.init_rpc(observer.name, rank=rank, world_size=world_size)
        rpc.shutdown()  # Serves calls until the agent is done too.
        return

    agent = Agent([f"observer{rank}" for rank in range(1, world_size)], batched=args.mode == "batched")
    rpc.init_rpc("agent", rank=rank, world_size=world_size)
    start = time.perf_counter()
    curve = train(agent, args)
    seconds = time.perf_counter() - start
    rpc.shutdown()
    finish(args.out, agent.ppo.policy, curve, "running reward", args.target, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mode", choices=["step", "batched"], default="step", help="answer calls singly or together")
    parser.add_argument("--observers", type=int, default=2, help="how many to start, unless WORLD_SIZE is set")
    parser.add_argument("--target", type=float, default=gymnasium.spec(ENVIRONMENT).reward_threshold, help="reward")
    parser.add_argument("--max-steps", type=int, default=500_000, help="give up after this many steps")
    parser.add_argument("--max-seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the environments")
    parser.add_argument("--out", type=Path, default=Path("runs/rl_agent"), help="folder for the results")
    args = parser.parse_args()
    launch(run, args, world_size=1 + args.observers, first_replaceable=1)
