"""What can be sent, and that it arrives equal."""

import collections
import contextvars
import gc
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from support import echo

from farcall import rpc
from farcall.rpc.codec import tensors
from farcall.rpc.codec.encoder import Encoder, Terms
from farcall.train import autograd


class Tagged(torch.Tensor):
    pass


def tensor_cases():
    grid = torch.arange(6000.0).reshape(60, 100)
    for dtype in {each for each in vars(torch).values() if isinstance(each, torch.dtype)}:
        if not str(dtype).startswith("torch.q"):
            for size in (16, 16_000):
                yield torch.randint(0, 2, (size,), dtype=torch.uint8).view(dtype)
    yield from (grid, grid.t(), grid[::2, 1::3], grid[5], grid[:, 5], grid[3, 4], grid.diagonal(), grid[:0])
    yield from (grid[0].expand(50, 100), grid[0].unfold(0, 5, 2), torch.empty(2, 0, 3), torch.tensor(True))
    yield from ((grid + 1j).conj(), (grid + 1j).conj().imag, torch._efficientzerotensor(3))
    yield from (grid.clone().requires_grad_(), grid.clone().requires_grad_() * 2, grid.as_subclass(Tagged))
    yield from (torch.nn.Parameter(grid), torch.nn.Parameter(grid, requires_grad=False))
    yield from (grid.to_sparse(), grid.to_sparse().requires_grad_(), grid.to_sparse(1))
    yield torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,))
    yield from (grid.to_sparse_csr(), grid.to_sparse_csc(), grid.to_sparse_bsr((2, 2)), grid.to_sparse_bsc((2, 2)))


def raw(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().as_subclass(torch.Tensor)
    if dense.ndim == 1 and dense.stride(0) == 1 and not dense._is_zerotensor():
        return dense.view(torch.uint8)  # Some dtypes cannot be copied.
    return dense.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8) if dense.numel() else dense


@pytest.mark.parametrize("to", ["worker0", "worker1"])
def test_every_kind_of_tensor_arrives_equal(farcall_job, to):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sent in tensor_cases():
            got = rpc.rpc_sync(to, echo, (sent,))
            traits = [(type(each), each.dtype, each.shape, each.layout, each.requires_grad) for each in (sent, got)]
            assert traits[0] == traits[1]
            assert torch.equal(raw(got), raw(sent)), traits
            assert not sent.is_sparse or got.is_coalesced() == sent.is_coalesced()


def test_unusual_tensors_and_modules(farcall_job):
    image = torch.rand(2, 3, 20, 20).to(memory_format=torch.channels_last)
    image.note = "kept"
    linear = torch.nn.Linear(40, 40)
    tied = torch.nn.Sequential(linear, linear)
    got, meta, module = rpc.rpc_sync("worker1", echo, ((image, torch.empty(3, device="meta"), tied),))
    assert got.stride() == image.stride()
    assert got.note == "kept"
    assert meta.device.type == "meta"
    assert torch.equal(got, image)
    assert module[0].weight is module[1].weight
    assert torch.equal(module[0].weight, linear.weight)
    image.resize_(100_000)  # Sending leaves the sender's tensor as it was.


def test_a_view_sends_only_its_own_elements(farcall_job):
    assert rpc.rpc_sync("worker1", lambda view: view.untyped_storage().nbytes(), (torch.zeros(1 << 20)[:1000],)) == 4000


@pytest.mark.parametrize(
    ("make", "stored"),
    [
        (lambda: torch.arange(512.0).expand(4096, 512), 2048),
        (lambda: torch.ones(()).expand(1 << 40), 4),
        (lambda: torch.arange(8.0)[::2, None].expand(3, 4, 1000), 16),
        (lambda: torch.arange(4.0, requires_grad=True).expand(1000, 4), 16),
        (lambda: torch.arange(4.0).expand(1000, 4).as_subclass(Tagged), 16),
    ],
)
def test_an_expanded_tensor_arrives_expanded(farcall_job, make, stored):
    sent = make()
    got = rpc.rpc_sync(1, echo, (sent,))
    assert got.shape == sent.shape
    assert got.untyped_storage().nbytes() == stored
    assert torch.equal(got[-2:], sent[-2:])


