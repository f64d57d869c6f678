"""Starting, ending and asking about a job, as `torch.distributed.rpc` does. Calls are made in `calling.py`."""

from __future__ import annotations

import atexit
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from farcall.backends import forks
from farcall.backends.interrupts import Allowed, CriticalSection, Deferred
from farcall.rref.handle import RRef

from . import constants, timing
from .calling import Worker, _thread_local_var, _wait_all, remote, rpc_async, rpc_sync
from .constants import UNSET_RPC_TIMEOUT
from .core import current
from .core.agent import Agent, UpperLayers
from .core.calls.request import current_request
from .core.handles import Handles
from .core.status import NOT_INITIALIZED
from .errors import RpcError
from .observe import inspection, outside
from .options import RpcBackendOptions, Seconds, to_seconds
from .runtime import exits, pool_thread, waits
from .runtime.futures import Future
from .serving.collective.collectives import _all_gather, _barrier, _wait_all_workers
from .serving.debugger import Breakpoints
from .serving.named import hosting
from .serving.streams import streaming
from .startup import backend_registry, lifecycle
from .startup.backend_registry import BackendType
from .startup.launch import Launch
from .startup.shutdown import ShutdownPlan
from .worker_info import WorkerInfo, check_name

__all__ = [
    "UNSET_RPC_TIMEOUT",
    "Future",
    "PyRRef",
    "RRef",
    "_all_gather",
    "_barrier",
    "_thread_local_var",
    "_wait_all",
    "_wait_all_workers",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")
PyRRef = RRef  # In torch it is the base class.

_ignore_rref_leak = True
log = logging.getLogger("farcall")

# `state_lock` guards these two, and `current.installed`.
_session: lifecycle.Session | None = None
_is_starting = False


def init_rpc(
    name: str,
    backend: BackendType | str | None = None,
    rank: int | Literal["auto"] = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
    **options: Any,
) -> None:
    """Join a job as worker `name`. With no `world_size`, here or in the environment, the job is elastic.

    `rank="auto"` takes a free rank in an elastic job. Any option can also be given as a keyword.

    With no `rank`, it takes the rank and the size that its launcher has put in the environment.
    """
    check_name(name)
    kind, chosen = backend_registry._choose(backend, rpc_backend_options)
    _join(name, kind, rank, world_size, chosen._resolved(options), Launch())


def _join(
    name: str, kind: BackendType, rank: int | str, world_size: int | None, options: RpcBackendOptions, launch: Launch
) -> None:
    global _is_starting
    with Deferred():
        with CriticalSection(waits.state_lock):
            if _session is not None or _is_starting:
                raise RpcError("RPC is already initialized. Call rpc.shutdown() before init_rpc is called again.")
            _is_starting = True
        try:
            upper = UpperLayers(streaming.stream_method, inspection.answer_tool)
            session = lifecycle.open_session(name, kind, rank, world_size, options, launch, upper)
            _replace_session(session)
            current.absence = NOT_INITIALIZED
            session.agent.extensions.get(hosting.ServiceHost)
            _open_to_tools(session, launch)
            session.start()
            with Allowed():  # A Ctrl-C that is pending undoes the start, so that the program can try again.
                pass
        except BaseException:
            _close()
            raise
        finally:
            _is_starting = False


def _open_to_tools(session: lifecycle.Session, launch: Launch) -> None:
    agent = session.agent
    address = outside.address_of(agent.record, agent.uid, agent.admission.job, session.registry.location)
    inspection.inspector().open(address, session.registry.key)
    agent.extensions.get(Breakpoints).install(has_no_terminal=bool(launch.launcher), show=launch.on_breakpoint)
    log.info("%r has joined the job at %s.", address.name, session.registry.location)


def _replace_session(session: lifecycle.Session | None) -> lifecycle.Session | None:
    """Returns the one before."""
    global _session
    with CriticalSection(waits.state_lock):
        previous = _session
        _session = session
        current.installed = None if session is None else session.agent
        return previous


def shutdown(
    graceful: bool = True, timeout: Seconds = constants.DEFAULT_SHUTDOWN_TIMEOUT, *, check_leaks: bool = False
) -> None:
    """Serve calls until every worker has called this and all work is done, then close. An elastic worker leaves alone.

    `graceful=False` closes at once. With `check_leaks`, the owner of a value that is still held raises `RRefLeakError`.

    A `timeout` and Ctrl-C close at once too. If any worker of a fixed-size job passes `check_leaks`, all of them check.
    """
    session = _session
    if session is None:
        return
    seconds = to_seconds(timeout, "timeout")
    if not graceful:
        _close()
        return
    if current_request.get() is not None or isinstance(waits.this_thread(), pool_thread.PoolThread):
        raise RpcError("A graceful shutdown in a handler or callback would wait for itself. Call it on another thread.")
    if not waits.this_thread().may_wait():  # A destructor has interrupted work that the shutdown needs.
        threading.Thread(target=shutdown, args=(True, timeout), kwargs={"check_leaks": check_leaks}).start()
        return
    with Deferred():
        if not session.finishing.acquire(blocking=False):
            return
        try:
            with Allowed():  # It waits, and runs users' destructors. However far it gets, the worker is then closed.
                find_leaks = inspection.inspector().values.leak_error
                leaks = session.finish(ShutdownPlan(timing.deadline_in(seconds), check_leaks, _release, find_leaks))
        finally:
            _close()
    if leaks is not None:
        raise leaks


def _release() -> bool:
    _delete_all_user_and_unforked_owner_rrefs()
    return not _ignore_rref_leak


@atexit.register
def _at_exit() -> None:
    _close()
    exits.stop_stragglers()


def _close() -> None:
    with Deferred():
        session = _replace_session(None)
        if session is not None:
            session.close()


def _disown() -> None:
    """In a forked child, which has one thread, and so needs no lock."""
    global _session, _is_starting
    session = _session
    _session = None
    _is_starting = False
    current.installed = None
    if session is not None:
        current_request.set(None)
        current.absence = (
            f"RPC has not been initialized in this process, which is a forked child of {session.agent.me.name!r} "
            "(a DataLoader worker, perhaps). Make calls from the parent."
        )
        session.disown(current.absence)
        _inherited.append(session)


_inherited: list[lifecycle.Session] = []  # Kept, since destructors in a child could disturb the parent.
forks.in_child.append(_disown)


def get_worker_info(worker_name: Worker | None = None) -> WorkerInfo:
    """The named worker's `WorkerInfo`, or this worker's."""
    return current.agent().get_worker_info(worker_name)


def get_rpc_timeout() -> float:
    """The default timeout in seconds. 0 means none."""
    return current.agent().caller.default_timeout


def is_available() -> bool:
    """Whether this torch has the stores that farcall needs."""
    import torch.distributed

    return torch.distributed.is_available()


def _require_initialized(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        current.agent()
        return function(*args, **kwargs)

    return guarded


def _to_worker_info(to: Worker) -> WorkerInfo:
    return current.agent().membership.find(to).info


def _set_rpc_timeout(seconds: Seconds) -> None:
    current.agent().caller.default_timeout = to_seconds(seconds, "rpc_timeout")


def _get_current_rpc_agent() -> Agent:
    return current.agent()


def _is_current_rpc_agent_set() -> bool:
    return current.agent_or_none() is not None


def _rref_context_get_debug_info() -> dict[str, str]:
    return inspection.inspector().reference_counts()


def _delete_all_user_and_unforked_owner_rrefs() -> None:
    agent = current.agent_or_none()
    if agent is not None:
        agent.references.release_all()


def _current_handles() -> Handles:
    agent = current.agent_or_none()
    if agent is None:
        raise RpcError(f"Current RPC agent is not set! Did you initialize the RPC framework? {current.absence}")
    return agent.handles


RRef._current_runtime = staticmethod(_current_handles)
