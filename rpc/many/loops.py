"""`keep_running`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.api import get_worker_info
from farcall.rpc.calling import Worker, rpc_async
from farcall.rpc.core.calls.caller import as_arguments
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import Steps, outcome_of, pause, run_in_background

from .lives import is_loss_of


def keep_running(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Future[Any]:
    """Run a function on a worker with no timeout, and start it again whenever that worker is restarted.

    Every start gets a copy of the arguments as they were at this call. The future ends when the function returns or
    raises, or with `WorkerLostError` when the worker has left or used up its restarts. If restarts are left to
    something other than farcall, such as a scheduler, the future goes on waiting for a replacement.

    Its `cancel` stops the restarts, and a function that is running then finds `current_call().cancelled` true. The
    job's shutdown cancels it too.
    """
    name = get_worker_info(to).name
    args = as_arguments(() if args is None else args)
    call = hooks.kept_call(func, args, dict(kwargs or {}), f"the function to keep running on {name!r}")
    future = run_in_background(f"the function that keeps running on {name!r}", _in_each_life(name, call))
    hooks.state(_Loops).add(future)
    return future


class _Loops:
    """A shutdown would wait for ever for a loop that only a cancellation ends."""

    def __init__(self) -> None:
        self._futures: set[Future[Any]] = set()
        self._has_job_ended = False
        hooks.when_job_ends(self._cancel_all)

    def add(self, future: Future[Any]) -> None:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self._has_job_ended:
            future.cancel()

    def _cancel_all(self) -> None:
        self._has_job_ended = True
        for future in self._futures.copy():
            future.cancel()


def _in_each_life(name: str, call: hooks.Handover[Any]) -> Steps[Any]:
    while True:
        incarnation = hooks.incarnation(name)
        if incarnation is None and hooks.will_return(name) is not False:
            yield from pause(f"the return of {name!r}", timing.RETURN_POLL)
            continue
        func, args, kwargs = call.take()
        try:
            return (yield from outcome_of(rpc_async(name, func, args, kwargs, timeout=0)))
        except WorkerLostError as error:
            if incarnation is not None and not is_loss_of(error, name, incarnation):
                raise
            if hooks.will_return(name) is False:
                error.add_note(f"{name!r} will not be restarted, so the function is not started again.")
                raise
