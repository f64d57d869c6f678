"""`Pool`."""

import concurrent.futures
import contextlib
import gc
import itertools
import os
import signal
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from support import echo, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.many import tasks
from farcall.tools.testing import die

three_workers = pytest.mark.farcall(world_size=3)


def name(*_):
    return rpc.get_worker_info().name


@three_workers
def test_a_task_goes_to_the_worker_that_has_room(farcall_job):
    with rpc.Pool() as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        slow = pool.submit(wait_event, "slow", value=7)
        eventually(slow.running)
        (free,) = set(pool.map(name, range(50)))
        rpc.rpc_sync(({"worker1", "worker2"} - {free}).pop(), set_event, ("slow",))
        assert [each.result() for each in concurrent.futures.as_completed([slow])] == [7]
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(name)


def test_a_worker_runs_as_many_as_it_may_and_a_waiting_task_keeps_its_arguments(farcall_job):
    with rpc.Pool([1], per_worker=2) as pool:
        running = [pool.submit(wait_event, key) for key in "ab"]
        for key in "ab":
            until_started(1, key)
        tensor = torch.zeros(2)
        waiting = [pool.submit(echo, tensor), *[pool.submit(lambda: number) for number in range(2)]]  # noqa: B023
        tensor += 1
        cancelled = pool.submit(die)
        assert cancelled.cancel()
        assert not any(each.running() or each.done() for each in waiting)
        for key in "ab":
            rpc.rpc_sync(1, set_event, (key,))
    assert [each.result() for each in running] == [None, None]
    torch.testing.assert_close([each.result() for each in waiting], [torch.zeros(2), 0, 1])


def slow_at_zero(number):
    return wait_event("first", number) if number == 0 else number


@three_workers
def test_map_keeps_the_order_and_reads_lazily(farcall_job):
    numbers = itertools.count()
    with rpc.Pool() as pool:
        assert list(itertools.islice(pool.map(echo, numbers), 100)) == list(range(100))
        assert next(numbers) < 3000
        assert list(pool.map(pow, [2, 3], [3, 2, 1])) == [8, 9]
        assert list(pool.map(echo, [])) == []
        numbers = itertools.count()
        with pytest.raises(TimeoutError):
            next(pool.map(slow_at_zero, numbers, timeout=0.3, buffersize=20))
        assert next(numbers) == 20
        for rank in (1, 2):
            rpc.rpc_sync(rank, set_event, ("first",))


