"""What all connections have in common: any thread writes, and the polling thread reads and finishes the writing."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Final

from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.errors import ProtocolError, unreadable
from farcall.backends.net.poller import READ, WRITE, Poller

from .encryption import Socket

_LAST_READS: Final = 1024  # Of a connection whose peer is gone, which bounds what a peer that is not can still send.


class ByteStream:
    """A subclass keeps a queue of what is to be written, under `lock`. It takes frames before it has a socket."""

    def __init__(self, role: str, poller: Poller, on_broken: Callable[[str], None]) -> None:
        self.role = role
        self.sock: Socket | None = None
        self.lock = threading.RLock()
        self.is_closed = False
        self._poller = poller
        self._on_broken = on_broken
        self._is_readable = True
        self._has_write_failed = False
        self._is_full = False  # Whether the socket refused the last write.
        self._is_caught_up = False  # Until it is, the polling thread does the writing.

    def _write_queued(self, sock: Socket) -> bool:
        """Write once. Returns whether nothing is left."""
        raise NotImplementedError

    def _drop_queued(self) -> None:
        raise NotImplementedError

    def _read_from(self, sock: Socket) -> None:
        """Read, and deliver the frames that this completes. Raises EOFError if the peer has closed."""
        raise NotImplementedError

    def attach(self, sock: Socket) -> None:
        self.sock = sock
        self.resume()

    def resume(self) -> None:
        """On the polling thread: take up whatever reading and writing is left."""
        with CriticalSection(self.lock):
            if self.sock is not None and not self.is_closed:
                self._is_caught_up = self._write()
                self._poller.watch(self.sock, READ if self._is_caught_up else READ | WRITE, self._on_ready)

    def _write_now(self) -> None:
        """Under the lock. What the socket does not take at once is left to the polling thread."""
        if self._is_caught_up and not self._write():
            self._is_caught_up = False
            self._poller.soon(self.resume)

    def _write(self) -> bool:
        if self.sock is not None and not (self.is_closed or self._has_write_failed):
            try:
                self._is_full = False
                return self._write_queued(self.sock)
            except BlockingIOError:
                self._is_full = True
                return False
            except OSError:  # The reader reports the break, after it has taken in what the peer sent before.
                self._has_write_failed = True
                self._shut_down()
        self._drop_queued()
        return True

    def _on_ready(self, events: int) -> None:
        if events & WRITE:
            self.resume()
        if events != WRITE:
            self._read()

    def _read(self) -> bool:
        """Returns whether there may be more."""
        sock = self.sock
        if sock is None or self.is_closed or not self._is_readable:
            return False
        try:
            self._read_from(sock)
            return True
        except BlockingIOError:
            return False
        except EOFError:
            reason = "its connection closed"
        except OSError as error:
            reason = f"its connection failed ({error.strerror})"
        except (ProtocolError, MemoryError) as error:
            reason = unreadable(error)
        self._is_readable = False
        self._on_broken(reason)
        return False

    def read_the_rest(self) -> None:
        for _ in range(_LAST_READS):
            if not self._read():
                return

    def finish_writing(self, deadline: float) -> None:
        with CriticalSection(self.lock):
            while self.sock is not None and not self._write():
                waiting = select.poll()
                waiting.register(self.sock, WRITE)
                left = deadline - time.monotonic()
                if left <= 0 or not waiting.poll(left * 1000):
                    return

    def _shut_down(self) -> None:
        if self.sock is not None:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._shut_down()  # First, since a thread that waits on the socket may be holding the lock.
        with CriticalSection(self.lock):
            self.is_closed = True
            self._is_caught_up = True
            self._drop_queued()
            if self.sock is not None:
                self._poller.forget(self.sock)
                self.sock.close()
