"""Random calls, references, queues, streams and published values, under `kill -9`. It fails if a promise was broken.

Each worker overwrites what it has sent, keeps parts of what it gets, forks, and checks every byte.

python -m benchmarks.soak --seconds 600 [--backend direct | --carrier tensorpipe] [--hosts 3]
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import queue
import random
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import netns
from farcall import rpc

COUNTS = ("calls", "calls to the dead", "forks", "queued items", "streamed items", "versions read")
FAULTS = ("hangs", "wrong results", "double runs", "lost items", "stuck generators", "leaked values")
COUNTS += FAULTS
HANG_SECONDS = 30
THREADS = 2
STEP_SECONDS = 0.1
FORK_EVERY = 200  # Steps, on average.
SIZES = ([1] * 60 + [1000] * 20 + [20_000] * 15 + [300_000] * 5) * 4 + [9_000_000]

_row: Any = None  # This worker's counts, in memory that outlives it.
_lock = threading.Lock()
_ran: OrderedDict[bytes, None] = OrderedDict()
_kept: dict[int, tuple[Any, int]] = {}
_generators: set[object] = set()  # Those whose `finally` has yet to run.
_replay: deque[tuple[Any, int]] = deque(maxlen=24)  # Parts of messages, each with the mark that it must go on showing.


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


def marked(size: int, mark: int) -> np.ndarray:
    """No two elements are alike, so bytes in the wrong place show too."""
    return np.arange(mark, mark + size, dtype=np.int32)


def is_spoiled(value: Any, mark: int) -> bool:
    array = np.asarray(value)
    return not np.array_equal(array, marked(len(array), mark))


def check_and_keep_one(values: list[Any], mark: int) -> None:
    count("wrong results", sum(is_spoiled(each, mark) for each in values))
    chosen = random.choice(values)
    if len(chosen) < SIZES[-1]:  # Those would hide a leak in their coming and going.
        with _lock:
            oldest = _replay[0] if _replay else (chosen, mark)
            _replay.append((chosen, mark))
        count("wrong results", is_spoiled(*oldest))


def echo(token: bytes, values: list[Any], mark: int) -> list[Any]:
    check_and_keep_one(values, mark)
    return once(token, values)


def relay(token: bytes, to: int, values: list[Any], mark: int) -> Any:
    return rpc.rpc_sync(to, echo, (os.urandom(12), once(token, values), mark))


def check_in_a_child() -> None:
    """It looks at what it has inherited while the parent's calls go on, and then spoils it."""
    pid = os.fork()
    if pid == 0:
        time.sleep(0.05)
        spoiled = any(is_spoiled(*each) for each in _replay)
        for value, _ in _replay:
            np.asarray(value)[:] = -1
        os._exit(spoiled)
    count("wrong results", bool(os.waitpid(pid, 0)[1]))
    count("forks")


def marked_items(mark: int, size: int) -> Iterator[np.ndarray]:
    token = object()
    _generators.add(token)
    try:
        for number in itertools.count():
            item = marked(size, mark + number)
            yield item
            item[:] = -1
    finally:
        _generators.remove(token)


def read_a_stream(rng: random.Random, to: int, mark: int) -> None:
    """It is dropped half read."""
    items = rpc.stream(to, marked_items, (mark, min(rng.choice(SIZES), 300_000)), prefetch=rng.randint(1, 4))
    for number, item in enumerate(itertools.islice(items, rng.randrange(6))):
        count("wrong results", is_spoiled(item, mark + number))
        count("streamed items")


def produce(producer: str, stop: Any) -> None:
    """Numbered items go to the last rank. A put that times out is made again, so each must arrive exactly once."""
    items = rpc.lookup("queues").rpc_sync().__getitem__(0)
    number = 0
    rng = random.Random(producer)
    while not stop.value:
        with contextlib.suppress(queue.Full):
            items.put((producer, number, marked(rng.choice((1, 20_000)), number)), rng.choice((0, 0.002, 1)))
            number += 1
        time.sleep(0.005)


