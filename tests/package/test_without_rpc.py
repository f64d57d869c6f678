"""Programs that were written for torch's RPC, on a torch that no longer has it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch_without_rpc
from support import free_port

COMMAND = str(Path(sys.executable).with_name("farcall"))
TRAINING = """
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
from torch._C._distributed_rpc import PyRRef
from torch.distributed.nn import RemoteModule
from torch.distributed.nn.api.remote_module import RemoteModule as Same
from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer
from torch.distributed.rpc import TensorPipeAgent, api, constants
from torch.distributed.rpc.functions import async_execution
from torch.nn.parallel import DistributedDataParallel

def main(rank):
    assert (PyRRef, Same, constants.UNSET_RPC_TIMEOUT) == (rpc.RRef, RemoteModule, -1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, 2, rpc.TensorPipeRpcBackendOptions())
    first = RemoteModule(f"w{1 - rank}/cpu", torch.nn.Linear, (1, 1))
    second = DistributedDataParallel(torch.nn.Linear(1, 1))
    parameters = [*first.remote_parameters(), *map(rpc.RRef, second.parameters())]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1)
    before = second.module.bias.item()
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [second(first(torch.ones(1))).sum() * (1 + 2 * rank)])
        optimizer.step(context_id)
    print(f"{round(second.module.bias.item() - before)} ", end="", flush=True)  # One write, as both ranks print.
    rpc.shutdown()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
INSTALLING = """
import farcall.compat, pytest
farcall.compat.install()
from torch.distributed import rpc
assert rpc.is_available()
with pytest.raises(farcall.rpc.RpcError, match="copyreg"):
    rpc.api._use_rpc_pickler(None)
assert not hasattr(rpc, "rpc_synk")
with pytest.raises(farcall.rpc.RpcError, match='needs TensorPipe, which torch .* does not have. Pass carrier="auto"'):
    rpc.init_rpc("alone", rank=0, world_size=1, carrier="tensorpipe")
"""


@pytest.fixture(scope="module", params=[True, False], ids=["is_available kept", "nothing kept"])
def without_rpc(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("without_rpc")
    torch_without_rpc.make(folder, keeps_is_available=request.param)
    return folder


def run(folder, *command):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | address | {"PYTHONPATH": str(folder), "FARCALL_CARRIER": "auto"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def test_a_program_with_ddp_and_distributed_autograd_runs_unchanged(without_rpc, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    done = run(without_rpc, COMMAND, "run", tmp_path / "train.py")
    assert done.stdout.split() == ["-2", "-2"], done.stderr


def test_install_supplies_the_modules_and_refuses_what_needs_torchs_own(without_rpc):
    done = run(without_rpc, sys.executable, "-c", INSTALLING)
    assert done.returncode == 0, done.stderr
