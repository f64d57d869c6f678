"""A connection for large frames, whose other end reads only when the test says so."""

import signal
import socket
import threading
import time

import pytest
from fuzz_parsers import encrypted
from hypothesis import given, settings
from hypothesis import strategies as st
from support import echo

from farcall.backends.base import SendError, Settings
from farcall.backends.datapath import headroom
from farcall.backends.datapath.buffers import BufferPool, NoMemoryError
from farcall.backends.datapath.bulk_connection import BulkConnection, BulkSender
from farcall.backends.datapath.stripes import Assembler, Stripe
from farcall.backends.interrupts import Deferred
from farcall.backends.net.errors import ProtocolError
from farcall.backends.net.poller import Poller

SIZE = 20 << 20


class Pair:
    def __init__(self, wrap, stripes):
        self.poller = Poller()
        self.arrived = []
        self.sender = BulkSender(BufferPool())
        self.assembler = Assembler(BufferPool().take)
        self.ends = []
        for _ in range(stripes):
            for sock in socket.socketpair():
                sock.setblocking(False)
                self.ends.append(self.new_connection())
                self.ends[-1].attach(wrap(sock))

    def new_connection(self):
        return BulkConnection("bulk", Settings(), self.poller, self.assembler, self._deliver, pytest.fail)

    def _deliver(self, frame):
        self.arrived.append((frame[0], [set(bytes(part[::4099])) for part in frame[1]]))

    def send_and_overwrite(self, head, deadline=None):
        parts = [memoryview(bytearray(b"\1" * size)) for size in (SIZE, 0, 5000)]
        try:
            self.sender.send(self.ends[::2], head, parts, deadline)
        finally:
            for part in parts:
                part[:] = b"\2" * len(part)

    def heads_of_whole_frames(self):
        self.send_and_overwrite(b"last")
        while any(end.backlog() for end in self.ends) or self.assembler._by_frame or b"last" not in dict(self.arrived):
            self.poller.handle(self.poller.wait())
        assert [parts for _, parts in self.arrived] == [[{1}, set(), {1}]] * len(self.arrived)
        return sorted(head for head, _ in self.arrived if head != b"last")


@pytest.fixture(
    params=[(echo, 1), (encrypted, 1), (echo, 4), (encrypted, 3)], ids=lambda each: f"{each[0].__name__}{each[1]}"
)
def pair(request):
    made = Pair(*request.param)
    yield made
    for each in (*made.ends, made.poller):
        each.close()


def test_what_the_socket_has_not_taken_is_copied_aside(pair):
    pair.send_and_overwrite(b"begun")
    pair.send_and_overwrite(b"queued")
    assert pair.heads_of_whole_frames() == [b"begun", b"queued"]


def test_a_frame_that_misses_its_deadline_never_arrives(pair):
    for head in (b"begun", b"queued"):
        with pytest.raises(SendError, match="in time"):
            pair.send_and_overwrite(head, time.monotonic() + 0.01)
    assert pair.heads_of_whole_frames() == []


def test_a_signal_ends_the_wait_for_the_socket_and_the_frame_still_arrives(pair):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer = threading.Timer(0.01, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    with pytest.raises(KeyboardInterrupt), Deferred():
        timer.start()
        pair.send_and_overwrite(b"interrupted", time.monotonic() + 1000)
    timer.join()
    signal.signal(signal.SIGUSR1, before)
    assert pair.heads_of_whole_frames() == [b"interrupted"]


def test_a_frame_that_cannot_be_copied_aside_never_arrives(pair, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(NoMemoryError, match=r"20\.0 MiB"):
        patch.setattr(headroom, "available_bytes", lambda: 0)
        pair.send_and_overwrite(b"too large")
    assert pair.heads_of_whole_frames() == []


def test_a_connection_that_is_not_open_takes_no_stripe(pair):
    pair.sender.send([pair.new_connection(), *pair.ends[::2]], b"first", [memoryview(bytearray(1000))], None)
    while not pair.arrived:
        pair.poller.handle(pair.poller.wait())
    assert pair.arrived == [(b"first", [{0}])]


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.binary(max_size=9), max_size=6), st.integers(1, 5))
def test_the_stripes_of_a_frame_hold_each_byte_once_and_in_order(parts, count):
    views = list(map(memoryview, parts))
    pieces = [piece for index in range(count) for piece in Stripe(0, index, count).of(views)]
    assert b"".join(pieces) == b"".join(parts)
    assert all(pieces)


@pytest.mark.parametrize(("stripe", "sizes"), [(Stripe(0, 0, 2), [8]), (Stripe(0, 1, 3), [8]), (Stripe(0, 1, 2), [9])])
def test_a_stripe_that_does_not_fit_its_frame_is_refused(stripe, sizes):
    assembler = Assembler(BufferPool().take)
    assembler.begin(Stripe(0, 0, 2), [8])
    with pytest.raises(ProtocolError, match="do not fit"):
        assembler.begin(stripe, sizes)
