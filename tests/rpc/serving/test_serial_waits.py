"""What is a cycle through a `@serial` object and what is not, and when such an object is copied."""

import asyncio
import threading
import time

import pytest
import torch
from support import PATIENCE, echo, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc import timing
from farcall.rpc.serving.serial.serial_state import lock_of

pytestmark = pytest.mark.farcall(rpc_timeout=20)


def search_sooner():
    timing.CYCLE_SEARCH = 0.01
    timing.UNSEEN_WAIT = 0.1


def through_a_callback(future):
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    done.wait()
    return future.wait()


def relay(ref):
    return ref.rpc_sync().read()


@rpc.functions.async_execution
def relay_without_a_thread(ref):
    return ref.rpc_async().read().then(lambda done: done.wait())


async def relay_on_the_loop(ref):
    return await ref.rpc_async().read()


async def through_asyncio_wait(me):
    done, _ = await asyncio.wait([asyncio.ensure_future(me.rpc_async().read())])
    return done.pop().result()


def through_a_thread(me):
    errors = []

    def call_back():
        try:
            relay(me)
        except rpc.RpcError as error:
            errors.append(error)

    thread = threading.Thread(target=call_back)
    thread.start()
    thread.join()
    raise errors[0]


async def copied_through_wait(copying):
    [done], _ = await asyncio.wait([asyncio.create_task(copying)])
    return done.result()


async def copied_through_a_task_group(copying):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(copying)
    return task.result()


async def first_of(results):
    return (await results)[0]


def copied_through_a_thread(me):
    taken = []
    thread = threading.Thread(target=lambda: taken.append(rpc.rpc_sync(0, rpc.RRef.to_here, (me,))))
    thread.start()
    thread.join()
    return taken[0]


BLOCKING_COPIES = {
    "torch's wait_all": lambda me: torch.futures.wait_all([rpc.rpc_async(0, rpc.RRef.to_here, (me,))])[0],
    "a joined thread": copied_through_a_thread,
}
AWAITED_COPIES = {
    "wait_for": lambda copying: asyncio.wait_for(copying, PATIENCE),
    "wait_for a gather": lambda copying: first_of(asyncio.wait_for(asyncio.gather(copying), PATIENCE)),
    "wait": copied_through_wait,
    "a task group": copied_through_a_task_group,
}
CYCLES = {
    "a joined thread": through_a_thread,
    "a stream": lambda me: list(me.stream().amounts()),
    "then": lambda me: me.rpc_async().read().then(lambda done: done.wait()).wait(),
    "wait_all": lambda me: rpc.wait_all([rpc.rpc_async(0, echo), me.rpc_async().read()]),
    "torch's wait_all": lambda me: torch.futures.wait_all([me.rpc_async().read()]),
    "collect_all": lambda me: torch.futures.collect_all([me.rpc_async().read()]).wait()[0].wait(),
    "threading": lambda me: through_a_callback(me.rpc_async().read()),
    "a value": lambda me: rpc.remote(0, relay, (me,)).to_here(),
    "a callback": lambda me: rpc.rpc_async(0, time.sleep, (0.02,)).then(lambda _: relay(me)).wait(),
    "a future": lambda me: rpc.rpc_sync(0, relay_without_a_thread, (me,)),
    "a coroutine": lambda me: rpc.rpc_sync(0, relay_on_the_loop, (me,)),
    "a direct call": lambda me: rpc.rpc_sync(1, lambda ref: ref.local_value().read(), (me,)),
}
AWAITED_CYCLES = {
    "await": lambda me: me.rpc_async().read(),
    "gather": lambda me: asyncio.gather(relay_on_the_loop(me)),
    "asyncio.wait": through_asyncio_wait,
}
OTHER_WAITS = {
    "a future": lambda: rpc.rpc_async(0, time.sleep, (0.2,)).wait(),
    "a call": lambda: rpc.rpc_sync(0, time.sleep, (0.2,)),
    "a value": lambda: rpc.remote(0, time.sleep, (0.2,)).to_here(),
    "torch's wait_all": lambda: torch.futures.wait_all([rpc.rpc_async(0, time.sleep, (0.2,))]),
    "threading": lambda: threading.Event().wait(0.2),
}


