"""The fast pickler against the reference, `Encoder`. Either's message must give the same value on any receiver."""

import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import pickle
import sys
import types
import uuid
import xml.dom.minidom
from unittest import mock

import cloudpickle
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import given, settings

from farcall.rpc.codec import code, decoder, encoder, plain, tensors

pytestmark = pytest.mark.compiled
TERMS = encoder.Terms("a", "b", False, False, {}, 1 << 30, 1000)
Step = collections.namedtuple("Step", "state reward")
SCALE = 3


@dataclasses.dataclass
class Box:
    content: object


class Row(list):
    pass


class Move(enum.Enum):
    LEFT = 1


class Marked(torch.Tensor):
    pass


def decode(encoded, dense=tensors.dense):
    copy = encoded.copied()
    assert copy.size == len(copy.data) + sum(map(len, copy.parts))
    with mock.patch.object(decoder, "MEMOIZED", (dense, *decoder.MEMOIZED[1:])):
        return decoder.Incoming(None, copy.parts, (), None).decode(copy.data)


def fast_round_trip(value):
    encoded = plain.encode(value, TERMS)
    assert encoded is not None
    return decode(encoded)


def outline(value, seen):
    """Equal for two values if they have the same types, the same contents, and share the same objects."""
    if not isinstance(value, torch.Tensor | np.ndarray | list | dict | tuple | Box | collections.deque):
        return type(value), pickle.dumps(sorted(value) if isinstance(value, set) else value)
    if (not isinstance(value, tuple) or value) and id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        elements = value.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        order = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
        return type(value), value.dtype, value.shape, order, value.requires_grad, vars(value), str(elements.tolist())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.flags.f_contiguous, value.tobytes()
    items = [value.content] if isinstance(value, Box) else value.items() if isinstance(value, dict) else value
    pieces = [piece for item in items for piece in (item if isinstance(value, dict) else [item])]
    return type(value), [outline(each, seen) for each in pieces]


shapes = st.lists(st.integers(1, 4), max_size=3) | st.sampled_from([[600], [70, 70], [0, 2], [9000]])
plain_tensors = st.builds(
    lambda shape, name: (torch.arange(int(np.prod(shape))) % 100).view(shape).to(tensors.DTYPES[name]),
    shapes,
    st.sampled_from(tensors._PLAIN_DTYPES),
)
ODDITIES = [
    lambda: torch.ones(2, 3).t(),
    lambda: torch.arange(6)[::2],
    lambda: torch.arange(6)[2:],
    lambda: torch.ones(1).expand(3),
    lambda: torch.arange(6.0).view(2, 1, 3).transpose(0, 2).expand(4, 3, 5, 2),
    lambda: torch.arange(6.0)[::2].expand(2, 3),
    lambda: torch.arange(9000.0).expand(2, 9000),
    lambda: torch.ones(2, requires_grad=True),
    lambda: torch.tensor([1j]).conj(),
    lambda: torch.tensor([1j]).conj().imag,
    lambda: torch.ones(2).as_subclass(Marked),
    lambda: torch.ones(9000, requires_grad=True) * 2,
    lambda: torch.ones(2, 3, requires_grad=True).t(),
    lambda: torch.nn.Parameter(torch.ones(2)),
    lambda: torch.nn.Parameter(torch.arange(2), requires_grad=False),
    lambda: [tied := torch.ones(2, 2), tied.t()],
    lambda: np.ones((2, 3)).T,
    lambda: np.arange(6)[::-1],
    lambda: np.ones(2, ">f4"),
    lambda: np.frombuffer(bytes(8000), np.uint8),
]
arrays = st.builds(
    lambda shape, kind: np.arange(int(np.prod(shape))).reshape(shape).astype(kind),
    shapes,
    st.sampled_from(tensors._PLAIN_ARRAY_CODES),
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.binary().map(bytearray),
    st.complex_numbers(),
    st.just(Move.LEFT),
    st.sets(st.integers(0, 9)),
    st.floats(width=32).map(np.float32),
    st.sampled_from([np.int64(-1), np.True_, torch.bfloat16, torch.Size([1]), torch.device("cpu"), Box, len, "\ud800"]),
)


def with_cycle(items):
    items.append(Box((items,)))
    return items


WRAPPERS = [
    list,
    tuple,
    Row,
    Box,
    collections.deque,
    with_cycle,
    lambda items: items * 2,
    lambda items: Step(items, 1.0),
    lambda items: dict(enumerate(items)),
    lambda items: collections.OrderedDict(zip("edcba", items, strict=False)),
]


def containers(inner):
    return st.builds(lambda wrap, items: wrap(items), st.sampled_from(WRAPPERS), st.lists(inner, max_size=5))


@st.composite
def views(draw, wholes):
    whole = draw(wholes)
    sliced = whole[(*(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in whole.shape), ...)]
    order = draw(st.permutations(range(whole.ndim)))
    return (torch.permute if isinstance(whole, torch.Tensor) else np.transpose)(
        draw(st.sampled_from([whole, sliced])), order
    )


