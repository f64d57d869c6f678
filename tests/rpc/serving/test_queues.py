"""`Queue`."""

import asyncio
import contextlib
import gc
import os
import queue
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import echo, eventually, owned_count, set_event, suspend, until_started, wait_event

from farcall import rpc
from farcall.rpc import constants, timing
from farcall.rpc.serving.queueing import queue_state
from farcall.rpc.serving.queueing.getters import PendingGets


def blocked_puts(items):
    return len(items._ref.local_value()._writers.by_key)


def is_watched(items):
    return bool(items._ref.local_value()._readers.by_key)


def there(function, *args, on="worker1"):
    return rpc.rpc_sync(on, function, args)


@pytest.mark.also_on_carrier
def test_items_are_copies_and_keep_their_order(farcall_job):
    for items in (rpc.Queue(), there(rpc.Queue)):
        sent = torch.zeros(100_000)
        futures = [items.put_async(sent.fill_(number) if number % 3 else number) for number in range(30)]
        items.put(None)
        sent.fill_(-1)
        assert rpc.wait_all(futures) == [None] * 30
        assert items.qsize() == 31
        got = [items.get(), *rpc.wait_all([items.get_async() for _ in range(29)])]
        assert [int(torch.as_tensor(each).max()) for each in got] == list(range(30))
        assert items.get(timeout=0) is None


def test_timeouts_add_and_take_nothing(farcall_job):
    items = there(rpc.Queue, 1)
    for timeout in (0, 0.02):
        with pytest.raises(queue.Empty):
            items.get(timeout)
        items.put("first", timeout)
        with pytest.raises(queue.Full):
            items.put("second", timeout)
        with pytest.raises(queue.Full):
            items.put_async("third", timeout).wait()
        assert items.get(timeout) == "first"
        assert items.qsize() == 0
    waiting = items.get_async()
    with pytest.raises(queue.Empty):
        items.get_async(0).wait()
    assert waiting.cancel()
    items.put("kept")
    assert items.get(5) == "kept"


def test_gets_that_time_out_at_any_moment_lose_nothing(farcall_job):
    items = there(rpc.Queue, 2)
    got = []
    producer = rpc.rpc_async("worker1", lambda: [items.put(number) for number in range(300)])
    while len(got) < 300:
        future = items.get_async(len(got) % 3 * 1e-4)
        if len(got) % 5 == 0 and future.cancel():
            future = items.get_async()
        try:
            got.append(future.wait())
        except queue.Empty:
            pass
    assert producer.wait()
    assert got == list(range(300))


def test_awaits_that_time_out_at_any_moment_lose_nothing(farcall_job):
    async def take_all():
        while len(got) < 500:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(random.uniform(1e-4, 1e-3)):
                    got.append(await items.get_async())

    items = there(rpc.Queue)
    got = []
    there(lambda: [items.put(number) for number in range(500)])
    asyncio.run(take_all())
    assert got == list(range(500))


def test_ctrl_c_just_as_a_get_begins_costs_no_item(farcall_job, monkeypatch):
    def add_and_interrupt(gets, getter):
        add(gets, getter)
        signal.raise_signal(signal.SIGINT)

    items = rpc.Queue()
    add = PendingGets.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PendingGets, "add", add_and_interrupt)
        items.get()
    items.put("kept")
    assert items.get(5) == "kept"


@pytest.mark.farcall(num_worker_threads=1, max_threads=2, window_bytes=10_000)
def test_waits_hold_no_thread_and_no_window(farcall_job):
    full = there(rpc.Queue, 1)
    empty = there(rpc.Queue)
    puts = [full.put_async(torch.full((5000,), number)) for number in range(200)]
    gets = [empty.get_async() for _ in range(2000)]
    eventually(lambda: there(blocked_puts, full) == 199)
    assert rpc.rpc_async("worker1", echo, (1,), timeout=5).wait() == 1
    assert puts[100].cancel()
    assert [int(full.get()[0]) for _ in range(199)] == [*range(100), *range(101, 200)]
    empty.put("one")
    empty.close()
    assert gets[0].wait() == "one"
    with pytest.raises(rpc.ClosedError):
        gets[-1].wait()


def test_close_ends_the_waits_and_leaves_the_items(farcall_job):
    items = rpc.Queue(1)
    items.put(1)
    blocked = rpc.rpc_async("worker1", items.put, (2,))
    eventually(lambda: blocked_puts(items))
    there(items.close)
    for refused in (blocked.wait, lambda: items.put(3)):
        with pytest.raises(rpc.ClosedError):
            refused()
    assert there(items.get) == 1
    with pytest.raises(rpc.ClosedError):
        items.get(0)


