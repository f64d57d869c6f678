"""A connection that one calling thread borrows for one call, so that the reply needs no hand-off."""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Callable
from typing import Any

from farcall.backends import timing
from farcall.backends.locks import is_held_here, release_if_stranded
from farcall.backends.net.poller import READ
from farcall.backends.net.spinner import Spinner

from .connection import READ_BYTES, Connection
from .encryption import Socket
from .wire import PREFIX, Unopened

_MOST_READ = 1 << 20
_LONGEST_POLL_MS = 3_600_000


class Lane(Connection):
    """While it is idle or borrowed, the polling thread does not look at it."""

    def __init__(self, idle: list[Lane], *connection: Any) -> None:
        super().__init__(*connection)
        self._idle, self._spinner = idle, Spinner()
        self._look: Callable[[float], object] = bool

    def attach(self, sock: Socket) -> None:
        waiting = select.poll()
        waiting.register(sock, READ)
        self._look = waiting.poll
        super().attach(sock)
        self.park()

    def park(self) -> None:
        """The polling thread, which must be the caller, has delivered the reply."""
        if self.sock is not None and not (self.closed or self._batch or self._queue):
            self._poller.forget(self.sock)
            self._idle.append(self)

    def converse(self, unsent: list[bytes], deadline: float) -> Unopened | None:
        """Send the frame and read the reply. If that takes too long or is large, the caller must `hand_back`.

        A reply with parts also stays in `unread`, for the caller to take out as it takes charge of them.
        """
        with self.lock:  # It keeps `close` from freeing the descriptor under this thread.
            sock = self.sock
            if sock is None or self.closed:
                return None
            try:
                self._batch, self._index, self._offset = [*unsent], 0, 0
                del unsent[:]
                self._sent.extend(map(sock.send, self._batch))
                if self._sent[0] != len(self._batch[0]):
                    return None
                self._batch, self._sent = [], []
                if not (self._spinner.spin(self._look) or self._wait(deadline)):
                    return None
                if not self._read_some(sock, READ_BYTES, deadline):
                    return None
                reply = self.unread[0]
                if len(reply) >= 8 and PREFIX.unpack_from(reply) == (len(reply) - 8, 0):
                    self.unread = []
                    return reply[8:], b""
                return self._read_rest(sock, deadline) if len(reply) >= 8 else None
            except OSError:
                return None
            finally:
                if self.closed:
                    sock.close()

    def _read_some(self, sock: Socket, size: int, deadline: float) -> bool:
        """The socket is readable. If it is encrypted, it has nothing to give until a record is whole."""
        while True:
            try:
                self.unread.extend(map(sock.recv, (size,)))
                return True
            except BlockingIOError:
                if not self._wait(deadline):
                    return False

    def _wait(self, deadline: float) -> bool:
        left = min((deadline - time.monotonic()) * 1000, _LONGEST_POLL_MS)
        return left > 0 and bool(self._look(left))

    def _read_rest(self, sock: Socket, deadline: float) -> Unopened | None:
        head_size, rest_size = PREFIX.unpack_from(self.unread[0])
        if (size := 8 + head_size + rest_size) > _MOST_READ:
            return None
        while (missing := size - sum(map(len, self.unread))) > 0:
            if not (self.unread[-1] and self._wait(deadline) and self._read_some(sock, missing, deadline)):
                return None
        if missing:
            return None
        reply = b"".join(self.unread)
        if not rest_size:
            self.unread = []
        return reply[8 : 8 + head_size], reply[8 + head_size :]

    def hand_back(self) -> None:
        """The borrower has no reply, perhaps because of Ctrl-C. The polling thread takes over."""
        release_if_stranded(self.lock)
        self._poller.soon(self._take_over)

    def _take_over(self) -> None:
        # An encrypted socket may hold a record that the borrower read and did not decrypt. No event announces that.
        if self.sock is not None and not self.closed:
            with contextlib.suppress(OSError, MemoryError):
                self.unread.append(self.sock.recv(READ_BYTES))
        self.resume()

    def read_the_rest(self) -> None:
        """That is up to its borrower."""

    def close(self) -> None:
        """A borrower lets go at once, unless a signal handler has stopped it. Then it closes the socket itself."""
        self.closed = True
        self.interrupt()
        if not is_held_here(self.lock) and self.lock.acquire(timeout=timing.LANE_BORROWER):
            try:
                super().close()
            finally:
                self.lock.release()
