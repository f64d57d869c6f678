"""Sends frames over a peer's mailbox and connections, and opens those that arrive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from farcall.backends import interrupts, timing
from farcall.backends.base import Frame, Identity, Receiver, Settings
from farcall.backends.interrupts import CriticalSection
from farcall.backends.net.connector import Offers
from farcall.backends.net.errors import ProtocolError, unreadable
from farcall.backends.net.handshake import BULK, MAIN, SYNC
from farcall.backends.net.mesh import Channel, Mesh, PeerLink
from farcall.backends.net.poller import Poller, Ready
from farcall.backends.net.spinner import Spinner

from . import wire
from .buffers import BufferPool, NoMemoryError, size_of
from .bulk_connection import BulkConnection, BulkSender
from .connection import Connection
from .mailboxes import Mailboxes
from .shared import SharedMemory
from .stripes import Assembler
from .sync_connection import SyncConnection
from .wire import BulkFrame, RawFrame, Splitter

_STRIPED_FROM = 4 << 20


class Sockets:
    def __init__(
        self, settings: Settings, poller: Poller, pool: BufferPool, offers: Offers, on_released: Callable[[int], None]
    ) -> None:
        self._settings = settings
        self._poller = poller
        self._pool = pool
        self._bulk_sender = BulkSender(pool)
        # By peer. Each lives as long as the connections that fill it. The mesh's lock guards this.
        self._assemblers: weakref.WeakValueDictionary[int, Assembler] = weakref.WeakValueDictionary()
        self._held_back: dict[Connection, None] = {}
        self._spinner = Spinner()  # For the threads that wait at reply slots.
        self._polling_spinner = Spinner()
        self._is_expecting = False
        self.mailboxes = Mailboxes(self._deliver, self._on_unreadable)
        self.shared = SharedMemory(pool, self.mailboxes)
        self.mesh = Mesh(settings, poller, offers, self._new_channel, self.mailboxes.collect, on_released)

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._receiver = receiver
        self.mesh.start(identity, receiver)

    def _new_channel(self, link: PeerLink, role: str, is_dialled: bool, on_broken: Callable[[str], None]) -> Channel:
        if role in BULK:
            assembler = self._assemblers.setdefault(link.peer, Assembler(self._pool.take))
            deliver_bulk = partial(self._deliver_bulk, link.peer)
            return BulkConnection(role, self._settings, self._poller, assembler, deliver_bulk, on_broken)
        deliver = partial(self._deliver_from_socket, link.peer)
        if role == SYNC and is_dialled:
            return SyncConnection(link.idle_connections, self._poller, Splitter(self._settings), deliver, on_broken)
        return Connection(role, self._poller, Splitter(self._settings), deliver, on_broken)

    def _on_unreadable(self, peer: int, error: Exception) -> None:
        self.mesh.report(peer, unreadable(error))

    # Sending.

    def write(self, link: PeerLink, frame: bytes, more: bool) -> None:
        """Send a small frame. If it is held back, the polling thread is woken, and flushes before it polls again."""
        if self._write_or_hold_back(link, frame, more):
            self._poller.wake()

    def _write_or_hold_back(self, link: PeerLink, frame: bytes, more: bool) -> bool:
        """Returns whether this is the first frame that is held back since the last flush."""
        box = self.mailboxes.by_peer.get(link.peer)
        if box is not None and box.post(frame):
            return False
        connection: Connection = link.by_role.get(MAIN) or self.mesh.connection(link, MAIN)
        with CriticalSection(connection.lock):
            if box is not None:
                # Frames must not overtake each other, so the ring is used again only once the socket is empty.
                box.is_diverted = not (box.is_awake() and connection.has_peer_read_all())
                if box.post(frame):
                    return False
                box.is_diverted = True
            if not connection.write(frame, more) or connection in self._held_back:
                return False
            self._held_back[connection] = None
            return True

    def answer(self, link: PeerLink, frame: bytes, more: bool) -> None:
        """Like `write`, for a reply. A thread that holds a reply back flushes it itself."""
        box = self.mailboxes.by_peer.get(link.peer)
        if box is None or not box.answer(frame):
            self._write_or_hold_back(link, frame, more)

    def stream(self, link: PeerLink, head: bytes, parts: Sequence[memoryview], deadline: float | None) -> None:
        """Send a large frame."""
        roles = BULK if size_of(parts) >= _STRIPED_FROM else BULK[:1]
        self._bulk_sender.send([self.mesh.connection(link, role) for role in roles], head, parts, deadline)

    def turn_away(self, link: PeerLink, head: bytes) -> None:
        """The reply with this head takes another route, so nobody must wait for it at a reply slot."""
        box = self.mailboxes.by_peer.get(link.peer)
        if box is not None:
            box.turn_away(wire.bare(head))

    def flush(self) -> None:
        if self._held_back:
            for connection in self._held_back.copy():
                with CriticalSection(connection.lock):
                    self._held_back.pop(connection, None)
                    connection.flush()

    def round_trip(self, link: PeerLink, request: bytes, deadline: float) -> Frame | None:
        """Send a small request, and return its reply if this thread can read that in time."""
        # Not every signal ends this wait, so a slow reply is left to the polling thread.
        deadline = min(deadline, monotonic() + timing.INTERRUPT_DELAY)
        try:
            reply = self._send_and_read(link, request, deadline)
            return None if reply is None else self._opened(link.peer, reply[0], reply[1], None)
        except (ProtocolError, MemoryError) as error:
            self._on_unreadable(link.peer, error)
            return None

    def _send_and_read(self, link: PeerLink, request: bytes, deadline: float) -> RawFrame | None:
        box = self.mailboxes.by_peer.get(link.peer)
        if box is not None:
            signals = interrupts.of_this_thread().pending
            answer = box.round_trip(request, self._spinner.allowance, timing.DISPLACED, deadline, signals)
            if answer is not None:
                reply, has_missed = answer
                self._spinner.record(has_missed)
                return reply
        try:
            connection: SyncConnection = link.idle_connections.pop()
        except IndexError:
            self.mesh.connection(link, MAIN)
            self.mesh.dial_sync_connection(link)
            self.write(link, request, False)
            return None
        return connection.round_trip(request, deadline)

    def poll_for_reply(self, peer: int, head: bytes, is_over: bytearray) -> Frame | None:
        """Spin at a reply slot, for a reply with no parts to the request with this head."""
        box = self.mailboxes.by_peer.get(peer)
        reply = None
        has_missed = False
        if box is not None and self._spinner.allowance:
            reply, has_missed = box.poll_for_reply(wire.bare(head), self._spinner.allowance, timing.DISPLACED, is_over)
        self._spinner.record(has_missed)
        return None if reply is None else (reply[0], ())

    # Receiving.

    def poll(self, expect_more: bool) -> None:
        may_spin = expect_more or self._is_expecting
        selector = self._poller.selector
        ready: Ready = []
        has_mail = False
        if self.mailboxes.open_rings:
            if self.mailboxes.wait(selector.fileno(), self._polling_spinner if may_spin else None):
                ready = selector.poll(0)
            # Before the sockets are read, since what lies in a ring was sent earlier.
            has_mail = self.mailboxes.collect() or (not ready and self.mailboxes.shut())
        elif may_spin:
            ready = self._polling_spinner.spin(selector.poll) or []
        has_found = has_mail or bool(ready)
        self._is_expecting = expect_more and has_found  # Once more, since this may only be bookkeeping.
        self._poller.handle(ready if has_found else self._poller.wait())

    def _deliver_from_socket(self, peer: int, connection: Connection, frames: list[RawFrame]) -> None:
        self.mailboxes.heard_from(peer)
        self._deliver(peer, connection, frames)
        if isinstance(connection, SyncConnection):
            connection.become_idle()

    def _deliver(self, peer: int, route: Connection | None, frames: list[RawFrame]) -> None:
        for head, rest in frames:
            frame = self._opened(peer, head, rest, route)
            if frame is not None:
                self._receiver.on_frame(peer, head, frame[1], route)

    def _opened(self, peer: int, head: bytes, rest: bytes, route: Connection | None) -> Frame | None:
        """None if the frame is not to be delivered. One with an empty head only frees a sync connection."""
        if not rest:
            return (head, ()) if head else None
        table = wire.read_table(rest, self._settings)
        try:
            if not table.blocks:
                return head, self._pool.copies(wire.split(table.inline, table.sizes))
            inbox = self.shared.inboxes.get(peer)
            if inbox is None:
                raise ProtocolError("a frame points to shared memory that was never offered")
            parts = inbox.take(table.sizes, table.blocks)
        except NoMemoryError:
            self._poller.soon(partial(self._receiver.on_no_memory, peer, head, sum(table.sizes), route))
            return None
        return None if parts is None else (head, parts)

    def _deliver_bulk(self, peer: int, frame: BulkFrame) -> None:
        head, parts = frame
        if isinstance(parts, NoMemoryError):
            self._receiver.on_no_memory(peer, head, parts.size, None)
        else:
            self._receiver.on_frame(peer, head, parts, None)
