"""`start_workers`, and `spawn` with restarts. Each process imports torch, so each test covers several things."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from support import echo, eventually, has_exited, hold_the_gil, run_cell, suspend

from farcall import rpc
from farcall.rpc.supervision import incarnation

starts = []


def record_start():
    starts.append(rpc.rpc_sync("main", slow_call_back, (rpc.get_rank(),)))


def slow_call_back(rank):
    hold_the_gil(1.6 * (not starts))  # Long enough for a wait of another kind to let calls in.
    starts.append(rank)
    return rpc.rpc_sync(rank, echo)


def count_starts():
    return len(starts)


def start_subprocess():
    fork = os.fork()
    if fork == 0:
        signal.pause()
    return os.getpid(), fork, subprocess.Popen(["sleep", "1000"], start_new_session=True).pid


class Process:
    def pid(self):
        return os.getpid()


def test_a_worker_is_restarted_until_its_restarts_are_used_up(caplog):
    with rpc.start_workers(["a"], max_restarts=2, on_start=record_start, unresponsive_timeout=3) as workers:
        assert workers == rpc.workers()[1:]
        assert rpc.rpc_sync("a", count_starts) == 1
        process = rpc.service("process", "a", Process)
        pid, *started = rpc.rpc_sync("a", start_subprocess)
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync("a", os._exit, (7,))
        second = process.rpc_sync().pid()
        assert second != pid
        assert rpc.rpc_sync("a", count_starts) == 1
        assert all(map(has_exited, started))
        assert "died (exit code 7). Restart 1 of 2 follows in 0.1 s" in caplog.text
        suspend(second)
        rpc.evict("a")
        assert process.rpc_sync().pid() != second
        assert has_exited(second)
        assert "('main' evicted it). Restart 2 of 2 follows in 0.2 s" in caplog.text
        with pytest.raises(rpc.WorkerLostError, match="unresponsive_timeout"):
            rpc.rpc_sync("a", hold_the_gil, (100,))
        with pytest.raises(rpc.WorkerLostError, match="not be restarted"):
            process.rpc_sync(timeout=0).pid()
    assert not multiprocessing.active_children()


def test_a_restart_that_gets_no_process_counts_as_a_death(monkeypatch, caplog):
    def refuse(*_):
        raise BlockingIOError

    with rpc.start_workers(["a"], max_restarts=1):
        monkeypatch.setattr(incarnation, "_start", refuse)
        rpc.evict("a")
        eventually(lambda: "is not started again" in caplog.text)
    assert "it could not be started" in caplog.text
    assert "All 1 restarts are used up" in caplog.text


def act():
    rpc.lookup("inbox").rpc_sync().put(os.getpid())
    rpc.lookup("never")


def test_an_on_start_that_never_returns_holds_up_no_restart_and_no_shutdown():
    with rpc.start_workers(["a"], max_restarts=1, on_start=act):
        inbox = rpc.service("inbox", "main", rpc.Queue).rpc_sync()
        suspend(inbox.get())
        rpc.evict("a")
        hold_the_gil(1.6)  # The launcher must still hear of it.
        assert inbox.get() == rpc.rpc_sync("a", os.getpid)


def test_on_start_may_wait_for_the_block_whose_exception_ends_the_workers(caplog):
    with pytest.raises(KeyError), rpc.start_workers(["a"], name="learner", on_start=act, backend="direct"):
        pid = rpc.service("inbox", "learner", rpc.Queue).rpc_sync().get()
        rpc.rpc_async("a", hold_the_gil, (100,))
        raise KeyError
    assert has_exited(pid)
    assert not caplog.text


def test_an_error_in_the_first_on_start_is_raised():
    with pytest.raises(ZeroDivisionError), rpc.start_workers(["a"], max_restarts=5, on_start=lambda: 1 / 0):
        pass
    assert not rpc._is_current_rpc_agent_set()


@pytest.mark.parametrize(
    ("keywords", "error", "phrase"),
    [
        ({"names": "ab"}, ValueError, "a different name"),
        ({"names": ["main"]}, ValueError, "another `name`"),
        ({"max_restarts": -1}, ValueError, "0 or more"),
        ({"on_start": 1}, TypeError, "a function"),
        ({"unresponsive_timeout": -1}, ValueError, "non-negative"),
        ({"on_start": (each for each in ()).close}, rpc.SerializationError, "inside the function"),
    ],
)
def test_mistakes_are_found_before_any_worker_starts(keywords, error, phrase):
    with pytest.raises(error, match=phrase), rpc.start_workers(**{"names": ["a"]} | keywords):
        pass


def die_once(rank, folder):
    """Rank 1 has gone on to its shutdown by then."""
    os.setsid()
    if rank == 1:
        rpc.service("process", 1, Process)
    elif not (folder / "died").exists():
        rpc.lookup("process")
        (folder / "died").touch()
        signal.raise_signal(signal.SIGKILL)
    return rpc.lookup("process", 0).rpc_sync().pid()


def test_rank_0_returns_into_the_same_job_which_waits_for_it(tmp_path):
    first, second = rpc.spawn(die_once, 2, (tmp_path,), max_restarts=1)
    assert first == second


def raise_or_outlive(rank):
    if rank == 0:
        raise KeyError("no death")
    return rank


def test_an_exception_is_no_death_and_is_not_waited_for():
    raised, survivor = rpc.spawn(raise_or_outlive, 2, max_restarts=3, on_failure="continue")
    assert type(raised) is KeyError
    assert survivor == 1


PARENT = """
import os, subprocess, threading
from farcall import rpc
with rpc.start_workers(["a"]):
    print(*rpc.rpc_sync("a", lambda: (os.getpid(), subprocess.Popen(["sleep", "1000"]).pid)), flush=True)
    threading.Event().wait()
"""


def test_the_parents_death_ends_the_workers_and_their_subprocesses():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            pids = list(map(int, parent.stdout.readline().split()))
        finally:
            parent.kill()
    assert len(pids) == 2
    assert eventually(lambda: all(map(has_exited, pids)))


CELL = """
import os
from farcall import rpc

class Counter:
    def __init__(self, start):
        self.start = start
    def count(self):
        yield from range(self.start, self.start + STEPS)

with rpc.start_workers(["a"], max_restarts=1):
    STEPS = 2
    counter = rpc.service("counter", "a", Counter, (5,))
    rpc.evict("a")
    print(list(counter.stream().count()))
"""


def test_in_a_notebook(tmp_path):
    pytest.importorskip("ipykernel")
    reply, printed = asyncio.run(run_cell(CELL, tmp_path))
    assert reply["status"] == "ok", reply
    assert "[5, 6]" in printed, reply
