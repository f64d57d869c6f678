"""What was sent is what arrives, it is the receiver's own, and a shortage costs one call."""

import contextlib
import math
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import PATIENCE, cap_memory, echo, eventually, set_event, suspend, until_started, wait_event

from farcall import rpc
from farcall.backends.datapath import headroom, outbox
from farcall.backends.datapath.buffers import Margin
from farcall.rpc.runtime.threads import NoRoomForThreadError
from farcall.rpc.serving.serial.own_threads import OwnThread

pytestmark = pytest.mark.also_on_carrier
MIB = 1 << 20
SIZES = (100, 3000, 100_000, 3 * MIB)
kept = []
least_room = math.inf


def stop_sharing():
    """Frames then take the routes that they take between hosts."""
    outbox.PROCESS_BYTES = 0


@pytest.fixture(params=["shared", "sockets"])
def any_route(request, farcall_job, monkeypatch):
    if request.param == "sockets":
        monkeypatch.setattr(outbox, "PROCESS_BYTES", 0)
        rpc.rpc_sync(1, stop_sharing)


def values_in(buffer):
    return np.unique(np.asarray(buffer)).tolist()


def note_values(buffer):
    kept.append(values_in(buffer))


def noted():
    return kept


def test_a_buffer_may_be_reused_at_once_also_while_the_callee_is_stopped(farcall_job, any_route):
    rpc.rpc_sync(1, echo, (torch.ones(MIB),))
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        results = []
        for buffer in [make(size) for size in SIZES for make in (np.ones, torch.ones)]:
            results.append(rpc.rpc_async(1, values_in, (buffer,)).wait)
            results.append(rpc.remote(1, values_in, (buffer,)).to_here)
            with pytest.raises(rpc.RpcTimeoutError):
                rpc.rpc_sync(1, note_values, (buffer,), timeout=0.02)
            buffer[:] = 2
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [result() for result in results] == [[1]] * len(results)
    assert eventually(lambda: not rpc.api._get_current_rpc_agent().call_table.by_id)
    assert all(each == [1] for each in rpc.rpc_sync(1, noted))


@rpc.serial
class Camera:
    def __init__(self, size):
        self.frame = torch.zeros(size)

    def next(self):
        return self.frame.add_(1)

    @rpc.functions.async_execution
    def next_later(self):
        future = rpc.Future()
        future.set_result(self.next())
        return future


def test_a_result_is_taken_before_its_object_goes_on(farcall_job, any_route):
    for size in SIZES:
        camera = rpc.remote(1, Camera, (size,)).rpc_async()
        frames = rpc.wait_all([method() for method in (camera.next, camera.next_later) * 3])
        assert list(map(values_in, frames)) == [[number] for number in range(1, 7)]


@pytest.mark.farcall(faults={"messages_to_fail": ["PYTHON_RET"], "num_fail_sends": 1})
def test_a_reply_that_is_sent_again_is_as_it_was(farcall_job):
    camera = rpc.remote(1, Camera, (100_000,)).rpc_async()
    assert list(map(values_in, rpc.wait_all([camera.next() for _ in range(3)]))) == [[1], [2], [3]]


def rollout():
    return torch.ones(MIB), torch.ones(1024)


def shared_bytes():
    return rpc.api._get_current_rpc_agent().backend.shared.budget.used


@pytest.mark.farcall(backend="tensorpipe", carrier="auto")
def test_a_replay_buffer_keeps_no_shared_memory(farcall_job):
    before = set(os.listdir("/dev/shm"))
    rewards = [rpc.rpc_sync(1, rollout)[1] for _ in range(50)]
    assert 4 * MIB <= rpc.rpc_sync(1, shared_bytes) < 5 * MIB
    assert set(os.listdir("/dev/shm")) == before
    assert eventually(lambda: rpc.rpc_sync(1, shared_bytes) == 0, patience=20)
    assert rewards[0].all()


def push(number, tensor):
    kept[:] = [*kept[-20:], (number, tensor)]
    set_event("pushing")


