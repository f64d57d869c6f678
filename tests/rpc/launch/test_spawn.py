"""`rpc.spawn`, from a module, a script, stdin and a notebook."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from support import eventually, has_exited, run_cell

from farcall import rpc


def greet(rank: int, shared: torch.Tensor, private: torch.Tensor, queue: SimpleQueue[int]) -> tuple[Any, ...]:
    dist.init_process_group("gloo")
    shared[rank] = 1
    private[rank] = 1
    queue.put(rank)
    dist.barrier()
    dist.destroy_process_group()
    return rpc.rpc_sync(1 - rank, rpc.get_worker_info).name, rpc.get_rpc_timeout(), private.sum()


def test_ranks_get_names_options_and_arguments(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shared = torch.zeros(2).share_memory_()
    private = torch.zeros(2)
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    results = rpc.spawn(greet, 2, (shared, private, queue), names=["a", "b"], rpc_timeout=7)
    assert results == [("b", 7, 1), ("a", 7, 1)]
    assert shared.tolist() == [1, 1]
    assert private.tolist() == [0, 0]
    assert {queue.get(), queue.get()} == {0, 1}


class FussyError(Exception):
    def __init__(self, *, code: int) -> None:
        super().__init__(f"code {code}")
        self.code = code
        self.lock = threading.Lock()


def fail_or_wait(rank: int) -> None:
    if rank == 1:
        raise FussyError(code=5)
    threading.Event().wait()


def test_a_failure_stops_the_rest_and_arrives_as_itself() -> None:
    with pytest.raises(FussyError, match=r"(?s)on 'worker1'.*in fail_or_wait") as caught:
        rpc.spawn(fail_or_wait, 2, backend="direct")
    assert caught.value.code == 5
    assert multiprocessing.active_children() == []


def test_a_crash_is_blamed_on_the_rank_that_died() -> None:
    with pytest.raises(rpc.WorkerLostError, match=r"'worker1' \(rank 1\) died \(exit code 3\)"):
        rpc.spawn(lambda rank: rank or rpc.rpc_sync(1, os._exit, args=(3,)), 2)


async def exit_early(rank: int) -> None:
    sys.exit()


def test_a_coroutine_may_exit_cleanly() -> None:
    assert rpc.spawn(exit_early, 1, backend="direct") == [None]


def outlive_the_others(rank: int) -> str:
    lost = threading.Semaphore(0)
    rpc.on_worker_lost(lambda _: lost.release())
    rpc.barrier()
    if rank == 1:
        raise KeyError("gone")
    if rank == 2:
        signal.raise_signal(signal.SIGKILL)
    assert lost.acquire(timeout=30)
    assert lost.acquire(timeout=30)
    return "survived"


def test_the_rest_can_go_on() -> None:
    survivor, raised, killed = rpc.spawn(outlive_the_others, 3, on_failure="continue", backend="direct")
    assert survivor == "survived"
    assert type(raised) is KeyError
    assert type(killed) is rpc.WorkerLostError


@pytest.mark.parametrize(
    ("keywords", "error", "phrase"),
    [
        ({"world_size": 0}, ValueError, "positive integer"),
        ({"names": ["a", "a"]}, ValueError, "2 different names"),
        ({"names": "ab"}, ValueError, "2 different names"),
        ({"args": "ab"}, TypeError, "tuple of arguments"),
        ({"on_failure": "ignore"}, ValueError, "'raise' or 'continue'"),
        ({"rpc_timeut": 1}, TypeError, "Did you mean 'rpc_timeout'"),
        ({"backend": "pigeon"}, ValueError, "the backends are"),
        ({"fn": None}, TypeError, "with a function"),
        ({"args": [(each for each in ())]}, rpc.SerializationError, "inside the function"),
    ],
)
def test_mistakes_are_found_before_any_process_starts(keywords: dict[str, Any], error: type, phrase: str) -> None:
    with pytest.raises(error, match=phrase):
        rpc.spawn(**{"fn": print, "world_size": 2} | keywords)


SERVER = """
import dataclasses, threading
from farcall import rpc

lock = threading.Lock()
total = 0

@dataclasses.dataclass
class Total:
    value: int

@rpc.serial
class Adder:
    def add(self, amount):
        return add(amount)

def add(amount):
    global total
    with lock:
        total += amount

@rpc.batched(2, 0.01)
def add_all(amounts):
    return [add(each) for each in amounts]

rpc.register("add", add)

def main(rank):
    rpc.rpc_sync(0, add, args=(1,))
    rpc.rpc_sync(0, "add", args=(10,))
    rpc.rpc_sync(0, add_all, args=(100,))
    rpc.remote(0, Adder).rpc_sync().add(1000)
    rpc.barrier()
    print("hello from a rank")
    return Total(total)

if __name__ == "__main__":
    assert rpc.spawn(main, 2) == [Total(2222), Total(0)]
    print("all shared")
"""


def test_a_scripts_functions_share_the_callees_globals(tmp_path: Path) -> None:
    (tmp_path / "script.py").write_text(SERVER)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    assert done.stdout.count("hello from a rank") == 2
    assert done.stdout.endswith("all shared\n")


def test_a_notebooks_functions_share_the_callees_globals(tmp_path: Path) -> None:
    pytest.importorskip("ipykernel")
    reply, printed = asyncio.run(run_cell(SERVER, tmp_path))
    assert reply["status"] == "ok", reply
    assert printed.count("hello from a rank") == 2
    assert "all shared" in printed


SWEEP = """
from farcall import rpc

if __name__ == "__main__":
    def read():
        return rate

    with rpc.start_workers(["worker"]):
        futures = []
        for rate in range(20):
            futures.append(rpc.rpc_async("worker", read))
        assert rpc.wait_all(futures) == list(range(20))
"""


def test_a_function_under_a_scripts_guard_sees_the_globals_of_its_first_call(tmp_path: Path) -> None:
    (tmp_path / "script.py").write_text(SWEEP)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""


def test_a_script_without_the_guard_is_told_so(tmp_path: Path) -> None:
    (tmp_path / "script.py").write_text("from farcall import rpc\nrpc.spawn(print, 1)\n")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert 'if __name__ == "__main__"' in done.stderr.splitlines()[-1]


STUCK = """
import os, threading
from farcall import rpc
rpc.spawn(lambda rank: (print(os.getpid()), threading.Event().wait()), 1)
"""


@pytest.mark.parametrize(
    ("source", "send", "number"),
    [(["-"], os.killpg, signal.SIGINT), (["-c", STUCK], os.kill, signal.SIGKILL)],
    ids=["ctrl-c, from stdin", "kill, from -c"],
)
def test_no_rank_outlives_its_parent(source: list[str], send: Any, number: int) -> None:
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *source], text=True, start_new_session=True, **pipes) as parent:
        try:
            parent.stdin.write(STUCK)
            parent.stdin.close()
            rank = int(parent.stdout.readline().split()[-1])
            send(parent.pid, number)
            assert eventually(lambda: has_exited(rank))
            assert parent.stderr.read().count("Traceback") == (number == signal.SIGINT)
        finally:
            parent.kill()
