"""The limits that a container puts on this process."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple


class ControlGroup(NamedTuple):
    folder: Path
    is_legacy: bool  # Version 1 of cgroups has other names for its files.


def groups(controller: str, root: Path = Path("/")) -> list[ControlGroup]:
    """This process's group, and all above it. A container may hide some of their folders."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                found += [ControlGroup(mount / each, bool(controllers)) for each in (own, *own.parents)]
    return found


def _quota_of(group: ControlGroup) -> float:
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if group.is_legacy else ("cpu.max",)
    try:
        quota, period = map(int, " ".join((group.folder / name).read_text() for name in names).split())
    except (OSError, ValueError):  # It is hidden, or says "max".
        return math.inf
    return quota / period if quota > 0 else math.inf


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float | None:
    """How many cores' worth of time the process may use, if that is less than the cores that it may run on."""
    quota = min(map(_quota_of, groups("cpu", root)), default=math.inf)
    return quota if quota < usable_cores() else None
