"""A connection for large frames, which go straight from the sender's memory into the receiver's.

The sender lends its memory only for as long as it is in `send`. Before it leaves, what the socket has not taken is
copied aside. After a timeout, or without memory for the copy, the frame is made *void* instead: zeros stand in for the
rest of it, and its last byte tells the receiver to drop it.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from farcall.backends import interrupts, timing
from farcall.backends.base import SendError, Settings
from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.handshake import BULK
from farcall.backends.net.poller import Poller
from farcall.backends.wakeup import Wakeup

from . import wire
from .buffers import BufferPool, NoMemoryError, copy_into
from .byte_stream import ByteStream
from .encryption import Bytes, EncryptedSocket, Socket
from .wire import MAX_VECTORS, VOID, WHOLE, BulkFrame

_ZEROS: Final = memoryview(bytes(1 << 18))
_READS_AT_ONCE: Final = 3  # A frame's prefix, its table and its parts.


class _Transfer:
    """One frame that is being written. Its connection's lock guards it."""

    def __init__(self, head: bytes, parts: Sequence[memoryview]) -> None:
        sizes = [len(part) for part in parts]
        self.buffers = [memoryview(wire.with_table(head, sizes)), *filter(len, parts)]
        self.size = sum(sizes)
        self.index = 0  # Of the buffer that is being written. After the last one comes the final byte.
        self.offset = 0
        self.is_void = False
        self.taken = Wakeup()
        self._has_begun = False  # An encrypted socket keeps a record that it has begun, though the offset stays.

    def is_taken(self) -> bool:
        """Whether the sender's memory is no longer needed."""
        return self.index >= len(self.buffers)

    def write_to(self, sock: Socket) -> bool:
        """Returns whether nothing is left."""
        if self.is_void and not self._has_begun:
            return True
        self._has_begun = True
        if not self.is_taken():
            first = self.buffers[self.index][self.offset :]
            if not self.is_void:
                vectors: list[Bytes] = [first, *self.buffers[self.index + 1 : self.index + MAX_VECTORS]]
            else:
                vectors = [_ZEROS[: len(first)] if self.index else first]
            self._advance(sock.sendmsg(vectors))
        if not self.is_taken():
            return False
        self.taken.wake()
        return bool(sock.send(VOID if self.is_void else WHOLE))

    def _advance(self, count: int) -> None:
        self.offset += count
        while not self.is_taken() and self.offset >= len(self.buffers[self.index]):
            self.offset -= len(self.buffers[self.index])
            self.buffers[self.index] = _ZEROS[:0]
            self.index += 1

    def drop(self) -> None:
        self.buffers = []
        self.taken.wake()


class BulkConnection(ByteStream):
    def __init__(
        self,
        limits: Settings,
        poller: Poller,
        pool: BufferPool,
        deliver: Callable[[BulkFrame], None],
        on_broken: Callable[[str], None],
    ) -> None:
        super().__init__(BULK, poller, on_broken)
        self._pool = pool
        self._deliver = deliver
        self._reader: wire.BulkReader | None = wire.BulkReader(limits, pool.take)
        self._queue: deque[_Transfer] = deque()

    def send(self, head: bytes, parts: Sequence[memoryview], deadline: float | None) -> None:
        """With a deadline, it waits for the socket and so saves the copy, unless a signal comes."""
        transfer = _Transfer(head, parts)
        with CriticalSection(self.lock):
            self._queue.append(transfer)
        self._write_until_full(transfer, deadline)
        if deadline is not None:
            self._wait_until_taken(transfer, deadline)
        if transfer.is_taken():
            return
        try:
            self._copy_aside(transfer)
        except (NoMemoryError, MemoryError):
            if self._void_unless_taken(transfer):
                raise NoMemoryError(transfer.size) from None

    def _write_until_full(self, transfer: _Transfer, deadline: float | None) -> None:
        """Then the polling thread takes over, as it does at once if it is writing earlier frames."""
        while True:
            with CriticalSection(self.lock):
                if not self._is_caught_up or transfer not in self._queue or self._write():
                    return
                is_late = deadline is not None and time.monotonic() >= deadline
                if self._is_full or is_late or transfer.is_taken():
                    self._write_now()
                    return

    def _wait_until_taken(self, transfer: _Transfer, deadline: float) -> None:
        while not (transfer.is_taken() or interrupts.of_this_thread().pending):
            left = deadline - time.monotonic()
            if left > 0:
                interrupts.wait_unless_signalled(transfer.taken.sleep, min(left, timing.INTERRUPT_DELAY))
            elif self._void_unless_taken(transfer):
                raise SendError("the worker did not take its data in time")

    def _copy_aside(self, transfer: _Transfer) -> None:
        """The writing goes on meanwhile. A copy has the length of its part, so that the offset holds for both."""
        with CriticalSection(self.lock):
            first = transfer.index
            start = transfer.offset
            parts = transfer.buffers[first:]
        copies = self._pool.take([len(part) for part in parts])
        for copy, part in zip(copies, parts, strict=True):
            copy_into(copy, start, part[start:])
            start = 0
        with CriticalSection(self.lock):  # This also waits for a write that still reads the sender's memory.
            if not transfer.is_taken():
                transfer.buffers[transfer.index :] = copies[transfer.index - first :]

    def _void_unless_taken(self, transfer: _Transfer) -> bool:
        with CriticalSection(self.lock):
            transfer.is_void = not transfer.is_taken()
            return transfer.is_void

    def _write_queued(self, sock: Socket) -> bool:
        while self._queue and self._queue[0].write_to(sock):
            self._queue.popleft()
        return not self._queue

    def _drop_queued(self) -> None:
        while self._queue:
            self._queue.popleft().drop()

    def _read_from(self, sock: Socket) -> None:
        reader = self._reader
        assert reader is not None
        reads = 0
        # No event announces the bytes that an encrypted socket has decrypted and still holds.
        while reads < _READS_AT_ONCE or (isinstance(sock, EncryptedSocket) and sock.pending()):
            reads += 1
            count = sock.recvmsg_into(reader.targets())[0]
            if not count:
                raise EOFError
            frame = reader.filled(count)
            if frame is not None:
                self._deliver(frame)

    def close(self) -> None:
        super().close()
        self._reader = None  # It may hold the buffers of half a frame.
