"""The time limit of `init_rpc`, and the log lines that say what it is waiting for."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic

from farcall.rpc import timing
from farcall.rpc.errors import RpcTimeoutError

log = logging.getLogger("farcall")


class StartProgress:
    def __init__(self, name: str, init_timeout: float, check_launch: Callable[[], None] | None = None) -> None:
        self._name = name
        self._check_launch = check_launch
        self._next_report = monotonic() + timing.PROGRESS_REPORT
        self.deadline = timing.deadline_in(init_timeout)

    def check(self, describe_awaited: Callable[[], str]) -> None:
        """Each wait of the start calls this regularly. It raises if there is no point in waiting any longer."""
        if self._check_launch is not None:
            self._check_launch()
        if monotonic() >= self.deadline:
            raise self.timeout_error(describe_awaited())
        if monotonic() >= self._next_report:
            log.warning("%r is waiting for %s.", self._name, describe_awaited())
            self._next_report = monotonic() + timing.PROGRESS_REPORT

    def timeout_error(self, awaited: str) -> RpcTimeoutError:
        return RpcTimeoutError(f"init_rpc on {self._name!r} ran past init_timeout, waiting for {awaited}.")
