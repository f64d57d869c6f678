"""The memory in which a worker keeps versions of published values, for the readers on its host and for other hosts."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from time import monotonic, sleep
from typing import Any

import numpy as np
import torch

from farcall.backends.datapath.buffers import NoMemoryError, has_room_for, scatter
from farcall.backends.datapath.segment_pool import SegmentPool, SharedSegment
from farcall.backends.datapath.segment_reader import SegmentReader
from farcall.backends.datapath.segments import Layout, SegmentLocation
from farcall.backends.timing import IDLE_MEMORY
from farcall.rpc import hooks, timing
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.codec.versions import Definition
from farcall.rpc.serving.steps import DeadlineTimer, ServingContext

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class StoredVersion:
    """Room for the parts of one version. Its segment is not used again while this or a view of a part is alive."""

    def __init__(
        self, memory: Bytes, starts: Sequence[int], sizes: list[int], location: SegmentLocation | None
    ) -> None:
        self.memory = memory
        self._starts = starts
        self.sizes = sizes
        self.location = location  # None if it is in private memory.
        self.definitions: Sequence[Definition] = ()  # From a notebook. A reader may yet have to fetch them.

    @cached_property
    def parts(self) -> list[Bytes]:
        return [self.memory[start : start + size] for start, size in zip(self._starts, self.sizes, strict=True)]

    def fill(self, parts: Sequence[Any]) -> None:
        """With the parts of an encoded value. This waits for those that come from a GPU."""
        on_host = [index for index, part in enumerate(parts) if type(part) is not DeviceBuffer]
        scatter(self.memory.data, [self._starts[index] for index in on_host], [parts[index] for index in on_host])
        for index, part in enumerate(parts):
            if type(part) is DeviceBuffer:
                torch.from_numpy(self.parts[index]).copy_(part.finished())


class VersionMemory:
    """The segments that this worker writes, and its mappings of those that it reads. A timer frees what is idle."""

    def __init__(self) -> None:
        self._serving = hooks.state(ServingContext)
        self._pool = SegmentPool()
        self._reader = SegmentReader()
        self._timer = DeadlineTimer(self._trim)
        # The memory of versions that have been dropped, until its last view is gone.
        self._in_use: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()

    def allocate(self, sizes: list[int], is_shared: bool = True) -> StoredVersion:
        """The memory is private if there can be no shared memory."""
        layout = Layout(sizes)
        self._wait_for_senders()
        with hooks.Deferred():
            segment = self._pool.take(sizes) if is_shared else None
            if segment is not None:
                memory = np.frombuffer(segment.memory, np.uint8)
                weakref.finalize(memory, self._retire, segment).atexit = False
                return StoredVersion(memory, layout.starts, sizes, segment.stamp(layout, sizes))
        if not has_room_for(layout.size):
            raise NoMemoryError(layout.size)
        return StoredVersion(np.empty(layout.size, np.uint8), layout.starts, sizes, None)

    def note_dropped(self, stored: StoredVersion) -> None:
        """Its holder is letting go of it, but another thread may be sending one of its pieces."""
        if stored.location is not None:
            self._in_use[id(stored.memory)] = stored.memory

    def _wait_for_senders(self) -> None:
        """Wait for the threads that are sending pieces of a dropped version, so that its memory can be used again.

        They only copy the piece, and wait for no other host.
        """
        deadline = monotonic() + timing.SENDING_PIECE
        while self._in_use and monotonic() < deadline:
            sleep(timing.FIRST_POLL_PAUSE)
        self._in_use.clear()  # One that a traceback keeps must not be waited for again.

    def _retire(self, segment: SharedSegment) -> None:
        """This is a destructor, so it takes no lock."""
        if not self._serving.is_closed:
            self._pool.retire(segment)
            self._serving.timer.soon(self._trim_later)

    def read(self, location: SegmentLocation | None) -> list[memoryview] | None:
        """The parts, each the reader's own, or None if they are out of reach."""
        if location is None:
            return None
        with hooks.Deferred():
            self._trim_later()
            return self._reader.read(location)

    def give_back(self) -> None:
        """Let the writers know now, and not in a few seconds, of the parts that this worker has dropped."""
        with hooks.Deferred():
            self._reader.trim()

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