@pytest.mark.farcall(world_size=3)
def test_a_getter_that_dies_while_it_waits_takes_nothing(farcall_job):
    items = rpc.Queue()
    rpc.rpc_async("worker1", items.get)
    eventually(lambda: is_watched(items))
    suspend(farcall_job.pid("worker1"))
    for number in range(3):
        items.put(number)
    farcall_job.kill("worker1")
    assert [there(items.get, on="worker2") for _ in range(3)] == [0, 1, 2]


def test_the_owners_death_ends_the_waits(farcall_job):
    full = there(rpc.Queue, 1)
    empty = there(rpc.Queue)
    full.put(0)
    waits = [full.put_async(1), empty.get_async()]
    farcall_job.kill("worker1")
    for wait in (*(each.wait for each in waits), empty.get, full.qsize):
        with pytest.raises(rpc.WorkerLostError) as caught:
            wait()
        assert caught.value.worker.name == "worker1"


def test_a_stopped_owner_neither_hangs_a_timed_wait_nor_carries_it_out(farcall_job, monkeypatch):
    monkeypatch.setattr(timing, "OWNERS_GRACE", 0.1)
    loaded = there(rpc.Queue)
    empty = there(rpc.Queue)
    loaded.put_async("item").wait()
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        with pytest.raises(queue.Empty):
            loaded.get(0.01)
        with pytest.raises(rpc.RpcTimeoutError, match="unknown whether the item was added"):
            empty.put("late", 0.01)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert eventually(loaded.qsize) == 1
    assert loaded.get() == "item"
    assert empty.qsize() == 0


def answer_puts_never(items, remembered):
    """Each is carried out, and its answer is held back."""
    queue_state._REMEMBERED_PUTS = remembered
    state = items._ref.local_value()
    put = state.put

    @rpc.functions.async_execution
    def silent_put(*args):
        put(*args)
        state.take()
        return rpc.Future()

    state.put = silent_put


def test_a_put_whose_item_was_taken_succeeds_although_its_answer_is_late(farcall_job):
    items = there(rpc.Queue)
    there(answer_puts_never, items, 1)
    assert items.put("taken", 0) is None


def test_a_put_that_its_owner_has_forgotten_does_not_raise_full(farcall_job):
    items = there(rpc.Queue)
    there(answer_puts_never, items, 0)
    with pytest.raises(rpc.RpcTimeoutError, match="unknown whether the item was added"):
        items.put("taken", 0)


def test_past_the_limit_on_blocked_puts_an_item_is_not_sent(farcall_job, monkeypatch):
    monkeypatch.setattr(constants, "MAX_BLOCKED_PUT_BYTES", 1 << 20)
    items = there(rpc.Queue, 1)
    other = there(rpc.Queue)
    items.put(None)
    blocked = [items.put_async(torch.zeros(100_000)) for _ in range(3)]
    for put in (items.put, lambda *args: items.put_async(*args).wait()):
        with pytest.raises(queue.Full, match="MAX_BLOCKED_PUT_BYTES"):
            put("refused", 0.01)
    other.put("passes", 5)
    assert there(blocked_puts, items) == len(blocked)
    items.close()


def test_a_put_that_waits_at_the_limit_goes_on_as_items_are_taken(farcall_job, monkeypatch):
    monkeypatch.setattr(constants, "MAX_BLOCKED_PUT_BYTES", 1)
    items = there(rpc.Queue, 1)
    taken = rpc.rpc_async("worker1", lambda: [items.get() for _ in range(50)])
    rpc.wait_all([items.put_async(number) for number in range(50)])
    assert taken.wait() == list(range(50))


def test_a_dead_workers_blocked_puts_go_at_once(farcall_job):
    items = rpc.Queue(1)
    items.put(0)
    rpc.rpc_async("worker1", items.put, (1,))
    eventually(lambda: blocked_puts(items))
    farcall_job.kill("worker1")
    eventually(lambda: not blocked_puts(items))


