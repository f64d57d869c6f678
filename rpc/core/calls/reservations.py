"""Sets room aside for the device buffers of a frame that is still to come. The peer's CUDA sender calls these."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import cuda

from farcall.rpc.codec import device_buffers
from farcall.rpc.codec.device_buffers import Reservation
from farcall.rpc.core.cluster.peer import Peer

from .bookkeeping import bookkeeping
from .request import current_request

Sizes = dict[torch.device, int]

# TensorPipe aborts the process if it cannot allocate, and the program's threads go on allocating after a promise.
_SPARE_BYTES = 512 << 20
_promises: weakref.WeakSet[Reservation] = weakref.WeakSet()
_promising = threading.Lock()


def has_room_for(sizes: Sizes) -> bool:
    """What torch has cached does not count, as it belongs to other streams. Raises if a GPU has failed."""
    for gpu, size in sizes.items():
        cuda.default_stream(gpu).record_event()
        free, total = cuda.mem_get_info(gpu)
        if (share := cuda.get_per_process_memory_fraction(gpu)) < 1:
            free = min(free, int(share * total) - cuda.memory_reserved(gpu))
        if free < size + _SPARE_BYTES:
            return False
    return True


def _sender() -> Peer:
    request = current_request.get()
    assert request is not None
    return request.peer


def _landing_for(frame: int) -> Reservation:
    landing = (peer := _sender()).reservations.setdefault(frame, Reservation())
    if peer.lost:  # Its landings may have been cleared already.
        peer.reservations.clear()
    return landing


@bookkeeping
def promise(frame: int, sizes: Sizes) -> bool:
    """Whether the backend may bring this many bytes to each GPU."""
    with _promising:
        needed = {gpu: size + sum(each.promised.get(gpu, 0) for each in _promises) for gpu, size in sizes.items()}
        if is_granted := _sender().may_carry_devices and has_room_for(needed):
            _promises.add(landing := _landing_for(frame))
            landing.promised = sizes
    return is_granted


@bookkeeping
def allocate(frame: int, loads: dict[int, tuple[int, torch.device]]) -> None:
    """For loads that come in pieces, by their place among the parts."""
    _landing_for(frame).buffers = {place: device_buffers.allocate(*load) for place, load in loads.items()}


@bookkeeping
def fill(frame: int, place: int, start: int, piece: np.ndarray[Any, Any]) -> None:
    if (landing := _sender().reservations.get(frame)) is not None:
        device_buffers.upload(landing.buffers[place], start, torch.from_numpy(piece))


@bookkeeping
def forget(frame: int) -> None:
    _sender().reservations.pop(frame, None)
