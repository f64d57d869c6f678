"""The reader's side of `postings`. It keeps its mappings, since filling their page tables costs as much as a copy."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from time import monotonic
from typing import Any

import numpy as np

from farcall.backends import timing

from . import arena, segments
from .buffers import BufferPool
from .segments import DOOR, STAMP_BYTES, WHOLE, Layout, Posting, Stretch

_MOST_VIEWS = 32  # Each costs a descriptor. The stretches of one that is forgotten stay locked until all are free.
_PRESENT, _SWAPPED = 4, 2  # The top three bits of an entry in /proc/self/pagemap, for a page that is no file's.

_forks_begun: list[None] = []
_forks_ended: list[None] = []


class _View:
    """One private mapping of a sheet. It serves one reading at a time, since each must be able to write."""

    def __init__(self, posting: Posting) -> None:
        if os.readlink(posting.path) != (expected := f"/memfd:{posting.name} (deleted)"):
            raise FileNotFoundError(posting.path)
        self.name, self._fd = posting.name, os.open(posting.path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._fd).atexit = False
        if os.readlink(f"/proc/self/fd/{self._fd}") != expected:  # The number has gone to another file meanwhile.
            raise FileNotFoundError(posting.path)
        self._mapping = arena.map_private(self._fd, 0, os.fstat(self._fd).st_size)
        self.lent: list[tuple[weakref.ref[Any], Stretch]] = []
        self.used_at, self._forks = 0.0, 0

    def lend(self, posting: Posting, pool: BufferPool) -> list[memoryview] | None:
        if self.used_at and self._may_be_written():
            self._mapping.madvise(mmap.MADV_DONTNEED)
        self.used_at, self._forks = monotonic(), len(_forks_ended)
        segments.lock(self._fd, WHOLE)
        if self._mapping[:STAMP_BYTES] != posting.stamp:
            segments.unlock(self._fd, WHOLE)
            return None
        layout, sizes, parts = Layout(posting.sizes), posting.sizes, {}
        for place, stretch in layout.large.items():
            array = np.frombuffer(self._mapping, np.uint8, sizes[place], stretch[0])
            self.lent.append((weakref.ref(array), stretch))
            parts[place] = array.data
        if small := layout.small:
            starts, lengths = [layout.starts[each] for each in small], [sizes[each] for each in small]
            parts.update(zip(small, pool.gather(memoryview(self._mapping), starts, lengths), strict=True))
        segments.unlock(self._fd, (layout.small_from, 0))
        segments.unlock(self._fd, DOOR)
        return [parts[place] for place in range(len(sizes))]

    def _may_be_written(self) -> bool:
        """A page that was written is this process's own, and would hide the sheet's."""
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) // mmap.PAGESIZE
        size = 8 * (len(self._mapping) // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as table:
                entries = os.pread(table.fileno(), size, 8 * first)
        except OSError:
            return True
        flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
        return len(entries) < size or bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())

    def take_back(self, piecemeal: bool) -> bool:
        """Unlock what the program has dropped. Returns False if a fork shares the locks, which must then stay."""
        if not self.lent:
            return True
        dropped = {stretch for array, stretch in self.lent if array() is None}
        if len(_forks_begun) != self._forks:
            return False
        if len(dropped) == len(self.lent):
            self.lent = []
            segments.unlock(self._fd, WHOLE)
        elif piecemeal:
            self.lent = [each for each in self.lent if each[1] not in dropped]
            for stretch in dropped:
                self._mapping.madvise(mmap.MADV_DONTNEED, *stretch)
                segments.unlock(self._fd, stretch)
        return True


class SegmentReader:
    """For one thread at a time. A view is out of the list while it changes, so Ctrl-C only costs that view."""

    def __init__(self) -> None:
        self._views: list[_View] = []
        _readers.add(self)

    def read(self, posting: Posting) -> list[memoryview] | None:
        """The parts, each the reader's own. None if the posting is withdrawn, or out of this process's reach."""
        self._take_back(piecemeal=len(self._views) >= _MOST_VIEWS)
        idle = [each for each in self._views if each.name == posting.name and not each.lent]
        try:
            view = self._views.pop(self._views.index(idle[0])) if idle else _View(posting)
            parts = view.lend(posting, BufferPool())
        except OSError:
            return None
        self._views = [*self._views[1 - _MOST_VIEWS :], view]
        return parts

    def _take_back(self, piecemeal: bool) -> None:
        views, self._views = self._views, []
        self._views = [each for each in views if each.take_back(piecemeal)]

    def trim(self) -> bool:
        """Returns whether there may be more to do later."""
        self._take_back(piecemeal=True)
        oldest_kept = monotonic() - timing.IDLE_MEMORY
        self._views = [each for each in self._views if each.lent or each.used_at > oldest_kept]
        return bool(self._views)

    def close(self) -> None:
        self._views = []


def _close_in_child() -> None:
    for reader in list(_readers):
        reader.close()
    _forks_ended[:] = _forks_begun


_readers: weakref.WeakSet[SegmentReader] = weakref.WeakSet()
os.register_at_fork(
    before=lambda: _forks_begun.append(None),
    after_in_parent=lambda: _forks_ended.append(None),
    after_in_child=_close_in_child,
)
