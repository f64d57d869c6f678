"""farcall's own backend, which joins the parts. Given a `Choice`, it starts the carrier where that is needed."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from . import timing
from .base import OBSERVER, Backend, Contact, DeviceMap, Frame, Identity, Part, Receiver, Settings
from .datapath import encryption, wire
from .datapath.buffers import BufferPool
from .datapath.outbox import NoRoomError
from .datapath.shared import SharedMemory
from .datapath.sockets import Sockets
from .datapath.wire import PREFIX
from .net.handshake import LANE
from .net.mesh import Link, Mesh
from .net.noise import Ciphers
from .net.poller import Poller
from .routing import CARRIED, INLINE, NEVER, SHARED, gpu_of, pick
from .tensorpipe import carrier
from .tensorpipe.bindings import Response
from .tensorpipe.carrier import BATCHED, Carrier
from .tensorpipe.choice import Choice, carried_devices

Write = Callable[[list[bytes]], Any]


class DirectBackend(Backend):
    copies_parts = carries_against_maps = True

    def __init__(self, settings: Settings, choice: Choice | None = None) -> None:
        self._settings, self._choice = settings, choice
        self.carrier: Carrier | None = None
        self.spare_descriptors = 0
        self._carried_from: dict[int, float] = {}
        self._is_trim_due = False
        self._pool = BufferPool(self._trim_later)
        self.shared = SharedMemory(self._pool)
        self._poller = Poller()
        self._sockets = sockets = Sockets(settings, self._poller, self._pool, self.shared, self._trim_later)
        try:
            self._mesh = Mesh(
                settings, self._poller, self, sockets.new_channel, self._on_lost, self._release, self._on_denied
            )
        except OSError:
            self._poller.close()
            raise
        sockets.mesh, self._links = self._mesh, self._mesh.links
        self.contact = dataclasses.replace(self._mesh.contact, carrier=choice.traffic if choice else "")

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._identity, self._sockets.receiver = identity, receiver
        if self._choice is not None and self._choice.is_needed(identity, self._settings.trusts_network):
            me = dataclasses.replace(identity, devices=carried_devices(identity))
            self.carrier = Carrier(self._settings, self._choice, me, receiver, self._mesh, self._poller, self._pool)
            self.carries_devices = bool(me.devices)
            self.spare_descriptors = carrier.DESCRIPTORS_A_PAIR
        self._mesh.start(identity)

    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        self._mesh.add(peer, contact)
        if self.carrier is not None and self._choice is not None:
            forward_map = self._identity.device_maps.get(name, {})
            if (size := self._choice.carried_from(self.contact, contact)) < NEVER:
                self._carried_from[peer] = size
            self.carrier.add_peer(peer, name, forward_map, reverse_map, is_used=size < NEVER or bool(forward_map))

    def link(self, peer: int) -> None:
        self._mesh.watch(peer)

    def drop_peer(self, peer: int) -> None:
        self._mesh.drop(peer)

    def _on_lost(self, peer: int, reason: str) -> None:
        self._sockets.receiver.on_lost(peer, reason)

    def _on_denied(self, reason: str) -> None:
        self._sockets.receiver.on_denied(reason)

    def _release(self, peer: int) -> None:
        self._carried_from.pop(peer, None)
        self._sockets.mail.release(peer)
        self.shared.release(peer)
        if self.carrier is not None:
            self.carrier.release(peer)

    # What the handshake offers.

    def carrier_address(self) -> str:
        return "" if self.carrier is None else self.carrier.address

    def memory_for(self, peer: int) -> list[int]:
        fds = self.shared.offer(peer) if self._mesh.link_of(peer) else []
        self._connect_mailbox(peer)
        return fds

    def met(self, peer: int, carrier_address: str, fds: list[int]) -> None:
        if fds and self._mesh.link_of(peer):
            self.shared.accept(peer, fds[0])
            self._connect_mailbox(peer)
        if carrier_address and self.carrier is not None:
            self.carrier.met(peer, carrier_address)

    def protect(self, sock: socket.socket, ciphers: Ciphers) -> encryption.Socket:
        return encryption.protect(sock, ciphers, self._settings.trusts_network)

    def _connect_mailbox(self, peer: int) -> None:
        if memory := self.shared.mailbox_memory(peer):
            self._sockets.mail.connect(peer, *memory)

    # Sending. Frames with no parts are the most common by far, and take no detour.

    def post(self, peer: int, head: bytes) -> None:
        if link := self._links.get(peer):
            self._sockets.write(link, [wire.bare(head)])

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> bool:
        if link := self._links.get(peer):
            if not (parts or peer in self._carried_from):
                return self._sockets.write(link, [PREFIX.pack(len(head), 0) + head], more)
            carried_from = self._carried_from.get(peer, NEVER)
            if carried_from or parts or not (self.carrier and self.carrier.add_to_batch(peer, head, more)):
                self._send(link, head, parts, partial(self._sockets.write, link), carried_from)
        return True

    def exchange(self, peer: int, head: bytes, parts: Sequence[Part], deadline: float) -> Frame | None:
        if (link := self._links.get(peer)) is None:
            return None
        if parts or peer in self._carried_from:
            converse = partial(self._sockets.converse, link, deadline)
            return self._send(link, head, parts, converse, self._carried_from.get(peer, NEVER), deadline)[1]
        return self._sockets.converse(link, deadline, [PREFIX.pack(len(head), 0) + head])

    def expect(self, peer: int, head: bytes, replies: list[Frame], stop: bytearray) -> bool:
        return peer not in self._carried_from and self._sockets.mail.expect(peer, wire.bare(head), replies, stop)

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if route is None and not parts and (link := self._links.get(peer)):
            self._sockets.answer(link, [PREFIX.pack(len(head), 0) + head], more)
            return
        if self.carrier is not None and (type(route) is Response or route is BATCHED):
            if type(route) is Response:
                self.carrier.respond(peer, route, head, parts)
            elif parts or not self.carrier.add_to_batch(peer, head, more):
                self.carrier.send(peer, head, parts, is_reply=True)
            return
        is_awaited_there = route is not None and (route.role == LANE or peer == OBSERVER)
        if is_awaited_there and not parts:
            route.write([PREFIX.pack(len(head), 0) + head])
        elif (link := self._links.get(peer)) and not parts:
            self._sockets.answer(link, [PREFIX.pack(len(head), 0) + head], more)
        elif link:
            write = route.write if is_awaited_there else partial(self._sockets.answer, link)
            # The request did not need the carrier, so only its parts can make the reply need it.
            was_written, _ = self._send(link, head, parts, write, self._carried_from.get(peer) or NEVER, is_reply=True)
            if is_awaited_there and not was_written:
                route.write([wire.bare(b"")])
            elif not was_written:
                self._sockets.turn_away(link, head)

    def _send(
        self,
        link: Link,
        head: bytes,
        parts: Any,
        write: Write,
        carried_from: float,
        deadline: float | None = None,
        is_reply: bool = False,
    ) -> tuple[bool, Frame | None]:
        """Returns whether the frame went through `write`, which is for small frames, and what that returned."""
        outbox = self.shared.outboxes.get(link.peer)
        route = CARRIED if self.carries_devices and gpu_of(parts) else pick(parts, carried_from, outbox is not None)
        if route is SHARED and outbox is not None:
            self._trim_later()
            try:
                return True, outbox.send(head, parts, write)
            except NoRoomError:
                route = pick(parts, carried_from, False)
        if route is INLINE:
            return True, write([wire.with_table(head, list(map(len, parts)), (), parts) if parts else wire.bare(head)])
        if route is CARRIED and self.carrier is not None:
            self.carrier.send(link.peer, head, parts, is_reply)
        else:
            self._sockets.stream(link, head, parts, deadline)
        return False, None

    def flush(self) -> None:
        self._sockets.flush()

    def poll(self, expect_more: bool = False) -> None:
        self._poller.poll(expect_more)

    def wake(self) -> None:
        self._poller.wake()

    def _trim_later(self) -> None:
        if not self._is_trim_due:
            self._poller.soon(self._schedule_trim)

    def _schedule_trim(self) -> None:
        if not self._is_trim_due:
            self._is_trim_due = True
            self._poller.later(timing.IDLE_MEMORY, self._trim)

    def _trim(self) -> None:
        self._is_trim_due = False
        if self._pool.trim() | self.shared.trim():
            self._schedule_trim()

    def quiesce(self) -> None:
        if self.carrier is not None:
            self.carrier.quiesce()

    def close(self) -> None:
        if self.carrier is not None:
            self.carrier.close()
        self._mesh.close()
        self._pool.close()
        self._poller.close()

    def disown(self) -> None:
        self._mesh.disown()
        self._poller.close()
        self._sockets.mail.disown()
        self.shared.disown()
        if self.carrier is not None:
            self.carrier.disown()
