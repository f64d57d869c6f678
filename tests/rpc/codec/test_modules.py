"""Modules that arrive as usable as they were on the sender."""

import pytest
import torch
from support import echo, round_trip
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from farcall import rpc


class Growing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("seen", torch.arange(size))
        self.scratch = torch.ones(size)

    def forward(self, size):
        return len(self.seen.resize_(size)), len(self.scratch.resize_(size))


@pytest.mark.parametrize("size", [0, 1, 2000, 100_000])
def test_buffers_can_be_resized(farcall_job, size):
    assert rpc.rpc_sync(1, Growing(size), (200_000,)) == (200_000, 200_000)


@pytest.mark.parametrize("order", [1, -1])
def test_a_resizable_buffer_stays_tied_to_its_state_dict(order):
    sent = Growing(5)
    module, state = round_trip([sent, sent.state_dict()][::order])[::order]
    module(1000)
    assert state["seen"].data_ptr() == module.seen.data_ptr()
    assert state["seen"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantization_observer_learns_its_channels():
    from torch.ao.quantization import default_per_channel_weight_fake_quant

    sent = default_per_channel_weight_fake_quant()
    weight = torch.randn(8, 3)
    assert torch.equal(round_trip(sent)(weight), sent(weight))


def test_a_lazy_module_can_be_sent():
    assert round_trip(nn.LazyBatchNorm1d())(torch.randn(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    "apply", [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
)
def test_a_parametrized_module_gives_the_same_output(farcall_job, apply):
    sent = nn.Sequential(apply(nn.Linear(4, 4))).eval()
    x = torch.randn(2, 4)
    assert torch.equal(rpc.rpc_sync(1, echo, (sent,))(x), sent(x))


def test_a_received_parametrization_is_the_receivers_own():
    sent = parametrizations.weight_norm(nn.Linear(4, 4))
    got = parametrize.remove_parametrizations(round_trip(sent), "weight")
    assert type(got) is nn.Linear
    assert torch.equal(got.weight, sent.weight)


def test_a_compiled_module_gives_the_same_output(farcall_job):
    sent = torch.compile(nn.Linear(4, 4), backend="eager")
    x = torch.randn(2, 4)
    sent.register_forward_hook(lambda module, args, output: output + 1)
    assert torch.allclose(rpc.rpc_sync(1, sent, (x,)), sent(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_keeps_its_settings():
    sent = torch.compile(nn.Linear(4, 4), dynamic=True, mode="max-autotune")
    got = round_trip(sent)
    assert got.dynamo_ctx._dynamic is True
    assert got.get_compiler_config()["max_autotune"]


def test_a_compiled_function_is_compiled_where_it_runs(farcall_job):
    @torch.compile(backend="eager")
    def add_if_compiled(x):
        return x + torch.compiler.is_compiling()

    assert rpc.rpc_sync(1, add_if_compiled, (torch.ones(1),)) == 2
