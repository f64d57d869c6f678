"""The Noise_NNpsk0_25519_AESGCM_SHA256 handshake, from revision 34 of the Noise Protocol Framework. No I/O.

    -> psk, e
    <- e, ee

The names are those of the specification, and the primitives are `cryptography`'s.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .errors import ProtocolError

TAG_BYTES = 16
_KEY_BYTES = 32
_PROTOCOL_NAME = b"Noise_NNpsk0_25519_AESGCM_SHA256"

# The first use imports more modules. In a handshake that could fail, for lack of descriptors or memory.
X25519PrivateKey.generate()


def nonce_of(number: int) -> bytes:
    return number.to_bytes(12, "big")


def decrypt_first(cipher: AESGCM, ciphertext: bytes, associated_data: bytes = b"") -> bytes:
    """Each of the handshake's messages is number 0 under its key."""
    try:
        return cipher.decrypt(nonce_of(0), ciphertext, associated_data)
    except InvalidTag as error:
        raise ProtocolError("a handshake message failed authentication") from error


class Ciphers(NamedTuple):
    """One connection's keys. In each direction, messages are numbered from 0, and the number is the nonce."""

    sending: AESGCM
    receiving: AESGCM


class Handshake:
    """The initiator writes a message and then reads one. The responder does the reverse. Then both `split`."""

    def __init__(self, is_initiator: bool, psk: bytes, prologue: bytes, ephemeral: X25519PrivateKey) -> None:
        self._is_initiator = is_initiator
        self._ephemeral = ephemeral
        self._remote_ephemeral = b""
        self._chaining_key = _PROTOCOL_NAME  # It has the length of a hash, so it is used as it is.
        self._hash = _PROTOCOL_NAME
        self._mix_hash(prologue)
        self._chaining_key, for_hash, self._key = self._hkdf(psk, 3)
        self._mix_hash(for_hash)

    def write_message(self, payload: bytes) -> bytes:
        public = self._ephemeral.public_key().public_bytes_raw()
        self._mix_ephemeral(public)
        if not self._is_initiator:
            self._mix_shared_secret()
        ciphertext = AESGCM(self._key).encrypt(nonce_of(0), payload, self._hash)
        self._mix_hash(ciphertext)
        return public + ciphertext

    def read_message(self, message: bytes) -> bytes:
        """Returns the payload. Raises ProtocolError unless the other end has the same key and prologue."""
        self._remote_ephemeral = message[:_KEY_BYTES]
        ciphertext = message[_KEY_BYTES:]
        self._mix_ephemeral(self._remote_ephemeral)
        if self._is_initiator:
            self._mix_shared_secret()
        payload = decrypt_first(AESGCM(self._key), ciphertext, self._hash)
        self._mix_hash(ciphertext)
        return payload

    def split(self) -> Ciphers:
        of_initiator, of_responder = map(AESGCM, self._hkdf(b"", 2))
        return Ciphers(of_initiator, of_responder) if self._is_initiator else Ciphers(of_responder, of_initiator)

    def _hkdf(self, material: bytes, count: int) -> list[bytes]:
        output = HKDF(SHA256(), count * _KEY_BYTES, salt=self._chaining_key, info=None).derive(material)
        return [output[start : start + _KEY_BYTES] for start in range(0, len(output), _KEY_BYTES)]

    def _mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def _mix_key(self, material: bytes) -> None:
        self._chaining_key, self._key = self._hkdf(material, 2)

    def _mix_ephemeral(self, public: bytes) -> None:
        self._mix_hash(public)
        self._mix_key(public)

    def _mix_shared_secret(self) -> None:
        try:
            shared = self._ephemeral.exchange(X25519PublicKey.from_public_bytes(self._remote_ephemeral))
        except ValueError as error:
            raise ProtocolError("a handshake message has an invalid public key") from error
        self._mix_key(shared)
