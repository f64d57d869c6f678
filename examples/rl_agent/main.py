"""One agent learns CartPole from several observers.

Rank 0 holds the policy. In step mode (agent.py) the observers ask it for every action, with only torch RPC's own calls.
Two modes (batching.py) answer all observers with one pass of the policy: through @rpc.batched, or by hand through
futures. In impala mode (impala.py) each observer acts on its own copy of the policy, and nobody waits for anybody.
"""

import argparse
import random
import sys
import time
from pathlib import Path

import gymnasium
import impala
import observer
import torch
from agent import Agent
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, run_job, world_size


def make_agent(mode: str, observers: list[str], seed: int) -> Agent | impala.Learner:
    if mode in ("step", "impala"):
        return Agent(observers, seed) if mode == "step" else impala.Learner()
    from batching import BatchedAgent, FuturesAgent  # Here, so that step mode also runs on torch RPC.

    return (BatchedAgent if mode == "batched" else FuturesAgent)(observers, seed)


def train(agent: Agent | impala.Learner, args: argparse.Namespace) -> list[tuple[int, float]]:
    steps = 0
    running_reward = 0.0
    curve = [(steps, running_reward)]
    deadline = time.monotonic() + args.max_seconds
    with tqdm(total=round(args.target), desc="running reward", bar_format="{l_bar}{bar}| {n}/{total}{postfix}") as bar:
        while running_reward < args.target and steps < args.max_steps and time.monotonic() < deadline:
            for rollout, episode_rewards in agent.learn_a_round():
                steps += len(rollout.states)
                for reward in episode_rewards:
                    running_reward += 0.05 * (reward - running_reward)
            curve.append((steps, running_reward))
            bar.n = min(int(running_reward), bar.total)
            bar.set_postfix_str(f"steps={steps}")
    return curve


def run(rank: int, args: argparse.Namespace) -> tuple[torch.nn.Module, list[tuple[int, float]], float] | None:
    torch.set_num_threads(1)  # The networks are tiny, and the ranks share the cores.
    torch.manual_seed(args.seed + rank)
    random.seed(args.seed + rank)
    if rank > 0:
        return impala.act(args.seed) if args.mode == "impala" else None
    agent = make_agent(args.mode, args.names[1:], args.seed)
    start = time.perf_counter()
    curve = train(agent, args)
    return agent.policy, curve, time.perf_counter() - start


if __name__ == "__main__":
    threshold = gymnasium.spec(observer.ENVIRONMENT).reward_threshold
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mode", choices=["step", "batched", "futures", "impala"], default="step", help="see above")
    parser.add_argument("--observers", type=int, default=2, help="how many to start, unless WORLD_SIZE is set")
    parser.add_argument("--target", type=float, default=threshold, help="running reward")
    parser.add_argument("--max-steps", type=int, default=500_000, help="give up after this many steps")
    parser.add_argument("--max-seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the environments")
    parser.add_argument("--out", type=Path, default=Path("runs/rl_agent"), help="folder for the results")
    args = parser.parse_args()
    args.names = ["agent", *(f"observer{rank}" for rank in range(1, world_size(1 + args.observers, least=2)))]
    # An observer that dies is started again, and so is one that hangs.
    result = run_job(run, args, args.names, max_restarts=100, unresponsive_timeout=5)
    finish(args.out, "running reward", args.target, *result)
