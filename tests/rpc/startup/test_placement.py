"""Ranks from Slurm and MPI, and jobs in which some ranks run torch's RPC."""

import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import free_port

from farcall import rpc
from farcall.rpc.startup import mixed_jobs, placement

SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
PMI = {"PMI_RANK": "3", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        (SLURM, ("env://", -1, None), (1, 2)),
        (PMI, ("tcp://node0:1", -1, None), (3, 4)),
        (SLURM | OPEN_MPI, ("file:///store", -1, None), (2, 3)),
        (SLURM, ("env://", -1, 5), (1, 5)),
        (SLURM | {"WORLD_SIZE": "6"}, ("env://", -1, None), (1, 6)),
        (SLURM | {"RANK": "7", "WORLD_SIZE": "8"}, ("env://", -1, None), (7, 8)),
        (SLURM | {"RANK": "7"}, ("env://", -1, None), (7, 0)),
        (SLURM, ("env://", 9, None), (9, 0)),
    ],
)
def test_where_rank_and_size_come_from(monkeypatch, variables, arguments, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert placement.rank_and_size(*arguments) == expected


@pytest.mark.parametrize(
    ("variables", "named"),
    [({}, "srun"), ({"SLURM_PROCID": "0"}, "SLURM_NTASKS"), (PMI | {"PMI_RANK": "4"}, "PMI_RANK must be")],
)
def test_a_bad_variable_is_named(monkeypatch, variables, named):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(ValueError, match=named):
        placement.rank_and_size("env://", -1, None)


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_a_job_under_mpirun(tmp_path):
    program = f"""
import os
from farcall import rpc
rpc.init_rpc(f"w{{os.getpid()}}", init_method="tcp://127.0.0.1:{free_port()}")
print(sorted(rpc.all_gather(rpc.get_rank()).values()))
rpc.shutdown()
"""
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("[0, 1]") == 2, done.stderr


def join(on_torch, rank, size, url):
    module = torch.distributed.rpc if on_torch else rpc
    options = module.TensorPipeRpcBackendOptions(init_method=url)
    module.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)


@pytest.mark.parametrize(
    ("on_torch", "in_file", "text"),
    [({0}, False, "rank 0 runs"), ({1, 3}, False, "ranks 1, 3 run"), ({2, 3}, True, "ranks 2, 3 run")],
)
def test_a_job_with_ranks_on_torch_names_them(processes, tmp_path, on_torch, in_file, text):
    processes.environment |= {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    url = f"file://{tmp_path}/store" if in_file else f"tcp://127.0.0.1:{free_port()}"
    started = [processes.start(join, rank in on_torch, rank, 4, url) for rank in range(4)]
    for error in (each.result() for rank, each in enumerate(started) if rank not in on_torch):
        assert isinstance(error, rpc.RpcError)
        assert f"{text} torch.distributed.rpc" in str(error)


def test_an_elastic_job_warns_of_them(tmp_path, caplog):
    store = torch.distributed.FileStore(f"{tmp_path}/store", -1)
    store.set("rpc_prefix_0/names/0", "w0")
    with caplog.at_level(logging.WARNING, "farcall"):
        rpc.init_rpc("w1", rank=1, init_method=f"file://{store.path}")
        rpc.shutdown()
    assert "rank 0 runs torch.distributed.rpc" in caplog.text


def test_an_earlier_job_on_torch_does_not_count():
    keys = ["rpc_prefix_0/0/0", "rpc_prefix_0/0/1", "/rpc_prefix_1/0/2", "default_pg/0/3"]
    assert mixed_jobs.ranks_on_torch(keys, own_rank=0) == {2}
