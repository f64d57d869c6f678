"""A `Latest` with several publishers."""

import pytest
import torch
import torch.distributed as dist
from support import eventually
from test_latest import LARGE, segment_files
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from farcall import rpc
from farcall.rpc.serving.publishing import versions
from farcall.tools.testing import die

four_workers = pytest.mark.farcall(world_size=5)
RANKS = range(1, 5)


def on_all(function, *args):
    return rpc.wait_all([rpc.rpc_async(rank, function, args) for rank in RANKS])


def join_group(path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rpc.get_worker_info().id - 1, world_size=4)


@pytest.fixture
def group(farcall_job, tmp_path):
    on_all(join_group, tmp_path / "group")


def whole_state(seed):
    torch.manual_seed(seed)
    shapes = {"even": (512, 256), "uneven": (7, 5), "some empty": (1, 2), "cube": (3, 5, 2)}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


LAYOUTS = {
    "rows": ([0, 1, 2, 3], [Shard(0)]),
    "columns": ([0, 1, 2, 3], [Shard(1)]),
    "tiles": ([[0, 1], [2, 3]], [Shard(0), Shard(1)]),
    "rows twice": ([[0, 1], [2, 3]], [Shard(0), Shard(0)]),
    "replicas": ([[0, 1], [2, 3]], [Replicate(), Shard(0)]),
    "two ranks": ([1, 3], [Shard(1)]),
}


def sharded_state(seed, layout):
    ranks, placements = LAYOUTS[layout]
    mesh = DeviceMesh("cpu", ranks)
    return {
        name: distribute_tensor(each, mesh, placements, src_data_rank=None) for name, each in whole_state(seed).items()
    }


def publish_state(latest, step, layout):
    return latest.publish(sharded_state(step, layout), step=step)


def check_resharding(latest, step):
    for layout in LAYOUTS:
        target = latest.get(into=sharded_state(-1, layout))[1]
        for name, each in sharded_state(step, layout).items():
            assert torch.equal(target[name].to_local(), each.to_local()), (layout, name)


@four_workers
def test_shards_of_any_layout_arrive_whole_or_in_any_other(group):
    latest = rpc.Latest(publishers=4)
    for step, layout in enumerate(LAYOUTS, 1):
        assert sorted(on_all(publish_state, latest, step, layout)) == [0, 0, 0, step]
        torch.testing.assert_close(latest.get(), (step, whole_state(step)), rtol=0, atol=0)
        on_all(check_resharding, latest, step)


def model_of(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 6), torch.nn.BatchNorm1d(6))


def parallel_model(seed, is_2d):
    model = model_of(seed)
    mesh = (
        DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "tensor")) if is_2d else DeviceMesh("cpu", range(4))
    )
    if is_2d:
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"] if is_2d else mesh)


def publish_model(latest, step, is_2d):
    latest.publish(parallel_model(step, is_2d).state_dict(), step=step)


def output_after_loading(latest, is_2d):
    model = parallel_model(-1, is_2d).eval()
    with torch.no_grad():
        model(torch.ones(2, 6))  # The outermost module stays gathered after this.
        return latest.get(into=model)[1](torch.ones(2, 6))