copies = []


@rpc.serial
class Account:
    def __init__(self):
        self.paid = torch.zeros(100_000)
        self.booked = torch.zeros(100_000)

    def pay(self, pause=None):
        self.paid += 1
        if pause:
            wait_event(pause)
        self.booked += 1

    def read(self):
        return int(self.paid[0])

    def run(self, me, name):
        return CYCLES[name](me)

    async def run_async(self, me, name):
        return await AWAITED_CYCLES[name](me)

    def fire_then(self, me, name):
        me.rpc_async().pay()
        OTHER_WAITS[name]()

    async def fire_then_await(self, me):
        self.task = asyncio.ensure_future(me.rpc_async().pay())
        await rpc.rpc_async(0, time.sleep, (0.2,))

    def have_copied(self, me, how):
        self.paid += 1
        return rpc.rpc_sync(0, COPIES[how], (me,)).paid[0].item()

    def have_copied_while_blocked(self, me, name):
        return BLOCKING_COPIES[name](me).read()

    async def wait_for_either(self, me, options):
        copying = asyncio.create_task(await_it(rpc.rpc_async(0, rpc.RRef.to_here, (me,))))
        other = asyncio.create_task(asyncio.sleep(PATIENCE))
        await asyncio.wait([copying, other], **options)
        other.cancel()
        return copying.result()

    def fire_then_work(self, me):
        me.rpc_async().pay().add_done_callback(id)
        time.sleep(3 * timing.UNSEEN_WAIT)

    def have_copied_unseen(self, me):
        done = torch.futures.Future()
        copying = rpc.rpc_async(0, rpc.RRef.to_here, (me,))
        copying.add_done_callback(lambda _: done.set_result(None))
        done.wait()
        return copying.wait()

    async def have_copied_through(self, me, name):
        return (await AWAITED_COPIES[name](await_it(rpc.rpc_async(0, rpc.RRef.to_here, (me,))))).read()

    def pay_with_a_copy_under_way(self, me):
        """The wait has nothing to do with the copy, but looks as if it might."""
        self.paid += 1
        copying = rpc.rpc_async(0, rpc.RRef.to_here, (me,))
        copying.add_done_callback(lambda _: set_event("copy ended"))
        copies.append(copying)
        wait_event("book")
        self.booked += 1

    def amounts(self):
        yield self.read()

    def meet_then(self, other, is_copy):
        rpc.barrier([0, 1])
        return other.to_here().read() if is_copy else other.rpc_sync().read()

    def __getstate__(self):
        return {"paid": self.paid, "booked": self.booked}


async def await_it(ref):
    return await ref


COPIES = {
    "to_here": rpc.RRef.to_here,
    "await": await_it,
    "inside a result": lambda ref: rpc.rpc_sync(1, lambda each: [each.local_value()], (ref,))[0],
    "inside an argument": lambda ref: rpc.rpc_sync(
        1, lambda each: rpc.rpc_sync(0, echo, (each.local_value(),)), (ref,)
    ),
}


@pytest.fixture
def account(farcall_job):
    rpc.rpc_sync(1, search_sooner)
    return lambda: rpc.remote(1, Account)


def test_a_cycle_raises_however_it_waits(account):
    me = account()
    for method, names in (("run", CYCLES), ("run_async", AWAITED_CYCLES)):
        for name in names:
            with pytest.raises(rpc.RpcError, match="cycle of calls"):
                getattr(me.rpc_sync(), method)(me, name)


def test_a_call_that_nobody_waits_for_is_no_cycle(account):
    me = account()
    for name in OTHER_WAITS:
        me.rpc_sync().fire_then(me, name)
    me.rpc_sync().fire_then_await(me)
    assert me.rpc_sync().read() == len(OTHER_WAITS) + 1


