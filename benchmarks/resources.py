"""Rows that measure memory and idle CPU. They read Linux's /proc."""

import re
import threading
import time
from pathlib import Path

import torch

from benchmarks import remote
from benchmarks.measure import Context, Series


def proc_mib(file: str, field: str) -> float:
    match = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    assert match, f"/proc/{file} has no {field}"
    return int(match[1]) / 1024


def peak_memory(context: Context) -> list[Series]:
    """How far the first 64 MiB echo raises memory.

    Each side's figure is the kernel's exact high-water mark, with the shared pages that side touched. The total is
    sampled, and counts shared memory once, mapped or not. It is the whole machine's, so keep the machine quiet.
    """
    link = context.link
    payload = link.convert(torch.rand(16 << 20))
    link.call(remote.echo, (link.convert(torch.rand(4)),))
    pids = {"caller": remote.pid(), "server": int(link.call(remote.pid))}

    def total() -> float:
        return proc_mib("meminfo", "Shmem") + sum(proc_mib(f"{pid}/status", "RssAnon") for pid in pids.values())

    totals = [total()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            totals.append(total())

    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the high-water mark.
    before = {side: proc_mib(f"{pid}/status", "VmRSS") for side, pid in pids.items()}
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    reply = link.call(remote.echo, (payload,))
    reply.max()  # A mapped page counts only once it is touched.
    done.set()
    sampler.join()
    totals.append(total())

    rises = {side: proc_mib(f"{pid}/status", "VmHWM") - before[side] for side, pid in pids.items()}
    rises["total"] = max(totals) - totals[0]
    return [Series(f"64 MiB peak memory, {side}", "MiB", [rise]) for side, rise in rises.items()]


def idle_cpu(context: Context) -> list[Series]:
    """The mean of two connected workers, as a share of one core."""
    call = context.link.call
    for _ in range(100):
        call(remote.noop)
    time.sleep(0.2)  # Spinning briefly after a call is not idling.
    before = call(remote.cpu_seconds) + remote.cpu_seconds()
    start = time.perf_counter()
    time.sleep(4 * context.seconds)
    used = remote.cpu_seconds() + call(remote.cpu_seconds) - before
    return [Series("idle worker", "% CPU", [100 * float(used) / 2 / (time.perf_counter() - start)])]
