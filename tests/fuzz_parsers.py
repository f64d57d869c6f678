"""Fuzzes what reads bytes from strangers. Needs the `fuzz` extra.

python tests/fuzz_parsers.py frames -max_total_time=60 -rss_limit_mb=1024 -malloc_limit_mb=128

The other targets are `handshake`, `encryption` and `records`, and `compiled`, which `make fuzz-compiled` runs under
sanitizers.
"""

import contextlib
import hmac
import io
import mmap
import struct
import sys

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from farcall.backends.base import Settings
from farcall.backends.datapath import arena, compiled, encryption, inbox, wire
from farcall.backends.datapath.buffers import NoMemoryError
from farcall.backends.datapath.stripes import Assembler, Stripe
from farcall.backends.net import handshake, noise
from farcall.backends.net.errors import ProtocolError, RefusedError
from farcall.rpc.codec import tensors
from farcall.rpc.protocol import records, signing, strangers

LIMITS = Settings(max_message_bytes=1 << 20, max_parts=64)
MAPS = records.pack_maps({"worker1": {"cpu": "cuda:0"}})
HELLO = handshake.Hello("job", 2, "two", 1, "one", handshake.MAIN, False)
READERS = ["recv", "recvmsg_into"]
RECORD = records.Record("worker0", 0, "incarnation", 2, "DIRECT", "127.0.0.1", 1, device_maps=MAPS)


