"""A backend for many workers in one process, for tests."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farcall.backends.base import Backend, Contact, DeviceMap, Identity, Part, Receiver
from farcall.backends.datapath.buffers import private_copies


class Hub:
    """The network that joins in-memory backends."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ports = itertools.count(1)
        self.listening: dict[int, MemoryBackend] = {}


class MemoryBackend(Backend):
    copies_parts = True

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._contacts: dict[int, Contact] = {}
        self._linked: dict[int, MemoryBackend] = {}
        self._dropped: set[int] = set()
        self.contact = Contact("memory", next(hub.ports))
        hub.listening[self.contact.port] = self

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._uid = identity.uid
        self._receiver = receiver

    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        self._contacts[peer] = contact

    def link(self, peer: int) -> None:
        with self._hub.lock:
            if peer in self._linked or peer in self._dropped:
                return
            other = self._hub.listening.get(self._contacts[peer].port)
            if other is None or self._uid in other._dropped:
                self._lose(peer)
            else:
                self._linked[peer] = other
                other._linked[self._uid] = self

    def _lose(self, peer: int) -> None:
        self._dropped.add(peer)
        self._linked.pop(peer, None)
        self._events.put(lambda: self._receiver.on_lost(peer, "its connection closed"))

    def drop_peer(self, peer: int) -> None:
        with self._hub.lock:
            self._dropped.add(peer)
            other = self._linked.pop(peer, None)
            if other is not None:
                other._lose(self._uid)

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        copies = private_copies(parts)
        with self._hub.lock:
            self.link(peer)
            other = self._linked.get(peer)
            if other is not None:
                other._events.put(partial(other._deliver, self._uid, head, copies))

    def _deliver(self, peer: int, head: bytes, parts: Sequence[Part]) -> None:
        self._receiver.on_frame(peer, head, parts, None)

    def post(self, peer: int, head: bytes) -> None:
        self.request(peer, head, (), False)

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        self.request(peer, head, parts, more)

    def flush(self) -> None:
        """Nothing is ever held back."""

    def poll(self, expect_more: bool = False) -> None:
        self._events.get()()

    def wake(self) -> None:
        self._events.put(lambda: None)

    def close(self) -> None:
        with self._hub.lock:
            self._hub.listening.pop(self.contact.port, None)
            for peer in list(self._linked):
                self.drop_peer(peer)
