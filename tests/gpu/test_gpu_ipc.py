"""From GPU to GPU on one host, by CUDA IPC."""

import os
import signal
from pathlib import Path

import pytest
import torch
from on_gpu import (
    allocated,
    counted,
    full,
    ipc_routes,
    job,
    keep,
    on,
    on_a_side_stream,
    only_on_standin,
    recall,
    value_of,
)
from support import echo, eventually

from farcall import rpc
from farcall.rpc.codec import ipc_memory
from farcall.rpc.core import current
from farcall.rpc.core.calls import cuda_ipc
from farcall.tools.commands import doctor

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("farcall_backend", ["tensorpipe"], indirect=True)]
MANY_PIECES = 5 * cuda_ipc.SLOT_BYTES // 4 + 1  # In floats.


def opened_buffers():
    return sum(len(peer.ipc_buffers) for peer in current.agent().membership.live.values())


@job()
@only_on_standin
def test_it_touches_no_host_memory_and_opens_one_buffer(farcall_job):
    tensor = full(1, MANY_PIECES)
    on(1, echo, tensor)
    for worker in (0, 1):
        counts = counted(lambda: on(1, echo, tensor), worker)
        assert counts["bytes_to_host"] == 0
        assert counts["bytes_to_device"] == 0
        assert on(worker, opened_buffers) == 1


def test_an_export_leaves_no_file_behind(farcall_backend):
    ipc_memory.export(torch.empty(1 << 20, dtype=torch.uint8, device="cuda"))
    assert not list(Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))


@job()
def test_tiny_tensors_open_no_route(farcall_job):
    on(1, echo, [full(1, 1), full(2, 1)])
    assert not ipc_routes()


@job()
def test_transfers_from_several_streams_share_the_slots(farcall_job):
    sent = [torch.rand(MANY_PIECES).cuda() for _ in range(3)]
    torch.cuda.synchronize()
    calls = [on_a_side_stream(rpc.rpc_async, 1, echo, (each,)) for each in sent]
    for tensor, got in zip(sent, rpc.wait_all(calls), strict=True):
        assert torch.equal(tensor.cpu(), got.cpu())


def hide_the_senders_gpu():
    ipc_memory._uuid_of = lambda gpu: "another"


def open_other_memory():
    ipc_memory.rebuild_cuda_tensor = lambda **_: torch.empty(8192, dtype=torch.uint8, device="cuda")


@job()
@pytest.mark.parametrize(
    ("fault", "reason"), [(hide_the_senders_gpu, "cannot see the sender's GPU"), (open_other_memory, "other bytes")]
)
def test_a_pair_that_fails_its_trial_stages_and_says_why(farcall_job, caplog, fault, reason):
    before = allocated()
    on(1, fault)
    for number in range(2):
        assert on(1, value_of, full(number)) == number
    assert caplog.text.count(reason) == 1
    assert eventually(lambda: allocated() == before)
    assert not ipc_routes()[0].slots


def die_in(step, count):
    """Once that step of a transfer has been taken this many times."""
    owner = ipc_memory if hasattr(ipc_memory, step) else ipc_memory.OpenedMemory
    real = getattr(owner, step)
    remaining = iter(range(count))

    def dying(*args):
        if next(remaining, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)

    setattr(owner, step, dying)


@job(may_die=["worker1"])
@pytest.mark.parametrize(("step", "count"), [("_uuid_of", 0), ("read", 3), ("export", 0), ("write", 1), ("write", 4)])
def test_a_death_at_any_step_costs_only_the_call(farcall_job, step, count):
    before = allocated()
    on(1, die_in, step, count)
    with pytest.raises(rpc.WorkerLostError):
        on(1, echo, full(1, MANY_PIECES))
    torch.cuda.synchronize()
    assert eventually(lambda: allocated() == torch.cuda.memory_allocated() == before)


@job(may_die=["worker1"])
def test_what_has_arrived_outlives_its_sender(farcall_job):
    keep("arrived", on(1, full, 7, MANY_PIECES))
    with pytest.raises(rpc.WorkerLostError):
        on(1, os._exit, 1)
    assert value_of(recall("arrived")) == 7
    keep("arrived", None)


def test_the_doctor_names_the_route(farcall_backend):
    assert doctor._gpu_route() == ("GPU route", "ok", "CUDA IPC, between two processes here")
