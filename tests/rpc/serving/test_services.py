"""Named services, and objects with a thread of their own."""

import asyncio
import contextlib
import copy
import functools
import gc
import os
import signal
import sqlite3
import threading
import weakref

import pytest
import torch
from support import eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.serving.named.names import Names
from farcall.rpc.serving.serial.own_threads import OwnThread


@rpc.serial
class Ledger:
    def __init__(self, opening=(), broken_by=None):
        if broken_by is not None and broken_by.exists():
            raise KeyError("no way")
        self.lines = list(opening)

    def add(self, line):
        self.lines.append(line)
        return os.getpid()

    def read(self):
        return self.lines

    def hang(self):
        wait_event("never")

    def __del__(self):
        set_event("freed")


def lose(job, name):
    job.kill(name)
    eventually(lambda: name not in [each.name for each in rpc.workers()])


@pytest.mark.also_on_carrier
@pytest.mark.farcall(world_size=3)
def test_a_service_is_made_found_and_closed(farcall_job):
    waiting = rpc.rpc_async("worker2", lambda: rpc.lookup("books").rpc_sync().read())
    books = rpc.service("books", "worker1", Ledger, (["opening"],))
    assert waiting.wait() == ["opening"]
    assert books.rpc_async().read().wait() == ["opening"]
    assert books.remote().read().to_here() == ["opening"]
    with pytest.raises(rpc.RpcError, match="taken.*worker1"):
        rpc.service("books", "worker2", Ledger)
    assert rpc.service("books", "worker2", Ledger, exist_ok=True).owner_name() == "worker1"
    rpc.rpc_sync("worker2", books.close)
    rpc.rpc_sync("worker1", wait_event, ("freed",))
    with pytest.raises(rpc.RpcTimeoutError, match="No service 'books'"):
        rpc.lookup("books", timeout=0)
    assert rpc.service("books", "worker0", Ledger).rpc_sync().read() == []
    with pytest.raises(rpc.ClosedError):
        books.rpc_sync().read()
    books.close()
    assert rpc.rpc_sync("worker1", rpc.lookup, ("books", 0)).rpc_sync().read() == []


def test_a_constructors_error_is_raised_and_frees_the_name(farcall_job, tmp_path):
    with pytest.raises(KeyError, match="no way"):
        rpc.service("books", 1, Ledger, kwargs={"broken_by": tmp_path})
    building = rpc.rpc_async(0, rpc.service, ("books", 1, wait_event, ("never",)))
    until_started(1, "never")
    farcall_job.kill("worker1")
    with pytest.raises(rpc.WorkerLostError):
        building.wait()
    for bad, error in ((("", 0, Ledger), ValueError), ((1, 0, Ledger), TypeError), (("a", 0, Ledger, "x"), TypeError)):
        with pytest.raises(error):
            rpc.service(*bad)
    assert rpc.service("books", 0, Ledger).name == "books"


def claim(exist_ok):
    rpc.barrier()
    try:
        return rpc.service("one", rpc.get_rank(), Ledger, exist_ok=exist_ok).owner_name()
    except rpc.RpcError:
        return None


@pytest.mark.parametrize("exist_ok", [False, True])
@pytest.mark.farcall(world_size=4)
def test_of_many_claims_one_wins(farcall_job, exist_ok):
    owners = rpc.wait_all([rpc.rpc_async(rank, claim, (exist_ok,)) for rank in range(4)])
    assert len(set(owners) - {None}) == 1
    assert owners.count(None) == (0 if exist_ok else 3)


def test_handles_follow_the_object_into_its_next_incarnation(farcall_job):
    opening = [torch.zeros(100_000)]
    books = rpc.service("books", "worker1", Ledger, (opening,))
    opening[0].fill_(1)
    first_pid = books.rpc_sync().add("forgotten")
    started = books.rpc_async().hang()
    until_started("worker1", "never")
    lose(farcall_job, "worker1")
    with pytest.raises(rpc.WorkerLostError):
        started.wait()
    for call in (books.rpc_sync(0.02).read, lambda: books.rpc_async(0.02).read().wait()):
        with pytest.raises(rpc.RpcTimeoutError, match="never sent"):
            call()
    line = torch.zeros(1)
    postponed = [books.rpc_async().add(line.fill_(number)) for number in range(1, 50)]
    assert postponed.pop().cancel()
    farcall_job.restart("worker1")
    assert [int(each[0]) for each in books.rpc_sync().read()] == list(range(49))
    assert first_pid not in rpc.wait_all(postponed)


