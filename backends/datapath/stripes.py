"""Cuts a large frame into stripes, each for a connection of its own, and joins them again. No I/O.

Congestion control, and many clouds too, limit the pace of each TCP connection, so several together are faster.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Final

from mypy_extensions import mypyc_attr

from farcall.backends.net.errors import ProtocolError

from .buffers import NoMemoryError

_FORMAT: Final = struct.Struct("<QBB")

Parts = list[memoryview] | NoMemoryError
Allocate = Callable[[Sequence[int]], list[memoryview]]


class Stripe:
    """Which share of which frame. Each share has about the same number of bytes."""

    def __init__(self, frame: int, index: int, count: int) -> None:
        self.frame = frame  # The sender's number for it.
        self.index = index
        self.count = count

    def pack(self) -> bytes:
        return _FORMAT.pack(self.frame, self.index, self.count)

    def bounds(self, size: int) -> tuple[int, int]:
        return size * self.index // self.count, size * (self.index + 1) // self.count

    def of(self, parts: Sequence[memoryview]) -> list[memoryview]:
        """Its pieces of the parts. None is empty."""
        start, end = self.bounds(sum(map(len, parts)))
        pieces = []
        for part in parts:
            if part and start < len(part) and max(start, 0) < end:
                pieces.append(part[max(start, 0) : end])
            start -= len(part)
            end -= len(part)
        return pieces


def unpack(data: memoryview) -> Stripe:
    frame, index, count = _FORMAT.unpack(data) if len(data) == _FORMAT.size else (0, 0, 0)
    if index >= count:
        raise ProtocolError("a frame on a stream does not say which stripe it is")
    return Stripe(frame, index, count)


class _Assembly:
    def __init__(self, sizes: Sequence[int], count: int, parts: Parts) -> None:
        self.sizes = sizes
        self.count = count
        self.parts = parts
        self.unbegun = set(range(count))
        self.unended = count
        self.is_void = False


@mypyc_attr(weakrefs=True)
class Assembler:
    """The frames of one peer whose stripes have begun to arrive."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._by_frame: dict[int, _Assembly] = {}

    def begin(self, stripe: Stripe, sizes: Sequence[int]) -> Parts:
        """The parts of the whole frame, which its first stripe allocates."""
        assembly = self._by_frame.get(stripe.frame)
        if assembly is None:
            assembly = _Assembly(sizes, stripe.count, self._new_parts(sizes))
            self._by_frame[stripe.frame] = assembly
        if assembly.sizes != sizes or assembly.count != stripe.count or stripe.index not in assembly.unbegun:
            raise ProtocolError("the stripes of a frame do not fit together")
        assembly.unbegun.remove(stripe.index)
        return assembly.parts

    def _new_parts(self, sizes: Sequence[int]) -> Parts:
        try:
            return self._allocate(sizes)
        except NoMemoryError as error:
            return NoMemoryError(error.size)  # Without the traceback, which holds what was allocated.

    def end(self, stripe: Stripe, is_whole: bool) -> bool:
        """Returns whether the frame is now there. It never is if any stripe was void."""
        assembly = self._by_frame[stripe.frame]
        assembly.unended -= 1
        assembly.is_void = assembly.is_void or not is_whole
        if assembly.unended:
            return False
        del self._by_frame[stripe.frame]
        return not assembly.is_void
