"""A model split over three workers, checked against the same model in one process."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import echo
from torch import nn
from torch.optim import LBFGS, SGD, Adam, lr_scheduler

from farcall import rpc
from farcall.rpc import hooks
from farcall.train import DistributedOptimizer, RemoteModule, autograd
from farcall.train.engine import contexts
from farcall.train.engine.blocks import OutsideContexts
from farcall.train.engine.incarnations import own_incarnation

three_workers = pytest.mark.farcall(world_size=3)


def stage(seed):
    layer = nn.Linear(4, 4, dtype=torch.float64)
    generator = torch.Generator().manual_seed(seed)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, generator=generator)
    return nn.Sequential(layer, nn.Tanh())


def loss_of(model, step):
    inputs = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return (model(inputs) - inputs).square().mean()


class Whole:
    def __init__(self):
        self.model = nn.Sequential(*map(stage, range(3)))
        self.parameters = list(self.model.parameters())

    def optimizer(self, kind, parameters, **options):
        return kind(parameters, **options)

    def step(self, optimizer, step, max_norm=None, norm_type=2):
        optimizer.zero_grad()
        loss_of(self.model, step).backward()
        norm = max_norm and nn.utils.clip_grad_norm_(self.parameters, max_norm, norm_type)
        optimizer.step()
        return norm

    def weights(self):
        return self.parameters


class Split:
    def __init__(self):
        self.model = nn.Sequential(stage(0), *(RemoteModule(f"worker{rank}", stage, (rank,)) for rank in (1, 2)))
        remote = [each for module in self.model[1:] for each in module.remote_parameters()]
        self.parameters = [*map(rpc.RRef, self.model.parameters()), *remote]

    def optimizer(self, kind, parameters, **options):
        return DistributedOptimizer(kind, parameters, **options)

    def step(self, optimizer, step, max_norm=None, norm_type=2):
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss_of(self.model, step)])
            norm = max_norm and optimizer.clip_grad_norm_(context_id, max_norm, norm_type)
            optimizer.step(context_id)
        return norm

    def weights(self):
        return [each.to_here() for each in self.parameters]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)


@three_workers
def test_weights_equal_those_of_one_process_after_100_steps(farcall_job):
    for kind, options in ((SGD, {"momentum": 0.9}), (Adam, {"fused": True})):
        both = Whole(), Split()
        for run in both:
            optimizer = run.optimizer(kind, run.parameters, lr=0.02, **options)
            for step in range(100):
                run.step(optimizer, step)
        assert_same_weights(*both)
        assert not torch.equal(both[0].weights()[-1], Whole().weights()[-1])


@three_workers
def test_groups_schedulers_and_clipping_act_as_in_one_process(farcall_job):
    def train(run):
        weights = run.parameters[0::2]
        biases = run.parameters[1::2]
        groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": biases[:1], "lr": 0.3}]
        optimizer = run.optimizer(SGD, groups, lr=0.1, momentum=0.5)
        optimizer.add_param_group({"params": weights[2:] + biases[1:], "nesterov": True})  # It brings a new owner.
        scheduler = lr_scheduler.OneCycleLR(optimizer, max_lr=[0.1, 0.2, 0.3], total_steps=20)
        norms = []
        for step in range(20):
            norms.append(run.step(optimizer, step, *[(0.1, 2), (0.05, math.inf), (1e6, 1)][step % 3]))
            scheduler.step()
        return norms, run.weights()

    torch.testing.assert_close(train(Split()), train(Whole()))


@three_workers
def test_a_resumed_run_continues_exactly_also_in_one_process(farcall_job, tmp_path):
    def start(run):
        groups = [{"params": run.parameters[::-2], "lr": 0.05}, {"params": run.parameters[::2]}]
        optimizer = run.optimizer(Adam, groups, lr=0.01)
        return run, optimizer, lr_scheduler.StepLR(optimizer, 5, gamma=0.5)

    def train(run, optimizer, scheduler, steps):
        for step in steps:
            run.step(optimizer, step)
            scheduler.step()

    original = start(Split())
    train(*original, range(10))
    torch.save([original[0].weights(), original[1].state_dict(), original[2].state_dict()], tmp_path / "saved")
    train(*original, range(10, 20))

    for resumed in (start(Split()), start(Whole())):
        weights, *states = torch.load(tmp_path / "saved")
        for parameter, value in zip(resumed[0].parameters, weights, strict=True):
            if isinstance(parameter, rpc.RRef):
                rpc.rpc_sync(parameter.owner(), assign, (parameter, value))
            else:
                parameter.data.copy_(value.detach())
        for each, state in zip(resumed[1:], states, strict=True):
            each.load_state_dict(state)
        train(*resumed, range(10, 20))
        assert_same_weights(original[0], resumed[0])


@three_workers
@pytest.mark.parametrize(
    ("kind", "options"),
    [(LBFGS, {"max_iter": 4}), (LBFGS, {"max_iter": 4, "line_search_fn": "strong_wolfe"}), (Adam, {})],
)
def test_steps_with_a_closure_equal_those_of_one_process_also_when_resumed(farcall_job, kind, options):
    whole = Whole()
    split = Split()

    def here():
        whole.model.zero_grad()
        loss = loss_of(whole.model, 0)
        loss.backward()
        return loss

    def across(context_id):
        loss = loss_of(split.model, 0)
        autograd.backward(context_id, [loss])
        return loss

    def start(run):
        return run.optimizer(kind, run.parameters[::2] + run.parameters[1::2], lr=0.1, **options)

    expected = start(whole)
    found = start(split)
    for rate in (0.1, 0.2, 0.05):
        expected.param_groups[0]["lr"] = rate
        found.param_groups[0]["lr"] = rate
        state = found.state_dict()
        found = start(split)
        found.load_state_dict(state)
        assert found.step(across).item() == expected.step(here).item()
        assert_same_weights(whole, split)


class Fussy(SGD):
    def step(self):
        if self.param_groups[0]["lr"] > 10:
            raise OverflowError
        super().step()


def test_a_setting_that_is_changed_back_reaches_the_owners(farcall_job):
    parameter = rpc.remote("worker1", zero)
    optimizer = DistributedOptimizer(Fussy, [parameter], lr=1)
    group = optimizer.param_groups[0]
    with autograd.context() as context_id:
        autograd.backward(context_id, [parameter.to_here()])
        group["lr"] = 5
        optimizer.state_dict()
        group["lr"] = 1
        optimizer.step(context_id)
        group["lr"] = 50
        with pytest.raises(OverflowError):
            optimizer.step(context_id)
        group["lr"] = 1
        optimizer.step(context_id)
    assert parameter.to_here().item() == -2


def step_once(optimizer, parameter):
    optimizer.step(lambda context_id: autograd.backward(context_id, [parameter.to_here().sum()]))


@three_workers
def test_each_copy_of_an_optimizer_applies_the_rate_that_it_shows(farcall_job):
    parameter = rpc.remote("worker1", zero)
    optimizer = DistributedOptimizer(SGD, [parameter], lr=1.0)
    for worker, rate in (("worker2", 0.25), ("worker2", 1.0), ("worker1", 16.0), (None, 1.0)):
        optimizer.param_groups[0]["lr"] = rate
        if worker:
            rpc.rpc_sync(worker, step_once, (optimizer, parameter))
        else:
            step_once(optimizer, parameter)
    assert parameter.to_here().item() == -18.25


class Counting(SGD):
    """It keeps a running value in its group, and one that differs between owners."""

    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.param_groups[0].update(steps=0, home=rpc.get_worker_info().name)

    def step(self):
        assert self.param_groups[0]["home"] == rpc.get_worker_info().name
        self.param_groups[0]["steps"] += 1


def test_an_optimizer_s_own_values_in_its_groups_are_left_alone(farcall_job):
    parameter = rpc.remote("worker1", zero)
    optimizer = DistributedOptimizer(Counting, [parameter, rpc.RRef(zero())], lr=1.0)
    for _ in range(3):
        rpc.rpc_sync("worker1", step_once, (optimizer, parameter))
    assert optimizer.state_dict()["param_groups"][0]["steps"] == 3


def test_a_copy_that_lacks_a_group_refuses_to_step_or_add_one(farcall_job):
    parameter = rpc.remote("worker1", zero)
    optimizer = DistributedOptimizer(SGD, [parameter], lr=1.0)
    stale = rpc.rpc_sync("worker1", echo, (optimizer,))
    optimizer.add_param_group({"params": [rpc.remote("worker1", zero)]})
    with pytest.raises(ValueError, match="another copy"):
        stale.add_param_group({"params": [rpc.remote("worker1", zero)]})
    with pytest.raises(ValueError, match="another copy"):
        step_once(stale, parameter)


def lbfgs_step(optimizer, parameter, meanwhile=None):
    def closure(context_id):
        loss = (parameter.to_here() - 3).pow(4).sum()
        autograd.backward(context_id, [loss])
        if meanwhile is not None:
            with OutsideContexts():
                meanwhile()
        return loss

    optimizer.step(closure)


@three_workers
def test_copies_of_lbfgs_share_its_history(farcall_job):
    ends = []
    for trainer in (None, "worker2"):
        parameter = rpc.remote("worker1", zero)
        optimizer = DistributedOptimizer(LBFGS, [parameter], max_iter=2)
        for _ in range(3):
            if trainer:
                rpc.rpc_sync(trainer, lbfgs_step, (optimizer, parameter))
            else:
                lbfgs_step(optimizer, parameter)
        ends.append((parameter.to_here().item(), optimizer.state_dict()["state"][0]["n_iter"]))
    assert ends[0] == ends[1]


class Setting(SGD):
    """torch's count of a tensor's changes does not see this."""

    def step(self):
        self.param_groups[0]["params"][0].data.fill_(100)


def fill_in_place(parameter):
    parameter.local_value().detach().fill_(100)


@pytest.mark.parametrize("by_optimizer", [True, False])
def test_lbfgs_does_not_undo_another_trainer_s_step(farcall_job, by_optimizer):
    parameter = rpc.remote("worker1", zero)

    def meanwhile():
        if by_optimizer:
            step_once(DistributedOptimizer(Setting, [parameter]), parameter)
        else:
            rpc.rpc_sync("worker1", fill_in_place, (parameter,))

    with pytest.raises(rpc.RpcError, match="in the middle of this LBFGS step"):
        lbfgs_step(DistributedOptimizer(LBFGS, [parameter, rpc.RRef(zero())]), parameter, meanwhile)
    assert parameter.to_here().item() == 100


@pytest.mark.parametrize("slope", [math.inf, math.nan])
def test_clipping_can_refuse_a_norm_that_is_not_finite(farcall_job, slope):
    parameter = rpc.remote("worker1", zero)
    optimizer = DistributedOptimizer(SGD, [parameter], lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [parameter.to_here().sum() * slope])
        with pytest.raises(RuntimeError, match="non-finite"):
            optimizer.clip_grad_norm_(context_id, 1.0, error_if_nonfinite=True)


def test_clipping_passes_over_an_owner_that_the_context_never_reached(farcall_job):
    local = zero()
    optimizer = DistributedOptimizer(SGD, [rpc.remote("worker1", zero), rpc.RRef(local)], lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [local.sum() * 4])
        assert optimizer.clip_grad_norm_(context_id, 1.0).item() == 4
        optimizer.step(context_id)
    assert local.item() == pytest.approx(-1)


def assign(rref, value):
    rref.local_value().data.copy_(value.detach())


def zero():
    return torch.zeros(1, requires_grad=True)


def descend(parameter, slope):
    optimizer = DistributedOptimizer(SGD, [parameter], lr=1)
    for _ in range(30):
        with autograd.context() as context_id:
            autograd.backward(context_id, [parameter.to_here().sum() * slope])
            optimizer.step(context_id)


@three_workers
def test_trainers_on_a_shared_parameter_do_not_mix_their_gradients(farcall_job):
    parameter = rpc.remote("worker1", zero)
    others = [rpc.rpc_async(worker, descend, (parameter, slope)) for worker, slope in (("worker1", 1), ("worker2", 64))]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(descend, parameter, 4096).result()
    rpc.wait_all(others)
    assert parameter.to_here().item() == -30 * (1 + 64 + 4096)
    assert rpc.rpc_sync("worker1", lambda rref: rref.local_value().grad, (parameter,)) is None


def test_sparse_gradients_are_clipped_and_applied(farcall_job):
    table = RemoteModule("worker1", nn.Embedding.from_pretrained, (torch.zeros(3, 1), False), {"sparse": True})
    optimizer = DistributedOptimizer(SGD, table.remote_parameters(), lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [table(torch.tensor([0, 0, 0, 2])).sum(), table(torch.tensor([2, 2, 2])).sum()])
        assert optimizer.clip_grad_norm_(context_id, 1).item() == pytest.approx(5)
        optimizer.step(context_id)
    assert table(torch.arange(3)).flatten().tolist() == pytest.approx([-0.6, 0, -0.8])


def test_a_group_that_one_owner_refuses_is_added_nowhere(farcall_job):
    remote = rpc.remote("worker1", zero)
    local = zero()
    extra = zero()
    optimizer = DistributedOptimizer(SGD, [remote, rpc.RRef(local)], lr=1)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [rpc.RRef(extra), remote]})
    with autograd.context() as context_id:
        autograd.backward(context_id, [local + extra])
        optimizer.step(context_id)
    assert local.item() == -1
    assert extra.item() == 0


def test_mistakes_are_named(farcall_job):
    parameter = rpc.remote("worker1", zero)
    with pytest.raises(TypeError, match=r"rpc.RRef\(parameter\)"):
        DistributedOptimizer(SGD, [zero()], lr=1)
    with pytest.raises(ValueError, match="empty parameter list"):
        DistributedOptimizer(SGD, [], lr=1)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(SGD, [parameter], lr=-1)
    with pytest.raises(TypeError, match=r"step\(closure\)"):
        DistributedOptimizer(LBFGS, [parameter]).step(7)
    with pytest.raises(ValueError, match="one parameter group"):
        DistributedOptimizer(LBFGS, [parameter]).add_param_group({"params": [rpc.RRef(zero())]})
    optimizer = DistributedOptimizer(SGD, [parameter], lr=1)
    with pytest.raises(rpc.RpcError, match="Could not find autograd context"):
        optimizer.step(7)
    with pytest.raises(ValueError, match="same groups"):
        optimizer.load_state_dict(SGD([zero(), zero()]).state_dict())


@pytest.mark.filterwarnings("error:DistributedOptimizer.step")
def test_a_step_without_gradients_warns_once(farcall_job):
    local = zero()
    optimizer = DistributedOptimizer(SGD, [rpc.RRef(local), rpc.remote("worker1", zero)], lr=1)
    optimizer.step(lambda context_id: autograd.backward(context_id, [local.sum()]))  # One owner's is enough.
    with autograd.context() as context_id:
        local.sum().backward()
        with pytest.warns(UserWarning, match="in place of loss.backward") as caught:
            optimizer.step(context_id)
        optimizer.step(context_id)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="found no gradient"):
        DistributedOptimizer(LBFGS, [rpc.RRef(local)]).step(lambda context_id: local.sum())


def test_an_optimizer_instance_is_named():
    with pytest.raises(TypeError, match=r"DistributedOptimizer\(SGD, params_rref"):
        DistributedOptimizer(SGD([zero()]), [])


def gradients_in(context_id, creator):
    return hooks.state(contexts.Contexts).gradients_in(context_id, creator)


def test_an_owner_tells_a_context_that_never_reached_it_from_one_that_has_ended(farcall_job):
    creator = own_incarnation()
    with autograd.context() as context_id, OutsideContexts():
        assert rpc.rpc_sync("worker1", gradients_in, (context_id, creator)) == {}
        with pytest.raises(rpc.RpcError, match="Could not find autograd context"):
            rpc.rpc_sync("worker1", gradients_in, (context_id, (creator[0], creator[1] + 99)))
    hooks.state(contexts.Contexts).add_holder(context_id, "worker1")  # It is told of the end.
    with pytest.raises(rpc.RpcError, match="Could not find autograd context"):
        while rpc.rpc_sync("worker1", gradients_in, (context_id, creator)) == {}:
            pass


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["worker0", "worker1"])
def test_zero_grad_drops_only_its_own_parameters_gradients_from_the_context(farcall_job, owner, set_to_none):
    cleared, kept = [rpc.remote(owner, nn.Parameter, (torch.zeros(()),)) for _ in range(2)]
    optimizer = DistributedOptimizer(SGD, [cleared], lr=1)
    with autograd.context() as context_id:
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            autograd.backward(context_id, [cleared.to_here() + kept.to_here()])
            optimizer.step(context_id)
        DistributedOptimizer(SGD, [kept], lr=1).step(context_id)
    assert cleared.to_here() == -3
    assert kept.to_here() == -3


@pytest.mark.parametrize("edit", [lambda groups: groups.pop(), lambda groups: groups[0]["params"].pop()])
def test_an_edit_to_the_lists_of_parameters_is_refused(farcall_job, edit):
    optimizer = DistributedOptimizer(SGD, RemoteModule("worker1", stage, (0,)).remote_parameters(), lr=1)
    edit(optimizer.param_groups)
    with autograd.context() as context_id, pytest.raises(ValueError, match="were edited"):
        optimizer.step(context_id)


@three_workers
def test_a_context_whose_zero_grad_failed_refuses_a_step(farcall_job):
    parameters = [rpc.remote(owner, nn.Parameter, (torch.zeros(()),)) for owner in ("worker1", "worker2")]
    survivor = DistributedOptimizer(SGD, parameters[:1], lr=1)
    both = DistributedOptimizer(SGD, parameters, lr=1)
    with autograd.context() as context_id:
        farcall_job.kill("worker2")
        with pytest.raises(rpc.WorkerLostError):
            both.zero_grad()
        with pytest.raises(rpc.RpcError, match="zero_grad failed"):
            survivor.step(context_id)


def test_the_state_cannot_be_reset_by_assignment(farcall_job):
    optimizer = DistributedOptimizer(Adam, RemoteModule("worker1", stage, (0,)).remote_parameters())
    with pytest.raises(AttributeError, match="on the owners"):
        optimizer.state = {}
