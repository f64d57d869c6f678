"""`Group`, `keep_running`, and what futures and `wait_all` have for them."""

import os
from pathlib import Path

import pytest
import torch
from support import echo, eventually, run_script, set_event, until_started, wait_event

from farcall import rpc
from farcall.tools.testing import die
from farcall.train import autograd

three_workers = pytest.mark.farcall(world_size=3)


class Member:
    def __init__(self, number):
        self.number = number

    def divide(self, value):
        return value / self.number

    def inspect(self, tensor, reference, *, same):
        tensor += self.number
        return tensor.unique().item(), reference.to_here(), same is tensor


class Counted:
    times = 0

    def __reduce__(self):
        Counted.times += 1
        return int, (6,)


def members():
    return rpc.Group([rpc.RRef(Member(1)), rpc.remote(1, Member, (2,)), rpc.service("third", 2, Member, (3,))])


@three_workers
def test_a_method_runs_on_every_member_with_arguments_that_are_pickled_once(farcall_job):
    group = members()
    before = Counted.times
    assert group.rpc_sync().divide(Counted()) == [6, 3, 2]
    assert Counted.times == before + 1
    assert rpc.wait_all(group.rpc_async().divide(value=12)) == [12, 6, 4]
    assert [each.to_here() for each in rpc.wait_all(group.remote().divide(6))] == [6, 3, 2]
    tensor = torch.zeros(1 << 18)
    assert group.rpc_sync().inspect(tensor, rpc.RRef("text"), same=tensor) == [(n, "text", True) for n in (1, 2, 3)]
    assert not tensor.any()
    assert (len(group), group[-1].name, type(group[1:]), list(group[1:2])) == (3, "third", rpc.Group, [group[1]])
    assert rpc.rpc_sync(1, lambda sent: sent[::2].rpc_sync().divide(3), (group,)) == [3, 1]
    assert rpc.Group([]).rpc_sync().divide(1) == []


@three_workers
def test_an_error_names_the_members_that_failed_and_keeps_the_other_results(farcall_job):
    group = rpc.Group([*members(), rpc.remote(1, Member, (0,))])
    group[2].close()
    with pytest.raises(
        rpc.GroupError, match="2 of 4(.|\n)*Member 2, on 'worker2'(.|\n)*Member 3, on 'worker1'"
    ) as raised:
        rpc.rpc_sync(1, lambda: group.rpc_sync().divide(4))
    assert raised.value.results[:2] == [4, 2]
    assert {index: type(each) for index, each in raised.value.errors.items()} == {
        2: rpc.ClosedError,
        3: ZeroDivisionError,
    }
    with pytest.raises(TypeError, match="not 'worker1'"):
        rpc.Group(["worker1"])


@three_workers
def test_gradients_flow_through_a_group(farcall_job):
    value = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [sum(members()[:2].rpc_sync().divide(value)).sum()])
        assert autograd.get_gradients(context_id)[value] == 1.5


def test_a_notebooks_function_reaches_a_group_and_a_pool_with_its_present_globals(tmp_path):
    source = """
        import time
        from farcall import rpc

        if __name__ == "__main__":
            class Runner:
                def run(self, function):
                    return function()

            def read(*_):
                return scale

            with rpc.start_workers(["a", "b"]), rpc.Pool() as pool:
                group = rpc.Group(rpc.remote(name, Runner) for name in "ab")
                pool.map(time.sleep, [0.5, 0.5])  # So that the next tasks have to wait.
                futures = []
                for scale in (1, 2):
                    print(group.rpc_sync().run(read))
                    futures += [pool.submit(read), pool.submit(Runner().run, function=read)]
                scale = 3
                print([each.result() for each in futures])
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "[1, 1]\n[2, 2]\n[1, 1, 2, 2]\n", done.stderr


def die_twice(folder, lives):
    lives.append(None)
    Path(folder, str(os.getpid())).touch()
    return len(lives) if len(list(Path(folder).iterdir())) == 3 else os._exit(1)


@pytest.mark.parametrize("restarts", [1, 2])
def test_a_loop_runs_in_each_life_until_it_ends_or_the_worker_is_gone(farcall_backend, tmp_path, restarts):
    with rpc.start_workers(["looper"], max_restarts=restarts, backend=farcall_backend):
        lives = []
        future = rpc.keep_running("looper", die_twice, (tmp_path,), {"lives": lives})
        lives.append("too late")
        outcome = future.exception() or future.result()
    assert outcome == 1 if restarts == 2 else isinstance(outcome, rpc.WorkerLostError)


def until_cancelled():
    set_event("loop started")
    eventually(lambda: rpc.current_call().cancelled)
    set_event("loop ended")


@three_workers
def test_cancelling_a_loop_stops_its_restarts_and_its_own_error_ends_it(farcall_job):
    loop = rpc.keep_running(1, until_cancelled)
    until_started(1, "loop")
    farcall_job.restart("worker1")
    until_started(1, "loop")
    assert loop.cancel()
    rpc.rpc_sync(1, wait_event, ("loop ended",))
    with pytest.raises(rpc.RpcCancelledError):
        loop.exception()
    assert rpc.keep_running(1, rpc.rpc_sync, (2, die)).exception().worker.name == "worker2"


def test_a_shutdown_cancels_a_loop(farcall_backend):
    with rpc.start_workers(["looper"], backend=farcall_backend):
        loop = rpc.keep_running("looper", until_cancelled)
        until_started("looper", "loop")
    assert loop.cancelled()


def start_a_loop_late():
    with pytest.raises(rpc.ClosedError):
        rpc.Queue().get()  # It closes once every worker has called `shutdown`.
    return rpc.keep_running("looper", until_cancelled).cancelled()


def test_so_it_does_one_that_begins_later(farcall_backend):
    with rpc.start_workers(["looper"], backend=farcall_backend):
        late = rpc.rpc_async("looper", start_a_loop_late)
    assert late.wait()


class Cancelling:
    def divide(self, _):
        raise rpc.RpcCancelledError("a nested call was cancelled")


def test_a_members_cancelled_call_is_its_own_error(farcall_job):
    with pytest.raises(rpc.GroupError) as raised:
        rpc.Group([rpc.remote(1, Cancelling), rpc.remote(1, Member, (2,))]).rpc_sync().divide(4)
    assert raised.value.results[1] == 2


def test_a_future_has_result_and_exception(farcall_job):
    slow = rpc.rpc_async(1, wait_event, ("slow", 5))
    for wait in (slow.result, slow.exception):
        with pytest.raises(TimeoutError, match="wait_event on 'worker1'"):
            wait(timeout=0.01)
    rpc.rpc_sync(1, set_event, ("slow",))
    assert (slow.result(), slow.exception(0)) == (5, None)
    failed = rpc.rpc_async(1, int, ("x",))
    assert isinstance(failed.exception(), ValueError)
    with pytest.raises(ValueError, match="invalid literal"):
        failed.result()


@three_workers
def test_wait_all_takes_references(farcall_job):
    made = rpc.remote(1, os.getpid)
    assert rpc.wait_all([made, rpc.rpc_async(1, echo, (2,))]) == [made, 2]
    failed = rpc.remote(1, int, ("x",))
    for rank in range(3):  # Its creator, its owner, and another worker.
        with pytest.raises(ValueError, match="invalid literal"):
            rpc.rpc_sync(rank, rpc.wait_all, ([made, failed],))
