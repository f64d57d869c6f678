"""Runs a job on this machine, one process a rank."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import RpcError, WorkerLostError
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.startup import store
from farcall.rpc.startup.backend_registry import BackendType
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import Child, ChildTask
from farcall.rpc.supervision.incarnation import Incarnation
from farcall.rpc.supervision.supervisor import Supervisor, check_not_importing, check_restarts

from .local_job import checked_names, local_job

log = logging.getLogger("farcall")


def _run_rank(me: Child, task: ChildTask, fn: Callable[..., Any], args: Sequence[Any], ports: list[int]) -> Any:
    if me.assignment.rank == 0:
        for port in ports:
            store.stand_in_for(port)
    me.join(task)
    result = None
    try:
        result = child.run_to_its_end(fn, me.assignment.rank, *args)
    except SystemExit as error:
        if error.code:
            raise RpcError(f"{me.assignment.name!r} called sys.exit({error.code!r}).") from error
    me.tell(child.DONE)
    me.may_shut_down(timeout=None)  # The job must not end while the parent may still restart a rank.
    return result


def _supervise(supervisor: Supervisor, carry_on: bool) -> BaseException | None:
    """Returns the failure that ends the job, if there is one."""
    while supervisor.is_active():
        for rank, error in supervisor.step():
            if not (carry_on and rank.history.furthest >= child.JOINED):  # Without it, the others would never start.
                return _cause(error, supervisor)
            log.warning("%r failed, and the other ranks go on. %s", rank.name, failures.summary(error))
            rank.let_exit()
        for rank in supervisor.running():
            if rank.stage == child.DONE:
                rank.allow_shutdown()
    return None


def _cause(error: BaseException, supervisor: Supervisor) -> BaseException:
    """News of a death can arrive after the errors that it caused."""
    if not isinstance(error, WorkerLostError):
        return error
    time.sleep(timing.SPAWN_POLL)
    supervisor.listen(0)
    return next((each.error for each in supervisor.workers if each.death and each.error), error)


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

    def is_wanted_back(rank: Incarnation) -> bool:
        """A `fn` that returned just as this rank died counts as unfinished, since the death may have ended it."""
        return bool(rank.death) and not all(each.may_shut_down for each in supervisor.running())

    with Deferred(), local_job(backend, rpc_backend_options, options) as job:
        task = ChildTask(_run_rank, (fn, args, job.served_ports), job.backend.name, job.options)
        assignments = job.assignments({name: rank for rank, name in enumerate(chosen)}, world_size)
        supervisor = Supervisor(assignments, task, max_restarts, is_wanted_back)
        try:
            with Allowed():
                try:
                    failure = _supervise(supervisor, carry_on=on_failure == "continue")
                except Exception as error:  # Only Ctrl-C skips the wait for exit handlers.
                    failure = error
                supervisor.wind_down()
        finally:
            supervisor.close(spare_subprocesses=True)
    if failure is not None:
        raise failure
    return [each.result if each.error is None else each.error for each in supervisor.workers]
