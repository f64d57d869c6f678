import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch

from farcall import rpc
from farcall.backends import cgroups, net, timing
from farcall.rpc.supervision import cores


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("workers", "threads"), [(1, None), (2, 8), (5, 3), (40, 1)])
def test_the_cores_are_shared(monkeypatch, workers, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: None)
    assert cores.threads_each(workers) == threads


@pytest.mark.parametrize(("workers", "threads"), [(1, 4), (2, 2), (8, 1)])
def test_a_quota_is_shared_in_their_place(monkeypatch, workers, threads):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 4.5)
    assert cores.threads_each(workers) == threads


@pytest.mark.parametrize(
    ("group", "files", "quota"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "1600000 100000\n"}, None),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_quota_is_read_from_either_version_of_cgroups(monkeypatch, tmp_path, group, files, quota):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {
        "proc/self/cgroup": group,
        **{f"sys/fs/cgroup/{key}": each for key, each in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_quota(tmp_path) == quota


def test_a_waiter_spins_only_briefly_under_a_quota(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 0.5)
    assert (
        runpy.run_path(str(Path(net.__file__).with_name("spinner.py")))["Spinner"]().allowance
        == timing.SPIN_UNDER_QUOTA
    )


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_users_number_stands(monkeypatch, variable):
    monkeypatch.setenv(variable, "3")
    assert cores.threads_each(4) is None


def test_a_worker_gets_its_share_and_no_other_process_does():
    with rpc.start_workers(["worker"]):
        threads, variable = rpc.rpc_sync("worker", lambda: (torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]))
    assert threads <= int(variable)
    assert int(variable) == max(1, (cgroups.cpu_quota() or cgroups.usable_cores()) // 2)
    assert b"OMP_NUM_THREADS" not in subprocess.check_output(["env"])
