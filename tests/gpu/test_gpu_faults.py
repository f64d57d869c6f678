"""A full GPU costs one call, and a failed one ends calls with its worker's name."""

import contextlib
import gc
import importlib

import pytest
import torch
from on_gpu import IS_STANDIN, SIZES, allocated, full, job, keep, keep_busy, kept, on, recall, value_of
from support import echo, eventually

from farcall import rpc
from farcall.train import remote_recv, remote_send

pytestmark = pytest.mark.cuda
LARGE = 16 << 20


def leave_free(size):
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.mem_get_info()[1], 1.0))


@pytest.fixture(autouse=True)
def _all_memory_back():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@job()
def test_a_full_gpu_on_the_receiver_costs_one_call(farcall_job):
    on(1, echo, full(1))
    for full_one, action in ((1, lambda: on(1, len, full(1, LARGE))), (0, lambda: on(1, full, 1, LARGE))):
        on(full_one, leave_free, 30 << 20)
        with pytest.raises(torch.OutOfMemoryError, match=f"GPU of 'worker{full_one}' is full"):
            action()
        assert value_of(on(1, echo, full(2))) == 2
        on(full_one, leave_free, 1 << 40)
        action()
    on(1, leave_free, 0)
    with pytest.raises(torch.OutOfMemoryError, match="GPU of 'worker1' is full"):
        rpc.remote(1, len, (full(1, 1 << 19),)).to_here()
    remote_send(full(1, LARGE), "worker1")
    with pytest.raises(torch.OutOfMemoryError, match="did not arrive"):
        on(1, remote_recv, "worker0")


@job()
def test_a_sender_needs_no_room_on_its_gpu(farcall_job):
    large = full(3, LARGE)
    many = [full(4, 1 << 17) for _ in range(64)]
    leave_free(0)
    remote_send(large, "worker1")
    assert on(1, lambda: value_of(remote_recv("worker0"))) == 3
    assert on(1, value_of, large) == 3
    assert on(1, lambda got: set(map(value_of, got)), many) == {4}


@job()
def test_a_call_that_timed_out_behind_a_kernel_leaves_nothing_behind(farcall_job):
    tensor = full(1, SIZES[-1])
    keep_busy(1)
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, keep, ("never", tensor), timeout=0.1)
    assert value_of(on(1, echo, tensor)) == 1
    assert eventually(lambda: on(1, allocated) == 0)
    assert on(1, recall, "never") is None


def break_the_gpu():
    """As a kernel does, the fault strikes some time after it was launched."""
    if IS_STANDIN:
        importlib.import_module("standin").fail_in_stream_order()
    else:
        kept["tensor"][torch.empty(1, dtype=torch.long, device="cuda").fill_(1 << 40)]


def fail_and_return():
    kept["tensor"] = full(1)
    keep_busy(0.2)
    break_the_gpu()
    return kept["tensor"]


@pytest.mark.parametrize("call_streams", [pytest.param(each, marks=job(call_streams=each)) for each in (False, True)])
def test_after_a_sticky_error_calls_end_and_name_the_worker(farcall_job, call_streams):
    on(1, value_of, on(1, full, 1))  # The carrier is now in use, and must not abort the shutdown.
    on(1, allocated)
    with pytest.raises(rpc.RpcError, match="GPU of 'worker1' has failed"):
        on(1, fail_and_return)
    for size in SIZES:
        for action in (on, lambda *call: rpc.remote(*call[:2], call[2:]).to_here()):
            with pytest.raises(rpc.RpcError, match="GPU of 'worker1' has failed"):
                action(1, len, full(1, size))
    with contextlib.nullcontext() if not call_streams else pytest.raises(rpc.RpcError, match="'worker1' has failed"):
        assert rpc.remote(1, echo, (1,)).to_here() == 1
    assert value_of(on(0, echo, full(2))) == 2


def close_behind_a_kernel(rank):
    if rank == 1:
        on(0, echo, full(1))
        busy = keep_busy(3)
        rpc.shutdown(graceful=False)
        return busy.query()


def test_closing_does_not_wait_for_kernels():
    maps = {"worker0": {0: 0}}
    assert rpc.spawn(close_behind_a_kernel, 2, device_maps=maps, trust_network=True, _channels=["basic"]) == [
        None,
        False,
    ]
