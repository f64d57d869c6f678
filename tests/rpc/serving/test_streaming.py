"""`stream`."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import at_every_point, ctrl_c, eventually, set_event, wait_event

from farcall import rpc
from farcall.rpc.serving.streams import generators

made = []


def counting(stop=None, error=None):
    buffer = torch.zeros(20_000)
    try:
        for number in itertools.islice(itertools.count(), stop):
            made.append(number)
            yield buffer.fill_(number)
        if error:
            raise error
    finally:
        set_event("ended")


async def counting_async(stop=None, error=None):
    source = counting(stop, error)
    try:
        for item in source:
            yield item
            await asyncio.sleep(0)
    finally:
        await asyncio.sleep(0)
        source.close()


def count_made():
    return len(made)


BOTH = pytest.mark.parametrize("generator", [counting, counting_async])


@BOTH
@pytest.mark.also_on_carrier
def test_items_are_copies_and_the_error_comes_after_them(farcall_job, generator):
    assert [int(each[-1]) for each in rpc.stream("worker1", generator, (100,))] == list(range(100))
    assert [int(each[0]) for each in rpc.stream("worker0", generator, (3,), prefetch=1)] == [0, 1, 2]

    async def read(got):
        async for item in rpc.stream("worker1", generator, (20, KeyError("at the end"))):
            got.append(int(item[0]))

    got = []
    with pytest.raises(KeyError, match="(?s)at the end.*in counting"):
        asyncio.run(read(got))
    assert got == list(range(20))


@BOTH
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_it_runs_only_so_far_ahead_and_is_stopped(farcall_job, generator, ending):
    items = rpc.stream("worker1", generator, prefetch=3)
    eventually(lambda: rpc.rpc_sync(1, count_made) == 3)
    next(items)
    next(items)
    eventually(lambda: rpc.rpc_sync(1, count_made) == 5)
    if ending == "close":
        items.close()
        assert list(items) == []
    del items
    rpc.rpc_sync(1, wait_event, ("ended",))
    assert rpc.rpc_sync(1, count_made) == 5


kept = []


def open_stream(generator):
    items = rpc.stream("worker2", generator)
    kept.append(items)
    next(items)


@BOTH
@pytest.mark.farcall(world_size=3)
def test_a_death_at_either_end(farcall_job, generator):
    rpc.rpc_sync("worker1", open_stream, (generator,))
    farcall_job.kill("worker1")
    rpc.rpc_sync("worker2", wait_event, ("ended",))
    items = rpc.stream("worker2", generator)
    next(items)
    farcall_job.kill("worker2")
    with pytest.raises(rpc.WorkerLostError):
        list(items)


async def waits_for_ever():
    try:
        yield
        await asyncio.Event().wait()
    finally:
        set_event("cancelled")


def without_gradients():
    with torch.no_grad():
        for _ in range(3):
            yield torch.is_grad_enabled()
    yield torch.is_grad_enabled()


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_odd_generators(farcall_job):
    with rpc.stream(1, waits_for_ever) as items:
        next(items)
    rpc.rpc_sync(1, wait_event, ("cancelled",))
    assert list(rpc.stream(1, without_gradients, prefetch=1)) == [False, False, False, True]
    for bad in (threading.Lock, Unreadable):
        items = rpc.stream(1, lambda bad=bad: (bad() if number == 2 else number for number in range(9)))
        assert next(items) == 0
        assert next(items) == 1
        with pytest.raises(rpc.SerializationError):
            next(items)
        assert list(items) == []
    with pytest.raises(TypeError, match="needs a generator"):
        next(rpc.stream(1, int))
    with pytest.raises(ValueError, match="prefetch"):
        rpc.stream(1, counting, prefetch=0)


def returning(value, count=1):
    yield from range(count)
    return value


def result_of(items):
    def outer():
        yield (yield from items)

    return list(outer())[-1]


@pytest.mark.parametrize("value", ["done", (1, 2), None, 0])
def test_yield_from_gives_the_return_value(farcall_job, value):
    assert result_of(rpc.stream(1, returning, (value,))) == value


def test_the_return_value_is_given_once(farcall_job):
    items = rpc.stream(1, returning, ("done",))
    assert result_of(items) == "done"
    assert result_of(items) is None


def test_a_return_value_that_cannot_be_sent_raises(farcall_job):
    with pytest.raises(rpc.SerializationError):
        list(rpc.stream(1, lambda: returning(threading.Lock())))


def returning_a_buffer():
    buffer = torch.zeros(20_000)
    kept.append(buffer)
    set_event("returning")
    return buffer
    yield


@rpc.serial
class Buffers:
    def make(self):
        return returning_a_buffer()

    def overwrite(self):
        kept.pop().fill_(1)


def test_the_return_value_is_taken_before_the_next_method(farcall_job):
    buffers = rpc.remote(1, Buffers)
    items = buffers.stream().make()
    rpc.rpc_sync(1, wait_event, ("returning",))
    buffers.rpc_sync().overwrite()
    assert not result_of(items).any()


@pytest.mark.parametrize("prefetch", [1, 8])
def test_ctrl_c_at_any_point_loses_no_item(farcall_job, prefetch):
    items = rpc.stream(1, itertools.count, prefetch=prefetch)
    got = []

    def read_one():
        nonlocal got
        for item in items:
            got += [item]  # With no call, so that what is tested is the stream.
            break

    for _ in range(5):
        at_every_point(read_one, ctrl_c)
    read_one()
    assert got == list(range(len(got)))


def test_threads_that_share_a_stream_get_each_item_once(farcall_job):
    items = rpc.stream(1, range, (500,))
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(list, [items] * 4))
    assert sorted(itertools.chain(*shares)) == list(range(500))


def failing():
    raise KeyError("at the end")
    yield


@pytest.mark.parametrize(("generator", "ending"), [(lambda: returning("done", 0), "done"), (failing, "at the end")])
def test_ctrl_c_at_any_point_loses_no_ending(farcall_job, generator, ending):
    items = rpc.stream(1, generator)
    eventually(items._buffer.is_ready)
    endings = []

    def read_the_end():
        nonlocal endings
        try:
            items.__next__()
        except (StopIteration, KeyError) as error:
            endings += [error]

    at_every_point(read_the_end, ctrl_c)
    assert ending in str(endings[0])


def count_looks_at_streams():
    """Each look at a stream goes through its request."""

    def look(producer):
        made.append(None)
        return vars(producer)["request"]

    def keep(producer, request):
        vars(producer)["request"] = request

    generators._Producer.request = property(look, keep)


def test_closing_a_stream_does_not_look_at_the_others(farcall_job):
    rpc.rpc_sync(1, count_looks_at_streams)
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            next(stack.enter_context(rpc.stream(1, waits_for_ever)))
    assert rpc.rpc_sync(1, count_made) < 200 * 10


@rpc.serial
class Log:
    def __init__(self):
        self.lines = []
        self.is_busy = False

    def add(self, line):
        assert not self.is_busy
        self.lines.append(line)

    def hang(self):
        wait_event("go on")

    def replay(self):
        for line in list(self.lines):
            self.is_busy = True
            rpc.rpc_sync(0, int)
            self.is_busy = False
            yield line


def test_a_methods_steps_alternate_with_other_calls(farcall_job):
    for log in (rpc.remote(1, Log), rpc.service("log", 1, Log)):
        for number in range(30):
            log.rpc_async().add(number)
        items = log.stream(prefetch=30).replay()
        rpc.wait_all([log.rpc_async().add(None) for _ in range(30)])
        assert list(items)[:30] == list(range(30))


@pytest.mark.farcall(num_worker_threads=2, max_threads=4)
def test_streams_that_wait_for_a_busy_object_hold_no_thread(farcall_job):
    log = rpc.remote(1, Log)
    log.rpc_async().add("line")
    log.rpc_async().hang()
    streams = [log.stream().replay() for _ in range(20)]
    rpc.rpc_sync(1, set_event, ("go on",), timeout=5)
    assert list(map(list, streams)) == [["line"]] * 20


@pytest.mark.parametrize("is_elastic", [False, True])
def test_an_open_stream_does_not_hold_up_shutdown(processes, tmp_path, is_elastic):
    arguments = [(rank, None if is_elastic else 2, f"file://{tmp_path}/store") for rank in range(2)]
    assert processes.run(leave_a_stream_open, *arguments) == [None, None]


def leave_a_stream_open(rank, size, url):
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, init_method=url)
    rpc.wait_for_worker(f"w{1 - rank}")
    items = rpc.stream(1 - rank, counting)
    next(items)
    rpc.barrier()
    rpc.shutdown(check_leaks=True)
    wait_event("ended")
    with pytest.raises((rpc.ClosedError, rpc.WorkerLostError)):
        list(items)


def quick_and_then_stuck():
    yield from range(3)
    wait_event("go on")
    yield torch.ones(10_000)
    yield 4


def test_quick_items_arrive_while_the_generator_is_stuck(farcall_job):
    items = rpc.stream(1, quick_and_then_stuck)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    rpc.rpc_sync(1, set_event, ("go on",))
    assert [len(next(items)), *items] == [10_000, 4]


def counting_in_place(count):
    item = torch.zeros(1)
    for _ in range(count):
        yield item.add_(1)
    raise KeyError("after the items")


def test_each_item_of_a_batch_is_copied_when_it_is_yielded(farcall_job):
    items = rpc.stream(1, counting_in_place, (100,), prefetch=64)
    assert [next(items).item() for _ in range(100)] == list(range(1, 101))
    with pytest.raises(KeyError, match="after the items"):
        next(items)


@pytest.mark.farcall(max_message_bytes=32 << 10)
def test_a_batch_stays_within_the_limit_for_a_message(farcall_job):
    for size in (200, 3000):
        assert len(list(rpc.stream(1, itertools.repeat, (bytes(size), 500), prefetch=500))) == 500


def failing_to_clean_up():
    try:
        yield from itertools.count()
    finally:
        raise OSError("the flush failed")


def test_an_exception_in_the_finally_of_a_closed_stream_is_logged(farcall_job, caplog):
    with rpc.stream("worker0", failing_to_clean_up) as stream:
        next(stream)
    assert eventually(lambda: "the flush failed" in caplog.text)
