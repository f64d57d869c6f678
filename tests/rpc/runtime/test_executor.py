"""The executor alone, on a backend that delivers nothing."""

import queue
import subprocess
import sys
import threading
import time

import pytest
import torch
from support import PATIENCE, eventually

from farcall.rpc import timing
from farcall.rpc.runtime import executor
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.pool_thread import Task
from farcall.rpc.runtime.stalls import Stall
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import Notifier, Waitable, blocked_on, this_thread


class Silence:
    def __init__(self):
        self._woken = queue.SimpleQueue()

    def poll(self, expect_more=False):
        self._woken.get()

    def wake(self):
        self._woken.put(None)

    def flush(self):
        pass


class Pool:
    """An executor that runs plain functions. A compiled class cannot have a subclass here."""

    def __init__(self, timer, soft_limit, hard_limit, is_strict):
        self.refuse = lambda task: False
        self._executor = Executor(
            Silence(), timer, soft_limit, hard_limit, int, lambda task: self.refuse(task), is_strict
        )

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def run(self, function, on=None, about=None):
        future = Future()
        self.submit(self.plain if on is None else on, lambda _: future.set_result(function()), about)
        return future


@pytest.fixture
def release():
    return threading.Event()


@pytest.fixture
def start(release):
    started = []

    def start(soft_limit, hard_limit=100, is_strict=False):
        timer = TimerThread()
        pool = Pool(timer, soft_limit, hard_limit, is_strict)
        started.append((timer, pool))
        pool.start()
        timer.start()
        return pool

    yield start
    release.set()
    for timer, pool in started:
        timer.stop()
        pool.stop()
        pool.join()


@pytest.fixture
def no_stalls(monkeypatch):
    """Only the waits that the executor is told of free a place."""
    monkeypatch.setattr(timing, "STALL", timing.NEVER)
    monkeypatch.setattr(timing, "LONG_STALL", timing.NEVER)


def wait_on(subject, event):
    """A wait that the executor sees."""
    while not Notifier("a test").wait_until(event.is_set, time.monotonic() + 0.01, on=subject):
        pass


class Call(Waitable):
    def is_call(self):
        return True


class Value(Waitable):
    def is_value(self):
        return True


class Needed(Waitable):
    def is_heeded(self):
        return True


def test_the_soft_limit_holds_up_plain_tasks_and_not_urgent_ones(start, release, no_stalls):
    pool = start(2)
    blocked = [pool.run(release.wait) for _ in range(3)]
    eventually(lambda: len(pool.plain) == 1)
    assert pool.run(int, pool.urgent).wait() == 0
    assert len(pool.plain) == 1
    release.set()
    assert [each.wait() for each in blocked] == [True] * 3


def test_a_thread_that_waits_through_farcall_gives_up_its_place(start, no_stalls):
    pool = start(2)
    last = Future()
    waiting = [pool.run(last.wait) for _ in range(6)]
    pool.run(lambda: last.set_result(1))
    assert [each.wait() for each in waiting] == [1] * 6


def test_threads_that_wait_for_an_import_keep_their_places(start, release, no_stalls):
    pool = start(2)
    arrived = threading.Semaphore(0)

    def wait_for_import():
        with blocked_on("an import"):
            arrived.release()
            return release.wait()

    waiting = [pool.run(wait_for_import) for _ in range(6)]
    assert arrived.acquire(timeout=PATIENCE)
    assert arrived.acquire(timeout=PATIENCE)
    assert pool.run(lambda: len(pool._counted), pool.urgent).wait() == 2
    assert len(pool.plain) == 4
    release.set()
    assert [each.wait() for each in waiting] == [True] * 6


def test_threads_that_block_unseen_stop_counting_and_end_when_idle(start, monkeypatch):
    monkeypatch.setattr(timing, "IDLE_THREAD", 0.01)
    pool = start(2)
    meeting = threading.Barrier(6, timeout=PATIENCE)
    assert sorted(each.wait() for each in [pool.run(meeting.wait) for _ in range(6)]) == list(range(6))
    assert eventually(lambda: len(pool.threads) == 1)


