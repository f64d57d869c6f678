"""Listens, dials and carries each new socket through its handshake. All of it runs on the polling thread."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Protocol

from farcall.backends import timing
from farcall.backends.base import Contact, Identity, Receiver, Settings

from . import handshake, network
from .errors import DeniedError, ProtocolError, RefusedError
from .handshake import SYNC, WATCH, Answer, Dialling, Hello, Listening
from .noise import Ciphers
from .poller import READ, WRITE, Poller, Socket

log = logging.getLogger("farcall")

_MAX_UNAUTHENTICATED = 256
# A listener hangs up on a dialler that is slow or one of too many. Nothing has been sent then, so it dials again.
_DIAL_ATTEMPTS = 8
# These say nothing about the peer, so a dialler waits for as long as they last.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS)
# These may be a shortage of ports or a slow name server, or else a network that is gone. So the wait is limited.
_POSSIBLE_SHORTAGES = (errno.EADDRNOTAVAIL, socket.EAI_AGAIN)
# TensorPipe cannot wait for descriptors. So a pair's pipes open right after a handshake for which both had this many.
_CARRIER_DESCRIPTORS = 16


class Offers(Protocol):
    """What the two ends give each other in a handshake."""

    carrier_address: str  # Empty without a carrier.

    def memory_for(self, peer: int) -> list[int]:
        """The descriptors to offer a peer on this host."""

    def met(self, peer: int, carrier_address: str, fds: list[int]) -> None:
        """Take what a proven peer offered. The descriptors are closed afterwards."""

    def protect(self, sock: socket.socket, ciphers: Ciphers) -> Socket:
        """The socket as connections are to use it, once its handshake has made these keys."""


class Peers(Protocol):
    """What the connector asks and tells the mesh."""

    def is_dropped(self, peer: int) -> bool: ...

    def bind(self, peer: int, incarnation: str) -> bool:
        """Tie the uid to this incarnation. Returns False if it is another's."""

    def accepted(self, peer: int, role: str, sock: Socket) -> None: ...


class _NewSocket:
    """A socket that is in its handshake."""

    def __init__(self, sock: socket.socket, on_failure: Callable[[Exception], None]) -> None:
        self.sock = sock
        self.on_failure = on_failure
        self.fds: list[int] = []

    def send(self, message: bytes, fds: list[int]) -> None:
        data = handshake.pack(message)
        if (socket.send_fds(self.sock, [data], fds) if fds else self.sock.send(data)) != len(data):
            raise ProtocolError("the other end does not read")

    def receive(self) -> Generator[int, None, bytes]:
        data = b""
        while handshake.missing(data):
            try:
                chunk, fds, _, _ = socket.recv_fds(self.sock, handshake.missing(data), 0 if self.fds else 1)
            except BlockingIOError:
                yield READ
                continue
            self.fds += fds
            if not chunk:
                raise ConnectionResetError(errno.ECONNRESET, "closed during the handshake")
            data += chunk
        return handshake.unpack(data)

    def close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


