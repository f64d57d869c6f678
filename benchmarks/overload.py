"""Peak memory on both sides when a caller offers far more than a slow callee takes.

python -m benchmarks.overload --backend direct
"""

import argparse
import threading
import time
from pathlib import Path

import torch

from farcall import rpc

MIB = 1 << 20
_one_at_a_time = threading.Lock()


def slow(seconds: float, tensor: torch.Tensor | None = None) -> None:
    with _one_at_a_time:
        if tensor is not None:
            tensor[::1024].sum()  # Touches every page, so that shared memory counts here too.
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass


def resident_mib(field: str) -> int:
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) // 1024


def offer(rank: int, calls: int, size: int, seconds: float) -> tuple[int, float]:
    torch.set_num_threads(1)
    before = resident_mib("VmRSS")
    began = time.monotonic()
    rpc.barrier()
    if rank == 0:
        served = 0
        for _ in range(calls):
            rpc.rpc_async(1, slow, (seconds, torch.ones(size // 4) if size else None), timeout=0)
        while rpc.stats()["pending_calls"]:
            time.sleep(0.05)
        for counts in rpc.stats()["peers"]["worker1"]["called"].values():
            served += counts["calls"] - counts["errors"]
        if served < calls:
            raise AssertionError(f"only {served} of {calls} calls were served")
    rpc.barrier(timeout=0)
    return resident_mib("VmHWM") - before, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=("tensorpipe", "direct"), default="direct")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--gib", type=float, default=100)
    args = parser.parse_args()
    loads = {
        f"{args.calls:,} async calls": (args.calls, 0, 20e-6),
        f"{args.gib:g} GiB in 10 MiB tensors": (int(args.gib * 1024 / 10), 10 * MIB, 5e-3),
    }
    for title, load in loads.items():
        (caller, seconds), (callee, _) = rpc.spawn(offer, 2, args=load, backend=args.backend)
        print(
            f"{title}: peak memory rose {caller} MiB on the caller and {callee} MiB on the callee, in {seconds:.0f} s"
        )


if __name__ == "__main__":
    main()
