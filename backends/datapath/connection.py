"""One established connection for small frames: any thread writes, the polling thread reads.

Ctrl-C can strike a user's thread between any two calls. So `list.extend(map())`, which runs no bytecode, stores what a
system call returns, and state moves on in single assignments. Whoever comes next can carry on from there.
`write` spells out what `locks.critical` does, since nearly every call passes through it.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any

from farcall.backends import timing
from farcall.backends.locks import critical, release_if_stranded, this_thread
from farcall.backends.net.errors import ProtocolError, unreadable
from farcall.backends.net.poller import READ, WRITE, Poller

from .encryption import Socket
from .wire import MAX_VECTORS, PREFIX, Splitter, Unopened

if TYPE_CHECKING:
    from .compiled._extension import Mailbox

READ_BYTES = 1 << 16
_TIOCOUTQ = 0x5411  # Linux's.
LAST_READS = 1024  # Of a connection whose peer is gone, which bounds what a peer that is not can still send.


def _is_all_read(sock: Socket) -> bool:
    """For a Unix socket. False where the kernel will not say."""
    import fcntl

    try:
        return not any(fcntl.ioctl(sock, _TIOCOUTQ, bytes(4)))
    except OSError:
        return False


class Connection:
    def __init__(
        self,
        role: str,
        poller: Poller,
        splitter: Splitter,
        deliver: Callable[[Connection, list[Unopened]], None],
        on_broken: Callable[[str], None],
    ) -> None:
        self.role = role
        self.sock: Socket | None = None  # Frames queue up until there is one.
        self.closed = False
        self._poller, self._splitter, self._deliver, self._on_broken = poller, splitter, deliver, on_broken
        self.lock: Any = threading.RLock()
        self._out_of_step = False
        self._writable = False
        self._queue: list[bytes] = []
        self.held_back: deque[bytes] = deque()  # Any thread may append, without the lock.
        self._batch: list[bytes] = []  # Written from `_offset` into item `_index`.
        self._index = self._offset = 0
        self._sent: list[int] = []
        self.unread: list[bytes] = []

    def attach(self, sock: Socket) -> None:
        self.sock = sock
        self.resume()

    def resume(self) -> None:
        """Have the polling thread, which must be the caller, take up whatever reading and writing is left."""
        if self.sock is None or self.closed:
            return
        self._write_ready(self.sock, changed=True)
        chunks, self.unread = self.unread, []  # Parsing the last one can lend a lane out again.
        for chunk in chunks:
            if not self._parse(chunk):
                return

    def write(self, frames: list[bytes]) -> None:
        """Empties the list in the step that queues its frames."""
        lock = self.lock
        if lock._is_owned():  # A destructor or a signal handler has interrupted this thread's own write.
            self._queue += frames
            del frames[:]
            self._poller.soon(self.resume)
            return
        outer = this_thread.is_critical
        try:
            this_thread.is_critical = True
            with lock:
                if self.held_back:
                    self._take_held_back()
                self._queue += frames
                del frames[:]
                if self._writable and not self._write_some():
                    self._writable = False
                    self._poller.soon(self.resume)
        except BaseException:
            release_if_stranded(lock)
            self._poller.soon(self.resume)
            raise
        finally:
            this_thread.is_critical = outer

    @critical
    def end_diversion_if_read(self, box: Mailbox) -> None:
        """Let frames use the ring again if the peer has read all that came this way. Writers queue, then divert."""
        if self.sock is not None and self._writable and _is_all_read(self.sock):
            box.is_diverted = not not (self.held_back or self._queue or self._batch)  # With no call, so in one step.

    def _take_held_back(self) -> None:
        self._queue.extend(map(deque.popleft, repeat(self.held_back, len(self.held_back))))

    def _write_some(self) -> bool:
        """Make one system call. Returns whether nothing is left."""
        if not self._batch:
            if not self._queue:
                return True
            self._batch, self._queue, self._index, self._offset = self._queue, [], 0, 0
        batch, index = self._batch, self._index
        if not self._sent:
            assert self.sock is not None
            try:
                if len(batch) == 1 and not self._offset:
                    self._sent.extend(map(self.sock.send, batch))
                    if self._sent[0] == len(batch[0]):
                        self._batch, self._sent = [], []
                        return not self._queue
                else:
                    vectors: list[bytes | memoryview] = [*batch[index : index + MAX_VECTORS]]
                    vectors[0] = memoryview(vectors[0])[self._offset :]
                    self._sent.extend(map(self.sock.sendmsg, (vectors,)))
            except BlockingIOError:
                return False
            except OSError:
                # The reader reports the break, after it has taken in what the peer sent before.
                self._batch, self._queue = [], []
                self.interrupt()
                return True
        count, first = self._sent[0] + self._offset, index
        while index < len(batch) and count >= len(batch[index]):
            count -= len(batch[index])
            index += 1
        if index == len(batch):
            self._batch, self._sent = [], []
            return not self._queue
        self._index, self._offset, self._sent = index, count, []
        batch[first:index] = [b""] * (index - first)
        return False

    def _write_ready(self, sock: Socket, changed: bool) -> None:
        with self.lock:
            self._take_held_back()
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
        if sock is None or self.closed or self._out_of_step:
            return False
        try:
            data = sock.recv(READ_BYTES)
        except BlockingIOError:
            return False
        except MemoryError:  # Nothing was read, and the program may yet free some.
            time.sleep(timing.READ_AFTER_SHORTAGE)
            return False
        except OSError as error:
            self._on_broken(f"its connection failed ({error.strerror})")
            return False
        if len(data) <= 8 or self._splitter.partial or PREFIX.unpack_from(data) != (len(data) - 8, 0):
            return self._parse(data)
        self._deliver(self, [(data[8:], b"")])  # Exactly one frame with no parts, as most reads are.
        return True

    def _parse(self, data: bytes) -> bool:
        if not data:
            self._on_broken("its connection closed")
            return False
        try:
            if frames := self._splitter.feed(data):
                self._deliver(self, frames)
        except (ProtocolError, MemoryError) as error:
            self._out_of_step = True
            self._on_broken(unreadable(error))
            return False
        return True

    def read_the_rest(self) -> None:
        for _ in range(LAST_READS):
            if not self.read():
                return

    def finish_writing(self, deadline: float) -> None:
        with self.lock:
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
        with self.lock:
            self.closed, self._writable = True, False
            self._batch, self._queue = [], []
            if self.sock is not None:
                self._poller.forget(self.sock)
                self.sock.close()
