"""Bounds the bytes of a worker's unanswered calls to one peer, and so the memory that they take on both sides."""

from __future__ import annotations

from typing import Final, Generic, TypeVar

K = TypeVar("K")

CALL_OVERHEAD: Final = 1024  # About what a waiting call takes beside its arguments.
LARGE: Final = 64 << 10


class _SizeClass(Generic[K]):
    def __init__(self) -> None:
        self.used = 0
        self.waiting: list[K] = []


class Window(Generic[K]):
    """Small and large calls each get room in the order in which they asked, so none is starved by smaller ones.

    Large calls can fill only seven eighths of the window for small ones, so that a small call passes a large transfer.
    It is for one thread at a time.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._most_for_large = limit * 7 // 8
        self._small: _SizeClass[K] = _SizeClass()
        self._large: _SizeClass[K] = _SizeClass()
        self._sizes: dict[K, int] = {}

    def _class_of(self, size: int) -> _SizeClass[K]:
        return self._large if size >= LARGE else self._small

    def take(self, call: K, size: int) -> bool:
        """Whether the call has its room. One that is larger than the window passes when it is alone of its kind."""
        own = self._class_of(size)
        if own.waiting and own.waiting[0] is not call:
            return False
        others = self._small.used if own is self._large else min(self._large.used, self._most_for_large)
        if own.used and own.used + others + size > self._limit:
            return False
        self._sizes[call] = size
        own.used += size
        return True

    def line_up(self, call: K, size: int) -> None:
        self._class_of(size).waiting.append(call)

    def leave_line(self, call: K, size: int) -> None:
        self._class_of(size).waiting.remove(call)

    def give_back(self, call: K) -> None:
        """It may have had no room."""
        size = self._sizes.pop(call, 0)
        self._class_of(size).used -= size

    def first_in_line(self) -> list[K]:
        """Those that should try again after any change."""
        return self._small.waiting[:1] + self._large.waiting[:1]
