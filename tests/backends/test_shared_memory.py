"""An arena's two ends, in one process."""

import contextlib
import os
import sys
import threading

import numpy as np
import pytest
from support import PATIENCE, at_every_point, ctrl_c

from farcall.backends import forks, timing
from farcall.backends.base import Settings
from farcall.backends.datapath import headroom, wire
from farcall.backends.datapath import inbox as inbox_module
from farcall.backends.datapath import outbox as outbox_module
from farcall.backends.datapath.buffers import BufferPool
from farcall.backends.datapath.inbox import ArenaInbox
from farcall.backends.datapath.outbox import ArenaOutbox, Budget, NoRoomError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
MIB = 1 << 20


class Arena:
    def __init__(self):
        self.outbox = ArenaOutbox(Budget())
        with pytest.raises(NoRoomError):  # Until the receiver shows that it has mapped the arena.
            self.send(MIB)
        self.inbox = ArenaInbox(self.outbox.fd, BufferPool())

    def send(self, *sizes, byte=1):
        frame = self.outbox.frame_of(b"", [memoryview(bytes([byte]) * size) for size in sizes])
        table = wire.read_table(frame[wire.PREFIX_BYTES :], Settings())
        return self.inbox.take(table.sizes, table.blocks)

    def resident(self):
        return os.fstat(self.outbox.fd).st_blocks * 512 // MIB

    def lent(self):
        return self.outbox._memory[1:16384].tobytes().count(1)


@pytest.fixture
def arena():
    made = Arena()
    yield made
    made.inbox.close()
    made.outbox.close()
    vars(made).clear()  # pytest keeps the fixture, and so would keep the mappings.


def test_blocks_are_reused_and_freed_when_idle(arena, monkeypatch):
    assert all(arena.send(MIB) for _ in range(10))
    assert arena.resident() == 1
    held = [arena.send(MIB)[0] for _ in range(3)]
    monkeypatch.setattr(timing, "IDLE_MEMORY", 0)
    del held[1:]
    assert arena.resident() == 3
    assert arena.outbox.trim()
    assert arena.resident() == 1
    assert held[0] == b"\1" * MIB
    assert os.fstat(arena.outbox.fd).st_mode & 0o777 == 0o600


def test_small_parts_keep_no_shared_memory(arena):
    kept = [arena.send(MIB, 30_000, 4096)[1:] for _ in range(50)]
    assert arena.lent() == 0
    assert arena.resident() == 1
    assert kept[0][1] == b"\1" * 4096


def test_kept_parts_never_fill_the_arena(arena, monkeypatch):
    monkeypatch.setattr(outbox_module, "PROCESS_BYTES", 4 * MIB)
    kept = [arena.send(MIB, byte=number)[0] for number in range(20)]
    assert arena.lent() == 3
    assert arena.resident() == 4
    assert [set(each[::4099]) for each in kept] == [{number} for number in range(20)]
    with pytest.raises(NoRoomError):
        arena.send(MIB, MIB)
    assert arena.lent() == 3


def test_an_arrival_without_memory_gives_every_block_back(arena, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(BufferPool, "gather", no_memory)
    with pytest.raises(MemoryError):
        arena.send(MIB, 5, MIB)
    assert arena.lent() == 0


def test_a_sender_that_has_left_costs_only_the_kept_parts(arena):
    held = [arena.send(MIB, byte=number)[0] for number in range(3)][1]
    held[0] = 9
    arena.inbox.close()
    assert arena.resident() == 0
    assert held == b"\x09" + b"\1" * (MIB - 1)
    assert arena.inbox.take([5], [1 << 20]) is None


def in_a_child(check, meanwhile):
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        os._exit(not (os.read(read_end, 1) and check()))
    meanwhile()
    os.write(write_end, b"!")
    os.close(read_end)
    os.close(write_end)
    return os.waitpid(pid, 0)[1] == 0


def test_after_a_fork_neither_process_nor_the_sender_changes_the_others_part(arena):
    held = [arena.send(MIB)[0] for _ in range(2)]

    def in_the_parent():
        assert arena.lent() == 0
        held[0][:4] = b"mine"
        del held[1]
        assert [arena.send(MIB, byte=2)[0][0] for _ in range(3)] == [2] * 3

    def check():
        is_whole = held == [b"\1" * MIB] * 2
        held[0][4:8] = b"kids"
        return is_whole

    assert in_a_child(check, in_the_parent)
    assert held[0] == b"mine" + b"\1" * (MIB - 4)


def run_fork_hooks():
    try:
        forks._before()
    finally:
        sys.setprofile(None)
        forks._after_in_parent()


def test_dropping_a_part_that_was_made_private_does_not_return_its_block_again(arena):
    private = arena.send(MIB)
    run_fork_hooks()
    in_the_same_block = arena.send(MIB, byte=2)
    del private
    arena.send(MIB, byte=3)
    assert in_the_same_block == [b"\2" * MIB]


def test_a_fork_loses_no_write_of_another_thread(arena):
    counters = np.frombuffer(arena.send(32 * MIB, byte=0)[0], np.int64)
    rounds = []
    stop = threading.Event()
    started = threading.Event()

    def count():
        while not stop.is_set():
            rounds.append(np.add(counters, 1, out=counters))
            started.set()

    thread = threading.Thread(target=count)
    thread.start()
    assert started.wait(PATIENCE)
    assert in_a_child(lambda: True, stop.set)
    thread.join()
    assert (counters == len(rounds)).all()


def test_forks_do_not_use_up_the_mappings_that_a_process_may_have(arena, monkeypatch):
    arena.inbox.trim()
    monkeypatch.setattr(inbox_module, "_MOST_PRIVATE_BLOCKS", len(inbox_module._made_private) + 2)
    kept = arena.send(MIB, MIB)
    assert in_a_child(lambda: True, int)
    kept += arena.send(MIB)
    assert arena.lent() == 0


def test_ctrl_c_never_leaves_the_fork_hook_half_done(arena):
    def make_private():
        hook = sys.getprofile()
        sys.setprofile(None)
        held = arena.send(MIB, MIB)
        sys.setprofile(hook)
        with contextlib.suppress(KeyboardInterrupt):
            run_fork_hooks()
        sys.setprofile(None)
        lent.append(arena.lent())
        run_fork_hooks()
        arena.send(MIB, MIB, byte=2)
        assert [each[0] for each in held] == [1, 1]

    lent = []
    assert at_every_point(make_private, ctrl_c) > 10
    assert set(lent) <= {0, 2}


def test_a_part_that_cannot_be_made_private_is_never_reused_or_freed(arena, monkeypatch, caplog):
    (held,) = arena.send(MIB)
    monkeypatch.setattr(inbox_module.arena, "make_private", lambda *_: False)
    arena.inbox.close()
    assert held == b"\1" * MIB
    assert arena.lent() == 1
    assert "not enough memory to copy" in caplog.text


def test_the_headroom_is_checked_for_the_whole_frame(arena, monkeypatch):
    monkeypatch.setattr(headroom, "available_bytes", lambda: 10 * MIB)
    with pytest.raises(NoRoomError):
        arena.send(*[MIB] * 20)


def test_without_atomic_stores_only_x86_shares_memory(monkeypatch):
    monkeypatch.setattr("farcall.backends.datapath.compiled.absence", "it was not built")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert not inbox_module.arena.available.__wrapped__()