def test_the_gradient_of_a_sum_is_writable_where_it_returns(farcall_job):
    weight = torch.ones(100_000, requires_grad=True)
    hidden = weight * 1
    hidden.register_hook(lambda gradient: gradient.mul_(2))
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync(1, torch.sum, (hidden,))])
        assert (autograd.get_gradients(context)[weight].add_(1) == 3).all()


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_an_untyped_storage_arrives_equal_and_resizable(farcall_job, size):
    sent = torch.arange(size).untyped_storage()
    got = rpc.rpc_sync(1, echo, (sent,))
    assert type(got) is torch.UntypedStorage
    assert got.tolist() == sent.tolist()
    assert got.resizable()


def test_arrays_arrive_equal_and_writable(farcall_job):
    grid = np.arange(6000.0).reshape(60, 100)
    frozen = grid.copy()
    frozen.flags.writeable = False
    arrays = [grid, grid.T, grid[::2, ::-3], grid[:0], np.array(3), grid.astype(">i4"), frozen, np.array(["a", "bc"])]
    arrays += [np.zeros(900, [("a", "i1"), ("b", "f8")]), np.array([{}, 1]), np.arange(900).astype("M8[s]")]
    arrays += [np.array("x" * 1000), np.ma.array(grid), np.rec.fromarrays([grid[0]])]
    for sent, got in zip(arrays, rpc.rpc_sync("worker1", echo, (arrays,)), strict=True):
        assert type(got) is type(sent)
        assert got.dtype == sent.dtype
        assert got.shape == sent.shape
        assert got.flags.writeable
        assert np.array_equal(got, sent)


def test_an_object_sent_twice_arrives_as_one(farcall_job):
    for value in (torch.ones(2), torch.ones(5000), np.ones(5000), [1], rpc.RRef(1)):
        assert rpc.rpc_sync("worker1", lambda a, b: a is b[0], (value,), {"b": [value]})


class Buffered:
    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Buffered, (pickle.PickleBuffer(self.data),)


def test_large_pickles_and_other_libraries_buffers_travel_among_tensors(farcall_job):
    sent = [torch.ones(900), Buffered(b"read-only"), torch.zeros(900), "x" * 300_000, collections.deque(range(50_000))]
    got = rpc.rpc_sync("worker1", echo, (sent,))
    assert got[0].sum() == 900
    assert bytes(got[1].data) == b"read-only"
    assert got[2].sum() == 0
    assert got[3:] == sent[3:]


def train_on(tensors):
    first, second = tensors
    loss = (first.requires_grad_() ** 2).sum()
    second.add_(1)  # Would break the backward pass if the two shared a version counter.
    loss.backward()
    return first.grad.sum().item()


def test_received_tensors_are_independent_and_never_overwritten(farcall_job):
    assert rpc.rpc_sync("worker1", train_on, ([torch.ones(20_000), torch.ones(20_000)],)) == 40_000
    kept = [rpc.rpc_sync("worker1", torch.full, ((100_000,), number)) for number in range(30)]
    del kept[::2]
    for _ in range(30):
        rpc.rpc_sync("worker1", torch.full, ((100_000,), -1))
    assert [each.unique().tolist() for each in kept] == [[number] for number in range(1, 30, 2)]


def test_a_tensor_over_2_gib(farcall_job):
    sent = torch.empty((2 << 30) + 5, dtype=torch.uint8)  # Untouched pages cost the sender nothing.
    sent[0] = 1
    sent[-1] = 2
    assert rpc.rpc_sync("worker1", lambda got: (len(got), got[0].item(), got[-1].item()), (sent,)) == (len(sent), 1, 2)


def test_the_callers_modes_do_not_reach_results_or_later_handlers(farcall_job):
    with torch.inference_mode():
        future = rpc.rpc_async("worker1", echo, (torch.ones(8 << 20),))
    assert not future.wait().is_inference()
    assert future.then(lambda _: torch.is_grad_enabled()).wait()
    rpc.rpc_sync("worker1", lambda: torch._C._set_grad_enabled(False))
    assert all(rpc.rpc_sync("worker1", lambda: torch.is_grad_enabled()) for _ in range(5))


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_any_callable(farcall_job):
    class Local:
        def __call__(self, x):
            return x * factor

    factor = 2
    x = torch.ones(2)
    for function in (lambda x: x * factor, Local(), Local().__call__, x.add):
        assert rpc.rpc_sync("worker1", function, (x,)).tolist() == [2, 2]
    for function in (torch.add, torch.Tensor.add, torch.ops.aten.add, torch.ops.aten.add.Tensor):
        assert rpc.rpc_sync("worker1", function, [x, x], {"alpha": 2}).tolist() == [3, 3]
    assert rpc.rpc_sync("worker1", torch.zeros, (2,), {"dtype": torch.int8}).dtype == torch.int8
    assert isinstance(rpc.rpc_sync("worker1", Local), Local)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_script_functions_and_modules_can_be_called(farcall_job):
    x = torch.ones(2)
    assert rpc.rpc_sync("worker1", torch.jit.script(doubled), (x,)).tolist() == [2, 2]
    assert rpc.rpc_sync("worker1", torch.jit.trace(torch.nn.Identity(), x), (x,)).tolist() == [1, 1]


