"""`start_workers`: this process, and workers that serve it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

from farcall.backends.interrupts import Deferred
from farcall.rpc import api, calling, timing
from farcall.rpc.codec import failures
from farcall.rpc.codec.watching import receivers
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import names_in_main
from farcall.rpc.core.shutdown_phases import CALLED
from farcall.rpc.core.status import Status
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.options import to_seconds
from farcall.rpc.runtime.waits import Notifier
from farcall.rpc.startup.launch import Launch
from farcall.rpc.supervision import child, prompts
from farcall.rpc.supervision.child import Assignment, ChildTask
from farcall.rpc.supervision.incarnation import Incarnation
from farcall.rpc.supervision.supervisor import Supervisor, check_not_importing, check_restarts
from farcall.rpc.worker_info import WorkerInfo, check_name

from .local_job import checked_names, local_job
from .serving_worker import serve

log = logging.getLogger("farcall")


class _SupervisorThread:
    """The thread that supervises the workers, while the program's own does as it likes."""

    def __init__(self, assignments: list[Assignment], task: ChildTask, max_restarts: int) -> None:
        self.supervisor = Supervisor(assignments, task, max_restarts, self._is_wanted_back)
        self._has_started = False
        self._has_ended = False
        self._pid = os.getpid()
        self._own_error: BaseException | None = None  # What has ended this thread, if it has failed.
        self._changed = Notifier("the workers")
        self._thread = threading.Thread(target=self._run, name="farcall-supervisor", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self.supervisor.close()
            raise

    def _is_wanted_back(self, worker: Incarnation) -> bool:
        """An exception in the first start is the program's mistake, and would only come again."""
        return self._has_started or bool(worker.death) or worker.error is None

    def _run(self) -> None:
        try:
            while self.supervisor.is_active():
                for worker, error in self.supervisor.step():
                    if self._has_started:
                        log.warning("%r is not started again. %s", worker.name, failures.summary(error))
                        worker.let_exit()
                self._changed.notify()
            self.supervisor.wind_down()
        except BaseException as error:
            self._own_error = error
            if self._has_started:
                log.exception("The workers could not be supervised, and are ended.")
        finally:
            try:
                self.supervisor.close()
            finally:
                self._has_ended = True
                self._changed.notify()

    def check(self) -> None:
        """Raises if the job cannot start. A death goes first, since it may have caused the other errors."""
        for worker in sorted(self.supervisor.workers, key=lambda each: not each.death):
            if worker.is_last and worker.error is not None:
                raise worker.error
        if self._own_error is not None:
            raise self._own_error

    def wait_until_ready(self, deadline: float) -> None:
        def unready() -> list[str]:
            self.check()
            return [each.name for each in self.supervisor.running() if each.stage < child.READY]

        while not self._changed.wait_until(lambda: not unready(), min(deadline, monotonic() + timing.PROGRESS_REPORT)):
            waiting = f"for on_start to return on {', '.join(map(repr, unready()))}. Run a long loop on a thread"
            if monotonic() >= deadline:
                raise RpcTimeoutError(f"start_workers ran past init_timeout, waiting {waiting}.")
            log.warning("start_workers is waiting %s.", waiting)
        self._has_started = True
        self.check()

    def wait_for_exits(self) -> None:
        if self.supervisor.is_finishing and os.getpid() == self._pid:
            self.supervisor.finish(timing.SPAWN_EXIT)
            self._join()

    def end(self) -> None:
        if os.getpid() == self._pid:  # A forked child must leave the workers alone.
            self.supervisor.abort()
            self._join()

    def _join(self) -> None:
        # The wait is not left to `join`, which takes a thread for finished once Ctrl-C has interrupted it.
        self._changed.wait_until(lambda: self._has_ended)
        self._thread.join()


def _abort_unless_shut_down(status: Status, supervising: _SupervisorThread) -> None:
    with Deferred():
        agent = current.installed
        if agent is not None and agent.status is status:
            agent.control.is_out = True  # So that the deaths that follow are not reported.
            try:
                supervising.end()
            finally:
                api.shutdown(graceful=False)


def _learn_workers_names(worker: str) -> None:
    """The workers lack what a script defines under `if __name__ == "__main__"`, so that is watched from the start."""
    with contextlib.suppress(RpcError):  # It has just died. The first fetch from this process tells the same.
        receivers.record(calling.rpc_sync(worker, names_in_main))


@contextlib.contextmanager
def start_workers(
    names: Iterable[str],
    *,
    name: str = "main",
    max_restarts: int = 0,
    on_start: Callable[[], object] | None = None,
    **options: Any,
) -> Iterator[list[WorkerInfo]]:
    """A block in which this process is worker `name` of a job, with a new process on this machine for each of `names`.

    `on_start()` runs in each of those before it serves calls. One that dies is started again, up to `max_restarts`
    times, and runs it again. Other keywords go to `init_rpc`. An exception in the block ends the workers at once.

    Use `on_start` for set-up, and `keep_running` for a worker's main loop. If `on_start` waits over a second for a
    service, a queue or the like, the worker begins to serve calls meanwhile, since it may be waiting for one of them.
    If it is still running when the job ends, it gets a `SystemExit`.
    """
    check_not_importing()
    check_name(name)
    chosen = checked_names(names, "a different name for each worker, such as ['a', 'b']")
    if name in chosen:
        raise ValueError(f"{name!r} is this process's name, and is among `names` too. Pass another `name`.")
    if on_start is not None and not callable(on_start):
        raise TypeError(f"`on_start` is a function with no arguments, not {on_start!r}.")
    check_restarts(max_restarts)
    if current.installed is not None:
        raise RpcError("RPC is already initialized. Call rpc.shutdown() before start_workers.")
    with local_job(options.pop("backend", None), options.pop("rpc_backend_options", None), options) as job:
        ranks = {each: rank for rank, each in enumerate(chosen, 1)}
        task = ChildTask(serve, (on_start,), job.backend.name, job.options)
        deadline = timing.deadline_in(to_seconds(job.options.init_timeout, "init_timeout"))
        with contextlib.ExitStack() as cleanup:
            with Deferred():
                supervising = _SupervisorThread(job.assignments(ranks, len(ranks) + 1), task, max_restarts)
                atexit.register(supervising.end)  # multiprocessing would wait for ever if the block were never left.
                cleanup.callback(atexit.unregister, supervising.end)
                cleanup.callback(supervising.end)
                launch = Launch(
                    is_launcher=True,
                    find_cause=supervising.supervisor.endings.find_cause,
                    on_breakpoint=supervising.supervisor.prompts.show if prompts.has_user() else None,
                    check=supervising.check,
                )
                api._join(name, job.backend, 0, len(ranks) + 1, job.options, launch)
                agent = current.agent()
                agent.shutdown_phases.at(CALLED, supervising.supervisor.finish)
                cleanup.callback(_abort_unless_shut_down, agent.status, supervising)
            supervising.wait_until_ready(deadline)
            if chosen:
                _learn_workers_names(chosen[0])
            yield [WorkerInfo(*each) for each in ranks.items()]
            if current.installed is agent:
                api.shutdown()
            supervising.wait_for_exits()
