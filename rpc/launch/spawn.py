"""Runs a job on this machine, one process a rank."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import RpcError, WorkerLostError
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.runtime.exits import EndingForkedChild
from farcall.rpc.startup import store
from farcall.rpc.startup.backend_registry import BackendType
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import Child, ChildTask
from farcall.rpc.supervision.supervisor import SupervisedWorker, Supervisor, check_not_importing, check_restarts

from .local_job import checked_names, local_job

log = logging.getLogger("farcall")


def _run_rank(me: Child, task: ChildTask, fn: Callable[..., Any], args: Sequence[Any], ports: list[int]) -> Any:
    if me.assignment.rank == 0:
        for port in ports:
            store.stand_in_for(port)
    me.join(task)
    result = None
    try:
        with EndingForkedChild():  # It must not report in the rank's place.
            returned = fn(me.assignment.rank, *args)
            result = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
    except SystemExit as error:
        if error.code:
            raise RpcError(f"{me.assignment.name!r} called sys.exit({error.code!r}).") from error
    me.tell(child.DONE)
    me.may_shut_down(timeout=None)  # The job must not end while the parent may still restart a rank.
    return result


class _Ranks:
    def __init__(self, workers: list[SupervisedWorker], carry_on: bool) -> None:
        self._workers = workers
        self._carry_on = carry_on
        self._is_failing = False
        self._released: set[object] = set()  # The incarnations that have been told that they may shut down.

    def is_wanted_back(self, rank: SupervisedWorker) -> bool:
        """A `fn` that returned just as this rank died counts as unfinished, since the death may have ended it."""
        is_unfinished = any(not each.is_over and each.incarnation not in self._released for each in self._workers)
        return rank.incarnation is not None and bool(rank.incarnation.death) and is_unfinished and not self._is_failing

    def supervise(self, supervisor: Supervisor) -> None:
        try:
            while supervisor.running():
                for rank in supervisor.step():
                    self._on_end(rank, supervisor)
                for rank in supervisor.running():
                    if (
                        rank.incarnation is not None
                        and rank.stage == child.DONE
                        and rank.incarnation not in self._released
                    ):
                        self._released.add(rank.incarnation)
                        rank.incarnation.tell()
        except Exception:
            supervisor.terminate_the_busy()
            supervisor.let_exit()
            raise
        supervisor.let_exit()

    def _on_end(self, rank: SupervisedWorker, supervisor: Supervisor) -> None:
        if rank.error is None:
            return
        if not (self._carry_on and rank.furthest >= child.JOINED):  # Without it, the others would never start.
            self._is_failing = True
            raise self._cause(rank.error, supervisor)
        log.warning("%r failed, and the other ranks go on. %s", rank.name, failures.summary(rank.error))
        if rank.incarnation is not None:
            rank.incarnation.let_exit()

    def _cause(self, error: BaseException, supervisor: Supervisor) -> BaseException:
        """News of a death can arrive after the errors that it caused."""
        if not isinstance(error, WorkerLostError):
            return error
        time.sleep(timing.SPAWN_POLL)
        supervisor.listen(0)
        return next((each.error for each in self._workers if each.has_died and each.error), error)


def spawn(
    fn: Callable[..., Any],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    names: Iterable[str] | None = None,
    on_failure: Literal["raise", "continue"] = "raise",
    max_restarts: int = 0,
    backend: BackendType | str | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
    **options: Any,
) -> list[Any]:
    """Run `fn(rank, *args)` in `world_size` new processes, between `init_rpc` and `shutdown`. Returns their results.

    The workers are "worker0", "worker1" and so on, or `names`. Other keywords go to `init_rpc`. While any `fn` has yet
    to return, a rank that dies is started again, up to `max_restarts` times. If a rank fails, the rest are stopped and
    its error is raised. With `on_failure="continue"` they go on, and the error is its result.
    """
    check_not_importing()
    if not callable(fn) or not isinstance(args, tuple | list):
        raise TypeError("Write rpc.spawn(function, world_size, args=(x,)), with a function and a tuple of arguments.")
    if on_failure not in ("raise", "continue"):
        raise ValueError(f"`on_failure` is 'raise' or 'continue', not {on_failure!r}.")
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"`world_size` must be a positive integer, not {world_size!r}.")
    names = [f"worker{rank}" for rank in range(world_size)] if names is None else names
    chosen = checked_names(names, f"{world_size} different names, one for each rank", world_size)
    check_restarts(max_restarts)
    with Deferred(), local_job(backend, rpc_backend_options, options) as job:
        task = ChildTask(_run_rank, (fn, args, job.served_ports), job.backend.name, job.options)
        workers = job.workers({name: rank for rank, name in enumerate(chosen)}, world_size)
        ranks = _Ranks(workers, carry_on=on_failure == "continue")
        supervisor = Supervisor(workers, world_size, task, max_restarts, job.location, ranks.is_wanted_back)
        try:
            with Allowed():
                ranks.supervise(supervisor)
        finally:
            supervisor.close(spare_subprocesses=True)
    return [each.result if each.error is None else each.error for each in workers]
