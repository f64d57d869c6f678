"""Shared segments, without a job."""

import math
import os

import pytest

from farcall.backends.datapath import segment_pool
from farcall.backends.datapath.buffers import LARGE_PART
from farcall.backends.datapath.segment_reader import SegmentReader

SIZES = [LARGE_PART + 1, 10, 4 * LARGE_PART, 0, 3000]


@pytest.fixture
def reader():
    reader = SegmentReader()
    yield reader
    reader.close()


@pytest.fixture(params=["own files", "one file"])
def pool(request, monkeypatch):
    if request.param == "one file":
        monkeypatch.setattr(segment_pool, "MAX_FILES", 1)
    pool = segment_pool.SegmentPool()
    yield pool
    pool.close()


def write(pool, fill):
    segment = pool.take(SIZES)
    return segment, segment.write([memoryview(bytearray([fill + index]) * size) for index, size in enumerate(SIZES)])


def holds(parts, fill):
    return [bytes(part) for part in parts] == [bytes([fill + index]) * size for index, size in enumerate(SIZES)]


def bytes_in_file(location):
    return os.stat(location.path).st_blocks * 512


def test_a_segment_is_used_again_only_when_no_process_has_it_mapped(pool, reader):
    first, location = write(pool, 1)
    parts = reader.read(location)
    parts[0][0] = 9
    assert holds(reader.read(location), 1)
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        os._exit(os.read(reading, 1) != b"." or bytes(parts[2]) != bytes([3]) * SIZES[2])
    del parts
    reader.trim()
    pool.retire(first)
    assert write(pool, 2)[0] is not first
    os.write(writing, b".")
    assert os.waitpid(child, 0)[1] == 0
    again, fresh = write(pool, 3)
    assert again is first
    assert holds(reader.read(fresh), 3)
    assert reader.read(location) is None
    for fd in (reading, writing):
        os.close(fd)


def test_a_part_that_is_kept_keeps_only_itself(pool, reader):
    segment, location = write(pool, 1)
    kept = reader.read(location)[0]
    pool.retire(segment)
    reader.trim()
    assert pool.trim(math.inf)
    assert bytes_in_file(location) < 1.1 * LARGE_PART
    assert bytes(kept) == b"\1" * SIZES[0]
    del kept
    reader.trim()
    assert not pool.trim(math.inf)


def test_a_segment_is_freed_whatever_becomes_of_its_neighbours(pool, reader):
    _before, location_before = write(pool, 1)
    bytes_in_one = bytes_in_file(location_before)
    middle, location = write(pool, 2)
    _after, location_after = write(pool, 3)
    parts_before = reader.read(location_before)
    parts_after = reader.read(location_after)
    bytes_with_it = bytes_in_file(location)
    pool.retire(middle)
    assert not pool.trim(math.inf)
    assert reader.read(location) is None
    assert bytes_in_file(location) == bytes_with_it - bytes_in_one
    assert holds(parts_before, 1)
    assert holds(parts_after, 3)


def test_a_mapping_that_was_written_shows_the_next_value_all_the_same(pool, reader):
    segments = set()
    for fill in range(1, 7):
        segment, location = write(pool, fill)
        parts = reader.read(location)
        assert holds(parts, fill)
        if fill % 3:
            parts[2][-fill] = 0
        del parts
        pool.retire(segment)
        segments.add(segment)
    assert len(segments) == 2
    assert len(reader._views) == 2


@pytest.mark.parametrize(
    "change", [{"file_name": "farcall-other"}, {"path": "/proc/0/fd/3"}, {"stamp": bytes(range(16))}]
)
def test_a_segment_that_is_not_there_is_not_read(pool, reader, change):
    _segment, location = write(pool, 1)
    assert reader.read(location._replace(**change)) is None


def test_values_of_ever_new_sizes_leave_a_bounded_amount_behind(pool, monkeypatch):
    monkeypatch.setattr(segment_pool, "_KEPT_BYTES", 0)
    for count in range(8, 33):
        pool.retire(pool.take([count * LARGE_PART]))
    assert sum(segment.size for segment in pool._retired) <= 3 * 40 * LARGE_PART
