"""The record layer, on sockets whose every byte the test controls."""

import contextlib
import random
import socket
from unittest import mock

import pytest
from fuzz_parsers import READERS, Wire, check_encryption, encrypted, read_all, records_of
from hypothesis import given, settings
from hypothesis import strategies as st

from farcall.backends.datapath import encryption

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
messages = st.lists(st.binary(min_size=1, max_size=40), min_size=2, max_size=5)


@quick
@given(messages, st.integers(1, 80), st.sampled_from(READERS))
def test_bytes_survive_any_chunking(sent, chunk, reader):
    assert read_all(b"".join(records_of(sent)), chunk, reader) == (b"".join(sent), "closed")


@pytest.mark.parametrize("reader", READERS)
def test_long_data_survives_a_socket_that_takes_it_in_pieces(reader):
    rng = random.Random(0)
    sizes = [1, 0, 20_000, 3 * encryption.MAX_RECORD_BYTES + 1, 5, 300_000]
    buffers = [memoryview(rng.randbytes(size)) for size in sizes]
    expected = b"".join(buffers)
    wire = Wire(chunk=70_001)
    sender = encrypted(wire)
    while buffers:
        with contextlib.suppress(BlockingIOError):
            count = sender.sendmsg(buffers)
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if buffers:
                buffers[0] = buffers[0][count:]
    assert expected[30_000:30_016] not in wire.data
    assert read_all(wire.data, 70_001, reader) == (expected, "closed")


@pytest.mark.parametrize("reader", READERS)
def test_every_changed_byte_fails_at_once(reader):
    [record] = records_of([b"a private record"])
    for place in range(len(record)):
        changed = bytearray(record)
        changed[place] ^= 1
        assert read_all(changed, 100, reader) == (b"", "failed")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("order", "arrives"), [([1, 2], b""), ([0, 2], b"a"), ([0, 0, 1], b"a"), ([0, 2, 1], b"a")])
def test_a_dropped_repeated_or_reordered_record_fails(reader, order, arrives):
    records = records_of([b"a", b"b", b"c"])
    assert read_all(b"".join(records[each] for each in order), 1, reader) == (arrives, "failed")


@quick
@given(st.binary(min_size=3, max_size=20))
def test_damage_never_arrives_as_data(edit):
    check_encryption(edit)


@pytest.fixture
def pair():
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    with ends[0], ends[1]:
        yield [encrypted(end) for end in ends]


@pytest.mark.parametrize("chunk", [1, 30])
def test_short_records_survive_a_socket_that_takes_them_in_pieces(chunk):
    messages = [bytes([number]) * (1 + number % 20) for number in range(256)]
    wire = Wire(chunk=chunk)
    sender = encrypted(wire)
    unsent = list(messages)
    while unsent:
        with contextlib.suppress(BlockingIOError):
            assert sender.send(unsent[0]) == len(unsent[0])
            del unsent[0]
    assert wire.data == b"".join(records_of(messages))


@pytest.mark.parametrize("reader", READERS)
def test_every_read_after_a_damaged_record_fails(reader):
    first, second = records_of([b"a", b"b"])
    sock = encrypted(Wire(second + first))
    argument = 100 if reader == "recv" else [memoryview(bytearray(1))]
    failures = 0
    while failures < 3:
        with pytest.raises(OSError, match=r"^$|changed, lost or repeated") as raised:
            getattr(sock, reader)(argument)
        failures += raised.type is not BlockingIOError


def test_a_read_gives_up_only_when_the_socket_is_empty(pair):
    """A connection whose peer is gone stops reading at the first BlockingIOError."""
    sender, receiver = pair
    assert sender.send(bytes(100_000)) == 100_000
    assert receiver.recv(1000) == bytes(100_000)


def test_a_record_waits_while_there_is_no_memory_for_it(pair, monkeypatch):
    sender, receiver = pair
    target = memoryview(bytearray(4))
    sender.send(b"data")
    with monkeypatch.context() as patch, pytest.raises(BlockingIOError):
        encryption._spare.clear()
        patch.setattr(encryption.np, "empty", mock.Mock(side_effect=MemoryError))
        receiver.recvmsg_into([target])
    receiver.recvmsg_into([target])
    assert target == b"data"
