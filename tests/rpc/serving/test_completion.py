"""`wait` and `as_completed`."""

import gc
import signal
import threading
import weakref

import pytest
import torch
from support import echo, set_event, wait_event

from farcall import rpc


def ended(result=None):
    future = rpc.Future()
    future.set_result(result)
    return future


def test_wait_returns_all_that_have_ended_in_their_order():
    open_one = rpc.Future()
    failed = rpc.Future()
    torchs = torch.futures.Future()
    done = ended()
    failed.set_exception(ValueError())
    futures = [open_one, failed, torchs, done]
    for arguments in ((), (3, 0), (3, 0.01)):
        assert rpc.wait(futures, *arguments) == ([failed, done], [open_one, torchs])
    threading.Thread(target=torchs.set_result, args=(1,)).start()
    assert rpc.wait(iter(futures), count=3) == ([failed, torchs, done], [open_one])
    assert rpc.wait([]) == ([], [])
    assert rpc.wait([done], count=5) == ([done], [])


def test_waits_leave_nothing_on_what_is_still_pending():
    futures = [rpc.Future() for _ in range(10_000)]
    torchs = torch.futures.Future()
    done = ended()
    for _ in range(3):
        assert not rpc.wait([*futures, torchs], timeout=0.05)[0]
    assert next(rpc.as_completed([*futures, done])) is done
    assert not any(each._notifier.listeners for each in futures)
    torchs = weakref.ref(torchs)
    gc.collect()
    assert torchs() is None


def test_as_completed_follows_the_order_of_ending_and_times_out():
    futures = [rpc.Future() for _ in range(3)]
    order = rpc.as_completed(futures, timeout=0)
    for index in (2, 0):
        futures[index].set_result(index)
        assert next(order) is futures[index]
    with pytest.raises(rpc.RpcTimeoutError, match="1 of 3 futures"):
        next(order)


def test_ctrl_c_ends_a_wait():
    future = rpc.Future()
    interrupt = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        rpc.wait([future])
    interrupt.join()
    assert not future._notifier.listeners


@pytest.mark.parametrize(
    ("arguments", "text"),
    [((ended(),), "is a list"), (([1],), "futures and RRefs"), (([], 0.5), "timeout="), (([], 1, -2), "non-negative")],
)
def test_mistakes_are_named(arguments, text):
    with pytest.raises((TypeError, ValueError), match=text):
        rpc.wait(*arguments)


def count_made(references, timeout):
    return len(rpc.wait(references, len(references), timeout)[0])


@pytest.mark.farcall(world_size=3)
def test_a_reference_ends_when_its_value_is_made_on_its_creator_its_owner_and_others(farcall_job):
    references = [rpc.remote(1, wait_event, ("go", torch.ones(1 << 20))), rpc.remote(1, int, ("no number",))]
    assert rpc.wait(references) == (references[1:], references[:1])
    for worker in (1, 2):
        assert rpc.rpc_sync(worker, count_made, (references[:1], 0.05)) == 0
    others = [rpc.rpc_async(worker, count_made, (references, None)) for worker in (1, 2)]
    rpc.rpc_sync(1, set_event, ("go",))
    assert set(rpc.as_completed([*others, *references])) == {*others, *references}
    assert rpc.wait_all(others) == [2, 2]
    assert rpc.rpc_sync(2, rpc.stats)["pending_calls"] == 0


@pytest.mark.farcall(world_size=3, may_die=["worker1"])
def test_a_lost_worker_ends_its_futures_and_references(farcall_job):
    handed_over = rpc.rpc_sync(2, rpc.remote, (1, wait_event, ("never",)))
    waited = [handed_over, rpc.remote(1, wait_event, ("never",)), rpc.rpc_async(1, wait_event, ("never",))]
    late = rpc.rpc_sync(2, echo, (waited[1],))
    assert not rpc.wait(waited, timeout=0)[0]
    farcall_job.kill("worker1")
    assert rpc.wait(waited, 3) == (waited, [])
    assert rpc.wait([late]) == ([late], [])


def test_a_count_is_any_kind_of_integer():
    assert rpc.wait([], count=torch.tensor(1)) == ([], [])
    with pytest.raises(TypeError, match="Pass seconds as `timeout=`"):
        rpc.wait([], 0.5)
    with pytest.raises(ValueError, match="not -1"):
        rpc.wait([], -1)
