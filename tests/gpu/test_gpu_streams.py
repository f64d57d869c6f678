"""Order comes from events: no thread waits for a stream, and no tensor is read too early or reused too soon."""

import asyncio
import dataclasses
import gc

import pytest
import torch
from on_gpu import IS_STANDIN, SIZES, full, job, keep, keep_busy, kept, on, on_a_side_stream, recall, slowly, value_of
from support import echo
from torch.testing._internal.two_tensor import TwoTensor

from farcall import rpc
from farcall.rpc import streams
from farcall.train import remote_recv, remote_send

pytestmark = pytest.mark.cuda
either_way = pytest.mark.parametrize(
    "call_streams", [pytest.param(each, marks=job(call_streams=each)) for each in (False, True)]
)


@rpc.functions.async_execution
def later_on_a_side_stream():
    future = torch.futures.Future(devices=["cuda:0"])
    on_a_side_stream(lambda: future.set_result(slowly(4)))
    return future


async def add_after_a_pause(tensor):
    late = slowly(1)
    await asyncio.sleep(0)
    return tensor + late


@rpc.batched(2, max_wait=30)
def add_up(tensors):
    return [tensors[0] + tensors[1]] * 2


@rpc.functions.async_execution
def join_a_batch(value):
    return add_up(slowly(value))


@either_way
def test_a_reader_follows_the_writer(farcall_job, call_streams):
    for size in SIZES:
        assert on_a_side_stream(lambda size: value_of(on(1, echo, slowly(1, size))), size) == 1
    chained = rpc.rpc_async(1, slowly, (2,)).then(lambda done: done.value() + slowly(1))
    assert on_a_side_stream(lambda: value_of(torch.futures.wait_all([chained])[0])) == 3
    assert value_of(on(1, later_on_a_side_stream)) == 4
    assert value_of(rpc.remote(1, slowly, (5,)).to_here()) == value_of(rpc.remote(1, slowly, (4,)).rpc_sync().add(1))
    assert value_of(on(1, rpc.RRef.to_here, on_a_side_stream(lambda: rpc.RRef(slowly(6))))) == 6
    local = rpc.RRef(slowly(7))
    assert on_a_side_stream(lambda: value_of(local.local_value())) == 7
    assert value_of(on(1, add_after_a_pause, slowly(7))) == 8
    assert list(map(value_of, rpc.wait_all([rpc.rpc_async(1, join_a_batch, (each,)) for each in (4, 5)]))) == [9, 9]
    on_a_side_stream(lambda: rpc.kv.set("key", slowly(10)))
    assert value_of(on(1, rpc.kv.get, "key")) == 10


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    itself: object = None


def boxed(value, size):
    box = Box(full(value, size))
    box.itself = box
    return box


def unbox(box):
    tensor = box.tensor
    box.tensor = None
    return tensor


def by_remote_recv(value, size):
    on(1, lambda: remote_send(full(value, size), "worker0"))
    return remote_recv("worker1")


def by_local_reference(value, size):
    reference = rpc.remote(0, boxed, (value, size))
    return unbox(reference.local_value())


HANDOVERS = [
    lambda value, size: on(1, full, value, size),
    lambda value, size: unbox(rpc.rpc_async(1, boxed, (value, size)).wait()),
    lambda value, size: rpc.remote(1, full, (value, size)).to_here(),
    by_local_reference,
    by_remote_recv,
]


@job()
def test_the_memory_of_a_received_tensor_is_not_reused_while_its_stream_reads_it(farcall_job):
    for receive in HANDOVERS:
        for size in SIZES[:2]:
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                received = receive(1, size)
                keep_busy(0.5)
                copy = received + 0
            del received
            for _ in range(12):
                receive(7, size)
            side.synchronize()
            assert value_of(copy) == 1, (receive, size)


@pytest.mark.parametrize("view", [torch.conj, lambda tensor: tensor.conj().imag])
def test_the_memory_of_a_conjugate_view_is_neither_kept_nor_reused_while_a_stream_reads_it(view):
    gc.collect()
    before = torch.cuda.memory_allocated()
    tensor = view(torch.zeros(4096, dtype=torch.complex64).cuda())
    address = tensor.untyped_storage().data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        streams.protect([tensor])
        keep_busy(0.5)
    del tensor
    assert torch.cuda.memory_allocated() == before
    assert torch.empty(4096, dtype=torch.complex64, device="cuda").data_ptr() != address


def nested(buffer):
    sizes = torch.tensor([[1], [len(buffer) - 1]])
    return torch._nested_view_from_buffer(buffer, sizes, torch.ones_like(sizes), torch.tensor([0, 1]))


def kept_from(transform):
    def keep_inside(buffer):
        inner = []
        transform(lambda tensor: inner.append(tensor.conj()) or tensor.real.sum())(buffer)
        return inner.pop()

    return keep_inside


