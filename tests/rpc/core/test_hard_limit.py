"""farcall's own work goes on while functions fill a `num_worker_threads` that the program gave."""

import threading

import pytest
import torch
from support import echo, eventually, set_event, wait_event

from farcall import rpc
from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.runtime import thread_limit
from farcall.rpc.serving.collective.rounds import Meetings
from farcall.train import remote_recv, remote_send

pytestmark = pytest.mark.farcall(num_worker_threads=1)


@pytest.fixture
def no_place(farcall_job):
    """On this worker."""
    holder = rpc.rpc_async(0, wait_event, ("place",))
    wait_event("place started")
    yield
    set_event("place")
    holder.wait()


def test_a_collective_is_answered(no_place):
    theirs = rpc.rpc_async(1, rpc.barrier)
    eventually(lambda: any(meeting.rounds for meeting in list(hooks.state(Meetings).by_uids.values())))
    rpc.barrier()
    assert theirs.wait() is None


def test_an_awaited_tensor_arrives(no_place):
    rpc.rpc_sync(1, remote_send, (torch.ones(2), 0))
    assert remote_recv(1).tolist() == [1, 1]


def call_back():
    return rpc.rpc_sync(1, echo, ("back",))


def wait_outside_farcall():
    has_ended = threading.Event()
    call = rpc.rpc_async(0, call_back)
    call.add_done_callback(lambda _: has_ended.set())
    has_ended.wait()
    return call.value()


def wait_outside_farcall_and_then_in_it():
    wait_outside_farcall()
    rpc.kv.set("is waiting", True)
    return rpc.kv.get("go")


def test_a_function_that_waits_twice_has_no_place_the_second_time(farcall_job):
    waiting = rpc.rpc_async(1, wait_outside_farcall_and_then_in_it)
    rpc.kv.get("is waiting")
    rpc.rpc_sync(1, rpc.kv.set, ("go", "gone"))
    assert waiting.wait() == "gone"


order = []


def wait_for_all():
    rpc.rpc_sync(0, set_event, ("is waiting",))
    torch.futures.wait_all([rpc.rpc_async(0, rpc.kv.get, ("answer",))])
    order.append("went on")
    return order


def compute_until_it_queues_for_a_place():
    limit = current.agent().executor._strict
    rpc.rpc_async(0, rpc.kv.set, ("answer", 1))
    while not (limit._resuming or order):
        pass
    order.append("computed")


def test_a_function_goes_on_from_torchs_wait_all_only_with_a_place(farcall_job):
    waiting = rpc.rpc_async(1, wait_for_all)
    wait_event("is waiting")
    rpc.rpc_async(1, compute_until_it_queues_for_a_place)
    assert waiting.wait() == ["computed", "went on"]


class SilentKernelPath(type(thread_limit.Path())):
    def read_text(self):
        return "0" if self.name == "wchan" else super().read_text()


def silence_the_kernel():
    thread_limit.Path = SilentKernelPath


def test_a_wait_is_seen_where_the_kernel_does_not_name_it(farcall_job):
    rpc.rpc_sync(1, silence_the_kernel)
    assert rpc.rpc_sync(1, wait_outside_farcall) == "back"


class Guarded:
    def __init__(self):
        self.lock = hooks.WaitedLock("a test's lock")

    @hooks.locked
    def call_out(self):
        return rpc.rpc_sync(0, call_back)


def test_a_function_that_waits_for_one_of_farcalls_locks_has_no_place(farcall_job):
    guarded = rpc.remote(1, Guarded)
    assert rpc.wait_all([guarded.rpc_async().call_out() for _ in range(4)]) == ["back"] * 4
