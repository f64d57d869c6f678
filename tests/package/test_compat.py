"""`farcall.compat.install()` changes torch for good, so it runs in other processes."""

import importlib
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from farcall import _torch_names, compat, rpc, train

PROGRAM = """
import sys, warnings
import farcall.compat

with warnings.catch_warnings():
    warnings.simplefilter("error", RuntimeWarning)
    farcall.compat.install()
    farcall.compat.install()

import torch
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.nn.api.remote_module import RemoteModule as Same
from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer
from torch.distributed.rpc import RRef
from torch.distributed.rpc.api import rpc_sync
from torch.distributed.rpc.functions import async_execution

assert (RRef, rpc_sync, torch.futures.wait_all) == (farcall.rpc.RRef, farcall.rpc.rpc_sync, farcall.rpc.wait_all)
assert RemoteModule is Same is farcall.train.RemoteModule
options = rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[1])
rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
module = RemoteModule("solo/cpu", torch.nn.Linear, (1, 1))
optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
before = module(torch.ones(1))
with dist_autograd.context() as context_id:
    dist_autograd.backward(context_id, [module(torch.ones(1)).sum()])
    optimizer.step(context_id)
print(round((module(torch.ones(1)) - before).item()))
rpc.shutdown()
"""


def test_a_program_written_for_torch_runs_on_farcall(tmp_path):
    command = [sys.executable, "-c", PROGRAM, f"file://{tmp_path}/store"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "-2\n", done.stderr


@pytest.mark.farcall_ranks(2, backend="tensorpipe")
def test_it_names_the_modules_that_it_is_too_late_for():
    early = types.ModuleType("early_library")
    sys.modules["early_library"] = early
    early.call = torch.distributed.rpc.rpc_sync
    with pytest.warns(RuntimeWarning, match="too late for early_library,"):
        compat.install()
    assert torch.distributed.optim.DistributedOptimizer is train.DistributedOptimizer
    large = torch.ones(1 << 20)
    assert torch.equal(torch.distributed.rpc.rpc_sync(1 - rpc.get_rank(), torch.neg, (large,)), -large)


def test_it_refuses_while_torch_s_rpc_runs(monkeypatch):
    monkeypatch.setattr(torch.distributed.rpc, "_is_current_rpc_agent_set", lambda: True)
    with pytest.raises(RuntimeError, match="too late"):
        compat.install()


@pytest.mark.farcall_ranks(1, backend="direct")
def test_libraries_recognise_references_and_the_job():
    compat.install()
    from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set
    from torch.distributed.rpc import api

    assert PyRRef is rpc.RRef
    assert api.PyRRef is rpc.RRef
    assert torch.distributed.rpc.PyRRef is rpc.RRef
    assert "PyRRef" not in rpc.__all__
    guarded = api._require_initialized(lambda: api.UNSET_RPC_TIMEOUT)
    assert _is_current_rpc_agent_set()
    assert guarded() == -1
    assert api._to_worker_info(0) == rpc.get_worker_info()
    assert api._get_current_rpc_agent()._get_device_map(rpc.get_worker_info()) == {}
    with mock.patch("torch.distributed.rpc.api._ignore_rref_leak", False):
        assert rpc.api._ignore_rref_leak is False
    assert rpc.api._ignore_rref_leak is True
    rpc.shutdown()
    assert not _is_current_rpc_agent_set()
    with pytest.raises(RuntimeError, match="RPC has not been initialized"):
        guarded()


@pytest.mark.farcall_ranks(1, backend="direct")
def test_what_cannot_be_honoured_names_the_alternative():
    compat.install()
    from torch.distributed.rpc import _server_process_global_profile, api, internal
    from torch.distributed.rpc.server_process_global_profiler import _server_process_global_profile as from_its_home

    for use, alternative in [
        (lambda: api._use_rpc_pickler(object()), "copyreg"),
        (lambda: setattr(api, "_default_pickler", object()), "copyreg"),
        (lambda: internal._internal_rpc_pickler._register_reducer(int, repr), "copyreg"),
        (_server_process_global_profile, "rpc.trace"),
        (from_its_home, "rpc.trace"),
        (lambda: "worker0" in api._ALL_WORKER_NAMES, "workers"),
        (api._get_current_rpc_agent().get_metrics, "stats"),
        (lambda: rpc.RRef(1)._serialize(), "Send the reference"),
    ]:
        with pytest.raises(rpc.RpcError, match=alternative):
            use()
    with pytest.raises(ImportError, match="FaultyRpcBackendOptions"):
        importlib.import_module("torch.distributed.rpc._testing")


# All that may still be torch's own, beside constants and what its modules import from outside RPC.
TORCHS_OWN = "BackendValue PythonUDF RPCExecMode T _build_rpc_profiling_key _to_device_list _to_device_map"
PUBLIC_BUT_REFUSED = """
AllGatherStates DistAutogradContext RemoteProfilerManager RpcAgent TensorPipeAgent enable_gil_profiling init_backend
method method_factory new_method
"""


@pytest.mark.farcall_ranks(1, backend="direct")
def test_torchs_modules_name_by_name():
    modules = [*_torch_names.MODULES, _torch_names.RPC_BINDINGS, _torch_names.AUTOGRAD_BINDINGS]
    before = {each: dict(vars(importlib.import_module(each))) for each in modules}
    classes = {
        name: dir(before[_torch_names.RPC][name]) for name in ("RRef", "WorkerInfo", "TensorPipeRpcBackendOptions")
    }
    compat.install()
    kept = set()
    refused = set()
    for module, names in before.items():
        for name in (name for name in names if not name.startswith("__")):
            value = getattr(importlib.import_module(module), name)
            if isinstance(value, _torch_names.Refused):
                refused.add(name)
                with pytest.raises(rpc.RpcError, match=name):
                    value()
            elif _torch_names.is_of_rpc(value):
                kept.add(name)
            elif isinstance(value, int | float | str):
                assert value == names[name], name
    assert sorted(kept) == sorted(TORCHS_OWN.split())
    assert sorted(name for name in refused if not name.startswith("_")) == sorted(PUBLIC_BUT_REFUSED.split())
    for ours in (rpc.RRef(1), rpc.get_worker_info(), rpc.TensorPipeRpcBackendOptions()):
        public = [name for name in classes[type(ours).__name__] if not name.startswith("_")]
        assert [name for name in public if not hasattr(ours, name)] == []
