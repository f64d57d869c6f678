"""When TensorPipe runs, and that it then carries what it is said to."""

import signal
import threading

import psutil
import pytest
import torch
from support import PATIENCE, echo, eventually, free_port, set_event, wait_event

from farcall import rpc
from farcall.backends import routing
from farcall.backends.base import Contact, Identity, Settings
from farcall.backends.tensorpipe import choice
from farcall.backends.tensorpipe.choice import Choice

GPU = torch.device("cuda", 0)
CPU_WORKER = Identity(1, "a", "job")


def carrier():
    return rpc.api._get_current_rpc_agent().backend.carrier


def received():
    return carrier().frames_received, carrier().bytes_received


@pytest.mark.farcall(backend="tensorpipe", carrier="tensorpipe")
def test_ctrl_c_while_torch_sends_costs_one_call(farcall_job, monkeypatch):
    """torch would turn an exception in there into a failure of the pipe."""
    endpoint = carrier().endpoint
    invoke = endpoint._invoke

    def invoke_with_a_signal(*message):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        return invoke(*message)

    rpc.rpc_sync(1, int)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(endpoint, "_invoke", invoke_with_a_signal)
        rpc.rpc_sync(1, int)
    assert rpc.rpc_sync(1, echo, (1,)) == 1
    assert eventually(lambda: not rpc.stats()["pending_calls"])


def messages_for_a_burst(monkeypatch):
    rpc.rpc_sync(1, int)
    messages = []
    send = carrier().endpoint.send
    monkeypatch.setattr(carrier().endpoint, "send", lambda *message: send(*message) or messages.append(message))
    monkeypatch.setattr("farcall.rpc.timing.BURST_GAP", PATIENCE)
    slow = rpc.rpc_async(1, wait_event, ("the others are here",))
    sizes = [number * 100 for number in range(300)]
    assert list(map(len, rpc.wait_all([rpc.rpc_async(1, torch.ones, (size,)) for size in sizes]))) == sizes
    rpc.rpc_sync(1, set_event, ("the others are here",))
    slow.wait()
    return len(messages)


@pytest.mark.farcall(backend="tensorpipe", carrier="tensorpipe")
def test_the_calls_of_a_burst_share_messages_and_none_waits_for_a_slow_one(farcall_job, monkeypatch):
    assert messages_for_a_burst(monkeypatch) < 300


@pytest.mark.farcall(backend="tensorpipe", carrier="tensorpipe")
def test_the_carrier_carries_every_call_reply_and_tensor(farcall_job):
    tensors = [torch.ones(size, dtype=torch.uint8) for size in (40_000, 100_000, 5 << 20)]
    mine = received()
    theirs = rpc.rpc_sync(1, received)
    for tensor in tensors:
        rpc.rpc_sync(1, echo, (tensor,))
        rpc.rpc_async(1, echo, (tensor,)).wait()
    made = rpc.remote(1, echo, (tensors[0],))
    made.to_here()
    made._get_future().wait()
    size = 2 * sum(map(len, tensors)) + len(tensors[0])
    assert rpc.rpc_sync(1, received) == (theirs[0] + 9, theirs[1] + size)
    assert received() == (mine[0] + 10, mine[1] + size)
    waiting = [rpc.rpc_async(1, lambda _: wait_event("counted"), tensors[:1]) for _ in range(5)]  # Not in a batch.
    assert eventually(lambda: carrier().endpoint._agent.get_metrics()["agent.client_active_calls"] == "5")
    rpc.rpc_sync(1, set_event, ("counted",))
    rpc.wait_all(waiting)


def count_ports():
    return sum(each.status == "LISTEN" for each in psutil.Process().net_connections("tcp"))


@pytest.mark.farcall(backend="tensorpipe", carrier="tensorpipe")
def test_the_carrier_adds_one_port(farcall_job):
    assert rpc.rpc_sync(1, count_ports) == 2


