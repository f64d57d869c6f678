"""When a call may start, and on which thread."""

import importlib
import os
import signal
import sqlite3
import sys
import threading
import time

import pytest
import torch
from support import echo, eventually, set_event, shift_clock, suspend, until_started, wait_event

from farcall import rpc
from farcall.rpc import timing

runs = []


def note(*_):
    runs.append(1)


def count_runs():
    return len(runs)


def misjudge_the_callers_clock(seconds):
    rpc.api._get_current_rpc_agent().membership.find(0).clock_offset += seconds


@pytest.mark.farcall(faults={"messages_to_delay": {"CANCEL": 0.5}})
@pytest.mark.parametrize("disturb", [int, shift_clock, misjudge_the_callers_clock])
def test_a_call_that_timed_out_in_a_socket_does_not_start(farcall_job, disturb):
    rpc.rpc_sync(1, disturb, (1000,))
    assert [rpc.rpc_sync(1, echo, (1,), timeout=10) for _ in range(100)] == [1] * 100  # A wrong clock fails no call.
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        late = [rpc.rpc_async(1, note, (torch.zeros(size),), timeout=0.3) for size in (1, 256, 100_000) * 50]
        made = rpc.remote(1, note, timeout=0.3)
        on_time = rpc.rpc_async(1, echo, (2,))
        with pytest.raises(rpc.RpcTimeoutError):
            rpc.rpc_sync(1, note, timeout=0.3)
        eventually(lambda: all(each.done() for each in (*late, made._get_future())))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert on_time.wait() == 2
    assert eventually(lambda: not rpc.api._get_current_rpc_agent().call_table.by_id)
    assert rpc.rpc_sync(1, count_runs) == 0


def work(_):
    time.sleep(0.005)


@pytest.mark.farcall(window_bytes=4 << 20)
def test_a_large_call_is_not_starved_by_smaller_ones(farcall_job):
    stop = threading.Event()

    def stream():
        while not stop.is_set():
            rpc.rpc_sync(1, work, (torch.ones(1 << 15),))
            set_event("streaming")

    threads = [threading.Thread(target=stream) for _ in range(8)]
    for thread in threads:
        thread.start()
    try:
        wait_event("streaming")
        assert rpc.rpc_sync(1, len, (torch.ones(2 << 20),), timeout=10) == 2 << 20
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def add_to(ref, number, pause=0):
    value = ref.to_here()
    time.sleep(pause)  # So that for a while no thread waits for the value and none has finished.
    return value + number


def load_slowly():
    time.sleep(1.5)  # Longer than threads may be stuck before calls are refused.
    return 1


@pytest.mark.farcall(max_threads=8, num_worker_threads=8)
@pytest.mark.parametrize("owner", [0, 1])
def test_calls_that_wait_for_a_slow_value_queue_up(farcall_job, owner):
    ref = rpc.remote(owner, load_slowly)
    assert rpc.wait_all([rpc.rpc_async(1, add_to, (ref, n, 0.05)) for n in range(50)]) == list(range(1, 51))


@pytest.mark.farcall(max_threads=16, num_worker_threads=2, faults={"messages_to_delay": {"PYTHON_REMOTE_CALL": 0.2}})
def test_a_value_is_made_though_its_waiters_overtook_it(farcall_job):
    ref = rpc.remote(1, int, (1,))
    assert rpc.wait_all([rpc.rpc_async(1, add_to, (ref, number)) for number in range(50)]) == list(range(1, 51))


class Journal:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")

    def read(self, pause):
        time.sleep(pause)
        return self.db.execute("select 1").fetchone()[0]

    @rpc.batched(100, 0.01)
    def read_many(self, pauses):
        return list(map(self.read, pauses))

    def wait_for_a_callback(self):
        done = threading.Event()
        rpc.rpc_async(0, echo).then(lambda _: done.set())
        return done.wait(0.9) and self.read(0)


@pytest.mark.farcall(num_worker_threads=1)
def test_one_worker_thread_suits_sqlite(farcall_job):
    journal = rpc.remote(1, Journal)
    assert [journal.rpc_sync().read(pause) for pause in (0, 0.03) * 3] == [1] * 6
    futures = [journal.rpc_async().read(0.03) for _ in range(4)] + [journal.rpc_async().read_many(0)]
    assert rpc.wait_all(futures) == [1] * 5
    assert journal.rpc_sync().wait_for_a_callback() == 1
    assert journal.rpc_sync().read(0) == 1


def count_slowly(seconds):
    seen = len(runs)
    time.sleep(seconds)
    runs[:] = [1] * (seen + 1)


def count_around_a_call():
    count_slowly(0.03)
    rpc.rpc_sync(0, time.sleep, (0.05,))
    count_slowly(0.03)


@pytest.mark.farcall(num_worker_threads=1)
def test_one_worker_thread_serves_as_a_lock(farcall_job):
    calls = [rpc.rpc_async(1, count_around_a_call) for _ in range(4)]
    calls += [rpc.rpc_async(1, count_slowly, (seconds,)) for seconds in (1.2 * timing.LONG_STALL, 0.05, 0.05)]
    rpc.wait_all(calls)
    assert rpc.rpc_sync(1, count_runs) == 11


SLOW_MODULE = """
from farcall import rpc
from support import wait_event
ROWS = {}
def look(): return ROWS.get("key")
if rpc.get_rank() == 1:
    wait_event("import")
ROWS["key"] = 42
"""


def add_path(path):
    sys.path.append(path)


def has_heard_of_a_timeout():
    return bool(rpc.api._get_current_rpc_agent().membership.find(0).withdrawn)


@pytest.mark.farcall_ranks(2)
def test_a_function_is_not_taken_from_a_module_that_is_being_imported(tmp_path):
    if rpc.get_rank() == 0:
        (tmp_path / "slow_module.py").write_text(SLOW_MODULE)
        for rank in (0, 1):
            rpc.rpc_sync(rank, add_path, (str(tmp_path),))
        look = importlib.import_module("slow_module").look
        futures = [rpc.rpc_async(1, look)]
        until_started(1, "import")
        futures += [rpc.rpc_async(1, look), rpc.rpc_async(1, lambda function: function(), (look,))]
        with pytest.raises(rpc.RpcTimeoutError):
            rpc.rpc_sync(1, note, (look,), timeout=0.1)
        eventually(lambda: rpc.rpc_sync(1, has_heard_of_a_timeout))
        rpc.rpc_sync(1, set_event, ("import",))
        assert rpc.wait_all(futures) == [42] * 3
        eventually(lambda: not rpc.api._get_current_rpc_agent().call_table.by_id)
        assert rpc.rpc_sync(1, count_runs) == 0


@pytest.mark.farcall_ranks(2)
def test_polling_a_future_lets_its_reply_in():
    if rpc.get_rank() == 0:
        sys.setswitchinterval(1000)  # So no other thread runs unless this one lets go of the GIL.
        future = rpc.rpc_async(1, time.sleep, (0.05,))
        while not future.done():
            pass
        assert future.value() is None
