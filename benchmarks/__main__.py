"""Run the same code on torch RPC, farcall's two backends, portal and a plain-Python floor.

For a quick figure: python -m benchmarks --rows noop,1mib --impls torch,direct --rounds 1
"""

import argparse
import contextlib
import dataclasses
import gc
import importlib.util
import json
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart, job, netns, report, training
from benchmarks.links import IMPLS, RPCS, TUNINGS
from benchmarks.measure import Series
from benchmarks.rows import GROUPS, ROWS, Row


def parse() -> tuple[argparse.Namespace, list[Row], list[str]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    row_names = [*GROUPS["all"], *GROUPS]
    parser.add_argument("--rows", nargs="+", default=["all"], help=f"rows or groups: {', '.join(row_names)}")
    parser.add_argument("--impls", nargs="+", help=f"{', '.join(IMPLS)} (default: all that are installed)")
    parser.add_argument("--rounds", type=int, default=3, help="default 3; the slowest rows run once")
    parser.add_argument("--seconds", type=float, default=0.4, help="to time a call row in each round (default 0.4)")
    parser.add_argument("--timeout", type=float, default=180, help="seconds until a job counts as hung (default 180)")
    parser.add_argument("--netns", action="store_true", help="put the server in another network namespace (as root)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: the rows that can use a GPU")
    parser.add_argument("--transports", nargs="+", help="TensorPipe's transports for `carrier` (default: uv)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="draw the speed-ups over torch here")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")

    def choose(words: list[str], known: list[str]) -> list[str]:
        names = list(dict.fromkeys(",".join(words).lower().split(",")))
        unknown = [name for name in names if name not in known]
        if unknown:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
        return names

    wanted = {name for word in choose(args.rows, row_names) for name in GROUPS.get(word, [word])}
    rows = [row for row in ROWS if row.name in wanted]
    installed = [impl for impl in IMPLS if impl != "portal" or importlib.util.find_spec("portal")]
    impls = choose(args.impls or installed, installed)
    if not (args.impls or args.netns or args.device == "cuda"):  # It would run the same code as the default.
        impls.remove("trusting")
    if args.netns:  # The others would read the peer's memory, which real hosts cannot.
        impls = [impl for impl in impls if impl not in TUNINGS or impl == "torch-uv-basic"]
    if args.device == "cuda":
        rows = [row for row in rows if row.cuda]
        impls = [impl for impl in impls if impl in RPCS and impl not in TUNINGS]
    if not any(impl in row.impls for row in rows for impl in impls):
        parser.error("none of these rows runs on these implementations and this device")
    return args, rows, impls


def schedule(rows: list[Row], impls: list[str], rounds: int) -> Iterator[tuple[int, str, list[Row]]]:
    """The implementations take turns at each job, and a different one goes first each round, to cancel drift."""
    jobs = [[row for row in rows if not row.alone], *([row] for row in rows if row.alone)]
    for index in range(rounds):
        first = index % len(impls)
        for rows_of_job in jobs:
            for impl in impls[first:] + impls[:first]:
                due = [row for row in rows_of_job if impl in row.impls and not (index and impl in row.slow)]
                if due:
                    yield index, impl, due


def main() -> int:
    args, rows, impls = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that processes and namespaces are cleaned up.
    training.preload([row.name for row in rows])
    gc.freeze()  # Or a child's first full collection copies every inherited page, in the middle of some row.

    results: list[tuple[str, Series]] = []
    failures: list[str] = []
    with netns.pair() if args.netns else contextlib.nullcontext() as namespaces:
        settings = job.Settings(args.seconds, args.timeout, args.device, args.transports, namespaces)
        for index, impl, due in schedule(rows, impls, args.rounds):
            label = f"{impl}: {' '.join(row.name for row in due)}"
            start = time.monotonic()
            if label in failures:
                continue
            try:
                results += [(impl, series) for series in job.run(impl, due, settings)]
                print(f"round {index + 1}/{args.rounds} {label} ({time.monotonic() - start:.1f} s)", file=sys.stderr)
            except job.JobError as error:
                failures.append(label)
                print(f"FAILED {label}: {error}", file=sys.stderr)

    results.sort(key=lambda result: [row.name for row in ROWS].index(result[1].row))
    lines = report.summarize(results)
    machine = report.machine()
    where = "two network namespaces" if args.netns else "one host"
    caption = "{}, {cores} cores of {processor}, {}, Python {python}, torch {torch}".format(
        where, args.device, **machine
    )
    print("", caption, *report.tables(lines), sep="\n\n")
    for label in failures:
        print(f"FAILED {label}")
    if args.json:
        document = {
            "machine": machine,
            "settings": {key: vars(args)[key] for key in ("rounds", "seconds", "netns", "device", "transports")},
            "rows": [dataclasses.asdict(line) for line in lines],
            "failures": failures,
        }
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    if args.chart:
        chart.draw(lines, args.chart, caption)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
