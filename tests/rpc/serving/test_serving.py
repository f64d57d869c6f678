import asyncio
import math
import threading
import time

import pytest
import torch
from support import PATIENCE, echo, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.tools.commands import stacks
from farcall.train import autograd

state = {}


async def wait_for_all(count):
    state["arrived"] = state.get("arrived", 0) + 1
    everyone = state.setdefault("everyone", asyncio.Event())
    if state["arrived"] == count:
        everyone.set()
    await everyone.wait()
    return threading.active_count()


def test_ten_thousand_waiting_calls_hold_no_threads(farcall_job):
    rpc.rpc_sync(1, id, (wait_for_all,))  # Calls that wait for this module's import do hold threads.
    assert max(rpc.wait_all([rpc.rpc_async(1, wait_for_all, (10_000,)) for _ in range(10_000)])) < 32


async def gather(remote, local):
    caller = rpc.current_call().caller.name
    return await remote, await local, await rpc.rpc_async(caller, echo, (3,)), rpc.current_call().caller.name


async def fail(error):
    raise error


def test_futures_and_references_can_be_awaited(farcall_job):
    async def main():
        return await rpc.rpc_async(1, gather, (rpc.RRef(1), rpc.remote(1, echo, (2,))))

    assert asyncio.run(main()) == (1, 2, 3, "worker0")
    for error, expected in [(KeyError(), KeyError), (SystemExit(), rpc.RpcError), (KeyError(), KeyError)]:
        with pytest.raises(expected):
            rpc.rpc_sync(1, fail, (error,))


async def sleep_until_cancelled():
    set_event("sleep started")
    try:
        await asyncio.sleep(PATIENCE)
    except asyncio.CancelledError:
        set_event("cancelled")
        raise


def poll_until_cancelled():
    call = rpc.current_call()
    assert 0 < call.deadline - time.monotonic() <= 50
    assert not call.cancelled
    set_event("poll started")
    eventually(lambda: call.cancelled)
    set_event("cancelled")


@pytest.mark.parametrize(("function", "name"), [(sleep_until_cancelled, "sleep"), (poll_until_cancelled, "poll")])
def test_cancelling_a_running_call(farcall_job, function, name):
    future = rpc.rpc_async(1, function, timeout=50)
    until_started(1, name)
    assert future.cancel()
    assert not future.cancel()
    assert rpc.current_call() is None
    with pytest.raises(rpc.RpcCancelledError):
        future.wait()
    rpc.rpc_sync(1, wait_event, ("cancelled",))


@rpc.serial
class Log:
    def __init__(self):
        self.items = []
        self.inside = 0

    def add(self, item, padding=None):
        self.inside += 1
        time.sleep(0)
        self.inside -= 1
        self.items.append((item, self.inside))

    async def add_later(self, item):
        self.inside += 1
        await asyncio.sleep(0.001)
        self.inside -= 1
        self.add(item)

    def block(self, name):
        wait_event(name)

    def read(self):
        return self.items

    def call(self, ref, method, *args):
        return getattr(ref.rpc_sync(), method)(*args)

    def call_and_fetch(self, ref):
        return ref.remote().read().to_here(5)

    def meet_then_call(self, ref):
        rpc.barrier([0, 1])
        return ref.rpc_async().read().wait()

    def fire(self, me):
        me.rpc_async().add("fired")
        rpc.rpc_sync(0, time.sleep, (0.7,))  # Long enough for the queued call to be looked at.

    @rpc.batched(100, 0.01)
    def add_many(self, items):
        self.add(len(items))


def test_cancelled_and_expired_calls_do_not_start(farcall_job):
    log = rpc.remote(1, Log)
    log.rpc_async().block("queue")
    cancelled = log.rpc_async().add("cancelled")
    expired = log.rpc_async(0.02).add("expired")
    assert cancelled.cancel()
    with pytest.raises(rpc.RpcTimeoutError):
        expired.wait()
    agent = rpc.api._get_current_rpc_agent()
    eventually(lambda: agent.control_plane.run(agent.control.mailbox.settled))
    rpc.rpc_sync(1, set_event, ("queue",))
    assert log.rpc_sync().read() == []


def fill(log, count):
    rank = rpc.get_rank()
    for number in range(count):
        if number % 10 == 5:
            log.rpc_async().add_later((rank, number))
        else:
            log.rpc_async().add((rank, number), torch.empty(3 << 20) if number % 20 == 0 else None)
    return [item for item, _ in log.rpc_sync().read() if item[0] == rank]


