import resource
import threading

import pytest
import torch
from support import echo, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.protocol.states import SENT

MIB = 1 << 20


def block(tensor, name="drain"):
    wait_event(name)


def payload(size):
    return torch.empty(size, dtype=torch.uint8)


@pytest.mark.farcall(window_bytes=4 * MIB)
def test_a_full_window_blocks_the_sender_until_its_timeout_or_room(farcall_job):
    accepted = [rpc.rpc_async(1, block, (payload(MIB),)) for _ in range(3)]
    for refused in (rpc.rpc_async, rpc.remote):
        with pytest.raises(rpc.RpcTimeoutError, match="never sent.*window_bytes"):
            outcome = refused(1, echo, ([payload(MIB), rpc.RRef(1)],), timeout=0.05)
            outcome.wait() if refused is rpc.rpc_async else outcome.to_here()
    threading.Timer(0.05, rpc.rpc_sync, (1, set_event, ("drain",))).start()
    assert rpc.rpc_sync(1, len, (payload(16 * MIB),)) == 16 * MIB  # Larger than the window, so it passes alone.
    rpc.wait_all(accepted)


@pytest.mark.farcall(window_bytes=100 * 1024)
def test_small_calls_are_bounded_too(farcall_job):
    most = 0
    calls = rpc.api._get_current_rpc_agent().call_table
    for _ in range(3000):
        future = rpc.rpc_async(1, echo)
        most = max(most, sum(call.state == SENT for call in calls.awaited()))
    assert future.wait() is None
    assert 1 < most <= 100


@pytest.mark.farcall(window_bytes=MIB)
def test_a_sender_blocked_on_the_window_hears_of_a_death(farcall_job):
    rpc.rpc_async(1, block, (payload(MIB),))
    until_started(1, "drain")
    killer = threading.Timer(0.05, farcall_job.kill, ("worker1",))
    killer.start()
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(1, echo, (payload(MIB),), timeout=0)
    killer.join()


def bounce(tensor, depth):
    other = 1 - rpc.get_rank()
    if depth % 2:
        return rpc.rpc_sync(other, bounce, (tensor, depth - 1)) + 1
    if not depth:
        return 0
    first = rpc.rpc_async(other, len, (tensor,))
    return first.then(lambda _: rpc.rpc_sync(other, bounce, (tensor, depth - 1)) + 1).wait()


@pytest.mark.farcall_ranks(2, window_bytes=MIB, num_worker_threads=2)
@pytest.mark.parametrize("depth", [1, 12])
def test_mutual_nested_calls_pass_a_full_window(depth):
    futures = [rpc.rpc_async(1 - rpc.get_rank(), bounce, (payload(MIB), depth)) for _ in range(5)]
    assert rpc.wait_all(futures) == [depth] * 5


@pytest.mark.farcall(max_message_bytes=MIB, max_tensors=10)
def test_limits_refuse_a_call_by_name_before_memory_is_allocated(farcall_job):
    for make, limit in [
        (lambda: torch.empty(1 << 20).unfold(0, 1 << 19, 1), "max_message_bytes"),
        (lambda: bytes(2 * MIB), "max_message_bytes"),
        (lambda: [torch.ones(1) for _ in range(11)], "max_tensors"),
    ]:
        with pytest.raises(rpc.RpcError, match=f"the call of .*{limit}"):
            rpc.rpc_async(1, echo, (make(),))
        with pytest.raises(rpc.RpcError, match=f"the result of .*{limit}"):
            rpc.rpc_sync(1, make)
    assert rpc.rpc_sync(1, echo, (1,)) == 1


def dive():
    return rpc.rpc_sync(1, dive)


@pytest.mark.farcall(max_threads=8, num_worker_threads=2)
def test_a_call_past_the_thread_limit_is_refused(farcall_job):
    with pytest.raises(rpc.RpcError, match="all 8 threads that max_threads"):
        dive()
    assert rpc.rpc_sync(1, rpc.stats)["threads"] <= 10


def complain():
    raise ValueError("x" * 520_000)


@pytest.mark.farcall(max_message_bytes=MIB)
def test_an_exception_over_the_limit_arrives_cut_short(farcall_job):
    with pytest.raises(rpc.RpcError, match="cannot be rebuilt here. ValueError: xxx"):
        rpc.rpc_sync(1, complain)
    assert rpc.rpc_sync(1, echo, (1,)) == 1


@pytest.mark.farcall_ranks(2)
def test_a_shortage_of_descriptors_loses_no_worker():
    if rpc.get_rank() == 0:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
        try:
            assert [rpc.rpc_sync(1, echo, (number,)) for number in range(50)] == list(range(50))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
