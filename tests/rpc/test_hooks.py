import pickle
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, at_every_point, ctrl_c, echo

from farcall import rpc
from farcall.rpc import hooks


@pytest.mark.farcall_ranks(1)
def test_call_later_calls_after_its_delay_and_not_after_shutdown():
    called = queue.SimpleQueue()
    began = time.monotonic()
    hooks.call_later(0.1, lambda: called.put(("second", time.monotonic() - began >= 0.1)))
    hooks.call_later(0, lambda: 1 / 0)
    hooks.call_later(0.01, lambda: called.put(("first", rpc.rpc_sync(0, echo, (True,)))))
    assert {called.get(timeout=PATIENCE) for _ in range(2)} == {("first", True), ("second", True)}
    hooks.call_later(0.5, lambda: called.put("late"))
    rpc.shutdown(graceful=False)
    with pytest.raises(queue.Empty):
        called.get(timeout=0.6)


class Telltale:
    def __reduce__(self):
        return bool, (self._ask(),)

    def _ask(self):
        return hooks.is_sending()


def test_is_sending_knows_farcalls_pickler_at_any_depth_of_calls(farcall_job):
    assert rpc.rpc_sync(1, echo, ([Telltale()],)) == [True]
    assert rpc.rpc_sync(1, Telltale) is True
    assert pickle.loads(pickle.dumps(Telltale())) is False


def test_a_signal_ends_a_wait_or_lets_it_time_out():
    signal = hooks.Signal("a test")
    state = []
    assert not signal.wait_until(lambda: state, timeout=0.01)
    thread = threading.Thread(target=lambda: state.append(1) or signal.notify())
    thread.start()
    assert signal.wait_until(lambda: state)
    thread.join()


class Guarded:
    def __init__(self, lock):
        self.lock = lock

    @hooks.locked
    def do_nothing(self):
        pass

    @hooks.locked
    def is_held(self, depth=0):
        return self.lock._is_owned() and (not depth or self.is_held(depth - 1))


def test_locked_is_reentrant():
    guarded = Guarded(threading.RLock())
    assert guarded.is_held(depth=2)
    assert not guarded.lock._is_owned()


@pytest.mark.parametrize("lock", [threading.RLock(), hooks.WaitedLock("a test")])
def test_ctrl_c_at_any_point_of_locked_leaves_the_lock_free(lock):
    guarded = Guarded(lock)
    assert at_every_point(guarded.do_nothing, ctrl_c) >= 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lock.acquire, timeout=0).result()
