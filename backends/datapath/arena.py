"""An arena: the shared memory through which one worker sends to one other on its host.

It is a memfd, so it has no name, takes no room in /dev/shm and disappears with its last process. The sender cuts it
into blocks. A frame's small parts share one, and each large part has its own.

The first granule is a table with one byte, a *mark*, for each granule. Byte 0 says that the receiver has mapped the
arena. The sender sets the mark of a block's first granule when it lends the block, and the receiver clears it. Then
comes the mailbox, which stays all zeros unless the receiver has the C extension, and then the blocks.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import operator
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from . import compiled
from .buffers import LARGE_PART

ARENA_BYTES = 512 << 20
GRANULE = max(32 << 10, mmap.PAGESIZE)
FIRST_BLOCK = GRANULE + (320 << 10)
MAILBOX = slice(GRANULE, FIRST_BLOCK)
MAY_KEEP = 1  # Added to a block's offset if the receiver may keep the block for as long as it likes.

# Linux's own values and functions, since a Python that was built against an old libc, as conda's is, lacks them.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MAP_POPULATE = 0x8000
_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_COPY_ON_WRITE = mmap.MAP_PRIVATE | _MAP_NORESERVE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t

# The receiver's last use of a block must come before the sender's next. Plain stores ensure that only on x86.
store_release: Callable[..., None]
load_acquire: Callable[[memoryview, int], int]
store_release = operator.setitem if compiled.absence else compiled.extension.store_release
load_acquire = operator.getitem if compiled.absence else compiled.extension.load_acquire


@functools.cache
def available() -> bool:
    """`fcntl` is imported only where it is used, so that farcall works without it, on sockets alone."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        return False
    is_ordered = not compiled.absence or platform.machine() == "x86_64"
    return is_ordered and hasattr(_libc, "memfd_create") and hasattr(mmap, "MADV_REMOVE")


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def new_memfd(name: str) -> int:
    fd = _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))
    os.fchmod(fd, 0o600)
    return fd


@contextlib.contextmanager
def create() -> Iterator[int]:
    """The descriptor of a new arena, for the length of the block."""
    fd = new_memfd("farcall")
    try:
        os.ftruncate(fd, ARENA_BYTES)
        os.posix_fallocate(fd, 0, FIRST_BLOCK)
        yield fd
    finally:
        os.close(fd)


class ArenaEnd:
    """A mapping of a whole arena, with a descriptor of its own."""

    def __init__(self, fd: int) -> None:
        self._mapping = map_shared(fd)
        self._memory = memoryview(self._mapping)
        self.mailbox = self._memory[MAILBOX]
        self.fd = os.dup(fd)

    def disown(self) -> None:
        fd = self.fd
        self.fd = -1  # First, or a child that is forked just now could close the descriptor again.
        if fd >= 0:
            os.close(fd)


def block_sizes(sizes: Sequence[int]) -> list[int]:
    """What a frame needs: a block for each large part, and then one for all the others."""
    large = [size for size in sizes if size >= LARGE_PART] if max(sizes) >= LARGE_PART else []
    return large if len(large) == len(sizes) else [*large, sum(sizes) - sum(large)]


def starts_of(sizes: Sequence[int], offsets: Sequence[int]) -> list[int]:
    """Where the parts lie, given the offsets of those blocks."""
    if len(offsets) == 1:
        return list(accumulate(sizes[:-1], initial=offsets[0]))
    large = iter(offsets)
    small = accumulate([size for size in sizes if size < LARGE_PART], initial=offsets[-1])
    return [next(large if size >= LARGE_PART else small) for size in sizes]


def _remap(mapping: mmap.mmap, fd: int, offset: int, flags: int) -> None:
    """Map the file at the mapping's address. `mmap.mmap(fd, ...)` would keep a descriptor open for each mapping."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    _checked(_libc.mmap(address, len(mapping), protection, flags | _MAP_FIXED, fd, offset))


def map_shared(fd: int, offset: int = 0, size: int = 0) -> mmap.mmap:
    """A block, or else the whole arena."""
    mapping = mmap.mmap(-1, size or ARENA_BYTES, flags=_COPY_ON_WRITE)
    _remap(mapping, fd, offset, mmap.MAP_SHARED | (_MAP_POPULATE if size else 0))
    return mapping


def map_private(fd: int, offset: int, size: int) -> mmap.mmap:
    """Each page is shared with the file until this process writes to it."""
    mapping = mmap.mmap(-1, size, flags=_COPY_ON_WRITE)
    _remap(mapping, fd, offset, _COPY_ON_WRITE)
    return mapping


def make_private(mapping: mmap.mmap, fd: int, offset: int) -> bool:
    """Turn a block's mapping into a copy at the same address. Returns False if there is no memory for that.

    Other threads may read and write the block meanwhile. Populating a private mapping copies each page as a write
    would, and a hole that is later punched in the file does not affect the copies.
    """
    try:
        _remap(mapping, fd, offset, _COPY_ON_WRITE | _MAP_POPULATE)
    except OSError:
        return False
    return True


@functools.cache
def can_make_private() -> bool:
    """A sandbox that imitates Linux may not copy the pages, so this tries it once."""
    with create() as fd, map_shared(fd, 0, GRANULE) as mapping:
        is_private = make_private(mapping, fd, 0)
        os.write(fd, b"\1")
        return is_private and not mapping[0]


def reserve(whole: mmap.mmap, fd: int, offset: int, size: int) -> None:
    """Allocate the pages now, so that a lack of memory is an OSError here and not a SIGBUS at the first write."""
    try:
        os.posix_fallocate(fd, offset, size)
    except OSError:
        punch(whole, offset, size)
        raise
    with contextlib.suppress(OSError):
        whole.madvise(_MADV_POPULATE_WRITE, offset, size)


def punch(whole: mmap.mmap, offset: int, size: int) -> None:
    with contextlib.suppress(OSError):
        whole.madvise(mmap.MADV_REMOVE, offset, size)
