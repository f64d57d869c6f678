"""What `farcall.train` and `farcall.tools` build on, beside the public API. Libraries may use it too."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Generic, TypeVar

from torch import Tensor

from farcall.backends.interrupts import Allowed, Deferred, is_interruption
from farcall.backends.locks import locked
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from . import streams
from .codec import encoder, tensors
from .codec.device_buffers import AlongAnyMap
from .constants import UNSET_RPC_TIMEOUT
from .core import current, stand_ins
from .core.calls.bookkeeping import bookkeeping, prompt
from .core.cluster.membership import LEFT
from .core.handles import Backward, Handles
from .core.shutdown_phases import GATHERED
from .core.stand_ins import encoded_once
from .observe.outside import advertised_address, inspect_job
from .options import RpcBackendOptions, Seconds, to_seconds
from .protocol.messages import Notify
from .runtime import waits
from .runtime.context import Adopt, Arrival, Baggage, Unlinked, baggage
from .runtime.waited_lock import WaitedLock
from .streams import dense_pieces, on_default_streams, protect
from .timing import deadline_in
from .worker_info import WorkerInfo

__all__ = [
    "Adopt",
    "Allowed",
    "AlongAnyMap",
    "Arrival",
    "Baggage",
    "Deferred",
    "Handover",
    "Signal",
    "Unlinked",
    "WaitedLock",
    "advertised_address",
    "baggage",
    "before_waiting",
    "bookkeeping",
    "call_as_method",
    "call_later",
    "dense_pieces",
    "encoded_once",
    "guard_tensors",
    "incarnation",
    "inspect_job",
    "is_elastic",
    "is_interruption",
    "is_sending",
    "kept_call",
    "locked",
    "notify",
    "on_default_streams",
    "on_rref_backward",
    "options",
    "prompt",
    "protect",
    "state",
    "update_tensors",
    "watch_losses",
    "watch_unlinked",
    "when_job_ends",
    "will_return",
]

log = logging.getLogger("farcall")

T = TypeVar("T")


def state(factory: Callable[[], T]) -> T:
    """The current agent's one `factory()`. At shutdown its `close()` is called, if it has one, and it is dropped."""
    return (current.installed or current.agent()).extensions.get(factory)


def options() -> RpcBackendOptions:
    """The options that the current agent was started with. Changing them has no effect."""
    return current.agent().options


class Signal:
    """A way to wait that frees the thread's place, obeys Ctrl-C, and shows in `farcall stacks` as a wait on `what`."""

    def __init__(self, what: str) -> None:
        self._notifier = waits.Notifier(what)

    def wait_until(self, condition: Callable[[], object], timeout: Seconds | None = None) -> bool:
        """Call `condition` now and after each `notify`, until it is true. Returns False if the time ran out.

        A `timeout` of None or 0 means no limit.
        """
        return self._notifier.wait_until(condition, deadline_in(to_seconds(timeout or 0, "timeout")))

    def notify(self) -> None:
        """Call it after each change to what a condition reads. It never blocks."""
        self._notifier.notify()


