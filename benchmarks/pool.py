"""`Pool` against the ideal time on uneven tasks, and against `ProcessPoolExecutor` on no-ops."""

import argparse
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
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


def micros_each(way: Callable[[Executor], None], pool: Executor) -> float:
    began = time.perf_counter()
    way(pool)
    return (time.perf_counter() - began) / NO_OPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pool", description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--median-ms", type=float, default=10, help="of the uneven tasks, whose mean is twice that")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers) as theirs:
        theirs.submit(no_op, 0).result()  # It forks, which is best done before the job begins.
        with rpc.start_workers([f"w{number}" for number in range(args.workers)]), rpc.Pool() as ours:
            for way in (by_map, by_submit):
                rounds = [(micros_each(way, ours), micros_each(way, theirs)) for _ in range(args.rounds)]
                own, other = map(median, zip(*rounds, strict=True))
                print(f"No-ops {way.__name__}: {own:.1f} us each, against {other:.1f} ({other / own:.1f} times faster)")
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