oddities = st.sampled_from(ODDITIES).map(lambda make: make())
leaves = st.sampled_from([scalars, plain_tensors, views(plain_tensors | arrays), arrays, oddities]).flatmap(
    lambda each: each
)
values = st.recursive(leaves, containers, max_leaves=8)


def test_the_two_codecs_agree():
    outcomes = collections.Counter()

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(values)
    def check(value):
        reference = encoder.Encoder().encode(value, TERMS)
        quick = plain.encode(value, TERMS)
        outcomes[quick is not None] += 1
        assert quick is None or sorted(map(id, quick.differentiable)) == sorted(map(id, reference.differentiable))
        wanted = outline(decode(reference, tensors.dense_in_python), {})
        for encoded in filter(None, (reference, quick)):
            for dense in (tensors.dense, tensors.dense_in_python):
                assert outline(decode(encoded, dense), {}) == wanted

    check()
    assert outcomes[True] > 100
    assert outcomes[False] > 10


def test_what_jobs_send_takes_the_quick_way():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    for value in (model.state_dict(), [Step(torch.ones(4), np.float32(1))], {"image": np.ones((84, 84), np.uint8)}):
        assert outline(fast_round_trip(value), {}) == outline(value, {})
    assert fast_round_trip(model.state_dict())._metadata == model.state_dict()._metadata


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(views(plain_tensors | arrays))
def test_a_view_takes_the_quick_way_and_arrives_as_it_does_by_the_other(view):
    wanted = decode(encoder.Encoder().encode(view, TERMS))
    arrived = fast_round_trip(view)
    assert outline(arrived, {}) == outline(wanted, {})
    assert isinstance(view, np.ndarray) or arrived.stride() == wanted.stride()


def test_a_module_takes_the_quick_way_and_its_buffers_can_be_resized():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Conv1d(3, 3, 1)).eval()
    model.table = torch.ones(2)
    mean, arrived = fast_round_trip((model[1].running_mean, model))
    inputs = torch.rand(3, 2)
    assert torch.equal(arrived(inputs), model(inputs))
    assert arrived[1].running_mean is mean
    assert mean.resize_(5).shape == arrived.table.resize_(5).shape


@pytest.mark.parametrize(
    "value",
    [
        -(2**70),
        2**63,
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        datetime.date(2020, 1, 2),
        datetime.timedelta(1),
        pathlib.Path("runs"),
        decimal.Decimal("0.10"),
        uuid.UUID(int=5),
        collections.Counter("aab"),
        types.SimpleNamespace(rate=1),
    ],
    ids=repr,
)
def test_the_librarys_values_do_not_send_a_message_the_slow_way(value):
    arrived = fast_round_trip(value)
    assert type(arrived) is type(value)
    assert arrived == value


def test_empty_containers_keep_their_identity_and_attributes():
    shared = collections.OrderedDict()
    marked = collections.OrderedDict()
    marked.note = 1
    arrived = fast_round_trip([shared, shared, collections.OrderedDict(), marked, set(), set()])
    assert [id(each) for each in arrived].count(id(arrived[0])) == 2
    assert arrived[3].note == 1
    assert arrived[4] is not arrived[5]


def test_a_message_may_have_any_number_of_classes():
    kinds = [each for each in vars(torch.nn).values() if isinstance(each, type) and issubclass(each, torch.nn.Module)]
    values = [each.__new__(each) for each in kinds * 2 if each.__module__.endswith(("activation", "pooling"))]
    assert list(map(type, fast_round_trip(values))) == list(map(type, values))


def test_a_view_that_repeats_itself_beyond_the_limit_is_not_copied():
    for view in (torch.empty(1 << 20).unfold(0, 1 << 19, 1), np.broadcast_to(1.0, 1 << 50)):
        assert plain.encode(view, TERMS) is None


def test_each_tensor_that_requires_grad_is_adopted_once_under_its_index():
    weight = torch.nn.Parameter(torch.ones(2))
    frozen = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    output = weight * 3
    encoded = plain.encode([frozen, output, weight, output], TERMS)
    differentiable = encoded.differentiable
    assert list(map(id, differentiable)) == [id(output), id(weight)]
    arrived = decoder.Incoming(None, encoded.parts, (), lambda *adopted: adopted).decode(encoded.data)
    assert outline(arrived, {}) == outline([frozen, twice := (0, output), (1, weight), twice], {})
    assert arrived[1][1].is_leaf


def test_rarer_scalars_do_not_send_a_message_the_slow_way():
    value = [Move.LEFT, 1j, bytearray(b"a")]
    assert fast_round_trip(value) == value


def test_an_exception_under_a_torch_mode_is_not_swallowed():
    class Interrupted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_):
            raise KeyboardInterrupt

    tensor = torch.ones(1)
    with pytest.raises(KeyboardInterrupt), Interrupted():
        plain.encode(tensor, TERMS)