def test_a_constructor_that_outlasts_the_timeout_frees_the_name_at_once(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.service("books", 1, wait_event, ("go on",), timeout=0.2)
    try:
        assert rpc.service("books", 1, Ledger, (["second"],)).rpc_sync().read() == ["second"]
    finally:
        rpc.rpc_sync(1, set_event, ("go on",))


def slow_ledger():
    wait_event("go on")
    return Ledger()


def give_up_on_slow_ledger():
    def interrupt():
        until_started(1, "go on")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    interrupter = threading.Thread(target=interrupt)
    with pytest.raises(KeyboardInterrupt):
        interrupter.start()
        rpc.service("books", 1, slow_ledger)
    interrupter.join()
    rpc.rpc_sync(1, set_event, ("go on",))


def test_an_object_whose_maker_gave_up_is_dropped(farcall_job):
    give_up_on_slow_ledger()
    rpc.rpc_sync(1, wait_event, ("freed",))
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.lookup("books", timeout=0)


def test_making_and_closing_a_service_does_not_look_at_the_others(farcall_job, monkeypatch):
    looked_at = []
    latest = Names.latest
    every = Names.all
    monkeypatch.setattr(Names, "latest", lambda names, entry: looked_at.append(entry) or latest(names, entry))
    monkeypatch.setattr(Names, "all", lambda names: looked_at.extend(every(names)) or every(names))
    services = [rpc.service(f"table{number}", number % 2, dict) for number in range(100)]
    for each in services:
        each.close()
    assert len(looked_at) < 30 * len(services)


def member(rank, url):
    rpc.init_rpc(f"w{rank}", rank=rank, init_method=url)
    threading.Event().wait()


def outlive_everyone(url, pipe):
    def renew(rank):
        rpc.rpc_async(rank, os._exit, (1,))
        eventually(lambda: f"w{rank}" not in [each.name for each in rpc.workers()])
        pipe.send(rank)
        rpc.wait_for_worker(f"w{rank}")

    rpc.init_rpc("last", rank=9, init_method=url)
    rpc.rpc_sync("w0", rpc.service, ("books", "w1", Ledger, (["opening"],)))
    for rank in (0, 2, 1, 0, 1):
        renew(rank)
        assert rpc.rpc_sync(rank, rpc.lookup, ("books", 0)).rpc_sync().read() == ["opening"]
    pipe.send(None)


def test_a_name_outlives_its_creator_its_worker_and_the_coordinator(processes, tmp_path):
    url = f"file://{tmp_path}/store"
    ours, theirs = processes.pipe()
    for rank in range(3):
        processes.start(member, rank, url)
        eventually(
            lambda rank=rank: (tmp_path / "store").exists() and b'"w%d"' % rank in (tmp_path / "store").read_bytes()
        )
    driver = processes.start(outlive_everyone, url, theirs)
    while ours.poll(30):
        rank = ours.recv()
        if rank is None:
            break
        processes.start(member, rank, url)
    assert driver.result() is None


@pytest.mark.farcall(elastic=True, world_size=2)
def test_a_worker_that_leaves_ends_its_services(farcall_job):
    books = rpc.service("books", "worker1", Ledger)
    farcall_job.stop("worker1")
    with pytest.raises(rpc.ClosedError):
        books.rpc_sync().read()


@pytest.mark.farcall_ranks(2)
def test_shutdown_ends_services_before_it_checks_for_leaks():
    if rpc.get_rank() == 0:
        rpc.service("books", 1, Ledger, ([rpc.RRef("held by the service"), rpc.Queue()],))
    books = rpc.lookup("books")
    rpc.shutdown(check_leaks=True)
    with pytest.raises(rpc.ClosedError):
        books.rpc_sync().read()


class Table:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")  # It refuses any other thread.
        self.db.execute("create table numbers (n)")

    def add(self, number):
        self.db.execute("insert into numbers values (?)", (number,))


@rpc.serial(own_thread=True)
class Numbers(Table):
    def __len__(self):
        return len(list(self.rows()))

    def rows(self):
        yield from self.db.execute("select n from numbers")

    async def total(self):
        await asyncio.sleep(0)
        return self.db.execute("select sum(n) from numbers").fetchone()[0]

    async def hang(self):
        set_event("hanging")
        await asyncio.Event().wait()

    def modes(self):
        return torch.is_grad_enabled(), rpc.current_call() and rpc.current_call().caller.name

    def call_back(self, own):
        own.rpc_sync().add(0)

    def __getstate__(self):
        return {"copied": list(self.rows())}

    def __setstate__(self, state):
        vars(self).clear()
        Table.__init__(self)
        vars(self).update(state)

    def __del__(self):
        if hasattr(self, "db"):
            self.db.close()
            set_event("closed")


@rpc.serial(own_thread=True)
class Copied:
    def be_copied(self, own):
        return rpc.rpc_sync(0, lambda: own.to_here().what)

    def __getstate__(self):
        return {"what": "a copy"}


def test_an_object_keeps_to_its_own_thread(farcall_job):
    numbers = rpc.remote(1, Numbers)
    rpc.wait_all([numbers.rpc_async().add(number) for number in range(5)])
    hanging = numbers.rpc_async().hang()
    rpc.rpc_sync(1, wait_event, ("hanging",))
    hanging.cancel()
    assert numbers.rpc_sync().total() == 10
    assert numbers.rpc_sync().modes() == (True, "worker0")
    assert list(numbers.stream().rows()) == numbers.to_here().copied == [(number,) for number in range(5)]
    with pytest.raises(rpc.RpcError, match="cycle of calls"):
        numbers.rpc_sync().call_back(numbers)
    del numbers
    rpc.rpc_sync(1, wait_event, ("closed",))
    plain = rpc.remote(1, Copied)
    assert plain.rpc_sync().be_copied(plain) == "a copy"


def test_a_coroutine_that_is_cancelled_before_that_thread_gets_to_it_is_dropped():
    thread = OwnThread("Busy")
    may_go_on = threading.Event()
    ran = []

    async def method(_):
        ran.append("method")

    async def start_and_cancel():
        argument = torch.ones(1)
        weakref.finalize(argument, ran.append, "freed")
        task = asyncio.create_task(thread.run_async(functools.partial(method, argument)))
        del argument
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    thread.post(may_go_on.wait)
    assert asyncio.run(start_and_cancel())
    try:
        assert ran == ["freed"]
    finally:
        may_go_on.set()
    assert thread.run(ran.copy) == ["freed"]


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_a_coroutine_keeps_that_thread_whatever_its_tasks_raise(ending):
    async def end():
        raise ending

    async def method():
        task = asyncio.create_task(end())
        await asyncio.wait([task])
        return type(task.exception())

    assert asyncio.run(OwnThread("Parent").run_async(method)) is ending


def test_a_coroutine_that_a_leftover_task_cancels_before_it_starts_says_so():
    thread = OwnThread("Swept")
    leftovers = []

    async def sweep():
        await asyncio.sleep(0)
        for task in asyncio.all_tasks():
            task.cancel()

    async def method():
        leftovers.append(asyncio.create_task(sweep()))

    asyncio.run(thread.run_async(method))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(thread.run_async(method))


def test_a_coroutine_that_fails_on_that_thread_does_not_keep_its_object():
    @rpc.serial(own_thread=True)
    class Failing:
        async def fail(self):
            raise KeyError

    async def call(instance):
        with contextlib.suppress(KeyError):
            await instance.fail()

    gc.disable()
    try:
        instance = Failing()
        asyncio.run(call(instance))
        watched = weakref.ref(instance)
        del instance
        eventually(lambda: watched() is None)
    finally:
        gc.enable()


def test_direct_calls_go_to_that_thread_too():
    numbers = Numbers()
    with torch.no_grad():
        assert numbers.modes() == (False, None)
    with pytest.raises(sqlite3.ProgrammingError, match="not supported"):
        numbers.add(object())
    numbers.add(3)
    assert asyncio.run(numbers.total()) == 3
    assert len(numbers) == 1
    copy.deepcopy(numbers).add(1)
    numbers.itself = numbers
