"""The reader's side of `segments`. It keeps its mappings, since filling their page tables costs as much as a copy.

A part that the program keeps holds only its own pages. It holds its whole segment if the reader forks meanwhile or has
parts of more than `MAX_VIEWS`, and its whole file once the writer has ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from time import monotonic
from typing import Any

import numpy as np

from farcall.backends import forks, timing
from farcall.backends.locks import locked

from . import arena
from .buffers import BufferPool
from .segments import STAMP_BYTES, Layout, PageLocks, Pages, SegmentLocation

MAX_VIEWS = 32  # Each costs a descriptor. The pages of one that is forgotten stay locked until all its parts are gone.
# The top three bits of an entry in /proc/self/pagemap, for a page that is no file's.
_PRESENT = 4
_SWAPPED = 2

# Their lengths are counters, which any number of threads can raise at once.
_forks_begun: list[None] = []
_forks_ended: list[None] = []


class _SegmentView:
    """One private mapping of a segment. It serves one read at a time, since each reader must be able to write."""

    def __init__(self, location: SegmentLocation) -> None:
        expected = f"/memfd:{location.file_name} (deleted)"
        if os.readlink(location.path) != expected:
            raise FileNotFoundError(location.path)
        self._fd = os.open(location.path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._fd).atexit = False
        if os.readlink(f"/proc/self/fd/{self._fd}") != expected:  # The number has gone to another file meanwhile.
            raise FileNotFoundError(location.path)
        self._location = location
        self._mapping = arena.map_private(self._fd, location.offset, location.size)
        self._locks = PageLocks(self._fd, location.offset)
        self._whole = Pages(0, location.size)
        self._forks_before_read = 0
        self.lent: dict[Pages, weakref.ref[Any]] = {}  # The arrays through which the program has the large parts.
        self.used_at = 0.0

    def can_read(self, location: SegmentLocation) -> bool:
        own = self._location
        return not self.lent and own.file_name == location.file_name and own.offset == location.offset

    def read(self, location: SegmentLocation) -> list[memoryview] | None:
        if self.used_at and self._may_be_written():
            self._mapping.madvise(mmap.MADV_DONTNEED)
        self.used_at = monotonic()
        self._forks_before_read = len(_forks_ended)
        self._locks.lock(self._whole)
        # If the segment has been freed, a look through the mapping would give it a page again.
        if os.pread(self._fd, STAMP_BYTES, location.offset) != location.stamp:
            self._locks.unlock(self._whole)
            return None
        sizes = location.part_sizes
        layout = Layout(sizes)
        kept = {}
        for index, pages in layout.large.items():
            array = np.frombuffer(self._mapping, np.uint8, sizes[index], pages.start)
            self.lent[pages] = weakref.ref(array)
            kept[index] = array.data
        parts = BufferPool().gather(memoryview(self._mapping), layout.starts, sizes, kept)
        self._locks.unlock(layout.rest)
        self._locks.unlock(Pages(0, mmap.PAGESIZE))
        return parts

    def _may_be_written(self) -> bool:
        """A page that was written is this process's own, and would hide the segment's."""
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) // mmap.PAGESIZE
        size = 8 * (len(self._mapping) // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as table:
                entries = os.pread(table.fileno(), size, 8 * first)
        except OSError:
            return True
        flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
        return len(entries) < size or bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())

    def unlock_dropped(self, part_by_part: bool) -> bool:
        """Unlock what the program has dropped. Returns False if a fork shares the locks, which must then stay."""
        if not self.lent:
            return True
        dropped = [pages for pages, array in self.lent.items() if array() is None]
        if len(_forks_begun) != self._forks_before_read:
            return False
        if len(dropped) == len(self.lent):
            self.lent = {}
            self._locks.unlock(self._whole)
        elif part_by_part:
            for pages in dropped:
                del self.lent[pages]
                self._mapping.madvise(mmap.MADV_DONTNEED, pages.start, pages.size)
                self._locks.unlock(pages)
        return True


class SegmentReader:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._views: list[_SegmentView] = []  # The one that was used last is last.
        _readers.add(self)

    @locked
    def read(self, location: SegmentLocation) -> list[memoryview] | None:
        """The parts, each the reader's own. None if the segment is withdrawn, or out of this process's reach."""
        self._unlock_dropped(part_by_part=len(self._views) >= MAX_VIEWS)
        try:
            view = self._take_view(location)
            parts = view.read(location)
        except OSError:
            return None
        self._views.append(view)
        del self._views[:-MAX_VIEWS]
        return parts

    def _take_view(self, location: SegmentLocation) -> _SegmentView:
        """It leaves the list, so that if the read fails, it goes and takes its locks along."""
        for view in self._views:
            if view.can_read(location):
                self._views.remove(view)
                return view
        return _SegmentView(location)

    def _unlock_dropped(self, part_by_part: bool) -> None:
        self._views = [view for view in self._views if view.unlock_dropped(part_by_part)]

    @locked
    def trim(self) -> bool:
        """Returns whether there may be more to do later."""
        self._unlock_dropped(part_by_part=True)
        oldest_kept = monotonic() - timing.IDLE_MEMORY
        self._views = [view for view in self._views if view.lent or view.used_at > oldest_kept]
        return bool(self._views)

    def close(self) -> None:
        """It takes no lock, since in a forked child the lock's holder may be gone."""
        self._views = []


@contextlib.contextmanager
def _counting_forks() -> Iterator[None]:
    _forks_begun.append(None)
    try:
        yield
    finally:
        _forks_ended.append(None)


def _close_in_child() -> None:
    for reader in list(_readers):
        reader.close()
    _forks_ended[:] = _forks_begun


_readers: weakref.WeakSet[SegmentReader] = weakref.WeakSet()
forks.around.append(_counting_forks)
forks.in_child.append(_close_in_child)
