"""The tensors of a message that come from a GPU or go to one. They travel in a few flat *device buffers*.

Sending them never waits for a stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, cuda

from farcall.backends.base import ARRIVING_ON, Part
from farcall.rpc import streams, torch_private
from farcall.rpc.errors import RpcError

from . import failures
from .reducing import PickledCall, identity
from .tensors import DTYPE_NAMES, DTYPES, as_dense

# A smaller tensor shares a buffer, and is copied out of it on arrival. That costs a GPU far less than a transfer does.
OWN_BUFFER_FROM = 1 << 20
# Less than this fits the mailbox. Neither the carrier nor a stream for the transfer is worth the time that it takes.
SMALL_BUFFER = 32 << 10

# For each buffer, the device that it goes to, and the number, dtype, shape and strides of each tensor in it. Tensors
# are numbered as the pickler meets them. This is sent with each message, and plain tuples pickle much faster.
Manifest = list[tuple[str, list[tuple[int, str, tuple[int, ...], tuple[int, ...]]]]]


class DeviceBuffer:
    """A copy of some tensors' bytes, taken in the order of the current stream. It stands among a frame's parts."""

    __slots__ = ("buffer", "nbytes", "stream", "taken", "target")

    def __init__(self, sources: list[Tensor], target: torch.device) -> None:
        source = sources[0].device
        sizes = [len(each) for each in sources]
        self.nbytes = sum(sizes)
        self.target = target
        is_small = self.nbytes < SMALL_BUFFER and len(sources) == 1 and source.type == "cuda"
        try:
            self.buffer = (
                pinned(self.nbytes) if is_small else torch.empty(self.nbytes, dtype=torch.uint8, device=source)
            )
        except torch.OutOfMemoryError:
            self.buffer = pinned(self.nbytes)
        if len(sources) == 1:
            self.buffer.copy_(sources[0], non_blocking=True)
        else:
            torch_private.copy_each(self.buffer.split(sizes), sources, non_blocking=True)
        self.stream = cuda.current_stream(source) if source.type == "cuda" else None
        self.taken = None if self.stream is None else self.stream.record_event()

    def finished(self) -> Tensor:
        """The buffer, for use in the order of the stream that took it. It waits only if that is in host memory."""
        if self.buffer.is_cpu and self.taken is not None:
            self.taken.synchronize()
        return self.buffer


class Reservation:
    """What a receiver sets aside for the device buffers of a frame that is still to come."""

    def __init__(self) -> None:
        self.promised: dict[torch.device, int] = {}  # Bytes that the backend will allocate.
        self.buffers: dict[int, torch.Tensor] = {}  # For those that come in pieces, by their place among the parts.


class _TensorGroup(NamedTuple):
    """The tensors that will share one buffer."""

    target: torch.device
    layouts: list[Any]  # As in a `Manifest`.
    sources: list[Tensor]


class DeviceBufferBuilder:
    """Collects the tensors while their message is pickled."""

    def __init__(self) -> None:
        self._count = 0
        self._streams: dict[torch.device, cuda.Stream] = {}  # The current ones, which are slow to look up.
        self._groups: dict[object, _TensorGroup] = {}

    def add(self, tensor: Tensor, target: torch.device) -> int:
        """For a strided tensor with elements. A view sends its own elements; a dense one keeps its strides."""
        source = tensor.device
        if tensor.is_cuda:
            if source not in self._streams:
                self._streams[source] = cuda.current_stream(source)
            # It may belong to another stream, and be freed before this one has read it.
            streams.record_stream(tensor, self._streams[source])
        tensor = as_dense(tensor)
        number = self._count
        self._count += 1
        key = number if tensor.nbytes >= OWN_BUFFER_FROM else (source, target)
        if key not in self._groups:
            self._groups[key] = _TensorGroup(target, [], [])
        group = self._groups[key]
        group.layouts.append((number, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride()))
        group.sources.append(_bytes_of(tensor))
        return number

    def take(self) -> tuple[Manifest, list[DeviceBuffer]]:
        groups = self._groups.values()
        manifest = [(str(group.target), group.layouts) for group in groups]
        return manifest, [DeviceBuffer(group.sources, group.target) for group in groups]


def _bytes_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def empty(dtype: str, shape: tuple[int, ...], device: str) -> Tensor:
    return torch.empty(shape, dtype=DTYPES[dtype], device=device)


def pinned(size: int) -> Tensor:
    """torch caches pinned memory, and reuses it only once the copies that use it are over."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def download(buffer: Tensor) -> tuple[Tensor, cuda.Event | None]:
    """Begin to copy finished bytes to the host. Returns where they will be, and the event that ends the copy."""
    if buffer.is_cpu:
        return buffer, None
    stream = streams.for_transfers(buffer.device).departures
    with streams.UsingStreams([stream]):
        return pinned(len(buffer)).copy_(buffer, non_blocking=True), stream.record_event()


