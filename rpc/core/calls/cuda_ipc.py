"""The route from a GPU of this worker to one of a peer on its host. The CUDA sender drives it.

The sender owns a buffer of a few *slots*, which the receiver opens once. A piece is copied into a slot, and a call then
has the receiver copy it out into its reservation. The frame leaves only when all those calls are answered, so a death
at any moment can lose the frame, and can never deliver wrong bytes.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterable
from time import monotonic

import torch
from torch import Tensor

from farcall.rpc import streams, timing
from farcall.rpc.codec import device_buffers, ipc_memory
from farcall.rpc.codec.ipc_memory import IpcHandle, OpenedMemory
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.runtime.futures import Future

from .bookkeeping import bookkeeping
from .request import this_request

SLOT_BYTES = 8 << 20
_SLOTS = 2  # One is filled while the other is read.
_PROBE_BYTES = 4096
_numbers = itertools.count()


class IpcSlot:
    def __init__(self, buffer: Tensor, offset: int) -> None:
        self.offset = offset
        self.memory = buffer[offset : offset + SLOT_BYTES]
        self.is_filling = False
        self.reading: Future[None] | None = None

    def is_free(self) -> bool:
        return not self.is_filling and (self.reading is None or self.reading.done())


class IpcRoute:
    """Only the CUDA sender's thread changes it."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.slots: list[IpcSlot] = []  # It has them once it is proven.
        self.is_on_trial = False
        self.refusal = "FARCALL_CUDA_IPC is 0" if os.environ.get("FARCALL_CUDA_IPC") == "0" else ""

    def free_slot(self) -> IpcSlot | None:
        return next(filter(IpcSlot.is_free, self.slots), None)


class IpcTrial:
    """A new buffer, with random bytes on their way into it. The receiver must find them there."""

    def __init__(self, gpu: torch.device) -> None:
        self.expected = os.urandom(_PROBE_BYTES)
        probe = device_buffers.pinned(_PROBE_BYTES).copy_(torch.frombuffer(bytearray(self.expected), dtype=torch.uint8))
        # A handle covers the allocator's whole segment, and those of this stream hold none of the program's tensors.
        with streams.UsingStreams([streams.for_transfers(gpu).departures]):
            buffer = torch.empty(_SLOTS * SLOT_BYTES, dtype=torch.uint8, device=gpu)
            self.handle = ipc_memory.export(buffer)
        self.written = ipc_memory.write(buffer[:_PROBE_BYTES], probe)
        self.slots = [IpcSlot(buffer, index * SLOT_BYTES) for index in range(_SLOTS)]


@bookkeeping
def open_buffer(route: int, handle: IpcHandle, target: torch.device, expected: bytes) -> None:
    """Raises unless the expected bytes reach the target GPU by the way that pieces will take."""
    peer = this_request().peer
    opened = OpenedMemory(handle)
    try:
        probe = device_buffers.allocate(len(expected), target)
        opened.read(0, probe)
        on_host, downloaded = device_buffers.download(probe)
        assert downloaded is not None
        downloaded.synchronize()
        if on_host.numpy().tobytes() != expected:
            raise RuntimeError("it read other bytes than were written")
    except BaseException:
        opened.close()
        raise
    peer.ipc_buffers[route] = opened
    if peer.lost:  # The loss may have been dealt with just before the buffer was added.
        release(peer)


@bookkeeping
def read_slot(route: int, offset: int, size: int, frame: int, place: int, start: int) -> None:
    peer = this_request().peer
    reservation = peer.reservations.get(frame)
    if reservation is not None:
        peer.ipc_buffers[route].read(offset, reservation.buffers[place][start : start + size])


def release(peer: Peer) -> list[threading.Thread]:
    """Closing a buffer may wait for kernels, even for ever, so a daemon does it. Returns those that it has started."""
    peer.ipc_routes.clear()
    closers = []
    for route in list(peer.ipc_buffers):
        opened = peer.ipc_buffers.pop(route, None)
        if opened is not None:
            closer = threading.Thread(target=opened.close, name="farcall-ipc-close", daemon=True)
            try:
                closer.start()
            except RuntimeError:  # Python is exiting, or has no thread to give.
                opened.close()
            else:
                closers.append(closer)
    return closers


def release_all(peers: Iterable[Peer]) -> None:
    deadline = monotonic() + timing.CLOSING_FUNCTIONS
    for closer in [closer for peer in peers for closer in release(peer)]:
        closer.join(max(deadline - monotonic(), 0))
