"""The four messages that open a connection. No I/O, and nothing is unpickled.

    1. dialler:  Noise's first message, with a `Hello`
    2. listener: Noise's second message, or an empty one if the keys differ
    3. dialler:  a confirmation, since anyone can replay the first message
    4. listener: a welcome or a refusal

The last two are number 0 in each direction under the connection's new keys.
"""

from __future__ import annotations

import hmac
import json
import struct
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from farcall.backends.base import PROTOCOL_VERSION

from . import noise
from .errors import DeniedError, ProtocolError, RefusedError

# What a connection is for.
WATCH = "watch"  # It carries nothing, and breaks when the peer dies.
MAIN = "main"  # Small frames.
BULK = ("bulk", "bulk 2", "bulk 3", "bulk 4")  # Large frames. A very large one has a stripe on each.
SYNC = "sync"  # One synchronous call at a time.
PROBE = "probe"  # A tool's request from outside the job.
ROLES = (WATCH, MAIN, *BULK, SYNC, PROBE)
MAX_MESSAGE_BYTES = 4096
KEYS_DIFFER = b""
_PREFIX = struct.Struct("<4sH")
_MAGIC = b"FARC"
_PROLOGUE = b"farcall %d" % PROTOCOL_VERSION


class Hello(NamedTuple):
    """Who dials whom. A uid follows from the store's log, which anyone can edit, so each comes with its incarnation."""

    job: str
    dialler: int
    dialler_incarnation: str
    listener: int
    listener_incarnation: str
    role: str
    trusts_network: bool
    carrier_address: str = ""


class Answer(NamedTuple):
    """The listener's last message, which is a welcome unless it has a `refusal`."""

    carrier_address: str = ""
    refusal: str = ""
    is_addressee: bool = True  # False if the dialler wants a worker that had this port earlier.


def pack(message: bytes) -> bytes:
    return _PREFIX.pack(_MAGIC, len(message)) + message


def missing(data: bytes) -> int:
    """How many more bytes may be read without passing the end of the message that `data` begins."""
    if len(data) < _PREFIX.size:
        return _PREFIX.size - len(data)
    magic, size = _PREFIX.unpack_from(data)
    if magic != _MAGIC or size > MAX_MESSAGE_BYTES:
        raise ProtocolError("the other end does not speak farcall's protocol")
    return int(_PREFIX.size + size - len(data))


def unpack(data: bytes) -> bytes:
    return data[_PREFIX.size :]


def _begin(is_initiator: bool, secret: bytes) -> noise.Handshake:
    psk = hmac.digest(secret, b"connection", "sha256")
    return noise.Handshake(is_initiator, psk, _PROLOGUE, X25519PrivateKey.generate())


def _fields(payload: bytes, types: list[type]) -> list[Any]:
    """In a job with no key, anyone may have written the payload."""
    try:
        fields = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a handshake message is not JSON") from error
    if not isinstance(fields, list) or list(map(type, fields)) != types:
        raise ProtocolError("a handshake message is malformed")
    return fields


class Dialling:
    """Send `greet()`, answer the next message with `confirm`, and give the last to `conclude`. Then use `ciphers`."""

    def __init__(self, secret: bytes, hello: Hello) -> None:
        self._hello = hello
        self._noise = _begin(True, secret)

    def greet(self) -> bytes:
        return self._noise.write_message(json.dumps(self._hello).encode())

    def confirm(self, message: bytes) -> bytes:
        if message == KEYS_DIFFER:
            raise RefusedError("it has another key or version of farcall; FARCALL_SECRET or the key file must match")
        self._noise.read_message(message)
        self.ciphers = self._noise.split()
        return self.ciphers.sending.encrypt(noise.nonce_of(0), b"", None)

    def conclude(self, message: bytes) -> Answer:
        answer = Answer(*_fields(noise.decrypt_first(self.ciphers.receiving, message), [str, str, bool]))
        if answer.refusal:
            kind = DeniedError if answer.is_addressee else RefusedError
            raise kind(f"it refused the connection: {answer.refusal!r}")
        return answer


class Listening:
    """Answer the first message with `respond`, give the next to `check`, and then send one `answer`."""

    def __init__(self, secret: bytes) -> None:
        self._noise = _begin(False, secret)

    def respond(self, message: bytes) -> bytes:
        self._payload = self._noise.read_message(message)
        response = self._noise.write_message(b"")
        self.ciphers = self._noise.split()
        return response

    def check(self, confirmation: bytes) -> Hello:
        """Returns only if the dialler has the key."""
        noise.decrypt_first(self.ciphers.receiving, confirmation)
        hello = Hello(*_fields(self._payload, [str, int, str, int, str, str, bool, str]))
        if hello.role not in ROLES or (hello.dialler > 0) == (hello.role == PROBE):
            raise ProtocolError("a hello is malformed")
        return hello

    def answer(self, answer: Answer) -> bytes:
        return self.ciphers.sending.encrypt(noise.nonce_of(0), json.dumps(answer).encode(), None)
