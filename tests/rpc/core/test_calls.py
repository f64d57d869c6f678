import asyncio
import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
import weakref

import numpy
import pytest
import torch
from support import echo, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc import timing
from farcall.rpc.core import current

pytestmark = pytest.mark.also_on_carrier


def test_every_way_to_name_a_worker(farcall_job):
    for to in ("worker1", 1, rpc.get_worker_info("worker1")):
        assert rpc.rpc_sync(to, os.getpid) == rpc.remote(to, os.getpid).to_here() == farcall_job.pid("worker1")
    assert rpc.rpc_async("worker0", os.getpid).wait() == os.getpid()
    with pytest.raises(rpc.RpcError, match="Did you mean 'worker1'.*'worker0' .rank 0"):
        rpc.rpc_sync("wroker1", echo)
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        rpc.rpc_sync(1, echo, torch.ones(1))


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.code = code
        self.detail = detail


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def throw(make):
    raise make()


def test_an_exception_arrives_as_itself(farcall_job):
    makers = [
        lambda: Picky(3, detail=[1]),
        lambda: KeyError("k"),
        lambda: FileNotFoundError(2, "gone", "a.txt"),
        lambda: UnicodeDecodeError("utf-8", b"x", 0, 1, "bad"),
        lambda: ExceptionGroup("several", [ValueError(1)]),
        lambda: ExceptionGroup("picky", [Picky(3, detail=[1])]),
        lambda: StopIteration(4),
        lambda: rpc.RpcTimeoutError("two built-in bases"),
        lambda: json.JSONDecodeError("its own reduce", "{", 1),
    ]
    for make in makers:
        expected = make()
        for call in (rpc.rpc_sync, lambda *a: rpc.rpc_async(*a).wait(), lambda *a: rpc.remote(*a).to_here()):
            with pytest.raises(type(expected)) as caught:
                call("worker1", throw, (make,))
            assert str(caught.value) == str(expected)
            assert vars(expected).items() <= vars(caught.value).items()
            shown = "".join(traceback.format_exception(caught.value))
            assert "on worker 'worker1'" in shown
            assert "raise make()" in shown


def test_an_exception_that_cannot_travel_whole(farcall_job):
    with pytest.raises(Picky, match="code 1") as caught:
        rpc.rpc_sync("worker1", throw, (lambda: Picky(1, detail=threading.Lock()),))
    assert "lock object" in caught.value.detail
    with pytest.raises(rpc.RpcError, match="(?s)cannot be rebuilt here. Picky: code 2.*raise make"):
        rpc.rpc_sync("worker1", throw, (lambda: Picky(2, detail=Unloadable()),))


def deeply_nested():
    value = []
    for _ in range(100_000):
        value = [value]
    return value


def test_what_cannot_be_pickled_fails_only_that_call(farcall_job):
    for make, phrase in [(threading.Lock, "_thread.lock"), (Unloadable, "not a number"), (deeply_nested, "too deeply")]:
        with pytest.raises(rpc.SerializationError, match=f"call of support.echo .*worker1.*{phrase}"):
            rpc.rpc_sync("worker1", echo, (make(),))
        with pytest.raises(rpc.SerializationError, match=f"result of .*worker1.*{phrase}"):
            rpc.rpc_async("worker1", make).wait()
    with pytest.raises(rpc.RpcError, match="SystemExit: 3"):
        rpc.rpc_sync("worker1", sys.exit, (3,))
    assert rpc.rpc_sync("worker1", echo, (1,)) == 1


def test_timeouts(farcall_job):
    rpc.rpc_sync("worker1", echo)
    for call in (rpc.rpc_sync, lambda *a, **k: rpc.rpc_async(*a, **k).wait()):
        with pytest.raises(TimeoutError, match="RPC ran for more than.*wait_event on 'worker1'"):
            call("worker1", wait_event, ("late", "stale"), timeout=0.05)
    rpc.rpc_sync("worker1", set_event, ("late",))
    assert [rpc.rpc_sync("worker1", echo, (number,), timeout=0) for number in range(50)] == list(range(50))


def bounce(depth, wait):
    if not depth:
        return 0
    return 1 + wait(rpc.rpc_async(1 - rpc.get_rank(), bounce, (depth - 1, wait)))


@pytest.mark.farcall(num_worker_threads=1)
@pytest.mark.parametrize("wait", [lambda future: future.wait(), lambda future: torch.futures.wait_all([future])[0]])
def test_nested_calls_need_no_spare_thread(farcall_job, wait):
    assert bounce(40, wait) == 40


meeting = threading.Barrier(24)


def meet():
    return meeting.wait(20)


def test_by_default_handlers_blocked_on_each_other_get_more_threads(farcall_job):
    assert sorted(rpc.wait_all([rpc.rpc_async("worker1", meet) for _ in range(24)])) == list(range(24))


def block_if(flag):
    return wait_event("slow") if flag else 1


