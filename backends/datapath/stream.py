"""A connection for large frames, which go straight from the sender's memory into the receiver's.

The sender lends its memory only for as long as it is in `send`. Before it leaves, what the socket has not taken is
copied aside; or else, after a timeout or Ctrl-C, the frame is made *void*: zeros stand in for the rest of it, and its
last byte tells the receiver to drop it. `connection` says how the writing survives Ctrl-C.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from farcall.backends.alarm import Alarm
from farcall.backends.base import SendError, Settings
from farcall.backends.locks import critical, is_held_here
from farcall.backends.net.errors import ProtocolError, unreadable
from farcall.backends.net.handshake import STREAM
from farcall.backends.net.poller import READ, WRITE, Poller

from . import wire
from .buffers import BufferPool, NoMemoryError, copy_into
from .connection import LAST_READS
from .encryption import EncryptedSocket, Socket
from .wire import MAX_VECTORS, VOID, WHOLE, Streamed

_ZEROS = memoryview(bytes(1 << 18))
_NOTHING = _ZEROS[:0]
_READS_A_TURN = 3  # A frame's prefix, its table and its parts.


class _Outgoing:
    def __init__(self, head: bytes, parts: Sequence[memoryview]) -> None:
        self.buffers = [memoryview(wire.with_table(head, list(map(len, parts)))), *filter(len, parts)]
        self.size = sum(map(len, parts))
        self.position = (0, 0)  # A buffer, and an offset in it. After the last buffer comes the ending.
        self.is_void = False
        self._has_begun = False  # An encrypted socket keeps a record that it has begun, though the position stays.
        self.progress = Alarm()
        self._sent: list[int] = []

    def is_taken(self) -> bool:
        return self.position[0] >= len(self.buffers)

    def write_some(self, sock: Socket) -> bool:
        """Returns whether nothing is left. Needs the stream's lock."""
        self._advance()
        if self.is_void and not self._has_begun:
            return True
        self._has_begun = True
        if not self.is_taken():
            index, offset = self.position
            vectors = [self.buffers[index][offset:], *self.buffers[index + 1 : index + MAX_VECTORS]]
            if self.is_void:
                vectors = [_ZEROS[: len(vectors[0])] if index else vectors[0]]
            self._sent.extend(map(sock.sendmsg, (vectors,)))
            self._advance()
        if self.position[0] == len(self.buffers):  # A call of its own, so that `is_void` is read after the parts were.
            self.progress.ring()
            self._sent.extend(map(sock.send, (VOID if self.is_void else WHOLE,)))
            self._advance()
        return self.position[0] > len(self.buffers)

    def _advance(self) -> None:
        if not self._sent:
            return
        (first, offset), buffers = self.position, self.buffers
        index, count = first + self.is_taken(), offset + self._sent[0]
        while index < len(buffers) and count >= len(buffers[index]):
            count -= len(buffers[index])
            index += 1
        self.position, self._sent = (index, count), []
        for finished in range(first, min(index, len(buffers))):
            buffers[finished] = _NOTHING

    def copy_aside(self, pool: BufferPool) -> None:
        """The writing may go on meanwhile. A copy has the length of its part, so that the position holds for both."""
        first = max(self.position[0], 1)
        parts = self.buffers[first:]
        for index, (part, copy) in enumerate(zip(parts, pool.take(list(map(len, parts))), strict=True), first):
            if (position := self.position)[0] <= index:
                start = position[1] if position[0] == index else 0
                copy_into(copy, start, part[start:])
                self.buffers[index] = copy

    def wait_until_taken(self, deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0 and not self.progress.sleep(left):
            pass


class Stream:
    role = STREAM

    def __init__(
        self,
        limits: Settings,
        poller: Poller,
        pool: BufferPool,
        deliver: Callable[[Stream, Streamed], None],
        on_broken: Callable[[str], None],
    ) -> None:
        self._poller, self._pool, self._deliver, self._on_broken = poller, pool, deliver, on_broken
        self._reader: wire.StreamReader | None = wire.StreamReader(limits, pool.take)
        self.lock = threading.RLock()  # Held for each write.
        self.sock: Socket | None = None
        self._queue: deque[_Outgoing] = deque()
        self._is_idle = self._is_closed = False

    def attach(self, sock: Socket) -> None:
        self.sock = sock
        self._resume()

    def send(self, head: bytes, parts: Sequence[memoryview], deadline: float | None) -> None:
        """With a deadline, waits for the socket instead of copying."""
        frame = _Outgoing(head, parts)
        try:
            if is_held_here(self.lock):  # A destructor or a signal handler has interrupted this thread's own write.
                frame.copy_aside(self._pool)
                self._queue.append(frame)
                self._poller.soon(self._resume)
            else:
                self._enqueue(frame)
                while self._write_own(frame) and (deadline is None or time.monotonic() < deadline):
                    pass
                if not (frame.is_taken() or self._is_closed):
                    self._get_back(frame, deadline)
        except BaseException:
            frame.is_void = True
            self._poller.soon(self._resume)
            raise

    @critical
    def _enqueue(self, frame: _Outgoing) -> None:
        if not self._is_closed:
            self._queue.append(frame)

    @critical
    def _write_own(self, frame: _Outgoing) -> bool:
        """Write once, unless the polling thread has taken that over. Returns whether to go on."""
        if self._is_closed or not self._is_idle or frame not in self._queue:
            return False
        if not self._write_some():
            self._is_idle = False
            self._poller.soon(self._resume)
        return True

    def _get_back(self, frame: _Outgoing, deadline: float | None) -> None:
        if deadline is not None:
            frame.wait_until_taken(deadline)
            if self._void_unless_taken(frame):
                raise SendError("the worker did not take its data in time")
            return
        try:
            frame.copy_aside(self._pool)
        except NoMemoryError:
            if self._void_unless_taken(frame):
                raise NoMemoryError(frame.size) from None
        self._let_write_finish()

    @critical
    def _void_unless_taken(self, frame: _Outgoing) -> bool:
        frame.is_void = not (frame.is_taken() or self._is_closed)
        return frame.is_void

    @critical
    def _let_write_finish(self) -> None:
        """One that began before the copy reads the sender's memory."""

    def _write_some(self) -> bool:
        """Returns False if the socket is full."""
        assert self.sock is not None
        try:
            while self._queue and self._queue[0].write_some(self.sock):
                self._queue.popleft()
        except BlockingIOError:
            return False
        except OSError:  # The reader reports the break, after it has taken in what the peer sent before.
            self._stop_writing()
        return True

    def _stop_writing(self) -> None:
        self._is_closed = True
        while self._queue:
            self._queue.popleft().progress.ring()
        if self.sock is not None:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)

    @critical
    def _resume(self) -> None:
        if self.sock is not None and self._reader is not None:
            self._write_some()
            self._is_idle = not self._queue
            self._poller.watch(self.sock, READ if self._is_idle else READ | WRITE, self._on_ready)

    def _on_ready(self, events: int) -> None:
        if events & WRITE:
            self._resume()
        if events != WRITE:
            self._read(_READS_A_TURN)

    def _read(self, times: int) -> None:
        # No event announces the bytes that an encrypted socket has decrypted and still holds.
        while times > 0 or (isinstance(self.sock, EncryptedSocket) and self.sock.pending()):
            times -= 1
            if self.sock is None or (reader := self._reader) is None:
                return
            try:
                if not (count := self.sock.recvmsg_into(reader.targets())[0]):
                    return self._give_up("its connection closed")
                frame = reader.filled(count)
            except BlockingIOError:
                return
            except OSError as error:
                return self._give_up(f"its connection failed ({error.strerror})")
            except (ProtocolError, MemoryError) as error:
                return self._give_up(unreadable(error))
            if frame is not None:
                self._deliver(self, frame)

    def _give_up(self, reason: str) -> None:
        self._reader = None
        self._on_broken(reason)

    def read_the_rest(self) -> None:
        self._read(LAST_READS)

    @critical
    def close(self) -> None:
        self._stop_writing()
        self._reader = None
        if self.sock is not None:
            self._poller.forget(self.sock)
            self.sock.close()
