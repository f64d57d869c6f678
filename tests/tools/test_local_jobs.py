"""The command on a job's own host, and the stats that tools read."""

import json
import subprocess
import sys

import prometheus_client
import pytest
import torch
from support import run_script, set_event, until_started, wait_event

from farcall import rpc
from farcall.tools import cli
from farcall.tools.prometheus import StatsCollector

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from farcall.tools import cli; sys.exit(cli.main())"


def run(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True, timeout=60)


def test_status_finds_the_job_and_needs_no_torch(farcall_job):
    address = farcall_job.init_method.removeprefix("tcp://")
    views = [json.loads(line) for line in run("status", "--json").stdout.splitlines()]
    assert [[each["name"] for each in view["workers"]] for view in views if view["address"] == address] == [
        ["worker0", "worker1"]
    ]
    assert f"job of 2 at {address}, 2 answering" in run("status", address).stdout
    idle = run("debug", address)
    assert (idle.returncode, idle.stderr) == (3, "farcall: No worker has stopped at a breakpoint.\n")


def test_with_no_job_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr("farcall._local_jobs.find_jobs", list)
    assert cli.main(["stacks"]) == cli.NO_JOB
    assert "no running job on this host" in capsys.readouterr().err


@pytest.mark.farcall(world_size=3)
def test_stacks_folds_what_is_idle_or_alike(farcall_job):
    futures = [rpc.rpc_async(rank, wait_event, ("end",)) for rank in (1, 2)]
    for rank in (1, 2):
        until_started(rank, "end")
    folded, whole = (run("stacks", farcall_job.init_method, *more).stdout for more in ([], ["--all"]))
    for rank in (1, 2):
        rpc.rpc_sync(rank, set_event, ("end",))
    rpc.wait_all(futures)
    assert (folded.count("in wait_event"), whole.count("in wait_event")) == (1, 2)
    assert "At the same place as farcall-pool of worker1" in folded
    assert folded.count("idle threads") == 3
    assert "farcall-timer" in whole
    assert "farcall-timer" not in folded


@rpc.serial
class Slow:
    def hold(self):
        wait_event("held")

    def follow(self):
        pass


def served_to_rank_0():
    return rpc.stats()["peers"]["worker0"]["served"]


def test_stats_name_the_class_and_keep_the_queue_apart(farcall_job):
    slow = rpc.remote(1, Slow)
    futures = [slow.rpc_async().hold(), slow.rpc_async().follow()]
    until_started(1, "held")
    assert rpc.wait(futures, timeout=0.2)[0] == []
    rpc.rpc_sync(1, set_event, ("held",))
    rpc.wait_all(futures)
    served = rpc.rpc_sync(1, served_to_rank_0)
    assert served["Slow.hold"]["run_seconds"] >= 0.2
    assert served["Slow.follow"]["run_seconds"] < 0.2 <= served["Slow.follow"]["queue_seconds"]
    assert "follow" not in served
    registry = prometheus_client.CollectorRegistry()
    registry.register(StatsCollector())
    labels = {"worker": "worker0", "peer": "worker1", "side": "called", "function": "Slow.follow"}
    assert registry.get_sample_value("farcall_calls_total", labels) == 1
    assert registry.get_sample_value("farcall_seconds_total", labels) >= 0.2
    assert registry.get_sample_value("farcall_pending_calls", {"worker": "worker0"}) == 0


def test_the_collector_gives_nothing_outside_a_job():
    assert list(StatsCollector().collect()) == []


def test_a_large_reply_is_counted_under_its_class_too(farcall_job):
    rpc.remote(1, torch.zeros, (1 << 18,)).rpc_sync().clone()
    assert "Tensor.clone" in rpc.stats()["peers"]["worker1"]["called"]


def test_a_forked_child_does_not_keep_its_parents_job_listed(tmp_path):
    source = """
        import os
        from farcall import _local_jobs, rpc

        if __name__ == "__main__":
            read, write = os.pipe()
            with rpc.start_workers([], name="forking"):
                if os.fork() == 0:
                    os.close(write)
                    os._exit(len(os.read(read, 1)))
            print([worker.name for job in _local_jobs.find_jobs() for worker in job].count("forking"))
    """
    assert run_script(tmp_path, source).stdout == "0\n"
