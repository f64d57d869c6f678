"""One version of a published value, as a worker keeps it for the readers on its host."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from farcall.backends.datapath import segment_pool
from farcall.backends.datapath.buffers import LARGE_PART, private_copies
from farcall.backends.datapath.segment_reader import SegmentReader
from farcall.backends.datapath.segments import Posting
from farcall.backends.timing import IDLE_MEMORY
from farcall.rpc import hooks
from farcall.rpc.codec import encoder
from farcall.rpc.codec.message import Encoded
from farcall.rpc.errors import RpcError
from farcall.rpc.serving.steps import DeadlineTimer
from farcall.rref.handle import RRef

Bytes = np.ndarray[Any, Any]


class PublishedVersion(NamedTuple):
    """The message's last part is its pickle. The parts are either here or in the posting."""

    version: int
    parts: list[Bytes] | None
    posting: Posting | None
    handles: Sequence[RRef[Any]]
    on_gpu: Any = None  # In place of all that: the value itself, which goes to each reader as any result does.

    def with_parts(self) -> PublishedVersion | None:
        """For a reader that cannot reach the posting. None if that has been withdrawn."""
        if self.posting is None:
            return self
        if (parts := read(self.posting)) is None:
            return None
        return self._replace(parts=list(map(np.asarray, parts)), posting=None)


class _Reading:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._reader, self._timer = SegmentReader(), DeadlineTimer(self._trim)

    @hooks.locked
    def read(self, posting: Posting) -> list[memoryview] | None:
        self._timer.fire_by(monotonic() + IDLE_MEMORY / 2)
        return self._reader.read(posting)

    @hooks.locked
    def _trim(self) -> None:
        if self._reader.trim():
            self._timer.fire_by(monotonic() + IDLE_MEMORY / 2)

    @hooks.locked
    def close(self) -> None:
        self._reader.trim()
        self._reader.close()


def read(posting: Posting) -> list[memoryview] | None:
    return hooks.state(_Reading).read(posting)


def parts_of(encoded: Encoded) -> list[Any]:
    return [*encoded.parts, encoder.apart(encoded.data)]


class Shelf:
    """Holds the newest edition, and frees the others."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.edition: PublishedVersion | None = None
        self._board, self._timer = segment_pool.SegmentPool(), DeadlineTimer(self._trim)
        self._sheet: segment_pool.SharedSegment | None = None
        self._changed_at = 0.0

    def copy_in(
        self, parts: Sequence[Any], handles: Sequence[RRef[Any]]
    ) -> tuple[PublishedVersion, segment_pool.SharedSegment | None]:
        """The one copy. It takes long, so the lock is not held for it."""
        sizes = list(map(len, parts))
        if sum(sizes) >= LARGE_PART and (sheet := self._take_sheet(sizes)) is not None:
            return PublishedVersion(0, None, sheet.post(parts), handles), sheet
        return PublishedVersion(0, list(map(np.asarray, private_copies(parts))), None, handles), None

    @hooks.locked
    def _take_sheet(self, sizes: list[int]) -> segment_pool.SharedSegment | None:
        return self._board.take_sheet(sizes)

    @hooks.locked
    def replace(self, edition: PublishedVersion, sheet: segment_pool.SharedSegment | None) -> PublishedVersion | None:
        """Returns the former one, so that its destructors run outside the lock."""
        former, former_sheet, self.edition, self._sheet = self.edition, self._sheet, edition, sheet
        if former_sheet is not None:
            self._board.retire(former_sheet)
            self._changed_at = monotonic()
            self._timer.fire_by(self._changed_at + IDLE_MEMORY)
        return former

    def newest(self, with_parts: bool) -> PublishedVersion:
        """The lock would hold the publisher up, so it is taken only if the publisher was too quick."""
        assert self.edition is not None
        return (self.edition.with_parts() or self._newest_with_parts()) if with_parts else self.edition

    @hooks.locked
    def _newest_with_parts(self) -> PublishedVersion:
        if self.edition is None or (edition := self.edition.with_parts()) is None:
            raise RpcError("A published value could not be mapped. Raise the limit on open files, or free some memory.")
        return edition

    @hooks.locked
    def _trim(self) -> None:
        is_busy = monotonic() < self._changed_at + IDLE_MEMORY
        if self._board.trim(spare=2 * is_busy):
            self._timer.fire_by(monotonic() + IDLE_MEMORY)