def test_a_copy_is_taken_between_methods(account):
    me = account()
    for count, (name, copy) in enumerate(COPIES.items()):
        me.rpc_async().pay(name)
        until_started(1, name)
        copying = rpc.rpc_async(0, copy, (me,))
        eventually(lambda: rpc.rpc_sync(1, lambda ref: len(lock_of(ref.local_value()).tickets), (me,)) == 2)
        later = me.rpc_async().pay()
        rpc.rpc_sync(1, set_event, (name,))
        taken = copying.wait()
        assert taken.paid.unique().tolist() == [2 * count + 1], name
        assert taken.booked.unique().tolist() == [2 * count + 1], name
        later.wait()


def test_a_copy_follows_its_workers_earlier_calls(account):
    me = account()
    for _ in range(20):
        me.rpc_async().pay()
        me.rpc_async().pay(pause=None)
    assert me.to_here().read() == 40


def test_a_copy_that_the_running_method_waits_for_is_served(account):
    me = account()
    assert [me.rpc_sync().have_copied(me, how) for how in COPIES] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", AWAITED_COPIES)
def test_a_copy_that_the_method_awaits_through_asyncio_is_served(account, name):
    me = account()
    assert me.rpc_sync().have_copied_through(me, name) == 0


@pytest.mark.parametrize("name", BLOCKING_COPIES)
def test_a_copy_that_the_method_waits_for_outside_farcall_is_served(account, name):
    me = account()
    assert me.rpc_sync().have_copied_while_blocked(me, name) == 0


@rpc.serial(own_thread=True)
class AccountWithThread(Account):
    pass


def test_a_copy_that_a_coroutine_awaits_on_the_objects_thread_is_served(account):
    me = rpc.remote(1, AccountWithThread)
    assert me.rpc_sync().have_copied_through(me, "wait_for") == 0


@pytest.mark.parametrize("options", [{"timeout": 1}, {"return_when": asyncio.FIRST_COMPLETED}])
def test_a_copy_that_a_wait_can_end_without_is_not_taken(account, options):
    me = account()
    with pytest.raises(rpc.RpcError, match="cycle of calls seems to hang"):
        me.rpc_sync().wait_for_either(me, options)


def test_a_long_method_is_not_taken_for_one_that_waits(account):
    me = account()
    me.rpc_sync().fire_then_work(me)
    assert me.rpc_sync().read() == 1


def test_a_copy_behind_a_wait_that_farcall_cannot_see_is_refused(account):
    me = account()
    with pytest.raises(rpc.RpcError, match="cycle of calls seems to hang"):
        me.rpc_sync().have_copied_unseen(me)


def test_no_copy_is_taken_on_a_guess(account):
    me = account()
    paying = me.rpc_async().pay_with_a_copy_under_way(me)
    rpc.rpc_sync(1, wait_event, ("copy ended",))
    rpc.rpc_sync(1, set_event, ("book",))
    paying.wait()
    with pytest.raises(rpc.RpcError, match="cycle of calls seems to hang"):
        rpc.rpc_sync(1, wait_for_the_copy)


def wait_for_the_copy():
    return copies.pop().wait()


@rpc.serial
class Parent:
    def __init__(self):
        self.child = Child(self)

    def name(self):
        return "parent"


class Child:
    def __init__(self, parent):
        self.parent = parent

    def __getstate__(self):
        return {"parent": self.parent.name()}


def test_a_member_may_call_the_object_while_it_is_copied(farcall_job):
    assert rpc.rpc_sync(1, Parent).child.parent == "parent"


def test_a_cycle_with_a_copy_in_it_fails_no_method(account):
    here = rpc.remote(0, Account)
    there = account()
    assert rpc.wait_all([here.rpc_async().meet_then(there, False), there.rpc_async().meet_then(here, True)]) == [0, 0]