@four_workers
def test_fsdp_models_publish_and_load(group):
    latest = rpc.Latest(publishers=4)
    for step, is_2d in ((1, False), (2, True)):
        on_all(publish_model, latest, step, is_2d)
        expected = model_of(step).eval()
        torch.testing.assert_close(latest.get(into=model_of(0))[1].state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(on_all(output_after_loading, latest, not is_2d), [expected(torch.ones(2, 6))] * 4)


def publish_wrongly(latest):
    mesh = DeviceMesh("cpu", range(4))
    with pytest.raises(ValueError, match="'sum' is a DTensor of partial values"):
        latest.publish({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, step=1)
    strided = DTensor.from_local(torch.ones(4), mesh, [_StridedShard(0, split_factor=2)])
    with pytest.raises(ValueError, match="'strided' .* is not one box"):
        latest.publish({"strided": strided}, step=1)
    with pytest.raises(TypeError, match="'layers' is a list of DTensors"):
        latest.publish({"layers": list(sharded_state(1, "rows").values())}, step=1)
    with pytest.raises(ValueError, match="The shards of 'even' from 'worker.' do not make one tensor"):
        rpc.Latest().publish(sharded_state(1, "rows"), step=1)


@four_workers
def test_what_would_arrive_incomplete_is_refused(group):
    latest = rpc.Latest(publishers=4)
    on_all(publish_wrongly, latest)
    with pytest.raises(TypeError, match=r"publish\(shards, step=n\)"):
        latest.publish({})
    with pytest.raises(TypeError, match="as a state_dict, not as a Tensor"):
        latest.publish(torch.ones(1), step=1)
    with pytest.raises(ValueError, match="`publishers` is a number"):
        rpc.Latest(publishers=0)
    latest.publish({}, step=7)
    with pytest.raises(rpc.RpcTimeoutError, match="Step 7 has 1 of 4 publishers"):
        latest.get(timeout=0)


def publish_own_key(latest, step):
    name = rpc.get_worker_info().name
    weight = torch.full((LARGE,), float(step))
    return latest.publish({name: {"weight": weight, "tied": weight}, "step": step, "by": name}, step=step)


@pytest.mark.farcall(world_size=4)
def test_a_death_discards_the_incomplete_steps(farcall_job):
    latest = rpc.Latest(publishers=2)
    assert [rpc.rpc_sync(rank, publish_own_key, (latest, 1)) for rank in (2, 1)] == [0, 1]
    state = latest.get()[1]
    assert (list(state), state["by"]) == (["worker1", "step", "by", "worker2"], "worker1")
    assert state["worker2"]["tied"] is state["worker2"]["weight"]
    assert rpc.rpc_sync(1, publish_own_key, (latest, 2)) == 0
    farcall_job.kill("worker2")
    state["worker1"]["weight"].zero_()
    with pytest.raises(rpc.WorkerLostError, match="'worker2'.*shards of version 1"):
        latest.get(into=state)
    assert not state["worker1"]["weight"].any()
    assert [rpc.rpc_sync(rank, publish_own_key, (latest, 2)) for rank in (3, 1)] == [0, 2]
    assert latest.get()[1]["worker3"]["weight"].unique().tolist() == [2]


def free_soon():
    versions.IDLE_MEMORY = 0.05


def test_a_publisher_that_runs_ahead_holds_three_versions_and_none_once_the_latest_is_gone(farcall_job):
    rpc.rpc_sync(1, free_soon)
    latest = rpc.Latest(publishers=2)
    publish_own_key(latest, 0)
    for step in range(10):
        rpc.rpc_sync(1, publish_own_key, (latest, step))
        assert len(rpc.rpc_sync(1, segment_files)) <= 3
    assert [publish_own_key(latest, step) for step in (1, 2, 9)] == [2, 0, 3]
    del latest
    eventually(lambda: not rpc.rpc_sync(1, segment_files))


def test_a_publish_that_fails_on_its_way_leaves_no_version_behind(farcall_job):
    latest = rpc.rpc_sync(1, rpc.Latest)
    for step in range(5):
        with pytest.raises(rpc.SerializationError):
            latest.publish({"weight": torch.ones(LARGE), OnlyHere(): torch.ones(1)}, step=step)
    assert len(segment_files()) == 1


class OnlyHere:
    def __reduce__(self):
        return only_on_rank_0, ()


def only_on_rank_0():
    assert rpc.get_rank() == 0


def publish_and_lose_the_owner(latest):
    ask = latest._ask

    def ask_then_kill(method, *args):
        answer = ask(method, *args)
        if method == "add_shards":
            rpc.rpc_async(1, die).exception()
        return answer

    latest._ask = ask_then_kill
    return latest.publish({"weight": torch.ones(3)}, step=1)


def test_a_publish_that_has_made_its_version_succeeds_though_the_owner_then_goes(farcall_job):
    assert publish_and_lose_the_owner(rpc.rpc_sync(1, rpc.Latest)) == 1
