"""One agent learns CartPole from several observers, which ask it for every action.

Rank 0 holds the policy. Each round it has every observer play some steps, then learns from what they saw. In step mode
(agent.py) this is a torch.distributed.rpc program, apart from the import line. The other modes (batching.py) answer all
observers with one pass of the policy: through @rpc.batched, or by hand through async_execution and futures.
"""

import argparse
import random
import sys
import time
from pathlib import Path

import gymnasium
import observer
import torch
from agent import Agent
from tqdm import tqdm

from farcall import rpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import finish, launch


def make_agent(mode: str, observers: list[str]) -> Agent:
    if mode == "step":
        return Agent(observers)
    from batching import BatchedAgent, FuturesAgent  # Here, so that step mode also runs on torch RPC.

    return BatchedAgent(observers) if mode == "batched" else FuturesAgent(observers)


def train(agent: Agent, args: argparse.Namespace) -> list[tuple[int, float]]:
    steps, running_reward = 0, 0.0
    curve = [(steps, running_reward)]
    deadline = time.monotonic() + args.max_seconds
    with tqdm(total=round(args.target), desc="running reward", bar_format="{l_bar}{bar}| {n}/{total}{postfix}") as bar:
        while running_reward < args.target and steps < args.max_steps and time.monotonic() < deadline:
            reports = agent.play_round()
            if not reports:
                time.sleep(0.1)  # Every observer is gone. Wait for a replacement.
                continue
            agent.ppo.learn([rollout for rollout, _ in reports])
            for rollout, episode_rewards in reports:
                steps += len(rollout.states)
                for reward in episode_rewards:
                    running_reward += 0.05 * (reward - running_reward)
            curve.append((steps, running_reward))
            bar.n = min(int(running_reward), bar.total)
            bar.set_postfix_str(f"steps={steps}")
    return curve


def run(rank: int, world_size: int, args: argparse.Namespace) -> None:
    if world_size < 2:
        sys.exit("This needs at least two ranks: the agent and an observer.")
    torch.set_num_threads(1)  # The networks are tiny, and the ranks share the cores.
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    if rank > 0:
        observer.set_up(seed=args.seed * world_size + rank)
        rpc.init_rpc(f"observer{rank}", rank=rank, world_size=world_size)
        rpc.shutdown()  # Serves calls until the agent is done too.
        return

    rpc.init_rpc("agent", rank=rank, world_size=world_size)
    agent = make_agent(args.mode, [f"observer{rank}" for rank in range(1, world_size)])
    start = time.perf_counter()
    curve = train(agent, args)
    seconds = time.perf_counter() - start
    rpc.shutdown()
    finish(args.out, agent.ppo.policy, curve, "running reward", args.target, seconds)


if __name__ == "__main__":
    threshold = gymnasium.spec(observer.ENVIRONMENT).reward_threshold
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mode", choices=["step", "batched", "futures"], default="step", help="how calls are answered")
    parser.add_argument("--observers", type=int, default=2, help="how many to start, unless WORLD_SIZE is set")
    parser.add_argument("--target", type=float, default=threshold, help="running reward")
    parser.add_argument("--max-steps", type=int, default=500_000, help="give up after this many steps")
    parser.add_argument("--max-seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the environments")
    parser.add_argument("--out", type=Path, default=Path("runs/rl_agent"), help="folder for the results")
    args = parser.parse_args()
    launch(run, args, world_size=1 + args.observers, first_replaceable=1)
