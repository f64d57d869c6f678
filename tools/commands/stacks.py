"""`farcall stacks`: what every thread is doing, and which call waits on which."""

from __future__ import annotations

from collections import Counter, defaultdict

from . import job_view
from .job_view import View

_MOST_CALLS = 200
_MOST_AWAITED = 3
_DEEPEST_INDENT = 20


def _call_tree(reports: list[View]) -> list[str]:
    """Each open call, under the call whose handler made it."""
    calls: dict[str, View] = {}
    for report in reports:
        for call in report["waiting"]:
            calls[call["id"]] = call | {"caller": report["name"], "state": "not seen on the callee"}
    for report in reports:
        for call in report["serving"]:
            calls[call["id"]] = calls.get(call["id"], {}) | call | {"callee": report["name"]}
    made_by: dict[str | None, list[View]] = defaultdict(list)
    for call in sorted(calls.values(), key=lambda each: each["seconds"]):
        made_by[call["made_by"] if call.get("made_by") in calls else None].append(call)
    lines: list[str] = []
    pending = [(0, call) for call in made_by[None]]
    while pending and len(lines) < _MOST_CALLS:
        depth, call = pending.pop()
        lead = "  " * min(depth + 1, _DEEPEST_INDENT) + ("waits on " if depth else "")
        lines.append(
            f"{lead}{call['id']} {call['function']} on {call['callee']}: {call['state']}, {call['seconds']:.1f} s"
        )
        pending += [(depth + 1, each) for each in made_by[call["id"]]]
    if len(calls) > len(lines):
        lines.append(f"  ... and {len(calls) - len(lines)} more")
    return lines


def _roles(report: View) -> dict[int, list[str]]:
    """By thread, the call that it runs and what it waits on."""
    roles: dict[int, list[str]] = defaultdict(list)
    for call in report["serving"]:
        roles[call["thread"]].append(f"runs {call['id']} {call['function']}")
    awaited: dict[int, list[str]] = defaultdict(list)
    for call in report["waiting"]:
        awaited[call["thread"]].append(f"{call['id']} {call['function']} on {call['callee']}")
    for thread in report["threads"]:
        calls = awaited[thread["id"]]
        if len(calls) > _MOST_AWAITED:
            calls[_MOST_AWAITED:] = [f"{len(calls) - _MOST_AWAITED} more"]
        subject = ", ".join(calls) or thread["waits_for"]
        if subject:
            roles[thread["id"]].append(f"waits on {subject}")
    return roles


def _threads(report: View, shown: dict[str, str], shows_all: bool) -> list[str]:
    """`shown` has each stack that was printed earlier, with its thread, and gets those that are printed now."""
    roles = _roles(report)
    alike: Counter[tuple[str, str, str]] = Counter()
    idle = 0
    for thread in sorted(report["threads"], key=lambda each: (each["name"] != "MainThread", not roles[each["id"]])):
        if (
            not shows_all
            and thread["name"].startswith("farcall-")
            and not roles[thread["id"]]
            and not thread["own_stack"]
        ):
            idle += 1
        else:
            stack = "".join(thread["stack" if shows_all else "own_stack"])
            alike[thread["name"], ", ".join([thread["name"], *roles[thread["id"]]]), stack] += 1
    lines = []
    for (name, title, stack), count in alike.items():
        lines.append(f"  Thread {title} ({count} alike)" if count > 1 else f"  Thread {title}")
        if stack in shown and not shows_all:
            lines.append(f"    At the same place as {shown[stack]}")
        elif stack:
            shown[stack] = f"{name} of {report['name']}"
            lines += [f"  {line}" for line in stack.rstrip().split("\n")]
    return [*lines, f"  {idle} idle threads of farcall's"] if idle else lines


def render(job: View, shows_all: bool = False) -> list[str]:
    lines = [job_view.headline(job)]
    shown: dict[str, str] = {}
    for worker in job["workers"]:
        report = worker.get("report")
        if report:
            lines += ["", f"{worker['name']} (rank {worker['rank']}, pid {report['pid']})"]
            lines += _threads(report, shown, shows_all)
        else:
            lines += ["", f"{worker['name']} (rank {worker['rank']}): {job_view.absence(worker)}"]
    return [*lines, "", "Open calls", *(_call_tree(job_view.reports(job)) or ["  none"])]
