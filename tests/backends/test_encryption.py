"""The record layer, on sockets whose every byte the test controls."""

import contextlib
import random
import socket

import pytest
from fuzz_parsers import READERS, Wire, check_encryption, encrypted, read_all, records_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import at_every_point, ctrl_c

from farcall.backends.net import encryption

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


def test_ctrl_c_at_any_point_neither_loses_nor_repeats_a_byte(pair):
    """As a connection does it: what a call returns is stored in the same step, and whoever comes next goes on."""
    sender, receiver = pair
    counts, received = [], []

    def move_one():
        try:
            counts.extend(map(sender.send, [bytes([len(counts)])]))
            received.extend(map(receiver.recv, [1000]))
        except (KeyboardInterrupt, BlockingIOError):
            with contextlib.suppress(BlockingIOError):
                received.append(receiver.recv(1000))

    assert at_every_point(move_one, ctrl_c) > 10
    assert b"".join(received) == bytes(range(len(counts)))
