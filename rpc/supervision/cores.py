"""Shares this machine's cores among the workers' torch threads, which would otherwise each take them all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from farcall.backends import cgroups

_VARIABLE = "OMP_NUM_THREADS"


def threads_each(workers: int) -> int | None:
    """None leaves it to torch, or to the user's variable."""
    quota = cgroups.cpu_quota()  # torch ignores it.
    if (workers < 2 and quota is None) or os.environ.get(_VARIABLE) or os.environ.get("MKL_NUM_THREADS"):
        return None
    return max(1, int((quota or cgroups.usable_cores()) // workers))


@contextlib.contextmanager
def inheriting(threads: int | None) -> Iterator[None]:
    """For a process that is started in the block. `os.environ` stays as it is.

    A variable is in force before the program's module is imported, so a `torch.set_num_threads` there still wins.
    If two jobs start processes at the same moment, one may get the other's number or torch's default.
    """
    if threads is None:
        yield
        return
    try:
        os.putenv(_VARIABLE, str(threads))
        yield
    finally:
        os.unsetenv(_VARIABLE)
