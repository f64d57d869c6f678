"""Each peer's connections, from their first use to its loss.

Each pair that talks has a watch connection, which carries nothing. When any established connection of a pair breaks,
the peer is lost for good.
"""

from __future__ import annotations

import contextlib
import resource
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from farcall.backends import timing
from farcall.backends.base import OBSERVER, Contact, Identity, Receiver, Settings
from farcall.backends.interrupts import CriticalSection
from farcall.backends.locks import critical

from .connector import Connector, Offers
from .handshake import MAIN, PROBE, SYNC, WATCH
from .poller import Poller, Socket

_DESCRIPTORS_A_PEER = 32
_SYNC_CONNECTIONS_A_PEER = 4


class Channel(Protocol):
    """What the mesh knows of a connection. It takes frames before it has a socket."""

    @property
    def sock(self) -> Socket | None: ...
    def attach(self, sock: Any) -> None: ...
    def read_the_rest(self) -> None: ...
    def close(self) -> None: ...


class PeerLink:
    """All the connections to one peer."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.contact: Contact | None = None  # A joiner can connect before its record is known.
        self.incarnation: str | None = None  # From its record or its first handshake.
        self.by_role: dict[str, Any] = {}  # For each role, the connection that this end writes to.
        self.channels: list[Channel] = []
        self.sync_connections: list[Channel] = []  # Those that this end has dialled, and so may borrow.
        self.idle_connections: list[Any] = []
        self.is_ending = False


# Is given the link, the role, whether this end dials, and what to call when the connection breaks.
NewChannel = Callable[[PeerLink, str, bool, Callable[[str], None]], Channel]


class Mesh:
    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        offers: Offers,
        new_channel: NewChannel,
        collect_mail: Callable[[], object],
        on_released: Callable[[int], None],
    ) -> None:
        """`on_released` runs on the polling thread, or in `close`, once a peer's connections are closed."""
        self._poller = poller
        self._new_channel = new_channel
        self._collect_mail = collect_mail
        self._on_released = on_released
        self.lock = threading.RLock()  # Guards `links`, `_dropped` and each link's connections.
        self.links: dict[int, PeerLink] = {}
        self._dropped: set[int] = set()
        self._observers: set[Channel] = set()
        self._connector = Connector(settings, poller, offers, self)
        self.contact = self._connector.contact

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._receiver = receiver
        self._connector.start(identity, receiver)

    @critical
    def add(self, peer: int, contact: Contact) -> None:
        link = self.link_of(peer)
        if link is not None:
            link.contact = contact
            link.incarnation = contact.incarnation
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < _DESCRIPTORS_A_PEER * len(self.links):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))

    @critical
    def link_of(self, peer: int) -> PeerLink | None:
        """None for a peer that is lost, and for an observer."""
        if peer not in self.links and peer not in self._dropped and peer != OBSERVER:
            self.links[peer] = PeerLink(peer)
        return self.links.get(peer)

    def is_dropped(self, peer: int) -> bool:
        return peer in self._dropped

    @critical
    def bind(self, peer: int, incarnation: str) -> bool:
        link = self.link_of(peer)
        if link is not None and link.incarnation is None:
            link.incarnation = incarnation
        return link is None or link.incarnation == incarnation

    def watch(self, peer: int) -> None:
        link = self.links.get(peer)
        if link is not None:
            self.connection(link, WATCH)

    def connection(self, link: PeerLink, role: str) -> Any:
        """The link's connection for a role, dialled if there is none."""
        return link.by_role.get(role) or self._dial_if_missing(link, role)

    @critical
    def _dial_if_missing(self, link: PeerLink, role: str) -> Any:
        for needed in (WATCH, role):
            if needed not in link.by_role:
                link.by_role[needed] = self._dial(link, needed)
        return link.by_role[role]

    @critical
    def dial_sync_connection(self, link: PeerLink) -> None:
        """Does nothing while an earlier one is still connecting."""
        dialled = link.sync_connections
        if len(dialled) < _SYNC_CONNECTIONS_A_PEER and all(each.sock is not None for each in dialled):
            dialled.append(self._dial(link, SYNC))

    def _dial(self, link: PeerLink, role: str) -> Channel:
        failed = partial(self.broken, link)
        channel = self._new_channel(link, role, True, failed)
        link.channels.append(channel)
        if link.is_ending:  # `_release` may have run already, and a sender must not wait for this connection.
            channel.close()
        elif link.contact is not None:
            opened = partial(self._opened, link, channel)
            self._poller.soon(partial(self._connector.dial, link.peer, link.contact, role, opened, failed))
        return channel

    @staticmethod
    def _opened(link: PeerLink, channel: Channel, sock: Socket) -> None:
        if link.is_ending:
            sock.close()
        else:
            channel.attach(sock)

    def accepted(self, peer: int, role: str, sock: Socket) -> None:
        if role == PROBE:
            self._accept_observer(sock)
            return
        link = self.link_of(peer)
        if link is None:
            sock.close()
            return
        with CriticalSection(self.lock):
            channel = self._new_channel(link, role, False, partial(self.broken, link))
            link.channels.append(channel)
            link.by_role.setdefault(role, channel)
        self._opened(link, channel, sock)

    def _accept_observer(self, sock: Socket) -> None:
        def hung_up(reason: str) -> None:
            self._observers.discard(channel)
            channel.close()

        channel = self._new_channel(PeerLink(OBSERVER), PROBE, False, hung_up)
        self._observers.add(channel)
        channel.attach(sock)

    def broken(self, link: PeerLink, reason: str) -> None:
        """Runs on the polling thread."""
        if link.is_ending:
            return
        link.is_ending = True
        # What the peer sent before it went may still lie in its mailbox, or in its other connections.
        self._collect_mail()
        for channel in link.channels:
            channel.read_the_rest()
        if self.drop(link.peer):
            self._receiver.on_lost(link.peer, reason)

    def report(self, peer: int, reason: str) -> None:
        """Like `broken`, for any thread."""
        link = self.links.get(peer)
        if link is not None:
            self._poller.soon(partial(self.broken, link, reason))

    @critical
    def drop(self, peer: int) -> bool:
        self._dropped.add(peer)
        link = self.links.pop(peer, None)
        if link is None:
            return False
        link.is_ending = True
        self._poller.soon(partial(self._release, link))
        return True

    def _release(self, link: PeerLink) -> None:
        for channel in link.channels:
            channel.close()
        with CriticalSection(self.lock):
            for table in (link.channels, link.by_role, link.sync_connections, link.idle_connections):
                table.clear()
        self._on_released(link.peer)

    def close(self) -> None:
        self._connector.close()
        deadline = time.monotonic() + timing.LAST_WRITES
        for link in list(self.links.values()):
            connection = link.by_role.get(MAIN)
            if connection is not None:
                connection.finish_writing(deadline)
            self.drop(link.peer)
        self._poller.run_actions()
        for channel in self._observers:
            channel.close()

    def disown(self) -> None:
        # Locks may be held by threads that the child lacks, and `shutdown` on a socket would reach the parent.
        self._connector.close()
        channels = [channel for link in self.links.values() for channel in link.channels]
        for channel in (*self._observers, *channels):
            if channel.sock is not None:
                channel.sock.close()
