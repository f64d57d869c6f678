"""Rows that show how cost grows with callers, pending calls and live references."""

import time
from functools import partial

from benchmarks import remote
from benchmarks.links import SERVER
from benchmarks.measure import Context, Series, latencies

MANY = 100_000
BATCH = 1000  # The load is built in steps, so that it is not a test of queue limits too.


def many_callers(context: Context) -> list[Series]:
    """Runs on every caller at once. The job adds up their rates."""
    call = context.link.call
    callers = context.place.world_size - 1
    for _ in range(20):
        call(remote.noop)
    context.barrier()
    calls = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 2 * context.seconds:
        call(remote.noop)
        calls += 1
    series = [Series(f"{callers} callers, calls", "/s", [calls / elapsed])]
    if context.place.rank == 1:
        series.append(Series(f"{callers} callers, server threads", "threads", [int(call(remote.threads))]))
    return series


def pending_calls(context: Context) -> list[Series]:
    link = context.link
    futures = []
    for _ in range(MANY // BATCH):
        futures += [link.rpc.rpc_async(SERVER, remote.hold, timeout=3600) for _ in range(BATCH)]
        while link.call(remote.held) < len(futures):
            time.sleep(0.001)
    samples = latencies(partial(link.call, remote.noop), context.seconds)
    if any(future.done() for future in futures):
        raise AssertionError("a call that should be pending has ended")
    return [Series(f"no-op, {MANY:,} calls pending", "us", samples)]


def live_references(context: Context) -> list[Series]:
    link = context.link
    references = []
    for _ in range(MANY // BATCH):
        references += [link.rpc.remote(SERVER, remote.noop) for _ in range(BATCH)]
        references[-1].to_here()
    while not all(reference.confirmed_by_owner() for reference in references):
        time.sleep(0.01)
    samples = latencies(partial(link.call, remote.noop), context.seconds)
    _kept.append(references)
    return [Series(f"no-op, {MANY:,} live references", "us", samples)]


_kept: list[object] = []  # Releasing them one by one would only delay the end of the job.