@pytest.mark.farcall(world_size=3, faults={"messages_to_reorder": ["PYTHON_CALL"]})
def test_serial_methods_run_alone_and_in_each_callers_order(farcall_job):
    log = rpc.remote(1, Log)
    futures = [rpc.rpc_async(rank, fill, (log, 60)) for rank in range(3)]
    direct = [rpc.rpc_async(1, lambda ref: ref.local_value().add((9, 0)), (log,)) for _ in range(30)]
    assert rpc.wait_all(futures) == [[(rank, number) for number in range(60)] for rank in range(3)]
    rpc.wait_all(direct)
    assert {inside for _, inside in log.rpc_sync().read()} == {0}


@pytest.mark.farcall(check_leaks=False)
def test_a_cycle_into_a_serial_object_raises(farcall_job):
    here = rpc.remote(0, Log)
    there = rpc.remote(1, Log)
    for cycle in [(there, "read"), (here, "call", there, "read")]:
        with pytest.raises(rpc.RpcError, match="cycle of calls"):
            there.rpc_sync().call(*cycle)
    with pytest.raises(rpc.RpcError, match="cycle of calls"):
        rpc.wait_all([here.rpc_async().meet_then_call(there), there.rpc_async().meet_then_call(here)])
    with pytest.raises(rpc.RpcError, match="cycle of calls"):
        there.rpc_sync().call_and_fetch(there)
    there.rpc_sync().fire(there)  # A call that nobody waits for is no cycle.
    assert eventually(there.rpc_sync().read) == [("fired", 0)]


@rpc.batched(max_size=4, max_wait=PATIENCE)
def invert(numbers, scale=1):
    return [(len(numbers), by / each) if each else ZeroDivisionError() for each, by in zip(numbers, scale, strict=True)]


@rpc.batched(2, 0.01)
async def misbehave(hows):
    if "raise" in hows:
        raise KeyError("all")
    return {"key": 1} if "dict" in hows else []


def test_a_full_batch_gives_each_caller_its_own_outcome(farcall_job):
    futures = [rpc.rpc_async(1, invert, (number,), {"scale": 4} if number == 4 else {}) for number in (1, 2, 4, 0)]
    assert [future.wait() for future in futures[:3]] == [(4, 1), (4, 0.5), (4, 1)]
    with pytest.raises(ZeroDivisionError):
        futures[3].wait()
    with pytest.raises(KeyError, match="all"):
        rpc.rpc_sync(1, misbehave, ("raise",))
    with pytest.raises(rpc.RpcError, match="one result for each of its 1 calls"):
        rpc.rpc_sync(1, misbehave, ("short",))
    with pytest.raises(rpc.RpcError, match="returned a dict"):
        rpc.rpc_sync(1, misbehave, ("dict",))


def test_a_partial_batch_runs_after_its_wait_and_for_its_own_instance(farcall_job):
    logs = [rpc.remote(1, Log) for _ in range(2)]
    rpc.wait_all([log.rpc_async().add_many(1) for log in (logs[0], logs[1], logs[0])])
    assert [sum(size for size, _ in log.rpc_sync().read()) for log in logs] == [2, 1]


def test_calls_by_registered_name(farcall_job):
    rpc.rpc_sync(1, rpc.register, ("model: add\n✓", lambda a, b: a + b))
    assert rpc.rpc_sync(1, "model: add\n✓", (1, 2)) == 3
    assert rpc.remote(1, "model: add\n✓", (2, 1)).to_here() == 3
    with pytest.raises(rpc.RpcError, match="No function is registered as 'sub'.*model: add"):
        rpc.rpc_sync(1, "sub")


@rpc.serial
class Weights:
    def __init__(self):
        self.values = torch.zeros(3 << 20)
        self.busy = False

    @rpc.batched(2, 0.001)
    def pull(self, askers):
        return [self.values] * len(askers)

    def scribble(self):
        assert not self.busy
        self.values.fill_(1).zero_()

    @rpc.batched(1, 1)
    async def hold(self, askers):
        self.busy = True
        await asyncio.sleep(0.002)
        self.busy = False


def test_batches_on_a_serial_object_keep_the_lock_until_their_results_are_safe(farcall_job):
    proxy = rpc.remote(1, Weights).rpc_async()
    for round_ in range(20):
        pulls = [proxy.pull(0) for _ in range(1 + round_ % 2)]
        rpc.wait_all([proxy.scribble(), proxy.hold(0), proxy.scribble(), proxy.scribble()])
        assert not any(each.any() for each in rpc.wait_all(pulls))


@rpc.functions.async_execution
def join_batch(number):
    future = invert(number)
    set_event("batch started")
    return future


def test_a_cancelled_call_leaves_its_batch(farcall_job):
    cancelled = rpc.rpc_async(1, join_batch, (0,))
    until_started(1, "batch")
    assert cancelled.cancel()
    eventually(lambda: not rpc.api._get_current_rpc_agent().call_table.by_id)
    assert rpc.wait_all([rpc.rpc_async(1, invert, (1,)) for _ in range(3)]) == [(3, 1)] * 3