def allocate(size: int, target: torch.device) -> Tensor:
    """A buffer for `upload` to fill."""
    if target.type == "cpu":
        return torch.empty(size, dtype=torch.uint8, device=target)
    stream = streams.for_transfers(target).arrivals
    with streams.UsingStreams([stream]):
        buffer = torch.empty(size, dtype=torch.uint8, device=target)
    setattr(buffer, ARRIVING_ON, stream)
    return buffer


def upload(buffer: Tensor, start: int, piece: Tensor) -> None:
    place = buffer[start : start + len(piece)]
    if buffer.is_cpu:
        place.copy_(piece)
    else:
        with streams.UsingStreams([getattr(buffer, ARRIVING_ON)]):
            place.copy_(pinned(len(piece)).copy_(piece), non_blocking=True)


def unpack(manifest: Manifest, parts: Sequence[Part]) -> dict[int, Tensor]:
    """The tensors by number, each in memory of its own, and safe on the current stream."""
    tensors: dict[int, Tensor] = {}
    for (name, entries), part in zip(manifest, parts, strict=True):
        target = torch.device(name)
        buffer = _moved_to(target, part)
        if len(entries) == 1:
            _, dtype, shape, strides = entries[0]
            made = [empty(dtype, (0,), name).set_(buffer.untyped_storage(), 0, shape, strides)]
        else:
            made = [
                torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=target)
                for _, dtype, shape, strides in entries
            ]
            torch_private.copy_each(list(map(_bytes_of, made)), buffer.split([each.nbytes for each in made]))
        # The program may use a tensor on the default stream, and may keep it inside an object where nobody can find it.
        if buffer.is_cuda and streams.current():
            default = cuda.default_stream(target)
            for tensor in made:
                tensor.record_stream(default)
        tensors.update(zip([number for number, _, _, _ in entries], made, strict=True))
    return tensors


def _moved_to(target: torch.device, part: Part) -> Tensor:
    buffer = part if isinstance(part, Tensor) else torch.frombuffer(part, dtype=torch.uint8)
    if buffer.is_cpu and target.type == "cuda":
        if buffer.nbytes < SMALL_BUFFER:
            return buffer.pin_memory().to(target, non_blocking=True)
        on_host = buffer
        buffer = allocate(len(on_host), target)
        upload(buffer, 0, on_host)
    if buffer.is_cuda:
        stream = cuda.current_stream(buffer.device)
        arriving_on = getattr(buffer, ARRIVING_ON, stream)
        if arriving_on != stream:
            stream.wait_stream(arriving_on)
        buffer.record_stream(stream)
    return buffer.to(target)  # This copies only in a worker's call to itself, from one GPU to another.


def gpu_failure(error: BaseException, worker: str) -> tuple[type[Exception], str] | None:
    """If the error comes from this worker's GPU: what to raise, and the cause in words."""
    if issubclass(type(error), torch.OutOfMemoryError):
        text = failures.text_of(error)
        return torch.OutOfMemoryError, f"the GPU of {worker!r} is full. Send less, or free some memory there. {text}"
    if issubclass(type(error), torch.AcceleratorError):
        text = failures.text_of(error).partition("\n")[0]
        return RpcError, f"the GPU of {worker!r} has failed ({text}). That seldom passes, so restart the worker."
    return None


class AlongAnyMap(PickledCall):
    """Wraps a value whose CUDA tensors may arrive on any GPU, as gradients may. It arrives as that value.

    They take a device map of either direction, or else arrive on the CPU. So do those that follow it in its message.
    """

    def __init__(self, value: object) -> None:
        super().__init__(identity, value)
