"""The receiver's end of an arena.

Small parts are copied out on arrival. A large one *stays* in its block, which goes back to the sender when the last
view of it is gone. Before a fork, and when the sender leaves, each such block is turned into private memory where it
lies, so that no tensor ever depends on another process.
"""

from __future__ import annotations

import logging
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from farcall.backends.interrupts import Deferred
from farcall.backends.locks import critical
from farcall.backends.net.errors import ProtocolError

from . import arena
from .arena import ARENA_BYTES, FIRST_BLOCK, GRANULE, MAY_STAY
from .buffers import LARGE_PART, BufferPool, size_class, size_text

log = logging.getLogger("farcall")

# A block that was made private stays a mapping of its own, and Linux allows a process about 65,000.
_MOST_PRIVATE_BLOCKS = 8192
_NO_MARK = GRANULE - 1  # A byte of the table that stands for no granule.

# The array that every view of a block keeps alive, its mapping, and what gives the block back at its first call.
_Lease = tuple[weakref.ref[Any], weakref.ref[mmap.mmap], Callable[[object], object]]
_Placed = tuple[int, int, int, int]  # A part's index, offset and size, and the index of its block.


class Inbox:
    lock = threading.RLock()  # Guards the leases of all inboxes, and is held across a fork.

    def __init__(self, fd: int, pool: BufferPool) -> None:
        if not arena.is_arena(fd):
            raise OSError("not a farcall arena")
        self._pool, self._lets_stay = pool, arena.can_make_private()
        self._mapping = arena.map_shared(fd)
        self._memory = memoryview(self._mapping)
        self.mailbox = self._memory[arena.MAILBOX]
        self._fd = os.dup(fd)
        self._leases: dict[int, _Lease] = {}  # By offset.
        self._warm: dict[int, mmap.mmap] = {}  # Likewise. A fresh mapping has its page tables to fill.
        self._warm_bytes, self._was_used, self._has_stranded = 0, False, False
        _open_inboxes.add(self)
        self._memory[0] = 1

    def take(self, sizes: Sequence[int], blocks: Sequence[int]) -> list[memoryview] | None:
        """A frame's parts, or None if the sender is gone. Whatever is raised, each block goes back once."""
        memory, (starts, own) = self._memory, locate(sizes, blocks)
        marks = [block // GRANULE for block in blocks]
        stayed: dict[int, memoryview] = {}
        try:
            if own and (wanted := _that_may_stay(own, starts, sizes, blocks)):
                self._let_stay(wanted, marks, stayed)
            if len(stayed) == len(sizes):
                sizes = ()
            elif stayed:
                starts, sizes = ([each[at] for at in range(len(each)) if at not in stayed] for each in (starts, sizes))
            parts = self._pool.gather(memory, starts, sizes) if sizes else []
        finally:
            for mark in marks:
                arena.store_release(memory, mark, 0)
        for index, view in stayed.items():
            parts.insert(index, view)
        return None if self._fd < 0 else parts  # Closing empties the arena, perhaps under the copy.

    @critical
    def _let_stay(self, wanted: list[_Placed], marks: list[int], stayed: dict[int, memoryview]) -> None:
        """Takes over the marks of the parts that stay. Any other must be copied after all."""
        if self._fd < 0 or not self._lets_stay or len(_made_private) >= _MOST_PRIVATE_BLOCKS:
            return
        self._was_used = True
        for index, offset, size, block in wanted:
            if (mapping := self._warm.get(offset)) is None or len(mapping) != size_class(size):
                try:
                    mapping = self._map_afresh(offset, size_class(size))
                except OSError:
                    continue
            array, known = np.frombuffer(mapping, np.uint8, size), weakref.ref(mapping)
            # Unlike a `__del__` this runs no bytecode, so Ctrl-C passes it by.
            give_back = partial(next, map(arena.store_release, (self._memory,), (marks[block],), (0,)))
            self._leases[offset], marks[block] = (weakref.ref(array, give_back), known, give_back), _NO_MARK
            stayed[index] = array.data

    def _map_afresh(self, offset: int, size: int) -> mmap.mmap:
        if self._warm_bytes + size > ARENA_BYTES:
            self._warm, self._warm_bytes = {}, 0
        mapping = self._warm[offset] = arena.map_shared(self._fd, offset, size)
        self._warm_bytes += size
        return mapping

    @critical
    def make_private(self, is_leaving: bool) -> None:
        """A block is made private once only, since a second time would undo the writes in between."""
        while self._leases:
            offset, (lent, known, give_back) = self._leases.popitem()
            array = lent()
            mapping = known()
            if array is None or mapping is None:
                continue
            self._warm.pop(offset, None)
            if not arena.make_private(mapping, self._fd, offset):
                self._strand(len(mapping))
                continue
            give_back(array)
            _made_private.append(known)
            if is_leaving:  # At once, so that the copies take little more memory than the blocks did.
                arena.punch(self._mapping, offset, len(mapping))

    def _strand(self, size: int) -> None:
        """The block is never given back or freed, so at least no message changes it."""
        self._has_stranded = True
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
            self._warm, self._warm_bytes = {}, 0
        self._was_used = False
        return bool(self._warm)

    @critical
    def close(self) -> None:
        """Free all of the arena, since a sender that crashed cannot."""
        self.make_private(True)
        self.disown()
        if not self._has_stranded:
            arena.punch(self._mapping, 0, ARENA_BYTES)

    def disown(self) -> None:
        _open_inboxes.discard(self)
        fd, self._fd, self._warm = self._fd, -1, {}
        if fd >= 0:
            os.close(fd)


def locate(sizes: Sequence[int], blocks: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where each part starts, and which parts have blocks of their own."""
    lengths = arena.block_sizes(sizes)
    offsets = [block & ~MAY_STAY for block in blocks]
    if len(offsets) != len(lengths) or len(set(offsets)) < len(offsets):
        raise ProtocolError("a frame's blocks do not fit its parts")
    for offset, length in zip(offsets, lengths, strict=True):
        if offset % GRANULE or not FIRST_BLOCK <= offset <= ARENA_BYTES - size_class(length or 1):
            raise ProtocolError("a frame points outside its shared memory")
    own = [index for index, size in enumerate(sizes) if size >= LARGE_PART] if max(sizes) >= LARGE_PART else []
    return arena.starts_of(sizes, offsets), own


def _that_may_stay(own: list[int], starts: list[int], sizes: Sequence[int], blocks: Sequence[int]) -> list[_Placed]:
    return [(index, starts[index], sizes[index], block) for block, index in enumerate(own) if blocks[block] & MAY_STAY]


_open_inboxes: set[Inbox] = set()
_made_private: list[weakref.ref[mmap.mmap]] = []


def _make_all_private() -> None:
    with Deferred():
        for inbox in list(_open_inboxes):
            inbox.make_private(False)


# The later hook runs first.
os.register_at_fork(before=_make_all_private)
os.register_at_fork(before=Inbox.lock.acquire, after_in_parent=Inbox.lock.release, after_in_child=Inbox.lock.release)
