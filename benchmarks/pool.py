"""`Pool` against the ideal time on uneven tasks, and against `ProcessPoolExecutor` on no-ops."""

import argparse
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from statistics import median

from farcall import rpc

NO_OPS = 20_000
UNEVEN_TASKS = 2000


def no_op(number: int) -> int:
    return number


def take(seconds: float) -> float:
    """It sleeps, so that the workers need no core each. Returns how long that really took."""
    began = time.perf_counter()
    time.sleep(seconds)
    return time.perf_counter() - began


def by_map(pool: Executor) -> None:
    assert sum(pool.map(no_op, range(NO_OPS))) == sum(range(NO_OPS))


def by_submit(pool: Executor) -> None:
    futures = [pool.submit(no_op, number) for number in range(NO_OPS)]
    assert sum(each.result() for each in futures) == sum(range(NO_OPS))


def call_in_turn(name: str, count: int) -> None:
    for number in range(count):
        rpc.rpc_sync(name, no_op, args=(number,))


def by_bare_calls(names: list[str]) -> None:
    """The least that a pool could take: a thread for each worker, and no queue, tasks or futures."""
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(partial(call_in_turn, count=NO_OPS // len(names)), names))


def micros_each(run: Callable[[], None]) -> float:
    began = time.perf_counter()
    run()
    return (time.perf_counter() - began) / NO_OPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pool", description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--median-ms", type=float, default=10, help="of the uneven tasks, whose mean is twice that")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers) as theirs:
        theirs.submit(no_op, 0).result()  # It forks, which is best done before the job begins.
        names = [f"w{number}" for number in range(args.workers)]
        with rpc.start_workers(names), rpc.Pool() as ours, rpc.Pool(names[:1]) as single:
            rows = [
                ("through map", partial(by_map, ours), by_map),
                ("through submit", partial(by_submit, ours), by_submit),
                ("through map on one worker", partial(by_map, single), by_map),
                ("as bare calls", partial(by_bare_calls, names), by_map),
            ]
            for title, run, their_way in rows:
                rounds = [(micros_each(run), micros_each(partial(their_way, theirs))) for _ in range(args.rounds)]
                own, other = map(median, zip(*rounds, strict=True))
                print(f"No-ops {title}: {own:.1f} us each, against {other:.1f} ({other / own:.1f} times faster)")
            lengths = random.Random(0)
            began = time.perf_counter()
            work = sum(
                ours.map(
                    take, (lengths.lognormvariate(math.log(args.median_ms / 1e3), 1.2) for _ in range(UNEVEN_TASKS))
                )
            )
            seconds = time.perf_counter() - began
    print(f"Uneven tasks: {seconds:.2f} s, {seconds * args.workers / work:.3f} times the ideal")


if __name__ == "__main__":
    main()
