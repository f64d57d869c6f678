"""The CUDA sender, without a GPU: here a map from the CPU to the CPU makes device buffers too."""

import contextlib
import gc
import os
import signal
import weakref

import pytest
import torch
from support import echo, eventually

from farcall import rpc
from farcall.rpc.codec import device_buffers, encoder
from farcall.rpc.core import current
from farcall.rpc.core.calls import cuda_sender

pytestmark = pytest.mark.farcall(device_maps={"worker0": {"cpu": "cpu"}, "worker1": {"cpu": "cpu"}})
IN_PIECES = 3 * cuda_sender.PIECE_BYTES + 4


def use_device_buffers():
    encoder.CPU = None


def reservation_count():
    return sum(len(peer.reservations) for peer in current.agent().membership.live.values())


@pytest.fixture(autouse=True)
def _device_buffers_everywhere(farcall_job, monkeypatch):
    monkeypatch.setattr(encoder, "CPU", None)
    monkeypatch.setattr(device_buffers, "download", device_buffers.download)  # So that it is put back.
    rpc.rpc_sync(1, use_device_buffers)


def test_small_tensors_share_a_buffer_and_each_arrives_in_its_own_memory():
    grid = torch.rand(30, 7)
    sent = [
        grid,
        grid.t(),
        grid[::2],
        grid[1, 1],
        grid > 0.5,
        grid[:0],
        torch.rand(device_buffers.OWN_BUFFER_FROM // 4),
    ]
    terms = current.agent().me.request_terms
    assert [type(part) for part in encoder.Encoder().encode(sent, terms).parts] == [device_buffers.DeviceBuffer] * 2
    for to in (0, 1):
        for tensor, got in zip(sent, rpc.rpc_sync(to, echo, (sent,)), strict=True):
            assert torch.equal(tensor, got)
            assert got.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.also_on_carrier
def test_large_buffers_go_in_pieces_and_are_taken_when_they_are_sent():
    tensor = torch.arange(IN_PIECES // 4)
    array = torch.ones(1 << 16).numpy()
    future = rpc.rpc_async(1, echo, ((tensor, array, torch.ones(3)),))
    tensor.zero_()
    array.fill(0)
    got = future.wait()
    assert torch.equal(got[0], torch.arange(IN_PIECES // 4))
    assert got[1].all()
    assert got[2].sum() == 3
    assert reservation_count() == 0
    assert rpc.rpc_sync(1, reservation_count) == 0


def raise_from(name, error):
    def fail(*_):
        raise error

    setattr(device_buffers, name, fail)


@pytest.mark.parametrize(
    ("worker", "step", "error", "kind", "text"),
    [
        (1, "allocate", torch.OutOfMemoryError("none left"), torch.OutOfMemoryError, "GPU of 'worker1' is full"),
        (1, "upload", torch.AcceleratorError("an assert\nmore"), rpc.RpcError, r"'worker1' has failed \(an assert\)"),
        (0, "download", MemoryError(), rpc.RpcError, "could not be moved on 'worker0'"),
    ],
)
def test_a_fault_on_either_side_costs_one_call_and_leaves_nothing(worker, step, error, kind, text):
    rpc.rpc_sync(worker, raise_from, (step, error))
    with pytest.raises(kind, match=text):
        rpc.rpc_sync(1, echo, ((torch.ones(IN_PIECES // 4), rpc.RRef(1)),))
    eventually(lambda: rpc.rpc_sync(1, reservation_count) == 0)


def test_a_refused_buffer_is_freed_without_the_collector(monkeypatch):
    buffers = []
    take = device_buffers.DeviceBufferBuilder.take

    def take_and_record(self):
        manifest, taken = take(self)
        buffers.extend(weakref.ref(each.buffer) for each in taken)
        return manifest, taken

    monkeypatch.setattr(device_buffers.DeviceBufferBuilder, "take", take_and_record)
    rpc.rpc_sync(1, raise_from, ("allocate", torch.OutOfMemoryError()))
    gc.disable()
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            rpc.rpc_sync(1, echo, (torch.ones(IN_PIECES),))
        assert buffers
        assert eventually(lambda: not any(each() is not None for each in buffers))
    finally:
        gc.enable()


def die_in_mid_transfer():
    device_buffers.upload = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.farcall(may_die=["worker1"])
def test_the_receivers_death_ends_the_call():
    rpc.rpc_sync(1, die_in_mid_transfer)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(1, echo, (torch.ones(IN_PIECES),))
    assert rpc.rpc_sync(0, echo, (torch.ones(2),)).sum() == 2
