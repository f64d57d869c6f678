"""`farcall status`: a job's workers, rates, services, queues, longest calls and largest references."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from operator import itemgetter

from . import job_view
from .job_view import View
from .jobs import JobAccess, inspect_all
from .terminal import size, table

_MOST_LISTED = 10
_COUNTERS = ("calls_made", "calls_served", "errors", "bytes_sent", "bytes_received")


def _counts(report: View) -> dict[tuple[str, str], int]:
    """By peer and counter. They stay apart because a peer's counts go when the peer does."""
    counts: dict[tuple[str, str], int] = {}
    for peer, sides in report["stats"]["peers"].items():
        made = sides["called"].values()
        served = sides["served"].values()
        counts[peer, "calls_made"] = sum(each["calls"] for each in made)
        counts[peer, "calls_served"] = sum(each["calls"] for each in served)
        for name in _COUNTERS[2:]:
            counts[peer, name] = sum(each[name] for each in (*made, *served))
    return counts


def add_rates(job: View, earlier: View, seconds: float) -> None:
    before = {(each["name"], each["pid"]): _counts(each) for each in job_view.reports(earlier)}
    for report in job_view.reports(job):
        old = before.get((report["name"], report["pid"]))
        if old is not None:
            report["rates"] = dict.fromkeys(_COUNTERS, 0.0)
            for (peer, name), count in _counts(report).items():
                report["rates"][name] += max(count - old.get((peer, name), 0), 0) / seconds


def samples(jobs: list[JobAccess], interval: float) -> Iterator[list[View]]:
    """The jobs every `interval` seconds, with rates since the time before."""
    then = time.monotonic()
    earlier = inspect_all(jobs, "status")
    while True:
        time.sleep(max(then + interval - time.monotonic(), 0))
        now = time.monotonic()
        views = inspect_all(jobs, "status")
        for job, view in views.items():
            add_rates(view, earlier[job], now - then)
        yield list(views.values())
        then = now
        earlier = views


def _row(worker: View) -> list[object]:
    report = worker["report"]
    stats = report["stats"]
    rates = report.get("rates")
    shown = ["-"] * len(_COUNTERS)
    if rates:
        shown = [size(rates[name]) if name.startswith("bytes") else f"{rates[name]:,.1f}" for name in _COUNTERS]
    held = f"{stats['references']} ({size(stats['reference_bytes'])})"
    where = [worker["rank"], worker["name"], job_view.address_of(worker), report["pid"]]
    return [*where, *shown, stats["queue_depth"], stats["threads"], held, worker["restarts"]]


def _queue_row(queue: View) -> list[object]:
    depth = f"{queue['depth']} (closed)" if queue["closed"] else queue["depth"]
    return [depth, queue["maxsize"] or "-", queue["blocked_puts"], queue["owner"], queue["source"]]


def _call_row(call: View) -> list[object]:
    return [f"{call['seconds']:.1f}", call["function"], call["callee"], call["id"], call["state"]]


def _value_row(value: View) -> list[object]:
    holders = ", ".join(value["holders"]) or "-"
    return [size(value["tensor_bytes"]), value["type"], value["owner"], holders, value["source"]]


def _largest(items: list[View], key: str) -> list[View]:
    return sorted(items, key=lambda each: -each[key])[:_MOST_LISTED]


def _section(title: str, header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    return ["", title, *table(header.split(","), rows)] if rows else []


def render(job: View) -> list[str]:
    reports = job_view.reports(job)
    lines = [job_view.headline(job), ""]
    if reports:
        header = "RANK WORKER ADDRESS PID MADE/S SERVED/S ERRORS/S OUT/S IN/S QUEUED THREADS REFERENCES RESTARTS"
        lines += table(header.split(), (_row(each) for each in job["workers"] if "report" in each))
    lines += [f"{each['name']}: {job_view.absence(each)}" for each in job["workers"] if "report" not in each]
    services = reports[0]["services"] if reports else []
    queues = _largest([each | {"owner": report["name"]} for report in reports for each in report["queues"]], "depth")
    calls = _largest([each | {"callee": report["name"]} for report in reports for each in report["serving"]], "seconds")
    values = _largest([each for report in reports for each in report["largest_references"]], "tensor_bytes")
    lines += _section("Services", "NAME,ON,STATE", sorted(map(itemgetter("name", "worker", "state"), services)))
    lines += _section("Queues", "DEPTH,MAXSIZE,BLOCKED PUTS,OWNER,MADE AT", [_queue_row(each) for each in queues])
    lines += _section("Longest calls", "SECONDS,FUNCTION,ON,CALL,STATE", [_call_row(each) for each in calls])
    lines += _section("Largest references", "SIZE,TYPE,OWNER,HELD BY,MADE AT", [_value_row(each) for each in values])
    return lines
