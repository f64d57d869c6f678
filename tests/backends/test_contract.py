"""The suite that every backend passes on every route. Each end is a process, since TensorPipe allows one in each."""

import collections
import hashlib
import multiprocessing
import os
import queue
import random
import resource
import select
import socket
import threading
import time

import pytest
from support import PATIENCE, cap_memory, memory_kept_by

from farcall.backends import direct, routing
from farcall.backends.base import Identity, Settings
from farcall.backends.datapath import arena
from farcall.backends.direct import DirectBackend
from farcall.backends.net import network
from farcall.backends.routing import CARRIED, INLINE, SHARED, STREAMED
from farcall.backends.tensorpipe.choice import Choice
from farcall.backends.testing.faulty import Faults, FaultyBackend
from farcall.backends.testing.memory import Hub, MemoryBackend

HUB = Hub()


def without_linux(**settings):
    network.has_local_sockets = lambda: False
    arena.available = lambda: False
    del select.epoll, socket.TCP_USER_TIMEOUT, socket.TCP_KEEPIDLE
    return DirectBackend(Settings(**settings))


def with_no_memory_to_share():
    reserve = os.posix_fallocate

    def refuse(fd, offset, size):
        if offset:
            raise OSError(28, "No space left on device")
        reserve(fd, offset, size)

    os.posix_fallocate = refuse
    return DirectBackend(Settings())


def in_a_sandbox():
    arena.can_make_private = lambda: False
    return DirectBackend(Settings())


def faulty(**faults):
    return FaultyBackend(DirectBackend(Settings()), Faults(**faults), lambda head: ([head[10:].decode()], None))


# How to make it, and the routes that its frames must have taken by the end.
BACKENDS = {
    "memory": (lambda: MemoryBackend(HUB), set()),
    "one host": (lambda: DirectBackend(Settings()), {INLINE, SHARED}),
    "default": (lambda: DirectBackend(Settings(), Choice.of(False, ["uv"], ["basic"])), {INLINE, SHARED}),
    "encrypted TCP": (without_linux, {INLINE, STREAMED}),
    "plain TCP": (lambda: without_linux(trusts_network=True), {INLINE, STREAMED}),
    "shared memory full": (with_no_memory_to_share, {INLINE, STREAMED}),
    "sandbox": (in_a_sandbox, {INLINE, SHARED}),
    "carrier": (lambda: DirectBackend(Settings(), Choice.of(True, None, None)), {CARRIED}),
    "carrier on sockets": (lambda: DirectBackend(Settings(), Choice.of(True, ["uv"], ["basic"])), {CARRIED}),
    "faulty": (lambda: faulty(reorder=["random"]), {INLINE, SHARED}),
}


class End:
    """Echoes requests, which start with Q, except `Qhold`. Everything else goes to `inbox`."""

    def __init__(self, kind, uid, pipe):
        self.backend = BACKENDS[kind][0]()
        self.peer = 3 - uid
        self.pipe = pipe
        self.inbox = queue.Queue()
        self.losses = queue.Queue()
        self._stopped = False
        self.backend.start(Identity(uid, f"end{uid}", "job"), self)
        pipe.send(self.backend.contact)
        self.backend.add_peer(self.peer, f"end{self.peer}", pipe.recv(), {})
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def _poll(self):
        while not self._stopped:
            self.backend.poll()

    def on_frame(self, peer, head, parts, route):
        assert peer == self.peer
        if head == b"Qhold":
            return
        if head.startswith(b"Q"):
            self.backend.reply(peer, route, b"R" + head[1:], parts, False)
            scribble_on(parts)
        else:
            self.inbox.put((head, parts))

    def on_no_memory(self, peer, head, size, route):
        self.backend.reply(peer, route, b"R%s%d" % (head[1:], size), (), False)

    def on_lost(self, peer, reason):
        self.losses.put(peer)

    def take(self):
        return self.inbox.get(timeout=PATIENCE)

    def exchange(self, head, parts):
        return self.backend.exchange(self.peer, head, parts, time.monotonic() + PATIENCE) or self.take()

    def meet(self):
        self.pipe.send(None)
        self.pipe.recv()

    def close(self):
        self._stopped = True
        self.backend.wake()
        self._thread.join()
        self.backend.close()


