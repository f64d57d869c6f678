"""Small frames between workers on one host, through the compiled mailbox in their arenas.

A worker opens a peer's *ring* when a frame comes from it, and shuts every ring before its polling thread sleeps. A
frame that finds the ring shut or full takes the socket, which wakes the worker. A thread that waits for a reply opens a
*reply slot* for it, and needs no polling thread at all.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from farcall.backends import timing
from farcall.backends.net.errors import ProtocolError
from farcall.backends.net.spinner import Spinner

from . import compiled
from .wire import RawFrame

if TYPE_CHECKING:
    from .compiled._extension import Mailbox


class Mailboxes:
    """Only the polling thread changes the tables, and reads the rings."""

    def __init__(
        self, deliver: Callable[[int, None, list[RawFrame]], None], on_unreadable: Callable[[int, Exception], None]
    ) -> None:
        self._deliver = deliver
        self._on_unreadable = on_unreadable
        self.by_peer: dict[int, Mailbox] = {}
        self.open_rings: dict[Mailbox, int] = {}  # With their peers.

    def connect(self, peer: int, outgoing: memoryview, incoming: memoryview) -> None:
        if peer not in self.by_peer and not compiled.absence:
            box = compiled.extension.Mailbox(outgoing, incoming)
            box.is_diverted = True
            self.by_peer[peer] = box

    def heard_from(self, peer: int) -> None:
        box = self.by_peer.get(peer)
        if box is not None and box not in self.open_rings:
            self.open_rings[box] = peer
            box.open()

    def wait(self, fd: int, spinner: Spinner | None) -> bool:
        """Spin until a ring has a frame or the descriptor is readable. Returns whether it is readable."""
        allowance = 0.0 if spinner is None else spinner.allowance
        is_readable, has_missed = compiled.extension.await_mail(self.open_rings, fd, allowance, timing.DISPLACED)
        if spinner is not None:
            spinner.record(has_missed)
        return is_readable

    def collect(self) -> bool:
        """Deliver what is in the rings. Returns whether there was anything."""
        has_found = False
        for box, peer in self.open_rings.copy().items():
            try:
                frames = self._take(box)
                if frames:
                    has_found = True
                    self._deliver(peer, None, frames)
            except (ProtocolError, MemoryError) as error:
                box.close()
                self.open_rings.pop(box, None)
                self._on_unreadable(peer, error)
        return has_found

    def _take(self, box: Mailbox) -> list[RawFrame]:
        try:
            return box.take()
        except MemoryError:  # Nothing was taken, and the program may yet free some.
            time.sleep(timing.READ_AFTER_SHORTAGE)
            return []

    def shut(self) -> bool:
        """Returns True if a frame came first, and the polling thread must not sleep."""
        for box in list(self.open_rings):
            if box.shut():
                box.open()
                return True
            del self.open_rings[box]
        return False

    def release(self, peer: int) -> None:
        box = self.by_peer.pop(peer, None)
        if box is not None:
            box.close()
            self.open_rings.pop(box, None)

    def disown(self) -> None:
        for box in self.by_peer.values():
            box.disown()
        self.by_peer.clear()
        self.open_rings.clear()
