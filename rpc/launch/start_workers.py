"""`start_workers`: this process, and workers that serve it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

from farcall.rpc import api, timing
from farcall.rpc.codec import failures
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import CALLED
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.options import to_seconds
from farcall.rpc.runtime.waits import Notifier
from farcall.rpc.startup.launch import Launch
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import Task
from farcall.rpc.supervision.supervisor import Supervisor, Worker, check_not_importing, checked_restarts
from farcall.rpc.worker_info import WorkerInfo, check_name

from .local_job import checked_names, local_job
from .serving_worker import serve

log = logging.getLogger("farcall")

# The program's orders. With _OVERDUE the workers that are still at work are ended, and with _ENDED all are.
_RUNNING, _FINISHING, _OVERDUE, _ENDED = range(4)


class _Crew:
    """The thread that supervises the workers, while the program's own does as it likes."""

    def __init__(self, new_supervisor: Callable[[Callable[[Worker], bool]], Supervisor]) -> None:
        self._supervisor = new_supervisor(self._is_wanted_back)
        self._order, self._has_started, self._pid = _RUNNING, False, os.getpid()
        self._failure: BaseException | None = None  # Why the job cannot start.
        self._changed = Notifier("the workers")
        self._thread = threading.Thread(target=self._run, name="farcall-supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _is_wanted_back(self, worker: Worker) -> bool:
        """An exception in the first start is the program's mistake, and would only come again."""
        has_raised = worker.life is not None and worker.life.error is not None
        return self._order == _RUNNING and (self._has_started or not has_raised)

    def _run(self) -> None:
        supervisor, told = self._supervisor, False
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
            supervisor.close()
            self._changed.notify()

    def _finish(self) -> None:
        for worker in self._supervisor.running():
            if worker.life is not None and worker.stage >= child.JOINED:
                worker.life.tell()
            else:
                if worker.life is not None:
                    worker.life.kill("the job is over")
                self._supervisor.give_up(worker)

    def _on_end(self, worker: Worker) -> None:
        if worker.error is None:
            return
        if self._has_started:
            log.warning("%r is not started again. %s", worker.name, failures.summary(worker.error))
            if worker.life is not None:
                worker.life.let_exit()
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
        self._order = max(self._order, order)
        self._supervisor.wake()

    def finish(self) -> None:
        """Have the workers call `shutdown`."""
        self._give(_FINISHING)

    def wait_for_exits(self) -> None:
        if self._order == _FINISHING:
            self._thread.join(timing.SPAWN_EXIT)
            self._give(_OVERDUE)
            self._thread.join()

    def end(self) -> None:
        if os.getpid() != self._pid:
            return
        self._give(_ENDED)
        if self._thread.ident is not None:
            self._thread.join()
        else:
            self._supervisor.close()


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

    `on_start()` runs in each life of each of those, before it serves calls. One that dies is started again, up to
    `max_restarts` times. Other keywords go to `init_rpc`. An exception in the block ends the workers at once.
    """
    check_not_importing()
    check_name(name)
    if name in (chosen := checked_names(names, "a different name for each worker, such as ['a', 'b']")):
        raise ValueError(f"{name!r} is this process's name, and is among `names` too. Pass another `name`.")
    if on_start is not None and not callable(on_start):
        raise TypeError(f"`on_start` is a function with no arguments, not {on_start!r}.")
    checked_restarts(max_restarts)
    if current.installed is not None:
        raise RpcError("RPC is already initialized. Call rpc.shutdown() before start_workers.")
    with local_job(options.pop("backend", None), options.pop("rpc_backend_options", None), options) as job:
        size, ranks = len(chosen) + 1, {each: rank for rank, each in enumerate(chosen, 1)}
        task = Task(serve, (None, on_start), job.backend.name, job.options)
        deadline = monotonic() + (to_seconds(job.options.init_timeout, "init_timeout") or timing.NEVER)
        crew = _Crew(functools.partial(Supervisor, job.workers(ranks, size), size, task, max_restarts, job.location))
        agent = None
        try:
            atexit.register(crew.end)  # multiprocessing would wait for the workers of a block that is never left.
            crew.start()
            api._join(name, job.backend, 0, size, job.options, Launch(is_launcher=True, check=crew.check))
            agent = current.agent()
            agent.shutdown_phases.at(CALLED, crew.finish)
            crew.wait_until_ready(deadline)
            yield [WorkerInfo(*each) for each in ranks.items()]
            if current.installed is agent:
                api.shutdown()
            crew.wait_for_exits()
        finally:
            try:
                if agent is not None and current.installed is agent:
                    agent.control.is_out = True  # The deaths that follow are no news.
                    crew.end()
                    api.shutdown(graceful=False)
            finally:
                crew.end()
                atexit.unregister(crew.end)
