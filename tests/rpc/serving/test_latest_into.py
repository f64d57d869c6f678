"""`Latest.get(into=...)`."""

import copy

import pytest
import torch
from torch import nn

from farcall import rpc


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(1000, 100)
        self.norm = nn.BatchNorm1d(100)
        self.head = nn.Linear(100, 1000)
        self.head.weight = self.embedding.weight
        self.norm(torch.randn(4, 100))
        self.notes = {"seed": seed, "history": torch.zeros(seed)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@pytest.fixture(params=[None, 1], ids=["whole", "shards"])
def publish(request, farcall_job):
    def publish(value):
        latest = rpc.rpc_sync(1, rpc.Latest)
        rpc.rpc_sync(1, latest.publish, (value, request.param))
        return latest

    return publish


@pytest.mark.parametrize("wait", [rpc.Latest.get, lambda *args, **kwargs: rpc.Latest.get_async(*args, **kwargs).wait()])
def test_a_module_is_filled_in_place(publish, wait):
    model = Model(1)
    addresses = [each.data_ptr() for each in model.parameters()]
    assert wait(publish(Model(2).state_dict()), into=model) == (1, model)
    torch.testing.assert_close(model.state_dict(), Model(2).state_dict(), rtol=0, atol=0)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert model.head.weight is model.embedding.weight
    assert all(each.requires_grad and each.is_leaf for each in model.parameters())


def test_a_published_module_fills_a_module(farcall_job):
    latest = rpc.Latest()
    latest.publish(Model(2))
    torch.testing.assert_close(latest.get(into=Model(1))[1].state_dict(), Model(2).state_dict())


def test_nested_dicts_are_filled_and_their_other_entries_replaced(publish):
    with torch.inference_mode():
        frozen = torch.zeros(2)
    columns = torch.zeros(3, 2).T
    target = {
        "step": 0,
        "policy": nn.Linear(2, 2),
        "more": {"frozen": frozen, "columns": columns, "none": torch.ones(0)},
    }
    policy = nn.Linear(2, 2).state_dict()
    more = {"frozen": torch.ones(2), "columns": torch.arange(6.0).view(2, 3), "none": torch.ones(0)}
    assert publish({"step": 7, "policy": policy, "more": more}).get(into=target)[1] is target
    torch.testing.assert_close([target["step"], target["policy"].state_dict(), target["more"]], [7, policy, more])
    assert target["more"]["frozen"] is frozen
    assert target["more"]["columns"] is columns


def test_hooks_that_change_the_state_dict_run(publish):
    def halve(module, state, *_):
        state["weight"] = state["weight"].half()

    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    for each in (source, target):
        each.register_state_dict_post_hook(halve)
    publish(source.state_dict()).get(into=target)
    assert torch.equal(target.weight, source.weight.half().float())


MISMATCHES = {
    "'head.bias' is missing from the version": lambda state: state.pop("head.bias"),
    "'surplus' is missing from the target": lambda state: state.update(surplus=torch.ones(1)),
    r"'head.bias' is .* shape \(1,\) there": lambda state: state.update({"head.bias": torch.ones(1)}),
    "'head.bias' is torch.float64": lambda state: state.update({"head.bias": torch.ones(1000).double()}),
    "'head.bias' is a str": lambda state: state.update({"head.bias": "text"}),
    "'head.weight' is tied to 'embedding.weight'": lambda state: state.update({"head.weight": torch.ones(1000, 100)}),
}


def test_a_mismatch_names_the_key_and_changes_nothing(publish):
    model = Model(1)
    before = copy.deepcopy(model.state_dict())
    for message, spoil in MISMATCHES.items():
        state = Model(2).state_dict()
        spoil(state)
        with pytest.raises(ValueError, match=message):
            publish(state).get(into=model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_target_that_cannot_be_filled_is_refused(publish):
    latest = publish(nn.Linear(2, 2).state_dict())
    for hollow in (nn.Linear(2, 2, device="meta"), nn.LazyLinear(2)):
        with pytest.raises(ValueError, match="'weight' has no memory"):
            latest.get(into=hollow)
    with pytest.raises(ValueError, match="'bias' is an expanded view"):
        latest.get(into={"weight": torch.ones(2, 2), "bias": torch.ones(1).expand(2)})
    with pytest.raises(TypeError, match="`into` takes a module"):
        latest.get_async(into="model")
