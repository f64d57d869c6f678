"""Generators sample groups of answers, and trainers learn from how each answer did within its group."""

import contextlib

import torch
import torch.distributed as dist
from policy import LENGTH, VOCABULARY, Policy, answer_log_probs, reward_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from farcall import rpc

PROMPTS = 16
GROUP = 8  # Answers to each prompt.
CLIP = 0.2


@torch.no_grad()
def generate(weights: rpc.Latest, rollouts: rpc.Queue, seed: int) -> None:
    """A generator keeps nothing that matters, so one may die or join at any time."""
    torch.manual_seed(seed)
    policy = Policy()
    with contextlib.suppress(rpc.ClosedError):
        while True:
            weights.get(into=policy)
            text = torch.randint(VOCABULARY, (PROMPTS, LENGTH)).repeat_interleave(GROUP, 0)
            for _ in range(LENGTH):
                text = torch.cat([text, policy(text)[:, -1].exp().multinomial(1)], 1)
            rollouts.put((text, answer_log_probs(policy, text)))


class Trainer:
    """One rank of an FSDP2 model. It never holds the whole, and publishes only its own shards."""

    def __init__(self, rank: int, count: int, url: str, weights: rpc.Latest, rollouts: rpc.Queue, seed: int) -> None:
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=count)
        mesh = init_device_mesh("cpu", (count,))
        torch.manual_seed(seed)
        self.policy = Policy()
        for module in (*self.policy.layers, self.policy):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-3)
        self.weights = weights
        self.rollouts = rollouts
        self.weights.publish(self.policy.state_dict(), step=0)

    def learn(self, step: int) -> float:
        """Returns the mean reward of its batch."""
        text, old_log_probs = self.rollouts.get()
        rewards = reward_of(text).view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        advantages = advantages.view(-1, 1)
        ratios = (answer_log_probs(self.policy, text) - old_log_probs).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-gains.mean()).backward()
        self.optimizer.step()
        self.weights.publish(self.policy.state_dict(), step=step)
        return rewards.mean().item()