def test_a_thread_with_a_child_process_stays(start, monkeypatch):
    monkeypatch.setattr(timing, "IDLE_THREAD", 0.01)
    pool = start(8)
    meeting = threading.Barrier(6, timeout=PATIENCE)

    def maybe_start_child():
        if meeting.wait() < 3:
            return threading.current_thread(), subprocess.Popen(
                [sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE
            )

    parents = [pair for each in [pool.run(maybe_start_child) for _ in range(6)] if (pair := each.wait())]
    try:
        assert eventually(lambda: len(pool.threads) <= 4)
        assert [thread.is_alive() for thread, _ in parents] == [True] * 3
    finally:
        for _, child in parents:
            child.communicate(b"\n")


def test_one_worker_thread_is_one_thread_also_when_its_tasks_are_slow(start):
    pool = start(1, is_strict=True)

    def slow():
        pool.hand_off_polling()
        threading.Event().wait(3 * timing.STALL)
        return threading.get_ident()

    one_by_one = {pool.run(slow).wait() for _ in range(3)}
    assert (
        len(one_by_one | {each.wait() for each in [pool.run(slow, each) for each in (pool.plain, pool.nested) * 3]})
        == 1
    )


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_pinned_thread_that_stalls_on_its_own_call_is_helped_until_the_queue_is_empty(
    start, release, monkeypatch, is_seen
):
    monkeypatch.setattr(timing, "LONG_STALL", timing.NEVER)
    pool = start(1, is_strict=True)
    pinned = pool.run(threading.get_ident).wait()

    def stall():
        call = Call()
        this_thread().pending[call] = timing.NEVER
        if is_seen:
            wait_on(call, release)
        else:
            release.wait()
        del this_thread().pending[call]

    stalled = pool.run(stall)
    assert pool.run(threading.get_ident).wait() != pinned
    release.set()
    stalled.wait()
    assert pool.run(threading.get_ident).wait() == pinned


def test_a_pinned_thread_that_waits_for_something_other_than_a_call_is_helped_later(start, release, monkeypatch):
    monkeypatch.setattr(timing, "LONG_STALL", 0.05)
    pool = start(1, is_strict=True)
    pool.run(lambda: wait_on(Value(), release))
    assert pool.run(int).wait() == 0


class ConcurrencyCounter:
    """Counts the tasks that are at work at once."""

    def __init__(self):
        self.inside = []
        self.most = 0

    def work(self, seconds):
        self.inside.append(None)
        self.most = max(self.most, len(self.inside))
        time.sleep(seconds)
        self.inside.pop()


@pytest.mark.parametrize("limit", [1, 3])
def test_a_strict_limit_holds_however_long_tasks_block(start, monkeypatch, limit):
    monkeypatch.setattr(timing, "LONG_STALL", timing.STALL)
    pool = start(limit, is_strict=True)
    counter = ConcurrencyCounter()
    for each in [pool.run(lambda: counter.work(8 * timing.STALL)) for _ in range(limit + 2)]:
        each.wait()
    assert counter.most <= limit


@pytest.mark.parametrize("limit", [1, 3])
def test_tasks_that_have_waited_go_on_within_a_strict_limit(start, limit):
    pool = start(limit, is_strict=True)
    counter = ConcurrencyCounter()
    last = Future()

    def wait_and_work():
        last.wait()
        counter.work(2 * timing.STALL)

    waiting = [pool.run(wait_and_work) for _ in range(6)]
    pool.run(lambda: last.set_result(None))
    for each in waiting:
        each.wait()
    assert counter.most <= limit


def test_a_task_that_has_waited_is_not_kept_out_by_those_who_want_its_lock(start):
    pool = start(2, is_strict=True)
    lock = threading.Lock()
    answer = Future()
    wanting = []

    def call_under_lock():
        wanting.append(None)
        with lock:
            return answer.wait()

    tasks = [pool.run(call_under_lock) for _ in range(5)]
    eventually(lambda: len(wanting) == 3)
    answer.set_result(1)
    assert [each.wait() for each in tasks] == [1] * 5


def test_a_thread_that_the_system_refused_is_asked_for_again(start, monkeypatch):
    monkeypatch.setattr(timing, "RETRY_THREADS", 0.05)
    pool = start(8)
    meeting = threading.Barrier(6, timeout=PATIENCE)
    refusals = [None] * 2
    start_thread = executor.start_thread

    def refuse_at_first(thread, is_vital):
        if refusals and not is_vital:
            refusals.pop()
            raise RuntimeError("can't start new thread")
        start_thread(thread, is_vital)

    monkeypatch.setattr(executor, "start_thread", refuse_at_first)
    assert sorted(each.wait() for each in [pool.run(meeting.wait) for _ in range(6)]) == list(range(6))


@pytest.mark.parametrize(
    ("subject", "refused"),
    [(None, {"plain", "nested"}), (Call(), {"nested"}), (Value(), {"nested"})],
    ids=["unseen", "call", "value"],
)
def test_who_is_refused_at_the_hard_limit_depends_on_what_the_threads_wait_for(
    start, release, monkeypatch, subject, refused
):
    monkeypatch.setattr(timing, "LONG_STALL", 0.01)
    pool = start(4, 4)
    seen = queue.SimpleQueue()
    pool.refuse = lambda task: not seen.put(task.argument)
    for _ in range(4):
        pool.run(lambda: wait_on(subject, release) if subject else release.wait())
    eventually(lambda: not pool.plain)
    pool.run(int, pool.nested, Notifier("nested"))
    pool.run(int, pool.plain, Notifier("plain"))
    needed = Needed()
    pool.run(int, pool.plain, needed)  # Waiting for it would be in vain, so it is always refused.
    assert {each.describe() for each in iter(lambda: seen.get(timeout=PATIENCE), needed)} == refused


def test_a_task_is_refused_only_when_it_has_been_without_hope_for_long():
    stall = Stall(0, [])
    task = (print, None)
    step = timing.LONG_STALL * 0.6
    hopes = [True, True, True, False, False, True, False, False, False]
    assert [stall.gives_up_on(task, hope, n * step) for n, hope in enumerate(hopes)] == [False] * 8 + [True]


@pytest.mark.parametrize("queue_name", ["plain", "nested"])
@pytest.mark.parametrize("helper", [Needed(), Notifier("another function")], ids=["awaited", "unlike"])
def test_threads_are_kept_for_a_task_that_may_make_the_awaited_value(start, release, queue_name, helper):
    pool = start(2, 12)
    waiting = [pool.run(lambda: wait_on(Value(), release), getattr(pool, queue_name)) for _ in range(40)]
    eventually(lambda: len(pool.running()) == 11)
    pool.submit(getattr(pool, queue_name), lambda _: release.set(), helper)
    assert [each.wait() for each in waiting] == [None] * 40


@pytest.mark.parametrize("queue_name", ["plain", "urgent"])
def test_a_task_does_not_inherit_the_modes_of_the_one_before(start, queue_name):
    pool = start(1, is_strict=True)
    left_open = [torch.inference_mode(), torch.autocast("cpu")]
    pool.run(lambda: [each.__enter__() for each in left_open], getattr(pool, queue_name)).wait()
    modes = pool.run(
        lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))
    )
    assert modes.wait() == (True, False, False)


class Watched:
    def __init__(self, on_destruction):
        self.on_destruction = on_destruction

    def act(self, _):
        pass

    def __del__(self):
        self.on_destruction()


def test_a_destructor_finds_the_new_value_in_the_attribute_that_held_its_object():
    seen = []
    task = Task(print, Watched(lambda: seen.append(task.argument)))
    task.argument = "new"
    assert seen == ["new"]


@pytest.mark.parametrize("holder", ["action", "argument"])
def test_what_a_task_held_is_destroyed_while_its_thread_still_has_the_task(start, holder):
    pool = start(1)
    seen = queue.SimpleQueue()
    watched = Watched(lambda: seen.put(pool.running()))
    task = Task(watched.act, None) if holder == "action" else Task(id, watched)
    del watched
    pool.plain.append(task)
    pool.run(int)
    assert None in seen.get(timeout=PATIENCE)
