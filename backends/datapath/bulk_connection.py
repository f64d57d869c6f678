"""The connections for large frames, which go straight from the sender's memory into the receiver's.

The sender lends its memory only for as long as it is in `send`. Before it leaves, what the socket has not taken is
copied aside. After a timeout, or without memory for the copy, the frame is made *void* instead: zeros stand in for the
rest of it, and its last byte tells the receiver to drop it.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from farcall.backends import interrupts, timing
from farcall.backends.base import SendError, Settings
from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.poller import Poller
from farcall.backends.wakeup import Wakeup

from . import wire
from .buffers import BufferPool, NoMemoryError, copy_into
from .byte_stream import ByteStream
from .encryption import Bytes, EncryptedSocket, Socket
from .stripes import Assembler, Stripe
from .wire import MAX_VECTORS, VOID, WHOLE, BulkFrame

_ZEROS: Final = memoryview(bytes(1 << 18))
_READS_AT_ONCE: Final = 3  # A frame's prefix, its table and its parts.


class _Transfer:
    """One stripe that is being written. Its connection's lock guards it."""

    def __init__(self, connection: BulkConnection, head: bytes, parts: Sequence[memoryview], stripe: Stripe) -> None:
        self.connection = connection
        table = wire.with_table(head, [len(part) for part in parts], (), [memoryview(stripe.pack())])
        self.buffers = [memoryview(table), *stripe.of(parts)]
        self.index = 0  # Of the buffer that is being written. After the last one comes the final byte.
        self.offset = 0
        self.is_void = False
        self.taken = Wakeup()
        # A void stripe is left out only if the receiver cannot have seen a byte of its frame.
        self._must_be_sent = stripe.count > 1

    def is_taken(self) -> bool:
        """Whether the sender's memory is no longer needed."""
        return self.index >= len(self.buffers)

    def unsent(self) -> list[_Unsent]:
        with CriticalSection(self.connection.lock):
            indices = range(self.index, len(self.buffers))
            return [_Unsent(self, index, self.offset if index == self.index else 0) for index in indices]

    def replace(self, index: int, copy: memoryview) -> None:
        with CriticalSection(self.connection.lock):  # This also waits for a write that still reads the sender's memory.
            if self.index <= index < len(self.buffers):
                self.buffers[index] = copy

    def void_unless_taken(self) -> bool:
        with CriticalSection(self.connection.lock):
            self.is_void = not self.is_taken()
            return self.is_void

    def write_to(self, sock: Socket) -> bool:
        """Returns whether nothing is left."""
        if self.is_void and not self._must_be_sent:
            return True
        self._must_be_sent = True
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


class _Unsent:
    """One buffer of a transfer, and how much of it had left."""

    def __init__(self, transfer: _Transfer, index: int, start: int) -> None:
        self.transfer = transfer
        self.index = index
        self.buffer = transfer.buffers[index]
        self.start = start


class BulkSender:
    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._frame_numbers = itertools.count()

    def send(
        self, connections: Sequence[BulkConnection], head: bytes, parts: Sequence[memoryview], deadline: float | None
    ) -> None:
        """With a deadline, this waits for the sockets and so saves the copy, unless a signal comes."""
        # Only idle connections take a stripe. Or one that is stuck would leave the receiver with many partial frames.
        chosen = [each for each in connections if each.is_idle()] or [min(connections, key=BulkConnection.backlog)]
        number = next(self._frame_numbers)
        transfers = [each.enqueue(head, parts, Stripe(number, index, len(chosen))) for index, each in enumerate(chosen)]
        writing = transfers
        while writing:
            writing = [transfer for transfer in writing if transfer.connection.write_some(transfer, deadline)]
        for transfer in transfers:
            if deadline is not None and not _wait_until_taken(transfer, deadline) and _void(transfers):
                raise SendError("the worker did not take its data in time")
        try:
            self._copy_aside([piece for transfer in transfers for piece in transfer.unsent()])
        except (NoMemoryError, MemoryError):
            if _void(transfers):
                raise NoMemoryError(sum(map(len, parts))) from None

    def _copy_aside(self, unsent: list[_Unsent]) -> None:
        """The writing goes on meanwhile. A copy has the length of its buffer, so that the offset holds for both."""
        copies = self._pool.take([len(piece.buffer) for piece in unsent])
        for copy, piece in zip(copies, unsent, strict=True):
            copy_into(copy, piece.start, piece.buffer[piece.start :])
            piece.transfer.replace(piece.index, copy)


def _void(transfers: list[_Transfer]) -> bool:
    """Returns False if it is too late."""
    voided = [transfer for transfer in transfers if transfer.void_unless_taken()]
    return bool(voided)


def _wait_until_taken(transfer: _Transfer, deadline: float) -> bool:
    """Returns False at the deadline. A signal ends the wait too."""
    while not (transfer.is_taken() or interrupts.of_this_thread().pending):
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        interrupts.wait_unless_signalled(transfer.taken.sleep, min(left, timing.INTERRUPT_DELAY))
    return True


class BulkConnection(ByteStream):
    def __init__(
        self,
        role: str,
        limits: Settings,
        poller: Poller,
        assembler: Assembler,
        deliver: Callable[[BulkFrame], None],
        on_broken: Callable[[str], None],
    ) -> None:
        super().__init__(role, poller, on_broken)
        self._deliver = deliver
        self._reader: wire.BulkReader | None = wire.BulkReader(limits, assembler)
        self._queue: deque[_Transfer] = deque()

    def is_idle(self) -> bool:
        return self.sock is not None and not self._queue

    def backlog(self) -> int:
        """In frames. A connection that is still being dialled counts as having one more."""
        return len(self._queue) + (self.sock is None)

    def enqueue(self, head: bytes, parts: Sequence[memoryview], stripe: Stripe) -> _Transfer:
        transfer = _Transfer(self, head, parts, stripe)
        with CriticalSection(self.lock):
            self._queue.append(transfer)
        return transfer

    def write_some(self, transfer: _Transfer, deadline: float | None) -> bool:
        """Returns whether the sender should write more. If not, the polling thread writes whatever is left."""
        with CriticalSection(self.lock):
            if not self._is_caught_up or transfer not in self._queue or self._write():
                return False
            is_late = deadline is not None and time.monotonic() >= deadline
            if self._is_full or is_late or transfer.is_taken():
                self._write_now()
                return False
            return True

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
