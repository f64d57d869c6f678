"""`evict`, `unresponsive_timeout` and `rank="auto"`."""

import os
import signal

import pytest
from support import echo, eventually, free_port, hold_the_gil, set_event, suspend, until_started, wait_event

from farcall import rpc


def names():
    return [each.name for each in rpc.workers()]


@pytest.mark.also_on_carrier
@pytest.mark.farcall(world_size=3)
def test_a_stopped_worker_is_lost_to_all_and_does_no_harm_when_it_wakes(farcall_job):
    waiting = rpc.rpc_async(2, rpc.rpc_sync, (1, wait_event, ("never",)))
    until_started(1, "never")
    pid = farcall_job.pid("worker1")
    suspend(pid)
    rpc.evict("worker1")
    assert names() == ["worker0", "worker2"]
    with pytest.raises(rpc.WorkerLostError, match="'worker0' evicted it") as caught:
        waiting.wait()
    assert caught.value.worker == rpc.WorkerInfo("worker1", 1)
    os.kill(pid, signal.SIGCONT)
    eventually(lambda: "worker1" in farcall_job.output("worker1"))
    assert rpc.rpc_sync(2, names) == names()
    rpc.evict("worker1")
    with pytest.raises(ValueError, match="itself"):
        rpc.evict("worker0")
    farcall_job.restart("worker1")
    assert rpc.rpc_sync(1, names) == ["worker0", "worker1", "worker2"]
    assert names() == ["worker0", "worker1", "worker2"]


@pytest.mark.farcall_ranks(4)
def test_a_coordinator_that_is_awake_can_be_evicted():
    for rank in range(4):
        rpc.rpc_sync(rank, echo)
    rpc.rpc_async(3, set_event, (f"rank {rpc.get_rank()}",))
    if rpc.get_rank() == 3:
        for rank in range(3):
            wait_event(f"rank {rank}")
        rpc.evict("worker0")
    if rpc.get_rank() == 0:
        eventually(lambda: names() == ["worker0"])
    else:
        eventually(lambda: "worker0" not in names())
        assert len(rpc.all_gather(None, ["worker1", "worker2", "worker3"])) == 3


@pytest.mark.farcall(world_size=3, unresponsive_timeout=1)
def test_only_a_worker_whose_python_is_stuck_is_evicted(farcall_job):
    slow = rpc.rpc_async(2, wait_event, ("evicted",))
    with pytest.raises(rpc.WorkerLostError, match="did not answer for 1 s"):
        rpc.rpc_sync(1, hold_the_gil, (60,))
    farcall_job.kill("worker1")
    assert not slow.done()
    assert names() == ["worker0", "worker2"]
    rpc.rpc_sync(2, set_event, ("evicted",))


def join_anywhere(name, url, rank="auto"):
    rpc.init_rpc(name, rank=rank, init_method=url)
    for other in "abcd":
        rpc.wait_for_worker(other, 30)
    rank = rpc.get_rank()
    rpc.barrier()
    rpc.shutdown()
    return rank


def test_workers_that_ask_for_any_rank_get_different_ones(processes, tmp_path):
    assert sorted(processes.run(join_anywhere, *[(name, f"file://{tmp_path}/store") for name in "abcd"])) == [
        0,
        1,
        2,
        3,
    ]
    url = f"tcp://127.0.0.1:{free_port()}"
    ranks = processes.run(join_anywhere, *[(name, url) for name in "abc"], ("d", url, 0))
    assert sorted(ranks[:3]) == [1, 2, 3]
    with pytest.raises(ValueError, match="elastic"):
        rpc.init_rpc("a", rank="auto", world_size=2, init_method=url)
