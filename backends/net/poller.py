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

from farcall.backends.timing import LONGEST_SLEEP

READ: Final = select.POLLIN
WRITE: Final = select.POLLOUT
Ready = list[tuple[int, int]]  # Descriptors, and their events.


class Socket(Protocol):
    """A plain socket, or an encrypted one."""

    def fileno(self) -> int: ...
    def close(self) -> None: ...


class Poller:
    def __init__(self) -> None:
        has_epoll = hasattr(select, "epoll")
        self.selector: Any = select.epoll() if has_epoll else select.poll()
        self._units_a_second = 1 if has_epoll else 1000
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._soon: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self.watch(self._wake_reader, READ, self._on_woken)

    def watch(self, sock: Socket, events: int, handler: Callable[[int], None]) -> None:
        fd = sock.fileno()
        if fd in self._handlers:
            self.selector.modify(fd, events)
        else:
            self.selector.register(fd, events)
        self._handlers[fd] = handler

    def forget(self, sock: Socket) -> None:
        if self._handlers.pop(sock.fileno(), None) is not None:
            self.selector.unregister(sock.fileno())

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

    def wait(self) -> Ready:
        """Sleep until a socket is ready, or an action is due."""
        timeout = -1.0
        if self._soon:
            timeout = 0.0
        elif self._timers:
            timeout = min(max(self._timers[0][0] - time.monotonic(), 0.0), LONGEST_SLEEP) * self._units_a_second
        ready: Ready = self.selector.poll(timeout)
        return ready

    def handle(self, ready: Ready) -> None:
        """Run the handlers of these sockets, and then the actions that are due."""
        for fd, events in ready:
            handler = self._handlers.get(fd)
            if handler is not None:
                handler(events)
        self.run_actions()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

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
        if hasattr(self.selector, "close"):
            self.selector.close()
