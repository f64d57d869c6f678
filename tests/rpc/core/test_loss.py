import asyncio
import contextlib
import ctypes
import os
import queue
import signal
import threading
import time

import pytest
import torch
from support import PATIENCE, echo, eventually, owned_count, set_event, suspend, until_started, wait_event
from test_references import Box, forget, is_freed, keep, read_kept

from farcall import rpc
from farcall.tools.testing import die

pytestmark = pytest.mark.also_on_carrier


def names():
    return [info.name for info in rpc.workers()]


@pytest.mark.farcall(world_size=3)
def test_everything_that_waits_on_a_dead_worker_raises(farcall_job):
    lost = queue.Queue()
    rpc.on_worker_lost(lost.put)
    made = rpc.remote(1, Box)
    unmade = rpc.remote(1, wait_event, ("never",))
    waits = [rpc.rpc_async(1, wait_event, ("never", torch.ones(8 << 20))).wait, unmade.to_here]
    waits.append(rpc.rpc_async(2, rpc.RRef.to_here, (unmade,)).wait)
    until_started(1, "never")
    farcall_job.kill("worker1")
    assert lost.get(timeout=PATIENCE) == rpc.WorkerInfo("worker1", 1)
    waits += [made.to_here, made.rpc_sync().get, rpc.rpc_async(1, echo).wait, rpc.remote(1, echo).to_here]
    for wait in waits:
        with pytest.raises(rpc.WorkerLostError, match="'worker1'"):
            wait()
    assert names() == ["worker0", "worker2"] == rpc.rpc_sync(2, names)


@pytest.mark.farcall(may_die=["worker1"])
def test_a_worker_that_dies_inside_a_synchronous_call(farcall_job):
    for _ in range(20):
        rpc.rpc_sync(1, echo)
    with pytest.raises(rpc.WorkerLostError, match="die ran at most once"):
        rpc.rpc_sync(1, die, timeout=0)


@pytest.mark.farcall_ranks(4)
def test_the_job_outlives_rank_0_and_then_its_successor_in_shutdown():
    rank = rpc.get_rank()
    rpc.barrier()
    if rank == 0:
        wait_event("all here")
        die()
    rpc.barrier([1, 2, 3])
    if rank == 1:
        rpc.rpc_async(0, set_event, ("all here",))
    eventually(lambda: "worker0" not in names())
    if rank == 3:
        assert rpc.rpc_sync(2, echo, (1,)) == 1
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync(1, die)
    rpc.shutdown()


def make_and_pass_on():
    refs = [rpc.remote(1, echo, (text,)) for text in ("dropped", "passed on")]
    assert all(ref.to_here() for ref in refs)
    rpc.rpc_sync(3, keep, (refs[1],))
    die()


@pytest.mark.farcall(world_size=4, may_die=["worker2"], faults={"messages_to_delay": {"RREF_FORK_REQUEST": 0.3}})
def test_a_dead_holders_references_are_released_but_not_one_that_it_passed_on(farcall_job):
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(2, make_and_pass_on)
    assert eventually(lambda: [each.holders for each in rpc.rref_report()] == [("worker3",)])
    assert rpc.rpc_sync(3, read_kept) == "passed on"
    rpc.rpc_sync(3, forget)
    assert is_freed(1)


def create_too_late():
    rpc.rpc_sync(0, keep, (rpc.remote(1, echo),))
    die()


@pytest.mark.farcall(world_size=3, may_die=["worker2"], faults={"messages_to_delay": {"PYTHON_REMOTE_CALL": 60}})
def test_a_wait_for_a_value_whose_creation_never_arrives_ends_with_its_creator(farcall_job):
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(2, create_too_late)
    with pytest.raises(rpc.WorkerLostError, match="'worker2'.*never reached"):
        read_kept()
    forget()


@pytest.mark.farcall(world_size=3)
def test_a_killed_worker_returns_as_a_new_incarnation(farcall_job):
    events = queue.Queue()
    rpc.on_worker_lost(lambda info: events.put(("lost", info.name)))
    rpc.on_worker_joined(lambda info: events.put(("joined", info.name)))
    for _ in range(2):
        old = rpc.remote(1, echo, (torch.ones(8 << 20),))
        assert len(old.to_here()) == 8 << 20
        farcall_job.restart("worker1")
        assert [events.get(timeout=PATIENCE) for _ in range(2)] == [("lost", "worker1"), ("joined", "worker1")]
        assert rpc.wait_for_worker("worker1", 1).id == 1
        assert rpc.rpc_sync(2, rpc.rpc_sync, (1, os.getpid)) == farcall_job.pid("worker1")
        for reader in (0, 1):
            with pytest.raises(rpc.WorkerLostError, match="'worker1'"):
                rpc.rpc_sync(reader, rpc.RRef.to_here, (old,))


@pytest.mark.farcall(silence_timeout=2)
def test_a_stopped_worker_or_one_that_holds_the_gil_is_not_dead(farcall_job):
    rpc.rpc_sync(1, echo)
    holding = rpc.rpc_async(1, lambda: ctypes.PyDLL(None).sleep(1))
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        large = rpc.rpc_async(1, len, (torch.empty(600 << 20, dtype=torch.uint8),))
        with pytest.raises(rpc.RpcTimeoutError):
            rpc.rpc_sync(1, echo, timeout=2.5)
    finally:
        os.kill(pid, signal.SIGCONT)
    holding.wait()
    assert large.wait() == 600 << 20


