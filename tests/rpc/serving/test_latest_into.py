"""`Latest.get(into=...)`."""

import copy
import threading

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
    r"'head.bias' is .* shape \(1,\) in the version": lambda state: state.update({"head.bias": torch.ones(1)}),
    "'head.bias' is torch.float64": lambda state: state.update({"head.bias": torch.ones(1000).double()}),
    "'head.bias' is of type str": lambda state: state.update({"head.bias": "text"}),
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


def quantized(seed):
    torch.manual_seed(seed)
    return torch.quantize_per_tensor(torch.randn(4), 0.1 * seed, seed, torch.qint8)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_and_sparse_tensors_arrive_or_are_refused(publish):
    target = {"quantized": quantized(1), "coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr()}
    value = {
        "quantized": quantized(2),
        "coo": torch.ones(2, 2).to_sparse(),
        "csr": torch.eye(2).flip(0).to_sparse_csr(),
    }
    publish(value).get(into=target)
    torch.testing.assert_close(target, value, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"'csr' is .*values of shape \(4,\) in the version"):
        publish(value | {"csr": torch.ones(2, 2).to_sparse_csr()}).get(into=target)


def test_a_load_hook_that_refuses_sees_the_old_weights_and_keeps_them(farcall_job):
    def refuse(module, state, *_):
        assert not torch.equal(state["bias"], module.bias)
        raise KeyError("refused")

    latest = rpc.Latest()
    latest.publish(nn.Linear(2, 2).state_dict())
    target = nn.Linear(2, 2)
    before = copy.deepcopy(target.state_dict())
    target.register_load_state_dict_pre_hook(refuse)
    with pytest.raises(KeyError, match="refused"):
        latest.get(into=target)
    torch.testing.assert_close(target.state_dict(), before)


def test_a_get_that_has_begun_to_write_cannot_be_cancelled(publish):
    has_begun, may_end = threading.Event(), threading.Event()
    target = nn.Linear(2, 2)
    target.register_load_state_dict_post_hook(lambda *_: (has_begun.set(), may_end.wait(30)) and None)
    latest = publish(nn.Linear(2, 2).state_dict())
    assert latest.get_async(1, into=target).cancel()
    loading = latest.get_async(into=target)
    assert has_begun.wait(30)
    assert (loading.cancel(), loading.done()) == (False, False)
    may_end.set()
    assert loading.wait() == (1, target)
