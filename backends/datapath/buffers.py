"""Private memory for parts: copies, and a pool that keeps large buffers warm."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from farcall.backends import timing
from farcall.backends.base import Part, SendError

from . import compiled, headroom

LARGE_PART = 256 << 10  # From this size a part is worth pages of its own, in the pool or in shared memory.
POOL_BYTES = 256 << 20
_COPY_WITHOUT_GIL_FROM = 2 << 20
_TOO_LARGE_FOR_THE_CACHE = 16 << 20
_bytes_in = attrgetter("nbytes")
_MARGIN_BYTES = 3 << 20
_HEADROOM_CHECKED_FROM = 16 << 20  # The check costs about as much as touching a fresh MiB.


def size_text(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB" if size >= 1 << 20 else f"{size / (1 << 10):.1f} KiB"


class NoMemoryError(SendError):
    def __init__(self, size: int) -> None:
        super().__init__(f"there is not enough memory for its {size_text(size)}")
        self.size = size


class _AddressSpace(ctypes.Array[ctypes.c_ubyte]):
    """Memory that belongs to `owner`. One oversized type serves every length, since making a ctypes type is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 62
    owner: Any


def all_memory(owner: object) -> memoryview:
    """A writable view whose index is the address less one. Its slices keep `owner` alive.

    Slicing it is the cheapest way to see a tensor's bytes, and unlike `Tensor.numpy` it leaves the tensor resizable.
    """
    space = _AddressSpace.from_address(1)
    space.owner = owner
    return memoryview(space).cast("B")


