"""`rpc.kv`."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import at_every_point, ctrl_c, eventually, owned_count, suspend

from farcall import rpc
from farcall.rpc import hooks, timing
from farcall.rpc.serving.held_calls import HeldCalls
from farcall.rpc.serving.key_value import entries, failover, kv, replica
from farcall.rpc.serving.key_value.failover import Failover
from farcall.tools.testing import die


def wait_for_readers(key, count):
    """On the worker that holds the values. Nothing announces a reader."""
    primary = eventually(hooks.state(Failover).review)
    eventually(lambda: len(primary.readers.under(key)) == count)


def kept_keys():
    return {key for key, _ in hooks.state(Failover).replica.snapshot() if isinstance(key, str)}


def wait_for_loss(rank):
    eventually(lambda: rank not in [info.id for info in rpc.workers()])


def test_get_waits_for_the_key_and_gives_a_copy(farcall_job):
    waiting = rpc.rpc_async("worker1", kv.get, ("key",))
    wait_for_readers("key", 1)
    tensor = torch.ones(2)
    kv.set("key", {"tensor": tensor, "reference": rpc.RRef(7), "function": lambda: 8})
    tensor.zero_()
    for value in (waiting.wait(), kv.get("key"), kv.pop("key")):
        assert value["tensor"].tolist() == [1, 1]
        assert value["reference"].to_here() == 7
        assert value["function"]() == 8
        value["tensor"].zero_()
    with pytest.raises(rpc.RpcTimeoutError, match="'key' got no value"):
        kv.get("key", timeout=0.01)
    with pytest.raises(TypeError, match="A key is a string"):
        kv.set(1, 1)


@pytest.mark.farcall(world_size=3)
def test_each_value_goes_to_one_pop(farcall_job):
    def take():
        value = kv.pop("work")
        kv.set(f"taken {value}", True)
        return value

    takers = [rpc.rpc_async(index % 3, take) for index in range(9)]
    for value in range(9):
        wait_for_readers("work", 9 - value)
        kv.set("work", value)
        kv.pop(f"taken {value}")
    assert sorted(rpc.wait_all(takers)) == list(range(9))


class Unreadable:
    """Only worker1 fails to unpickle it."""

    def __reduce__(self):
        return readable_unless_on_worker1, ()


def readable_unless_on_worker1():
    assert rpc.get_rank() != 1
    return Unreadable()


def test_a_pop_that_fails_swallows_nothing(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync("worker1", kv.pop, ("key", 0.01))
    wait_for_readers("key", 0)
    kv.set("key", Unreadable())
    with pytest.raises(rpc.SerializationError):
        rpc.rpc_sync("worker1", kv.pop, ("key",))
    assert isinstance(kv.pop("key"), Unreadable)

    rpc.rpc_async("worker1", kv.pop, ("key",))
    wait_for_readers("key", 1)
    farcall_job.kill("worker1")
    kv.set("key", 2)
    assert kv.pop("key") == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_pop_puts_its_value_back(farcall_job):
    def pop_and_set_again():
        kv.pop("key", timeout=10)  # This times out if an earlier one has lost the value.
        sys.setprofile(None)  # No signal comes after this.
        kv.set("key", 1)

    kv.set("key", 1)
    assert at_every_point(pop_and_set_again, ctrl_c) > 10


def test_a_reader_that_gave_up_is_not_kept(farcall_job):
    def interrupt():
        wait_for_readers("key", 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        kv.get("key")
    eventually(lambda: not hooks.state(Failover).primary.readers.by_key)


@pytest.mark.farcall_ranks(3)
def test_a_waiting_get_goes_on_when_the_oldest_worker_dies():
    if rpc.get_rank() == 0:
        wait_for_readers("later", 1)
        die()
    if rpc.get_rank() == 1:
        wait_for_loss(0)
        kv.set("later", 1)
    assert kv.get("later") == 1


@pytest.mark.farcall_ranks(4)
def test_values_outlive_each_of_the_oldest_workers_in_turn():
    class Local:
        answer = 42

    rank = rpc.get_rank()
    if rank == 0:
        kv.set("kept", (torch.arange(100_000), Local(), lambda: 8))
        kv.set("popped", 0)
        kv.pop("popped")
    else:
        wait_for_loss(rank - 1)
    kv.set(f"from {rank}", rank)
    if rank < 3:
        die()
    tensor, local, function = kv.get("kept")
    assert int(tensor[-1]) == 99_999
    assert local.answer == 42
    assert function() == 8
    assert kept_keys() == {"kept", *(f"from {each}" for each in range(4))}


def die_in_place_of_answering():
    """The primary carries out the next change, and its followers have it."""
    answer = HeldCalls.answer
    HeldCalls.answer = lambda calls, key, result: die() if result is True else answer(calls, key, result)


@pytest.mark.farcall_ranks(3)
def test_a_pop_whose_answer_dies_with_the_primary_gets_its_value():
    if rpc.get_rank() == 2:
        kv.set("key", 1)
        rpc.rpc_sync(0, die_in_place_of_answering)
        assert kv.pop("key") == 1
    wait_for_loss(0)


@pytest.mark.farcall_ranks(3)
def test_a_set_that_is_repeated_on_the_next_primary_is_not_carried_out_twice():
    if rpc.get_rank() == 2:
        rpc.rpc_sync(0, die_in_place_of_answering)
        kv.set("key", 1)
        made_by, _ = kv._read("key", 0, timing.NEVER).version
        assert made_by < hooks.incarnation(1)
    wait_for_loss(0)


def refuse_copies():
    def refuse(*_):
        raise rpc.RpcError("No room.")

    replica = hooks.state(Failover).replica
    replica.take = refuse


@pytest.mark.farcall_ranks(3)
def test_a_new_primary_that_is_behind_goes_on_from_the_newer_copy():
    if rpc.get_rank() == 0:
        timing.KV_SECOND_COPY = 0.01
        kv.set("popped", 0)
        rpc.rpc_sync(1, refuse_copies)
        kv.pop("popped")
        for number in range(5):
            kv.set(f"key {number}", number)
        die()
    entries._BATCH_KEYS = 2
    wait_for_loss(0)
    assert kv.get("key 4") == 4
    assert rpc.rpc_sync(1, kept_keys) == {f"key {number}" for number in range(5)}


@pytest.mark.farcall(world_size=3)
def test_one_stopped_follower_holds_nothing_up(farcall_job, monkeypatch):
    monkeypatch.setattr(timing, "KV_SECOND_COPY", 0.05)
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        for number in range(100):
            kv.set(f"key {number}", number)
            assert kv.pop(f"key {number}") == number
        kv.set("last", 1)
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: rpc.rpc_sync(1, kept_keys) == {"last"})


def test_a_pop_that_no_other_worker_hears_of_in_time_takes_nothing(farcall_job, monkeypatch):
    monkeypatch.setattr(timing, "KV_REMOVAL", 0.05)
    kv.set("key", 1)
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        with pytest.raises(rpc.RpcTimeoutError, match="was not popped"):
            kv.pop("key", timeout=0.5)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert kv.pop("key") == 1


@pytest.mark.farcall_ranks(4, elastic=True)
def test_values_stay_when_all_their_replicas_leave_at_once():
    eventually(lambda: rpc.get_world_size() == 4)
    is_youngest = hooks.incarnation() == max(rpc.all_gather(hooks.incarnation()).values())
    kv.set(f"from {rpc.get_rank()}", 1)
    rpc.barrier()
    if is_youngest:
        eventually(lambda: rpc.get_world_size() == 1)
        assert [kv.get(f"from {rank}", timeout=5) for rank in range(4)] == [1] * 4
    else:
        rpc.shutdown()


@pytest.mark.farcall(max_message_bytes=100_000)
def test_a_table_that_is_larger_than_a_message_reaches_a_new_follower(farcall_job):
    for number in range(5):
        kv.set(f"key {number}", torch.zeros(10_000))
    farcall_job.kill("worker1")
    farcall_job.restart("worker1")
    kv.set("last", 1)
    assert len(rpc.rpc_sync(1, kept_keys)) == 6


def test_the_copies_let_go_of_a_popped_reference(farcall_job):
    kv.set("key", rpc.RRef(1))
    kv.pop("key")
    eventually(lambda: owned_count() == 0)


class PicklesOnlyOnItsWayIn:
    def __reduce__(self):
        if rpc.get_rank() == 0:
            raise TypeError("not from here")
        return PicklesOnlyOnItsWayIn, ()


def set_uncopyable():
    kv.set("uncopyable", PicklesOnlyOnItsWayIn())


def test_a_value_that_cannot_be_copied_is_reported_and_holds_up_no_other(farcall_job, caplog):
    rpc.rpc_sync(1, set_uncopyable)
    kv.set("other", 1)
    assert "The value of the kv key 'uncopyable' cannot be copied" in caplog.text
    assert rpc.rpc_sync(1, kept_keys) == {"uncopyable", "other"}


def drop_table():
    hooks.state(Failover).replica.apply([], replica.NO_COPY, is_whole=True)


def test_a_worker_that_has_dropped_its_table_does_not_give_it_as_empty(farcall_job):
    kv.set("key", 1)
    version = hooks.state(Failover).replica.version
    rpc.rpc_sync(1, drop_table)
    with pytest.raises(rpc.RpcError, match="are no longer on 'worker1'"):
        rpc.rpc_sync(1, failover._give_batch, (version, 0))
