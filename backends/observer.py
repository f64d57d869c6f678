"""Sends a worker one request from outside the job."""

from __future__ import annotations

import contextlib
import socket

from .base import OBSERVER, Contact, Settings
from .datapath import wire
from .datapath.connection import READ_BYTES
from .datapath.encryption import Socket, protect
from .net import handshake, network
from .net.handshake import Dialling, Hello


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


def _request(sock: Socket, head: bytes) -> bytes:
    unsent = wire.bare(head)
    while unsent:
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[sock.send(unsent) :]
    splitter = wire.Splitter(Settings())
    frames: list[wire.RawFrame] = []
    while not frames:
        frames = splitter.feed(_receive(sock, READ_BYTES))
    reply, _ = frames[0]
    return reply


def ask(
    contact: Contact, job: str, peer: int, secret: bytes, trusts_network: bool, head: bytes, timeout: float
) -> bytes:
    """Send a frame and return the head of its reply. Raises OSError, ProtocolError or RefusedError."""
    with network.connect_local(contact) or socket.create_connection((contact.host, contact.port), timeout) as sock:
        sock.settimeout(timeout)
        state = Dialling(secret, Hello(job, OBSERVER, "", peer, contact.incarnation, handshake.PROBE, trusts_network))
        confirmation = state.confirm(_round_trip(sock, state.greet()))
        state.conclude(_round_trip(sock, confirmation))
        return _request(protect(sock, state.ciphers, trusts_network), head)