def chunks(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


def parse_frames(data, chunk):
    """The frames on a connection, or None if they are refused. For shared parts, where they would be read."""
    splitter = wire.Splitter(LIMITS)
    frames = []
    try:
        for head, rest in (frame for piece in chunks(data, chunk) for frame in splitter.feed(piece)):
            sizes, blocks, inline = wire.read_table(rest, LIMITS) if rest else ((), (), b"")
            starts = inbox.locate(sizes, blocks) if blocks else []
            assert all(
                arena.FIRST_BLOCK <= at <= arena.ARENA_BYTES - size for at, size in zip(starts, sizes, strict=False)
            )
            frames.append((head, starts or list(map(bytes, wire.split(inline, sizes)))))
    except ProtocolError:
        return None
    return frames


def parse_stream(data, chunk, room=1 << 12):
    """Likewise for a stream. A frame that needs more than `room` has its size in place of its parts."""

    def allocate(sizes):
        assert sum(sizes) <= LIMITS.max_message_bytes
        if sum(sizes) > room:
            raise NoMemoryError(sum(sizes))
        return [memoryview(bytearray(size)) for size in sizes]

    reader = wire.BulkReader(LIMITS, Assembler(allocate))
    frames = []
    source = io.BytesIO(data)
    try:
        while source.tell() < len(data):
            target = next(filter(len, reader.targets()))
            frame = reader.filled(source.readinto(target[:chunk]))
            if frame is not None:
                head, parts = frame
                frames.append((head, parts.size if isinstance(parts, NoMemoryError) else list(map(bytes, parts))))
    except ProtocolError:
        return None
    return frames


def check_frames(data):
    for parse in (parse_frames, parse_stream):
        assert parse(data, 1 + data[-1] % 16 if data else 1) == parse(data, len(data) + 1)


def _refuses(step, message):
    with contextlib.suppress(ProtocolError, RefusedError):
        step(message)
        return False
    return True


def check_handshake(data):
    """The bytes stand in for each message in turn. Then they are a hello, as anyone can send to a job with no key."""
    with contextlib.suppress(ProtocolError):
        assert handshake.missing(data) <= handshake.MAX_MESSAGE_BYTES
    assert _refuses(handshake.Listening(b"secret").respond, data)
    dialler = handshake.Dialling(b"secret", HELLO)
    listener = handshake.Listening(b"secret")
    dialler.confirm(listener.respond(dialler.greet()))
    assert _refuses(listener.check, data)
    assert _refuses(dialler.conclude, data)
    dialler = handshake.Dialling(b"secret", HELLO)
    dialler.greet()
    assert _refuses(dialler.confirm, data)

    psk = hmac.digest(b"", b"connection", "sha256")
    stranger = noise.Handshake(True, psk, handshake._PROLOGUE, X25519PrivateKey.generate())
    listener = handshake.Listening(b"")
    stranger.read_message(listener.respond(stranger.write_message(data)))
    with contextlib.suppress(ProtocolError):
        assert listener.check(stranger.split().sending.encrypt(noise.nonce_of(0), b"", None)).role in handshake.ROLES


class Wire:
    """A socket that moves `chunk` bytes at a time, and has nothing at every second read."""

    def __init__(self, data=b"", chunk=1 << 30):
        self.data = bytearray(data)
        self._chunk = chunk
        self._is_ready = False

    def send(self, data):
        self.data += data[: self._chunk]
        return min(len(data), self._chunk)

    def recv(self, size):
        self._is_ready = not self._is_ready
        if not self._is_ready:
            raise BlockingIOError
        piece = bytes(self.data[: min(size, self._chunk)])
        del self.data[: len(piece)]
        return piece

    def recv_into(self, target):
        piece = self.recv(len(target))
        target[: len(piece)] = piece
        return len(piece)

    def shutdown(self, how):
        pass


def encrypted(sock):
    cipher = AESGCM(bytes(32))
    return encryption.EncryptedSocket(sock, noise.Ciphers(cipher, cipher))


def records_of(messages):
    wire = Wire()
    made = []
    sender = encrypted(wire)
    for message in messages:
        assert sender.send(message) == len(message)
        made.append(bytes(wire.data))
        wire.data.clear()
    return made


def read_all(data, chunk, reader):
    """The plaintext that arrives, and whether the connection then "closed" or "failed"."""
    sock = encrypted(Wire(data, chunk))
    arrived = bytearray()

    def read_into_targets():
        space = memoryview(bytearray(chunk + 7))
        [count] = sock.recvmsg_into([space[:chunk], space[chunk:]])
        return space[:count]

    while True:
        try:
            piece = sock.recv(1 << 16) if reader == "recv" else read_into_targets()
        except BlockingIOError:
            continue
        except OSError:
            return bytes(arrived), "failed"
        if not piece:
            return bytes(arrived), "closed"
        arrived += piece


def check_encryption(data):
    """The first bytes say where to cut into real records and how much to remove. The rest are put in its place."""
    start, length, chunk = data[:3].ljust(3, b"\0")
    messages = [b"first", b"second" * 20, b"third"]
    real = records_of(messages)
    damaged = bytearray().join(real)
    damaged[start : start + length] = data[3:]
    intact = max(count for count in range(4) if damaged.startswith(b"".join(real[:count])))
    for reader in READERS:
        assert b"".join(messages[:intact]).startswith(read_all(damaged, 1 + chunk, reader)[0])


def check_records(data):
    """The lines are tried as they are and also signed, so that the checks behind the signature are reached."""
    signed = b"\n".join(signing.signature(b"", "record", body) + b" " + body for body in data.split(b"\n"))
    roster = records.Roster.replay(data + b"\n" + signed, records.parser(b""))
    for record in roster.members.values():
        assert records.from_line(records.to_line(record, b""), b"") == record
    unsigned = records.Roster.replay(data + b"\n" + signed, records.parser(b"secret"))
    assert not unsigned.members
    assert str(strangers.mismatch("me", False, list(unsigned.strangers.values()))).isprintable()


def check_compiled(data):
    """The bytes are what a peer has left in the mailbox, and the numbers of its tables and shapes. And damage."""
    check_encryption(data)
    small = [each - 128 for each in data[:6]]
    large = [*struct.unpack("<4q", data[-32:].ljust(32, b"\0"))]
    memory = [mmap.mmap(-1, compiled.extension.MAILBOX_BYTES) for _ in range(2)]
    for each in memory:  # The two counters, the ring, and each reply slot's header.
        for start, piece in zip(
            (0, 128, 256, *range(256 + (128 << 10), len(each), 40 << 10)), (0, 8, 16, 1, 2, 3, 4), strict=True
        ):
            each[start : start + len(data[piece:][:4096])] = data[piece:][:4096]
    box = compiled.extension.Mailbox(*memory)
    frame = wire.bare(data)
    with contextlib.suppress(ProtocolError):
        assert sum(len(head) + len(rest) for head, rest in box.take()) <= 128 << 10
    box.post(frame)
    box.answer(frame)
    box.turn_away(frame)
    box.round_trip(frame, 0.0, 0.0, 0.0, ())
    box.shut()
    for numbers in (small, large):
        starts = numbers[: len(numbers) // 2]
        sizes = numbers[len(numbers) // 2 :]
        with contextlib.suppress(ValueError):
            parts = compiled.extension.gather(data, starts, sizes)
            assert parts == [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
            compiled.extension.scatter(bytearray(data), starts[::-1], parts, numbers is small)
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            assert tensors.dense(bytearray(data[:64]), "int16", tuple(starts)).clone().nbytes <= len(data)


if __name__ == "__main__":
    import json
    import tempfile
    from pathlib import Path

    import atheris

    check = globals()[f"check_{sys.argv.pop(1)}"]
    for module in (wire, inbox, handshake, noise, encryption, records, signing, strangers):
        for item in list(vars(module).values()):
            for function in vars(item).values() if isinstance(item, type) else [item]:
                if getattr(function, "__module__", None) == module.__name__ and hasattr(function, "__code__"):
                    atheris.instrument_func(function)
    seeds = [wire.with_table(b"head", [2, 1], (), [b"ab", b"c"])]
    seeds += [wire.with_table(b"head", [2, 1], (), [Stripe(0, 0, 1).pack()]) + b"abc\1"]
    seeds += [wire.with_table(b"head", [1 << 18, 1], [1 << 20, 1 << 21]), json.dumps(vars(RECORD)).encode()]
    seeds.append(json.dumps(HELLO).encode())
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], atheris.instrument_func(check))
        atheris.Fuzz()
