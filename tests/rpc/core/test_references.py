import asyncio
import gc
import threading
import weakref

import pytest
import torch
from support import echo, eventually, hold_the_gil, owned_count, set_event, wait_event

from farcall import rpc

pytestmark = pytest.mark.also_on_carrier

kept = []


class Box:
    def __init__(self, content=None):
        self.content = content

    def put(self, content):
        self.content = content
        return self

    def get(self):
        return self.content


def keep(value):
    kept.append(value)


def read_kept():
    return kept[0].to_here()


def forget():
    kept.clear()


def is_freed(worker):
    return eventually(lambda: rpc.rpc_sync(worker, owned_count) == 0)


def test_the_handle(farcall_job):
    value = [1]
    local = rpc.RRef[list](value)
    remote = rpc.remote("worker1", Box, (5,))
    assert local.to_here() is value
    assert local.local_value() is value
    assert rpc.rpc_sync(1, echo, (local,)).local_value() is value
    assert local.is_owner()
    assert not remote.is_owner()
    assert remote.owner().id == 1
    assert remote.owner_name() == "worker1"
    assert remote.remote().put(6).rpc_async().get().wait() == 6
    assert remote.rpc_sync().get() == 6
    assert eventually(remote.confirmed_by_owner)
    with pytest.raises(RuntimeError, match="Use to_here"):
        remote.local_value()
    with pytest.raises(AttributeError, match="missing"):
        remote.rpc_sync().missing()


def test_calls_through_a_reference_do_not_wait_for_its_value(farcall_job):
    ref = rpc.remote(1, wait_event, ("made", Box(3)))
    future = ref.remote().get().rpc_async().bit_length()
    assert not future.done()
    assert not ref.confirmed_by_owner()
    with pytest.raises(rpc.RpcTimeoutError):
        ref.to_here(0.02)
    rpc.rpc_sync(1, set_event, ("made",))
    assert future.wait() == 2


@pytest.mark.farcall(world_size=3)
def test_a_value_lives_while_anyone_holds_it(farcall_job):
    rpc.rpc_sync(2, keep, (rpc.remote(1, echo, (7,)),))
    assert eventually(lambda: [each.holders for each in rpc.rref_report()] == [("worker2",)])
    assert rpc.rpc_sync(2, read_kept) == 7
    rpc.rpc_sync(2, forget)
    assert is_freed(1)


@pytest.mark.farcall(world_size=3)
def test_a_failed_or_timed_out_creation_reaches_every_holder(farcall_job):
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(2, rpc.RRef.to_here, (rpc.remote(1, divmod, (1, 0)),))
    late = rpc.remote(1, wait_event, ("late",), timeout=0.1)
    for waiter in range(3):
        with pytest.raises(rpc.RpcTimeoutError, match="RRef creation|before .* began"):
            rpc.rpc_sync(waiter, rpc.RRef.to_here, (late,))
    rpc.rpc_sync(1, set_event, ("late",))
    del late
    gc.collect()


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


def test_references_in_messages_that_fail_are_released(farcall_job):
    for poison in (threading.Lock(), Unloadable()):
        with pytest.raises(rpc.SerializationError):
            rpc.rpc_sync(1, echo, ([rpc.RRef(1), poison, rpc.remote(1, int)],))
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, lambda: wait_event("late", rpc.RRef(1)), timeout=0.1)
    rpc.rpc_sync(1, set_event, ("late",))
    gc.collect()
    assert is_freed(0)
    assert is_freed(1)


def test_a_cycle_within_one_worker_is_collected(farcall_job):
    box = Box()
    box.content = rpc.RRef(box)
    rpc.rpc_sync(1, echo, (box.content,))
    alive = weakref.ref(box)
    del box
    assert eventually(lambda: gc.collect() is not None and alive() is None)


def test_the_report(farcall_job):
    ref = rpc.remote(1, Box, ({"weights": torch.zeros(1000)},))
    ref.rpc_sync().get()
    [info] = rpc.rref_report()
    assert info.owner == "worker1"
    assert info.type == "Box"
    assert info.tensor_bytes == 4000
    assert info.holders == ("worker0",)
    assert info.age > 0
    assert info.source == f"{__file__}:{test_the_report.__code__.co_firstlineno + 1}"


