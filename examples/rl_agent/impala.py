"""`--mode impala`: actors play on their own copies of the policy, and V-trace corrects for those being stale."""

import contextlib
import queue

import observer
import torch
from observer import Report
from ppo import DISCOUNT, Rollout, log_probs, new_policy, new_value, sample
from torch import Tensor

from farcall import rpc

UNROLL = 64
BATCH = 4
TRACE_DECAY = 0.9


def act(seed: int) -> None:
    """An actor keeps nothing that matters, so a replacement just starts here."""
    rollouts, weights = rpc.kv.get("learner")
    policy = new_policy().requires_grad_(False)
    with contextlib.suppress(rpc.ClosedError):  # The learner's shutdown closes the queue.
        while True:
            policy.load_state_dict(weights.get()[1])
            report = observer.local(seed).play(lambda state: sample(policy, [state])[0], UNROLL)
            rollouts.put((report, log_probs(policy, report[0].states, report[0].actions)))


class Learner:
    def __init__(self) -> None:
        self.policy = new_policy()
        self.value = new_value()
        self.optimizer = torch.optim.Adam([*self.policy.parameters(), *self.value.parameters()], lr=5e-3, fused=True)
        self.rollouts = rpc.Queue(maxsize=BATCH)
        self.weights = rpc.Latest()
        self.weights.publish(self.policy.state_dict())
        rpc.kv.set("learner", (self.rollouts, self.weights))

    def learn_a_round(self) -> list[Report]:
        try:
            reports, actors_log_probs = zip(*[self.rollouts.get(timeout=10) for _ in range(BATCH)], strict=True)
        except queue.Empty:  # Every actor is gone, for now.
            return []
        batch = Rollout(*map(torch.stack, zip(*[rollout for rollout, _ in reports], strict=True)))
        own_log_probs = log_probs(self.policy, batch.states, batch.actions)
        values = self.value(batch.states)[..., 0]
        with torch.no_grad():
            ratios = (own_log_probs - torch.stack(actors_log_probs)).exp().clamp(max=1.0)
            targets, advantages = v_trace(batch, ratios, values, self.value(batch.next_states)[..., 0])
        self.optimizer.zero_grad()
        ((values - targets).square().mean() - (own_log_probs * advantages).mean()).backward()
        self.optimizer.step()
        self.weights.publish(self.policy.state_dict())
        return list(reports)


def v_trace(batch: Rollout, ratios: Tensor, values: Tensor, next_values: Tensor) -> tuple[Tensor, Tensor]:
    """The value targets and the advantages, as in Espeholt et al. (2018). Each row is one rollout."""
    errors = batch.rewards + DISCOUNT * next_values * ~batch.terminated - values
    carried = DISCOUNT * TRACE_DECAY * ~batch.ended
    advantages = torch.empty_like(values)
    later = torch.zeros(len(values))
    for step in reversed(range(UNROLL)):
        later = ratios[:, step] * (errors[:, step] + carried[:, step] * later)
        advantages[:, step] = later
    return values + advantages, advantages