def test_a_function_that_was_quick_and_now_blocks_stalls_nothing(farcall_job):
    for _ in range(100):
        rpc.rpc_sync("worker1", block_if, (False,))
    futures = [rpc.rpc_async("worker1", block_if, (index == 20,)) for index in range(40)]
    slow = futures.pop(20)
    assert sum(torch.futures.wait_all(futures)) == 39
    assert not slow.done()
    rpc.rpc_sync("worker1", set_event, ("slow",))


def test_futures(farcall_job):
    failing = rpc.rpc_async(1, throw, (KeyError,))
    slow = rpc.rpc_async(1, wait_event, ("go", 1))
    with pytest.raises(KeyError):
        rpc.wait_all([slow, failing])
    with pytest.raises(KeyError):
        failing.then(lambda done: done.wait()).wait()
    chain = slow
    for _ in range(3000):
        chain = chain.then(lambda done: done.value() + 1)
    both = torch.futures.collect_all([slow, chain])
    rpc.rpc_sync(1, set_event, ("go",))
    assert [each.wait() for each in both.wait()] == [1, 3001]
    with pytest.raises(RuntimeError, match="only be marked completed once"):
        slow.set_exception(ValueError())
    assert slow.wait() == 1
    assert torch.futures.wait_all([slow])[0] == 1


def test_a_failed_future_does_not_keep_its_waiters_locals(farcall_job):
    future = rpc.rpc_async(1, throw, (KeyError,))

    def wait():
        local = torch.ones(1)
        for failing in (future.wait, lambda: rpc.rpc_sync(1, throw, (KeyError,))):
            with contextlib.suppress(KeyError):
                failing()
        return weakref.ref(local)

    gc.disable()
    try:
        assert wait()() is None
    finally:
        gc.enable()


async def hold_until_cancelled(tensor):
    weakref.finalize(tensor, set_event, "freed")
    set_event("holding")
    await asyncio.Event().wait()


def test_a_cancelled_coroutine_frees_its_arguments_without_the_collector(farcall_job):
    rpc.rpc_sync(1, gc.disable)
    try:
        future = rpc.rpc_async(1, hold_until_cancelled, (torch.ones(1),))
        rpc.rpc_sync(1, wait_event, ("holding",))
        future.cancel()
        rpc.rpc_sync(1, wait_event, ("freed",))
    finally:
        rpc.rpc_sync(1, gc.enable)


def interrupt_then_block(pid, name):
    os.kill(pid, signal.SIGINT)
    wait_event(name)


WAITS = {
    "rpc_sync": rpc.rpc_sync,
    "wait": lambda *call: rpc.rpc_async(*call).wait(),
    "wait_all": lambda *call: rpc.wait_all([rpc.rpc_async(*call)]),
    "to_here": lambda *call: rpc.remote(*call).to_here(),
}


@pytest.mark.farcall_ranks(2, check_leaks=False)
def test_ctrl_c_ends_each_wait():
    for name, wait in WAITS.items() if rpc.get_rank() == 0 else ():
        with pytest.raises(KeyboardInterrupt):
            wait(1, interrupt_then_block, (os.getpid(), name))
        rpc.rpc_sync(1, set_event, (name,))


@pytest.mark.farcall_ranks(2, check_leaks=False)
def test_interrupts_in_the_middle_of_sends_and_receives_leave_the_connection_usable():
    if rpc.get_rank():
        return
    armed = []

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt(armed.pop())

    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda _: None
    payloads = [torch.rand(size) for size in (1, 6000, 100_000, 8 << 20)]
    for round_ in range(600):
        payload = payloads[round_ % 3 if round_ % 50 else 3]
        with contextlib.suppress(KeyboardInterrupt):
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + round_ * 7 % 300 * 1e-6)
            got = rpc.rpc_sync(1, echo, (payload,)) if round_ % 2 else rpc.rpc_async(1, echo, (payload,)).wait()
            armed.clear()
            assert torch.equal(got, payload)
        signal.setitimer(signal.ITIMER_REAL, 0)
        armed.clear()
    for payload in payloads * 5:
        assert torch.equal(rpc.rpc_sync(1, echo, (payload,), timeout=10), payload)
    assert len(rpc.workers()) == 2


