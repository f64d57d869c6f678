"""What can be done with a proxy besides calling a method, and references as values."""

import copy
import warnings

import pytest
import torch
from support import echo

from farcall import rpc


def calls_made():
    return sum(each["calls"] for peer in rpc.stats()["peers"].values() for each in peer["called"].values())


@pytest.mark.parametrize("owner", [0, 1])
def test_calling_indexing_and_length(farcall_job, owner):
    layer = rpc.remote(owner, torch.nn.ReLU)
    table = rpc.remote(owner, dict, ([("a", 1), ((1, 2), 3)],))
    for proxy, result_of in [("rpc_sync", echo), ("rpc_async", rpc.Future.wait), ("remote", rpc.RRef.to_here)]:
        assert result_of(getattr(layer, proxy)()(input=torch.tensor(-1.0))) == 0
        assert result_of(getattr(table, proxy)()[1, 2]) == 3
        assert result_of(getattr(table, proxy)().__len__()) == 2
    table.rpc_sync()["b"] = 2
    del table.rpc_sync()["a"]
    assert len(table.rpc_sync()) == 2
    assert "b" in table.rpc_sync()
    assert "a" not in table.rpc_sync()
    with pytest.raises(KeyError):
        table.rpc_sync()["a"]


class Box:
    def __init__(self):
        self.width = 2

    @property
    def area(self):
        return self.width**2

    def broken(self):
        return self.width()


@pytest.mark.parametrize(("name", "kind"), [("width", "field"), ("area", "property")])
def test_calling_what_is_no_method_says_how_to_read_it(farcall_job, name, kind):
    with pytest.raises(TypeError, match=rf"Box.{name} is a {kind} .*__getattr__\('{name}'\)"):
        getattr(rpc.remote(1, Box).rpc_sync(), name)()


def test_fields_and_properties_can_be_read(farcall_job):
    proxies = rpc.remote(1, Box).rpc_sync(), rpc.service("box", 1, Box).rpc_sync()
    assert [proxy.__getattr__(name) for proxy in proxies for name in ("width", "area")] == [2, 4, 2, 4]


def test_a_methods_own_type_error_is_left_alone(farcall_job):
    with pytest.raises(TypeError, match="'int' object is not callable"):
        rpc.remote(1, Box).rpc_sync().broken()


@rpc.functions.async_execution
def later(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


def test_a_class_or_a_function_can_be_the_value(farcall_job):
    assert rpc.remote(1, echo, (torch.nn.Linear,)).rpc_sync()(2, 3).weight.shape == (3, 2)
    assert rpc.remote(1, echo, (later,)).rpc_sync()(5) == 5


def test_a_data_loader_can_read_from_a_proxy(farcall_job):
    loader = torch.utils.data.DataLoader(rpc.remote(1, list, (range(3),)).rpc_sync(), batch_size=2)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]


@pytest.mark.farcall_ranks(1, backend="direct")
def test_compiled_code_can_make_calls():
    ref = rpc.RRef(torch.ones(2))
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def model(x):
        fetched = rpc.rpc_async(0, torch.neg, (x * 2,)).wait()
        return fetched + ref.rpc_sync().sum() + rpc.remote(0, echo, (x,)).to_here()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # As it does of C functions, once it is inside farcall.
        assert [model(torch.full((2,), n)).tolist() for n in (1.0, 5.0)] == [[1, 1], [-3, -3]]
    assert graphs


def test_a_service_has_the_same_proxies(farcall_job):
    letters = rpc.service("letters", 1, list, ("abc",))
    assert len(letters.rpc_sync()) == 3
    assert letters.rpc_async()[1:].wait() == ["b", "c"]
    assert list(letters.stream().__iter__()) == ["a", "b", "c"]


def test_truth_copying_and_showing_make_no_call(farcall_job):
    empty = rpc.remote(1, list)
    empty._get_future().wait()
    before = calls_made()
    for proxy in (empty.rpc_sync(), empty.rpc_async(), empty.remote(), empty.stream()):
        assert proxy
        assert copy.copy(proxy)
        assert copy.deepcopy(proxy)
        assert "RRef" in repr(proxy)
        with pytest.raises(TypeError, match="not iterable"):
            iter(proxy)
    assert calls_made() == before
    assert rpc.rpc_sync(1, len, (empty.rpc_sync(),)) == 0


@pytest.mark.parametrize("owner", [0, 1])
def test_references_to_one_value_are_equal(farcall_job, owner):
    ref = rpc.remote(owner, list)
    other = rpc.remote(owner, list)
    returned = rpc.rpc_sync(1, echo, (ref,))
    assert returned == ref
    assert ref != other
    assert hash(returned) == hash(ref)
    assert ref != ref._id
    assert rpc.rpc_sync(1, echo, ({ref: "a", other: "b"},))[ref] == "a"
    queue = rpc.Queue()
    assert {rpc.rpc_sync(1, echo, (queue,))} == {queue}
    assert {queue} != {rpc.Queue()}


def test_a_reference_takes_attributes_and_knows_its_type(farcall_job):
    ref = rpc.remote(1, list)
    ref.label = "mine"
    assert ref.label == "mine"
    assert ref._get_type() is list
    assert ref._get_type(blocking=False).wait() is list