class Connector:
    """Each side of the handshake is a generator, which yields the event that its socket must wait for."""

    def __init__(self, settings: Settings, poller: Poller, offers: Offers, peers: Peers) -> None:
        self._settings = settings
        self._poller = poller
        self._offers = offers
        self._peers = peers
        self._in_handshake: set[_NewSocket] = set()
        self._unauthenticated: dict[_NewSocket, None] = {}  # The accepted ones among them, oldest first.
        self._listeners = [network.listen(settings.bind_host)]
        local = ""
        if network.has_local_sockets():
            with contextlib.suppress(OSError):
                name = f"farcall-{os.urandom(12).hex()}"
                self._listeners.append(network.listen_local(name))
                local = name
        self.contact = Contact(settings.advertised_host, self._listeners[0].getsockname()[1], local)

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._identity = identity
        self._receiver = receiver
        for listener in self._listeners:
            listener.setblocking(False)
            self._listen(listener)

    def _listen(self, listener: socket.socket) -> None:
        self._poller.watch(listener, READ, partial(self._accept, listener))

    def _check_descriptors(self) -> None:
        """Raises OSError unless the carrier could open its pipes."""
        with contextlib.ExitStack() as stack:
            for _ in range(_CARRIER_DESCRIPTORS if self._offers.carrier_address else 0):
                stack.callback(os.close, os.dup(self._listeners[0].fileno()))

    def _accept(self, listener: socket.socket, events: int) -> None:
        try:
            self._check_descriptors()
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("Cannot accept a connection (%s); raise the limit shown by `ulimit -n`.", error.strerror)
            self._poller.forget(listener)
            self._poller.later(timing.CONNECT_AFTER_SHORTAGE, partial(self._listen, listener))
            return
        if sock.family == socket.AF_UNIX and not network.is_same_user(sock):
            sock.close()
            return
        sock.setblocking(False)
        new = _NewSocket(sock, lambda error: log.debug("Dropped a connection in its handshake: %r", error))
        self._in_handshake.add(new)
        self._unauthenticated[new] = None
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            self._fail(next(iter(self._unauthenticated)), TimeoutError())
        self._poller.later(timing.HANDSHAKE, partial(self._fail, new, TimeoutError()))
        self._advance(new, self._as_listener(new))

    def _as_listener(self, new: _NewSocket) -> Iterator[int]:
        greeting = yield from new.receive()
        state = Listening(self._settings.secret)
        try:
            response = state.respond(greeting)
        except ProtocolError:
            new.send(handshake.KEYS_DIFFER, [])
            raise
        new.send(response, [])
        confirmation = yield from new.receive()
        hello = state.check(confirmation)
        refusal = self._refusal(new, hello)
        if refusal is not None:
            new.send(state.answer(refusal), [])
            raise RefusedError(refusal.refusal)
        network.tune(new.sock, self._settings.silence_timeout if hello.role == WATCH else None)
        self._offers.met(hello.dialler, hello.carrier_address, new.fds)
        new.send(state.answer(Answer(self._offers.carrier_address)), self._offer(new, hello.dialler))
        self._peers.accepted(hello.dialler, hello.role, self._establish(new, state.ciphers))

    def _refusal(self, new: _NewSocket, hello: Hello) -> Answer | None:
        me = self._identity
        if hello.listener_incarnation != me.incarnation:
            return Answer(refusal="another worker listens at this address now", is_addressee=False)
        if self._settings.is_private and new.sock.family != socket.AF_UNIX:
            return Answer(refusal="this job admits only the user who started it")
        if hello.trusts_network != self._settings.trusts_network:
            return Answer(refusal="only one of the two has trust_network")
        if self._peers.is_dropped(hello.dialler):
            return Answer(refusal="the job has given this worker up as lost")
        is_in_place = hello.job == me.job and hello.listener == me.uid
        if not (is_in_place and self._peers.bind(hello.dialler, hello.dialler_incarnation)):
            return Answer(refusal="the store's records of this job have been changed")
        return None

    def dial(
        self,
        peer: int,
        contact: Contact,
        role: str,
        on_open: Callable[[Socket], None],
        on_failure: Callable[[str], None],
        attempt: int = 1,
        address_index: int = 0,
    ) -> None:
        addresses: list[tuple[socket.AddressFamily, Any]] = []

        def failed(error: Exception) -> None:
            again = partial(self.dial, peer, contact, role, on_open, on_failure, attempt + 1, address_index)
            code = error.errno if isinstance(error, OSError) else None
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            # Calls do not wait for a sync connection, so there is no reason to give one up.
            has_time = role == SYNC or attempt * timing.CONNECT_AFTER_SHORTAGE < self._settings.silence_timeout
            if isinstance(error, ConnectionResetError | BrokenPipeError) and attempt < _DIAL_ATTEMPTS:
                self._poller.later(timing.REDIAL_STEP * attempt, again)
            elif code in _SHORTAGES or (code in _POSSIBLE_SHORTAGES and has_time):
                if attempt == 1 and role != SYNC:
                    log.warning("Cannot open a connection just now (%s); trying again.", reason)
                self._poller.later(timing.CONNECT_AFTER_SHORTAGE, again)
            elif isinstance(error, OSError) and address_index + 1 < len(addresses):
                self.dial(peer, contact, role, on_open, on_failure, attempt, address_index + 1)
            else:
                if isinstance(error, DeniedError):
                    self._receiver.on_denied(f"the worker at {contact.host}:{contact.port} is alive, but {reason}")
                on_failure(f"it cannot be reached at {contact.host}:{contact.port} ({reason})")

        if self._peers.is_dropped(peer):
            return
        sock = None
        try:
            self._check_descriptors()
            sock = network.connect_local(contact)
            if sock is None:
                if self._settings.is_private:  # Anyone may have written a record, and its replies would be unpickled.
                    raise ConnectionRefusedError(errno.ECONNREFUSED, "no process of this user listens there")
                addresses = network.resolve_all(contact.host, contact.port)
                family, address = addresses[address_index % len(addresses)]
                sock = socket.socket(family)
                sock.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    sock.connect(address)
            network.tune(sock, self._settings.silence_timeout if role == WATCH else None)
        except OSError as error:
            if sock is not None:
                sock.close()
            failed(error)
            return
        new = _NewSocket(sock, failed)
        self._in_handshake.add(new)
        self._advance(new, self._as_dialler(new, peer, contact, role, on_open))

    def _as_dialler(
        self, new: _NewSocket, peer: int, contact: Contact, role: str, on_open: Callable[[Socket], None]
    ) -> Iterator[int]:
        yield WRITE
        code = new.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        hello = Hello(
            job=self._identity.job,
            dialler=self._identity.uid,
            dialler_incarnation=self._identity.incarnation,
            listener=peer,
            listener_incarnation=contact.incarnation,
            role=role,
            trusts_network=self._settings.trusts_network,
            carrier_address=self._offers.carrier_address,
        )
        state = Dialling(self._settings.secret, hello)
        new.send(state.greet(), [])
        response = yield from new.receive()
        new.send(state.confirm(response), self._offer(new, peer))
        answer = yield from new.receive()
        self._offers.met(peer, state.conclude(answer).carrier_address, new.fds)
        on_open(self._establish(new, state.ciphers))

    def _establish(self, new: _NewSocket, ciphers: Ciphers) -> Socket:
        self._finish(new)
        return self._offers.protect(new.sock, ciphers)

    def _offer(self, new: _NewSocket, peer: int) -> list[int]:
        return self._offers.memory_for(peer) if new.sock.family == socket.AF_UNIX else []

    def _advance(self, new: _NewSocket, steps: Iterator[int]) -> None:
        try:
            awaited = next(steps, None)
            if awaited is not None:
                self._poller.watch(new.sock, awaited, lambda _: self._advance(new, steps))
        except (OSError, ProtocolError, RefusedError) as error:
            self._fail(new, error)

    def _finish(self, new: _NewSocket) -> None:
        self._in_handshake.discard(new)
        self._unauthenticated.pop(new, None)
        self._poller.forget(new.sock)
        new.close_fds()

    def _fail(self, new: _NewSocket, error: Exception) -> None:
        if new in self._in_handshake:
            self._finish(new)
            new.sock.close()
            new.on_failure(error)

    def close(self) -> None:
        for new in list(self._in_handshake):
            new.sock.close()
            new.close_fds()
        for listener in self._listeners:
            listener.close()
        self._in_handshake.clear()
