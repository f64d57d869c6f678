"""Keeps CUDA work in order when a value passes from one thread's streams to another's.

Until the program has initialised CUDA, all is on the default streams, and nothing here loads the driver to learn that.
"""

from __future__ import annotations

import functools
import gc
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, cuda

from farcall.rpc import torch_private

P = ParamSpec("P")
T = TypeVar("T")

_is_cuda = inspect.getattr_static(Tensor, "is_cuda").__get__  # A subclass cannot override it.
# torch has a pool for each priority, whose streams it hands out in turn. TensorPipe and most programs use priority 0.
_CALL_PRIORITY = -1
_TRANSFER_PRIORITY = -2
_POOL_SIZE = 32
_MANY_OBJECTS = 1000
# Through these, most of the process can be reached.
_OPAQUE = (type, ModuleType, FunctionType, FrameType, threading.Thread, logging.Logger)
_OWN_CLASSES = ("<class 'farcall.rpc.", "<class 'farcall.rref.")


def current() -> list[cuda.Stream]:
    """This thread's current streams, other than default ones."""
    if not cuda.is_initialized():
        return []
    return [cuda.current_stream(gpu) for gpu in range(cuda.device_count()) if torch_private.current_raw_stream(gpu)]


def switch_to(streams: Iterable[cuda.Stream]) -> None:
    """Make these current, and on the other GPUs the default ones."""
    if not streams and not cuda.is_initialized():
        return
    wanted = {each.device_index: cuda.default_stream(each.device_index) for each in current()}
    for gpu, stream in (wanted | {each.device_index: each for each in streams}).items():
        with cuda.device(gpu):  # Setting a stream also sets the device.
            cuda.set_stream(stream)


class UsingStreams:
    def __init__(self, streams: Iterable[cuda.Stream] = ()) -> None:
        self._streams = streams

    def __enter__(self) -> None:
        self._outer = current()
        switch_to(self._streams)

    def __exit__(self, *_: object) -> None:
        switch_to(self._outer)


class _TransferStreams(NamedTuple):
    departures: cuda.Stream
    arrivals: cuda.Stream


@functools.cache
def for_transfers(gpu: torch.device) -> _TransferStreams:
    """Nothing that farcall puts on them waits for a kernel of the program's."""
    return _TransferStreams(cuda.Stream(gpu, _TRANSFER_PRIORITY), cuda.Stream(gpu, _TRANSFER_PRIORITY))


def for_call(gpu: torch.device) -> cuda.Stream:
    """The next one that is idle, if any is. It follows what the program has put on the default stream."""
    for _ in range(_POOL_SIZE):
        stream = cuda.Stream(gpu, _CALL_PRIORITY)
        if stream.query():
            break
    stream.wait_stream(cuda.default_stream(gpu))
    return stream


class Marks:
    """The point that the current streams have reached. It holds no tensor.

    A default stream gets no event, since most programs use no other. Whoever follows it waits for all that it has then.
    """

    __slots__ = ("_points", "_protected")

    def __init__(self) -> None:
        self._points = {stream.device_index: (stream, stream.record_event()) for stream in current()}
        self._protected: set[cuda.Stream] = set()

    def follow(self, value: object) -> None:
        """Make the value, as it was left at that point, safe on this thread's current streams."""
        followers = []
        for gpu in {*self._points, *[each.device_index for each in current()]}:
            stream = cuda.current_stream(gpu)
            if gpu not in self._points:
                stream.wait_stream(cuda.default_stream(gpu))
            else:
                marked_stream, event = self._points[gpu]
                if stream == marked_stream:
                    continue
                stream.wait_event(event)
            followers.append(stream)
        # A large value, such as a replay buffer, is looked through only once for each stream.
        if not self._protected.issuperset(followers):
            object_count = protect(value)
            if object_count > _MANY_OBJECTS:
                self._protected.update(followers)


def mark() -> Marks | None:
    return Marks() if cuda.is_initialized() else None


def protect(value: object) -> int:
    """Keep torch from reusing the memory of the value's CUDA tensors while the current streams may still read it.

    Returns how many objects it saw.
    """
    count = 0
    with torch.DisableTorchFunction(), torch_private.DisableDispatch():
        for kind, alike in objects_in(value):
            count += len(alike)
            if issubclass(kind, Tensor):
                for tensor in filter(_is_cuda, alike):
                    _protect_tensor(tensor)
    return count


def _protect_tensor(tensor: Tensor) -> None:
    inner = torch.func.debug_unwrap(tensor)  # `vmap` and the like wrap a tensor where no attribute leads to it.
    if inner is not tensor:
        protect(inner)
        return
    has_own_storage = tensor.layout is torch.strided and (tensor.is_nested or tensor.is_quantized)
    for piece in (tensor,) if has_own_storage else dense_pieces(tensor):
        record_stream(piece, cuda.current_stream(piece.device))


def record_stream(tensor: Tensor, stream: cuda.Stream) -> None:
    """For a tensor with a storage of its own. `protect` takes any.

    torch's method corrupts the heap on a conjugate or negative view, and refuses some other kinds. So for those the
    stream is recorded on a plain tensor with the same storage.
    """
    if torch_private.is_zero_tensor(tensor):  # It has no memory.
        return
    if tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized:
        tensor = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    Tensor.record_stream(tensor, stream)


def objects_in(value: object, most: int = sys.maxsize) -> Iterator[tuple[type, list[Any]]]:
    """What the value leads to, in lists of one type. It looks as the garbage collector does, so no user code runs."""
    seen: dict[int, object] = {}
    pending = [value]
    while pending and len(seen) < most:
        # It goes deep first, so that it reaches some tensors even of a value that has too many objects.
        fresh = {id(each): each for each in pending[-_MANY_OBJECTS:] if id(each) not in seen}
        del pending[-_MANY_OBJECTS:]
        seen |= fresh
        by_kind: dict[int, list[Any]] = {}
        for each in fresh.values():
            by_kind.setdefault(id(type(each)), []).append(each)
        for alike in by_kind.values():
            kind = type(alike[0])
            yield kind, alike
            if not (issubclass(kind, _OPAQUE) or type.__repr__(kind).startswith(_OWN_CLASSES)):
                pending += gc.get_referents(*alike)


def dense_pieces(tensor: Tensor) -> Sequence[Tensor]:
    """The strided tensors that hold its elements."""
    if tensor.layout is torch.sparse_coo:
        return torch_private.sparse_indices(tensor), torch_private.sparse_values(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    # A subclass that wraps other tensors has them among its attributes.
    is_plain = not (
        tensor.is_nested or tensor.is_quantized or torch_private.dispatch_keys(tensor).has(torch.DispatchKey.Python)
    )
    return (tensor,) if is_plain else ()


def on_default_streams(function: Callable[P, T]) -> Callable[P, T]:
    """Have a function's kernels run on the default streams, in order with those of its caller before and after."""

    @functools.wraps(function)
    def ordered(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (cuda.is_initialized() and current()):
            return function(*args, **kwargs)
        before = Marks()
        with UsingStreams():
            before.follow((args, kwargs))
            result = function(*args, **kwargs)
            after = Marks()
        after.follow(result)
        return result

    return ordered
