"""One version of a published value, as a worker keeps it for the readers on its host."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from farcall.backends.datapath.buffers import LARGE_PART, private_copies
from farcall.backends.datapath.segment_pool import SegmentPool, SharedSegment
from farcall.backends.datapath.segment_reader import SegmentReader
from farcall.backends.datapath.segments import SegmentLocation
from farcall.backends.timing import IDLE_MEMORY
from farcall.rpc import hooks
from farcall.rpc.codec.versions import Definition
from farcall.rpc.serving.steps import DeadlineTimer, ServingContext
from farcall.rref.handle import RRef


class PublishedVersion(NamedTuple):
    """One of `parts`, `location` and `on_gpu` is set. The last of the parts is the value's pickle."""

    version: int = 0
    handles: Sequence[RRef[Any]] = ()
    parts: list[np.ndarray[Any, Any]] | None = None
    location: SegmentLocation | None = None
    on_gpu: Any = None  # The value itself, which goes to each reader as any result does.


@dataclass(eq=False)
class StoredVersion:
    """If the version is in a segment, readers can map that for as long as this object lives."""

    published: PublishedVersion
    definitions: Sequence[Definition] = ()  # From a notebook. A reader may yet have to fetch them.


class VersionMemory:
    """The segments that this worker writes, and its mappings of those that it reads. A timer frees what is idle."""

    def __init__(self) -> None:
        self._serving = hooks.state(ServingContext)
        self._pool = SegmentPool()
        self._reader = SegmentReader()
        self._timer = DeadlineTimer(self._trim)

    def store(self, parts: Sequence[Any], handles: Sequence[RRef[Any]], version: int = 0) -> StoredVersion:
        """This is the one copy that is made of a value."""
        sizes = [len(part) for part in parts]
        stored = StoredVersion(PublishedVersion(version, handles))
        segment = self._lend_segment(stored, sizes) if sum(sizes) >= LARGE_PART else None
        if segment is None:
            stored.published = stored.published._replace(parts=[np.asarray(part) for part in private_copies(parts)])
        else:
            stored.published = stored.published._replace(location=segment.write(parts))
        return stored

    def _lend_segment(self, holder: StoredVersion, sizes: list[int]) -> SharedSegment | None:
        with hooks.Deferred():
            segment = self._pool.take(sizes)
            if segment is not None:
                weakref.finalize(holder, self._retire, segment).atexit = False
            return segment

    def _retire(self, segment: SharedSegment) -> None:
        """This is a destructor, so it takes no lock."""
        if not self._serving.is_closed:
            self._pool.retire(segment)
            self._serving.timer.soon(self._trim_later)

    def read(self, location: SegmentLocation) -> list[memoryview] | None:
        with hooks.Deferred():
            self._trim_later()
            return self._reader.read(location)

    def _trim_later(self) -> None:
        self._timer.fire_by(monotonic() + IDLE_MEMORY / 2)

    def _trim(self) -> None:
        has_views = self._reader.trim()
        has_retired = self._pool.trim(monotonic() - IDLE_MEMORY)
        if has_views or has_retired:
            self._trim_later()

    def close(self) -> None:
        self._reader.trim()
        self._reader.close()
        self._pool.close()