def test_a_queued_part_keeps_its_memory_when_the_tensor_is_rebound():
    tensor = torch.ones(1 << 24)
    parts = tensors.Parts()
    tensors.reduce_dense(tensor, tensor.nbytes, parts)
    tensor.data = torch.zeros(1)
    assert np.frombuffer(parts.views[0], np.float32).all()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4096),
        lambda: torch.ones(64).as_subclass(Tagged),
        lambda: torch.ones(64).as_subclass(SelfPickling),
        lambda: torch.ones(64).expand(3, 64),
        lambda: torch.quantize_per_tensor(torch.ones(64), 1.0, 0, torch.qint8),
    ],
    ids=["plain", "subclass", "self-pickling", "expanded", "quantized"],
)
def test_a_tensor_that_reaches_past_its_storage_is_refused(farcall_job, make):
    tensor = make()
    tensor.untyped_storage().resize_(16)
    with pytest.raises(rpc.SerializationError, match="freed or shrunk"):
        rpc.rpc_sync(1, echo, (tensor,))


def test_a_tensor_for_a_gpu_is_not_read_past_its_storage():
    tensor = torch.ones(64)
    tensor.untyped_storage().resize_(16)
    to_gpu = Terms("a", "b", False, False, {torch.device("cpu"): torch.device("cuda", 0)}, 1 << 30, 1000)
    with pytest.raises(ValueError, match="freed or shrunk"):
        Encoder().encode(tensor, to_gpu)


class SelfPickling(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.ones, (1,)


def test_a_gradient_that_could_not_return_is_refused(farcall_job):
    tensor = torch.ones(1, requires_grad=True).as_subclass(SelfPickling)
    assert rpc.rpc_sync(1, echo, (tensor,)) == 1
    with autograd.context(), pytest.raises(rpc.SerializationError, match="gradients cannot flow back"):
        rpc.rpc_sync(1, echo, (tensor,))


@pytest.mark.farcall_ranks(1)
def test_a_messages_temporaries_are_out_of_the_collectors_sight_before_they_are_freed():
    """Another thread may collect whenever a tensor's destructor frees the GIL, and would read what is already freed."""
    encoder = Encoder()
    terms = Terms("a", "b", False, False, {}, 1 << 30, 1000)
    in_sight = []

    class Temporary:
        def __del__(self):
            in_sight.append(len(gc.get_referents(encoder)))

        def __reduce__(self):
            return int, ()

    class Maker:
        def __reduce__(self):
            return int, (Temporary(),)

    encoder.encode(Maker(), terms)
    assert in_sight == [len(gc.get_referents(encoder))]


class Untouched:
    def __reduce__(self):
        return len, (list(contextvars.copy_context()),)


def test_making_a_call_sets_no_context_variable(farcall_job):
    """In a destructor, that can crash Python 3.11."""
    context = contextvars.Context()
    assert context.run(rpc.rpc_sync, 1, echo, (Untouched(),)) == 0 == len(context)


FIRST_TENSORS = """
import builtins, torch, warnings
from farcall import rpc

warnings.simplefilter("ignore")  # Showing one imports a module too, but under no lock of torch's.
imported = []
real_import = builtins.__import__
builtins.__import__ = lambda name, *rest: imported.append(name) or real_import(name, *rest)
torch.tensor([1.0])
torch.sparse_coo_tensor([[0]], [1.0], (1,), check_invariants=False)
print(imported)
"""


def test_the_first_tensor_from_a_list_imports_nothing():
    """torch would do that under a C++ lock, and so deadlock with a second thread that has the GIL."""
    assert subprocess.check_output([sys.executable, "-c", FIRST_TENSORS], text=True) == "[]\n"
