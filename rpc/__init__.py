"""Calls between workers. `from farcall import rpc` replaces `from torch.distributed import rpc`."""

from datetime import timedelta

from farcall.rref.handle import RRef

from . import api, backend_registry, constants, functions, hooks, kv
from .api import _get_current_rpc_agent as _get_current_rpc_agent
from .api import _is_current_rpc_agent_set as _is_current_rpc_agent_set
from .api import _rref_context_get_debug_info as _rref_context_get_debug_info
from .api import _set_rpc_timeout as _set_rpc_timeout
from .api import (
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from .core.calls.current_call import CurrentCall
from .errors import (
    ClosedError,
    GroupError,
    RpcCancelledError,
    RpcError,
    RpcTimeoutError,
    RRefLeakError,
    SerializationError,
    WorkerLostError,
)
from .job import (
    current_call,
    evict,
    get_rank,
    get_world_size,
    on_worker_joined,
    on_worker_lost,
    register,
    rref_report,
    stats,
    wait_for_worker,
    workers,
)
from .launch.spawn import spawn
from .launch.standalone import _default_key as _default_key
from .launch.standalone import _run_store as _run_store
from .launch.standalone import _run_worker as _run_worker
from .launch.start_workers import start_workers
from .many.group import Group
from .many.loops import keep_running
from .many.pool import Pool
from .observe.tracing import trace
from .observe.values import RRefInfo
from .options import (
    DirectRpcBackendOptions,
    FaultyRpcBackendOptions,
    ProcessGroupRpcBackendOptions,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
)
from .runtime.futures import Future
from .serving.batching import batched
from .serving.collective.collectives import all_gather, barrier, broadcast
from .serving.completion import as_completed, wait, wait_all
from .serving.named.services import Service, lookup, service
from .serving.publishing.latest import Latest
from .serving.queueing.queues import Queue
from .serving.serial.serial_objects import serial
from .serving.streams.streaming import Stream, stream
from .startup.backend_registry import BackendType
from .worker_info import WorkerInfo

__all__ = [
    "BackendType",
    "ClosedError",
    "CurrentCall",
    "DirectRpcBackendOptions",
    "FaultyRpcBackendOptions",
    "Future",
    "Group",
    "GroupError",
    "Latest",
    "Pool",
    "ProcessGroupRpcBackendOptions",
    "Queue",
    "RRef",
    "RRefInfo",
    "RRefLeakError",
    "RpcBackendOptions",
    "RpcCancelledError",
    "RpcError",
    "RpcTimeoutError",
    "SerializationError",
    "Service",
    "Stream",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLostError",
    "all_gather",
    "api",
    "as_completed",
    "backend_registry",
    "barrier",
    "batched",
    "broadcast",
    "constants",
    "current_call",
    "evict",
    "functions",
    "get_rank",
    "get_rpc_timeout",
    "get_worker_info",
    "get_world_size",
    "hooks",
    "init_rpc",
    "is_available",
    "keep_running",
    "kv",
    "lookup",
    "on_worker_joined",
    "on_worker_lost",
    "register",
    "remote",
    "rpc_async",
    "rpc_sync",
    "rref_report",
    "serial",
    "service",
    "shutdown",
    "spawn",
    "start_workers",
    "stats",
    "stream",
    "timedelta",
    "trace",
    "wait",
    "wait_all",
    "wait_for_worker",
    "workers",
]
