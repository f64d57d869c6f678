"""What the commands conclude from a result of `inspect_job`."""

from __future__ import annotations

from typing import Any

View = dict[str, Any]


def reports(job: View) -> list[View]:
    return [worker["report"] for worker in job["workers"] if "report" in worker]


def has_left(job: View, worker: View) -> bool:
    """In an elastic job that is no fault."""
    return bool(worker.get("gone")) and not job["world_size"]


def is_healthy(job: View) -> bool:
    states = [service["state"] for report in reports(job) for service in report.get("services", ())]
    if any(state.startswith(("failed", "lost")) for state in states):
        return False
    return bool(reports(job)) and all("report" in each or has_left(job, each) for each in job["workers"])


def absence(worker: View) -> str:
    restarts = f", after {worker['restarts']} restarts" if worker["restarts"] else ""
    return f"gone: it died or left{restarts}" if worker["gone"] else str(worker["error"])


def address_of(worker: View) -> str:
    return f"[{worker['host']}]:{worker['port']}" if ":" in worker["host"] else f"{worker['host']}:{worker['port']}"


def headline(job: View) -> str:
    kind = f"job of {job['world_size']}" if job["world_size"] else "elastic job"
    state = f"{len(reports(job))} answering" if job["started"] else f"starting, {len(job['workers'])} have arrived"
    return f"{job['backend']} {kind} at {job['address']}, {state}"
