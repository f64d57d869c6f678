"""`RemoteModule`, alone and beside `DistributedDataParallel`."""

import contextvars
import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from farcall import rpc
from farcall.rpc import hooks
from farcall.train import DistributedOptimizer, RemoteModule, autograd


def linear(seed):
    layer = nn.Linear(3, 3, dtype=torch.float64)
    generator = torch.Generator().manual_seed(seed)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, generator=generator)
    return layer


def batch(seed):
    return torch.randn(5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.farcall(world_size=3)
def test_it_runs_on_its_owner_from_any_worker(farcall_job):
    module = RemoteModule("rank:1/cpu", linear, kwargs={"seed": 1})
    expected = linear(1)(batch(0))
    assert module.get_module_rref().owner_name() == "worker1"
    assert torch.equal(module(batch(0)), expected)
    assert torch.equal(module.forward_async(input=batch(0)).wait(), expected)
    assert torch.equal(rpc.rpc_sync("worker2", module, (batch(0),)), expected)
    with pytest.raises(RuntimeError, match="can only be pickled when using RPC"):
        pickle.dumps(module)


def test_a_forward_pass_on_another_thread_trains_in_a_copy_of_the_context(farcall_job):
    module = RemoteModule("worker1", linear, (0,))
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1.0)
    with ThreadPoolExecutor(1) as pool, autograd.context() as context_id:
        output = pool.submit(contextvars.copy_context().run, module, batch(0)).result()
        autograd.backward(context_id, [output.sum()])
        optimizer.step(context_id)
    assert torch.allclose(module.get_module_rref().to_here().bias, linear(0).bias - 5)


def forward_on_a_thread(module):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(module, batch(0)).result() * 2


@pytest.mark.parametrize("worker", [None, "worker1"])
def test_backward_refuses_a_forward_pass_that_a_thread_made_without_the_context(farcall_job, worker):
    module = RemoteModule("worker1", linear, (0,))
    with autograd.context() as context_id:
        output = rpc.rpc_sync(worker, forward_on_a_thread, (module,)) if worker else forward_on_a_thread(module)
        with pytest.raises(rpc.RpcError, match="called without the context"):
            autograd.backward(context_id, [output.sum()])


def test_a_thread_may_call_a_teacher_without_the_context(farcall_job):
    teacher = torch.no_grad()(RemoteModule("worker1", linear, (0,)).forward)
    student = linear(1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [(student(batch(0)) - forward_on_a_thread(teacher)).sum()])
        assert student.bias in autograd.get_gradients(context_id)


def test_backward_refuses_a_result_that_was_relayed_without_the_context(farcall_job):
    module = RemoteModule("worker0", linear, (0,))
    with autograd.context() as context_id:
        output = forward_on_a_thread(lambda inputs: rpc.rpc_sync("worker1", module, (inputs,)))
        with pytest.raises(rpc.RpcError, match="called without the context"):
            autograd.backward(context_id, [output.sum()])


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def doubled(ref):
    return ref.to_here() * 2


def ref_to_double(tensor):
    return rpc.RRef(tensor * 2)


def ref_to_doubled(ref):
    return rpc.RRef(doubled(ref))


@pytest.mark.parametrize(
    "make",
    [
        lambda hidden, _: rpc.remote("worker1", torch.mul, (hidden, 2)),
        lambda hidden, _: rpc.remote("worker0", torch.mul, (hidden, 2)),
        lambda hidden, _: rpc.rpc_sync("worker1", ref_to_double, (hidden,)),
        lambda _, linked: rpc.remote("worker1", doubled, (linked,)),
        lambda _, linked: rpc.rpc_sync("worker1", ref_to_doubled, (linked,)),
        lambda _, linked: rpc.remote("worker1", on_a_thread, (doubled, linked)),
    ],
    ids=["remote", "to_itself", "kept_by_the_callee", "fetched_by_the_callee", "fetched_and_kept", "callees_thread"],
)
@pytest.mark.parametrize("reader", ["worker0", "worker1"])
def test_backward_refuses_a_value_that_a_thread_made_without_the_context(farcall_job, make, reader):
    with autograd.context() as context_id:
        hidden = linear(0)(batch(0))
        value = on_a_thread(make, hidden, rpc.RRef(hidden))
        output = rpc.rpc_sync(reader, doubled, (value,))
        with pytest.raises(rpc.RpcError, match="called without the context"):
            autograd.backward(context_id, [output.sum()])


