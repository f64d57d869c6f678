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

from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc import api, calling, timing
from farcall.rpc.codec import failures
from farcall.rpc.codec.watching import receivers
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import names_in_main
from farcall.rpc.core.shutdown_phases import CALLED
from farcall.rpc.core.status import Status
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.options import to_seconds
from farcall.rpc.runtime.waits import Notifier, state_lock
from farcall.rpc.startup.launch import Launch
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import ChildTask
from farcall.rpc.supervision.supervisor import SupervisedWorker, Supervisor, check_not_importing, check_restarts
from farcall.rpc.worker_info import WorkerInfo, check_name

from .local_job import LocalJob, checked_names, local_job
from .serving_worker import serve

log = logging.getLogger("farcall")

# The program's orders, which only ever advance. _OVERDUE ends the workers that are still at work, and _ENDED ends all.
_RUNNING, _FINISHING, _OVERDUE, _ENDED = range(4)


class _SupervisorThread:
    """The thread that supervises the workers, while the program's own does as it likes."""

    def __init__(self, job: LocalJob, ranks: dict[str, int], task: ChildTask, max_restarts: int) -> None:
        size = len(ranks) + 1
        workers = job.workers(ranks, size)
        self._supervisor = Supervisor(workers, size, task, max_restarts, job.location, self._is_wanted_back)
        self._order = _RUNNING
        self._has_started = False
        self._has_ended = False
        self._pid = os.getpid()
        self._failure: BaseException | None = None  # Why the job cannot start.
        self._changed = Notifier("the workers")
        self._thread = threading.Thread(target=self._run, name="farcall-supervisor", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._supervisor.close()
            raise

    def _is_wanted_back(self, worker: SupervisedWorker) -> bool:
        """An exception in the first start is the program's mistake, and would only come again."""
        has_raised = worker.incarnation is not None and worker.incarnation.error is not None
        return self._order == _RUNNING and (self._has_started or not has_raised)

    def _run(self) -> None:
        supervisor = self._supervisor
        told = False
        try:
            while self._order < _OVERDUE and supervisor.running():
                if self._order == _FINISHING and not told:
                    told = True
                    self._finish()
                for worker in supervisor.step():
                    self._on_end(worker)
                self._changed.notify()
            if self._order != _ENDED:
                supervisor.terminate_the_busy()
                supervisor.let_exit(is_called_off=lambda: self._order == _ENDED)
        except BaseException as error:
            self._failure = self._failure or error
            if self._has_started:
                log.exception("The workers could not be supervised, and are ended.")
        finally:
            self._close()

    def _close(self) -> None:
        try:
            self._supervisor.close()
        finally:
            self._has_ended = True
            self._changed.notify()

    def _finish(self) -> None:
        for worker in self._supervisor.running():
            if worker.incarnation is not None and worker.stage >= child.JOINED:
                worker.incarnation.tell()
            else:
                if worker.incarnation is not None:
                    worker.incarnation.kill("the job is over")
                self._supervisor.give_up(worker)

    def _on_end(self, worker: SupervisedWorker) -> None:
        if worker.error is None:
            return
        if self._has_started:
            log.warning("%r is not started again. %s", worker.name, failures.summary(worker.error))
            if worker.incarnation is not None:
                worker.incarnation.let_exit()
        elif self._failure is None or worker.has_died:
            self._failure = worker.error

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def wait_until_ready(self, deadline: float) -> None:
        def unready() -> list[str]:
            return [each.name for each in self._supervisor.running() if each.stage < child.READY]

        while not self._changed.wait_until(
            lambda: self._failure or not unready(), min(deadline, monotonic() + timing.PROGRESS_REPORT)
        ):
            waiting = f"for on_start to return on {', '.join(map(repr, unready()))}. Run a long loop on a thread"
            if monotonic() >= deadline:
                raise RpcTimeoutError(f"start_workers ran past init_timeout, waiting {waiting}.")
            log.warning("start_workers is waiting %s.", waiting)
        self._has_started = True
        self.check()

    def _give(self, order: int) -> None:
        with CriticalSection(state_lock):
            self._order = max(self._order, order)
        self._supervisor.wake()

    def finish(self) -> None:
        """Have the workers call `shutdown`."""
        self._give(_FINISHING)

    def wait_for_exits(self) -> None:
        if self._order == _FINISHING and os.getpid() == self._pid:
            self._changed.wait_until(lambda: self._has_ended, monotonic() + timing.SPAWN_EXIT)
            self._stop(_OVERDUE)

    def end(self) -> None:
        if os.getpid() == self._pid:  # A forked child must leave the workers alone.
            self._stop(_ENDED)

    def _stop(self, order: int) -> None:
        self._give(order)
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
        task = ChildTask(serve, (None, on_start), job.backend.name, job.options)
        deadline = timing.deadline_in(to_seconds(job.options.init_timeout, "init_timeout"))
        with contextlib.ExitStack() as cleanup:
            with Deferred():
                supervising = _SupervisorThread(job, ranks, task, max_restarts)
                atexit.register(supervising.end)  # multiprocessing would wait for ever if the block were never left.
                cleanup.callback(atexit.unregister, supervising.end)
                cleanup.callback(supervising.end)
                launch = Launch(is_launcher=True, check=supervising.check)
                api._join(name, job.backend, 0, len(ranks) + 1, job.options, launch)
                agent = current.agent()
                agent.shutdown_phases.at(CALLED, supervising.finish)
                cleanup.callback(_abort_unless_shut_down, agent.status, supervising)
            supervising.wait_until_ready(deadline)
            if chosen:
                _learn_workers_names(chosen[0])
            yield [WorkerInfo(*each) for each in ranks.items()]
            if current.installed is agent:
                api.shutdown()
            supervising.wait_for_exits()
