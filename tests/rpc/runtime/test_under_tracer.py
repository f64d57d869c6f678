"""Shared state holds when threads switch at every line, as under a debugger or a coverage tool.

A tracer sees no compiled code, so these tests prove most when they run on the source.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import echo, eventually

from farcall import rpc
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.futures import Future

ROUNDS = 40
THREADS = 4


def switch_at_each_line(frame, event, argument):
    time.sleep(0)
    return switch_at_each_line if frame.f_globals.get("__name__", "").startswith("farcall.") else None


@pytest.fixture
def race():
    """Runs `action(number)` on several traced threads at once, and gives the results."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)

    def race(action):
        ready = threading.Barrier(THREADS)

        def run(number):
            ready.wait()
            sys.settrace(switch_at_each_line)
            try:
                return action(number)
            finally:
                sys.settrace(None)

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))

    yield race
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("attach", ["add_done_callback", "_listen"])
def test_a_future_finishes_once_and_runs_each_callback_once(race, attach):
    for _ in range(ROUNDS):
        future = Future()
        called = []

        def add_and_finish(number, future=future, called=called):
            getattr(future, attach)(lambda *_: called.append(number))
            return future._finish(number, None, None)

        won = race(add_and_finish)
        assert won.count(True) == 1
        assert future.value() == won.index(True)
        assert sorted(called) == list(range(THREADS))


def test_a_slot_is_filled_once_and_calls_each_listener_once(race):
    for _ in range(ROUNDS):
        slot = Slot(("a test", 0))
        seen = []

        def listen_and_fill(number, slot=slot, seen=seen):
            slot.when_filled(lambda: seen.append(slot.value))
            slot.fill(number, None)

        race(listen_and_fill)
        assert seen == [slot.value] * THREADS


def test_each_ticket_of_a_lock_begins_once(race):
    for _ in range(ROUNDS):
        lock = FifoLock()
        begun = []

        def take_and_release(number, lock=lock, begun=begun):
            granted = threading.Event()
            ticket = LockTicket(lock, "a test", False, lambda: begun.append(number) or granted.set(), pytest.fail)
            lock.enter(ticket)
            granted.wait()
            ticket.end()

        race(take_and_release)
        assert sorted(begun) == list(range(THREADS))


@pytest.mark.farcall(window_bytes=4096)
def test_calls_that_race_with_their_timeouts_give_all_room_in_the_window_back(farcall_job, race):
    def call(number):
        futures = [rpc.rpc_async(1, echo, (bytes(1000),), timeout=1e-3 * (1 + each % 8)) for each in range(ROUNDS)]
        futures[number].cancel()
        rpc.wait(futures, count=ROUNDS)

    race(call)
    agent = rpc.api._get_current_rpc_agent()
    [window] = agent.membership.find(1).windows.values()
    assert eventually(lambda: not agent.call_table.by_id)
    assert eventually(lambda: (window._small.used, window._sizes, window.first_in_line()) == (0, {}, []))
