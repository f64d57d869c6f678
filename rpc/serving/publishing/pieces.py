"""The pieces in which a version travels, each whole or as its changes from an earlier version."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .versions import Bytes

# A host passes a piece on only when it has all of it, so each hop costs a piece's time. Each piece also costs a call.
_PIECES = 256
_SMALLEST = 128 << 10
_LARGEST = 4 << 20
# Changes are found in 16-bit words, and each takes two: its new value, and its place in a block of 2**16 words.
_BLOCK_BITS = 16
_MOST_CHANGED = 1 / 4  # Beyond this share of the words, the bytes saved are not worth the work.
_SAMPLES = 256

# The publisher's checksum, and either the bytes alone or the changes: the count in each block, the places, the words.
PackedPiece = tuple[int, list[np.ndarray[Any, Any]]]


class PieceBounds(NamedTuple):
    publisher: int
    start: int
    stop: int


def cut(sizes: Sequence[int]) -> list[PieceBounds]:
    """The pieces for so many bytes from each publisher. Each is a whole number of words."""
    step = min(max(1 << (sum(sizes) // _PIECES).bit_length() >> 1, _SMALLEST), _LARGEST)
    return [
        PieceBounds(publisher, start, min(start + step, size + size % 2))
        for publisher, size in enumerate(sizes)
        for start in range(0, size, step)
    ]


class JoinedBytes:
    """Arrays of bytes as one sequence, which goes on with zeros. The arrays may have gaps, unless they are written."""

    def __init__(self, arrays: Sequence[Bytes]) -> None:
        self._arrays = arrays
        self._starts = list(accumulate((each.size for each in arrays), initial=0))
        self.size = self._starts[-1]
        self._checksums: dict[int, int] = {}  # By the start of the piece.

    def _runs(self, start: int, stop: int) -> Iterator[Bytes]:
        for index in range(bisect_right(self._starts, start) - 1, len(self._arrays)):
            first = self._starts[index]
            if first >= stop:
                return
            array = self._arrays[index]
            yield from _flat_runs(array, max(start - first, 0), min(stop - first, array.size))

    def _read(self, start: int, stop: int) -> Bytes:
        runs = list(self._runs(start, stop))
        if stop > self.size:
            runs.append(np.zeros(stop - max(start, self.size), np.uint8))
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def pack(self, start: int, stop: int, base: JoinedBytes | None) -> PackedPiece:
        """`base` is a version that the receiver has too."""
        data = self._read(start, stop)
        if start not in self._checksums:
            self._checksums[start] = zlib.crc32(data.data)
        changes = None if base is None else _find_changes(base._read(start, stop), data)
        return self._checksums[start], changes or [data]

    def unpack(self, start: int, stop: int, base: JoinedBytes | None, piece: PackedPiece) -> bool:
        """Write the piece if it has the publisher's checksum, and return whether it had."""
        checksum, arrays = piece
        data = arrays[0] if base is None or len(arrays) == 1 else _with_changes(base._read(start, stop), *arrays)
        if zlib.crc32(data.data) != checksum:
            return False
        for run in self._runs(start, stop):
            run[:] = data[: len(run)]
            data = data[len(run) :]
        self._checksums[start] = checksum
        return True


def _flat_runs(array: Bytes, start: int, stop: int) -> Iterator[Bytes]:
    """The same bytes as `array.flatten()[start:stop]`, without a copy of the others."""
    if start >= stop:
        return
    if array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    row = array.size // len(array)
    first = -(-start // row)  # The rows from this one up to `last` are wanted whole.
    last = stop // row
    if start % row:
        before = (first - 1) * row
        yield from _flat_runs(array[first - 1], start - before, min(stop - before, row))
    if first < last:
        yield array[first:last].flatten()
    if first <= last and stop % row:
        yield from _flat_runs(array[last], 0, stop % row)


def _find_changes(old: Bytes, new: Bytes) -> list[np.ndarray[Any, Any]] | None:
    """None if there are too many. A sample shows that at almost no cost."""
    old_words = old.view(np.uint16)
    new_words = new.view(np.uint16)
    step = len(new_words) // _SAMPLES | 1  # It is odd, so that the sample has both halves of 32-bit numbers.
    if np.mean(old_words[::step] != new_words[::step]) > _MOST_CHANGED:
        return None
    places = np.flatnonzero(old_words != new_words)
    if len(places) > _MOST_CHANGED * len(new_words):
        return None
    return [np.bincount(places >> _BLOCK_BITS), places.astype(np.uint16), new_words[places]]


def _with_changes(old: Bytes, counts: Any, places: Any, words: Any) -> Bytes:
    blocks = np.repeat(np.arange(len(counts)), counts)
    new = old.copy()
    new.view(np.uint16)[(blocks << _BLOCK_BITS) + places] = words
    return new