def consume(items: rpc.Queue[Any], stop: Any) -> None:
    expected: dict[str, int] = {}
    while not stop.value:
        with contextlib.suppress(queue.Empty):
            producer, number, value = items.get(random.choice((0, 0.001, 0.1)))
            count("double runs", number < expected.get(producer, 0))
            count("lost items", max(number - expected.get(producer, 0), 0))
            count("wrong results", is_spoiled(value, number))
            count("queued items")
            expected[producer] = number + 1


def weights_of(step: int) -> dict[str, Any]:
    """Some steps change a few of the elements, and others all."""
    tensor = torch.from_numpy(marked(400_000, step // 4))
    tensor[step % 100 :: 100] = step
    return {"step": step, "first": tensor, "second": -tensor}


def publish(stop: Any, key: str) -> None:
    """Two of the workers that get killed each publish a part of every step, which the clock gives."""
    latest = rpc.lookup("latests").rpc_sync().__getitem__(1)
    while not stop.value:
        time.sleep(STEP_SECONDS - time.time() % STEP_SECONDS)
        step = int(time.time() / STEP_SECONDS) % 1_000_000
        weights = weights_of(step)
        latest.publish({"step": step, key: weights[key]}, step=step)
        weights[key][:] = -1


def read_a_version(rng: random.Random, to: int) -> None:
    """One `Latest` is published to whole, by anyone, and the other in shards."""
    whole, sharded = rpc.lookup("latests").rpc_sync().copy()
    own = rpc.rpc_sync(to, rpc.Latest)  # Its owner may die at any point.
    latest = rng.choice((whole, whole, sharded, sharded, own))
    if latest is not sharded:
        latest.publish(weights_of(rng.randrange(8)))
    if latest.version():
        _, value = latest.get(timeout=HANG_SECONDS, into=rng.choice((None, weights_of(0))))
        expected = weights_of(value["step"])
        count("wrong results", not all(torch.equal(value[key], expected[key]) for key in ("first", "second")))
        count("versions read")
        value["first"][:] = -1


def through_a_queue(to: int, sent: list[Any]) -> list[Any]:
    """Its owner may die at any point."""
    items = rpc.rpc_sync(to, rpc.Queue, (1,))
    puts = [items.put_async(each) for each in sent]
    got = [items.get(HANG_SECONDS) for _ in sent]
    rpc.wait_all(puts)
    return got


def step(rng: random.Random, size: int) -> None:
    to = rng.randrange(size)
    mark = rng.randrange(1 << 30)
    place = rng.randrange(32)
    arrays = [marked(rng.choice(SIZES), mark) for _ in range(rng.randint(1, 3))]
    sent = [rng.choice((np.asarray, torch.from_numpy))(each) for each in arrays]
    token = os.urandom(12)
    action = rng.randrange(10)
    got = []
    futures = []
    if rng.randrange(FORK_EVERY) == 0:
        check_in_a_child()
    if action == 0:
        got = rpc.rpc_sync(to, echo, (token, sent, mark))
    elif action == 1:
        messages = [sent, *[[sent[0][:1000]]] * 7]
        futures = [rpc.rpc_async(to, echo, (os.urandom(12), each, mark)) for each in messages]
        count("calls", 7)
    elif action == 2:
        got = rpc.rpc_sync(to, relay, (token, rng.randrange(size), sent, mark))
    elif action == 3:
        _kept[place] = (rpc.remote(to, once, (token, sent[0][:100_000])), mark)
    elif action == 7:
        read_a_stream(rng, to, mark)
    elif action == 8:
        got = through_a_queue(to, sent)
    elif action == 9:
        read_a_version(rng, to)
    elif (entry := _kept.get(place)) is None:
        _kept[place] = (rpc.RRef(marked(1, mark)), mark)
        return
    elif action == 4:
        rpc.rpc_sync(to, keep, (token, rng.randrange(32), _kept.pop(place, entry)))
    elif action == 5:
        got = [entry[0].to_here()]
        mark = entry[1]
    else:
        got = [entry[0].rpc_async().flatten().wait()]
        mark = entry[1]
    for each in arrays:
        each[:] = -1
    got = got + [each for reply in rpc.wait_all(futures) for each in reply]
    if got:
        check_and_keep_one(got, mark)
    count("calls")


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
    threading.excepthook = lambda failure: (count("wrong results"), threading.__excepthook__(failure))
    torch.set_num_threads(1)
    if args.namespaces:
        netns.enter(args.namespaces[rank % args.hosts])
    logging.getLogger("farcall").addFilter(lambda record: "lost" not in record.getMessage())
    options = {"init_method": url, "rpc_timeout": HANG_SECONDS, "carrier": args.carrier}
    rpc.init_rpc(f"w{rank}", args.backend, rank, args.workers, **options)
    seeds = [f"{args.seed} {rank} {life} {number}" for number in range(THREADS)]
    threads = [threading.Thread(target=churn, args=(seed, args.workers, stop)) for seed in seeds]
    if rank == args.workers - 1:
        items = rpc.Queue[Any](4)
        rpc.service("queues", rank, list, ([items],))
        rpc.service("latests", rank, list, ([rpc.Latest[Any](), rpc.Latest[Any](publishers=2)],))
        threads.append(threading.Thread(target=consume, args=(items, stop)))
    else:
        threads.append(threading.Thread(target=produce, args=(f"{rank} {life}", stop)))
    if rank < 2:
        threads.append(threading.Thread(target=publish, args=(stop, ("first", "second")[rank])))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    rpc.barrier()
    _kept.clear()
    deadline = time.monotonic() + HANG_SECONDS
    while _generators and time.monotonic() < deadline:
        time.sleep(0.01)
    count("stuck generators", len(_generators))
    try:
        rpc.shutdown(check_leaks=True)
    except rpc.RRefLeakError as error:
        count("leaked values", str(error).count("Leaking RRef"))
        print(error, file=sys.stderr)


def used_mib(pid: int) -> float:
    """With its share of the shared memory."""
    return float(psutil.Process(pid).memory_full_info().pss) / (1 << 20)


def soak(args: argparse.Namespace, url: str) -> dict[str, Any]:
    """The last rank is never killed, so that its memory can be watched."""
    context = multiprocessing.get_context("fork")
    rng = random.Random(args.seed)
    rows = [context.RawArray("q", len(COUNTS)) for _ in range(args.workers)]
    stop = context.RawValue("b")
    kills = 0
    memory = []

    def start(rank: int) -> Any:
        process = context.Process(target=work, args=(rank, kills, args, url, rows[rank], stop), daemon=True)
        process.start()
        return process

    processes = [start(rank) for rank in range(args.workers)]
    end = time.monotonic() + args.seconds
    while True:
        time.sleep(rng.uniform(0.05, 2 * args.kill_every))
        memory.append(used_mib(processes[-1].pid))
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
    parts = [memory[number * fifth :][:fifth] or memory for number in range(5)]
    return report | {f"MiB in fifth {number}": round(statistics.median(part)) for number, part in enumerate(parts, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--backend", choices=("tensorpipe", "direct"), default="tensorpipe")
    parser.add_argument("--carrier", choices=("auto", "tensorpipe"))
    parser.add_argument("--workers", type=int, choices=range(3, 65), default=4, metavar="N")
    parser.add_argument("--kill-every", type=float, default=2, metavar="SECONDS", help="on average (default: 2)")
    parser.add_argument("--hosts", type=int, default=1, help="spread the workers over network namespaces (as root)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["TP_SOCKET_IFNAME"] = netns.INTERFACE if args.hosts > 1 else "lo"
    hosts = netns.switched([10_000] * args.hosts) if args.hosts > 1 else contextlib.nullcontext()
    with hosts as args.namespaces, tempfile.TemporaryDirectory() as folder:
        report = soak(args, f"file://{folder}/store")  # A file store outlives rank 0, so that it can return too.
    for name, value in report.items():
        print(f"{name:20} {value:>12,}")
    return int(any(report[name] for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
