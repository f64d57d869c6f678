"""GPU memory that another process on this host can read, through the CUDA IPC that `torch.multiprocessing` uses.

No event is shared, so no stream ever waits for another process, which might die.
"""

from __future__ import annotations

import ctypes
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, cuda
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from farcall.rpc import streams


class IpcHandle(NamedTuple):
    gpu_uuid: str  # Each process may number the GPUs in its own way.
    arguments: dict[str, Any]  # For `rebuild_cuda_tensor`.


def _uuid_of(gpu: int | torch.device) -> str:
    return str(cuda.get_device_properties(gpu).uuid)


def export(memory: Tensor) -> IpcHandle:
    """The caller keeps the memory alive for as long as it is read.

    torch would count its readers in a file in /dev/shm, which a killed process leaves behind. So an alias is exported,
    and its count and that file go at once.
    """
    alias = from_dlpack(to_dlpack(memory))
    _, values = reduce_tensor(alias)
    arguments = dict(inspect.signature(rebuild_cuda_tensor).bind(*values).arguments)
    torch.UntypedStorage._release_ipc_counter_cuda(arguments["ref_counter_handle"], arguments["ref_counter_offset"])
    return IpcHandle(_uuid_of(alias.device), arguments | {"event_sync_required": False})


def open_handle(handle: IpcHandle) -> Tensor:
    """The result must be given to `close`."""
    for gpu in range(cuda.device_count()):
        if _uuid_of(gpu) == handle.gpu_uuid:
            memory: Tensor = rebuild_cuda_tensor(**handle.arguments | {"storage_device": gpu})
            return memory
    raise RuntimeError("it cannot see the sender's GPU")


def close(opened: list[Tensor]) -> None:
    """Empties the list. This may wait for the GPU's kernels."""
    while opened:
        stream = streams.for_transfers(opened[-1].device).arrivals
        try:
            stream.synchronize()
        except torch.AcceleratorError:  # torch's destructor would abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(opened.pop()))
        else:
            with streams.UsingStreams([stream]):  # That destructor waits for the current stream.
                opened.pop()


def write(place: Tensor, piece: Tensor) -> cuda.Event:
    """Begin to copy finished bytes into exported memory. Returns the event that ends the copy."""
    stream = streams.for_transfers(place.device).departures
    with streams.UsingStreams([stream]):
        place.copy_(piece, non_blocking=True)
        event: cuda.Event = stream.record_event()
    return event


def read(place: Tensor, piece: Tensor) -> None:
    """Copy out of opened memory. When this returns, its owner may write there again."""
    own, other = (streams.for_transfers(each.device).arrivals for each in (place, piece))
    with streams.UsingStreams([own, other]):
        place.copy_(piece, non_blocking=True)
        own.record_event().synchronize()
