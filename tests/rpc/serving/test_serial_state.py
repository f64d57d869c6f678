"""A `@serial` object's attributes are all its own, and what farcall keeps for it goes with it."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
from support import PATIENCE, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.serving.serial import own_threads, serial_state


@rpc.serial
class Counter:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return self.count

    def restore(self, saved):
        saved.add()
        vars(self).clear()
        vars(self).update(vars(saved))
        wait_event("restored")
        self.count = 10

    def call(self, function):
        return function()

    def thread(self):
        return threading.current_thread()


@rpc.serial(own_thread=True)
class CounterWithThread(Counter):
    pass


@rpc.serial
class Slotted:
    __slots__ = ()

    def add(self):
        pass


@rpc.serial(own_thread=True)
class Pair(tuple):
    """Like `Slotted`, it can have no weak references."""

    def add(self):
        pass

    def thread(self):
        return threading.current_thread()


BOTH = pytest.mark.parametrize("cls", [Counter, CounterWithThread])


@BOTH
def test_vars_has_only_the_objects_attributes(cls):
    counter = cls()
    counter.add()
    assert vars(counter) == {"count": 1}


@BOTH
def test_a_pickle_names_nothing_of_farcalls(cls):
    counter = cls()
    counter.add()
    assert b"farcall" not in pickle.dumps(counter)


@BOTH
def test_a_shallow_copy_has_a_lock_of_its_own(cls):
    counter = cls()
    counter.add()
    other = threading.Thread(target=copy.copy(counter).add)

    def run_the_other():
        other.start()
        other.join(PATIENCE)
        return other.is_alive()

    assert not counter.call(run_the_other)


def add_directly(ref):
    return ref.local_value().add()


def count_tickets(ref):
    return len(serial_state.lock_of(ref.local_value()).tickets)


@BOTH
def test_a_method_that_replaces_the_attributes_keeps_the_lock(farcall_job, cls):
    counter = rpc.remote(1, cls)
    counter.rpc_async().restore(cls())
    until_started(1, "restored")
    adding = rpc.rpc_async(1, add_directly, (counter,))
    eventually(lambda: rpc.rpc_sync(1, count_tickets, (counter,)) == 2)
    rpc.rpc_sync(1, set_event, ("restored",))
    assert adding.wait() == 11


@pytest.mark.parametrize("cls", [Counter, CounterWithThread, Slotted, Pair])
def test_nothing_is_kept_for_an_object_that_is_gone(cls):
    instance = cls()
    instance.add()
    state = weakref.ref(serial_state.state_of(instance))
    del instance
    eventually(lambda: state() is None)


@pytest.mark.parametrize("cls", [CounterWithThread, Pair])
@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_the_thread_ends_with_its_object(cls, is_in_a_cycle):
    instance = cls()
    thread = instance.thread()
    instance.itself = instance if is_in_a_cycle else None
    del instance
    eventually(lambda: gc.collect() < 0 or not thread.is_alive())


def test_another_destructor_in_the_same_cycle_still_finds_the_thread():
    threads = []

    class Owner:
        def __del__(self):
            threads.append(self.counter.thread())

    counter = CounterWithThread()
    thread = counter.thread()
    counter.owner = Owner()
    counter.owner.counter = counter
    del counter
    eventually(lambda: gc.collect() < 0 or threads)
    assert threads == [thread]
    eventually(lambda: gc.collect() < 0 or not thread.is_alive())


def test_the_destructor_of_a_later_base_class_runs_on_the_thread():
    threads = []

    class Closing:
        def __del__(self):
            threads.append(threading.current_thread())

    class Both(CounterWithThread, Closing):
        pass

    thread = Both().thread()
    assert eventually(lambda: threads) == [thread]


@rpc.serial(own_thread=True)
class WithDestructor:
    def __del__(self):
        pass


def test_exit_waits_until_the_attributes_of_an_object_have_gone():
    seen = []

    class Attribute:
        def __del__(self):
            seen.append(len(own_threads._unfinished_destructors))

    instance = WithDestructor()
    instance.attribute = Attribute()
    release = threading.Event()
    own_threads.thread_of(instance).post(release.wait)
    del instance
    release.set()
    own_threads._wait_for_destructors()
    assert seen == [1]
