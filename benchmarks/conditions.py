"""Rows for a small call under a job's conditions: after a pause, from many threads, and to a worker that is busy."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from benchmarks import remote
from benchmarks.measure import Context, Series, latencies

PAUSES = (0.002, 0.02)  # farcall's workers spin through the first, and fall asleep in the second.
THREADS = 8

_stop = threading.Event()
_workers: list[threading.Thread] = []


def _small_call(context: Context) -> Callable[[], object]:
    return partial(context.link.call, remote.echo, (torch.rand(4),))


def _after_pauses(context: Context, pause: float) -> list[float]:
    """The pauses themselves are not timed."""
    call = _small_call(context)
    latencies(call, context.seconds / 5)
    samples: list[float] = []
    end = time.perf_counter() + 2 * context.seconds
    while time.perf_counter() < end or len(samples) < 20:
        time.sleep(pause)
        began = time.perf_counter()
        call()
        samples.append((time.perf_counter() - began) * 1e6)
    return samples


def after_a_pause(context: Context) -> list[Series]:
    return [
        Series(f"a small call after a pause of {1000 * each:g} ms", "us", _after_pauses(context, each))
        for each in PAUSES
    ]


def many_threads(context: Context) -> list[Series]:
    call = _small_call(context)

    def count_calls(end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            call()
            count += 1
        return count

    def rate_over(seconds: float) -> float:
        began = time.perf_counter()
        calls = sum(pool.map(count_calls, [began + seconds] * THREADS))
        return calls / (time.perf_counter() - began)

    with ThreadPoolExecutor(THREADS) as pool:
        rate_over(context.seconds / 2)
        return [Series(f"{THREADS} threads of one caller, calls", "/s", [rate_over(2 * context.seconds)])]


def train() -> None:
    torch.set_num_threads(1)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    inputs = torch.rand(64, 64)
    while not _stop.is_set():
        network(inputs).square().mean().backward()
        with torch.no_grad():
            for parameter in network.parameters():
                parameter -= 1e-3 * parameter.grad
        network.zero_grad()


def loop_in_python() -> None:
    while not _stop.is_set():
        sum(number * number for number in range(1000))


def start_working(work: Callable[[], None]) -> None:
    _stop.clear()
    _workers.append(threading.Thread(target=work))
    _workers[-1].start()


def stop_working() -> None:
    _stop.set()
    _workers.pop().join()


def busy_worker(title: str, work: Callable[[], None], context: Context) -> list[Series]:
    context.link.call(start_working, (work,))
    try:
        return [Series(title, "us", latencies(_small_call(context), 2 * context.seconds, at_least=20))]
    finally:
        context.link.call(stop_working)
