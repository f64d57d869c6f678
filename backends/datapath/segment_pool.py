"""The writer's side of `segments`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from time import monotonic

from farcall.backends.locks import locked

from . import arena
from .buffers import LARGE_PART, has_room_for, scatter
from .segment_reader import SegmentReader
from .segments import STAMP_BYTES, Layout, PageLocks, Pages, SegmentLocation

# Each file costs a descriptor, so further segments share these. One file for all would do, but once its writer is dead
# nobody frees a part of a file, and a reader that kept one tensor would keep every value.
MAX_FILES = 16
_KEPT_BYTES = 64 << 20  # In retired segments, when one of another size is needed.
_MAX_TRIED = 32  # Asking whether a retired segment is free costs a system call.


class _SegmentFile:
    """It is closed with its last segment. No range is given out twice: a freed one is a hole, and costs nothing."""

    def __init__(self) -> None:
        self.name = f"farcall-{os.urandom(8).hex()}"
        self.fd = arena.new_memfd(self.name)
        self.size = 0
        weakref.finalize(self, os.close, self.fd).atexit = False


class SharedSegment:
    def __init__(self, file: _SegmentFile, size: int) -> None:
        self._file = file
        self._offset = file.size
        try:
            os.posix_fallocate(file.fd, file.size, size)  # A lack of memory is then an error here, and no SIGBUS later.
            self.memory = arena.map_shared(file.fd, file.size, size)
        except OSError:
            os.ftruncate(file.fd, file.size)
            raise
        file.size += size
        self._locks = PageLocks(file.fd, self._offset)
        self._filled: list[Pages] = []
        self.size = size
        self.has_holes = False

    def write(self, parts: Sequence[memoryview]) -> SegmentLocation:
        sizes = [len(part) for part in parts]
        layout = Layout(sizes)
        scatter(memoryview(self.memory), layout.starts, parts)
        return self.stamp(layout, sizes)

    def stamp(self, layout: Layout, sizes: list[int]) -> SegmentLocation:
        """Let readers in. Tell them the location only once the parts are written."""
        self._filled = [*layout.large.values(), layout.rest]
        stamp = os.urandom(STAMP_BYTES)
        self.memory[:STAMP_BYTES] = stamp
        path = f"/proc/{os.getpid()}/fd/{self._file.fd}"
        return SegmentLocation(path, self._file.name, self._offset, self.size, stamp, sizes)

    def withdraw(self) -> bool:
        """Let no new reader in. Returns whether none is left."""
        self.memory[:STAMP_BYTES] = bytes(STAMP_BYTES)
        return not self._locks.is_locked_elsewhere(Pages(0, self.size))

    def free_unused(self) -> bool:
        """Withdraw, and free the pages that no reader uses, whoever has them mapped. Returns whether that was all."""
        self.has_holes = True
        if self.withdraw():
            arena.punch(self.memory, 0, self.size)
            return True
        still_used = []
        for pages in self._filled:
            if self._locks.is_locked_elsewhere(pages):
                still_used.append(pages)
            elif pages.size:
                arena.punch(self.memory, pages.start, pages.size)
        self._filled = still_used
        return False


class SegmentPool:
    """All the segments that one worker writes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._files: weakref.WeakSet[_SegmentFile] = weakref.WeakSet()
        self._retired: dict[SharedSegment, float] = {}  # With the time, oldest first.

    @locked
    def take(self, part_sizes: Sequence[int]) -> SharedSegment | None:
        """One that was used before if possible, since fresh memory is slow. None if there can be none."""
        size = Layout(part_sizes).size
        candidates = [each for each in self._retired.copy() if each.size == size and not each.has_holes]
        for segment in reversed(candidates[-_MAX_TRIED:]):  # Newest first, so that a surplus grows old and is freed.
            if segment.withdraw():
                del self._retired[segment]
                self._free_spares(size)
                return segment
        self._free_oldest(max(_KEPT_BYTES, size))
        if not has_room_for(size):
            self.trim(monotonic())
        with contextlib.suppress(OSError):
            if _is_supported() and has_room_for(size):
                return SharedSegment(self._choose_file(), size)
        return None

    def _free_spares(self, size: int) -> None:
        """Readers may give several versions back at once. Large ones are not worth keeping until they are idle."""
        spares = [each for each in self._retired.copy() if each.size == size > _KEPT_BYTES]
        for segment in spares[-_MAX_TRIED:]:
            if segment.withdraw() and segment.free_unused():
                del self._retired[segment]

    def _free_oldest(self, kept_bytes: int) -> None:
        """Values that keep changing in size would otherwise leave a segment of each size behind."""
        retired = list(self._retired.copy())
        excess = sum(each.size for each in retired) - kept_bytes
        for segment in retired:
            if excess <= 0:
                return
            excess -= segment.size
            if segment.free_unused():
                del self._retired[segment]

    def _choose_file(self) -> _SegmentFile:
        files = list(self._files)
        if len(files) >= MAX_FILES:
            return min(files, key=lambda file: file.size)
        file = _SegmentFile()
        self._files.add(file)
        return file

    def retire(self, segment: SharedSegment) -> None:
        """Its value is no longer offered, though readers may still use it. Safe in a destructor."""
        self._retired[segment] = monotonic()

    @locked
    def trim(self, retired_by: float) -> bool:
        """Free what no reader uses of the segments that were retired by then. Returns whether more may come free."""
        for segment, retired_at in self._retired.copy().items():
            if retired_at <= retired_by and segment.free_unused():
                del self._retired[segment]
        return bool(self._retired)

    @locked
    def close(self) -> None:
        """What readers still use goes with its file."""
        self.trim(monotonic())
        self._retired.clear()


@functools.cache
def _is_supported() -> bool:
    """Sandboxes that imitate Linux need not keep a lock for a mapping."""
    if sys.platform != "linux" or not arena.available():
        return False
    segment = SharedSegment(_SegmentFile(), Layout([LARGE_PART]).size)
    parts = SegmentReader().read(segment.write([memoryview(bytearray(LARGE_PART))]))
    return parts is not None and not segment.withdraw()