def join(rank, port, backend, options):
    own = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **options)
    rpc.init_rpc(f"w{rank}", backend, rank, 2, own)
    assert rpc.rpc_sync(1 - rank, echo, (torch.ones(2 << 20),)).all()
    frames = carrier() and carrier().frames_received
    rpc.shutdown()
    return frames if frames is None else frames > 0


@pytest.mark.parametrize(
    ("backend", "options", "has_carried"),
    [
        ("tensorpipe", [{}, {}], [True, True]),
        ("tensorpipe", [{}, {"carrier": "auto"}], [False, None]),
        ("tensorpipe", [{"_channels": ["cma"]}, {"_channels": ["basic"]}], [True, True]),
        ("direct", [{}, {"carrier": "tensorpipe"}], [None, None]),
    ],
)
def test_the_variable_is_the_default_and_a_pair_needs_two_carriers(processes, backend, options, has_carried):
    processes.environment["FARCALL_CARRIER"] = "tensorpipe"
    port = free_port()
    assert processes.run(join, *[(rank, port, backend, options[rank]) for rank in range(2)]) == has_carried


@pytest.mark.parametrize(
    ("worker", "is_needed"),
    [
        ({}, False),
        ({"devices": [GPU]}, False),
        ({"devices": [GPU], "is_elastic": True}, True),
        ({"devices": [GPU], "device_maps": {"b": {GPU: GPU}}}, True),
        ({"devices": [GPU], "reverse_maps": {"b": {GPU: GPU}}}, True),
    ],
)
def test_gpus_bring_the_carrier_only_on_a_trusted_network(worker, is_needed):
    chosen = Choice.of(False, ["shm", "uv"], ["cma"])
    me = Identity(1, "a", "job", **worker)
    assert chosen.is_needed(me, trusts_network=True) == is_needed
    assert not chosen.is_needed(me, trusts_network=False)


@pytest.mark.farcall(backend="tensorpipe", carrier="tensorpipe")
def test_the_carrier_runs_with_the_key_file_and_says_once_what_it_leaves_open(farcall_job):
    assert rpc.rpc_sync(1, len, ([1],)) == 1
    assert farcall_job.output("worker1").count("whoever reaches that port can run code here") == 1


def test_a_gpu_map_refuses_a_secret():
    with pytest.raises(ValueError, match=r"device map between GPUs under trust_network needs TensorPipe.*no secret"):
        Choice().check_secret(Settings(secret=b"s", is_secret_given=True))


def test_infiniband_takes_large_frames_between_hosts_that_both_have_it(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "INFINIBAND_DEVICES", tmp_path)
    assert not Choice.of(False, ["ibv"], None).is_needed(CPU_WORKER, False)
    (tmp_path / "mlx5_0").mkdir()
    chosen = Choice.of(False, ["ibv"], None)
    others = [Contact("b", 1, "", chosen.traffic), Contact("a", 2, "", chosen.traffic), Contact("b", 1)]
    sizes = [chosen.carried_from(Contact("a", 1), each) for each in others]
    assert chosen.is_needed(CPU_WORKER, False)
    assert sizes == [choice.INFINIBAND_FROM, routing.NEVER, routing.NEVER]


def test_a_worker_with_no_gpu_has_no_cuda_channel():
    assert Choice().channels(CPU_WORKER) == ["cma", "basic"]
    assert Choice.of(True, None, ["cuda_ipc"]).channels(CPU_WORKER) == ["basic"]
    assert "cuda_basic" in Choice().channels(Identity(1, "a", "job", [GPU]))


def test_the_channel_that_aborts_at_a_gpu_that_it_cannot_see_is_left_out():
    assert "cuda_ipc" not in Choice().channels(Identity(1, "a", "job", [GPU]))


def test_a_build_for_rocm_carries_no_gpu_tensors(monkeypatch):
    me = Identity(1, "a", "job", [GPU], {"b": {GPU: GPU}})
    assert Choice().is_needed(me, trusts_network=True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not Choice().is_needed(me, trusts_network=True)