def test_backward_refuses_a_result_that_was_fetched_in_a_context_that_has_ended(farcall_job):
    module = RemoteModule("worker1", linear, (0,))
    with autograd.context():
        ended = contextvars.copy_context()
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="called without the context"):
        autograd.backward(context_id, [ended.run(module, batch(0)).sum()])


@pytest.mark.parametrize("how", ["sent", "fetched"])
def test_a_module_that_is_built_from_another_inside_a_context_trains(farcall_job, how):
    recipe = (nn.Sequential, (linear(0),)) if how == "sent" else (rpc.RRef.to_here, (rpc.RRef(linear(0)),))
    with autograd.context() as context_id:
        module = RemoteModule("worker1", *recipe)
        autograd.backward(context_id, [module(batch(0)).sum()])
        assert len(rpc.rpc_sync("worker1", autograd.get_gradients, (context_id,))) == 2


@rpc.batched(2, math.inf)
def size_of_batch(items):
    return [len(items)] * len(items)


def test_a_call_from_beside_a_context_shares_a_batch_with_other_calls(farcall_job):
    first = rpc.rpc_async("worker1", size_of_batch, (0,))
    with autograd.context():
        assert on_a_thread(rpc.rpc_sync, "worker1", size_of_batch, (1,)) == 2
    assert first.wait() == 2


def test_an_output_under_no_grad_can_be_changed_in_place_by_the_next_module(farcall_job):
    model = nn.Sequential(RemoteModule("worker1", linear, (0,)), RemoteModule("worker1", nn.ReLU, (True,)))
    with torch.no_grad():
        output = model(batch(0))
    assert not output.requires_grad
    assert torch.equal(output, linear(0)(batch(0)).relu())


class Coroutine(nn.Linear):
    async def forward(self, inputs):
        return super().forward(inputs), inputs.shape


def test_the_output_of_a_coroutine_under_no_grad_keeps_its_types(farcall_job):
    module = RemoteModule("worker1", Coroutine, (2, 2))
    with torch.no_grad():
        output, shape = module(torch.ones(2))
    assert not output.requires_grad
    assert type(shape) is torch.Size


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, number):
        rpc.rpc_sync("worker0", int)  # Another call gets its chance to come between.
        self.seen.append(number)
        return len(self.seen)


@rpc.serial
class SerialRecorder(Recorder):
    pass


def test_an_inherited_forward_of_a_serial_module_runs_in_order(farcall_job):
    module = RemoteModule("worker1", SerialRecorder)
    futures = []
    for number in range(40):
        with torch.set_grad_enabled(number % 2 == 0):
            futures.append(module.forward_async(number))
    assert rpc.wait_all(futures) == list(range(1, 41))


def test_a_function_that_is_called_as_a_method_takes_its_turn(farcall_job):
    recorder = rpc.remote("worker1", SerialRecorder)
    futures = [hooks.call_as_method(recorder, "rpc_async", Recorder.forward, number) for number in range(40)]
    assert rpc.wait_all(futures) == list(range(1, 41))


@rpc.functions.async_execution
def length_later(value):
    return rpc.rpc_async("worker0", len, (value,))


def test_a_function_that_is_called_as_a_method_may_answer_later(farcall_job):
    assert hooks.call_as_method(rpc.remote("worker1", list, ("ab",)), "rpc_sync", length_later) == 2


