"""Proximal policy optimization for two actions. Nothing here knows about RPC."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DISCOUNT = 0.98
GAE_LAMBDA = 0.9
CLIP = 0.2
EPOCHS = 10
MINIBATCHES = 4

State = Tensor


class Rollout(NamedTuple):
    """Consecutive steps in one environment, one row each."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor  # The pole fell, so no reward follows.
    ended: Tensor  # It fell or time ran out, so the next row is another episode.


def new_policy() -> nn.Module:
    """Its one output is the logit of action 1."""
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))


def new_value() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def log_probs(policy: nn.Module, states: Tensor, actions: Tensor) -> Tensor:
    return -F.binary_cross_entropy_with_logits(policy(states)[..., 0], actions.float(), reduction="none")


def sample(policy: nn.Module, states: Sequence[State]) -> list[int]:
    with torch.inference_mode():
        chances = policy(torch.stack([*states])).sigmoid().tolist()
    return [int(random.random() < chance) for (chance,) in chances]


class PPO:
    def __init__(self) -> None:
        self.policy = new_policy()
        self.value = new_value()
        self.optimizer = torch.optim.Adam([*self.policy.parameters(), *self.value.parameters()], lr=5e-3, fused=True)

    def learn(self, rollouts: list[Rollout]) -> None:
        states = torch.cat([rollout.states for rollout in rollouts])
        actions = torch.cat([rollout.actions for rollout in rollouts])
        with torch.no_grad():
            old_log_probs = log_probs(self.policy, states, actions)
            advantages = torch.cat([self._advantages(rollout) for rollout in rollouts])
            returns = advantages + self.value(states)[:, 0]
            # The floor keeps noise from being blown up once every episode is perfect.
            advantages = (advantages - advantages.mean()) / advantages.std().clamp(min=1.0)

        for _ in range(EPOCHS):
            for rows in torch.randperm(len(states)).chunk(MINIBATCHES):
                ratio = (log_probs(self.policy, states[rows], actions[rows]) - old_log_probs[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
                loss = F.mse_loss(self.value(states[rows])[:, 0], returns[rows]) - gain.mean()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    def _advantages(self, rollout: Rollout) -> Tensor:
        """Generalized advantage estimation."""
        future = self.value(rollout.next_states)[:, 0] * ~rollout.terminated
        errors = rollout.rewards + DISCOUNT * future - self.value(rollout.states)[:, 0]
        advantages = []
        advantage = 0.0
        for error, ended in zip(reversed(errors.tolist()), reversed(rollout.ended.tolist()), strict=True):
            advantage = error + (0.0 if ended else DISCOUNT * GAE_LAMBDA * advantage)
            advantages.append(advantage)
        return torch.tensor(advantages[::-1])
