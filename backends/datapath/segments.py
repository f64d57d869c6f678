"""The format of shared memory in which one process posts parts, and from which any other on its host can map them.

A *sheet* is a memfd with one posting. A reader opens it through /proc and maps it privately, so it may write. It holds
a read lock on each stretch that it uses. The lock belongs to the open file, which the mapping keeps, so it passes to
forks and ends with a death. So the poster can see which pages are free to use again.

A sheet begins with its posting's stamp. The poster wipes that before it looks at the locks, and a reader checks it
after taking one, so one of the two always sees the other.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from .buffers import LARGE_PART

STAMP_BYTES = 16
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # Linux's, which a Python that was built against an old libc lacks.
_F_RDLCK, _F_WRLCK, _F_UNLCK = range(3)
_LOCK = struct.Struct("hhqqi4x")

Stretch = tuple[int, int]  # A start and a size. Size 0 goes on to the end.
WHOLE, DOOR = (0, 0), (0, mmap.PAGESIZE)


class Posting(NamedTuple):
    """Where a reader finds the parts."""

    path: str
    name: str
    stamp: bytes
    sizes: list[int]


class Layout:
    """The large parts come first, on pages of their own."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.starts, end = [0] * len(sizes), mmap.PAGESIZE
        self.large: dict[int, Stretch] = {}  # By their place among the parts.
        for place, size in enumerate(sizes):
            if size >= LARGE_PART:
                self.large[place] = end, (pages := -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
                self.starts[place], end = end, end + pages
        self.small_from, self.small = end, [place for place in range(len(sizes)) if place not in self.large]
        for place in self.small:
            self.starts[place], end = end, end + sizes[place]
        self.end = end


def _ask(fd: int, command: int, kind: int, stretch: Stretch) -> int:
    import fcntl

    return int(_LOCK.unpack(fcntl.fcntl(fd, command, _LOCK.pack(kind, os.SEEK_SET, *stretch, 0)))[0])


def lock(fd: int, stretch: Stretch) -> None:
    _ask(fd, _F_OFD_SETLK, _F_RDLCK, stretch)


def unlock(fd: int, stretch: Stretch) -> None:
    _ask(fd, _F_OFD_SETLK, _F_UNLCK, stretch)


def is_locked(fd: int, stretch: Stretch) -> bool:
    """Through some other open file."""
    return _ask(fd, _F_OFD_GETLK, _F_WRLCK, stretch) != _F_UNLCK
