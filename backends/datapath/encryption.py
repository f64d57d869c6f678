"""A socket whose bytes travel as AES-GCM records, under the keys that its handshake made.

    size i32 | minus the size i32 | ciphertext, of that size | tag

A record's number is its nonce, so one that is changed, dropped, repeated or reordered fails its tag. The second size
adds no security. It shows a damaged size at once, where the reader would otherwise wait for bytes that never come.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import Final, TypeAlias

import numpy as np
from cryptography.exceptions import InvalidTag

from farcall.backends import timing
from farcall.backends.net.noise import TAG_BYTES, Ciphers, nonce_of

# Noise itself stops at 64 KiB, but each record costs system calls and a release of the GIL.
MAX_RECORD_BYTES: Final = 1 << 20
# The receiver can decrypt one record while the sender encrypts the next, so longer data is cut into several.
_RECORDS_IN_FLIGHT: Final = 4
_UNCUT_BYTES: Final = 192 << 10
_JOINED_BELOW: Final = 128 << 10  # Copying less than this is quicker than giving it a record of its own.
_SHORT_BELOW: Final = 16 << 10  # Copying less than this is quicker than making a buffer to encrypt into.
_HEADER: Final = struct.Struct("<ii")
_HEADER_BYTES: Final = _HEADER.size
_OVERHEAD_BYTES: Final = _HEADER_BYTES + TAG_BYTES

Bytes: TypeAlias = bytes | memoryview


# Fresh memory of a record's size costs more in page faults than the cipher does, so all sockets share a few buffers.
_spare: Final[deque[memoryview]] = deque(maxlen=8)


def _borrow(size: int) -> memoryview:
    try:
        return _spare.pop()[:size]
    except IndexError:
        return np.empty(MAX_RECORD_BYTES + _OVERHEAD_BYTES, np.uint8).data[:size]


def _give_back(buffer: Bytes) -> None:
    """`buffer` is any part of what `_borrow` gave, or else a short record."""
    if isinstance(buffer, memoryview):
        _spare.append(memoryview(buffer.obj))


def _next_plaintext(buffers: list[Bytes]) -> Bytes:
    """As much from the start of the buffers as fits in a record. Only small ones are joined.

    A large one has records of its own, so that it is encrypted and decrypted in place.
    """
    if len(buffers) == 1 and len(buffers[0]) <= _UNCUT_BYTES:
        return buffers[0]
    room = min(max(sum(map(len, buffers)) // _RECORDS_IN_FLIGHT, _UNCUT_BYTES), MAX_RECORD_BYTES)
    if len(buffers[0]) >= _JOINED_BELOW:
        return memoryview(buffers[0])[:room]
    pieces = []
    for buffer in buffers:
        if not room or len(buffer) >= _JOINED_BELOW:
            break
        pieces.append(memoryview(buffer)[:room])
        room -= len(pieces[-1])
    return b"".join(pieces)


class EncryptedSocket:
    """The part of a socket's interface that connections use. One thread at a time sends, and one receives.

    Bytes count as sent only once their whole record has left. So after BlockingIOError, as with `ssl`, the sender must
    go on from the same place. A connection is read with `recv` or with `recvmsg_into`, and never with both.
    """

    def __init__(self, sock: socket.socket, ciphers: Ciphers) -> None:
        self._sock = sock
        self._sending, self._receiving = ciphers
        # The handshake has used number 0 in each direction.
        self._send_number = 1
        self._receive_number = 1
        self._failure: tuple[int, str] | None = None  # The code and the reason with which every further read fails.
        # The record that is being sent, and how much of it has left.
        self._record: Bytes = b""
        self._sent = 0
        # For `recv`: what it has read and not yet decrypted.
        self._ciphertext = b""
        # For `recvmsg_into`: the record that is being read, and plaintext that did not fit the targets.
        self._header = memoryview(bytearray(_HEADER_BYTES))
        self._buffers: tuple[memoryview, memoryview | None] | None = None
        self._unfilled = self._header
        self._decrypted = memoryview(b"")

    def fileno(self) -> int:
        return self._sock.fileno()

    def shutdown(self, how: int) -> None:
        self._sock.shutdown(how)

    def close(self) -> None:
        self._sock.close()

    def send(self, data: Bytes) -> int:
        return self.sendmsg([data])

    def sendmsg(self, buffers: list[Bytes]) -> int:
        """Write the record that was begun, or else one from the start of `buffers`. Returns its plaintext's size."""
        if not self._record:
            try:
                self._record = self._encrypt(_next_plaintext(buffers))
            except MemoryError:  # Nothing has changed, and the program may yet free some.
                raise BlockingIOError from None
            self._sent = 0
        unsent = memoryview(self._record)[self._sent :] if self._sent else self._record
        self._sent += self._sock.send(unsent)
        if self._sent < len(self._record):
            raise BlockingIOError
        self._send_number += 1
        _give_back(self._record)
        self._record = b""
        return self._sent - _OVERHEAD_BYTES

    def _encrypt(self, plaintext: Bytes) -> Bytes:
        size = len(plaintext)
        header = _HEADER.pack(size, -size)
        nonce = nonce_of(self._send_number)
        if size < _SHORT_BELOW:
            return header + self._sending.encrypt(nonce, plaintext, None)
        record = _borrow(size + _OVERHEAD_BYTES)
        record[:_HEADER_BYTES] = header
        self._sending.encrypt_into(nonce, plaintext, None, record[_HEADER_BYTES:])
        return record

    def recv(self, size: int) -> bytes:
        """The plaintext of at least one record, which may be longer than `size`, or nothing if the peer has closed."""
        self._check_intact()
        plaintext = b""
        while not plaintext:
            data = self._sock.recv(max(size, self._end_of_record(0) - len(self._ciphertext)))
            if not data:
                break
            try:
                self._ciphertext += data
                plaintext = self._decrypt_whole_records()
            except InvalidTag:
                raise self._tampered() from None
            except MemoryError:  # The socket has been read, so no event would bring the reader back.
                raise self._failed(errno.ENOMEM, "there was no memory to decrypt its data") from None
        return plaintext

    def _end_of_record(self, start: int) -> int:
        """In the ciphertext. Until its header is there, the least that it can be."""
        if len(self._ciphertext) < start + _HEADER_BYTES:
            return start + _OVERHEAD_BYTES
        return start + _OVERHEAD_BYTES + self._size_in(self._ciphertext, start)

    def _decrypt_whole_records(self) -> bytes:
        plaintexts = []
        start = 0
        end = self._end_of_record(start)
        while end <= len(self._ciphertext):
            nonce = nonce_of(self._receive_number)
            plaintexts.append(self._receiving.decrypt(nonce, self._ciphertext[start + _HEADER_BYTES : end], None))
            self._receive_number += 1
            start = end
            end = self._end_of_record(start)
        self._ciphertext = self._ciphertext[start:]
        return b"".join(plaintexts)

    def recvmsg_into(self, targets: Sequence[memoryview]) -> tuple[int]:
        """Decrypts in place where it can. If that fails, the first target holds bytes that must not be used."""
        self._check_intact()
        if not self._decrypted:
            buffers = self._read_record(len(targets[0]))
            if buffers is None:
                return (0,)
            record, spare = buffers
            plaintext = targets[0][: len(record) - TAG_BYTES] if spare is None else spare
            try:
                self._receiving.decrypt_into(nonce_of(self._receive_number), record, None, plaintext)
            except InvalidTag:
                raise self._tampered() from None
            self._receive_number += 1
            _give_back(record)
            if spare is None:
                return (len(plaintext),)
            self._decrypted = plaintext
        before = len(self._decrypted)
        for target in targets:
            piece = self._decrypted[: len(target)]
            target[: len(piece)] = piece
            self._decrypted = self._decrypted[len(piece) :]
            if not self._decrypted:
                _give_back(self._decrypted)
                self._decrypted = memoryview(b"")
                break
        return (before - len(self._decrypted),)

    def pending(self) -> bool:
        """Whether `recvmsg_into` has bytes left, for which the socket will not become readable."""
        return bool(self._decrypted)

    def _read_record(self, room: int) -> tuple[memoryview, memoryview | None] | None:
        """The next record, and a buffer if its plaintext needs more than `room`. None if the peer has closed."""
        if self._buffers is None:
            if not self._fill():
                return None
            size = self._size_in(self._header, 0)
            try:  # If this fails, the unread record keeps the socket readable, so the reader tries again.
                self._buffers = (_borrow(size + TAG_BYTES), _borrow(size) if size > room else None)
            except MemoryError:
                time.sleep(timing.READ_AFTER_SHORTAGE)
                raise BlockingIOError from None
            self._unfilled = self._buffers[0]
        if not self._fill():
            return None
        buffers = self._buffers
        self._buffers = None
        self._unfilled = self._header
        return buffers

    def _fill(self) -> bool:
        while self._unfilled:
            count = self._sock.recv_into(self._unfilled)
            if not count:
                return False
            self._unfilled = self._unfilled[count:]
        return True

    def _size_in(self, data: Bytes, start: int) -> int:
        size, negated = _HEADER.unpack_from(data, start)
        if size != -negated or not 0 < size <= MAX_RECORD_BYTES:
            raise self._tampered()
        return int(size)

    def _check_intact(self) -> None:
        if self._failure is not None:
            raise OSError(*self._failure)

    def _tampered(self) -> OSError:
        return self._failed(errno.EBADMSG, "data was changed, lost or repeated on the way")

    def _failed(self, code: int, reason: str) -> OSError:
        """The shutdown also wakes the polling thread, if another thread was reading the socket."""
        self._failure = (code, reason)
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        return OSError(code, reason)


Socket: TypeAlias = socket.socket | EncryptedSocket


def protect(sock: socket.socket, ciphers: Ciphers, trusts_network: bool) -> Socket:
    """After the handshake. The kernel keeps a Unix socket private, and both its ends have checked the other's user."""
    return sock if trusts_network or sock.family == socket.AF_UNIX else EncryptedSocket(sock, ciphers)
