"""A connection for large frames, whose other end reads only when the test says so."""

import signal
import socket
import threading
import time

import pytest
from fuzz_parsers import encrypted
from support import echo

from farcall.backends.base import SendError, Settings
from farcall.backends.datapath import headroom
from farcall.backends.datapath.buffers import BufferPool, NoMemoryError
from farcall.backends.datapath.bulk_connection import BulkConnection
from farcall.backends.interrupts import Deferred
from farcall.backends.net.poller import Poller

SIZE = 20 << 20


class Pair:
    def __init__(self, wrap):
        self.poller = Poller()
        self.arrived = []
        self.ends = [
            BulkConnection(Settings(), self.poller, BufferPool(), self._deliver, pytest.fail) for _ in range(2)
        ]
        for end, sock in zip(self.ends, socket.socketpair(), strict=True):
            sock.setblocking(False)
            end.attach(wrap(sock))

    def _deliver(self, frame):
        self.arrived.append((frame[0], [set(bytes(part[::4099])) for part in frame[1]]))

    def send_and_overwrite(self, head, deadline=None):
        parts = [memoryview(bytearray(b"\1" * size)) for size in (SIZE, 0, 5000)]
        try:
            self.ends[0].send(head, parts, deadline)
        finally:
            for part in parts:
                part[:] = b"\2" * len(part)

    def heads_of_whole_frames(self):
        self.send_and_overwrite(b"last")
        while not self.arrived or self.arrived[-1][0] != b"last":
            self.poller.handle(self.poller.wait())
        assert [parts for _, parts in self.arrived] == [[{1}, set(), {1}]] * len(self.arrived)
        return [head for head, _ in self.arrived[:-1]]


@pytest.fixture(params=[echo, encrypted], ids=["plain", "encrypted"])
def pair(request):
    made = Pair(request.param)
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
