"""The readiness loop under the socket backends. Only `soon` and `wake` may be called off the polling thread."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

from .spinner import Spinner

READ, WRITE = select.POLLIN, select.POLLOUT


class Socket(Protocol):
    """A plain socket, or an encrypted one."""

    def fileno(self) -> int: ...
    def close(self) -> None: ...


class Rings(Protocol):
    """Where frames can arrive with no descriptor becoming readable, and so only while the polling thread is awake."""

    @property
    def open(self) -> Collection[object]: ...
    def wait(self, fd: int, spinner: Spinner | None) -> bool: ...
    def collect(self) -> bool: ...
    def shut(self) -> bool: ...


class Poller:
    def __init__(self) -> None:
        self.rings: Rings | None = None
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
        (self._selector.modify if fd in self._handlers else self._selector.register)(fd, events)
        self._handlers[fd] = handler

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
        may_spin, rings, ready, has_mail = expect_more or self._expecting, self.rings, None, False
        if rings is not None and rings.open:
            if rings.wait(self._selector.fileno(), self._spinner if may_spin else None):
                ready = self._selector.poll(0)
            # Before the sockets are read, since what lies in a ring was sent earlier.
            has_mail = rings.collect() or (not ready and rings.shut())
        elif may_spin:
            ready = self._spinner.spin(self._selector.poll)
        self._expecting = expect_more and (has_mail or bool(ready))  # Once more, since this may only be bookkeeping.
        if not (ready or has_mail):
            wait = max(self._timers[0][0] - time.monotonic(), 0) * self._units_a_second if self._timers else -1
            ready = self._selector.poll(0 if self._soon else wait)
        for fd, events in ready or ():
            if handler := self._handlers.get(fd):
                handler(events)
        if self._soon:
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
        if hasattr(self._selector, "close"):
            self._selector.close()