class Handover(Generic[T]):
    """Takes a value to another thread, whose CUDA streams may differ from those that are current here."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._marks = streams.mark()

    def take(self) -> T:
        """The value, safe on the current streams."""
        if self._marks is not None:
            self._marks.follow(self._value)
        return self._value


def guard_tensors(method: Callable[[], Iterable[Tensor]]) -> None:
    """Have messages copy these tensors, and views of them, only between calls of `update_tensors`.

    `method` is a quick, bound method that lists the tensors. They are guarded for as long as its object lives.
    """
    current.agent().packer.updates.guard(method)


def update_tensors(change: Callable[[], T], timeout: Seconds = UNSET_RPC_TIMEOUT) -> T:
    """Call `change` while no other thread's message copies a guarded tensor, and no other update runs.

    It waits for those no longer than `timeout`, as a call does. Kernels of `change` belong on the default streams.
    """
    agent = current.agent()
    return agent.packer.updates.update(change, deadline_in(agent.caller.seconds(timeout)))


def before_waiting() -> None:
    """Call before a wait that other calls may have to end, and that does not go through a `Signal`."""
    waits.this_thread().before_waiting()


def notify(to: str | int | WorkerInfo, function: Callable[..., object], *args: object) -> None:
    """Have a quick, importable function called once on a worker, with plain data and no reply.

    The message is resent until it arrives or the worker is lost, and shutdown waits for it. Calls may overtake it.
    """
    agent = current.agent()
    agent.control_plane.post(agent.membership.find(to).uid, Notify(pickle.dumps((function, args))))


def call_as_method(reference: RRef[Any], mode: Mode, function: Callable[..., Any], *args: object) -> Any:
    """Call `function(value, *args)` on the owner, as a proxy calls a method: in its turn, if the value is `@serial`.

    `mode` is "rpc_sync", "rpc_async" or "remote".
    """
    return reference._runtime.call_as_method(reference, mode, function, args)


def call_later(seconds: Seconds, function: Callable[[], object]) -> None:
    """Call a quick function after a delay, unless the worker shuts down first."""
    agent = current.agent()
    pool = agent.executor

    def run(_: None) -> None:
        try:
            function()
        except BaseException:
            log.exception("A function given to hooks.call_later failed.")

    delay = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
    agent.timer.later(delay, lambda: pool.submit(pool.urgent, run, None))


def incarnation(worker: str | int | WorkerInfo | None = None) -> int | None:
    """A number below 2**20 that is unique in the job, and changes when the worker restarts. None once it is gone.

    Workers that joined earlier have lower numbers.
    """
    agent = current.agent()
    peer = agent.me if worker is None else agent.membership.find(worker)
    return None if peer.gone else peer.uid


def is_elastic() -> bool:
    """Whether the job has no fixed size, so that workers with any names may join."""
    return not current.agent().record.world_size


def when_job_ends(action: Callable[[], object]) -> None:
    """Call this in a graceful shutdown, once all the workers that this one waits for have called `shutdown` too.

    If they already have, it is called at once. It may be called twice.
    """
    phases = current.agent().shutdown_phases
    phases.at(GATHERED, action)
    if phases.phase >= GATHERED:
        action()


def will_return(name: str) -> bool | None:
    """Whether a worker is live or about to be restarted. None if only something other than farcall could restart it.

    A launcher's decision to give a worker up comes later, so ask again while you wait.
    """
    agent = current.agent()

    def find_out() -> bool | None:
        peer = agent.membership.addressed.get(name)
        if peer is not None and (not peer.gone or name in agent.restarts.awaited()):
            return True
        return False if peer is not None and (peer.gone == LEFT or agent.restarts.is_gone_for_good(name)) else None

    answer: bool | None = agent.control_plane.run(find_out)  # Or it could see a loss that is only half recorded.
    return answer


def kept_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, what: str) -> Handover[Any]:
    """For a call that is made later, and must see its arguments and a notebook's globals as they are now.

    `take()` gives the `func`, `args` and `kwargs` to make it with. `what` names the call in an error.
    """
    return Handover(stand_ins.kept_call(func, args, kwargs or {}, what))


def watch_losses(callback: Callable[[WorkerInfo], object]) -> None:
    """Like `on_worker_lost`, for a quick callback that must not wait for a user thread.

    The worker may already have been replaced when it runs; compare incarnations.
    """
    current.agent().membership.watchers.append(lambda peer: callback(peer.info))


def watch_unlinked(watcher: Callable[[], Unlinked | None]) -> None:
    """Set the one quick function that is asked about each call that has no baggage, or whose baggage packs nothing."""
    caller = current.agent().caller
    if caller.unlinked_watcher is not None:
        raise RuntimeError("A worker has one watcher of unlinked calls, and farcall.train or the program has set it.")
    caller.unlinked_watcher = watcher


def on_rref_backward(function: Backward) -> None:
    """Set what `RRef.backward(context_id, retain_graph)` calls."""
    Handles.backward_hook = function


def _why_uncompiled() -> str:
    """For `farcall doctor`. Empty if the compiled core and the C extension are in full use.

    It gives only one reason, since without a compiler both are missing for the same one.
    """
    import farcall

    return farcall._why_interpreted or tensors.why_uncompiled


def _why_no_cuda_ipc(worker: int) -> str:
    """For `farcall doctor`, after a transfer from GPU to GPU. Empty if that went by CUDA IPC."""
    routes = current.agent().membership.find(worker).ipc_routes.values()
    if not routes:
        return "it was not tried"
    return next((route.refusal or "a GPU is full" for route in routes if not route.slots), "")


def is_sending() -> bool:
    """For a `__reduce__` method to call: whether it is farcall that pickles the object, for a message."""
    return encoder.this_thread.encoder is not None