@functools.lru_cache(1024)
def size_class(size: int) -> int:
    """Round up to whole pages and to one of eight steps between powers of two, so that like sizes share buffers."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


def has_room_for(size: int) -> bool:
    return size < _HEADROOM_CHECKED_FROM or size <= headroom.available_bytes()


class Margin:
    """Keeps a little memory free of received messages, since a worker needs some to read and refuse later ones."""

    def __init__(self) -> None:
        self._unchecked = 0

    def remains_after(self, size: int) -> bool:
        """Threads may share one: a lost update only delays the next check."""
        self._unchecked += size
        if self._unchecked < _MARGIN_BYTES // 8:
            return True
        # The margin must be unmapped address space, since memory that malloc holds for one thread is no use to others.
        left = headroom.address_space_left()
        if left < _MARGIN_BYTES:
            return False
        # Near the limit, malloc must also have room of its own. So messages are refused a little early, and are taken
        # again once memory is freed, even if malloc does not unmap it.
        trial = _MARGIN_BYTES if left >= 2 * _MARGIN_BYTES else 2 * _MARGIN_BYTES
        try:
            np.empty(trial, np.uint8)  # Its pages are never touched.
        except MemoryError:
            return False
        self._unchecked = 0
        return True


def copy_into(target: memoryview, start: int, source: memoryview) -> None:
    size = len(source)
    if size < _COPY_WITHOUT_GIL_FROM:
        target[start : start + size] = source
    else:
        np.copyto(np.frombuffer(target, np.uint8, size, start), np.frombuffer(source, np.uint8))


def _scatter(memory: memoryview, starts: Sequence[int], parts: Sequence[memoryview], is_long: bool, /) -> None:
    for start, part in zip(starts, parts, strict=True):
        copy_into(memory, start, part)


def _gather(memory: memoryview, starts: Sequence[int], sizes: Sequence[int], /) -> list[memoryview]:
    return [memoryview(bytearray(memory[start : start + size])) for start, size in zip(starts, sizes, strict=True)]


_scatter_parts = _scatter if compiled.absence else compiled.extension.scatter
_gather_small = _gather if compiled.absence else compiled.extension.gather
_free_spare: Callable[[], None] = (lambda: None) if compiled.absence else compiled.extension.free_spare


def scatter(memory: memoryview, starts: Sequence[int], parts: Sequence[memoryview]) -> None:
    _scatter_parts(memory, starts, parts, sum(map(len, parts)) >= _TOO_LARGE_FOR_THE_CACHE)


def size_of(parts: Sequence[Part]) -> int:
    return sum(map(_bytes_in, parts))


def private_copies(parts: Sequence[Part]) -> list[Part]:
    """Each in memory of its own. Device tensors are left as they are."""
    size = sum([len(part) for part in parts if type(part) is memoryview])
    with contextlib.suppress(MemoryError):
        if has_room_for(size):
            return [memoryview(bytearray(part)) if type(part) is memoryview else part for part in parts]
    raise NoMemoryError(size)


class _Lease(weakref.ref[Any]):
    """A weak reference to the array through which a buffer is lent.

    Its callback runs wherever the program drops the array. It is a builtin, so that no signal can interrupt it.
    """

    __slots__ = ("mapping", "returned_at")
    mapping: mmap.mmap
    returned_at: float


class BufferPool:
    """It has no lock, since destructors use it too. A buffer belongs to the thread that pops it from a deque."""

    def __init__(self, on_use: Callable[[], None] = lambda: None) -> None:
        self.on_use = on_use  # Says that there will be memory to trim.
        self._has_gathered = False
        self._lent: dict[int, _Lease] = {}
        self._returned: deque[_Lease] = deque()
        self._idle: dict[int, deque[_Lease]] = {}  # By size, oldest first.

    def take(self, sizes: Sequence[int]) -> list[memoryview]:
        """A buffer of each size, or else NoMemoryError."""
        return self._for_each(sizes, sum(sizes), self._buffer)

    def copies(self, parts: Sequence[memoryview]) -> list[memoryview]:
        return self._for_each(parts, sum(map(len, parts)), self._copy)

    def gather(
        self, memory: memoryview, starts: Sequence[int], sizes: Sequence[int], kept: Mapping[int, Any]
    ) -> list[Any]:
        """A frame's parts. Those that need no copy are in `kept`, by rising index, and the rest are copied out."""
        if kept:
            starts = [start for index, start in enumerate(starts) if index not in kept]
            sizes = [size for index, size in enumerate(sizes) if index not in kept]
        parts = self._copy_out(memory, starts, sizes) if sizes else []
        for index, part in kept.items():
            parts.insert(index, part)
        return parts

    def _copy_out(self, memory: memoryview, starts: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
        if max(sizes) < LARGE_PART and sum(sizes) < _HEADROOM_CHECKED_FROM:
            if not self._has_gathered:
                self._has_gathered = True
                self.on_use()
            try:
                return _gather_small(memory, starts, sizes)
            except MemoryError:
                _free_spare()  # `copies` frees the idle buffers too, if it must.
        return self.copies([memory[start : start + size] for start, size in zip(starts, sizes, strict=True)])

    def _for_each(self, items: Sequence[Any], total: int, make: Callable[[Any], memoryview]) -> list[memoryview]:
        if self._returned:
            self._collect()
        while True:
            try:
                if has_room_for(total):
                    return list(map(make, items))
            except (MemoryError, OSError):
                pass
            if not self._idle:
                raise NoMemoryError(total)
            self._idle = {}

    def _copy(self, part: memoryview) -> memoryview:
        if len(part) < LARGE_PART:
            return memoryview(bytearray(part))
        copy = self._buffer(len(part))
        copy_into(copy, 0, part)
        return copy

    def _buffer(self, size: int) -> memoryview:
        if size < LARGE_PART:
            return memoryview(bytearray(size))
        try:
            mapping = self._idle[size_class(size)].pop().mapping
        except LookupError:
            # `Margin` would notice too late, since the pool keeps the buffer of a frame that is refused.
            if headroom.address_space_left() < size_class(size) + _MARGIN_BYTES:
                raise MemoryError from None
            mapping = mmap.mmap(-1, size_class(size), flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):
                    mapping.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(mapping, np.uint8, size)
        if len(mapping) <= POOL_BYTES:
            lease = _Lease(array, self._returned.append)
            lease.mapping = mapping
            self._lent[id(lease)] = lease
            self.on_use()
        return array.data

    def _collect(self) -> None:
        room = POOL_BYTES - self.idle_bytes()
        with contextlib.suppress(IndexError):
            while True:
                lease = self._returned.popleft()
                self._lent.pop(id(lease), None)
                size = len(lease.mapping)
                if size <= room:
                    room -= size
                    lease.returned_at = time.monotonic()
                    self._idle.setdefault(size, deque()).append(lease)

    def idle_bytes(self) -> int:
        return sum([size * len(each) for size, each in self._idle.copy().items()])

    def trim(self) -> bool:
        """Unmap the buffers that sat idle. Returns whether there may be more to do later."""
        self._collect()
        oldest_kept = time.monotonic() - timing.IDLE_MEMORY
        for buffers in self._idle.copy().values():
            with contextlib.suppress(IndexError):
                while buffers[0].returned_at <= oldest_kept:
                    buffers.popleft()
        had_gathered = self._has_gathered
        self._has_gathered = False
        if not had_gathered:
            _free_spare()
        return bool(had_gathered or self._lent or self.idle_bytes())

    def close(self) -> None:
        """A buffer that is still lent is unmapped when its last view is dropped."""
        self._lent = {}
        self._idle = {}
        self._returned.clear()
        _free_spare()
