"""How much more memory this process may use. Linux grants more than it has, and kills whoever then touches it."""

from __future__ import annotations

import contextlib
import math
import mmap
import resource
from pathlib import Path

from farcall.backends import cgroups

# For each version of cgroups: the files of the limit and the usage, and the prefix in `memory.stat`.
_UNIFIED = ("memory.max", "memory.current", "")
_LEGACY = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _numbers(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def available_bytes(root: Path = Path("/")) -> float:
    """Under the host's and the container's limits. It errs on the high side, and is infinite where nothing is known."""
    least = math.inf
    swap = 0
    with contextlib.suppress(OSError, KeyError, ValueError):
        host = _numbers(root / "proc/meminfo")
        swap = host["SwapFree"] << 10
        least = host["MemAvailable"] << 10
        for group in cgroups.groups("memory", root):
            least = min(least, _left_in(group.folder, *(_LEGACY if group.is_legacy else _UNIFIED)))
    return least + swap


def address_space_left() -> float:
    """Under `ulimit -v` and `-d`. It is computed, since a trial mapping could make another thread's allocation fail."""
    return min(_left_under(resource.RLIMIT_AS, statm_field=0), _left_under(resource.RLIMIT_DATA, statm_field=5))


def _left_under(kind: int, statm_field: int) -> float:
    limit, _ = resource.getrlimit(kind)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    try:
        return limit - int(Path("/proc/self/statm").read_bytes().split()[statm_field]) * mmap.PAGESIZE
    except MemoryError:
        return 0
    except OSError:
        return math.inf


def _left_in(group: Path, limit: str, usage: str, prefix: str) -> float:
    try:
        left = int((group / limit).read_text()) - int((group / usage).read_text())
        counts = _numbers(group / "memory.stat")
        return left + counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]  # Linux can drop these pages.
    except (OSError, KeyError, ValueError):  # It has no limit, or a container hides it.
        return math.inf
