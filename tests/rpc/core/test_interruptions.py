"""Ctrl-C, signal handlers and destructors."""

import _thread
import contextlib
import gc
import signal
import sys
import threading

import pytest
import torch
from support import at_every_point, ctrl_c, echo, eventually, owned_count, set_event, until_started, wait_event

from farcall import rpc
from farcall.backends.interrupts import CriticalSection
from farcall.rpc import hooks
from farcall.rpc.runtime.waits import state_lock
from farcall.rpc.serving.serial import own_threads
from farcall.train import autograd
from farcall.train.engine.contexts import Contexts

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
runs = []


@rpc.serial
class Counter:
    def __init__(self):
        self.count = 0

    def add(self, *_):
        self.count += 1
        return self.count


def references_from_both():
    return rpc.RRef(1), rpc.remote(0, int)


def train_once():
    leaf = torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.sum, (leaf,))])


def actions():
    theirs = rpc.remote(1, Counter)
    mine = Counter()
    return {
        "arguments": lambda: rpc.rpc_sync(1, len, ([rpc.RRef(1), rpc.remote(1, int)],)),
        "result": lambda: rpc.rpc_sync(1, references_from_both),
        "async": lambda: rpc.rpc_async(1, echo, ([rpc.RRef(1), torch.ones(20_000)],)).then(id).wait(),
        "cancel": lambda: rpc.rpc_async(1, echo, (rpc.RRef(1),)).cancel(),
        "remote": lambda: rpc.remote(1, echo, (rpc.RRef(7),)).to_here(),
        "to itself": lambda: rpc.remote(0, echo, (rpc.remote(1, int),)).to_here(),
        "methods": lambda: (theirs.rpc_async().add(), theirs.remote().add(rpc.RRef(1)), theirs.rpc_sync().add()),
        "direct method": mine.add,
        "stats": rpc.stats,
    }


def leftovers():
    gc.collect()
    agent = rpc.api._get_current_rpc_agent()
    windows = [window for peer in agent.membership.live.values() for window in peer.windows.values()]
    room = sum(len(window._sizes) + len(window.first_in_line()) for window in windows)
    return rpc.stats()["references"] + len(agent.control.ledger.pins) + len(agent.control.ledger.held) + room


def on_another_thread(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


@pytest.mark.farcall_ranks(2, rpc_timeout=10)
def test_ctrl_c_at_any_point_leaks_no_value_and_no_lock():
    gc.freeze()
    if rpc.get_rank() == 0:
        sys.unraisablehook = lambda _: None
        for name in list(actions()):
            action = actions()[name]
            action()
            assert at_every_point(action, ctrl_c) > 10, name
            assert on_another_thread(action), name
            action()
            del action
            assert eventually(lambda: leftovers() == rpc.rpc_sync(1, leftovers) == 0), name
            assert eventually(lambda: not rpc.stats()["pending_calls"]), name


@pytest.mark.parametrize("farcall_backend", ["tcp"], indirect=True)
@pytest.mark.farcall(rpc_timeout=10)
@pytest.mark.parametrize("size", [4, 20_000, 100_000], ids=["small", "several reads", "streamed"])
def test_ctrl_c_at_any_point_keeps_an_encrypted_connection_in_step(farcall_job, size):
    sent = torch.rand(size)

    def echo_both_ways():
        assert rpc.rpc_sync(1, echo, (sent,)).equal(sent)
        assert rpc.rpc_async(1, echo, (sent,)).wait().equal(sent)

    echo_both_ways()
    assert at_every_point(echo_both_ways, ctrl_c) > 10
    assert eventually(lambda: not rpc.stats()["pending_calls"])
    echo_both_ways()


@pytest.mark.farcall_ranks(2, rpc_timeout=10)
def test_ctrl_c_at_any_point_of_training_strands_no_lock():
    if rpc.get_rank() == 0:
        sys.unraisablehook = lambda _: None

        def in_own_context():
            rpc.hooks.baggage.set(None)
            train_once()

        in_own_context()
        assert at_every_point(in_own_context, ctrl_c) > 10
        assert on_another_thread(train_once)
        rpc.hooks.baggage.set(None)


def test_ctrl_c_in_set_result_leaves_no_later_future_unfinished():
    pairs = []

    def finish():
        hook = sys.getprofile()
        sys.setprofile(None)
        future = rpc.Future()
        pairs.append((future, [future.then(id), future.then(id)]))
        sys.setprofile(hook)
        future.set_result(1)

    assert at_every_point(finish, ctrl_c) > 10
    assert all(child.done() == future.done() for future, children in pairs for child in children)


def note(*_):
    runs.append(1)


def count_runs():
    return len(runs)


@pytest.mark.farcall_ranks(2, rpc_timeout=10, window_bytes=4096)
def test_a_handler_can_make_calls_at_any_point():
    if rpc.get_rank() == 0:
        futures = []

        def handler():
            futures.append(rpc.rpc_async(1, note, (rpc.remote(1, int), rpc.RRef(1), torch.ones(20_000))))

        for action in actions().values():
            at_every_point(action, handler)
        rpc.wait_all(futures)
        assert rpc.rpc_sync(1, count_runs) == len(futures)
        assert len(futures) > 200  # Compiled code has few points for a signal to strike at, but there must be some.


@pytest.mark.farcall_ranks(2, rpc_timeout=10)
def test_a_handler_that_waits_gets_its_answer():
    if rpc.get_rank() == 0:
        outcomes = set()

        def handler():
            outcomes.add(rpc.rpc_sync(1, echo, ("answer",)))

        for name in ("result", "async"):
            at_every_point(actions()[name], handler)
        assert outcomes == {"answer"}


@pytest.mark.farcall_ranks(2)
def test_real_interrupts_leak_no_value():
    """Only these land between `with lock:` and its body."""
    if rpc.get_rank() == 0:
        armed = []
        hits = 0
        signal.signal(signal.SIGALRM, lambda *_: armed and (armed.clear() or ctrl_c()))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.00037)
        while hits < 2000:
            try:
                armed.append(True)
                fetched = rpc.remote(1, echo, (7,)).to_here()
                armed.clear()
                assert fetched == 7
            except KeyboardInterrupt:
                hits += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        assert eventually(lambda: rpc.rpc_sync(1, owned_count) == 0)


