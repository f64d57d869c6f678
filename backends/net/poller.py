"""The readiness loop under the socket backends. Only `soon` and `wake` may be called off the polling thread."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

from .spinner import Spinner

READ: Final = select.POLLIN
WRITE: Final = select.POLLOUT


class Socket(Protocol):
    """A plain socket, or an encrypted one."""

    def fileno(self) -> int: ...
    def close(self) -> None: ...


class Rings:
    """Where frames can arrive with no descriptor becoming readable, and so only while the polling thread is awake.

    This base class stands for having none.
    """

    def is_any_open(self) -> bool:
        return False

    def wait(self, fd: int, spinner: Spinner | None) -> bool:
        """Spin until a ring has a frame or the descriptor is readable. Returns whether it is readable."""
        return False

    def collect(self) -> bool:
        """Deliver what is in the rings. Returns whether there was anything."""
        return False

    def shut(self) -> bool:
        """Returns True if a frame came first, and the polling thread must not sleep."""
        return False


class Poller:
    def __init__(self) -> None:
        self.rings = Rings()
        has_epoll = hasattr(select, "epoll")
        self._selector: Any = select.epoll() if has_epoll else select.poll()
        self._units_a_second = 1 if has_epoll else 1000
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._soon: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._spinner = Spinner()
        self._expecting = False
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self.watch(self._wake_reader, READ, self._on_woken)

    def watch(self, sock: Socket, events: int, handler: Callable[[int], None]) -> None:
        fd = sock.fileno()
        if fd in self._handlers:
            self._selector.modify(fd, events)
        else:
            self._selector.register(fd, events)
        self._handlers[fd] = handler

    def watch_rings(self, rings: Rings) -> None:
        self.rings = rings

    def forget(self, sock: Socket) -> None:
        if self._handlers.pop(sock.fileno(), None) is not None:
            self._selector.unregister(sock.fileno())

    def soon(self, action: Callable[[], None]) -> None:
        self._soon.append(action)
        self.wake()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # Full means already woken; closed means nobody to wake.
            self._wake_writer.send(b"!")

    def _on_woken(self, events: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_reader.recv(4096)

    def poll(self, expect_more: bool) -> None:
        may_spin = expect_more or self._expecting
        ready: list[tuple[int, int]] | None = None
        has_mail = False
        if self.rings.is_any_open():
            if self.rings.wait(self._selector.fileno(), self._spinner if may_spin else None):
                ready = self._selector.poll(0)
            # Before the sockets are read, since what lies in a ring was sent earlier.
            has_mail = self.rings.collect() or (not ready and self.rings.shut())
        elif may_spin:
            ready = self._spinner.spin(self._selector.poll)
        self._expecting = expect_more and (has_mail or bool(ready))  # Once more, since this may only be bookkeeping.
        if not (ready or has_mail):
            ready = self._selector.poll(self._longest_sleep())
        for fd, events in ready or []:
            handler = self._handlers.get(fd)
            if handler is not None:
                handler(events)
        if self._soon:
            self.run_actions()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _longest_sleep(self) -> float:
        """In the selector's unit, where -1 is no limit."""
        if self._soon:
            return 0.0
        return max(self._timers[0][0] - time.monotonic(), 0.0) * self._units_a_second if self._timers else -1.0

    def run_actions(self) -> None:
        while self._soon:
            self._soon.popleft()()

    def close(self) -> None:
        """Close without unregistering anything: after a fork the parent still uses the same epoll instance."""
        self._handlers.clear()
        self._soon.clear()
        self._timers.clear()
        self._wake_reader.close()
        self._wake_writer.close()
        if hasattr(self._selector, "close"):
            self._selector.close()