async def exit_in_a_subtask():
    await asyncio.create_task(fail(SystemExit()))


async def call_directly_while_another_has_the_lock(log):
    other = asyncio.create_task(log.local_value().add_later(1))
    await asyncio.sleep(0)
    try:
        log.local_value().read()
    finally:
        await other


def test_the_event_loop_survives_its_handlers(farcall_job):
    with pytest.raises(rpc.RpcError, match="SystemExit"):
        rpc.rpc_sync(1, exit_in_a_subtask)
    with pytest.raises(rpc.RpcError, match="would block the event loop"):
        rpc.rpc_sync(1, call_directly_while_another_has_the_lock, (rpc.remote(1, Log),))


@pytest.mark.farcall_ranks(1)
def test_a_local_shutdown_unlocks_serial_objects_and_fails_waiting_batches():
    log = Log()
    proxy = rpc.RRef(log).rpc_async()
    proxy.block("close")
    proxy.add("never")
    waiting = invert(1)
    wait_event("close started")
    rpc.shutdown(graceful=False)
    set_event("close")
    assert log.read() == []
    with pytest.raises(rpc.RpcError, match="shut down before the batch"):
        waiting.wait()


@rpc.batched(2, 0.1)
def square(tensors):
    return torch.stack(tensors) ** 2


def gradient_of_square(value):
    leaf = torch.tensor(value, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, square, (leaf,))])
        return autograd.get_gradients(context_id)[leaf].item()


def test_two_autograd_contexts_call_one_batched_function(farcall_job):
    assert rpc.wait_all([rpc.rpc_async(0, gradient_of_square, (value,)) for value in (1.0, 2.0)]) == [2, 4]


def test_stacks_show_a_waiting_coroutine_and_who_has_the_lock(farcall_job):
    log = rpc.remote(1, Log)
    sleeping = rpc.rpc_async(1, sleep_until_cancelled)
    queued = [log.rpc_async().block("turn"), log.rpc_async().read()]
    for name in ("sleep", "turn"):
        until_started(1, name)
    rpc.rpc_async(1, echo).wait()
    report = rpc.hooks.inspect_job(farcall_job.init_method, "stacks")["workers"][1]["report"]
    assert "asyncio.sleep(PATIENCE)" in str(report["threads"])
    assert "queued behind block" in str(report["serving"])
    sleeping.cancel()
    rpc.rpc_sync(1, set_event, ("turn",))
    rpc.wait_all(queued)


@rpc.batched(3, math.inf)
def size_of_batch(callers):
    return [len(callers)] * len(callers)


def test_a_batch_with_no_time_limit_waits_until_it_is_full(farcall_job):
    futures = [rpc.rpc_async(1, size_of_batch, (0,))]
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, size_of_batch, (1,), timeout=0.1)
    eventually(lambda: len(rpc.api._get_current_rpc_agent().call_table.by_id) == 1)
    futures += [rpc.rpc_async(1, size_of_batch, (each,)) for each in (2, 3)]
    assert rpc.wait_all(futures) == [3] * 3


def test_stacks_show_what_each_thread_waits_on(farcall_job):
    slow = rpc.remote(1, wait_event, ("slow", Log()))
    waiting = [rpc.rpc_async(1, rpc.RRef.to_here, (slow,)), slow.rpc_async().read()]
    waiting.append(rpc.rpc_async(1, lambda: rpc.rpc_async(1, wait_event, ("slow",)).wait()))
    expected = ["waits on the value of support.wait_event", "support.wait_event on worker1", "queued for its value"]

    def shown():
        lines = stacks.render(rpc.hooks.inspect_job(farcall_job.init_method, "stacks"))
        return "\n".join(line for line in lines if "Thread" in line or "queued" in line)

    assert eventually(lambda: all(map(shown().__contains__, expected)))
    rpc.rpc_sync(1, set_event, ("slow",))
    rpc.wait_all(waiting)


@rpc.batched(max_size=2, max_wait=math.inf)
def doubled_in_pairs(numbers):
    return [2 * each for each in numbers]


rows_of_callbacks = []


@rpc.functions.async_execution
def run_a_callback_and_never_answer():
    gate = rpc.Future()
    gate.add_done_callback(lambda _: rows_of_callbacks.append(doubled_in_pairs(21)))
    gate.set_result(None)
    return rpc.Future()


def fill_the_batch():
    doubled_in_pairs(0)
    return rows_of_callbacks.pop().wait()


def test_a_callbacks_row_outlives_the_call_that_ran_the_callback(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, run_a_callback_and_never_answer, timeout=0.3)
    assert rpc.rpc_sync(1, fill_the_batch) == 42