@pytest.mark.farcall_ranks(2)
@pytest.mark.parametrize("call", [rpc.rpc_async, rpc.rpc_sync])
def test_a_handler_can_shut_down_in_the_middle_of_a_call(call):
    class Signalling:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return int, ()

    if rpc.get_rank() == 0:
        signal.signal(signal.SIGUSR1, lambda *_: rpc.shutdown())
        with pytest.raises(rpc.RpcError, match="not been initialized"):
            call(1, echo, (Signalling(),)).wait()
        assert not rpc._is_current_rpc_agent_set()


class CallsInALock:
    """Stands for a destructor that the collector runs while its thread holds a lock of farcall's."""

    def __init__(self, outcomes):
        self.outcomes = outcomes

    def __del__(self):
        self.outcomes.append(rpc.rpc_async(1, torch.sum, (torch.ones(100_000),)))
        try:
            rpc.rpc_sync(1, echo)
        except rpc.RpcError as error:
            self.outcomes.append(str(error))


def test_a_destructor_inside_a_step_can_make_calls_but_not_wait(farcall_job):
    outcomes = []
    with CriticalSection(state_lock):
        CallsInALock(outcomes)
    future, refusal = outcomes
    assert future.wait() == 100_000
    assert refusal.startswith("Cannot wait for support.echo on 'worker1' here")


class Closer:
    """Garbage that uses its references as it is collected."""

    def __init__(self, results):
        self.me = self
        self.results = results
        self.theirs = rpc.remote(1, Counter)
        self.mine = rpc.RRef(Counter())
        self.theirs.rpc_sync().add()

    def __del__(self):
        threading.Event().wait(0.05)  # Time for a premature drop to reach the owner.
        self.results += [
            self.theirs.rpc_async().add(),
            self.mine.rpc_async().add(),
            rpc.rpc_async(1, type, (self.mine,)),
        ]


def test_a_destructor_in_a_cycle_can_still_use_its_references(farcall_job):
    results = []
    Closer(results)
    gc.collect()
    assert rpc.wait_all(results) == [2, 1, rpc.RRef]


pending = []


@rpc.functions.async_execution
def wait_for_the_program():
    future = rpc.Future()
    pending.append(future)
    set_event("pending")
    return future


@pytest.mark.farcall_ranks(2, rpc_timeout=10)
def test_a_result_that_the_program_sets_is_taken_at_once():
    if rpc.get_rank() == 1:
        assert rpc.rpc_sync(0, wait_for_the_program).sum() == 1 << 20
    else:
        wait_event("pending")
        eventually(lambda: pending[0]._callbacks)
        result = torch.ones(1 << 20)
        pending[0].set_result(result)
        result.zero_()


