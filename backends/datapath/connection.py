"""A connection for small frames."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from farcall.backends import timing
from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.poller import Poller

from .byte_stream import ByteStream
from .encryption import Socket
from .wire import MAX_VECTORS, RawFrame, Splitter

READ_BYTES: Final = 1 << 16
_MOST_HELD_BACK: Final = 128
_HELD_BACK_BELOW: Final = 8 << 10
_TIOCOUTQ: Final = 0x5411  # Linux's.


class Connection(ByteStream):
    def __init__(
        self,
        role: str,
        poller: Poller,
        splitter: Splitter,
        deliver: Callable[[Connection, list[RawFrame]], None],
        on_broken: Callable[[str], None],
    ) -> None:
        super().__init__(role, poller, on_broken)
        self._splitter = splitter
        self._deliver = deliver
        self._queue: deque[bytes | memoryview] = deque()

    def write(self, frame: bytes, more: bool = False) -> bool:
        """With `more` the frame may be held back until `flush`, to share a system call. Returns whether it was."""
        with CriticalSection(self.lock):
            self._queue.append(frame)
            if more and len(frame) < _HELD_BACK_BELOW and len(self._queue) < _MOST_HELD_BACK:
                return True
            self._write_now()
            return False

    def flush(self) -> None:
        with CriticalSection(self.lock):
            self._write_now()

    def has_peer_read_all(self) -> bool:
        """For a Unix socket, under the lock. False where the kernel will not say."""
        if self._queue or self.sock is None or self.is_closed:
            return False
        import fcntl

        try:
            return not any(fcntl.ioctl(self.sock, _TIOCOUTQ, bytes(4)))
        except OSError:
            return False

    def _write_queued(self, sock: Socket) -> bool:
        queue = self._queue
        if not queue:
            return True
        count = sock.send(queue[0]) if len(queue) == 1 else sock.sendmsg(list(itertools.islice(queue, MAX_VECTORS)))
        while queue and count >= len(queue[0]):
            count -= len(queue.popleft())
        if count:
            queue[0] = memoryview(queue[0])[count:]
        return not queue

    def _drop_queued(self) -> None:
        self._queue.clear()

    def _read_from(self, sock: Socket) -> None:
        frames = self._receive(sock)
        if frames:
            self._deliver(self, frames)

    def _receive(self, sock: Socket) -> list[RawFrame]:
        try:
            data = sock.recv(READ_BYTES)
        except MemoryError:  # Nothing was read, and the program may yet free some.
            time.sleep(timing.READ_AFTER_SHORTAGE)
            raise BlockingIOError from None
        if not data:
            raise EOFError
        return self._splitter.feed(data)
