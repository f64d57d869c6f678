"""The receiver's end of an arena.

Small parts are copied out on arrival. A large one is kept in its block, which goes back to the sender when the last
view of it is gone. Before a fork, and when the sender leaves, each such block is turned into private memory where it
lies, so that no tensor ever depends on another process.
"""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from farcall.backends import forks
from farcall.backends.locks import critical
from farcall.backends.net.errors import ProtocolError

from . import arena
from .arena import ARENA_BYTES, FIRST_BLOCK, GRANULE, MAY_KEEP
from .buffers import LARGE_PART, BufferPool, size_class, size_text

log = logging.getLogger("farcall")

# A block that was made private stays a mapping of its own, and Linux allows a process about 65,000.
_MOST_PRIVATE_BLOCKS = 8192


class _KeptBlock(NamedTuple):
    array: weakref.ref[Any]  # Every view of the block keeps this array alive. Its callback returns the block.
    mapping: weakref.ref[mmap.mmap]


class ArenaInbox(arena.ArenaEnd):
    lock = threading.RLock()  # Guards the kept blocks of all inboxes, and is held across a fork.

    def __init__(self, fd: int, pool: BufferPool) -> None:
        self._pool = pool
        self._can_keep = arena.can_make_private()
        super().__init__(fd)
        self._kept: dict[int, _KeptBlock] = {}  # By offset.
        self._warm: dict[int, mmap.mmap] = {}  # By offset. These are reused, since filling page tables is slow.
        self._warm_bytes = 0
        self._was_used = False
        self._has_leaked_block = False
        _open_inboxes.add(self)
        self._memory[0] = 1

    def take(self, sizes: Sequence[int], blocks: Sequence[int]) -> list[memoryview] | None:
        """A frame's parts, or None if the sender is gone. Whatever is raised, each block goes back once."""
        starts = locate(sizes, blocks)
        unkept = set(blocks)
        try:
            kept = self._keep_large_parts(sizes, blocks, unkept) if max(sizes) >= LARGE_PART else {}
            parts = self._pool.gather(self._memory, starts, sizes, kept)
        finally:
            for block in unkept:
                arena.store_release(self._memory, block // GRANULE, 0)
        return None if self.fd < 0 else parts  # `close` may have emptied the arena during the copy.

    @critical
    def _keep_large_parts(self, sizes: Sequence[int], blocks: Sequence[int], unkept: set[int]) -> dict[int, memoryview]:
        """The parts that need no copy, by index. Their blocks are removed from `unkept`."""
        kept: dict[int, memoryview] = {}
        if self.fd < 0 or not self._can_keep or len(_made_private) >= _MOST_PRIVATE_BLOCKS:
            return kept
        large = [index for index, size in enumerate(sizes) if size >= LARGE_PART]
        for index, block in zip(large, blocks, strict=False):
            if block & MAY_KEEP:
                with contextlib.suppress(OSError):
                    kept[index] = self._keep(block - MAY_KEEP, sizes[index])
                    unkept.remove(block)
        return kept

    def _keep(self, offset: int, size: int) -> memoryview:
        self._was_used = True
        self._pool.on_use()
        mapping = self._warm.get(offset)
        if mapping is None or len(mapping) != size_class(size):
            mapping = self._map_afresh(offset, size_class(size))
        array = np.frombuffer(mapping, np.uint8, size)
        on_dropped = _mark_clearer(self._memory, offset // GRANULE)
        self._kept[offset] = _KeptBlock(weakref.ref(array, on_dropped), weakref.ref(mapping))
        return array.data

    def _map_afresh(self, offset: int, size: int) -> mmap.mmap:
        if self._warm_bytes + size > ARENA_BYTES:
            self._drop_warm_mappings()
        mapping = arena.map_shared(self.fd, offset, size)
        self._warm[offset] = mapping
        self._warm_bytes += size
        return mapping

    def _drop_warm_mappings(self) -> None:
        self._warm = {}
        self._warm_bytes = 0

    @critical
    def make_private(self, is_leaving: bool) -> None:
        """A block is made private once only, since a second time would undo the writes in between."""
        while self._kept:
            offset, kept = self._kept.popitem()
            array = kept.array()
            mapping = kept.mapping()
            del kept  # The callback goes with its weak reference, so it cannot return the block a second time.
            if array is None or mapping is None:
                continue
            self._warm.pop(offset, None)
            if not arena.make_private(mapping, self.fd, offset):
                self._leak(len(mapping))
                continue
            arena.store_release(self._memory, offset // GRANULE, 0)
            _made_private.append(weakref.ref(mapping))
            if is_leaving:  # Freeing each block at once keeps the copies from doubling the memory in use.
                arena.punch(self._mapping, offset, len(mapping))

    def _leak(self, size: int) -> None:
        """The block is never given back or freed, so at least no message changes it."""
        self._has_leaked_block = True
        log.warning(
            "There is not enough memory to copy a received tensor of %s out of shared memory. "
            "If this process forks, it and its child see each other's writes to that tensor.",
            size_text(size),
        )

    @critical
    def trim(self) -> bool:
        """Unmap the blocks if none has come since the last time. Returns whether there may be more to do later."""
        _made_private[:] = [each for each in _made_private if each() is not None]
        if not self._was_used:
            self._drop_warm_mappings()
        self._was_used = False
        return bool(self._warm)

    @critical
    def close(self) -> None:
        """Free all of the arena, since a sender that crashed cannot."""
        self.make_private(True)
        self.disown()
        if not self._has_leaked_block:
            arena.punch(self._mapping, 0, ARENA_BYTES)

    def disown(self) -> None:
        _open_inboxes.discard(self)
        self._drop_warm_mappings()
        super().disown()


def _mark_clearer(memory: memoryview, mark: int) -> Callable[[object], object]:
    """Like `lambda _: store_release(memory, mark, 0)`, but made of builtins, so that no signal can interrupt it.

    It runs wherever the program drops a tensor, and Python would discard a KeyboardInterrupt that was raised in it.
    """
    return partial(next, map(arena.store_release, (memory,), (mark,), (0,)))


def locate(sizes: Sequence[int], blocks: Sequence[int]) -> list[int]:
    """Where each part starts. The peer has written the numbers, so they are checked."""
    lengths = arena.block_sizes(sizes)
    offsets = [block & ~MAY_KEEP for block in blocks]
    if len(offsets) != len(lengths) or len(set(offsets)) < len(offsets):
        raise ProtocolError("a frame's blocks do not fit its parts")
    for offset, length in zip(offsets, lengths, strict=True):
        if offset % GRANULE or not FIRST_BLOCK <= offset <= ARENA_BYTES - size_class(length or 1):
            raise ProtocolError("a frame points outside its shared memory")
    return arena.starts_of(sizes, offsets)


_open_inboxes: set[ArenaInbox] = set()
_made_private: list[weakref.ref[mmap.mmap]] = []


@contextlib.contextmanager
def _all_private() -> Iterator[None]:
    with ArenaInbox.lock:
        for inbox in list(_open_inboxes):
            inbox.make_private(False)
        yield


forks.around.append(_all_private)
