"""Signals' handlers run outside `Deferred` blocks, and the program cannot tell that they are wrapped."""

import asyncio
import select
import signal
import threading
import time

import pytest
from support import at_every_point, ctrl_c

from farcall.backends import interrupts, timing
from farcall.backends.interrupts import Allowed, CriticalSection, Deferred


@pytest.fixture
def handle():
    """Sets a handler for the test's duration."""
    interrupts.of_this_thread()
    before = {}

    def handle(number, handler):
        before.setdefault(number, signal.signal(number, lambda *_: handler()))

    yield handle
    for number, handler in before.items():
        signal.signal(number, handler)


def raise_timeout():
    raise TimeoutError


def test_a_handler_runs_when_the_outermost_block_ends(handle):
    events = []
    handle(signal.SIGUSR1, lambda: events.append("handler"))
    with Deferred():
        with Deferred():
            signal.raise_signal(signal.SIGUSR1)
        events.append("the rest of the step")
    assert events == ["the rest of the step", "handler"]


def test_a_handler_runs_as_an_allowed_block_begins_and_the_step_stays_deferred(handle):
    handle(signal.SIGUSR1, raise_timeout)
    with Deferred():
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(TimeoutError), Allowed():
            pytest.fail("The block began.")
        assert interrupts.of_this_thread().is_deferring


def test_each_pending_handler_runs_though_an_earlier_one_raises(handle):
    events = []
    handle(signal.SIGUSR1, raise_timeout)
    handle(signal.SIGUSR2, lambda: events.append("second"))
    with pytest.raises(TimeoutError), Deferred():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
    assert events == ["second"]


def test_the_program_sees_its_own_handlers(handle):
    def handler(*_):
        pass

    handle(signal.SIGUSR1, int)
    signal.signal(signal.SIGUSR1, handler)
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is handler
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_a_default_handler_that_is_put_back_is_deferred_too(handle):
    """As ipykernel does before each cell."""
    handle(signal.SIGINT, int)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = []
    with pytest.raises(KeyboardInterrupt), Deferred():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert steps == ["finished"]


def test_asyncio_run_still_turns_ctrl_c_into_a_cancellation(handle):
    handle(signal.SIGINT, int)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = []

    async def main():
        with Deferred():
            signal.raise_signal(signal.SIGINT)
            steps.append("finished")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            steps.append("cancelled")
            raise

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert steps == ["finished", "cancelled"]


def test_only_what_a_handler_has_raised_counts_as_an_interruption(handle):
    handle(signal.SIGUSR1, raise_timeout)
    with pytest.raises(TimeoutError) as raised:
        signal.raise_signal(signal.SIGUSR1)
    assert interrupts.is_interruption(raised.value)
    assert not interrupts.is_interruption(TimeoutError())


def test_an_interruption_that_is_passed_on_is_raised_after_the_step():
    steps = []
    with pytest.raises(KeyboardInterrupt), Deferred():
        interrupts.pass_on(ValueError())
        interrupts.pass_on(KeyboardInterrupt())
        steps.append("finished")
    assert steps == ["finished"]


def test_a_signal_ends_a_wait_and_its_handler_runs_afterwards(handle):
    events = []
    handle(signal.SIGUSR1, lambda: events.append("handler"))
    timer = threading.Timer(0.01, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    with Deferred():
        timer.start()
        events.append(interrupts.wait_unless_signalled(select.poll().poll, 1e6))
    timer.join()
    assert events == [False, "handler"]


def test_ctrl_c_at_any_point_leaves_no_block_open_and_no_step_half_done():
    lock = threading.RLock()
    steps = []

    def step():
        with Deferred():
            steps.append("began")
            try:
                with Allowed():
                    time.monotonic()
            finally:
                with CriticalSection(lock):
                    steps.append("ended")

    assert at_every_point(step, ctrl_c) > 1
    assert steps.count("began") == steps.count("ended")
    assert not lock._is_owned()
    assert not interrupts.of_this_thread().is_deferring


def test_a_second_ctrl_c_ends_a_step_that_is_stuck(monkeypatch):
    monkeypatch.setattr(timing, "SECOND_CTRL_C", -1)
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.Deferred():
        for press in ("first", "second"):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert reached == ["first"]