def subclass_kept_from_vmap(buffer):
    inner = []
    torch.vmap(lambda tensor: inner.append(tensor) or tensor)(TwoTensor(buffer, buffer))
    return inner.pop()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("wrap", [nested, kept_from(torch.vmap), kept_from(torch.func.grad), subclass_kept_from_vmap])
def test_nor_is_that_of_a_tensor_whose_own_record_stream_raises(wrap):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    buffer = torch.zeros(1 << 18, dtype=torch.complex64).cuda()
    address = buffer.data_ptr()
    tensor = wrap(buffer)
    del buffer
    gc.collect()  # The first `torch.func.grad` of a process leaves its argument in a cycle.
    with torch.cuda.stream(torch.cuda.Stream()):
        streams.protect(tensor)
        keep_busy(0.5)
    del tensor
    assert torch.cuda.memory_allocated() == before
    assert torch.empty(1 << 18, dtype=torch.complex64, device="cuda").data_ptr() != address


@job()
def test_a_send_does_not_wait_for_the_stream_and_takes_the_tensor_in_its_order(farcall_job):
    messages = [[full(1, size)] for size in SIZES] + [[full(1, 9), full(1, 9)]]
    for tensors in messages:  # A GPU may wait when it first loads a kernel.
        on(1, echo, [each.add_(0) for each in tensors])
    busy = keep_busy()
    futures = [rpc.rpc_async(1, echo, (tensors,)) for tensors in messages]
    remote_send(messages[0][0], "worker1")
    for tensors in messages:
        tensors[0].add_(1)
    assert on(1, echo, 1) == 1
    assert not busy.query()
    assert [value_of(each[0]) for each in rpc.wait_all(futures)] == [1] * len(messages)
    assert value_of(on(1, remote_recv, "worker0")) == 1


@job()
def test_a_transfer_does_not_wait_for_another_stream(farcall_job):
    def round_trips():
        return [value_of(rpc.rpc_async(1, echo, (full(1, size),)).wait()) for size in SIZES]

    on_a_side_stream(round_trips)
    busy = keep_busy(3)
    assert on_a_side_stream(round_trips) == [1] * len(SIZES)
    assert not busy.query()


def send_and_drop(size):
    tensor = full(1, size)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        keep_busy(0.3)
        return rpc.rpc_async(1, echo, (tensor,))


class MovesItself:
    def __getstate__(self):
        return {"on the CPU": torch.ones(1 << 14), "on the GPU": full(1, 1 << 14)}

    def __setstate__(self, state):
        self.total = state["on the CPU"].cuda()
        keep_busy(0.2)
        self.total.add_(state["on the GPU"])


@job()
def test_neither_a_tensor_that_is_dropped_nor_one_that_is_made_in_unpickling_is_spoilt(farcall_job):
    for size in SIZES:
        future = send_and_drop(size)
        others = [full(9, size) for _ in range(8)]
        assert value_of(future.wait()) == 1
        assert value_of(others[0]) == 9
    assert value_of(rpc.rpc_async(1, MovesItself).wait().total) == 2
    assert on_a_side_stream(lambda: value_of(rpc.rpc_async(1, MovesItself).wait().total)) == 2


@rpc.serial
class Counter:
    def __init__(self):
        self.total = full(0)

    def add(self):
        keep_busy(0.02)
        return self.total.add_(1)


def stream_in_use():
    return torch.cuda.current_stream().cuda_stream


async def leave_a_stream_set():
    torch.cuda.set_stream(torch.cuda.Stream())


async def stream_of_coroutine():
    return stream_in_use()


@job(num_worker_threads=1)
def test_functions_share_the_default_stream_so_serial_orders_their_kernels(farcall_job):
    on(1, full, 1, 4)
    on(1, lambda: torch.cuda.set_stream(torch.cuda.Stream()))
    on(1, leave_a_stream_set)
    assert on(1, stream_in_use) == on(1, stream_of_coroutine) == torch.cuda.default_stream().cuda_stream
    counter = rpc.remote(1, Counter)
    assert list(map(value_of, rpc.wait_all([counter.rpc_async().add() for _ in range(8)]))) == list(range(1, 9))


def slow_result():
    kept["busy"] = keep_busy(5)
    return kept["tensor"]


@job(call_streams=True)
def test_with_call_streams_a_reply_does_not_wait_for_another_calls_kernels(farcall_job):
    on(1, lambda: keep("tensor", full(1)))  # The first of each may wait.
    on(1, full, 1, 4)
    on(1, full, 1, 1 << 14)
    assert len({on(1, stream_in_use), on(1, stream_of_coroutine), torch.cuda.default_stream().cuda_stream}) == 3
    made = rpc.remote(1, slow_result)
    made._get_future().wait()
    slow = rpc.rpc_async(1, rpc.RRef.local_value, (made,))
    for size in (4, 1 << 14) * (17 if IS_STANDIN else 2):  # A real GPU has fewer queues than there are streams.
        assert on(1, full, 2, size).cpu()[-1] == 2
    assert not on(1, lambda: recall("busy").query())
    assert value_of(slow.wait()) == 1
