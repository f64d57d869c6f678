"""The agent of `--mode step`, which answers each call by itself. This uses only torch RPC's own API."""

import sys

from observer import Report, play
from ppo import PPO, State
from torch.futures import Future
from tqdm import tqdm

from farcall import rpc

STEPS_PER_ROUND = 2048


class Agent:
    def __init__(self, observers: list[str]) -> None:
        self.ppo = PPO(state_size=4)
        self.observers = observers
        self.absent: set[str] = set()

    def act(self, state: State) -> int:
        return self.ppo.sample([state])[0]

    def start_round(self) -> list[Future[Report]]:
        """Ask every observer, the lost ones too: a replacement answers to the same name."""
        args = (rpc.RRef(self), STEPS_PER_ROUND // len(self.observers))
        return [rpc.rpc_async(name, play, args) for name in self.observers]

    def play_round(self) -> list[Report]:
        reports = []
        for name, call in zip(self.observers, self.start_round(), strict=True):
            try:
                reports.append(call.wait())
            except RuntimeError as error:  # farcall's WorkerLostError is one.
                if name not in self.absent:
                    self.absent.add(name)
                    tqdm.write(f"{name} left: {error}", file=sys.stderr)
            else:
                if name in self.absent:
                    self.absent.remove(name)
                    tqdm.write(f"{name} joined", file=sys.stderr)
        return reports