def lines_run_by(action):
    """Counts work, on this thread."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def test_taking_a_put_back_costs_the_same_however_many_there_are(farcall_job):
    def cost_among(count):
        items = rpc.Queue(count)
        for number in range(2 * count):
            items.put_async(number)
        eventually(lambda: blocked_puts(items) == count)
        state = items._ref.local_value()
        tokens = [next(iter(state._writers.by_key)), next(iter(state._items))]
        cost = lines_run_by(lambda: [state.retract(token) for token in tokens])
        items.close()
        return cost

    assert cost_among(1000) < 2 * cost_among(10)


def test_ctrl_c_ends_a_wait_and_costs_no_item(farcall_job):
    items = there(rpc.Queue, 1)

    def interrupt_when(condition):
        eventually(lambda: there(condition, items))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    for condition, wait in ((is_watched, items.get), (blocked_puts, lambda: items.put("interrupted"))):
        helper = threading.Thread(target=interrupt_when, args=(condition,))
        helper.start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        helper.join()
        if condition is is_watched:
            items.put("kept")
    assert items.get() == "kept"
    assert items.qsize() == 0


def test_a_put_that_any_signals_handler_interrupts_takes_its_item_back(farcall_job):
    def time_is_up(*_):
        raise TimeoutError

    def interrupt():
        eventually(lambda: blocked_puts(items))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    items = rpc.Queue(1)
    items.put("kept")
    before = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(TimeoutError):
            pool.submit(interrupt)
            items.put("interrupted")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert items.get() == "kept"
    assert items.qsize() == 0


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_bad_item_costs_one_put(farcall_job):
    items = there(rpc.Queue)
    for bad in (threading.Lock(), Unreadable()):
        with pytest.raises(rpc.SerializationError):
            items.put(bad)
    items.put(rpc.RRef("referred to"))
    assert asyncio.run(asyncio.wait_for(awaited(items.get_async()), 5)).to_here() == "referred to"
    with pytest.raises(TypeError, match="maxsize"):
        rpc.Queue("8")


async def awaited(future):
    return await future


def test_a_queue_goes_with_its_last_handle(farcall_job):
    items = there(rpc.Queue)
    items.put(rpc.RRef(0), timeout=1000)
    with pytest.raises(queue.Empty):
        items.get()
        items.get(0)
    items.put(rpc.RRef(1))
    del items
    eventually(lambda: gc.collect() >= 0 and there(owned_count) == owned_count() == 0)


@pytest.mark.farcall_ranks(2, check_leaks=False)
def test_shutdown_closes_the_programs_queue_and_not_those_made_for_others():
    own = rpc.broadcast(rpc.Queue() if rpc.get_rank() == 0 else None)
    served = rpc.rpc_sync(0, rpc.Queue) if rpc.get_rank() == 1 else own.put("left")
    rpc.barrier()
    if rpc.get_rank() == 1:
        assert own.get() == "left"
        with pytest.raises(rpc.ClosedError, match="shutting down"):
            own.get()
        served.put(1)
        assert served.get() == 1
        waiting = served.get_async()
        rpc.shutdown()
        with pytest.raises(rpc.ClosedError):
            waiting.wait()


@pytest.mark.farcall(elastic=True)
def test_a_worker_that_leaves_ends_its_own_waits_and_keeps_its_items(farcall_job):
    theirs = there(rpc.Queue)
    own = rpc.Queue()
    own.put("left")
    full = there(rpc.Queue, 100)
    latest = there(rpc.Latest)
    waiting = theirs.get_async()
    puts = [full.put_async(number) for number in range(100)]
    with ThreadPoolExecutor(2) as pool:
        blocked = [pool.submit(full.put, "too many"), pool.submit(latest.get)]
        eventually(lambda: there(blocked_puts, full))
        rpc.shutdown()
    assert rpc.wait_all(puts) == [None] * 100
    assert {type(each.exception()) for each in blocked} == {rpc.ClosedError}
    assert own.get() == "left"
    for ended in (waiting.wait, own.get, theirs.get, lambda: own.put(1)):
        with pytest.raises(rpc.ClosedError):
            ended()


def test_a_destructor_that_gets_in_the_middle_of_a_get_raises(farcall_job, monkeypatch):
    items = rpc.Queue()
    items.put(1)
    errors = []
    enter = PendingGets._enter

    class Garbage:
        def __del__(self):
            try:
                items.get()
            except rpc.RpcError as error:
                errors.append(str(error))

    def enter_with_garbage(gets, getter):
        Garbage()
        enter(gets, getter)

    monkeypatch.setattr(PendingGets, "_enter", enter_with_garbage)
    assert items.get() == 1
    assert ["a __del__ method has interrupted" in each for each in errors] == [True]


@rpc.serial(own_thread=True)
class SlowToArrive:
    def __getstate__(self):
        return {"size": 1}

    def __setstate__(self, state):
        if rpc.get_rank() == 0:
            wait_event("arrive")


def queue_with_a_slow_item():
    items = rpc.Queue()
    items.put(SlowToArrive())
    return items


def test_a_cancelled_get_gives_back_an_item_whose_pickling_waits(farcall_job):
    items = rpc.rpc_sync(1, queue_with_a_slow_item)
    getting = items.get_async()
    until_started(0, "arrive")
    getting.cancel()
    set_event("arrive")
    eventually(lambda: items.qsize() == 1)