@pytest.mark.farcall_ranks(2, window_bytes=1 << 20)
def test_ctrl_c_in_the_wait_for_room_lets_later_calls_pass():
    if rpc.get_rank() == 0:
        first = rpc.rpc_async(1, wait_event, ("room", torch.ones(1 << 15)))
        until_started(1, "room")
        signal.signal(signal.SIGALRM, lambda *_: ctrl_c())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_async(1, len, (torch.ones(1 << 20),))
        assert rpc.rpc_sync(1, len, (torch.ones(1 << 15),), timeout=5) == 1 << 15
        assert not first.done()
        rpc.rpc_sync(1, set_event, ("room",))


def has_answered_a_fetch():
    served = rpc.api._get_current_rpc_agent().membership.addressed["worker0"].served
    return served.summary().get("to_here", {}).get("calls")


@pytest.mark.farcall_ranks(2, faults={"messages_to_delay": {"PYTHON_RREF_FETCH_CALL": 0.5}})
def test_an_interrupted_fetch_that_arrives_after_its_value_is_gone_does_not_wait_for_it():
    if rpc.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ref = rpc.remote(1, echo, (1,))
        ref._get_future().wait()
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            ref.to_here()
        del ref
        assert eventually(lambda: rpc.rpc_sync(1, has_answered_a_fetch))
        assert eventually(lambda: rpc.rpc_sync(1, owned_count) == 0)  # The reference goes a tick after the reply.


def live_contexts():
    return len(hooks.state(Contexts).live)


@pytest.mark.farcall_ranks(2, rpc_timeout=10)
def test_ctrl_c_at_any_point_ends_an_autograd_context_everywhere():
    kept = []

    def train_and_keep_the_traceback():
        assert hooks.baggage.get() is None
        assert not live_contexts()
        try:
            train_once()
        except KeyboardInterrupt as error:  # As a notebook does.
            kept.append(error)

    if rpc.get_rank() == 0:
        train_once()
        assert at_every_point(train_and_keep_the_traceback, ctrl_c) > 100
        assert len(kept) > 100
        assert eventually(lambda: not rpc.rpc_sync(1, live_contexts))


@pytest.mark.farcall_ranks(1)
def test_an_autograd_context_can_be_entered_without_a_with_statement():
    with contextlib.ExitStack() as stack:
        stack.enter_context(autograd.context())
        assert live_contexts() == 1
    block = autograd.context()
    assert hasattr(block, "__exit__")
    block.__enter__()
    assert hasattr(block, "__exit__")
    assert live_contexts() == 1
    block.__exit__(None, None, None)
    assert not live_contexts()
    assert hooks.baggage.get() is None


def test_ctrl_c_while_an_own_thread_starts_leaves_exactly_one_to_serve(monkeypatch):
    made = []

    def start_and_interrupt_once(thread):
        made.append(thread)
        thread.start()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(own_threads, "start_thread", start_and_interrupt_once)
    own = own_threads.OwnThread("Renderer")
    with pytest.raises(KeyboardInterrupt):
        own.post(int)
    assert own.run(threading.current_thread) in made
    assert eventually(lambda: sum(each.is_alive() for each in made) == 1)
    del own
    assert eventually(lambda: not any(each.is_alive() for each in made))


def test_a_destructor_that_waits_under_the_state_lock_raises(farcall_job):
    with CriticalSection(state_lock), pytest.raises(rpc.RpcError, match="__del__"):
        rpc.rpc_async(1, echo).wait()


def test_running_out_of_stack_in_a_call_does_not_hold_up_the_next(farcall_job):
    counter = rpc.remote(1, Counter)

    def call_with_ever_less_stack():
        try:
            call_with_ever_less_stack()
        except RecursionError:
            counter.rpc_sync().add()

    call_with_ever_less_stack()
    assert counter.rpc_sync(timeout=10).add() >= 2


def test_rpc_sync_notices_a_signal_that_does_not_end_its_sleep(farcall_job):
    def interrupt():
        until_started(1, "never")
        _thread.interrupt_main()

    thread = threading.Thread(target=interrupt)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        rpc.rpc_sync(1, wait_event, ("never",), timeout=0)
    thread.join()
    rpc.rpc_sync(1, set_event, ("never",))


class Signalling:
    def __reduce__(self):
        signal.raise_signal(signal.SIGUSR1)


def test_a_handlers_error_comes_out_of_publish_as_it_is(farcall_job):
    def time_out(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            rpc.Latest().publish(Signalling())
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_handlers_stop_iteration_is_not_taken_for_a_result(farcall_job):
    previous = signal.signal(signal.SIGUSR1, lambda *_: next(iter(())))
    signalling = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    latest = rpc.Latest()
    try:
        with pytest.raises((StopIteration, RuntimeError), match="^$|StopIteration"):
            signalling.start()
            latest.get()
    finally:
        signalling.join()
        signal.signal(signal.SIGUSR1, previous)