@pytest.mark.parametrize(
    ("start", "end", "step", "left"),
    [
        (0, 20, 1, 0),
        (0, 20, 1, 79),
        (10, 20, 1, 40),
        (10, 20, 1, 0),
        (10, 100_000, 1, 399_999),
        (5, 100_000, 1000, 0),
        (0, 101, 10, 403),
    ],
)
def test_a_view_of_a_freed_or_shrunk_storage_is_refused(start, end, step, left):
    view = torch.ones(end)[start::step]
    view.untyped_storage().resize_(left)
    assert plain.encode(view, TERMS) is None
    with pytest.raises(ValueError, match="has been freed"):
        encoder.Encoder().encode(view, TERMS)


def test_a_small_parameter_or_transposed_tensor_with_a_shrunk_storage_is_refused():
    for tensor in (torch.nn.Parameter(torch.ones(4, 4)), torch.ones(4, requires_grad=True), torch.ones(4, 4).t()):
        tensor.untyped_storage().resize_(8)
        assert plain.encode(tensor, TERMS) is None


@pytest.mark.parametrize("shape", [(8, 8, 1, 1), (8, 1, 3, 3), (8, 4, 3, 3), (8, 1, 2, 2, 2)])
def test_channels_stay_last(shape):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    weight = torch.rand(shape).to(memory_format=layout)
    for arrived in (fast_round_trip(weight), decode(encoder.Encoder().encode(weight, TERMS))):
        assert arrived.stride() == weight.stride()
        assert arrived.equal(weight)


def test_a_rebuilt_tensor_is_writable_and_has_a_storage_of_its_own():
    for size in (4, 1000, 2000, 100_000):
        first, second = fast_round_trip([torch.zeros(size), torch.zeros(size)])
        first += 1
        assert not second.any()
        assert first.untyped_storage().nbytes() == first.nbytes
        assert not first._is_view()
        assert first.data_ptr() % first.itemsize == 0


class Counted:
    reductions = 0

    def __getstate__(self):
        Counted.reductions += 1


def test_the_fast_pickler_gives_up_without_running_the_programs_reducers():
    tied = torch.ones(2)
    deep = []
    named = torch.ones(2)
    for _ in range(200):
        deep = [deep]
    named.label = "a"
    for value in (
        Counted(),
        [tied, tied.view(2, 1)],
        [tied, torch.nn.Parameter(tied)],
        [tied, torch.nn.Parameter(tied[1:])],
        torch.nn.Parameter(torch.ones(2).to_sparse()),
        deep,
        named,
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
    ):
        assert plain.encode(value, TERMS) is None
    assert Counted.reductions == 0


def test_it_gives_up_at_the_limits_and_for_registered_types(monkeypatch):
    assert plain.encode([torch.ones(1) for _ in range(3)], dataclasses.replace(TERMS, max_tensors=2)) is None
    assert plain.encode(torch.ones(100_000), dataclasses.replace(TERMS, max_message_bytes=100_000)) is None
    to_gpu = dataclasses.replace(TERMS, device_map={torch.device("cpu"): torch.device("cuda", 0)})
    assert plain.encode(torch.ones(1), to_gpu) is None
    for value in (Box(1), torch.ones(1), np.ones(1)):
        monkeypatch.setitem(copyreg.dispatch_table, type(value), lambda _: (int, ()))
        assert plain.encode(value, TERMS) is None
        monkeypatch.undo()


def test_a_module_that_is_registered_by_value_is_left_to_cloudpickle():
    module = sys.modules[__name__]
    cloudpickle.register_pickle_by_value(module)
    try:
        assert [plain.encode(each, TERMS) for each in (Box(1), with_cycle, module)] == [None] * 3
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (-1, -4), (1 << 62, 1 << 62), (0,), ("4",), (1,) * 99])
def test_a_shape_that_does_not_fit_its_bytes_never_reaches_outside_them(shape):
    try:
        tensor = tensors.dense(bytearray(16), "float32", shape)
    except (RuntimeError, TypeError):
        return
    assert tensor.nbytes <= tensor.untyped_storage().nbytes()
    assert tensor.untyped_storage().nbytes() == 16


def test_a_function_takes_its_current_globals_closure_and_defaults(monkeypatch):
    def send(offset):
        return fast_round_trip(lambda number, factor=offset: [number * SCALE + offset, [factor for _ in "a"]])

    assert send(1)(2) == [7, [1]]
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert send(5)(2) == [25, [5]]
    assert send(1).__module__ == __name__
    assert fast_round_trip(functools.partial(lambda a, b: a - b, 3))(1) == 2


def test_a_function_takes_the_submodules_that_it_uses():
    assert xml.dom.minidom in code.reduce(lambda: xml.dom.minidom.Node)[1]


def test_functions_with_more_to_them_are_left_to_cloudpickle():
    def writes():
        global SCALE
        SCALE = 3

    def recursive():
        return recursive

    def annotated(number: int):
        pass

    def with_keyword(*, key=1):
        pass

    renamed = functools.wraps(len)(lambda: 1)
    assert [plain.encode(each, TERMS) for each in (writes, recursive, annotated, with_keyword, renamed)] == [None] * 5


def test_code_from_another_python_is_refused():
    data, *rest = code.reduce(lambda: 1)[1]
    with pytest.raises(TypeError, match="same version of Python"):
        code.make_function(b"\0" + data[1:], *rest)
