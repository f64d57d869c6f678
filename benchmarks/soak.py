"""Random calls and references among real processes, under `kill -9`. Exits non-zero if a promise was broken.

python -m benchmarks.soak --seconds 600 --backend direct
"""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import OrderedDict
from typing import Any

import psutil
import torch

from farcall import rpc

COUNTS = ("calls", "calls to the dead", "hangs", "wrong results", "double runs", "leaked values")
HANG_SECONDS = 30
THREADS = 2
SIZES = ([1] * 60 + [1000] * 20 + [20_000] * 15 + [300_000] * 5) * 4 + [9_000_000]

_row: Any = None  # This worker's counts, in memory that outlives it.
_lock = threading.Lock()
_ran: OrderedDict[bytes, None] = OrderedDict()
_kept: dict[int, tuple[Any, int]] = {}


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _row[COUNTS.index(name)] += amount


def once(token: bytes, value: Any) -> Any:
    with _lock:
        repeated = token in _ran
        _ran[token] = None
        if len(_ran) > 20_000:
            _ran.popitem(last=False)
    count("double runs", repeated)
    return value


def keep(token: bytes, place: int, entry: tuple[Any, int]) -> None:
    _kept[place] = once(token, entry)


def relay(token: bytes, to: int, value: Any) -> Any:
    return rpc.rpc_sync(to, once, (os.urandom(12), once(token, value)))


def step(rng: random.Random, size: int) -> None:
    to, mark, place = rng.randrange(size), rng.randrange(1 << 30), rng.randrange(32)
    sent, token = torch.full((rng.choice(SIZES),), mark, dtype=torch.int32), os.urandom(12)
    action, got = rng.randrange(7), []
    if action == 0:
        got = [rpc.rpc_sync(to, once, (token, sent))]
    elif action == 1:
        got = rpc.wait_all([rpc.rpc_async(to, once, (os.urandom(12), sent[:1000])) for _ in range(8)])
        count("calls", 7)
    elif action == 2:
        got = [rpc.rpc_sync(to, relay, (token, rng.randrange(size), sent))]
    elif action == 3:
        _kept[place] = (rpc.remote(to, once, (token, sent[:20_000])), mark)
    elif (entry := _kept.get(place)) is None:
        _kept[place] = (rpc.RRef(sent[:1].clone()), mark)
        return
    elif action == 4:
        rpc.rpc_sync(to, keep, (token, rng.randrange(32), _kept.pop(place, entry)))
    elif action == 5:
        got, mark = [entry[0].to_here()], entry[1]
    else:
        got, mark = [entry[0].rpc_async().max().wait()], entry[1]
    count("calls")
    count("wrong results", sum(not (each.numpy() == mark).all() for each in got))


def churn(seed: str, size: int, stop: Any) -> None:
    rng = random.Random(seed)
    while not stop.value:
        try:
            step(rng, size)
        except rpc.WorkerLostError:
            count("calls to the dead")
        except Exception as error:
            count("hangs" if isinstance(error, rpc.RpcTimeoutError) else "wrong results")
            traceback.print_exc()


def work(rank: int, life: int, args: argparse.Namespace, url: str, row: Any, stop: Any) -> None:
    global _row
    _row = row
    torch.set_num_threads(1)
    logging.getLogger("farcall").addFilter(lambda record: "lost" not in record.getMessage())
    rpc.init_rpc(f"w{rank}", args.backend, rank, args.workers, init_method=url, rpc_timeout=HANG_SECONDS)
    seeds = [f"{args.seed} {rank} {life} {number}" for number in range(THREADS)]
    threads = [threading.Thread(target=churn, args=(seed, args.workers, stop)) for seed in seeds]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    rpc.barrier()
    _kept.clear()
    try:
        rpc.shutdown(check_leaks=True)
    except rpc.RRefLeakError as error:
        count("leaked values", str(error).count("Leaking RRef"))
        print(error, file=sys.stderr)


def private_mib(pid: int) -> float:
    memory = psutil.Process(pid).memory_info()
    return float(memory.rss - memory.shared) / (1 << 20)


def soak(args: argparse.Namespace, url: str) -> dict[str, Any]:
    """The last rank is never killed, so that its memory can be watched."""
    context, rng = multiprocessing.get_context("fork"), random.Random(args.seed)
    rows = [context.RawArray("q", len(COUNTS)) for _ in range(args.workers)]
    stop, kills, memory = context.RawValue("b"), 0, []

    def start(rank: int) -> Any:
        process = context.Process(target=work, args=(rank, kills, args, url, rows[rank], stop), daemon=True)
        process.start()
        return process

    processes = [start(rank) for rank in range(args.workers)]
    end = time.monotonic() + args.seconds
    while True:
        time.sleep(rng.uniform(0.05, 2 * args.kill_every))
        memory.append(private_mib(processes[-1].pid))
        if time.monotonic() > end:
            break
        for rank in rng.sample(range(args.workers - 1), rng.choice((1, 1, 2))) if rows[-1][0] else ():
            crashed = not processes[rank].is_alive()
            rows[rank][COUNTS.index("wrong results")] += crashed
            processes[rank].kill()
            processes[rank].join()
            kills += 1
            processes[rank] = start(rank)
    time.sleep(2)  # The last replacements must have joined before the others stop.
    stop.value = True
    report: dict[str, Any] = {"kills": kills}
    deadline = time.monotonic() + 2 * HANG_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    report |= {name: sum(row[index] for row in rows) for index, name in enumerate(COUNTS)}
    report["hangs"] += sum(process.exitcode is None for process in processes)
    report["wrong results"] += sum(bool(process.exitcode) for process in processes)
    for process in processes:
        process.kill()
    fifth = max(len(memory) // 5, 1)
    early, late = (sorted(part)[len(part) // 2] for part in (memory[fifth : 2 * fifth] or memory, memory[-fifth:]))
    return report | {"memory growth, MiB": round(late - early, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--backend", choices=("tensorpipe", "direct"), default="direct")
    parser.add_argument("--workers", type=int, choices=range(3, 65), default=4, metavar="N")
    parser.add_argument("--kill-every", type=float, default=2, metavar="SECONDS", help="on average (default: 2)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:  # A file store outlives rank 0, so that it can return too.
        report = soak(args, f"file://{folder}/store")
    for name, value in report.items():
        print(f"{name:20} {value:>12,}")
    return int(any(report[name] for name in COUNTS[2:]))


if __name__ == "__main__":
    sys.exit(main())
