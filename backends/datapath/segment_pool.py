"""The poster's side of `postings`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Sequence

from . import arena, segments
from .buffers import LARGE_PART, has_room_for, scatter, size_class
from .segment_reader import SegmentReader
from .segments import DOOR, STAMP_BYTES, WHOLE, Layout, Posting, Stretch

_MOST_WATCHED = 32  # Sheets that readers still use. Each costs a descriptor.


class SharedSegment:
    def __init__(self, size: int) -> None:
        self._name = f"farcall-{os.urandom(8).hex()}"
        self._fd = fd = arena.new_memfd(self._name)
        weakref.finalize(self, os.close, fd).atexit = False
        os.ftruncate(fd, size)
        os.posix_fallocate(fd, 0, size)  # A lack of memory is then an error here, and no SIGBUS later.
        self._memory = arena.map_shared(fd, 0, size)
        self.size, self.is_whole = size, True
        self._filled: list[Stretch] = []

    def post(self, parts: Sequence[memoryview]) -> Posting:
        layout = Layout(sizes := list(map(len, parts)))
        self._filled = [*layout.large.values(), (layout.small_from, self.size - layout.small_from)]
        scatter(memoryview(self._memory), layout.starts, parts)
        self._memory[:STAMP_BYTES] = stamp = os.urandom(STAMP_BYTES)
        return Posting(f"/proc/{os.getpid()}/fd/{self._fd}", self._name, stamp, sizes)

    def withdraw(self) -> bool:
        """Let no new reader in. Returns whether none is left."""
        self._memory[:STAMP_BYTES] = bytes(STAMP_BYTES)
        return not segments.is_locked(self._fd, WHOLE)

    def shed(self) -> bool:
        """Withdraw, and free the pages that no reader uses, whoever has them mapped. Returns whether that was all."""
        is_free = self.withdraw()
        if not segments.is_locked(self._fd, DOOR):
            self.is_whole, filled, self._filled = False, self._filled, []
            for stretch in [each for each in filled if each[1]]:
                if segments.is_locked(self._fd, stretch):
                    self._filled.append(stretch)
                else:
                    arena.punch(self._memory, *stretch)
        return is_free


class SegmentPool:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._retired: deque[SharedSegment] = deque()  # Oldest first.

    def take_sheet(self, sizes: Sequence[int]) -> SharedSegment | None:
        """One that was used before if possible, since fresh memory is slow. None if there can be none."""
        size = size_class(Layout(sizes).end)
        for sheet in self._retired:
            if sheet.is_whole and sheet.size == size and sheet.withdraw():
                self._retired.remove(sheet)
                return sheet
        for sheet in [each for each in self._retired if each.withdraw()]:
            sheet.shed()
            self._retired.remove(sheet)
        with contextlib.suppress(OSError):
            return SharedSegment(size) if _is_supported() and has_room_for(size) else None
        return None

    def retire(self, sheet: SharedSegment) -> None:
        self._retired.append(sheet)
        if len(self._retired) > _MOST_WATCHED:
            self._retired.popleft().shed()

    def trim(self, spare: int) -> bool:
        """Free all that no reader has, less the `spare` latest sheets. Returns whether more may come free."""
        for sheet in list(self._retired)[: -spare or None]:
            if sheet.shed():
                self._retired.remove(sheet)
        return bool(self._retired)


@functools.cache
def _is_supported() -> bool:
    """Sandboxes that imitate Linux need not keep a lock for a mapping."""
    if sys.platform != "linux" or not arena.available():
        return False
    sheet = SharedSegment(2 * LARGE_PART)
    parts = SegmentReader().read(sheet.post([memoryview(bytearray(LARGE_PART))]))
    return parts is not None and not sheet.withdraw()
