"""GPU memory that another process on this host can read, through the CUDA IPC that `torch.multiprocessing` uses.

No event is shared, so no stream ever waits for another process, which might die.
"""

from __future__ import annotations

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, cuda
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from farcall.backends import forks
from farcall.rpc import streams, torch_private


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
    torch_private.release_ipc_counter(arguments["ref_counter_handle"], arguments["ref_counter_offset"])
    del alias
    cuda.ipc_collect()
    return IpcHandle(_uuid_of(memory.device), arguments | {"event_sync_required": False})


class OpenedMemory:
    """Another process's memory. It must be closed, since torch's destructor waits for the current stream, and aborts
    the process if the GPU has failed. For the same reason no view of it is ever given a name.
    """

    def __init__(self, handle: IpcHandle) -> None:
        gpus = [gpu for gpu in range(cuda.device_count()) if _uuid_of(gpu) == handle.gpu_uuid]
        if not gpus:
            raise RuntimeError("it cannot see the sender's GPU")
        self._stream = streams.for_transfers(torch.device("cuda", gpus[0])).arrivals
        self._lock = threading.Lock()
        self._memory: Tensor | None = rebuild_cuda_tensor(**handle.arguments | {"storage_device": gpus[0]})

    def read(self, offset: int, place: Tensor) -> None:
        """Fill the place from this offset on. When this returns, the memory's owner may write there again."""
        stream = streams.for_transfers(place.device).arrivals
        with self._lock, streams.UsingStreams([stream, self._stream]):
            if self._memory is None:
                raise RuntimeError("the sender's GPU memory has been closed")
            place.copy_(self._memory[offset : offset + len(place)], non_blocking=True)
            stream.record_event().synchronize()

    def close(self) -> None:
        """This may wait for the GPU's kernels."""
        with self._lock:
            try:
                self._stream.synchronize()
            except torch.AcceleratorError:
                forks.keep_for_ever(self._memory)
            else:
                with streams.UsingStreams([self._stream]):
                    self._memory = None


def write(place: Tensor, piece: Tensor) -> cuda.Event:
    """Begin to copy finished bytes into exported memory. Returns the event that ends the copy."""
    stream = streams.for_transfers(place.device).departures
    with streams.UsingStreams([stream]):
        place.copy_(piece, non_blocking=True)
        event: cuda.Event = stream.record_event()
    return event
