"""The sender's end of an arena."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farcall.backends import timing
from farcall.backends.locks import critical

from . import arena, wire
from .arena import ARENA_BYTES, FIRST_BLOCK, GRANULE, MAY_STAY
from .buffers import LARGE_PART, has_room_for, scatter, size_class

PROCESS_BYTES = 1 << 30
_KEPT_SHARE = 3 / 4  # Of each limit. The rest is for blocks that come straight back, so kept tensors never fill it.


class NoRoomError(Exception):
    """The frame must take another route."""


@dataclass(slots=True, eq=False)
class _Block:
    offset: int
    size: int
    may_stay: bool = False
    last_used: float = 0.0


class Budget:
    """All of a worker's outboxes, and the one lock that guards them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.outboxes: list[Outbox] = []

    @property
    def used(self) -> int:
        return sum([each.used for each in self.outboxes])

    @property
    def keepable(self) -> int:
        return sum([each.keepable for each in self.outboxes])


class Outbox:
    def __init__(self, budget: Budget) -> None:
        self._budget, self.lock = budget, budget.lock
        self._by_size: dict[int, list[_Block]] = {}
        self.used = self.keepable = 0
        self.fd = arena.create()
        try:
            self._mapping = arena.map_shared(self.fd)
        except OSError:
            os.close(self.fd)
            raise
        self._memory = memoryview(self._mapping)
        self.mailbox = self._memory[arena.MAILBOX]
        budget.outboxes.append(self)

    def is_accepted(self) -> bool:
        return bool(self._memory[0])

    def frame_of(self, head: bytes, parts: Sequence[memoryview]) -> bytes:
        """Copy the parts in, and return the small frame that points to them. That frame must then be sent."""
        sizes = list(map(len, parts))
        lent: list[_Block] = []
        try:
            self._lend(arena.block_sizes(sizes), lent)
            scatter(self._memory, arena.starts_of(sizes, [each.offset for each in lent]), parts)
            return wire.with_table(head, sizes, [each.offset + MAY_STAY * each.may_stay for each in lent])
        except BaseException:
            for block in lent:
                self._memory[block.offset // GRANULE] = 0
            raise

    @critical
    def _lend(self, wanted: list[int], lent: list[_Block]) -> None:
        memory, now = self._memory, time.monotonic()
        if self.fd < 0 or not memory[0] or sum(wanted) >= ARENA_BYTES:
            raise NoRoomError
        unseen: dict[int, Iterator[_Block]] = {}
        has_grown = False
        for number, exact in enumerate(wanted):
            size = -(-size_class(exact or 1) // GRANULE) * GRANULE
            for block in unseen.get(size) or unseen.setdefault(size, iter(self._by_size.get(size, [])[:])):
                if not arena.load_acquire(memory, block.offset // GRANULE) and block.size:
                    break
            else:
                if not (has_grown or has_room_for(sum(wanted[number:]))):
                    raise NoRoomError
                block, has_grown = self._grow(size), True
            if not block.may_stay and exact >= LARGE_PART and self._has_room_to_keep(size):
                block.may_stay, self.keepable = True, self.keepable + size
            block.last_used = now
            lent.append(block)
            memory[block.offset // GRANULE] = 1

    def _has_room_to_keep(self, size: int) -> bool:
        return (
            self.keepable + size <= ARENA_BYTES * _KEPT_SHARE
            and self._budget.keepable + size <= PROCESS_BYTES * _KEPT_SHARE
        )

    def _blocks(self) -> list[_Block]:
        return [block for blocks in self._by_size.values() for block in blocks]

    def _grow(self, size: int) -> _Block:
        if (offset := self._find_room(size)) is None:
            for outbox in self._budget.outboxes if self._budget.used + size > PROCESS_BYTES else (self,):
                outbox._free_blocks(float("inf"))
            offset = self._find_room(size)
        if offset is None:
            raise NoRoomError
        try:
            arena.reserve(self._mapping, self.fd, offset, size)
        except OSError:
            raise NoRoomError from None
        block = _Block(offset, size)
        self._by_size.setdefault(size, []).append(block)
        self.used += size
        return block

    def _find_room(self, size: int) -> int | None:
        if self._budget.used + size > PROCESS_BYTES:
            return None
        offset = FIRST_BLOCK
        for start, length in sorted([(block.offset, block.size) for block in self._blocks()]):
            if start - offset >= size:
                break
            offset = start + length
        return offset if offset + size <= ARENA_BYTES else None

    def _free_blocks(self, unused_since: float) -> None:
        for block in self._blocks():
            if not arena.load_acquire(self._memory, block.offset // GRANULE) and block.last_used <= unused_since:
                size, alike = block.size, self._by_size[block.size]
                del alike[alike.index(block)]
                self.used, self.keepable, block.size = self.used - size, self.keepable - size * block.may_stay, 0
                arena.punch(self._mapping, block.offset, size)

    @critical
    def trim(self) -> bool:
        """Free the blocks that sat idle. Returns whether any remain."""
        self._free_blocks(time.monotonic() - timing.IDLE_MEMORY)
        return bool(self.used)

    @critical
    def close(self) -> None:
        """Blocks that are lent stay for the receiver, which may have yet to read their frames."""
        self._free_blocks(float("inf"))
        self._budget.outboxes.remove(self)
        self.disown()

    def disown(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
