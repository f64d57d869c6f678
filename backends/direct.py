"""farcall's own backend. It sends each frame through a socket, shared memory or the TensorPipe carrier."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Sequence
from typing import Any

from . import timing
from .base import OBSERVER, Backend, Contact, DeviceMap, Frame, Identity, Part, Receiver, Settings
from .datapath import encryption, wire
from .datapath.buffers import BufferPool
from .datapath.outbox import NoRoomError
from .datapath.sockets import Sockets
from .net.handshake import SYNC
from .net.mesh import PeerLink
from .net.noise import Ciphers
from .net.poller import Poller
from .net.spinner import Spinner
from .routing import CARRIED, INLINE, NEVER, SHARED, gpu_of, pick
from .tensorpipe.bindings import Response
from .tensorpipe.carrier import BATCHED, Carrier
from .tensorpipe.choice import Choice, carried_devices


class DirectBackend(Backend):
    copies_parts = True
    carries_against_maps = True

    def __init__(self, settings: Settings, choice: Choice | None = None) -> None:
        self._settings = settings
        self._choice = choice
        self.carrier: Carrier | None = None
        self.carrier_address = ""
        self._carried_from: dict[int, float] = {}  # By peer, the size from which frames go by the carrier.
        self._is_trim_due = False  # Only the polling thread changes it.
        self._pool = BufferPool(self._trim_later)
        self._poller = Poller()
        self._spinner = Spinner()
        try:
            self._sockets = Sockets(settings, self._poller, self._pool, self, self._release)
        except OSError:
            self._poller.close()
            raise
        self.shared = self._sockets.shared
        self._mesh = self._sockets.mesh
        self._links = self._mesh.links
        self.contact = dataclasses.replace(self._mesh.contact, carrier=choice.traffic if choice else "")

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._identity = identity
        if self._choice is not None and self._choice.is_needed(identity, self._settings.trusts_network):
            me = dataclasses.replace(identity, devices=carried_devices(identity))
            self.carrier = Carrier(self._settings, self._choice, me, receiver, self._mesh, self._poller, self._pool)
            self.carries_devices = bool(me.devices)
            self.carrier_address = self.carrier.endpoint.address
        self._sockets.start(identity, receiver)

    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        self._mesh.add(peer, contact)
        if self.carrier is not None and self._choice is not None:
            forward_map = self._identity.device_maps.get(name, {})
            size = self._choice.carried_from(self.contact, contact)
            if size < NEVER:
                self._carried_from[peer] = size
            self.carrier.add_peer(peer, name, forward_map, reverse_map, is_used=size < NEVER or bool(forward_map))

    def link(self, peer: int) -> None:
        self._mesh.watch(peer)

    def drop_peer(self, peer: int) -> None:
        self._mesh.drop(peer)

    def _release(self, peer: int) -> None:
        self._carried_from.pop(peer, None)
        self.shared.release(peer)
        if self.carrier is not None:
            self.carrier.release(peer)

    # What the handshake offers.

    def memory_for(self, peer: int) -> list[int]:
        return self.shared.offer(peer) if self._mesh.link_of(peer) else []

    def met(self, peer: int, carrier_address: str, fds: list[int]) -> None:
        if fds and self._mesh.link_of(peer):
            self.shared.accept(peer, fds[0])
        if carrier_address and self.carrier is not None:
            self.carrier.met(peer, carrier_address)

    def protect(self, sock: socket.socket, ciphers: Ciphers) -> encryption.Socket:
        return encryption.protect(sock, ciphers, self._settings.trusts_network)

    # Sending.

    def post(self, peer: int, head: bytes) -> None:
        link = self._links.get(peer)
        if link is not None:
            self._sockets.write(link, wire.bare(head), False)

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        link = self._links.get(peer)
        if link is None:
            return
        carried_from = self._carried_from.get(peer, NEVER)
        if carried_from == 0 and self.carrier is not None:
            self.carrier.send(peer, head, parts, more=more)
            return
        frame = self._route(link, head, parts, carried_from)
        if frame is not None:
            self._sockets.write(link, frame, more and not parts)

    def exchange(self, peer: int, head: bytes, parts: Sequence[Part], deadline: float) -> Frame | None:
        link = self._links.get(peer)
        if link is None:
            return None
        frame = self._route(link, head, parts, self._carried_from.get(peer, NEVER), deadline)
        return None if frame is None else self._sockets.round_trip(link, frame, deadline)

    def poll_for_reply(self, peer: int, head: bytes, is_over: bytearray) -> Frame | None:
        if peer in self._sockets.mailboxes.by_peer and peer not in self._carried_from:
            return self._sockets.poll_for_reply(peer, head, is_over)
        self._spinner.spin(lambda _: is_over[0])  # The polling thread reads the reply, and this one stays awake for it.
        return None

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if self.carrier is not None and type(route) is Response:
            self.carrier.respond(peer, route, head, parts)
        elif self.carrier is not None and route is BATCHED:
            self.carrier.send(peer, head, parts, is_reply=True, more=more)
        elif peer == OBSERVER:
            route.write(wire.bare(head))
        else:
            self._reply_directly(peer, route, head, parts, more)

    def _reply_directly(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        link = self._links.get(peer)
        if link is None:
            return
        # A pair that carries every frame would have carried the request, so a threshold of 0 does not apply here.
        frame = self._route(link, head, parts, self._carried_from.get(peer) or NEVER, is_reply=True)
        if route is not None and route.role == SYNC:
            # If the reply has taken another route, an empty frame tells the caller to stop reading this connection.
            route.write(wire.bare(b"") if frame is None else frame)
        elif frame is None:
            self._sockets.turn_away(link, head)
        else:
            self._sockets.answer(link, frame, more and not parts)

    def _route(
        self,
        link: PeerLink,
        head: bytes,
        parts: Any,
        carried_from: float,
        deadline: float | None = None,
        is_reply: bool = False,
    ) -> bytes | None:
        """Returns a small frame for the caller to send, or None if the frame has left by a route for large ones."""
        if not parts and carried_from > 0:
            return wire.bare(head)
        outbox = self.shared.outboxes.get(link.peer)
        route = CARRIED if self.carries_devices and gpu_of(parts) else pick(parts, carried_from, outbox is not None)
        if route is SHARED and outbox is not None:
            self._trim_later()
            try:
                return outbox.frame_of(head, parts)
            except NoRoomError:
                route = pick(parts, carried_from, False)
        if route is INLINE:
            return wire.with_table(head, list(map(len, parts)), (), parts)
        if route is CARRIED and self.carrier is not None:
            self.carrier.send(link.peer, head, parts, is_reply)
        else:
            self._sockets.stream(link, head, parts, deadline)
        return None

    def flush(self) -> None:
        self._sockets.flush()

    def poll(self, expect_more: bool = False) -> None:
        self._sockets.poll(expect_more)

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
        has_buffers = self._pool.trim()
        has_blocks = self.shared.trim()
        if has_buffers or has_blocks:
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
        self.shared.disown()
        if self.carrier is not None:
            self.carrier.endpoint.disown()
