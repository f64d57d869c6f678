"""The job behind the `farcall_job` fixture, in which the test's own process is rank 0."""

from __future__ import annotations

import gc

import pytest

from farcall import rpc

from . import worker_protocol as protocol
from .worker_group import WorkerGroup, WorkerHandle
from .worker_process import check_for_leaks


class Job:
    """The test is "worker0". "worker1" and up run in other processes."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._settings = group.settings
        self.init_method = group.init_method
        self.backend = group.settings.backend

    def pid(self, name: str) -> int:
        """The process id of a worker."""
        return self._find(name).pid

    def output(self, name: str) -> str:
        """What the worker has written so far to stdout and stderr."""
        return self._find(name).output()

    def kill(self, name: str) -> None:
        """`kill -9` the worker. Returns once it is dead, which the other workers may not yet know."""
        worker = self._find(name)
        worker.may_die = True
        worker.end()

    def restart(self, name: str) -> None:
        """Kill the worker if it lives, and start another with its name and rank. Returns once that has joined."""
        self.kill(name)
        self._group.admit([self._group.start(name, self._find(name).rank)])

    def add(self, name: str, rank: int) -> None:
        """Start one more worker in an elastic job. Returns once it has joined."""
        self._require_elastic("add")
        self._group.admit([self._group.start(name, rank)])

    def stop(self, name: str) -> None:
        """Have a worker leave an elastic job through `rpc.shutdown()`. Returns once it has."""
        self._require_elastic("stop")
        worker = self._find(name)
        worker.tell(False)  # No check for leaks: the test is not over.
        worker.tell()
        self._group.wait_for(protocol.CLOSED, [worker])
        worker.end()

    def _require_elastic(self, method: str) -> None:
        if not self._settings.elastic:
            raise RuntimeError(f"{method}() needs an elastic job. Use @pytest.mark.farcall(elastic=True).")

    def _find(self, name: str) -> WorkerHandle:
        latest = {each.name: each for each in self._group.workers}
        if name not in latest:
            raise ValueError(f"{name!r} is not one of the other processes, {list(latest)}. 'worker0' is the test.")
        return latest[name]

    def _start(self) -> None:
        workers = [self._group.start(f"worker{rank}", rank) for rank in range(1, self._settings.world_size)]
        self._group.wait_for(protocol.LOADED)
        self._settings.join("worker0", 0, self.init_method)
        self._group.admit(workers)
        gc.freeze()  # The leak check collects several times, and need not walk what is older than the test.

    def _finish(self) -> None:
        check_leaks = self._settings.check_leaks
        try:
            if self._settings.elastic:
                self._group.tell(check_leaks)
                if check_leaks:
                    check_for_leaks()
                self._group.wait_for(protocol.CHECKED)
                self._group.tell()
                self._group.wait_for(protocol.CLOSED)
            rpc.shutdown(check_leaks=check_leaks and not self._settings.elastic)
        except rpc.RRefLeakError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self._group.wait_for(protocol.CLOSED)

    def _close(self) -> None:
        gc.unfreeze()
        rpc.shutdown(graceful=False)
