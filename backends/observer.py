"""Sends a worker one request from outside the job."""

from __future__ import annotations

import contextlib
import socket

from .base import OBSERVER, Contact
from .datapath import wire
from .datapath.encryption import Socket, protect
from .datapath.wire import PREFIX
from .net import handshake, network
from .net.errors import ProtocolError
from .net.handshake import Dialling, Hello

_READ_BYTES = 1 << 16


def _receive(sock: Socket, size: int) -> bytes:
    while True:
        with contextlib.suppress(BlockingIOError):  # An encrypted socket raises this until a record is whole.
            data = sock.recv(size)
            if not data:
                raise ConnectionResetError("the worker closed the connection")
            return data


def _round_trip(sock: socket.socket, message: bytes) -> bytes:
    sock.sendall(handshake.pack(message))
    data = b""
    while handshake.missing(data):
        data += _receive(sock, handshake.missing(data))
    return handshake.unpack(data)


def _send_frame(sock: Socket, head: bytes) -> None:
    unsent = wire.bare(head)
    while unsent:
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[sock.send(unsent) :]


def _receive_frame(sock: Socket) -> bytes:
    data = bytearray()
    while len(data) < PREFIX.size:
        data += _receive(sock, _READ_BYTES)
    size, rest = PREFIX.unpack_from(data)
    if rest or size > wire.MAX_HEAD_BYTES:
        raise ProtocolError("the worker's answer is malformed")
    while len(data) < PREFIX.size + size:
        data += _receive(sock, _READ_BYTES)
    return bytes(data[PREFIX.size : PREFIX.size + size])


def ask(
    contact: Contact, job: str, peer: int, secret: bytes, trusts_network: bool, head: bytes, timeout: float
) -> bytes:
    """Send a frame and return the head of its reply. Raises OSError, ProtocolError or RefusedError."""
    with network.connect_local(contact) or socket.create_connection((contact.host, contact.port), timeout) as sock:
        sock.settimeout(timeout)
        state = Dialling(secret, Hello(job, OBSERVER, "", peer, contact.incarnation, handshake.PROBE, trusts_network))
        confirmation = state.confirm(_round_trip(sock, state.greet()))
        state.conclude(_round_trip(sock, confirmation))
        assert state.ciphers is not None
        protected = protect(sock, state.ciphers, trusts_network)
        _send_frame(protected, head)
        return _receive_frame(protected)
