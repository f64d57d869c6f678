"""What the programs share. Each prints one line of JSON, with its result and the time of its work."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable

import torch
from torch.distributed import rpc


def report(work: Callable[[], list[float]]) -> None:
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    agent = rpc.api._get_current_rpc_agent()
    ran_on = agent.record.backend.lower() if hasattr(agent, "record") else "torch"
    print(json.dumps({"result": result, "seconds": seconds, "ran_on": ran_on}), flush=True)


def _join(rank: int, world_size: int, drive: Callable[[], None]) -> None:
    torch.manual_seed(rank)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=world_size)
    if rank == 0:
        drive()
    rpc.shutdown()


def run_job(world_size: int, drive: Callable[[], None]) -> None:
    torch.multiprocessing.spawn(_join, (world_size, drive), world_size)


def port() -> int:
    return int(os.environ["MASTER_PORT"])
