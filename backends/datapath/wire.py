"""Frames on a byte stream. No I/O.

    head size u32 | rest size u32 | head | rest

The rest is empty if the frame has no parts, and otherwise begins with their table:

    part count u32 | block count u32 | part sizes u64... | blocks u64...

With blocks, the parts lie in shared memory. Without, they make up the rest of the rest. On a stream, that instead names
a `Stripe`. Its share of the parts follows the frame, and ends with a byte that says whether it is whole.
"""

from __future__ import annotations

import struct
from collections.abc import Generator, Sequence
from typing import Final, NamedTuple

from farcall.backends.base import Settings
from farcall.backends.net.errors import ProtocolError

from . import stripes
from .buffers import NoMemoryError
from .stripes import Assembler, Parts

MAX_HEAD_BYTES = 64 << 20
MAX_INLINE_BYTES = 1 << 20
MAX_VECTORS = 512  # Below every platform's IOV_MAX.
PREFIX: Final = struct.Struct("<II")
PREFIX_BYTES: Final = 8
_COUNTS: Final = struct.Struct("<II")
VOID: Final = b"\0"
WHOLE: Final = b"\1"
_SKIPPED_AT_ONCE = 1 << 18

RawFrame = tuple[bytes, bytes]  # The head and the rest.


class Table(NamedTuple):
    sizes: Sequence[int]
    blocks: Sequence[int]
    inline: memoryview


def bare(head: bytes) -> bytes:
    return PREFIX.pack(len(head), 0) + head


def with_table(
    head: bytes, sizes: Sequence[int], blocks: Sequence[int] = (), inline: Sequence[memoryview] = ()
) -> bytes:
    table = struct.pack(f"<II{len(sizes) + len(blocks)}Q", len(sizes), len(blocks), *sizes, *blocks)
    return b"".join((PREFIX.pack(len(head), len(table) + sum(map(len, inline))), head, table, *inline))


def read_table(rest: bytes, limits: Settings) -> Table:
    parts, blocks = _COUNTS.unpack_from(rest) if len(rest) >= _COUNTS.size else (0, 0)
    end = _COUNTS.size + 8 * (parts + blocks)
    if not 0 < parts <= limits.max_parts or blocks > parts or end > len(rest):
        raise ProtocolError(f"a table of {len(rest)} bytes claims {parts} parts in {blocks} blocks")
    numbers = struct.unpack_from(f"<{parts + blocks}Q", rest, _COUNTS.size)
    sizes = numbers[:parts]
    total = sum(sizes)
    if total > limits.max_message_bytes:
        raise ProtocolError(f"a frame claims {total} bytes, which is over max_message_bytes")
    return Table(sizes, numbers[parts:], memoryview(rest)[end:])


def split(joined: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    if sum(sizes) != len(joined):
        raise ProtocolError(f"parts of {sum(sizes)} bytes came in {len(joined)}")
    parts = []
    start = 0
    for size in sizes:
        parts.append(joined[start : start + size])
        start += size
    return parts


def read_prefix(data: bytes | memoryview, at: int, limits: Settings) -> tuple[int, int]:
    head_size, rest_size = PREFIX.unpack_from(data, at)
    if head_size > MAX_HEAD_BYTES or rest_size > MAX_INLINE_BYTES + 16 * limits.max_parts:
        raise ProtocolError(f"a frame claims a head of {head_size} bytes and {rest_size} more")
    return head_size, rest_size


class Splitter:
    """Cuts what a connection has read into frames."""

    def __init__(self, limits: Settings) -> None:
        self._limits = limits
        self.partial = bytearray()
        self._needed = 0

    def feed(self, data: bytes) -> list[RawFrame]:
        frames: list[RawFrame] = []
        if self.partial:
            self.partial += data
            if len(self.partial) < self._needed:
                return frames
            data = bytes(self.partial)
            self.partial.clear()
        start = 0
        self._needed = PREFIX_BYTES
        while len(data) - start >= PREFIX_BYTES:
            head_size, rest_size = read_prefix(data, start, self._limits)
            middle = start + PREFIX_BYTES + head_size
            end = middle + rest_size
            if end > len(data):
                self._needed = end - start
                break
            frames.append((data[middle - head_size : middle], data[middle:end]))
            start = end
        if start < len(data):
            self.partial += memoryview(data)[start:]
        return frames


BulkFrame = tuple[bytes, Parts]


class BulkReader:
    """Reads nothing ahead, so that parts go straight into their own memory. Read into `targets`, and call `filled`."""

    def __init__(self, limits: Settings, assembler: Assembler) -> None:
        self._limits = limits
        self._assembler = assembler
        self._steps = _read_bulk_frame(limits, assembler)
        self._unfilled = next(self._steps)  # Last first.

    def targets(self) -> list[memoryview]:
        return self._unfilled[: -MAX_VECTORS - 1 : -1]

    def filled(self, count: int) -> BulkFrame | None:
        """Returns the frame that this completes, unless it is void."""
        while True:
            unfilled = self._unfilled
            while unfilled and count >= len(unfilled[-1]):
                count -= len(unfilled.pop())
            if unfilled:
                unfilled[-1] = unfilled[-1][count:]
                return None
            try:
                self._unfilled = next(self._steps)[::-1]
            except StopIteration as end:
                self._steps = _read_bulk_frame(self._limits, self._assembler)
                self._unfilled = next(self._steps)
                frame: BulkFrame | None = end.value
                return frame


def _read_bulk_frame(limits: Settings, assembler: Assembler) -> Generator[list[memoryview], None, BulkFrame | None]:
    """Yields the buffers that are to be filled next."""
    prefix = memoryview(bytearray(PREFIX_BYTES))
    yield [prefix]
    head_size, rest_size = read_prefix(prefix, 0, limits)
    head = memoryview(bytearray(head_size))
    rest = memoryview(bytearray(rest_size))
    yield [head, rest]
    table = read_table(bytes(rest), limits)
    ending = memoryview(bytearray(1))
    if table.blocks:
        raise ProtocolError("a frame on a stream has its parts elsewhere")
    stripe = stripes.unpack(table.inline)
    parts = assembler.begin(stripe, table.sizes)
    if isinstance(parts, NoMemoryError):
        scrap = memoryview(bytearray(_SKIPPED_AT_ONCE))
        start, end = stripe.bounds(sum(table.sizes))
        for left in range(end - start, 0, -_SKIPPED_AT_ONCE):
            yield [scrap[:left]]
        yield [ending]
    else:
        yield [*stripe.of(parts), ending]
    return (bytes(head), parts) if assembler.end(stripe, bytes(ending) == WHOLE) else None
