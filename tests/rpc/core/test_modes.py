"""torch's modes belong to a call, and not to the thread that happens to run it."""

import asyncio
import contextlib
import threading

import pytest
import torch
from support import PATIENCE, echo, set_event, until_started, wait_event

from farcall import rpc

MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "device": lambda: torch.device("meta"),
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, echo),
}
DEFAULT = (True, False, torch.float32, "cpu", True)
left_open = []


def look():
    product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    is_saved_intact = not product.requires_grad or product.is_meta or bool(product.grad_fn._saved_mat2.all())
    return product.requires_grad, product.is_inference(), product.dtype, product.device.type, is_saved_intact


def look_in(name):
    with MODES[name]():
        return look()


def leave_open(name):
    mode = MODES[name]()
    left_open.append(mode)
    mode.__enter__()


@pytest.mark.farcall(num_worker_threads=1)
def test_a_function_starts_in_the_default_modes(farcall_job):
    for name in ("no_grad", "inference", "autocast"):
        rpc.rpc_sync(1, leave_open, (name,))
        assert rpc.rpc_sync(1, look) == DEFAULT, name


@pytest.mark.farcall(num_worker_threads=1)
def test_a_default_device_outlasts_the_modes_that_are_put_back(farcall_job):
    rpc.rpc_sync(1, torch.set_default_device, ("meta",))
    rpc.rpc_sync(1, leave_open, ("no_grad",))
    assert rpc.rpc_sync(1, look) == look_in("device")


async def look_later():
    await asyncio.sleep(0)
    return look()


async def wait_in(name):
    with MODES[name]():
        await asyncio.to_thread(wait_event, name)
        inside = look()
        [in_subtask] = await asyncio.gather(look_later())
    return inside, in_subtask, await look_later()


def test_a_coroutine_keeps_its_own_modes_and_leaks_none(farcall_job):
    futures = {name: rpc.rpc_async(1, wait_in, (name,)) for name in MODES}
    for name in MODES:
        until_started(1, name)
    for name in MODES:  # They end in the order in which they began, which no stack would allow.
        assert rpc.rpc_sync(1, look_later) == DEFAULT
        rpc.rpc_sync(1, set_event, (name,))
        assert futures[name].wait() == (look_in(name), look_in(name), DEFAULT)
        assert look_in(name) != DEFAULT
    assert rpc.rpc_sync(1, look_later) == DEFAULT


async def cast_before_and_after_an_update():
    weight = torch.ones(1, 1, requires_grad=True)
    seen = []
    for _ in range(2):
        with torch.autocast("cpu"):
            seen.append((weight @ torch.ones(1, 1)).item())
        weight.data += 1
    return seen


def test_a_suspended_autocast_does_not_keep_others_casts(farcall_job):
    waiting = rpc.rpc_async(1, wait_in, ("autocast",))
    until_started(1, "autocast")
    assert rpc.rpc_sync(1, cast_before_and_after_an_update) == [1, 2]
    rpc.rpc_sync(1, set_event, ("autocast",))
    waiting.wait()


@pytest.mark.parametrize("name", ["no_grad", "inference"])
def test_a_result_is_ordinary_whatever_the_callers_mode(farcall_job, name):
    ref = rpc.remote(1, torch.nn.Linear, (2, 2))
    with MODES[name]():
        layers = [rpc.rpc_sync(1, torch.nn.Linear, (2, 2)), rpc.rpc_async(0, echo, (ref.to_here(),)).wait()]
        assert look() == look_in(name)
    for layer in layers:
        layer(torch.ones(2)).sum().backward()
        assert not layer.weight.is_inference()
        assert layer.weight.grad is not None


@rpc.batched(2, PATIENCE)
def look_in_a_batch(callers):
    return [look()] * len(callers)


@pytest.mark.farcall_ranks(1)
def test_a_batch_does_not_get_the_modes_of_its_last_caller():
    for name, mode in MODES.items():
        first = look_in_a_batch(0)
        with mode():
            look_in_a_batch(1)
        assert first.wait() == DEFAULT, name


meeting = threading.Barrier(4)


def threads_once_all_are_here():
    with contextlib.suppress(threading.BrokenBarrierError):
        meeting.wait(PATIENCE)
    return torch.get_num_threads()


async def threads_on_the_loop():
    return torch.get_num_threads()


def test_every_thread_obeys_set_num_threads(farcall_job):
    for count in (3, 1):
        rpc.rpc_sync(1, torch.set_num_threads, (count,))
        futures = [rpc.rpc_async(1, each) for each in (*[threads_once_all_are_here] * 4, threads_on_the_loop)]
        assert rpc.wait_all(futures) == [count] * 5
