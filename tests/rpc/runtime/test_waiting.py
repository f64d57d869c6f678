"""Notifiers, FIFO locks, futures and the timer thread, each alone."""

import gc
import queue
import signal
import threading
import time
import weakref

import pytest
from support import PATIENCE, eventually

from farcall.rpc.runtime import waits
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.futures import Future, wait_all
from farcall.rpc.runtime.timer_thread import TimerThread


def test_a_wait_shows_what_it_is_on_and_leaves_no_trace():
    first = Future()
    unrelated = Future()
    waiter = threading.Thread(target=wait_all, args=([first.then(id)],))
    waiter.start()
    subject = eventually(
        lambda: next((each.waiting_on for each in waits.thread_states() if each.ident == waiter.ident), None)
    )
    reached = list(waits.reach([subject]))
    assert first._notifier in reached
    assert unrelated._notifier not in reached
    first.set_result(1)
    waiter.join()
    assert not subject.listeners
    assert not subject.causes


def test_a_wait_ends_at_its_deadline():
    notifier = waits.Notifier("nothing")
    assert not notifier.wait_until(lambda: False, time.monotonic() + 0.01)
    assert not notifier.listeners
    assert waits.this_thread().waiting_on is None


def test_tickets_are_granted_in_order_and_may_be_ended_twice():
    lock = FifoLock()
    begun = []
    tickets = [LockTicket(lock, name, False, lambda name=name: begun.append(name), print) for name in "abcd"]
    assert list(map(lock.enter, tickets)) == [True, False, False, False]
    assert list(waits.reach(tickets[3:])) == [tickets[3], tickets[0]]
    assert tickets[1].leave_queue()
    assert not tickets[0].leave_queue()
    for _ in range(2):
        tickets[0].end()
    assert begun == ["a", "c"]
    assert lock.holder is tickets[2]


def test_of_many_threads_one_finishes_a_future_and_each_callback_runs_once():
    for _ in range(100):
        future = Future()
        called = []
        won = []

        def race(number, future=future, called=called, won=won):
            future.add_done_callback(lambda _: called.append(number))
            won.append(future._finish(number, None, None))

        threads = [threading.Thread(target=race, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(called) == [0, 1, 2, 3]
        assert sum(won) == 1


def test_ctrl_c_in_one_callback_ends_the_futures_of_all():
    def interrupted(_):
        raise KeyboardInterrupt

    future = Future()
    first = future.then(interrupted)
    second = future.then(lambda done: done.value() + 1)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    with pytest.raises(RuntimeError, match="was interrupted"):
        first.wait()
    assert second.wait() == 2


def test_a_callback_goes_with_a_future_that_never_finishes():
    held = threading.Event()
    alive = weakref.ref(held)
    Future().then(lambda _, held=held: None)
    del held
    gc.collect()
    assert alive() is None


def test_the_timer_thread_keeps_order_and_wakes_for_actions_and_timers():
    timer = TimerThread()
    done = queue.SimpleQueue()
    timer.start()
    try:
        eventually(lambda: timer._is_asleep)
        timer.later(0.05, lambda: done.put("timer"))
        for number in range(3):
            timer.soon(lambda number=number: done.put(number))
        assert [done.get(timeout=PATIENCE) for _ in range(4)] == [0, 1, 2, "timer"]
        assert eventually(lambda: timer._is_asleep)
    finally:
        timer.stop()


def test_a_wait_ends_although_a_signal_handler_has_outlasted_its_deadline():
    deadline = time.monotonic() + 0.2

    def outlast(*_):
        while time.monotonic() < deadline + 0.01:
            pass

    interrupt = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, outlast)
    try:
        interrupt.start()
        assert not waits.Notifier("nothing").wait_until(bool, deadline)
    finally:
        interrupt.join()
        signal.signal(signal.SIGUSR1, previous)


def test_the_timer_thread_goes_on_when_a_timer_falls_due_just_as_it_begins_to_wait():
    timer = TimerThread()
    over = threading.Event()

    def again(left):
        if left:
            timer.later(left % 40 * 1e-6, lambda: again(left - 1))
        else:
            over.set()

    timer.start()
    again(10_000)
    has_ended = over.wait(20)
    timer.stop()
    assert has_ended
