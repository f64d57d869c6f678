"""An observer has an environment, and plays in it."""

import functools
from collections.abc import Callable

import gymnasium
import numpy as np
import torch
from ppo import Rollout, State

from farcall import rpc

ENVIRONMENT = "CartPole-v1"

Report = tuple[Rollout, list[float]]  # What happened at each step, and the rewards of the episodes that ended.


class Observer:
    def __init__(self, seed: int) -> None:
        self.env = gymnasium.make(ENVIRONMENT)
        self.state, _ = self.env.reset(seed=seed)
        self.episode_reward = 0.0

    def play(self, act: Callable[[State], int], steps: int) -> Report:
        rows = []
        episode_rewards = []
        for _ in range(steps):
            action = act(torch.from_numpy(self.state))
            next_state, reward, terminated, truncated, _ = self.env.step(action)
            rows.append((self.state, action, np.float32(reward), next_state, terminated, terminated or truncated))
            self.state = next_state
            self.episode_reward += reward
            if terminated or truncated:
                episode_rewards.append(self.episode_reward)
                self.state, _ = self.env.reset()
                self.episode_reward = 0.0
        return Rollout(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True))), episode_rewards


@functools.cache
def local(seed: int) -> Observer:
    """Each observer process makes its own, so a replacement needs nothing from the agent to start."""
    return Observer(1000 * seed + rpc.get_worker_info().id)


def play(agent: rpc.RRef, seed: int, steps: int) -> Report:
    return local(seed).play(agent.rpc_sync().act, steps)  # Each action is a call to the agent.
