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

    Each life gets the arguments as they are now. The future ends when the function returns or raises, or with
    `WorkerLostError` when the worker is gone for good. Its `cancel` stops the restarts, and a function that is running
    then finds `current_call().cancelled` true.
    """
    name = get_worker_info(to).name
    call = (func, as_arguments(() if args is None else args), dict(kwargs or {}))
    kept = hooks.Handover(hooks.copy_of(call, f"the function to keep running on {name!r}"))
    return run_in_background(f"the function that keeps running on {name!r}", _in_each_life(name, kept))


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
            if incarnation is None or not is_loss_of(error, name, incarnation) or hooks.will_return(name) is False:
                raise