def test_a_value_that_a_thread_made_from_plain_inputs_trains(farcall_job):
    layer = rpc.remote("worker1", linear, (0,))
    with autograd.context() as context_id:
        value = on_a_thread(layer.remote().forward, batch(0))
        autograd.backward(context_id, [value.to_here().sum()])
        assert len(rpc.rpc_sync("worker1", autograd.get_gradients, (context_id,))) == 2


def test_what_a_thread_sent_during_one_context_is_a_leaf_in_the_next(farcall_job):
    with autograd.context():
        layer = on_a_thread(rpc.remote, "worker1", nn.Sequential, (linear(0),))
    with autograd.context() as context_id:
        autograd.backward(context_id, [layer.rpc_sync().forward(batch(0)).sum()])
        assert len(rpc.rpc_sync("worker1", autograd.get_gradients, (context_id,))) == 2


def test_the_result_of_a_call_from_before_the_context_is_a_leaf_in_it(farcall_job):
    future = RemoteModule("worker1", linear, (0,)).forward_async(batch(0))
    with autograd.context() as context_id:
        output = future.wait()
        autograd.backward(context_id, [output.sum()])
        assert torch.equal(autograd.get_gradients(context_id)[output], torch.ones_like(output))


def test_a_parent_sets_its_mode_and_sees_only_local_parameters(farcall_job):
    model = nn.Sequential(linear(0), RemoteModule("worker1", nn.Dropout, (1.0,))).float()
    assert list(model.parameters()) == list(model[0].parameters())
    assert "RemoteModule('worker1/cpu')" in repr(model)
    assert model.eval()(torch.ones(3)).all()
    assert not model.train()(torch.ones(3)).any()
    with pytest.raises(ValueError, match="``state_dict`` not supported"):
        model[1].state_dict()


def test_a_bad_device_is_named(farcall_job):
    with pytest.raises(ValueError, match="worker1/cpu"):
        RemoteModule("worker1/cpu/0", linear, (0,))


@pytest.mark.farcall_ranks(2)
def test_it_trains_beside_ddp(tmp_path, monkeypatch):
    rank = rpc.get_rank()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}, {"static_graph": True}):
        # Each rank's remote layer is on the other rank. DDP's search for unused parameters cannot see through it.
        inside = "find_unused_parameters" not in options
        remote = RemoteModule(f"worker{1 - rank}", linear, (10 + rank,))
        own = linear(20 + rank)
        before, between = (own, remote) if inside else (nn.Sequential(own, remote), nn.Identity())
        model = DistributedDataParallel(nn.Sequential(linear(0), between, nn.Tanh(), linear(1)), **options)
        local = [*model.parameters(), *own.parameters()]
        optimizer = DistributedOptimizer(torch.optim.SGD, [*map(rpc.RRef, local), *remote.remote_parameters()], lr=0.1)

        first = linear(0)
        last = linear(1)
        apart = [(linear(20 + r), linear(10 + r)) for r in range(2)]
        whole = [nn.Sequential(*((a, first, b) if inside else (a, b, first)), nn.Tanh(), last) for a, b in apart]
        groups = [{"params": [*first.parameters(), *last.parameters()], "lr": 0.05}]  # DDP averages.
        groups += [{"params": [*a.parameters(), *b.parameters()]} for a, b in apart]
        reference = torch.optim.SGD(groups, lr=0.1)

        for step in range(4):
            extra = step == 2
            with autograd.context() as context_id:
                if extra:
                    with model.no_sync():
                        autograd.backward(context_id, [model(before(batch(99 + rank))).square().mean()])
                autograd.backward(context_id, [model(before(batch(2 * step + rank))).square().mean()])
                optimizer.step(context_id)
            reference.zero_grad()
            for r, each in enumerate(whole):
                for seed in [2 * step + r, 99 + r][: 1 + extra]:
                    each(batch(seed)).square().mean().backward()
            reference.step()

        found = [*local, *(each.to_here() for each in remote.remote_parameters())]
        expected = [each for layer in (first, last, *apart[rank]) for each in layer.parameters()]
        torch.testing.assert_close(found, expected)
        assert all(each.grad is None for each in local)
    rpc.barrier()
    dist.destroy_process_group()


