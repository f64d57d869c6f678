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

from .bookkeeping import bookkeeping
from .request import this_request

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
        share = cuda.get_per_process_memory_fraction(gpu)
        if share < 1:
            free = min(free, int(share * total) - cuda.memory_reserved(gpu))
        if free < size + _SPARE_BYTES:
            return False
    return True


def _reservation_for(frame: int) -> Reservation:
    peer = this_request().peer
    reservation = peer.reservations.setdefault(frame, Reservation())
    if peer.lost:  # The loss may have cleared its reservations just before this one was added.
        peer.reservations.clear()
    return reservation


@bookkeeping
def promise(frame: int, sizes: Sizes) -> bool:
    """Whether the backend may bring this many bytes to each GPU."""
    with _promising:
        needed = {gpu: size + sum(each.promised.get(gpu, 0) for each in _promises) for gpu, size in sizes.items()}
        if not (this_request().peer.may_carry_devices and has_room_for(needed)):
            return False
        reservation = _reservation_for(frame)
        reservation.promised = sizes
        _promises.add(reservation)
        return True


@bookkeeping
def allocate(frame: int, wanted: dict[int, tuple[int, torch.device]]) -> None:
    """For device buffers that come in pieces. `wanted` has their sizes and devices, by their place among the parts."""
    _reservation_for(frame).buffers |= {place: device_buffers.allocate(*each) for place, each in wanted.items()}


@bookkeeping
def fill(frame: int, place: int, start: int, piece: np.ndarray[Any, Any]) -> None:
    reservation = this_request().peer.reservations.get(frame)
    if reservation is not None:
        device_buffers.upload(reservation.buffers[place], start, torch.from_numpy(piece))


@bookkeeping
def forget(frame: int) -> None:
    this_request().peer.reservations.pop(frame, None)
