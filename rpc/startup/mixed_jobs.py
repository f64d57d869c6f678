"""Finds the ranks of a starting job that run torch's own RPC, by the keys that they leave in the store."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from time import monotonic

from farcall.rpc import timing

from .store import OpenStore

# torch has a prefix for each `init_rpc` of a process. Under it are gloo's addresses, or in an elastic job the names.
_KEY = re.compile(r"rpc_prefix_(\d+)/+(?:\d+|names)/+(\d+)$")
ADVICE = "All ranks must use farcall: start each with `farcall run`, or import `rpc` from farcall in each."


def ranks_on_torch(keys: Iterable[str], own_rank: int) -> set[int]:
    """A job that has this worker's own rank in it is an earlier one."""
    jobs: dict[str, set[int]] = defaultdict(set)
    for found in filter(None, map(_KEY.search, keys)):
        jobs[found[1]].add(int(found[2]))
    return {rank for ranks in jobs.values() if own_rank not in ranks for rank in ranks}


class MixedJobDetector:
    """For a worker that waits for the other ranks."""

    def __init__(self, opened: OpenStore, own_rank: int, missing_ranks: Callable[[], list[int]]) -> None:
        self._opened = opened
        self._own_rank = own_rank
        self._missing_ranks = missing_ranks
        self._next_poll = monotonic() + timing.LOOK_FOR_TORCH
        self._report_by = timing.NEVER
        self._has_polled = False

    def poll(self) -> list[int]:
        """The ranks that run torch's RPC, once all the missing ones do, or the rest have had time to show."""
        now = monotonic()
        if now < self._next_poll:
            return []
        self._next_poll = now + timing.LOOK_FOR_TORCH
        if not self._has_polled and 0 in self._missing_ranks():
            self._opened.report_in()  # If rank 0 runs torch's RPC, it leaves no key until all ranks have connected.
        self._has_polled = True
        found = ranks_on_torch(self._opened.store.list_keys(), self._own_rank)
        if not found:
            return []
        missing = self._missing_ranks()
        found.intersection_update(missing)
        if found:
            self._report_by = min(self._report_by, now + timing.MORE_ON_TORCH)
        return sorted(found) if len(found) == len(missing) or now >= self._report_by else []