def test_its_source_is_the_program_s_line(farcall_job):
    module = RemoteModule("worker1", linear, (0,))
    assert [each.source.rpartition(":")[0] for each in rpc.rref_report() if each.owner == module.on] == [__file__]


def test_a_kept_constructor_error_is_no_leak(farcall_job, request):
    for worker in ("worker0", "worker1"):
        with pytest.raises(ValueError, match="returns an instance of <class 'list'>") as caught:
            RemoteModule(worker, list)
        request.addfinalizer(caught.exconly)  # Keeps the error until after the leak check.


def test_wrong_constructor_arguments_are_named():
    with pytest.raises(TypeError, match=r"RemoteModule\('worker1', Linear, args="):
        RemoteModule("worker1", nn.Linear(1, 1))
    with pytest.raises(TypeError, match="rank:1/cpu"):
        RemoteModule(1, nn.Linear, (1, 1))


def block(seed):
    return nn.Sequential(linear(seed), nn.BatchNorm1d(3, dtype=torch.float64))


def split_parent(seed):
    return nn.Sequential(linear(seed), nn.Sequential(RemoteModule("worker1", block, (seed + 1,))))


def whole_parent(seed):
    return nn.Sequential(linear(seed), nn.Sequential(block(seed + 1)))


def test_a_parent_freezes_and_thaws_its_remote_modules(farcall_job):
    parent = split_parent(0)
    for wanted in (False, True):
        parent.requires_grad_(wanted)
        remote = [each.to_here() for each in parent[1][0].remote_parameters()]
        assert {each.requires_grad for each in (*remote, *parent.parameters())} == {wanted}


def test_a_parent_s_state_dict_is_that_of_the_same_model_in_one_process(farcall_job):
    torch.testing.assert_close(split_parent(0).state_dict(), whole_parent(0).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_moves_between_split_and_whole_parents(farcall_job, tmp_path, assign):
    for save, load in ((split_parent, split_parent), (split_parent, whole_parent), (whole_parent, split_parent)):
        source = save(0)
        target = load(5)
        source(batch(1))  # It changes the buffers.
        torch.save(source.state_dict(), tmp_path / "saved")
        target.load_state_dict(torch.load(tmp_path / "saved"), assign=assign)
        assert torch.equal(target.eval()(batch(0)), source.eval()(batch(0)))


def test_a_parent_reports_keys_that_do_not_fit_its_remote_module(farcall_job):
    parent = split_parent(0)
    state = parent.state_dict()
    state["1.0.0.extra"] = state.pop("1.0.0.bias")
    assert parent.load_state_dict(state, strict=False) == (["1.0.0.bias"], ["1.0.0.extra"])
    with pytest.raises(RuntimeError, match=r"on 'worker1'(.|\n)*size mismatch for 0.weight"):
        parent.load_state_dict(state | {"1.0.0.weight": torch.ones(1)}, strict=False)


class Versioned(nn.Module):
    _version = 7

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
        self.loaded_version = local_metadata.get("version")


def versioned(version):
    inner = Versioned()
    inner._version = version
    return nn.Sequential(inner)


def test_a_remote_submodule_learns_the_version_that_was_saved(farcall_job):
    old, new = (nn.Sequential(RemoteModule("worker1", versioned, (version,))) for version in (3, 7))
    new.load_state_dict(old.state_dict())
    assert new[0].get_module_rref().to_here()[0].loaded_version == 3


@pytest.mark.farcall_ranks(2)
def test_a_copied_or_unpickled_ddp_module_is_all_reduced(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rpc.get_rank(), world_size=2)
    original = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    for model in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        with autograd.context() as context_id:
            autograd.backward(context_id, [model(torch.tensor([2.0 * rpc.get_rank()])).sum()])
            assert autograd.get_gradients(context_id)[model.module.weight].item() == 1
    rpc.barrier()
    dist.destroy_process_group()
