"""The sender's end of an arena."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farcall.backends import timing
from farcall.backends.locks import critical

from . import arena, wire
from .arena import ARENA_BYTES, FIRST_BLOCK, GRANULE, MAY_KEEP
from .buffers import LARGE_PART, has_room_for, scatter, size_class

PROCESS_BYTES = 1 << 30
# Receivers may keep this share of each limit. The rest is for blocks that they copy out and return at once.
_KEPT_SHARE = 3 / 4


class NoRoomError(Exception):
    """The frame must take another route."""


@dataclass(slots=True, eq=False)
class _ArenaBlock:
    offset: int
    size: int
    mark: int  # The index of its byte in the arena's table.
    may_keep: bool = False
    last_used: float = 0.0


class Budget:
    """All of a worker's outboxes, and the one lock that guards them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.outboxes: list[ArenaOutbox] = []

    @property
    def used(self) -> int:
        return sum([each.used for each in self.outboxes])


class ArenaOutbox(arena.ArenaEnd):
    def __init__(self, budget: Budget) -> None:
        with arena.create() as fd:
            super().__init__(fd)
        self._budget = budget
        self.lock = budget.lock
        self._by_size: dict[int, list[_ArenaBlock]] = {}
        self.used = 0
        self.keepable = 0  # The bytes of the blocks that the receiver may keep.
        budget.outboxes.append(self)

    def is_accepted(self) -> bool:
        return bool(self._memory[0])

    def frame_of(self, head: bytes, parts: Sequence[memoryview]) -> bytes:
        """Copy the parts in, and return the small frame that points to them. That frame must then be sent."""
        sizes = list(map(len, parts))
        lent: list[_ArenaBlock] = []
        try:
            self._lend(arena.block_sizes(sizes), lent)
            scatter(self._memory, arena.starts_of(sizes, [each.offset for each in lent]), parts)
            return wire.with_table(head, sizes, [each.offset + MAY_KEEP * each.may_keep for each in lent])
        except Exception:
            for block in lent:
                self._memory[block.mark] = 0
            raise

    @critical
    def _lend(self, wanted: list[int], lent: list[_ArenaBlock]) -> None:
        """Appends to `lent` as it goes, so that the caller can take the blocks back after an error."""
        memory = self._memory
        if self.fd < 0 or not self.is_accepted() or sum(wanted) >= ARENA_BYTES:
            raise NoRoomError
        unseen: dict[int, Iterator[_ArenaBlock]] = {}  # By size, so that each search goes on where the last ended.
        has_grown = False
        for number, exact in enumerate(wanted):
            size = -(-size_class(exact or 1) // GRANULE) * GRANULE
            for block in unseen.setdefault(size, iter(self._by_size.get(size, ()))):
                if not arena.load_acquire(memory, block.mark):
                    break
            else:
                if not (has_grown or has_room_for(sum(wanted[number:]))):
                    raise NoRoomError
                block = self._grow(size)
                has_grown = True
                unseen.clear()  # Growing changes the lists.
            if not block.may_keep and exact >= LARGE_PART and self._has_room_to_keep(size):
                block.may_keep = True
                self.keepable += size
            block.last_used = time.monotonic()
            lent.append(block)
            memory[block.mark] = 1

    def _has_room_to_keep(self, size: int) -> bool:
        of_process = sum([each.keepable for each in self._budget.outboxes])
        return self.keepable + size <= ARENA_BYTES * _KEPT_SHARE and of_process + size <= PROCESS_BYTES * _KEPT_SHARE

    def _blocks(self) -> list[_ArenaBlock]:
        return [block for blocks in self._by_size.values() for block in blocks]

    def _grow(self, size: int) -> _ArenaBlock:
        offset = self._find_room(size)
        if offset is None:
            is_over_budget = self._budget.used + size > PROCESS_BYTES
            outboxes = self._budget.outboxes if is_over_budget else [self]
            for outbox in outboxes:
                outbox._free_blocks(float("inf"))
            offset = self._find_room(size)
        if offset is None:
            raise NoRoomError
        try:
            arena.reserve(self._mapping, self.fd, offset, size)
        except OSError:
            raise NoRoomError from None
        block = _ArenaBlock(offset, size, offset // GRANULE)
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
            if not arena.load_acquire(self._memory, block.mark) and block.last_used <= unused_since:
                self._by_size[block.size].remove(block)
                self.used -= block.size
                if block.may_keep:
                    self.keepable -= block.size
                arena.punch(self._mapping, block.offset, block.size)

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