def fork_a_lingering_child():
    pid = os.fork()
    if pid == 0:
        time.sleep(PATIENCE)
        os._exit(0)
    return pid


def test_a_forked_child_does_not_hide_a_death(farcall_job):
    rpc.rpc_sync(1, echo, (torch.ones(8 << 20),))
    child = rpc.rpc_sync(1, fork_a_lingering_child)
    try:
        waiting = rpc.rpc_async(1, wait_event, ("never",), timeout=5)
        farcall_job.kill("worker1")
        with pytest.raises(rpc.WorkerLostError):
            waiting.wait()
    finally:
        if os.path.exists(f"/proc/{child}"):
            os.kill(child, signal.SIGKILL)


class Calling(torch.utils.data.Dataset):
    def __init__(self):
        self.ref = rpc.remote(1, int)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        try:
            return (self.ref.to_here, lambda: rpc.rpc_sync(1, int))[index]()
        except rpc.RpcError as error:
            return str(error)


@pytest.mark.farcall_ranks(2)
def test_dataloader_workers_get_a_clear_error_and_do_no_harm():
    if rpc.get_rank() == 0:
        dataset = Calling()
        errors = list(torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork"))
        assert len(errors) == 2
        assert all("forked child of 'worker0'" in each for each in errors)
        assert dataset.ref.to_here() == 0


@pytest.mark.farcall_ranks(2)
def test_a_forked_child_and_its_parent_do_not_change_each_others_received_tensors():
    if rpc.get_rank():
        return
    rpc.rpc_sync(1, echo)
    read, written = (rpc.rpc_sync(1, torch.full, ((100_000,), 1)).numpy() for _ in range(2))
    ready, go = os.pipe()
    pid = os.fork()
    if pid == 0:
        written[:] = 9
        os.read(ready, 1)
        os._exit(0 if (read == 1).all() else 1)
    read[:50_000] = 5
    del read
    for _ in range(10):
        rpc.rpc_sync(1, torch.full, ((100_000,), 2))
    os.write(go, b"!")
    assert os.waitpid(pid, 0)[1] == 0
    assert (written == 1).all()


@pytest.mark.farcall(world_size=3)
def test_shutdown_does_not_wait_for_a_future_that_a_dead_caller_left(farcall_job):
    never = rpc.functions.async_execution(lambda: (set_event("deferred"), torch.futures.Future())[1])
    waiting = rpc.rpc_async(2, rpc.rpc_sync, (1, never))
    rpc.rpc_sync(1, wait_event, ("deferred",))
    farcall_job.kill("worker2")
    with pytest.raises(rpc.WorkerLostError):
        waiting.wait()


@pytest.mark.farcall(world_size=2, elastic=True)
def test_workers_join_and_leave_an_elastic_job(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError, match="No worker 'extra'"):
        rpc.wait_for_worker("extra", 0.01)
    waited = []
    waiter = threading.Thread(target=lambda: waited.append(rpc.wait_for_worker("extra", PATIENCE)))
    waiter.start()
    farcall_job.add("extra", 7)
    waiter.join()
    assert waited == [rpc.WorkerInfo("extra", 7)]
    assert rpc.get_world_size() == 3
    assert rpc.rpc_sync(1, rpc.rpc_sync, ("extra", rpc.get_rank)) == 7
    theirs = rpc.remote("extra", int)
    rpc.rpc_sync("extra", keep, (rpc.RRef(1),))
    running = rpc.rpc_async("extra", lambda: time.sleep(0.2) or torch.ones(8 << 20))
    rpc.rpc_async("extra", echo).wait()
    farcall_job.stop("extra")
    assert running.wait().sum() == 8 << 20
    with pytest.raises(rpc.WorkerLostError, match="left the job"):
        theirs.to_here()
    assert eventually(lambda: owned_count() == 0)
    assert names() == ["worker0", "worker1"]


async def make_slowly():
    set_event("making started")
    await asyncio.to_thread(wait_event, "made")
    return 7


@pytest.mark.farcall(world_size=3)
def test_a_value_is_still_made_for_those_that_its_dead_creator_told(farcall_job):
    ref = rpc.rpc_sync(2, rpc.remote, (1, make_slowly))
    until_started(1, "making")
    farcall_job.kill("worker2")
    eventually(lambda: "worker2" not in rpc.rpc_sync(1, names))
    rpc.rpc_sync(1, set_event, ("made",))
    assert ref.to_here() == 7


@pytest.mark.farcall(elastic=True)
def test_a_worker_under_load_can_leave(farcall_job):
    def load():
        with contextlib.suppress(rpc.WorkerLostError):
            while True:
                rpc.rpc_sync(1, rpc.rpc_sync, (0, time.sleep, (0.02,)))
                set_event("loaded")

    threads = [threading.Thread(target=load) for _ in range(4)]
    for thread in threads:
        thread.start()
    wait_event("loaded")
    farcall_job.stop("worker1")
    for thread in threads:
        thread.join()
    assert eventually(lambda: names() == ["worker0"])
