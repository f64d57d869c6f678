"""What farcall adds to torch's API for knowing a job: its members, its references and its counts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from . import hooks
from .codec import names
from .core import current
from .core.calls.current_call import CurrentCall
from .core.calls.request import served_request
from .errors import RpcTimeoutError, WorkerLostError
from .observe import inspection
from .observe.values import RRefInfo
from .options import Seconds, to_seconds
from .runtime.waits import Notifier
from .timing import deadline_in
from .worker_info import WorkerInfo, check_name

Callback = TypeVar("Callback", bound=Callable[[WorkerInfo], object])


def workers() -> list[WorkerInfo]:
    """The live workers, this one included, by rank."""
    return current.agent().get_worker_infos()


def get_rank() -> int:
    """This worker's rank."""
    return current.agent().record.rank


def get_world_size() -> int:
    """The size given to `init_rpc`. In an elastic job, the number of live workers."""
    return current.agent().record.world_size or len(workers())


def _checked(callback: Callback) -> Callback:
    if not callable(callback):
        raise TypeError(f"A callback is a function that takes a WorkerInfo, not {callback!r}.")
    return callback


def on_worker_lost(callback: Callback) -> Callback:
    """Call `callback(info)` whenever a worker dies or leaves. Callbacks run one at a time, in the order of events."""
    current.agent().membership.on_lost.append(_checked(callback))
    return callback


def on_worker_joined(callback: Callback) -> Callback:
    """Call `callback(info)` whenever a worker joins or returns."""
    current.agent().membership.on_joined.append(_checked(callback))
    return callback


def wait_for_worker(name: str, timeout: Seconds | None = None) -> WorkerInfo:
    """Wait until a live worker has this name. A `timeout` of None or 0 means no limit."""
    check_name(name)
    agent = current.agent()
    seconds = to_seconds(timeout or 0, "timeout")
    deadline = deadline_in(seconds)
    waiting = Notifier(f"worker {name!r} to join")

    def find() -> WorkerInfo | None:
        peer = agent.membership.addressed.get(name)
        return None if peer is None or peer.gone else peer.info

    while True:
        found = find()
        if found is not None:
            return found
        agent.status.check_open()
        if not agent.control_plane.changed.wait_until(lambda: find() or agent.status.closed, deadline, on=waiting):
            live = ", ".join(repr(info.name) for info in agent.get_worker_infos()[:32])
            raise RpcTimeoutError(f"No worker {name!r} joined in {seconds:g} s. Start it; the live ones are {live}.")


def evict(name: str | int | WorkerInfo) -> None:
    """Make a worker lost to the whole job, without its help. If farcall started it, it is killed, and restarted."""
    agent = current.agent()
    peer = agent.membership.find(name)
    if peer.is_self:
        raise ValueError(f"{peer.name!r} cannot evict itself. To leave at once, call rpc.shutdown(graceful=False).")
    if peer.record.is_launcher:
        raise ValueError(f"{peer.name!r} has started the workers, and the job cannot go on without it.")
    agent.evictions.evict(peer.uid, f"{agent.me.name!r} evicted it")


def register(name: str, fn: Callable[..., Any]) -> None:
    """Let other workers call `fn` by passing `name` in place of a function. It may come before `init_rpc`."""
    if not isinstance(name, str) or not callable(fn):
        raise TypeError(f"Write rpc.register('name', function), not rpc.register({name!r}, {fn!r}).")
    names.registered_label(name)
    names.registered[name] = fn


def current_call() -> CurrentCall | None:
    """The call that the running function serves, or None outside one and in a future's later callback."""
    request = served_request()
    return None if request is None else CurrentCall(request)


def stats() -> dict[str, Any]:
    """This worker's counts, as plain data.

    `peers[name]["called" or "served"][function]` has `calls`, `errors`, `bytes_sent`, `bytes_received`, the total
    `seconds`, and `p50`, `p90` and `p99` in seconds, within 10%. Served calls also have their total `queue_seconds` and
    `run_seconds`. A method is named `Class.method`, unless it ended before its owner had ever answered. This covers
    live peers, and 256 functions for each.

    Beside `peers` there are `queue_depth`, `pending_calls`, `threads`, `references` and `reference_bytes`.
    """
    return inspection.inspector().stats()


@hooks.bookkeeping
def _own_references() -> list[RRefInfo]:
    return inspection.inspector().values.report()


def rref_report() -> list[RRefInfo]:
    """Every live value in the job, largest first."""
    futures = [current.agent().caller.start(info, _own_references) for info in workers()]
    found = []
    for future in futures:
        with contextlib.suppress(WorkerLostError):
            found += future.wait()
    return sorted(found, key=lambda each: -each.tensor_bytes)
