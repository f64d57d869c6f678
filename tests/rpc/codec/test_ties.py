"""Which tensors of a message arrive sharing memory."""

import io
import itertools

import pytest
import torch
from support import round_trip
from torch.nn import Parameter

from farcall import rpc
from farcall.train import autograd

SIDES = [4, 64]  # In the pickle, and as parts.


def shares(first, second):
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


def square(side):
    return torch.arange(side * side, dtype=torch.float).reshape(side, side).clone()


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "make",
    [
        lambda x: (x, x.t()),
        lambda x: (Parameter(x), x.data),
        lambda x: (x.t(), Parameter(x), x.view(-1), x.view(torch.int32)),
        lambda x: (x, torch.from_numpy(x.numpy())),
        lambda x: (x[1], x[1].data),
        lambda x: (x[:, :2], x[:, :2].t(), x[:, None, :2]),
    ],
)
def test_tensors_that_cover_the_same_bytes_arrive_as_one(make, side):
    for sent in itertools.permutations(make(square(side))):
        got = round_trip([sent[0].flatten()[:1], *sent])[1:]
        assert all(shares(got[0], each) for each in got)
        assert got[0].untyped_storage().nbytes() == got[0].nbytes
        assert all(torch.equal(a, b) and type(a) is type(b) for a, b in zip(sent, got, strict=True))


@pytest.mark.parametrize("side", SIDES)
def test_parameters_stay_inside_their_flat_vector_in_any_order(side):
    flat = square(side).view(-1)[side:]
    rows = flat.view(-1, side)
    for sent in itertools.permutations([flat, Parameter(rows[1]), rows[1], Parameter(rows[:, :2].t())]):
        got = round_trip(sent)
        assert all(torch.equal(a, b) and shares(got[0], b) for a, b in zip(sent, got, strict=True))
        next(each for each in got if len(each) == len(flat)).fill_(-1)
        assert all((each == -1).all() for each in got)


@pytest.mark.parametrize("side", SIDES)
def test_other_views_arrive_apart_with_their_own_elements(side):
    x = square(side) + 1j
    sent = [x, x[0], x[:2], x[:, 0], x.conj(), Parameter(square(side)[1]), x[:0], x[:0]]
    got = round_trip(sent)
    assert not any(shares(a, b) for a, b in itertools.combinations(got, 2))
    assert all(torch.equal(a, b) and b.untyped_storage().nbytes() == b.nbytes for a, b in zip(sent, got, strict=True))


@pytest.mark.parametrize("side", SIDES)
def test_a_storage_stays_that_of_its_tensor(side):
    x = square(side)
    for order in (1, -1):
        tensor, storage = round_trip([x, x.untyped_storage()][::order])[::order]
        assert tensor.data_ptr() == storage.data_ptr()
        assert torch.equal(tensor, x)


def test_a_models_ties_survive_a_call_and_a_checkpoint(farcall_job):
    model = torch.nn.Sequential(torch.nn.Embedding(300, 300), torch.nn.Linear(300, 300))
    model[1].weight = model[0].weight
    state = rpc.rpc_sync(1, lambda model: model.state_dict(), (model,))
    file = io.BytesIO()
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert shares(loaded["0.weight"], loaded["1.weight"])
    assert torch.equal(loaded["1.weight"], model[0].weight)


@pytest.mark.parametrize("side", [4, 200])
def test_ties_hold_in_an_autograd_context(farcall_job, side):
    weight = Parameter(square(side))
    for sent in itertools.permutations([weight, weight.t()]):
        with autograd.context() as context:
            is_tied, loss = rpc.rpc_sync(1, lambda a, b: (shares(a, b), a.sum() + b.sum()), sent)
            autograd.backward(context, [loss])
            assert is_tied
            assert (autograd.get_gradients(context)[weight] == 2).all()
