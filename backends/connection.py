"""One established stream: any thread writes, the polling thread reads.

Ctrl-C can strike a user's thread between any two calls. So the result of a system call is stored by `list.extend(map())`,
which runs no bytecode in between, and state moves on in single assignments. Whoever comes next can carry on from there.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable

from .base import Frame
from .poller import READ, WRITE, Poller, Spinner
from .wire import PREFIX, Parser, ProtocolError, is_whole_without_payload

_READ_BYTES = (1 << 16,)
_MAX_VECTORS = 512
_LONGEST_POLL_MS = 3_600_000


class Connection:
    def __init__(
        self,
        role: str,
        poller: Poller,
        parser: Parser,
        deliver: Callable[[Connection, list[Frame]], None],
        on_broken: Callable[[str], None],
    ) -> None:
        self.role = role
        self.parser = parser
        self.sock: socket.socket | None = None  # Frames queue up until there is one.
        self.closed = False
        self._poller = poller
        self._deliver = deliver
        self._on_broken = on_broken
        self._lock = threading.Lock()
        self._writable = False
        self.queue: list[bytes | memoryview] = []
        self._batch: list[bytes | memoryview] = []  # Written from `_offset` into item `_index`.
        self._index = self._offset = 0
        self._sent: list[int] = []
        self.unread: list[bytes] = []

    def attach(self, sock: socket.socket) -> None:
        self.sock = sock
        self.resume()

    def resume(self) -> None:
        """Have the polling thread, which must be the caller, take up whatever reading and writing is left."""
        if self.sock is None or self.closed:
            return
        self._write_ready(self.sock, changed=True)
        while self.unread:
            self._parse(self.unread.pop(0))

    def write(self, buffers: Iterable[bytes | memoryview], now: bool) -> None:
        try:
            with self._lock:
                self.queue += buffers
                if now and self._writable and not self._write_some():
                    self._writable = False
                    self._poller.soon(self.resume)
        except BaseException:
            self._poller.soon(self.resume)
            raise

    def _write_some(self) -> bool:
        """Make one system call. Returns whether nothing is left."""
        if not self._batch:
            if not self.queue:
                return True
            self._batch, self.queue, self._index, self._offset = self.queue, [], 0, 0
        batch, index = self._batch, self._index
        vectors = batch[index : index + _MAX_VECTORS]
        if self._offset:
            vectors[0] = memoryview(vectors[0])[self._offset :]
        if not self._sent:
            assert self.sock is not None
            try:
                self._sent.extend(map(self.sock.sendmsg, (vectors,)))
            except BlockingIOError:
                return False
            except OSError:
                # The reader reports the break, after it has taken in what the peer sent before.
                self._batch, self.queue = [], []
                self.interrupt()
                return True
        count, first = self._sent[0] + self._offset, index
        while index < len(batch) and count >= len(batch[index]):
            count -= len(batch[index])
            index += 1
        if index == len(batch):
            self._batch, self._sent = [], []
            return not self.queue
        self._index, self._offset, self._sent = index, count, []
        batch[first:index] = [b""] * (index - first)
        return False

    def _write_ready(self, sock: socket.socket, changed: bool) -> None:
        with self._lock:
            self._writable = self._write_some()
            if self._writable or changed:
                self._poller.watch(sock, READ if self._writable else READ | WRITE, self._on_ready)

    def _on_ready(self, events: int) -> None:
        if events & WRITE and self.sock is not None:
            self._write_ready(self.sock, changed=False)
        if events != WRITE:
            self.read()

    def read(self) -> bool:
        """Make one system call and deliver what it completes. Returns whether there may be more."""
        sock = self.sock
        if sock is None or self.closed:
            return False
        try:
            if not self.parser.unfilled:
                return self._parse(sock.recv(_READ_BYTES[0]))
            count = sock.recvmsg_into(self.parser.targets())[0]
        except BlockingIOError:
            return False
        except OSError as error:
            self._on_broken(f"its connection failed ({error.strerror})")
            return False
        if not count:
            return self._parse(b"")
        if frames := self.parser.filled(count):
            self._deliver(self, frames)
        return True

    def _parse(self, data: bytes) -> bool:
        if not data:
            self._on_broken("its connection closed")
            return False
        try:
            frames = self.parser.feed(data)
        except (ProtocolError, MemoryError, OSError) as error:
            self._on_broken(f"a frame from it could not be read ({error!r})")
            return False
        if frames:
            self._deliver(self, frames)
        return True

    def finish_writing(self, deadline: float) -> None:
        with self._lock:
            while self.sock is not None and not self.closed and not self._write_some():
                waiting = select.poll()
                waiting.register(self.sock, WRITE)
                if (left := deadline - time.monotonic()) <= 0 or not waiting.poll(left * 1000):
                    return

    def interrupt(self) -> None:
        if self.sock is not None:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            self.closed, self._writable = True, False
            self._batch, self.queue = [], []
            if self.sock is not None:
                self._poller.forget(self.sock)
                self.sock.close()


class Lane(Connection):
    """A connection that one calling thread borrows for one call, so that the reply needs no hand-off."""

    def park(self) -> bool:
        """Take the lane from the polling thread, which must be the caller. Returns whether it can be lent."""
        if self.sock is None or self.closed or self._batch or self.queue:
            return False
        self._poller.forget(self.sock)
        waiting = select.poll()
        waiting.register(self.sock, READ)
        self._look, self._spinner = waiting.poll, Spinner()
        return True

    def converse(self, data: bytes, deadline: float) -> bool:
        """Send `data` and read once into `unread`. If that fails, the polling thread must `resume` the lane."""
        # Holding the lock keeps `close` from freeing the descriptor under this thread.
        with self._lock:
            sock = self.sock
            if sock is None or self.closed:
                return False
            try:
                self._batch, self._index, self._offset = [data], 0, 0
                self._sent.extend(map(sock.send, self._batch))
                if self._sent[0] != len(data):
                    return False
                self._batch, self._sent = [], []
                if not self._spinner.spin(self._look):
                    left = min((deadline - time.monotonic()) * 1000, _LONGEST_POLL_MS)
                    if left <= 0 or not self._look(left):
                        return False
                self.unread.extend(map(sock.recv, _READ_BYTES))
            except OSError:
                return False
            return True

    def take_reply(self) -> Frame | None:
        """The frame in `unread`, unless it needs further reads, which are the polling thread's job."""
        data = self.unread[0]
        if len(data) > 8 and PREFIX.unpack_from(data) == (len(data) - 8, 0):
            self.unread = []
            return data[8:], ()
        with self._lock:
            if self.closed or not is_whole_without_payload(data):
                return None
            self.unread = []
            return self.parser.feed(data)[0]
