"""Jobs that span two network namespaces, and jobs under torchrun."""

import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import echo, eventually, free_port, hosts, move_to

from farcall import rpc

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def cut_off(rank, namespaces, host, backend):
    move_to(namespaces[rank])
    options = {"carrier": "tensorpipe"} if backend == "carrier" else {"backend": backend}
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, init_method=f"tcp://{host}:29500", silence_timeout=2, **options)
    for size in (1, 100_000, 8 << 20):
        sent = torch.rand(size)
        assert torch.equal(rpc.rpc_sync(1 - rank, echo, (sent,)), sent)
    advertised = rpc.api._get_current_rpc_agent().record.host
    rpc.barrier()
    if rank == 1:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    with pytest.raises(rpc.WorkerLostError):
        eventually(lambda: rpc.rpc_sync(1 - rank, echo, timeout=0))
    rpc.shutdown()
    return advertised


@pytest.mark.netns
@pytest.mark.parametrize(
    ("backend", "host", "addresses"),
    [
        ("tensorpipe", "10.99.0.1", ["10.99.0.1", "10.99.0.2"]),
        ("carrier", "10.99.0.1", ["10.99.0.1", "10.99.0.2"]),
        ("direct", "10.99.0.1", ["10.99.0.1", "10.99.0.2"]),
        ("direct", "[fd99::1]", ["fd99::1", "fd99::2"]),
    ],
)
def test_two_hosts_talk_until_one_goes_silent(processes, backend, host, addresses):
    with hosts(2) as namespaces:
        assert processes.run(cut_off, *[(rank, namespaces, host, backend) for rank in range(2)]) == addresses


def stop_behind_a_full_window(rank, namespaces):
    move_to(namespaces[rank])
    rpc.init_rpc(f"w{rank}", "direct", rank, 2, init_method="tcp://10.99.0.1:29500", silence_timeout=2)
    length = None
    if rank == 0:
        large = torch.empty(64 << 20, dtype=torch.uint8)
        rpc.rpc_sync(1, len, (large,))
        holding = rpc.rpc_async(1, lambda: ctypes.PyDLL(None).sleep(4))
        with contextlib.suppress(rpc.RpcTimeoutError):
            while not holding.done():
                rpc.rpc_sync(1, echo, timeout=0.2)
        length = rpc.rpc_sync(1, len, (large,))
    rpc.shutdown()
    return length


@pytest.mark.netns
def test_a_host_that_holds_the_gil_while_a_large_message_waits_is_not_dead(processes):
    with hosts(2) as namespaces:
        assert processes.run(stop_behind_a_full_window, (0, namespaces), (1, namespaces)) == [64 << 20, None]


@pytest.fixture
def program(tmp_path):
    source = """
        import os, sys
        from farcall import rpc
        for backend in ("tensorpipe", "direct"):
            rpc.init_rpc(f"w{os.environ['RANK']}", backend)
            gathered = rpc.all_gather(os.environ["TORCHELASTIC_RESTART_COUNT"])
            if sys.argv[1:] == ["crash"] and gathered == {"w0": "0", "w1": "0"}:
                os._exit(1)
            rpc.shutdown()
        os.write(1, f"finished {gathered}\\n".encode())
    """
    path = tmp_path / "program.py"
    path.write_text(textwrap.dedent(source))
    return str(path)


def outputs(*commands):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    started = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for command in commands]
    try:
        return [(process.communicate(timeout=100)[0], process.returncode) for process in started]
    finally:
        for process in started:
            process.terminate()
            process.wait()


@pytest.mark.netns
def test_torchrun_with_two_nodes(program):
    shared = ["--nnodes=2", "--master-addr=10.99.0.1", "--master-port=29500", program]
    with hosts(2) as namespaces:
        commands = [
            ["ip", "netns", "exec", each, *TORCHRUN, f"--node-rank={n}", *shared] for n, each in enumerate(namespaces)
        ]
        assert outputs(*commands) == [("finished {'w0': '0', 'w1': '0'}\n", 0)] * 2


def test_two_torchrun_nodes_restart_together(tmp_path):
    """Only the node whose rank failed counts a restart."""
    source = """
        import os, pathlib, sys, threading
        from farcall import rpc
        crashed = pathlib.Path(sys.argv[1])
        rpc.init_rpc("w" + os.environ["RANK"], init_timeout=40)
        is_first_attempt = not crashed.exists()
        rpc.barrier()
        if is_first_attempt and rpc.get_rank() == 1:
            crashed.touch()
            os._exit(3)
        if is_first_attempt:
            threading.Event().wait()
        rpc.shutdown()
        print("finished")
    """
    path = tmp_path / "program.py"
    path.write_text(textwrap.dedent(source))
    node = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    node += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1", path, tmp_path / "crashed"]
    assert outputs(node, node) == [("finished\n", 0)] * 2


def test_torchrun_restarts_the_job_on_the_same_store(program):
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", program, "crash"]
    assert outputs(command) == [("finished {'w0': '1', 'w1': '1'}\n" * 2, 0)]
