"""A `Latest` of tensors on a GPU."""

import pytest
import torch
from on_gpu import SIZES, allocated, full, job, on, on_a_side_stream, slowly, value_of

from farcall import rpc

pytestmark = pytest.mark.cuda


def publish_slowly(latest, step=None):
    latest.publish({str(size): slowly(3, size) for size in SIZES} | {"empty": full(0, 0)}, step)


def devices_and_values(latest):
    value = latest.get()[1]
    return {each.device.type for each in value.values()}, {value_of(each) for each in value.values() if len(each)}


def load(latest, device):
    target = {str(size): full(0, size, device) for size in SIZES} | {"empty": full(0, 0, device)}
    addresses = [each.data_ptr() for each in target.values()]
    latest.get_async(into=target).wait()
    assert addresses == [each.data_ptr() for each in target.values()]
    return {value_of(each) for each in target.values() if len(each)}


@job()
def test_a_value_is_kept_on_the_host_and_arrives_on_the_gpu(farcall_job):
    latest = rpc.Latest()
    before = allocated()
    on_a_side_stream(publish_slowly, latest)
    assert allocated() == before
    assert [on(worker, devices_and_values, latest) for worker in (0, 1)] == [({"cuda"}, {3})] * 2


@job({0: "cpu"}, to=["worker0"])
def test_a_reader_needs_a_map_unless_it_has_a_target(farcall_job):
    latest = on(1, rpc.Latest)
    on(1, publish_slowly, latest)
    with pytest.raises(rpc.RpcError, match=r"version 1 from 'worker1'.*set_device_map\('worker1'"):
        latest.get()
    assert load(latest, "cuda") == load(latest, "cpu") == on_a_side_stream(load, latest, "cuda") == {3}


@job()
def test_shards_go_from_gpu_to_gpu(farcall_job):
    latest = rpc.Latest()
    on(1, on_a_side_stream, publish_slowly, latest, 1)
    assert devices_and_values(latest) == ({"cpu"}, {3})
    assert load(latest, "cuda") == {3}


@job()
def test_a_target_is_filled_only_after_the_kernels_that_read_it(farcall_job):
    latest = rpc.Latest()
    latest.publish(full(3))
    target = full(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        total = slowly(1) + target
        latest.get_async(into=target).wait()
        assert (value_of(total), value_of(target)) == (2, 3)
