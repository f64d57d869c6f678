"""farcall's own backend: Unix sockets and shared memory on one host, TCP between hosts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, cast

from . import shared_memory, wire
from .base import OBSERVER, Frame, Part, Settings
from .connection import Connection, Lane
from .handshake import BULK, LANE, MAIN
from .mesh import Link, Mesh
from .shared_memory import Budget, Inbox, Outbox
from .wire import PREFIX, ProtocolError

SHARED_FROM = 32 << 10
BULK_FROM = 128 << 10
LANES_A_PEER = 4
_MAX_HELD_BACK = 64


class DirectBackend(Mesh):
    """A frame whose parts are too large for the main connection and find no shared memory takes the bulk one."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._budget = Budget()
        self._outboxes: dict[int, Outbox] = {}
        self._inboxes: dict[int, Inbox] = {}

    def memory_for(self, peer: int) -> list[int]:
        if peer not in self._outboxes and shared_memory.available() and self._link_of(peer):
            with contextlib.suppress(OSError):
                self._outboxes[peer] = Outbox(self._budget)
        return [self._outboxes[peer].fd] if peer in self._outboxes else []

    def met(self, peer: int, info: str, fds: list[int]) -> None:
        if fds and peer not in self._inboxes and shared_memory.available() and self._link_of(peer):
            with contextlib.suppress(OSError):
                self._inboxes[peer] = Inbox(fds[0])

    def _borrow(self, peer: int, slot: int, offset: int, sizes: Sequence[int]) -> list[memoryview]:
        if (inbox := self._inboxes.get(peer)) is None:
            return super()._borrow(peer, slot, offset, sizes)
        if not self._trim_due:
            self._trim_later()
        return inbox.borrow(slot, offset, sizes)

    def _encode(self, peer: int, head: bytes, parts: Sequence[Part]) -> Sequence[bytes | memoryview]:
        """One buffer for a small frame, several for a bulk one."""
        if not parts:
            return (PREFIX.pack(len(head), 0) + head,)
        views = cast("Sequence[memoryview]", parts)
        sizes = list(map(len, views))
        total = sum(sizes)
        if total >= SHARED_FROM and (outbox := self._outboxes.get(peer)) and (place := outbox.place(views, total)):
            self._trim_later()
            return (wire.encode(head, sizes, *place),)
        buffers = [wire.encode(head, sizes), *views]
        return buffers if total >= BULK_FROM else (b"".join(buffers),)

    def _write(self, link: Link, buffers: Sequence[bytes | memoryview], more: bool) -> None:
        if len(buffers) > 1:
            self._connection(link, BULK).write(buffers, True)
            return
        connection = link.by_role.get(MAIN) or self._connection(link, MAIN)
        if more and len(connection.queue) < _MAX_HELD_BACK:
            connection.write(buffers, False)
            self._held_back.add(connection)
        else:
            connection.write(buffers, True)

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if link := self._links.get(peer):
            self._write(link, self._encode(peer, head, parts), more and not parts)

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if route.role == LANE:
            route.write(self._encode(peer, head, parts), True)
        elif link := self._links.get(peer):
            self._write(link, self._encode(peer, head, parts), more and not parts)
        elif peer == OBSERVER:
            self._reply_to_observer(route, head)

    def exchange(self, peer: int, head: bytes, parts: Sequence[Part], deadline: float) -> Frame | None:
        if (link := self._links.get(peer)) is None:
            return None
        buffers = self._encode(peer, head, parts)
        lane: Lane | None = None
        try:
            if len(buffers) == 1:
                try:
                    lane = link.idle_lanes.pop()
                except IndexError:
                    self._add_lane(link)
            if lane is None:
                self._write(link, buffers, False)
            elif lane.converse(cast(bytes, buffers[0]), deadline) and (frame := lane.take_reply()):
                borrowed, lane = lane, None
                link.idle_lanes.append(borrowed)
                return frame
        except ProtocolError as error:
            reason = f"a frame from it could not be read ({error!r})"
            self._poller.soon(lambda: self._broken(link, reason))
        finally:
            if lane is not None:
                self._poller.soon(lane.resume)
        return None

    def _add_lane(self, link: Link) -> None:
        self._connection(link, MAIN)
        with self._lock:
            lanes: list[Connection] = [each for each in link.connections if isinstance(each, Lane)]
            if len(lanes) < LANES_A_PEER and all(each.sock is not None for each in lanes):
                self._dial(link, LANE)

    def _trim(self) -> bool:
        remaining = [outbox.trim() for outbox in self._outboxes.values()]
        held = any(inbox.held() for inbox in self._inboxes.values())
        return any([super()._trim(), shared_memory.release_after_children(), held, *remaining])

    def _release(self, link: Link) -> None:
        super()._release(link)  # First, so that no lane is still borrowing.
        if outbox := self._outboxes.pop(link.peer, None):
            outbox.close()
        if inbox := self._inboxes.pop(link.peer, None):
            inbox.close()

    def disown(self) -> None:
        super().disown()
        for outbox in self._outboxes.values():
            outbox.disown()