def table_sizes():
    agent = rpc.api._get_current_rpc_agent()
    ledger = agent.control.ledger
    references = agent.references
    calls = agent.call_table
    tables = (
        ledger.owned,
        ledger.held,
        ledger.pins,
        references._slots,
        references._claims,
        calls.by_id,
        calls._last_call_to,
    )
    return sum(map(len, tables))


def test_churn_leaves_nothing_in_any_table(farcall_job):
    for number in range(2000):
        assert rpc.remote(1, Box, (rpc.RRef(number),)).rpc_sync().get().local_value() == number
    assert eventually(lambda: table_sizes() == 0 and rpc.rpc_sync(1, table_sizes) == 0)


@pytest.mark.farcall_ranks(3, check_leaks=False)
def test_a_cycle_across_workers_is_reported_on_each_owner():
    rank = rpc.get_rank()
    if rank == 0:
        first = rpc.remote(1, Box)
        first.remote().put(rpc.remote(2, Box, (first,))).to_here()
        del first
        rpc.shutdown(check_leaks=True)
    else:
        with pytest.raises(
            rpc.RRefLeakError, match=f"Leaking RRef: Box.*held by worker{3 - rank}.*test_references.py:"
        ):
            rpc.shutdown()


@pytest.mark.farcall_ranks(2, check_leaks=False)
@pytest.mark.parametrize("check", [True, False])
def test_garbage_is_no_leak_and_a_plain_shutdown_releases_what_is_held(check):
    gc.disable()
    cycle = [rpc.remote(1 - rpc.get_rank(), Box)]
    cycle.append(cycle)
    if check:
        del cycle
    rpc.shutdown(check_leaks=check)
    if not check:
        with pytest.raises(rpc.RpcError, match="not been initialized"):
            cycle[0].to_here()


@pytest.mark.farcall_ranks(2, check_leaks=False)
def test_a_reference_that_shutdown_released_raises():
    ref = rpc.remote(1 - rpc.get_rank(), Box)
    eventually(ref.confirmed_by_owner)
    rpc.api._delete_all_user_and_unforked_owner_rrefs()
    for use in (ref.to_here, ref.rpc_sync().get, lambda: rpc.rpc_sync(0, echo, (ref,))):
        with pytest.raises(rpc.RpcError, match="has released the RRef"):
            use()


def test_a_wait_inside_farcalls_own_lock_is_refused(farcall_job):
    with pytest.raises(rpc.RpcError, match="__del__"):
        rpc.api._get_current_rpc_agent().control_plane.run(rpc.rpc_sync, 1, echo)


def test_a_value_made_with_no_line_of_the_program_names_its_call(farcall_job):
    ref = rpc.rpc_sync(1, rpc.RRef, (1,))
    assert [each.source for each in rpc.rref_report()] == ["a call of farcall.rref.handle.RRef from worker0"]
    assert ref.to_here() == 1


def test_await_agrees_with_to_here_about_a_value_that_was_made_too_late(farcall_job):
    async def fetch(ref):
        return await ref

    ref = rpc.remote(1, hold_the_gil, (0.5,), timeout=0.1)
    with pytest.raises(rpc.RpcTimeoutError):
        ref._get_future().wait()
    with pytest.raises(rpc.RpcTimeoutError):
        asyncio.run(fetch(ref))


def test_a_value_whose_reply_is_late_is_released_for_the_leak_check(farcall_job):
    ref = rpc.remote(1, wait_event, ("go on",), timeout=0.1)
    with pytest.raises(rpc.RpcTimeoutError):
        ref._get_future().wait()
    del ref
    rpc.api._get_current_rpc_agent().call_table.release_given_up()
    eventually(lambda: gc.collect() is not None and rpc.rpc_sync(1, owned_count) == 0)
    rpc.rpc_sync(1, set_event, ("go on",))
