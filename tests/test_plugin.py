"""The pytest plugin: what passes is run here, and what must fail is run by an inner pytest."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from farcall import rpc
from farcall.tools.testing import Job, die


def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def draw() -> float:
    return torch.rand(1, dtype=torch.float64).item()


def test_workers_run_the_test_modules_functions(farcall_job: Job) -> None:
    assert rpc.get_worker_info().name == "worker0"
    assert rpc.remote("worker1", double, args=(torch.ones(1 << 18),)).to_here().sum() == 1 << 19
    assert rpc.rpc_sync("worker1", os.getpid) == farcall_job.pid("worker1")
    rpc.rpc_sync("worker1", print, args=("hello",))
    assert farcall_job.output("worker1") == "hello\n"


@pytest.mark.farcall(world_size=3, rpc_timeout=7)
def test_options_reach_every_worker_and_seeds_differ(farcall_job: Job) -> None:
    assert [rpc.rpc_sync(rank, rpc.get_rpc_timeout) for rank in range(3)] == [7, 7, 7]
    assert rpc.rpc_sync(1, draw) != rpc.rpc_sync(2, draw)


def test_kill_and_restart(farcall_job: Job) -> None:
    first = farcall_job.pid("worker1")
    farcall_job.kill("worker1")
    assert not psutil.pid_exists(first)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker1", os.getpid)
    farcall_job.restart("worker1")
    assert rpc.rpc_sync("worker1", os.getpid) == farcall_job.pid("worker1") != first
    with pytest.raises(ValueError, match="'worker0' is the test"):
        farcall_job.kill("worker0")
    with pytest.raises(RuntimeError, match="elastic=True"):
        farcall_job.add("late", 2)


@pytest.mark.farcall(elastic=True)
def test_workers_come_and_go_in_an_elastic_job(farcall_job: Job) -> None:
    farcall_job.add("late", 5)
    assert rpc.remote("late", rpc.get_rank).to_here() == 5
    farcall_job.stop("worker1")
    assert [each.name for each in rpc.workers()] == ["worker0", "late"]


@pytest.mark.farcall(faults={"messages_to_delay": {"PYTHON_CALL": 0.3}})
def test_faults_are_injected(farcall_job: Job) -> None:
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync("worker1", os.getpid, timeout=0.05)


@pytest.mark.farcall(world_size=3, may_die=["worker2"])
def test_deaths_on_purpose_pass(farcall_job: Job) -> None:
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker1", die)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker2", signal.raise_signal, args=(signal.SIGKILL,))
    with pytest.raises(RuntimeError, match="would end pytest"):
        die()


@pytest.mark.parametrize("elastic", [False, pytest.param(True, marks=pytest.mark.farcall(elastic=True))])
@pytest.mark.farcall_ranks(3)
def test_the_body_runs_on_every_rank(tmp_path: Path, elastic: bool) -> None:
    (tmp_path / str(rpc.get_rank())).touch()
    rpc.barrier()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0", "1", "2"]


@pytest.mark.farcall_ranks(2)
class TestMarkedClass:
    def test_a_rank_dies(self, farcall_backend: str) -> None:
        assert farcall_backend in ("tensorpipe", "direct")
        if rpc.get_rank() == 1:
            with pytest.raises(rpc.WorkerLostError):
                rpc.rpc_sync("worker0", die)
