"""A segment: shared memory into which one process writes a value's parts, and which any other on its host can map.

A segment is a range of a memfd. A reader opens the file through /proc and maps the range privately, so it may write. It
holds a read lock on the pages that it uses. The lock belongs to the open file, which the mapping keeps, so it passes to
forks and ends with a death. So the writer can see which pages are free to use again.

The first page holds a stamp, which is new for each value. The writer wipes it before it looks at the locks, and a
reader checks it after taking one, so one of the two always sees the other.

Messages do not use segments. A message has one receiver, which may write to the very pages and gives them back with one
store (see `arena.py`). That is much quicker, but cannot serve several readers that may each write, or die.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from . import arena
from .buffers import LARGE_PART, size_class

STAMP_BYTES = 16
_LARGEST_STEP = 4 << 20  # Between the sizes of segments. A size class would add half a gigabyte to four.
# These are Linux's values, which a Python that was built against an old libc lacks.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_F_RDLCK, _F_WRLCK, _F_UNLCK = range(3)
_LOCK = struct.Struct("hhqqi4x")


class Pages(NamedTuple):
    """Counted in bytes, from the start of a segment."""

    start: int
    size: int


class SegmentLocation(NamedTuple):
    """Where a reader finds the parts."""

    path: str
    file_name: str
    offset: int
    size: int
    stamp: bytes
    part_sizes: list[int]


class Layout:
    """After the stamp come the same blocks as in an arena, each on pages of its own."""

    def __init__(self, sizes: Sequence[int]) -> None:
        lengths = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in arena.block_sizes(sizes)]
        bounds = list(accumulate(lengths, initial=mmap.PAGESIZE))
        large = [index for index, size in enumerate(sizes) if size >= LARGE_PART]
        self.size = min(size_class(bounds[-1]), -(-bounds[-1] // _LARGEST_STEP) * _LARGEST_STEP)
        self.starts = arena.starts_of(sizes, bounds[:-1])
        self.large = dict(zip(large, map(Pages, bounds, lengths), strict=False))  # By the part's index.
        self.rest = Pages(bounds[len(large)], self.size - bounds[len(large)])  # The small parts, and unused pages.


class PageLocks:
    """The locks on one segment, as seen through one open file."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd = fd
        self._offset = offset

    def lock(self, pages: Pages) -> None:
        self._request(_F_OFD_SETLK, _F_RDLCK, pages)

    def unlock(self, pages: Pages) -> None:
        self._request(_F_OFD_SETLK, _F_UNLCK, pages)

    def is_locked_elsewhere(self, pages: Pages) -> bool:
        return self._request(_F_OFD_GETLK, _F_WRLCK, pages) != _F_UNLCK

    def _request(self, command: int, kind: int, pages: Pages) -> int:
        import fcntl

        if not pages.size:  # The kernel would take it for the rest of the file.
            return _F_UNLCK
        request = _LOCK.pack(kind, os.SEEK_SET, self._offset + pages.start, pages.size, 0)
        return int(_LOCK.unpack(fcntl.fcntl(self._fd, command, request))[0])
