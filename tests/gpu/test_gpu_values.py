"""What arrives, where, and by which route."""

import sys

import pytest
import torch
from on_gpu import (
    SIZES,
    allocated,
    counted,
    counts,
    frames_carried,
    full,
    job,
    kept,
    on,
    only_on_standin,
    recall,
    slowly,
    value_of,
)
from support import echo, eventually, listening_ports

from farcall import rpc

pytestmark = pytest.mark.cuda


def fail_with(tensor):
    raise ValueError(tensor)


@job()
def test_gpu_tensors_of_every_kind(farcall_job):
    grid = torch.rand(50, 61).cuda()
    large = torch.rand(1100, 1100).cuda()
    sent = [grid, grid.t(), grid[::2], grid[3, 4], grid[:0], grid.half(), grid > 0.5, grid.to_sparse(), grid.cpu()]
    sent += [torch.nn.Parameter(grid), torch.rand(3, dtype=torch.complex64).cuda().conj(), large.t(), large[1:, 1:]]
    sent += [grid[:, :1].expand(2, 50, 9)]
    for to in (0, 1):
        for group in (sent, *([each] for each in sent)):
            for tensor, got in zip(group, on(to, echo, group), strict=True):
                assert type(got) is type(tensor)
                assert got.device == tensor.device
                assert got.dtype == tensor.dtype
                assert torch.equal(got.cpu().to_dense(), tensor.cpu().to_dense())
    with pytest.raises(ValueError) as raised:
        on(1, fail_with, full(3))
    assert value_of(raised.value.args[0]) == 3


@job()
def test_what_arrives_has_memory_of_its_own_and_keeps_its_ties(farcall_job):
    grid = torch.rand(64, 64).cuda()
    first, tied, *others = on(1, echo, [grid, grid.t(), *(full(number, 4096) for number in range(50))])
    assert first.data_ptr() == tied.data_ptr()
    assert tied.stride() == (1, 64)
    assert [(value_of(each), each.untyped_storage().nbytes()) for each in others] == [(n, 16384) for n in range(50)]
    with torch.inference_mode():
        assert value_of(on(1, lambda got: got.add_(1), full(1))) == 2


@job({"cpu": 0, 0: "cpu"})
def test_cpu_on_either_side(farcall_job):
    for device, there in (("cpu", "cuda"), ("cuda", "cpu")):
        for size in (0, *SIZES):
            sent = [full(1, size, device), full(2, 3, device)]
            seen, back = on(1, lambda got: (got[0].device.type, got), sent)
            assert seen == there
            assert back[0].device.type == device
            assert back[0].cpu().sum() == size
            assert value_of(back[1]) == 2


@job({0: 1})
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_map_from_one_gpu_to_another(farcall_job):
    for to in (0, 1):
        for size in SIZES:
            seen, back = on(to, lambda got: (str(got.device), got + 1), slowly(1, size))
            assert seen == "cuda:1"
            assert str(back.device) == "cuda:0"
            assert value_of(back) == 2
            fetched = rpc.rpc_async(to, full, (3, size, "cuda:1")).wait()
            assert str(fetched.device) == "cuda:0"
            assert value_of(fetched) == 3
            assert torch.cuda.current_device() == 0
    with pytest.raises(rpc.RpcError, match="cuda:1, and there is no device mapping"):
        on(1, echo, full(1, 4, "cuda:1"))


def test_a_gpu_tensor_without_a_map_is_refused(farcall_job):
    with pytest.raises(rpc.RpcError, match="set_device_map"):
        rpc.rpc_async(1, echo, (full(1),))
    with pytest.raises(rpc.RpcError, match="on 'worker0' add options.set_device_map"):
        on(1, slowly, 1)
    assert value_of(rpc.rpc_async(0, echo, (slowly(2),)).wait()) == 2


def use_the_cpu():
    rpc.remote(0, echo, (torch.ones(1 << 20),)).to_here()
    rpc.RRef(1).local_value()
    rpc.rpc_async(0, torch.ones, (1 << 20,)).then(id).wait()


