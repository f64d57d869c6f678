"""Device maps. What needs a GPU is in `tests/gpu`."""

import pytest
import torch
from support import echo

from farcall import rpc
from farcall.rpc import devices
from farcall.rpc.codec.encoder import Terms
from farcall.rpc.devices import CPU, Declared

GPU0 = torch.device("cuda:0")
GPU1 = torch.device("cuda:1")


def test_maps_add_up_and_stay_one_to_one():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"b": {0: 1}})
    options.set_device_map("b", {"cuda:1": "cpu", "cpu": "cuda"})
    assert options.device_maps == {"b": {GPU0: GPU1, GPU1: CPU, CPU: GPU0}}
    for clash in ({0: 2}, {2: 1}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("b", clash)


def test_replies_take_the_reverse_and_devices_follow_from_both_sides():
    job = {"a": Declared(1, [], {"b": {GPU0: GPU1, CPU: GPU0}}), "b": Declared(2, [], {}), "c": Declared(8, [], {})}
    devices.check(job, complete=True)
    assert devices.plan(job["a"], {}).devices == [GPU0]
    assert devices.plan(job["b"], {"a": job["a"].maps["b"]}) == devices.DevicePlan(
        [GPU0, GPU1], {}, {"a": {GPU1: GPU0, GPU0: CPU}}
    )
    assert devices.plan(job["c"], {}) == devices.DevicePlan()
    assert devices.between_gpus(job["a"].maps["b"]) == {GPU0: GPU1}


@pytest.mark.parametrize(
    ("a", "b", "phrase"),
    [
        (Declared(1, [], {"b": {GPU1: GPU0}}), Declared(2, [], {}), "'a' has 1 GPUs"),
        (Declared(2, [], {"b": {GPU0: GPU1}}), Declared(1, [], {}), "'b' has 1 GPUs"),
        (Declared(2, [], {"b": {GPU0: GPU1}}), Declared(2, [GPU0], {}), "'b' left out of `set_devices`"),
        (Declared(2, [], {"z": {GPU0: GPU1}}), Declared(2, [], {}), "invalid target node name"),
    ],
)
def test_bad_maps_are_refused(a, b, phrase):
    with pytest.raises(ValueError, match=phrase):
        devices.check({"a": a, "b": b}, complete=True)


def test_the_advice_for_a_missing_map_is_a_line_for_the_caller():
    request = Terms("a", "b", False, False, {}, 1, 1)
    reply = Terms("a", "b", True, False, {}, 1, 1)
    assert "on 'a' add options.set_device_map('b', {'cuda:1': 'cuda:1'})" in request.advice_for_unmapped(GPU1)
    assert "on 'b' add options.set_device_map('a', " in reply.advice_for_unmapped(GPU1)


def test_the_advice_fits_the_maps_that_there_are():
    assert "('b', {'cuda:1': 'cuda:0'})" in Terms("a", "b", False, False, {}, 1, 1, {GPU1: GPU0}).advice_for_unmapped(
        GPU1
    )
    advice = Terms("b", "a", True, False, {GPU1: GPU0}, 1, 1).advice_for_unmapped(GPU0)
    assert "('b', {'cuda:1': 'cuda:0'})" in advice
    assert "has {'cuda:0': 'cuda:1'} so far" in advice


@pytest.mark.parametrize(
    "options", [{"device_maps": {1: {0: 0}}}, {"device_maps": {"b": [0, 1]}}, {"devices": "cuda:0"}]
)
def test_maps_and_devices_of_the_wrong_shape_are_refused_at_once(options):
    with pytest.raises(TypeError, match="worker's name and a dict|is a list"):
        rpc.TensorPipeRpcBackendOptions(**options)


def both_ways(device_map):
    return dict.fromkeys(("worker0", "worker1"), device_map)


@pytest.mark.farcall(device_maps=both_ways({"cpu": "cpu"}))
def test_a_map_without_gpus_leaves_cuda_alone(farcall_job):
    assert rpc.rpc_sync(1, echo, (torch.ones(2).to_sparse(),)).sum() == 2
    assert not torch.cuda.is_initialized()


def test_a_latecomer_cannot_map_to_a_gpu_that_a_running_worker_did_not_set_up():
    joiner = Declared(1, [], {"server": {GPU0: GPU0}})
    devices.check_ready_for("late", joiner, {"server": Declared(1, [GPU0], {})})
    with pytest.raises(ValueError, match="did not set up"):
        devices.check_ready_for("late", joiner, {"server": Declared(1, [], {})})
