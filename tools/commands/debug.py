"""`farcall debug`: attaches to a worker that has stopped at `breakpoint()`."""

from __future__ import annotations

from farcall import _debug_prompt
from farcall._local_jobs import UNREACHABLE, WorkerAddress

from .jobs import JobAccess, NoJobError, inspect_all


def attach(jobs: list[JobAccess], name: str | None, timeout: float) -> None:
    """To the first worker that has stopped, or the one with this name."""
    stopped = [
        (job, WorkerAddress(*worker["contact"]))
        for job, view in inspect_all(jobs, "debug").items()
        for worker in view["workers"]
        if worker.get("report", {}).get("is_stopped")
    ]
    chosen = [(job, worker) for job, worker in stopped if name in (None, worker.name)]
    if not chosen:
        others = f" These have: {', '.join(repr(worker.name) for _, worker in stopped)}." if stopped else ""
        raise NoJobError(f"No worker{'' if name is None else f' named {name!r}'} has stopped at a breakpoint.{others}")
    job, worker = chosen[0]
    try:
        _debug_prompt.attach(worker, job.secret, timeout)
    except EOFError:
        print(f"\nDetached. {worker.name!r} is still stopped.")
    except (ConnectionRefusedError, ConnectionResetError):  # It has run on, to the end of its job.
        return
    except UNREACHABLE as error:
        raise NoJobError(f"{worker.name!r} does not answer any more ({error}).") from None
