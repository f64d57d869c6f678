"""The compiled mailbox alone: two ends in one process."""

import contextlib
import mmap
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, eventually

from farcall.backends.datapath import arena, compiled, wire
from farcall.backends.net.errors import ProtocolError

pytestmark = pytest.mark.compiled


@pytest.fixture
def memory():
    return [mmap.mmap(-1, compiled.extension.MAILBOX_BYTES) for _ in range(2)]


@pytest.fixture
def ends(memory):
    caller, callee = (compiled.extension.Mailbox(*order) for order in (memory, memory[::-1]))
    callee.open()
    return caller, callee


def frame(tag, size=0):
    return wire.bare(b"..%8d" % tag + bytes(size))


@contextlib.contextmanager
def round_trip(caller, callee, tag, spin=0.0):
    """Yields the list that gets the reply, once the request has arrived."""
    unread = []

    def wait():
        reply, _ = caller.round_trip(frame(tag), spin, 1.0, time.monotonic() + PATIENCE, ())
        if reply is not None:
            unread.append(reply)

    thread = threading.Thread(target=wait)
    thread.start()
    eventually(callee.take)
    yield unread
    thread.join(PATIENCE / 2)
    assert not thread.is_alive()


def test_it_fits_its_place_in_the_arena():
    assert compiled.extension.MAILBOX_BYTES <= arena.MAILBOX.stop - arena.MAILBOX.start


def test_frames_arrive_whole_and_in_order_as_the_ring_wraps(ends):
    caller, callee = ends
    rng = random.Random(0)
    for _ in range(50):
        sent = []
        while True:
            head = rng.randbytes(rng.choice((0, 1, 77, 30_000)))
            if not caller.post(wire.bare(head)):
                break
            sent.append((head, b""))
        assert sent
        assert callee.take() == sent


def test_a_ring_takes_nothing_unless_it_is_open(ends):
    caller, callee = ends
    assert not callee.post(frame(1))
    caller.is_diverted = True
    assert not caller.post(frame(1))
    caller.is_diverted = False
    assert caller.post(frame(2))
    assert callee.shut()
    assert not caller.post(frame(3))
    assert len(callee.take()) == 1
    assert not callee.shut()


@pytest.mark.parametrize("spin", [0.0, PATIENCE])
def test_each_reply_finds_the_thread_that_waits_for_it(ends, spin):
    callee = ends[1]
    with round_trip(*ends, 1, spin) as first, round_trip(*ends, 2, spin) as second:
        assert not callee.answer(frame(3))
        assert callee.answer(frame(2, 5))
        assert callee.answer(frame(1, 9))
        assert not callee.answer(frame(1))
    assert first == [(frame(1, 9)[8:], b"")]
    assert second == [(frame(2, 5)[8:], b"")]


def test_a_wait_also_ends_for_a_reply_that_goes_another_way_and_on_closing(ends):
    caller, callee = ends
    for end_it in (lambda: callee.answer(frame(1, 50_000)), lambda: callee.turn_away(frame(1)), caller.close):
        with round_trip(*ends, 1) as unread:
            assert not end_it()
        assert not unread


def test_a_reply_after_the_deadline_is_not_taken(ends):
    caller, callee = ends
    assert caller.round_trip(frame(1), 0.0, 1.0, time.monotonic() + 0.001, ()) == (None, False)
    assert not callee.answer(frame(1))


def test_a_thread_with_a_signal_pending_does_not_sleep(ends):
    assert ends[0].round_trip(frame(1), 0.0, 1.0, time.monotonic() + 1000, [signal.SIGINT]) == (None, False)


def test_an_idle_wait_leaves_a_reply_with_parts_to_the_polling_thread(ends):
    caller, callee = ends
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(caller.poll_for_reply, frame(1), PATIENCE, PATIENCE, bytearray(1))
        eventually(lambda: callee.answer(wire.with_table(frame(1)[8:], [1], (), [b"x"])) or polling.done())
    reply, _ = polling.result()
    assert reply is None


def test_a_sender_that_is_killed_in_mid_write_leaves_only_whole_frames(memory):
    callee = compiled.extension.Mailbox(*memory[::-1])
    callee.open()
    for _ in range(10):
        child = os.fork()
        if not child:
            caller = compiled.extension.Mailbox(*memory)
            frames = [wire.bare(bytes([n]) * 30_001) for n in range(7)]
            while True:
                for each in frames:
                    caller.post(each)
        try:
            taken = eventually(callee.take) + callee.take()
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        assert all(head == head[:1] * 30_001 for head, _ in taken + callee.take())


def test_a_reply_counts_only_once_it_is_committed(ends, memory):
    """As after a death in mid-write: all of the reply is there, and the reply slot's state has not changed."""
    caller, callee = ends
    slot = 256 + (128 << 10)
    with round_trip(*ends, 1) as unread:
        memory[1][slot + 4 : slot + 8] = len(frame(1)).to_bytes(4, "little")
        memory[1][slot + 24 : slot + 24 + len(frame(1))] = frame(1)
        assert memory[1][slot + 8 : slot + 16] == frame(1)[10:]
        caller.close()
    assert not unread
    assert not callee.take()


@pytest.mark.parametrize("written", [3, 9, 1 << 20, (1 << 62) - 1])
def test_what_is_malformed_is_refused(ends, memory, written):
    memory[0][:] = b"\xff" * len(memory[0])
    memory[0][:8] = (2 * written + 1).to_bytes(8, "little")
    with pytest.raises(ProtocolError, match="no whole frame"):
        ends[1].take()


@pytest.mark.parametrize(("start", "size"), [(-1, 1), (8, 1), (0, 9), (1 << 62, 1 << 62), (1 << 70, 1), (4, -1)])
def test_copies_stay_inside_their_memory(start, size):
    with pytest.raises(ValueError, match="outside"):
        compiled.extension.gather(bytearray(8), [start], [size])
    if 0 <= size < 100:
        with pytest.raises(ValueError, match="outside"):
            compiled.extension.scatter(bytearray(8), [start], [bytes(size)], False)


@pytest.mark.parametrize("is_long", [False, True])
def test_parts_of_any_size_and_alignment_are_copied_in_and_out(is_long):
    rng = random.Random(0)
    memory = mmap.mmap(-1, 16 << 20)
    for _ in range(20):
        parts = [rng.randbytes(rng.choice((0, 16, 4096, 512 << 10, 1100 << 10)) + rng.randrange(3)) for _ in range(8)]
        starts = [(number << 21) + rng.choice((0, 1, 32)) for number in range(8)]
        compiled.extension.scatter(memory, starts, parts, is_long)
        assert list(map(bytes, compiled.extension.gather(memory, starts, map(len, parts)))) == parts
    compiled.extension.free_spare()
