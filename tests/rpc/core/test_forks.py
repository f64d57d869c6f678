"""A forked child ends quietly, wherever it was forked."""

import asyncio
import os
import sys

import pytest
import torch
from support import echo, run_script

from farcall import rpc


def fork_then(ending):
    pid = os.fork()
    if pid:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return ending()


async def fork_in_a_coroutine(ending):
    await asyncio.sleep(0)
    return fork_then(ending)


@rpc.batched(2, 0.001)
def fork_in_a_batch(endings):
    return [fork_then(endings[0])]


@rpc.serial(own_thread=True)
class Forker:
    async def fork(self, ending):
        return fork_then(ending)

    async def run(self, function, *args):
        return await function(*args)


async def fork_on_an_own_thread(ending):
    return await Forker().fork(ending)


@pytest.mark.parametrize("function", [fork_then, fork_in_a_coroutine, fork_in_a_batch, fork_on_an_own_thread])
def test_a_child_that_a_function_forked_ends_with_that_function(farcall_job, function):
    assert [rpc.rpc_sync(1, function, (ending,)) for ending in (int, sys.exit, lambda: sys.exit(3))] == [0, 0, 3]
    assert "Traceback" not in farcall_job.output("worker1")
    assert rpc.rpc_sync(1, function, (lambda: 1 / 0,)) == 1
    assert "ZeroDivisionError" in farcall_job.output("worker1")
    assert rpc.rpc_sync(1, echo, (torch.ones(100_000),)).sum() == 100_000


@pytest.fixture(params=["the worker's loop", "an object's own loop"])
def call_on_a_loop(request, farcall_job):
    if request.param == "the worker's loop":
        return lambda function, *args: rpc.rpc_sync(1, function, args)
    return rpc.remote(1, Forker).rpc_sync().run


async def fork_in_a_task(ending):
    return await asyncio.gather(fork_in_a_coroutine(ending), return_exceptions=True)


def test_a_child_that_a_task_forked_ends_with_that_task(farcall_job, call_on_a_loop):
    assert [call_on_a_loop(fork_in_a_task, ending) for ending in (int, lambda: sys.exit(3))] == [[0], [3]]
    assert "Traceback" not in farcall_job.output("worker1")
    assert call_on_a_loop(fork_in_a_task, lambda: 1 / 0) == [1]
    assert "ZeroDivisionError" in farcall_job.output("worker1")


async def fork_and_await():
    code = fork_then(lambda: None)
    if code is None:
        await asyncio.sleep(0)
    return code


def test_a_child_that_awaits_does_not_run_its_parents_loop(farcall_job, call_on_a_loop):
    assert call_on_a_loop(fork_and_await) == 1
    assert "the event loop is its parent's" in farcall_job.output("worker1")


def fork_in_a_generator(ending):
    yield 0
    code = fork_then(ending)
    if code is not None:
        yield code


async def fork_in_an_async_generator(ending):
    for item in fork_in_a_generator(ending):
        yield item


@pytest.mark.parametrize("function", [fork_in_a_generator, fork_in_an_async_generator])
def test_a_child_that_a_stream_forked_ends_with_its_generator_and_cannot_yield(farcall_job, function):
    endings = (lambda: None, lambda: sys.exit(3))
    assert [list(rpc.stream(1, function, (ending,))) for ending in endings] == [[0, 0], [0, 3]]
    assert "Traceback" not in farcall_job.output("worker1")
    assert list(rpc.stream(1, function, (lambda: 7,))) == [0, 1]
    assert "forked child" in farcall_job.output("worker1")
    assert "cannot yield" in farcall_job.output("worker1")


class ForksInIter:
    def __iter__(self):
        return iter([fork_then(lambda: sys.exit(3))])


class ForksInAiter:
    def __aiter__(self):
        self.codes = [fork_then(lambda: sys.exit(3))]
        return self

    async def __anext__(self):
        if not self.codes:
            raise StopAsyncIteration
        return self.codes.pop()


class ForksInAclose:
    def __aiter__(self):
        return self

    async def __anext__(self):
        raise StopAsyncIteration

    async def aclose(self):
        raise ChildProcessError(f"it exited with {fork_then(lambda: sys.exit(3))}")


def test_a_child_that_was_forked_as_a_stream_opened_or_closed_ends_there(farcall_job):
    assert [list(rpc.stream(1, iterable)) for iterable in (ForksInIter, ForksInAiter)] == [[3], [3]]
    with pytest.raises(ChildProcessError, match="it exited with 3"):
        list(rpc.stream(1, ForksInAclose))


def test_a_child_of_a_rank_neither_reports_nor_traces_in_its_place(tmp_path, farcall_backend):
    source = """
        import os, sys, torch
        from farcall import rpc
        from farcall.train import autograd

        def main(rank):
            kept = rpc.rpc_sync(1 - rank, torch.ones, (1 << 18,)), rpc.remote(1 - rank, int)
            if rank == 0:
                with rpc.trace(sys.argv[2]), autograd.context():
                    if os.fork() == 0:
                        sys.exit(0)
                    assert os.wait()[1] == 0
            return len(kept)

        if __name__ == "__main__":
            print(rpc.spawn(main, 2, backend=sys.argv[1]))
    """
    ran = run_script(tmp_path, source, farcall_backend, tmp_path / "trace", PYTHONWARNINGS="ignore::DeprecationWarning")
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == "[2, 2]\n"
    assert ran.stderr == ""