@only_on_standin
@pytest.mark.also_on_carrier
@pytest.mark.farcall(device_maps={"worker1": {"cpu": "cpu"}}, devices=[0])
def test_a_job_with_no_gpu_in_its_maps_never_loads_the_driver(farcall_job):
    on(1, use_the_cpu)  # Not here, since this process has run other tests.
    assert on(1, counts)["driver_loads"] == 0


@pytest.mark.parametrize("farcall_backend", ["tensorpipe", "direct"], indirect=True)
@job(secret="a GPU map works with a key")
def test_a_gpu_map_opens_no_port_of_tensorpipes(farcall_job):
    assert [value_of(on(1, echo, full(2, size))) for size in SIZES] == [2, 2, 2]
    assert len(on(1, listening_ports)) == 1


@pytest.mark.parametrize("farcall_backend", ["trusting"], indirect=True)
@job()
def test_the_carrier_takes_only_frames_with_large_gpu_tensors(farcall_job):
    on(1, echo, torch.ones(1 << 20))
    on(1, echo, full(1, 4))
    assert frames_carried() == 0
    assert on(1, frames_carried) == 0
    assert value_of(on(1, full, 2)) == 2
    assert frames_carried() == 1
    assert on(1, frames_carried) == 0
    assert value_of(on(1, echo, full(3))) == 3
    assert frames_carried() == 2
    assert on(1, frames_carried) == 1


@job(backend="tensorpipe", carrier="tensorpipe")
def test_gpu_tensors_among_calls_that_are_all_on_the_carrier(farcall_job):
    futures = [rpc.rpc_async(1, full, (number, SIZES[number % 2])) for number in range(40)]
    assert [value_of(each) for each in rpc.wait_all(futures)] == list(range(40))


@pytest.mark.parametrize("farcall_backend", ["trusting"], indirect=True)
@job(to=["worker0"], elastic=True, world_size=1, devices=[0])
def test_a_worker_that_joins_later_has_gpu_tensors_carried_both_ways(farcall_job):
    farcall_job.add("late", 1)
    assert on("late", lambda: (value_of(on("worker0", full, 2)), value_of(on("worker0", echo, full(3))))) == (2, 3)
    assert on("late", frames_carried) == 2


@only_on_standin
@pytest.mark.parametrize("farcall_backend", ["staging"], indirect=True)
@job()
def test_many_tensors_travel_as_one_buffer_and_large_ones_reuse_pinned_memory(farcall_job):
    many = [full(1, 4096) for _ in range(200)]
    large = full(1, 16 << 20)
    on(1, echo, many)
    for worker in (0, 1):
        cost = counted(lambda: on(1, echo, many), worker)
        assert cost["syncs"] == 0
        assert cost["device_copies"] <= 2
        assert cost["bytes_to_host"] == 200 * 16384
    cost = counted(lambda: [on(1, echo, large) for _ in range(3)])
    assert cost["syncs"] == 0
    assert cost["pinned_bytes"] < large.nbytes


def offloadable_weight():
    kept["layer"] = torch.nn.Linear(2, 2).cuda()
    return rpc.RRef(kept["layer"].weight)


@job()
def test_a_reference_follows_its_value_and_keeps_nothing_else(farcall_job):
    weight = on(1, offloadable_weight)
    for device in ("cpu", "cuda", "cpu"):
        on(1, lambda device: recall("layer").to(device) and None, device)
        assert weight.to_here().device.type == device
    cache = rpc.remote(1, lambda: {"large": full(1, SIZES[-1])})
    assert value_of(cache.to_here()["large"]) == 1
    cache.rpc_sync().clear()
    eventually(lambda: on(1, allocated) == 0)
    before = allocated()
    future = rpc.rpc_async(1, lambda: [full(1)])
    future.wait().clear()
    eventually(lambda: allocated() <= before)


@job()
def test_a_function_that_is_sent_by_value_brings_its_gpu_globals(farcall_job):
    main = vars(sys.modules["__main__"])
    main["only_here"] = [slowly(2), full(3, 4)]
    exec("def total():\n    return only_here[0][:4] + only_here[1]", main)
    assert value_of(on(1, main["total"])) == 5
