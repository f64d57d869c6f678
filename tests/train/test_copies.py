"""A copy of parameters is from before or after a step on their owner, however it leaves."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import echo, eventually, set_event, until_started, wait_event
from torch import nn

from farcall import rpc
from farcall.rpc.serving.serial.serial_state import lock_of
from farcall.train import DistributedOptimizer, RemoteModule, autograd, remote_recv, remote_send
from farcall.train.engine import commits


class Halting(torch.optim.SGD):
    """Adds 1 to each element, and waits for an event halfway through each tensor."""

    def step(self):
        tensors = [each.data for each in self.param_groups[0]["params"]]
        for tensor in tensors:
            tensor[: len(tensor) // 2] += 1
        wait_event(self.param_groups[0]["event"])
        for tensor in tensors:
            tensor[len(tensor) // 2 :] += 1


def model_of(size):
    return nn.ParameterDict({"weight": nn.Parameter(torch.zeros(size))})


def step(optimizer, model):
    optimizer.step(lambda context_id: autograd.backward(context_id, [model["weight"].sum()]))


def updates():
    return rpc.api._get_current_rpc_agent().packer.updates


def during_a_step(model, event, action, is_held_up=lambda: len(updates()._line) > 1):
    """The step goes on once the action waits for it, or has ended."""
    optimizer = DistributedOptimizer(Halting, [{"params": [rpc.RRef(model["weight"])], "event": event}])
    with ThreadPoolExecutor(2) as pool:
        stepping = pool.submit(step, optimizer, model)
        wait_event(f"{event} started")
        acting = pool.submit(action)
        try:
            eventually(lambda: acting.done() or is_held_up())
        finally:
            set_event(event)
        stepping.result()
        return acting.result()


class SlowToPickle:
    def __reduce__(self):
        wait_event("pickling")
        return int, ()


def send_slowly(parameter):
    rpc._set_rpc_timeout(0.01)
    return rpc.rpc_sync("worker0", len, ([parameter.local_value(), SlowToPickle()],), timeout=0)


def test_a_decided_step_outlasts_a_slow_message_on_its_owner(farcall_job, monkeypatch):
    commit = commits.TwoPhaseChange._commit
    usual_timeout = rpc.get_rpc_timeout()

    def commit_impatiently(change):
        rpc._set_rpc_timeout(0.5)
        try:
            commit(change)
        finally:
            rpc._set_rpc_timeout(usual_timeout)

    monkeypatch.setattr(commits.TwoPhaseChange, "_commit", commit_impatiently)
    parameters = [rpc.remote(worker, nn.Parameter, (torch.ones(2),)) for worker in ("worker0", "worker1")]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [sum(each.to_here().sum() for each in parameters)])
        sending = rpc.rpc_async("worker1", send_slowly, (parameters[1],))
        until_started("worker1", "pickling")
        with pytest.raises(rpc.RpcTimeoutError, match="will still step"):
            optimizer.step(context_id)
    rpc.rpc_sync("worker1", set_event, ("pickling",))
    sending.wait()
    eventually(lambda: [each.to_here().tolist() for each in parameters] == [[0, 0], [0, 0]])


def as_argument(value):
    return rpc.rpc_sync("worker1", echo, (value,))


def fetched(value):
    return rpc.rpc_sync("worker1", rpc.RRef.to_here, (rpc.RRef(value),))


def raise_value(reference):
    raise KeyError(reference.local_value())


def in_an_exception(value):
    try:
        rpc.rpc_sync("worker0", raise_value, (rpc.RRef(value),))
    except KeyError as error:
        return error.args[0]


def sent(value):
    remote_send(value, "worker1")
    return rpc.rpc_sync("worker1", remote_recv, ("worker0",))


def published(value):
    latest = rpc.Latest()
    latest.publish(value)
    return latest.get()[1]


def queued(value):
    queue = rpc.Queue()
    queue.put(value)
    return queue.get()


def stored(value):
    rpc.kv.set("weights", value)
    return rpc.kv.get("weights")


def streamed(value):
    with rpc.stream("worker0", lambda reference: iter([reference.local_value()]), (rpc.RRef(value),)) as stream:
        return next(stream)


def as_a_notebooks_global(model):
    scope = vars(sys.modules["__main__"])
    scope["notebook_model"] = model
    exec("def read_weight():\n    return notebook_model['weight']", scope)
    try:
        return rpc.rpc_sync("worker1", scope["read_weight"])
    finally:
        del scope["notebook_model"], scope["read_weight"]


WAYS = {
    "notebook's global": as_a_notebooks_global,
    "to_here": lambda model: fetched(model["weight"]),
    "state_dict as a result": lambda model: fetched(model.state_dict())["weight"],
    "module as a result": lambda model: fetched(model)["weight"],
    "state_dict as an argument": lambda model: as_argument(model.state_dict())["weight"],
    "module as an argument": lambda model: as_argument(model)["weight"],
    "view with gaps": lambda model: as_argument(model["weight"].detach()[::2]),
    "array": lambda model: torch.from_numpy(as_argument(model["weight"].detach().numpy())),
    "closure": lambda model: rpc.rpc_sync("worker1", lambda: model["weight"]),
    "exception": lambda model: in_an_exception(model["weight"]),
    "remote_send": lambda model: sent(model["weight"]),
    "Latest": lambda model: published(model.state_dict())["weight"],
    "queue": lambda model: queued(model.state_dict())["weight"],
    "kv": lambda model: stored(model.state_dict())["weight"],
    "stream": lambda model: streamed(model.state_dict())["weight"],
}


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_a_copy_waits_for_a_step_that_is_under_way(farcall_job, request, size):
    found = {}
    for name, way in WAYS.items():
        model = model_of(size)
        copy = during_a_step(model, f"{request.node.name} {name}", lambda way=way, model=model: way(model))
        found[name] = copy.unique().tolist()
    assert found == {name: [1] for name in WAYS}


def test_a_parent_s_state_dict_waits_for_a_step_that_is_under_way(farcall_job, request):
    model = model_of(4)
    parent = nn.Sequential(RemoteModule.init_from_module_rref("worker0", rpc.RRef(model)))
    agent = rpc.api._get_current_rpc_agent()
    state = during_a_step(model, request.node.name, parent.state_dict, agent.callee.unanswered)
    assert state["0.weight"].unique().tolist() == [1]


def test_no_step_comes_between_two_remote_modules_of_one_owner(farcall_job):
    first, second = (RemoteModule("worker1", model_of, (4,)) for _ in range(2))
    optimizer = DistributedOptimizer(torch.optim.SGD, first.remote_parameters() + second.remote_parameters(), lr=1)

    def add_one(context_id):
        weights = [each.get_module_rref().rpc_sync()["weight"] for each in (first, second)]
        autograd.backward(context_id, [-sum(weights).sum()])

    between = nn.Identity()
    between.register_state_dict_pre_hook(lambda *_: optimizer.step(add_one))
    state = nn.Sequential(first, between, nn.Sequential(second), first).state_dict()
    assert [each.unique().tolist() for each in state.values()] == [[0], [0], [0]]
    assert nn.Sequential(second).state_dict()["0.weight"].unique().tolist() == [1]


def fill(module_rref, value):
    module_rref.local_value()["weight"].data.fill_(value)


def test_a_remote_module_is_fetched_after_the_hooks_of_its_parents(farcall_job):
    first, second = (RemoteModule("worker1", model_of, (4,)) for _ in range(2))
    block = nn.Sequential(second)
    block.register_state_dict_pre_hook(lambda *_: rpc.rpc_sync(1, fill, (second.get_module_rref(), 5)))
    assert nn.Sequential(first, block).state_dict()["1.0.weight"].unique().tolist() == [5]


@rpc.serial
class Trainer:
    def run(self, optimizer, model, is_copy_waiting):
        set_event("in the method")
        eventually(is_copy_waiting)
        step(optimizer, model)


def test_a_message_with_parameters_and_the_serial_object_that_steps_them_does_not_hang(farcall_job):
    model = model_of(4)
    trainer = Trainer()
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(model["weight"])], lr=1)
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(trainer.run, optimizer, model, lambda: len(lock_of(trainer).tickets) > 1)
        wait_event("in the method")
        weight, _ = rpc.rpc_sync(1, echo, ((model["weight"], trainer),))
        stepping.result()
    assert weight.unique().tolist() == [0]


def test_a_message_without_parameters_does_not_wait(farcall_job, request):
    other = torch.ones(1 << 18)
    assert torch.equal(during_a_step(model_of(4), request.node.name, lambda: fetched(other), lambda: False), other)


def test_a_call_s_timeout_covers_its_wait_for_a_step(farcall_job, request):
    model = model_of(4)
    with pytest.raises(rpc.RpcTimeoutError, match="an optimizer step was changing"):
        during_a_step(model, request.node.name, lambda: rpc.rpc_sync(1, echo, (model,), timeout=0.05), lambda: False)


def test_parameters_are_followed_when_they_move(farcall_job, request):
    model = model_of(4)

    def move_and_send():
        as_argument(model["weight"].sum().detach())  # The worker notes where the parameters are.
        model["weight"].data = model["weight"].data.clone()
        return updates().footprint().overlaps(model.state_dict()["weight"])

    assert during_a_step(model, request.node.name, move_and_send, lambda: False)


def test_a_call_that_waits_with_parameters_in_hand_keeps_its_copy(farcall_job):
    model = model_of(1 << 18)
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(model["weight"])], lr=1)
    agent = rpc.api._get_current_rpc_agent()
    parts = agent.packer.encode(model.state_dict(), agent.me.request_terms).parts
    step(optimizer, model)
    assert not any(bytes(parts[0]))


class Pausing:
    def __init__(self, event):
        self.event = event

    def __reduce__(self):
        return int, (wait_event(self.event, 0),)


def test_a_step_waits_for_a_copy_that_is_under_way(farcall_job, request):
    model = model_of(1 << 18)
    event = request.node.name
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(model["weight"])], lr=1)
    with ThreadPoolExecutor(2) as pool:
        copying = pool.submit(fetched, (model.state_dict(), Pausing(event)))
        wait_event(f"{event} started")
        stepping = pool.submit(step, optimizer, model)
        eventually(lambda: stepping.done() or len(updates()._line) > 1)
        set_event(event)
    assert not copying.result()[0]["weight"].any()


class Reporting(torch.optim.SGD):
    def step(self):
        super().step()
        self.state["reported"] = {"value": as_argument(self.param_groups[0]["params"][0].detach())}


def test_an_optimizer_may_send_its_own_parameters(farcall_job):
    model = model_of(4)
    optimizer = DistributedOptimizer(Reporting, [rpc.RRef(model["weight"])], lr=1)
    step(optimizer, model)
    assert optimizer._shards["worker0"].local_value()._optimizer.state["reported"]["value"].tolist() == [-1] * 4


def test_a_worker_stops_guarding_when_its_last_optimizer_goes(farcall_job):
    model = model_of(4)
    step(DistributedOptimizer(torch.optim.SGD, [rpc.RRef(model["weight"])], lr=1), model)
    eventually(lambda: gc.collect() >= 0 and not updates().sources)