def test_many_threads_get_their_own_answers(farcall_job):
    wrong = []

    def call(base):
        wrong.extend(number for number in range(base, base + 300) if rpc.rpc_sync(1, echo, (number,)) != number)

    threads = [threading.Thread(target=call, args=(1000 * index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert rpc.stats()["peers"]["worker1"]["called"]["support.echo"]["calls"] == 2400


def test_a_small_call_passes_a_large_one_that_fills_the_window(farcall_job):
    large = rpc.rpc_async(1, wait_event, ("large", None), timeout=0)
    larger = rpc.rpc_async(1, lambda tensor: wait_event("larger"), (torch.empty(300 << 20, dtype=torch.uint8),))
    assert rpc.rpc_async(1, echo, (1,)).wait() == 1
    until_started(1, "larger")
    for name in ("large", "larger"):
        rpc.rpc_sync(1, set_event, (name,))
    rpc.wait_all([large, larger])


def test_an_idle_worker_sleeps(farcall_job):
    rpc.remote(1, echo, (torch.ones(10),)).to_here()
    agent = rpc.api._get_current_rpc_agent()
    assert eventually(lambda: agent.timer._is_asleep and not agent.executor.running())


def test_a_callback_that_raises_anything_leaves_the_worker_serving(farcall_job):
    future = rpc.rpc_async(1, wait_event, ("go",))
    future.add_done_callback(lambda _: throw(GeneratorExit))
    after = future.then(lambda _: 1)
    rpc.rpc_sync(1, set_event, ("go",))
    assert after.wait() == 1
    assert rpc.rpc_async(1, echo, (1,)).wait() == 1


def until_the_main_thread_is_not_writing():
    """A shutdown that interrupts a write goes on in the background."""

    def is_writing():
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code.co_name in ("write", "in_critical_section") for frame, _ in frames)

    eventually(lambda: not is_writing())


def terminate_the_caller(pid):
    rpc.rpc_sync(0, until_the_main_thread_is_not_writing)
    os.kill(pid, signal.SIGTERM)
    time.sleep(0.2)
    return "answered"


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize("graceful", [False, True])
def test_a_signal_handler_can_shut_down_during_a_call(graceful):
    if rpc.get_rank() == 0:
        signal.signal(signal.SIGTERM, lambda *_: rpc.shutdown(graceful))
        for _ in range(50):
            rpc.rpc_sync(1, echo)
        try:
            outcome = rpc.rpc_sync(1, terminate_the_caller, (os.getpid(),))
        except rpc.RpcError as error:
            assert "shut down before" in str(error)
        else:  # Another thread has read the reply meanwhile.
            assert graceful
            assert outcome == "answered"
        assert not rpc.api._is_current_rpc_agent_set()


def test_collect_all_ends_when_a_part_fails_with_no_ordinary_exception():
    def cancel(_):
        raise asyncio.CancelledError

    future = rpc.Future()
    collected = torch.futures.collect_all([future.then(cancel)])
    future.set_result(1)
    assert collected.done()


def test_numpy_integers_are_counts(farcall_job):
    two = numpy.int64(2)
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=two)
    options._check()
    assert type(options.num_worker_threads) is int
    assert len(rpc.wait([rpc.rpc_async(1, echo) for _ in range(2)], two)[0]) == 2
    assert list(rpc.stream(1, range, (3,), prefetch=two)) == [0, 1, 2]
    queue = rpc.Queue(two)
    queue.put(1)
    assert queue.get() == 1


def hold_the_timer():
    current.agent().timer.soon(lambda: wait_event("timer"))


def test_a_value_that_was_fetched_stays_good_when_its_owner_is_late_to_confirm_it(farcall_job):
    rpc.rpc_sync(1, hold_the_timer)
    until_started(1, "timer")
    ref = rpc.remote(1, echo, (1,), timeout=1)
    ref.to_here()
    with pytest.raises(rpc.RpcTimeoutError):
        ref._get_future().wait()
    rpc.rpc_sync(1, set_event, ("timer",))
    assert ref.to_here() == 1


NEVER_FINISHED = rpc.Future()


@rpc.functions.async_execution
def wait_for_ever():
    return NEVER_FINISHED


@pytest.mark.parametrize("mode", ["rpc_async", "remote"])
def test_a_deferred_call_that_times_out_keeps_nothing(farcall_job, mode):
    calls = [getattr(rpc, mode)(1, wait_for_ever, timeout=0.05) for _ in range(5)]
    rpc.wait(calls, count=len(calls))
    eventually(lambda: not current.agent().call_table.by_id)
    eventually(lambda: rpc.rpc_sync(1, count_callbacks) == 0)


NEVER_FINISHED_OF_TORCH = torch.futures.Future()
deferred_requests = weakref.WeakSet()


@rpc.functions.async_execution
def wait_for_ever_in_torch():
    deferred_requests.add(rpc.current_call()._request)
    return NEVER_FINISHED_OF_TORCH


def count_deferred_requests():
    return len(deferred_requests)


def test_a_future_of_torchs_lets_go_of_a_call_that_timed_out(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, wait_for_ever_in_torch, timeout=0.2)
    eventually(lambda: rpc.rpc_sync(1, count_deferred_requests) == 0)


def count_callbacks():
    return len(NEVER_FINISHED._callbacks)


def finish_a_future_with_a_callback():
    future = rpc.Future()
    seen = future.then(lambda _: rpc.current_call())
    future.set_result(None)
    return seen.wait(), rpc.current_call() is not None


def test_a_callback_is_no_part_of_the_call_that_finishes_its_future(farcall_job):
    assert rpc.rpc_sync(1, finish_a_future_with_a_callback) == (None, True)


def test_a_slow_scan_does_not_put_off_the_next_for_long():
    assert timing.next_scan(time.monotonic() - 10) < time.monotonic() + 1


class Swallowing:
    def __reduce__(self):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        return int, ()


def test_ctrl_c_is_raised_even_if_pickling_swallows_it(farcall_job):
    with pytest.raises(KeyboardInterrupt):
        rpc.rpc_sync(1, echo, (Swallowing(),))
