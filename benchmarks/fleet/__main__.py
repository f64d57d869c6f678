"""A `Latest` over links that `tc` limits, against torch RPC and gloo. It needs root and iproute2."""

import argparse
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks import netns
from benchmarks.fleet import workers
from benchmarks.fleet.hosts import Host, started

MIB = 1 << 20


def deliver(hosts: Sequence[Host], with_failures_after: float = 0) -> tuple[float, int, int]:
    """Publish and check one version. Returns the seconds, the bytes from the publisher, and the most on any link."""
    publisher, *readers = hosts
    before = [(netns.bytes_sent(each.pid), netns.bytes_received(each.pid)) for each in hosts]
    for reader in readers:
        reader.start(workers.get)
    began = publisher.run(workers.publish)
    if with_failures_after:
        time.sleep(with_failures_after)
        readers.pop().kill()
        os.kill(readers.pop().pid, signal.SIGSTOP)
    seconds = max(each.result() for each in readers) - began
    traffic = [
        (netns.bytes_sent(each.pid) - sent, netns.bytes_received(each.pid) - received)
        for each, (sent, received) in zip([publisher, *readers], before, strict=False)
    ]
    if len({each.run(workers.checksum) for each in (publisher, *readers)}) > 1:
        raise SystemExit("A host got other bytes than were published.")
    return seconds, traffic[0][0], max(map(max, traffic))


def by_latest(args: argparse.Namespace, count: int, with_failures_after: float = 0) -> tuple[float, int]:
    with started([args.mbit] * (count + 1), workers.join_farcall) as hosts:
        hosts[0].run(workers.make_weights, args.mib * MIB)
        hosts[0].run(workers.new_latest)
        return deliver(hosts, with_failures_after)[:2]


def by_torch(args: argparse.Namespace, count: int) -> tuple[float, int]:
    with started([args.mbit] * (count + 1), workers.join_torch) as hosts:
        hosts[0].run(workers.make_weights, args.mib * MIB)
        return hosts[0].run(workers.push_by_torch, len(hosts)), netns.bytes_sent(hosts[0].pid)


def by_gloo(args: argparse.Namespace, count: int) -> tuple[float, int]:
    with started([args.mbit] * (count + 1), workers.join_gloo) as hosts:
        for host in hosts:
            host.run(workers.make_weights, args.mib * MIB)
        for host in hosts:
            host.start(workers.broadcast)
        times = [host.result() for host in hosts]
        return max(ended for _, ended in times) - times[0][0], netns.bytes_sent(hosts[0].pid)


def spread(args: argparse.Namespace) -> None:
    ways = {"Latest": by_latest, "torch RPC": by_torch, "gloo": by_gloo}
    for name in args.ways:
        rounds = [(ways[name](args, 1), ways[name](args, args.hosts)) for _ in range(args.rounds)]
        to_one = median(one[0] for one, _ in rounds)
        to_all = median(many[0] for _, many in rounds)
        copies = max(many[1] for _, many in rounds) / (args.mib * MIB)
        print(
            f"{name}: {to_one:.2f} s to one host, {to_all:.2f} s to {args.hosts} ({to_all / to_one:.2f} times)", end=""
        )
        print(f", {copies:.2f} copies from the publisher")


def failures(args: argparse.Namespace) -> None:
    usual = by_latest(args, args.hosts)[0]
    times = [by_latest(args, args.hosts, usual * (each + 1) / (args.rounds + 1))[0] for each in range(args.rounds)]
    print(f"One host killed and one stopped: at most {max(times):.2f} s, against {usual:.2f} s")


def changes(args: argparse.Namespace) -> None:
    with started([args.mbit] * (args.hosts + 1), workers.join_farcall) as hosts:
        hosts[0].run(workers.make_weights, args.mib * MIB)
        hosts[0].run(workers.new_latest)
        deliver(hosts)
        results = []
        for _ in range(args.rounds):
            hosts[0].run(workers.change_weights, 0.02)
            results.append(deliver(hosts))
    share = max(busiest for _, _, busiest in results) / (args.mib * MIB)
    print(f"2% changed: {median(each[0] for each in results):.2f} s, {share:.1%} of the bytes on the busiest link")


def all_changed(args: argparse.Namespace) -> None:
    """The first version of a `Latest` has nothing to be compared with."""
    for count in (1, args.hosts):
        firsts = []
        seconds = []
        with started([args.mbit] * (count + 1), workers.join_farcall) as hosts:
            for _ in range(args.rounds):
                hosts[0].run(workers.new_latest)
                for times in (firsts, seconds):
                    hosts[0].run(workers.make_weights, args.mib * MIB)
                    times.append(deliver(hosts)[0])
        print(f"All changed, to {count}: {median(seconds):.2f} s, against {median(firsts):.2f} s with no search")


def into(args: argparse.Namespace) -> None:
    with started([10_000] * 2, workers.join_farcall) as hosts:
        hosts[0].run(workers.make_weights, args.mib * MIB)
        hosts[0].run(workers.new_latest)
        deliver(hosts)
        for name, host in zip(("the publisher's host", "another"), hosts, strict=True):
            ours, local = map(median, host.run(workers.time_loading, 21))
            print(f"get(into=) on {name}: {ours * 1e3:.1f} ms, {ours / local:.2f} times load_state_dict")


def memory(args: argparse.Namespace) -> None:
    """Three readers on a host that needs many times as long for a version as the publisher does."""
    size = args.memory_mib * MIB
    with started([args.memory_mib * 8 / 15] * 2, workers.join_farcall, readers_each=3) as (publisher, *readers):
        publisher.run(workers.make_overlapping_weights, size)
        publisher.run(workers.new_latest)
        for reader in readers:
            reader.start(workers.get_and_drop, 3)
        peaks = [0, 0]
        published = 0
        while not all(each.is_done() for each in readers):
            publisher.run(workers.make_overlapping_weights, size)
            publisher.start(workers.publish)
            while not publisher.is_done():
                now = [publisher.shared_bytes(), sum(each.shared_bytes() for each in readers)]
                peaks = list(map(max, peaks, now))
                time.sleep(0.02)
            publisher.result()
            published += 1
        last = min(each.result() for each in readers)
    print(
        f"Memory, in versions: {peaks[0] / size:.2f} on the publisher, {peaks[1] / size:.2f} on the slow host", end=""
    )
    print(f", whose third version was number {last} of {published}")


def checkpoints(args: argparse.Namespace) -> None:
    with started([10_000] * 2, workers.join_farcall) as hosts:
        hosts[0].run(workers.new_latest)
        for path in args.checkpoints:
            hosts[0].run(workers.load_weights, path)
            print(f"{path}: {deliver(hosts)[2] / Path(path).stat().st_size:.1%} of the bytes")


def main() -> None:
    rows = {each.__name__: each for each in (spread, failures, changes, all_changed, into, memory)}
    ways = ["Latest", "torch RPC", "gloo"]
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="for the row `spread`")
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--mib", type=int, default=64, help="the size of the weights")
    parser.add_argument("--mbit", type=float, default=100, help="the rate of each link")
    parser.add_argument("--memory-mib", type=int, default=4096, help="the size for `memory`, which needs 5 times that")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoints", nargs="+", metavar="FILE", help="publish these saved state_dicts instead")
    args = parser.parse_args()
    for row in [checkpoints] if args.checkpoints else [rows[name] for name in args.rows]:
        row(args)


if __name__ == "__main__":
    main()