def part(size):
    return memoryview(bytearray(os.urandom(min(size, 4099)) * (size // 4099 + 1))[:size])


def scribble_on(parts):
    for each in parts:
        each[:] = bytes(len(each))


def digest(parts):
    return [hashlib.md5(each).digest() for each in parts]


def parts_of_every_size_arrive_whole(end):
    for sizes in ([], [0], [1], [5000, 0, 3], [40_000], [300_000, 7], [2000] * 700, [32 << 20, 100, 1 << 20]):
        sent = list(map(part, sizes))
        head, parts = end.exchange(b"Qx", sent)
        assert head == b"Rx"
        assert digest(parts) == digest(sent)


def received_parts_are_the_receivers_own(end):
    for size in (100, 100_000, 32 << 20):
        sent = [part(size) for _ in range(2)]
        kept = [end.exchange(b"Qx", [each])[1][0] for each in sent]
        kept[0][:4] = b"mine"
        for _ in range(2):
            end.exchange(b"Qx", [part(size)])
        assert digest(kept[1:]) == digest(sent[1:])
        assert kept[0][:4] == b"mine"
        assert sent[0][:4] != b"mine"


def held_back_requests_arrive_once_and_pass_an_unanswered_one(end):
    end.backend.request(end.peer, b"Qhold", (), True)
    for number in range(500):
        end.backend.request(end.peer, b"Q.%d" % number, (), True)
    end.backend.flush()
    assert sorted(int(end.take()[0][2:]) for _ in range(500)) == list(range(500))
    assert end.exchange(b"Qlast", ())[0] == b"Rlast"
    assert end.inbox.empty()


def large_frames_cross_without_deadlock(end):
    sent = part(48 << 20)
    end.meet()
    for _ in range(2):
        end.backend.request(end.peer, b"Qx", [sent], False)
    assert [digest(end.take()[1]) for _ in range(2)] == [digest([sent])] * 2


def what_was_sent_is_what_arrives_and_stays(end):
    rng = random.Random(end.peer)
    expected = []
    kept = []
    edges = [1, 2048, routing.SHARED_FROM, routing.STREAMED_FROM, 256 << 10, 4 << 20]
    for _ in range(25):
        for _ in range(rng.randrange(1, 4)):
            head = b"Q.%08drandom" % len(expected)
            sent = [part(rng.choice(edges) + rng.choice((-1, 0, 999))) for _ in range(rng.randrange(1, 5))]
            expected.append(digest(sent))
            if rng.random() < 0.5:
                end.backend.request(end.peer, head, sent, False)
            else:
                reply = end.backend.exchange(end.peer, head, sent, time.monotonic() + PATIENCE)
                if reply is not None:
                    end.inbox.put(reply)
            scribble_on(sent)
        while expected:
            parts = end.take()[1]
            expected.remove(digest(parts))
            chosen = rng.choice(parts)
            kept.append((chosen, digest([chosen])))
        del kept[rng.randrange(len(kept))]
    assert [digest([each]) for each, _ in kept] == [wanted for _, wanted in kept]


def a_kept_part_does_not_keep_its_frame(end):
    for sizes in ([3000] * 5, [3000] * 100, [1 << 20, 3000, 300_000]):
        for each in end.exchange(b"Qx", list(map(part, sizes)))[1]:
            assert memory_kept_by(each) <= 2 * len(each) + 4096


def a_frame_that_does_not_fit_costs_only_itself(end):
    if isinstance(end.backend, MemoryBackend):  # Its ends share one process.
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    size = 150 << 20
    if end.peer == 1:
        cap_memory(100 << 20)
    end.meet()
    if end.peer == 2:
        assert end.exchange(b"Qtoo large ", [memoryview(bytearray(size))])[0] == b"Rtoo large %d" % size
        sent = [part(300_000)]
        assert digest(end.exchange(b"Qx", sent)[1]) == digest(sent)
    end.meet()
    resource.setrlimit(resource.RLIMIT_AS, limits)


def posts_arrive(end):
    end.backend.post(end.peer, b"posted")
    assert end.take()[0] == b"posted"


SCENARIOS = [
    a_frame_that_does_not_fit_costs_only_itself,  # First, while no pool has a buffer that would fit.
    parts_of_every_size_arrive_whole,
    received_parts_are_the_receivers_own,
    held_back_requests_arrive_once_and_pass_an_unanswered_one,
    large_frames_cross_without_deadlock,
    what_was_sent_is_what_arrives_and_stays,
    a_kept_part_does_not_keep_its_frame,
    posts_arrive,
]


def count_routes():
    counts = collections.Counter()

    def pick(parts, carried_from, can_share):
        route = routing.pick(parts, carried_from, can_share)
        counts[route] += 1
        counts[SHARED] -= not can_share and counts[SHARED] > 0  # It was picked, and had no room.
        return route

    direct.pick = pick
    return counts


def play(kind, uid, pipe):
    """Both ends play every scenario at once. Then the second closes, and the first must hear of it."""
    end = End(kind, uid, pipe)
    played = []
    end.exchange(b"Qx", ())  # Shared memory is offered with the first connection.
    end.meet()
    routes = count_routes() if BACKENDS[kind][1] else {}
    for scenario in SCENARIOS:
        scenario(end)
        played.append(scenario.__name__)
        end.meet()
    if uid == 1:
        assert end.losses.get(timeout=PATIENCE) == 2
        end.backend.request(2, b"Qx", [part(10)], False)  # Dropped, without an error.
    end.close()
    return played, {route for route, count in routes.items() if count}


def play_both_in_one_process(kind):
    ours, theirs = multiprocessing.Pipe()
    results = []
    other = threading.Thread(target=lambda: results.append(play(kind, 2, theirs)))
    other.start()
    results.append(play(kind, 1, ours))
    other.join()
    return results


@pytest.mark.parametrize("kind", BACKENDS)
def test_backend(kind, processes):
    if kind == "memory":
        results = play_both_in_one_process(kind)
    else:
        ours, theirs = multiprocessing.Pipe()
        with ours, theirs:
            results = processes.run(play, (kind, 1, ours), (kind, 2, theirs))
    assert results == [([scenario.__name__ for scenario in SCENARIOS], BACKENDS[kind][1])] * 2
