"""The agent of `--mode step`, which answers each call by itself. This uses only torch RPC's own API."""

import contextlib
import time

from observer import Report, play
from ppo import PPO, State, sample
from torch.futures import Future

from farcall import rpc

STEPS_PER_ROUND = 2048


class Agent:
    def __init__(self, observers: list[str], seed: int) -> None:
        self.ppo = PPO()
        self.observers = observers
        self.seed = seed
        self.policy = self.ppo.policy

    def act(self, state: State) -> int:
        return sample(self.policy, [state])[0]

    def start_round(self) -> list[Future[Report]]:
        """Ask every observer, the lost ones too: a replacement answers to the same name."""
        args = (rpc.RRef(self), self.seed, STEPS_PER_ROUND // len(self.observers))
        return [rpc.rpc_async(name, play, args) for name in self.observers]

    def learn_a_round(self) -> list[Report]:
        reports = []
        for call in self.start_round():
            with contextlib.suppress(rpc.WorkerLostError):
                reports.append(call.wait())
        if reports:
            self.ppo.learn([rollout for rollout, _ in reports])
        else:
            time.sleep(0.1)  # Every observer is gone, for now.
        return reports
