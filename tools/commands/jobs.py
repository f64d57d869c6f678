"""Reaches the jobs that a command is about. A worker on this host asks the others, which saves importing torch."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from farcall import _local_jobs
from farcall._local_jobs import UNREACHABLE, WorkerAddress

from .job_view import View
from .terminal import plain

_PING = 0.25  # A local worker that takes longer is passed over.
_LOOPBACK = ("localhost", "127.0.0.1")


class NoJobError(Exception):
    pass


def _normalized(address: str) -> str:
    host, colon, port = address.removeprefix("tcp://").rpartition(":")
    return f"{_LOOPBACK[0] if host in _LOOPBACK else host}{colon}{port}"


class JobAccess:
    def __init__(self, address: str, local_workers: list[WorkerAddress], timeout: float) -> None:
        self._address = address
        self._local_workers = local_workers
        self._timeout = timeout
        self.secret = _local_jobs.likely_secret()

    def inspect(self, question: Any) -> View:
        for worker in list(self._local_workers):
            with contextlib.suppress(*UNREACHABLE):
                worker.ask(self.secret, _PING, "ping")
                job: View | None = worker.ask(
                    self.secret, 3 * self._timeout, "job", about=question, seconds=self._timeout
                )
                if job is not None:
                    return job
                break
            self._local_workers.remove(worker)
        return self._inspect_through_store(question)

    def _inspect_through_store(self, question: Any) -> View:
        from farcall import rpc

        job = rpc.hooks.inspect_job(self._address, question, timeout=self._timeout)
        self.secret = rpc._default_key().secret
        return job


def find(address: str | None, timeout: float) -> list[JobAccess]:
    """The job at the address, or with none, all of this user's on this host."""
    jobs = _local_jobs.find_jobs()
    if address is not None:
        local = [worker for workers in jobs for worker in workers if _normalized(worker.store) == _normalized(address)]
        return [JobAccess(address, local, timeout)]
    if not jobs:
        raise NoJobError("This user has no running job on this host. Give the address of one, as HOST:PORT.")
    return [JobAccess(workers[0].store, workers, timeout) for workers in jobs]


def inspect_all(jobs: list[JobAccess], question: str) -> dict[JobAccess, View]:
    """One job that cannot be read must not hide the others. It is named on stderr, and taken off the list."""
    views = {}
    for job in list(jobs):
        try:
            views[job] = job.inspect(question)
        except RuntimeError as error:
            if len(jobs) == 1:
                raise
            print(f"farcall: {plain(error)}", file=sys.stderr)
            jobs.remove(job)
    return views