def test_an_error_in_a_maps_input_or_task_comes_after_the_earlier_results(farcall_job):
    with rpc.Pool() as pool:
        for results in (pool.map(echo, (1 // each for each in (1, 0))), pool.map(lambda each: 1 // each, (1, 0))):
            assert next(results) == 1
            with pytest.raises(ZeroDivisionError):
                next(results)


def die_on(worker):
    return die() if name() == worker else wait_event("go", name())


@three_workers
@pytest.mark.parametrize("retries", [0, 1])
def test_a_task_whose_worker_dies_is_run_again_only_under_retries(farcall_job, retries):
    with rpc.Pool(retries=retries) as pool:
        futures = [pool.submit(die_on, "worker1") for _ in range(6)]
        eventually(lambda: len(rpc.workers()) == 2)
        rpc.rpc_sync(2, set_event, ("go",))
    outcomes = [type(each.exception()) if each.exception() else each.result() for each in futures]
    assert (outcomes.count(rpc.WorkerLostError), outcomes.count("worker2")) == (1 - retries, 5 + retries)


def count_and_call_the_dead(counter):
    counter.rpc_sync().append(1)
    rpc.rpc_sync(2, die)


@three_workers
def test_a_tasks_own_error_about_another_worker_is_no_reason_to_retry(farcall_job):
    counter = rpc.RRef([])
    with rpc.Pool(["worker1"], retries=3) as pool:
        assert isinstance(pool.submit(count_and_call_the_dead, counter).exception(), rpc.WorkerLostError)
    assert counter.local_value() == [1]


def test_a_call_to_a_worker_that_is_known_to_be_lost_was_not_sent(farcall_job):
    assert [rpc.rpc_async(1, die).exception().was_sent for _ in range(2)] == [True, False]


@pytest.mark.farcall(elastic=True)
def test_tasks_fail_with_no_worker_and_go_to_one_that_joins(farcall_job):
    with rpc.Pool(retries=5) as pool:
        for future, text in [(pool.submit(die), "die ran at most once"), (pool.submit(name), "no live worker")]:
            with pytest.raises(rpc.WorkerLostError, match=text):
                future.result()
        farcall_job.add("late", 5)
        assert pool.submit(name).result() == "late"


def test_tasks_wait_for_a_restart_until_there_are_no_more(farcall_backend):
    with rpc.start_workers(["only"], max_restarts=1, backend=farcall_backend), rpc.Pool() as pool:
        first, died, second, died_again, last = [pool.submit(each) for each in (os.getpid, os.abort) * 2 + (os.getpid,)]
        assert first.result() != second.result()
        assert [each.exception().was_sent for each in (died, died_again, last)] == [True, True, False]


def test_a_shutdown_may_cancel_what_is_queued(farcall_job):
    pool = rpc.Pool()
    running, queued = pool.submit(wait_event, "end"), pool.submit(name)
    until_started(1, "end")
    pool.shutdown(wait=False, cancel_futures=True)
    rpc.rpc_sync(1, set_event, ("end",))
    assert (running.result(), queued.cancelled()) == (None, True)


def test_a_pool_that_is_left_open_ends_with_the_job(farcall_backend):
    with rpc.start_workers([], backend=farcall_backend):
        pool = rpc.Pool(["main"])
        assert pool.submit(name).result() == "main"
    with pytest.raises(rpc.RpcError):
        pool.submit(name)
    pool.shutdown()


def test_wrong_arguments_are_named(farcall_job):
    for kind, text, arguments in (
        (TypeError, "`workers` is a list", {"workers": "worker1"}),
        (rpc.RpcError, "Did you mean 'worker", {"workers": ["workr1"]}),
        (ValueError, "`per_worker`", {"per_worker": 0}),
        (ValueError, "`workers` is empty", {"workers": []}),
        (ValueError, "`retries`", {"retries": -1}),
    ):
        with pytest.raises(kind, match=text):
            rpc.Pool(**arguments)
    with rpc.Pool() as pool, pytest.raises(rpc.SerializationError, match="a task for the pool"):
        pool.submit(echo, threading.Lock())


def test_a_maps_results_can_be_read_after_the_block_and_a_list_is_finished_by_it(farcall_job):
    seen = rpc.RRef([])
    with rpc.Pool() as pool:
        pool.map(lambda number: seen.rpc_sync().append(number), range(50))
        results = pool.map(abs, iter(range(50)))
    assert seen.local_value() == list(results) == list(range(50))


def test_a_slow_input_does_not_hold_back_the_results(farcall_job):
    numbers = itertools.count()
    with rpc.Pool() as pool:
        assert next(pool.map(abs, (time.sleep(0.02) or number for number in numbers))) == 0
    assert next(numbers) < 100


def test_ctrl_c_in_the_block_cancels_what_is_queued(farcall_job):
    with pytest.raises(KeyboardInterrupt), rpc.Pool() as pool:
        running, queued = pool.submit(wait_event, "end"), pool.submit(name)
        until_started(1, "end")
        raise KeyboardInterrupt
    rpc.rpc_sync(1, set_event, ("end",))
    assert (running.result(), queued.cancelled()) == (None, True)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.count()


def test_an_endless_input_that_only_seems_to_have_a_length_is_left_unread(farcall_job):
    with rpc.Pool() as pool:
        results = pool.map(abs, torch.utils.data.DataLoader(Endless(), batch_size=None))
        assert next(results) == 0
    assert next(results) == 1
    results.close()


class Sized:
    """An input with a length, which calls `on_item` before it gives each item."""

    def __init__(self, on_item, length=40):
        self.on_item = on_item
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        for number in range(self.length):
            self.on_item(number)
            yield number


def test_a_shutdown_reads_the_rest_only_as_fast_as_the_workers_take_it(farcall_job):
    read = []
    pool = rpc.Pool()
    results = pool.map(slow_at_zero, Sized(read.append, 1000))
    pool.shutdown(wait=False)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        ended = threads.submit(pool.shutdown)
        until_started(1, "first")
        assert not concurrent.futures.wait([ended], timeout=0.3).done
        read_meanwhile = len(read)
        rpc.rpc_sync(1, set_event, ("first",))
    assert (read_meanwhile < 10, len(read)) == (True, 1000)
    assert list(results) == list(range(1000))


def test_ctrl_c_in_the_wait_at_the_blocks_end_cancels_what_is_queued(farcall_job):
    def interrupt():
        eventually(lambda: pool._is_shut_down)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with concurrent.futures.ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt), rpc.Pool() as pool:
        running, queued = pool.submit(wait_event, "end"), pool.submit(name)
        until_started(1, "end")
        threads.submit(interrupt)
    rpc.rpc_sync(1, set_event, ("end",))
    assert (running.result(), queued.cancelled()) == (None, True)


@pytest.mark.parametrize(("queued", "timeout", "expected"), [(100, None, 1), (100, 5, 0), (1, None, 0)])
def test_only_an_unlimited_wait_beside_a_long_queue_lets_results_gather(monkeypatch, queued, timeout, expected):
    pauses = []
    monkeypatch.setattr(tasks, "sleep", pauses.append)
    future = tasks.PoolFuture(range(queued))
    monkeypatch.setattr(future, "done", lambda: False)
    future.set_result(7)
    assert (future.result(timeout), len(pauses)) == (7, expected)


def test_a_future_that_has_raised_is_freed_without_the_garbage_collector():
    future = tasks.PoolFuture(())
    future.set_exception(ValueError())
    with contextlib.suppress(ValueError):
        future.result()
    reference = weakref.ref(future)
    del future
    assert reference() is None


def test_ctrl_c_while_a_shutdown_reads_the_input_ends_the_results_with_an_error(farcall_job):
    pool = rpc.Pool()
    results = pool.map(abs, Sized(lambda number: number == 20 and signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        pool.shutdown()
    assert list(itertools.islice(results, 20)) == list(range(20))
    with pytest.raises(concurrent.futures.CancelledError, match="interrupted"):
        next(results)


def test_a_second_shutdown_also_waits_for_the_rest_of_a_map(farcall_job):
    def start_second(number):
        if number == 20:
            second.append(threads.submit(pool.shutdown))
            second.append(bool(concurrent.futures.wait(second, timeout=1).done))

    second = []
    with concurrent.futures.ThreadPoolExecutor(1) as threads, rpc.Pool() as pool:
        results = pool.map(abs, Sized(start_second))
    assert (second[0].result(), second[1], list(results)) == (None, False, list(range(40)))


def test_a_cancellation_stops_a_shutdown_that_is_reading(farcall_job):
    def cancel_at_20(number):
        read.append(number)
        if number == 20:
            pool.shutdown(wait=False, cancel_futures=True)

    read = []
    with rpc.Pool() as pool:
        results = pool.map(abs, Sized(cancel_at_20))
    assert read[-1] == 20
    with pytest.raises(concurrent.futures.CancelledError):
        list(results)


class Unsized(Sized):
    def __len__(self):
        raise NotImplementedError


def test_an_input_may_refuse_its_length_in_any_way(farcall_job):
    with rpc.Pool() as pool:
        assert list(pool.map(abs, Unsized(echo))) == list(range(40))


def test_a_shutdown_from_a_signals_handler_keeps_the_order_of_a_map(farcall_job):
    pool = rpc.Pool()
    previous = signal.signal(signal.SIGUSR1, lambda *_: pool.shutdown())
    try:
        results = list(pool.map(abs, Sized(lambda number: number == 20 and signal.raise_signal(signal.SIGUSR1))))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert results == list(range(40))
    pool.shutdown()


def test_a_shutdown_runs_a_task_whose_submit_was_interrupted(farcall_job):
    pool = rpc.Pool()
    seen = rpc.RRef([])
    with mock.patch.object(pool, "_review", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: seen.rpc_sync().append(1))
    pool.shutdown()
    assert seen.local_value() == [1]


def test_a_map_that_begins_during_a_shutdown_is_finished_by_the_next(farcall_job):
    def begin_another(number):
        if number == 20:
            with mock.patch.object(pool, "_check_open"):  # As if it had passed that just before the shutdown.
                pool.map(abs, Sized(read.append))

    read = []
    with rpc.Pool() as pool:
        pool.map(abs, Sized(begin_another))
    pool.shutdown()
    assert read == list(range(40))


def test_ctrl_c_while_a_thread_starts_does_not_let_a_shutdown_return_early(farcall_job):
    start = threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        if thread.name == "farcall-pool-feeder":
            signal.raise_signal(signal.SIGINT)

    pool = rpc.Pool()
    seen = rpc.RRef([])
    with mock.patch.object(threading.Thread, "start", start_and_interrupt), pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: seen.rpc_sync().append(1))
    pool.shutdown()
    assert (seen.local_value(), pool._threads) == ([1], {"worker1": 0})


def test_a_pool_does_not_keep_the_input_of_a_cancelled_map(farcall_job):
    numbers = Sized(echo)
    reference = weakref.ref(numbers)
    pool = rpc.Pool()
    pool.map(abs, numbers)
    pool.shutdown(cancel_futures=True)
    del numbers
    gc.collect()
    assert reference() is None
