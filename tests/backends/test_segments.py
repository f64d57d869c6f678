"""The board, alone."""

import os

import pytest

from farcall.backends.datapath import segment_pool
from farcall.backends.datapath.buffers import LARGE_PART
from farcall.backends.datapath.segment_reader import SegmentReader

SIZES = [LARGE_PART + 1, 10, 4 * LARGE_PART, 0, 3000]


@pytest.fixture
def reader():
    yield (reader := SegmentReader())
    reader.close()


def post(on, fill):
    sheet = on.take_sheet(SIZES)
    return sheet, sheet.post([memoryview(bytearray([fill + place]) * size) for place, size in enumerate(SIZES)])


def holds(parts, fill):
    return [bytes(part) for part in parts] == [bytes([fill + place]) * size for place, size in enumerate(SIZES)]


def test_a_sheet_is_used_again_only_when_no_process_has_it_mapped(reader):
    first, posting = post(posts := segment_pool.SegmentPool(), 1)
    parts = reader.read(posting)
    parts[0][0] = 9
    assert holds(reader.read(posting), 1)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os._exit(os.read(reading, 1) != b"." or bytes(parts[2]) != bytes([3]) * SIZES[2])
    del parts
    reader.trim()
    posts.retire(first)
    assert post(posts, 2)[0] is not first
    os.write(writing, b".")
    assert os.waitpid(child, 0)[1] == 0
    again, fresh = post(posts, 3)
    assert again is first and holds(reader.read(fresh), 3)
    assert reader.read(posting) is None
    for fd in (reading, writing):
        os.close(fd)


def test_a_part_that_is_kept_keeps_only_itself(reader):
    sheet, posting = post(posts := segment_pool.SegmentPool(), 1)
    kept = reader.read(posting)[0]
    posts.retire(sheet)
    reader.trim()
    assert posts.trim(spare=0)
    assert os.stat(posting.path).st_blocks * 512 < 1.1 * LARGE_PART and bytes(kept) == b"\1" * SIZES[0]
    del kept
    reader.trim()
    assert not posts.trim(spare=0)


def test_a_mapping_that_was_written_shows_the_next_posting_all_the_same(reader):
    posts, sheets = segment_pool.SegmentPool(), set()
    for fill in range(1, 7):
        sheet, posting = post(posts, fill)
        parts = reader.read(posting)
        assert holds(parts, fill)
        if fill % 3:
            parts[2][-fill] = 0
        del parts
        posts.retire(sheet)
        sheets.add(sheet)
    assert len(sheets) == len(reader._views) == 2


@pytest.mark.parametrize("change", [{"name": "farcall-other"}, {"path": "/proc/0/fd/3"}, {"stamp": bytes(range(16))}])
def test_a_posting_that_is_not_there_is_not_read(reader, change):
    _sheet, posting = post(segment_pool.SegmentPool(), 1)
    assert reader.read(posting._replace(**change)) is None
