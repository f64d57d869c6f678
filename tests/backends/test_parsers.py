"""Seeded property tests of what reads bytes from strangers."""

import dataclasses
import json

import fuzz_parsers
import pytest
from fuzz_parsers import RECORD
from hypothesis import given, settings
from hypothesis import strategies as st

from farcall.backends.datapath import wire
from farcall.backends.datapath.stripes import Stripe
from farcall.backends.net import handshake
from farcall.rpc.protocol import records, strangers

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
frames = st.lists(st.tuples(st.binary(max_size=20), st.lists(st.binary(max_size=30), max_size=4)), max_size=5)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner), max_leaves=4
)


def on_a_connection(sent):
    frames = (
        wire.with_table(head, list(map(len, parts)), (), parts) if parts else wire.bare(head) for head, parts in sent
    )
    return b"".join(frames)


def on_a_stream(sent, ending=wire.WHOLE):
    stripe = [Stripe(0, 0, 1).pack()]
    frames = [wire.with_table(head, list(map(len, parts)), (), stripe) + b"".join(parts) for head, parts in sent]
    return b"".join(frame + ending for frame in frames)


@quick
@given(frames, st.integers(1, 50))
def test_frames_survive_any_chunking(sent, chunk):
    assert fuzz_parsers.parse_frames(on_a_connection(sent), chunk) == sent
    with_parts = [(head, parts) for head, parts in sent if parts]
    assert fuzz_parsers.parse_stream(on_a_stream(with_parts, wire.VOID) + on_a_stream(with_parts), chunk) == with_parts


def test_a_stream_goes_on_after_a_frame_that_does_not_fit():
    sent = [(b"large", [bytes(600_000), b"more"]), (b"small", [b"part"])]
    assert fuzz_parsers.parse_stream(on_a_stream(sent), 100_000) == [(b"large", 600_004), sent[1]]


@quick
@given(frames, st.sampled_from([on_a_connection, on_a_stream]), st.integers(0, 200), st.binary(max_size=8))
def test_damaged_frames_are_refused_or_read_the_same_in_any_chunking(sent, encode, at, junk):
    data = encode(sent)
    fuzz_parsers.check_frames(data[:at] + junk + data[at + len(junk) :])


@pytest.mark.parametrize(
    "lie",
    [
        wire.PREFIX.pack(2**31, 0),
        wire.PREFIX.pack(0, 2**31),
        wire.with_table(b"", [2**60]),
        wire.with_table(b"", [1], [0]),
        wire.with_table(b"", [1], [2**40]),
        wire.with_table(b"", [1, 1 << 18], [1 << 20]),
    ],
)
def test_a_false_length_or_place_is_refused_before_memory_is_touched(lie):
    assert fuzz_parsers.parse_frames(lie, 100) is None
    assert fuzz_parsers.parse_stream(lie, 100) is None


@quick
@given(st.sampled_from(list(vars(RECORD))), values, st.binary(max_size=30))
def test_damaged_records_are_skipped_or_valid(field, value, junk):
    fuzz_parsers.check_records(json.dumps(vars(RECORD) | {field: value}).encode() + b"\n" + junk)


@quick
@given(st.sampled_from(handshake.Hello._fields), values, st.binary(max_size=60))
def test_no_handshake_passes_without_the_key(field, value, junk):
    fuzz_parsers.check_handshake(junk)
    fuzz_parsers.check_handshake(json.dumps(fuzz_parsers.HELLO._replace(**{field: value})).encode())


def test_a_record_is_signed_without_storing_the_key():
    line = records.to_line(RECORD, b"hunter2")
    assert b"hunter2" not in line
    assert records.from_line(line, b"hunter2") == RECORD
    assert isinstance(records.from_line(line.replace(b"127.0.0.1", b"127.0.0.2"), b"hunter2"), strangers.Stranger)


def test_another_protocol_version_fails_the_start():
    log = records.to_line(dataclasses.replace(RECORD, version=99), b"")
    found = list(records.Roster.replay(log, records.parser(b"")).strangers.values())
    assert "Install the same farcall" in str(strangers.mismatch("me", False, found))