def push_until_told():
    done = rpc.rpc_async(0, wait_event, ("enough",))
    number = 0
    while not done.done():
        number = number + 1
        rpc.rpc_sync(0, push, (number, torch.full((1 << 17,), number)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.farcall_ranks(2)
def test_a_forked_child_keeps_its_values_while_calls_arrive():
    if rpc.get_rank() == 1:
        return push_until_told()
    wait_event("pushing")
    for _ in range(5):
        gate, opener = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.read(gate, 1)
            os._exit(any(values_in(tensor) != [number] for number, tensor in kept))
        newest = kept[-1][0]
        eventually(lambda newest=newest: kept[0][0] > newest + 5)
        os.write(opener, b"!")
        assert os.waitpid(pid, 0)[1] == 0
    set_event("enough")


def arena_resources():
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists() and "memfd:farcall" in os.readlink(each)]
    spans = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:farcall" in line]
    return len(links), sum(int(end, 16) - int(start, 16) for start, end in (span.split("-") for span in spans))


@pytest.mark.farcall(backend="tensorpipe", carrier="auto")
def test_a_sender_that_died_costs_only_the_tensors_that_are_kept(farcall_job):
    rpc.rpc_sync(1, echo)
    tensor = rpc.rpc_sync(1, torch.ones, (MIB // 4,))
    farcall_job.kill("worker1")
    assert eventually(lambda: arena_resources() == (0, MIB))
    assert tensor.all()


def fill_container():
    headroom.available_bytes = lambda: 50 * MIB


def takes_a_reference(ref, tensor):
    kept.append(ref)


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_message_that_does_not_fit_costs_one_call(is_shared):
    large = torch.empty(200 * MIB, dtype=torch.uint8)
    kept.append(large)
    if not is_shared:
        stop_sharing()
    rpc.rpc_sync(1 - rpc.get_rank(), len, (torch.ones(2 * MIB),))
    rpc.barrier()
    if rpc.get_rank() == 1:
        cap_memory(190 * MIB)
    rpc.barrier()
    too_large = pytest.raises(rpc.RpcError, match=r"'worker1'.*not enough memory for its 200\.0 MiB")
    if rpc.get_rank() == 0:
        for call in (rpc.rpc_sync, lambda *args: rpc.remote(*args).to_here()):
            with too_large:
                call(1, takes_a_reference, (rpc.RRef(1), large))
    else:
        with too_large:
            rpc.rpc_sync(0, lambda: (rpc.RRef(1), torch.empty(200 * MIB, dtype=torch.uint8)))
        with too_large:
            rpc.rpc_async(1, len, (large,)).wait()
    assert rpc.rpc_sync(1 - rpc.get_rank(), len, (torch.ones(MIB),)) == MIB
    assert len(kept) == 1


def repeat(call):
    """No copy is needed if the receiver happens to read as fast as the sender writes."""
    for _ in range(50):
        call()


def test_a_sender_that_cannot_copy_fails_one_call(farcall_job, monkeypatch):
    rpc.rpc_sync(1, fill_container)
    monkeypatch.setattr(headroom, "available_bytes", lambda: 50 * MIB)
    with pytest.raises(rpc.RpcError, match=r"not sent by 'worker0'.*not enough memory for its 60\.0 MiB"):
        repeat(lambda: rpc.rpc_async(1, len, ([rpc.RRef(1), torch.empty(15 * MIB)],)).wait())
    monkeypatch.undo()
    with pytest.raises(rpc.RpcError, match=r"the result of .*'worker1' has not enough memory for its 60\.0 MiB"):
        repeat(lambda: rpc.rpc_sync(1, lambda: [rpc.RRef(1), torch.empty(15 * MIB)]))
    assert rpc.rpc_sync(1, echo, (1,)) == 1


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in taken:
            os.close(fd)


def run_short(name):
    with no_descriptors():
        wait_event(name)


def call_for_the_first_time(to):
    waiting = rpc.rpc_async(to, len, (torch.ones(MIB),))
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(to, echo, timeout=2.5)  # Longer than a silent host is given.
    set_event("delayed")
    return waiting.wait()


@pytest.mark.farcall(world_size=3, silence_timeout=2)
@pytest.mark.parametrize("short", [1, 2], ids=["caller", "callee"])
def test_a_shortage_of_descriptors_delays_a_first_call_and_passes(farcall_job, short):
    rpc.wait_all([rpc.rpc_async(rank, id, (run_short,)) for rank in (1, 2)])
    shortage = rpc.rpc_async(short, run_short, ("over",))
    until_started(short, "over")
    call = rpc.rpc_async(1, call_for_the_first_time, (2,))
    rpc.rpc_sync(1, wait_event, ("delayed",))
    rpc.rpc_sync(short, set_event, ("over",))
    assert rpc.wait_all([shortage, call]) == [None, MIB]
    assert len(rpc.workers()) == 3


def keep(value):
    kept.append(value)


def keep_and_watch_the_room(value):
    global least_room
    keep(value)
    least_room = min(least_room, resource.getrlimit(resource.RLIMIT_AS)[0] - psutil.Process().memory_info().vms)


def lift_the_cap():
    kept.clear()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    return least_room


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize("size", [20_000, 3 * MIB])
def test_a_replay_buffer_that_fills_the_memory_costs_calls_and_not_the_worker(size):
    if rpc.get_rank() == 0:
        sent = torch.ones(size, dtype=torch.uint8)
        rpc.wait_all([rpc.rpc_async(1, keep, (sent,)) for _ in range(5)])
        rpc.rpc_sync(1, cap_memory, (60 * MIB,))
        with pytest.raises(rpc.RpcError, match=r"'worker1'.* not enough memory for its \d"):
            for _ in range(200 * MIB // size):
                rpc.rpc_sync(1, keep_and_watch_the_room, (sent,))
        assert rpc.rpc_sync(1, lift_the_cap) > MIB // 2
        assert rpc.rpc_sync(1, len, (sent,)) == size


meeting = threading.Barrier(12)


def meet(patience):
    with contextlib.suppress(threading.BrokenBarrierError):
        return meeting.wait(patience)


def meet_anew():
    lift_the_cap()
    meeting.reset()


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize("beyond_a_stack", [8 << 10, 32 << 10, 128 << 10])
def test_new_threads_leave_a_worker_its_last_memory_and_come_once_there_is_room(beyond_a_stack):
    if rpc.get_rank() == 0:
        rpc.rpc_sync(1, cap_memory, (8 * MIB + beyond_a_stack,))
        assert rpc.wait_all([rpc.rpc_async(1, meet, (0.3,)) for _ in range(12)]) == [None] * 12
        rpc.rpc_sync(1, meet_anew)
        assert sorted(rpc.wait_all([rpc.rpc_async(1, meet, (PATIENCE,)) for _ in range(12)])) == list(range(12))


def call_back():
    return rpc.rpc_sync(0, meet, (0.1,))


def is_making_do():
    executor = rpc.api._get_current_rpc_agent().executor
    return executor.hard_limit < executor.max_threads


@pytest.mark.farcall_ranks(2)
def test_a_worker_with_no_room_for_threads_keeps_one_to_read_replies():
    if rpc.get_rank() == 0:
        rpc.rpc_sync(1, cap_memory, (18 * MIB,))
        assert eventually(lambda: rpc.rpc_sync(1, is_making_do))
        assert rpc.wait_all([rpc.rpc_async(1, call_back) for _ in range(12)]) == [None] * 12
        rpc.rpc_sync(1, lift_the_cap)


def test_refusing_ends_when_the_heap_has_room_but_the_last_address_space_is_kept(monkeypatch):
    monkeypatch.setattr(headroom, "address_space_left", lambda: 4 * MIB)
    assert Margin().remains_after(MIB)
    monkeypatch.setattr(headroom, "address_space_left", lambda: 2 * MIB)
    assert not Margin().remains_after(MIB)


@pytest.mark.parametrize(("kind", "usage"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_the_room_that_is_left_is_read_under_either_limit(kind, usage):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), usage) + 4000 * MIB, before[1]))
    try:
        assert 3800 * MIB < headroom.address_space_left() < 4200 * MIB
    finally:
        resource.setrlimit(kind, before)


def test_no_job_is_queued_for_an_own_thread_that_cannot_start(monkeypatch):
    thread = OwnThread("Renderer")
    checking = threading.Barrier(2)

    def none_left():
        with contextlib.suppress(threading.BrokenBarrierError):
            checking.wait(0.1)  # Lets the other poster come by meanwhile, if it can.
        return 0

    monkeypatch.setattr(headroom, "address_space_left", none_left)
    with ThreadPoolExecutor(2) as pool:
        posts = [pool.submit(thread.post, int) for _ in range(2)]
    assert [type(each.exception()) for each in posts] == [NoRoomForThreadError] * 2


@rpc.serial(own_thread=True)
class Renderer:
    def draw(self):
        return "drawn"


async def answer():
    return "answered"


def draw_on_a_new_thread():
    if not kept:
        kept.append(Renderer.__new__(Renderer))
    return kept[0].draw()


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize(("function", "result"), [(answer, "answered"), (draw_on_a_new_thread, "drawn")])
def test_a_thread_that_does_not_fit_costs_one_call(function, result):
    if rpc.get_rank() == 0:
        rpc.rpc_sync(1, cap_memory, (10 * MIB,))
        with pytest.raises(RuntimeError, match="not enough memory for another thread"):
            rpc.rpc_sync(1, function)
        rpc.rpc_sync(1, resource.setrlimit, (resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2))
        assert rpc.rpc_sync(1, function) == result


def allow_one_thread():
    rpc.api._get_current_rpc_agent().executor.hard_limit = 1


@pytest.mark.farcall_ranks(2)
def test_a_call_that_the_system_has_no_thread_for_does_not_blame_max_threads():
    if rpc.get_rank() == 0:
        rpc.rpc_sync(1, allow_one_thread)
        calls = [rpc.rpc_async(1, wait_event, ("refused",)) for _ in range(2)]
        with pytest.raises(rpc.RpcError, match="threads that the system allows are blocked"):
            next(rpc.as_completed(calls)).wait()
    rpc.barrier()
    set_event("refused")


class Huge:
    def __init__(self, allocate):
        self.allocate = allocate

    def __reduce__(self):
        return int, (self.allocate(1 << 50),)


def test_running_out_of_memory_while_pickling_says_so(farcall_job):
    for allocate in (torch.empty, np.empty, bytes):
        with pytest.raises(rpc.RpcError, match="not enough memory to pickle it"):
            rpc.rpc_sync(1, echo, (Huge(allocate),))


def test_a_caller_that_runs_out_of_stack_loses_no_worker(farcall_job):
    def descend():
        with contextlib.suppress(RecursionError):
            descend()
        if len(results) < 5:
            with contextlib.suppress(RecursionError, rpc.SerializationError):
                results.append(rpc.rpc_sync(1, echo, (1,)))

    results = []
    descend()
    assert results == [1] * 5
    assert len(rpc.workers()) == 2
