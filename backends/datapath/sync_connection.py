"""A connection that a thread borrows for one synchronous call, so that it can read the reply itself."""

from __future__ import annotations

import select
import time
from collections.abc import Callable

from farcall.backends import interrupts
from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.handshake import SYNC
from farcall.backends.net.poller import READ, Poller
from farcall.backends.net.spinner import Spinner

from .connection import Connection
from .encryption import Socket
from .wire import RawFrame, Splitter


class SyncConnection(Connection):
    """While it is idle or borrowed, the polling thread does not look at it."""

    def __init__(
        self,
        idle: list[SyncConnection],
        poller: Poller,
        splitter: Splitter,
        deliver: Callable[[Connection, list[RawFrame]], None],
        on_broken: Callable[[str], None],
    ) -> None:
        super().__init__(SYNC, poller, splitter, deliver, on_broken)
        self._idle = idle
        self._spinner = Spinner()
        self._readable = select.poll()

    def attach(self, sock: Socket) -> None:
        self._readable.register(sock, READ)
        super().attach(sock)
        self.become_idle()

    def become_idle(self) -> None:
        """On the polling thread, which has delivered the reply."""
        if self.sock is not None and not (self.is_closed or self._queue):
            self._poller.forget(self.sock)
            self._idle.append(self)

    def round_trip(self, request: bytes, deadline: float) -> RawFrame | None:
        """None if the deadline or a signal came first, or the socket failed. Then the polling thread takes over."""
        reply = None
        try:
            with CriticalSection(self.lock):  # This keeps `close` from freeing the descriptor under the thread.
                self._queue.append(request)
                if self._write() and self.sock is not None and not self.is_closed:
                    reply = self._read_reply(self.sock, deadline)
        finally:
            if reply is None:
                self._poller.soon(self.resume)
            else:
                self._idle.append(self)
        return reply

    def _read_reply(self, sock: Socket, deadline: float) -> RawFrame | None:
        is_readable = bool(self._spinner.spin(self._readable.poll))
        while is_readable or self._wait(deadline):
            is_readable = False
            try:
                frames = self._receive(sock)
            except BlockingIOError:  # An encrypted socket has nothing to give until a record is whole.
                continue
            except (OSError, EOFError):
                return None
            if frames:
                return frames[0]
        return None

    def _wait(self, deadline: float) -> bool:
        left = (deadline - time.monotonic()) * 1000
        return left > 0 and interrupts.wait_unless_signalled(self._readable.poll, left)

    def read_the_rest(self) -> None:
        """That is up to its borrower."""
