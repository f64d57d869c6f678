"""`farcall doctor`: whether this host can run farcall, and can reach a job."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import ipaddress
import os
import platform
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from farcall import rpc
from farcall.rpc import hooks

from . import job_view
from .job_view import View
from .terminal import size

_CALLS = 200
_SMALL_SHM = 256 << 20
_SET_INTERFACE = "set TP_SOCKET_IFNAME to an interface that the other hosts can reach"


class Check(NamedTuple):
    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def _versions() -> Check:
    names = ("farcall", "torch", "numpy", "cloudpickle", "cryptography")
    packages = [f"{name} {importlib.metadata.version(name)}" for name in names]
    return Check("versions", "ok", ", ".join([*packages, f"Python {platform.python_version()}", platform.platform()]))


def _gpus() -> Check:
    if not torch.backends.cuda.is_built():
        return Check("GPUs", "ok", "none: this torch is built for the CPU only")
    if not torch.cuda.is_available():
        return Check("GPUs", "warning", "none usable. To use one, check the driver and CUDA_VISIBLE_DEVICES")
    names = [f"cuda:{index} {torch.cuda.get_device_name(index)}" for index in range(torch.cuda.device_count())]
    return Check("GPUs", "ok", ", ".join(names))


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _address(job_address: str | None) -> Check:
    master = os.environ.get("MASTER_ADDR", "").strip("[] ")
    if job_address is None and master:
        job_address = f"[{master}]:29500" if ":" in master else f"{master}:29500"  # The port does not change the route.
    try:
        host = hooks.advertised_address(job_address)
    except rpc.RpcError as error:
        return Check("address", "failed", str(error))
    reach = ", for this host only" if _is_loopback(host) else ""
    return Check("address", "ok", f"a worker here would advertise {host}{reach}")


def _key() -> Check:
    try:
        key = rpc._default_key()
    except (rpc.RpcError, ValueError) as error:
        return Check("key", "failed", str(error))
    if not key.secret:
        return Check("key", "warning", "none, since FARCALL_TRUST_NETWORK is set. Whoever reaches a worker can call it")
    return Check("key", "ok", f"from {key.source}")


def _shared_memory() -> Check:
    try:
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"farcall-doctor", 0)  # conda's `os` lacks it.
        if fd < 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        os.close(fd)
        free = shutil.disk_usage("/dev/shm").free
    except (AttributeError, OSError) as error:
        return Check("shared memory", "warning", f"not usable ({error}), so large tensors go through sockets")
    detail = f"memfd works, and /dev/shm has {size(free)} free"
    if free < _SMALL_SHM:
        return Check(
            "shared memory", "warning", f"{detail}. TensorPipe's `shm` transport uses it; in Docker, raise --shm-size"
        )
    return Check("shared memory", "ok", detail)


def _compiled_part() -> Check:
    reason = hooks._why_uncompiled()
    if reason:
        return Check("compiled part", "warning", f"not in full use, so calls are slower: {reason}")
    return Check("compiled part", "ok", "in use for the path of a call, tensors, plain values and the mailbox")


def _round_trip(rank: int) -> float:
    seconds = []
    for _ in range(_CALLS if rank == 0 else 1):
        began = time.perf_counter()
        rpc.rpc_sync(1 - rank, int)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _trial_job(function: Callable[[int], Any], **options: Any) -> Any:
    """Returns the result of rank 0."""
    # These would take the job off loopback.
    names = ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        return rpc.spawn(function, 2, init_timeout=60, **options)[0]
    finally:
        os.environ.update(hidden)


def _send_from_gpu(rank: int) -> str:
    if rank > 0:
        return ""
    rpc.rpc_sync(1, len, (torch.empty(1 << 18, device="cuda:0"),))
    return hooks._why_no_cuda_ipc(1)


def _gpu_route() -> Check:
    try:
        refusal = _trial_job(_send_from_gpu, backend="direct", device_maps={"worker1": {0: 0}})
    except Exception as error:
        return Check("GPU route", "failed", str(error))
    if refusal:
        return Check("GPU route", "warning", f"through pinned host memory, since CUDA IPC was not used: {refusal}")
    return Check("GPU route", "ok", "CUDA IPC, between two processes here")


def _backend(backend: str) -> Check:
    try:
        seconds = _trial_job(_round_trip, backend=backend, rpc_timeout=10)
    except Exception as error:
        return Check(backend, "failed", str(error))
    return Check(backend, "ok", f"a call between two processes here takes {seconds * 1e6:.0f} us")


def _worker(job: View, worker: View) -> Check:
    name = f"worker {worker['name']}"
    where = job_view.address_of(worker)
    if "report" in worker:
        return Check(name, "ok", f"answers at {where}")
    if job_view.has_left(job, worker):
        return Check(name, "ok", "has left")
    if not job["started"]:
        return Check(name, "warning", worker["error"])
    if worker["gone"]:
        advice = "It has died: see its output, and start it again with the same name and rank"
    else:
        advice = "If it is running, let that port through the firewall"
    if _is_loopback(worker["host"]):
        advice += ". Only its own host can reach that address; for a job on several, give MASTER_ADDR as another"
    else:
        advice += f". If that is the wrong address, {_SET_INTERFACE}, on its host"
    return Check(name, "failed", f"does not answer at {where} ({worker['error']}). {advice}")


def job_checks(address: str, timeout: float) -> Iterator[Check]:
    try:
        job = hooks.inspect_job(address, "ping", timeout=timeout)
    except rpc.RpcError as error:
        yield Check("store", "failed", str(error))
        return
    yield Check("store", "ok", job_view.headline(job))
    if not job["started"]:
        missing = sorted(set(range(job["world_size"])) - {each["rank"] for each in job["workers"]})
        advice = "Check that they run, with this MASTER_ADDR and MASTER_PORT"
        yield Check("start-up", "failed", f"the job waits for ranks {missing[:32]}. {advice}")
    elif not job_view.reports(job):
        yield Check("job", "failed", "no worker answers. If it is over, start it again")
    for worker in job["workers"]:
        yield _worker(job, worker)


def checks(address: str | None, timeout: float) -> Iterator[Check]:
    yield from (_versions(), _gpus(), _address(address), _key(), _shared_memory(), _compiled_part())
    yield from map(_backend, ("tensorpipe", "direct"))
    if torch.backends.cuda.is_built() and torch.cuda.is_available():
        yield _gpu_route()
    if address is not None:
        yield from job_checks(address, timeout)
