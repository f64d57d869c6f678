"""A mode that a generator or a coroutine holds open while it is suspended stays with it, and with nothing else."""

import asyncio
import contextlib
import contextvars

import pytest
import torch
from support import set_event, until_started, wait_event
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from farcall import rpc


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


@contextlib.contextmanager
def default_device():
    torch.set_default_device("meta")
    yield
    torch.set_default_device(None)


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("meta"),
    "default device": default_device,
    "dispatch": Noting,
    "fake": FakeTensorMode,
    "no_dispatch": no_dispatch,
    "no torch function": torch._C.DisableTorchFunctionSubclass,
    "no forward grad": lambda: torch.autograd.forward_ad._set_fwd_grad_enabled(False),
    "no multithreading": lambda: torch.autograd.set_multithreading_enabled(False),
    "no hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("not here"),
}


def look():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        str(torch.get_default_device()),
        type(torch.ones(1)).__name__,
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._is_torch_function_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch.autograd.is_multithreading_enabled(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
    )


def look_in(name):
    with MODES[name]():
        return look()


async def look_on_the_loop():
    return look()


def looks(name):
    with MODES[name]():
        for _ in range(3):
            yield look()
    yield look()


async def looks_async(name):
    with MODES[name]():
        for _ in range(3):
            await asyncio.sleep(0)
            yield look()
    yield look()


async def look_after_waiting(name):
    with MODES[name]():
        await asyncio.to_thread(wait_event, name)
        return look()


variable = contextvars.ContextVar("variable", default="unset")


@rpc.serial(own_thread=True)
class Pinned:
    def run(self, function, *args):
        return function(*args)

    async def look_beside(self, name):
        """A task looks while another is suspended in the mode."""

        async def suspended():
            with MODES[name]():
                await asyncio.sleep(0)
                return look()

        return await asyncio.gather(suspended(), look_on_the_loop())

    async def variables(self):
        token = variable.set("set")
        yield variable.get()
        yield variable.get()
        variable.reset(token)


@pytest.fixture(params=["a worker", "an object's own thread"])
def open_stream(request, farcall_job):
    if request.param == "a worker":
        return lambda generator, *args: rpc.stream(1, generator, args, prefetch=1)
    return rpc.remote(1, Pinned).stream(prefetch=1).run


BOTH = pytest.mark.parametrize("generator", [looks, looks_async])


@BOTH
def test_a_generator_keeps_its_modes(open_stream, generator):
    for name in MODES:
        assert list(open_stream(generator, name)) == list(looks(name)), name


@BOTH
@pytest.mark.farcall(num_worker_threads=1)
def test_no_other_call_gets_a_generators_modes(farcall_job, generator):
    for name in MODES:
        for _ in rpc.stream(1, generator, (name,), prefetch=1):
            assert rpc.rpc_sync(1, look) == rpc.rpc_sync(1, look_on_the_loop) == look(), name


def test_a_coroutine_keeps_its_modes_to_itself(farcall_job):
    for name in MODES:
        waiting = rpc.rpc_async(1, look_after_waiting, (name,))
        until_started(1, name)
        beside = rpc.rpc_sync(1, look_on_the_loop)
        rpc.rpc_sync(1, set_event, (name,))
        assert waiting.wait() == look_in(name), name
        assert beside == look(), name


def test_a_task_on_an_objects_own_thread_keeps_its_modes_to_itself(farcall_job):
    pinned = rpc.remote(1, Pinned)
    for name in MODES:
        assert pinned.rpc_sync().look_beside(name) == [look_in(name), look()], name


def test_an_async_generator_on_an_objects_own_thread_keeps_its_context_variables(farcall_job):
    assert list(rpc.remote(1, Pinned).stream().variables()) == ["set", "set"]


def sparse():
    return torch.eye(2).to_sparse()


def test_a_result_is_ordinary_in_any_mode_of_its_callers(farcall_job):
    for name, mode in MODES.items():
        with mode():
            result = rpc.rpc_sync(1, sparse)
        assert result.to_dense().tolist() == [[1, 0], [0, 1]], name


def multiply():
    return torch.ones(4, 4) @ torch.ones(4, 4)


def count_flops():
    with FlopCounterMode(display=False) as counter:
        for _ in range(20):
            yield multiply()
    yield counter.get_total_flops()


def profile_products():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(20):
            yield multiply()
    yield sum(event.name == "aten::mm" for event in profile.events())


@pytest.mark.parametrize(("generator", "total"), [(count_flops, 20 * 2 * 4**3), (profile_products, 20)])
@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.farcall(num_worker_threads=1)), "many"])
def test_a_counter_counts_the_generators_work_and_no_other(farcall_job, generator, total, threads):
    items = []
    for item in rpc.stream(1, generator, prefetch=1):
        items.append(item)
        rpc.rpc_sync(1, multiply)
    assert items[-1] == total


def operators_while_suspended():
    with_gaps = torch.ones(4, 4)[:, ::2]
    with Noting() as mode:
        yield with_gaps
    yield len(mode.seen)


async def operators_while_suspended_async():
    for item in operators_while_suspended():
        yield item


@pytest.mark.parametrize("generator", [operators_while_suspended, operators_while_suspended_async])
def test_a_mode_does_not_see_how_an_item_is_sent(farcall_job, generator):
    assert list(rpc.stream(1, generator))[-1] == 0
