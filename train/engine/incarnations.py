"""Names one incarnation of a worker, so that its replacement is never mistaken for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from farcall import rpc
from farcall.rpc import hooks

# The worker's name and its `hooks.incarnation`. It is in most messages, and a plain tuple is the quickest to pickle.
Incarnation = tuple[str, int]


def own_incarnation() -> Incarnation:
    number = hooks.incarnation()
    assert number is not None
    return rpc.get_worker_info().name, number


def name_of(worker: Incarnation) -> str:
    name, _ = worker
    return name


def info_of(name: str) -> rpc.WorkerInfo:
    try:
        return rpc.get_worker_info(name)
    except rpc.RpcError:  # It was gone before this worker joined.
        return rpc.WorkerInfo(name, -1)


def is_alive(worker: Incarnation) -> bool:
    name, number = worker
    try:
        return hooks.incarnation(name) == number
    except rpc.RpcError:  # It has been gone for so long that its name is forgotten.
        return False


def try_notify(name: str, function: Callable[..., object], *args: object) -> None:
    """Like `hooks.notify`, but does nothing if this worker has shut down or the other is long gone."""
    with contextlib.suppress(rpc.RpcError):
        hooks.notify(name, function, *args)
