"""A step is taken by all owners or by none, and never with part of its gradients."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import at_every_point, ctrl_c, eventually, set_event, suspend, until_started, wait_event
from torch.optim import SGD, Adagrad

from farcall import rpc
from farcall.rpc import hooks
from farcall.train import DistributedOptimizer, autograd
from farcall.train.engine import commits, participant
from farcall.train.engine.blocks import Carrying

pytestmark = pytest.mark.farcall(world_size=3)
OWNERS = ("worker1", "worker2")


def zero():
    return torch.zeros(1, requires_grad=True)


def start(kind=SGD, owners=OWNERS, **options):
    weights = [rpc.remote(owner, zero) for owner in owners]
    return DistributedOptimizer(kind, weights, lr=1.0, **options), weights


def backward(context_id, weights):
    autograd.backward(context_id, [sum(each.to_here() for each in weights).sum()])


def descend(optimizer, weights, steps=1):
    for _ in range(steps):
        optimizer.step(lambda context_id: backward(context_id, weights))


def values(weights):
    return [each.to_here().item() for each in weights]


def plans_here():
    return len(hooks.state(participant.Participant).ready)


def until_no_plan_is_left(owners=OWNERS):
    eventually(lambda: not any(rpc.rpc_sync(owner, plans_here) for owner in owners))


def test_no_owner_steps_while_one_is_stopped(farcall_job):
    optimizer, weights = start()
    with autograd.context() as context_id:
        backward(context_id, weights)
        suspend(farcall_job.pid("worker2"))
        rpc._set_rpc_timeout(0.5)
        try:
            with pytest.raises(rpc.RpcTimeoutError, match="none did"):
                optimizer.step(context_id)
        finally:
            rpc._set_rpc_timeout(60)
            os.kill(farcall_job.pid("worker2"), signal.SIGCONT)
        optimizer.step(context_id)
    until_no_plan_is_left()
    assert values(weights) == [-1, -1]


def test_retries_after_an_owner_s_death_move_nobody(farcall_job):
    optimizer, weights = start(owners=("worker0", *OWNERS))
    with autograd.context() as context_id:
        backward(context_id, weights)
        farcall_job.kill("worker2")
        for _ in range(2):
            with pytest.raises(rpc.WorkerLostError, match="none did"):
                optimizer.step(context_id)
    until_no_plan_is_left(["worker0", "worker1"])
    assert values(weights[:2]) == [0, 0]


class Troubled(SGD):
    def step(self):
        name = rpc.get_worker_info().name
        if name == "worker1":
            raise OverflowError
        if name == "worker2":
            wait_event("never")
        super().step()


def test_a_failure_after_the_decision_says_who_stepped(farcall_job):
    optimizer, weights = start(Troubled, ("worker0", *OWNERS))
    started = rpc.rpc_async("worker2", wait_event, ("never started",))
    started.add_done_callback(lambda _: farcall_job.kill("worker2"))
    with pytest.raises(OverflowError, match=r"\['worker0'\]. Did not: \['worker1'\]. Unknown: \['worker2'\]") as caught:
        descend(optimizer, weights)
    error = caught.value
    assert error.stepped == ["worker0"]
    assert error.not_stepped == ["worker1"]
    assert error.unknown == ["worker2"]


def test_an_owner_that_stops_after_the_decision_steps_when_it_goes_on(farcall_job, monkeypatch):
    optimizer, weights = start()
    commit = commits.TwoPhaseChange._commit

    def stop_and_commit(change):
        suspend(farcall_job.pid("worker2"))
        rpc._set_rpc_timeout(0.5)
        commit(change)

    monkeypatch.setattr(commits.TwoPhaseChange, "_commit", stop_and_commit)
    try:
        with pytest.raises(rpc.RpcTimeoutError, match=r"Unknown: \[.*'worker2'\]"):
            descend(optimizer, weights)
    finally:
        rpc._set_rpc_timeout(60)
        os.kill(farcall_job.pid("worker2"), signal.SIGCONT)
    eventually(lambda: values(weights) == [-1, -1])


def refuse_one_commit():
    carry_out = participant.carry_out

    def refuse(*_):
        participant.carry_out = carry_out
        raise rpc.RpcError("No thread is free.")

    participant.carry_out = refuse


def test_an_owner_that_refused_the_decision_at_first_is_not_said_to_have_failed(farcall_job):
    optimizer, weights = start()
    rpc.rpc_sync("worker2", refuse_one_commit)
    with pytest.raises(rpc.RpcError, match="No thread is free") as caught:
        descend(optimizer, weights)
    assert caught.value.not_stepped == []
    assert caught.value.unknown == ["worker2"]
    eventually(lambda: values(weights) == [-1, -1])


def descend_and_hang(optimizer, weights, told):
    def commit_some(change):
        for owner in told:
            rpc.rpc_sync(owner, participant.commit, (change._id,))
        wait_event("death")

    commits.TwoPhaseChange._commit = commit_some
    descend(optimizer, weights)


@pytest.mark.parametrize("told", [[], ["worker0"], ["worker1"]])
def test_the_owners_agree_after_a_trainer_s_death(farcall_job, told):
    optimizer, weights = start(owners=("worker0", "worker1"))
    rpc.rpc_async("worker2", descend_and_hang, (optimizer, weights, told))
    until_started("worker2", "death")
    farcall_job.kill("worker2")
    until_no_plan_is_left(["worker0", "worker1"])
    descend(optimizer, weights)
    eventually(lambda: values(weights) == [-1 - len(told)] * 2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_a_step_leaves_the_owners_together(farcall_job, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    monkeypatch.setattr(commits.timing, "INTERRUPTED_STEP", 60)
    optimizer, weights = start(owners=("worker0", "worker1"))
    with autograd.context() as context_id:
        backward(context_id, weights)
        optimizer.step(context_id)
        at_every_point(lambda: optimizer.step(context_id), ctrl_c)
    until_no_plan_is_left(["worker0", "worker1"])
    assert len(set(values(weights))) == 1


class Interrupting(SGD):
    def step(self):
        if rpc.get_rank() == 0:
            signal.raise_signal(signal.SIGINT)
        super().step()


def test_ctrl_c_waits_for_the_trainer_s_own_optimizer(farcall_job, monkeypatch):
    monkeypatch.setattr(commits.timing, "INTERRUPTED_STEP", 60)
    optimizer, weights = start(Interrupting, ("worker0", "worker1"))
    with pytest.raises(KeyboardInterrupt) as caught:
        descend(optimizer, weights)
    assert caught.value.stepped == ["worker0", "worker1"]
    assert values(weights) == [-1, -1]


class SlowToPickle:
    def __reduce__(self):
        return int, (wait_event("pickling", 0),)


def test_ctrl_c_while_the_trainer_s_own_step_waits_for_a_message_does_not_lose_that_step(farcall_job):
    optimizer, weights = start(owners=("worker0", "worker1"))

    def interrupt():
        eventually(lambda: len(rpc.api._get_current_rpc_agent().packer.updates._line) > 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(2) as pool, autograd.context() as context_id:
        backward(context_id, weights)
        pool.submit(rpc.rpc_sync, "worker1", len, ([weights[0].local_value(), SlowToPickle()],))
        wait_event("pickling started")
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(context_id)
        set_event("pickling")
    eventually(lambda: values(weights) == [-1, -1])


@pytest.mark.parametrize("has_skip_connection", [False, True])
def test_ctrl_c_is_not_deferred_in_a_backward_hook(farcall_job, has_skip_connection):
    went_on = []

    def hook(_):
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    with autograd.context() as context_id:
        hidden = zero() * 2
        hidden.register_hook(hook)
        output = rpc.rpc_sync("worker1", torch.neg, (hidden,))
        loss = output + hidden if has_skip_connection else output
        with pytest.raises(KeyboardInterrupt):
            autograd.backward(context_id, [loss])
    assert not went_on


def test_concurrent_trainers_that_name_the_owners_in_other_orders_lose_no_step(farcall_job):
    weights = [rpc.remote(owner, zero) for owner in ("worker0", *OWNERS)]
    orders = {"worker1": weights, "worker2": weights[::-1]}
    others = [
        rpc.rpc_async(trainer, descend, (DistributedOptimizer(SGD, order, lr=1.0), order, 30))
        for trainer, order in orders.items()
    ]
    descend(DistributedOptimizer(SGD, weights, lr=1.0), weights, 30)
    rpc.wait_all(others)
    assert values(weights) == [-90] * 3


@pytest.mark.parametrize(("owners", "calls"), [(OWNERS[:1], 1), (OWNERS, 4)])
def test_only_several_owners_take_a_second_round_trip(farcall_job, owners, calls):
    optimizer, weights = start(owners=owners)
    call_table = rpc.api._get_current_rpc_agent().call_table
    with autograd.context() as context_id:
        backward(context_id, weights)
        before = call_table.last_id
        optimizer.step(context_id)
        assert call_table.last_id - before == calls


def step_late(optimizer, context_id):
    commit = commits.TwoPhaseChange._commit

    def wait_and_commit(change):
        wait_event("ended")
        commit(change)

    commits.TwoPhaseChange._commit = wait_and_commit
    optimizer.step(context_id)


def has_context(context_id):
    try:
        autograd.get_gradients(context_id)
    except rpc.RpcError:
        return False
    return True


def test_a_step_that_was_decided_outlives_its_context(farcall_job):
    optimizer, weights = start()
    with autograd.context() as context_id:
        backward(context_id, weights)
        late = rpc.rpc_async("worker1", step_late, (optimizer, context_id))
        until_started("worker1", "ended")
    eventually(lambda: not any(rpc.rpc_sync(owner, has_context, (context_id,)) for owner in OWNERS))
    rpc.rpc_sync("worker1", set_event, ("ended",))
    late.wait()
    assert values(weights) == [-1, -1]


def test_a_step_that_races_the_end_of_its_context_moves_all_owners_or_raises(farcall_job):
    optimizer, weights = start()
    steps = 0
    for _ in range(40):
        with autograd.context() as context_id:
            backward(context_id, weights)
            racing = rpc.rpc_async("worker1", optimizer.step, (context_id,))
        try:
            racing.wait()
            steps += 1
        except rpc.RpcError:
            pass
    assert values(weights) == [-steps, -steps]


class Breaking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise OverflowError


def fail_backward(context_id, weights):
    backward(context_id, weights)
    autograd.backward(context_id, [Breaking.apply(weights[0].to_here()).sum()])


def run_on(worker, function, *args):
    return function(*args) if worker == "worker0" else rpc.rpc_sync(worker, function, args)


@pytest.mark.parametrize("failing", ["worker0", "worker2"])
@pytest.mark.parametrize("stepping", ["worker0", "worker1"])
def test_a_context_whose_backward_failed_refuses_to_step(farcall_job, monkeypatch, failing, stepping):
    optimizer, weights = start(owners=("worker1",))
    rpc.rpc_sync("worker2", lose_news_of_failure)
    monkeypatch.setattr(hooks, "notify", without_failures(hooks.notify))
    with autograd.context() as context_id:
        with pytest.raises(OverflowError):
            run_on(failing, fail_backward, context_id, weights)
        with pytest.raises(rpc.RpcError, match=f"backward failed on '{failing}' with OverflowError"):
            run_on(stepping, optimizer.step, context_id)
    assert values(weights) == [0]


def without_failures(notify):
    """The calls alone must bring the news in time."""
    return lambda to, function, *args: function.__name__ == "_spread_failure" or notify(to, function, *args)


def lose_news_of_failure():
    hooks.notify = without_failures(hooks.notify)


def is_refused(optimizer, context_id):
    try:
        optimizer.clip_grad_norm_(context_id, 1e9)
    except rpc.RpcError as error:
        return "backward failed" in str(error)
    return False


def test_the_failure_also_reaches_a_worker_that_gets_no_further_call_in_the_context(farcall_job):
    optimizer, weights = start()
    with autograd.context() as context_id:
        with pytest.raises(OverflowError):
            fail_backward(context_id, weights)
        with Carrying(None):
            eventually(lambda: rpc.rpc_sync("worker2", is_refused, (optimizer, context_id)))


@pytest.fixture
def survivors_state(farcall_job):
    optimizer, weights = start(Adagrad)
    descend(optimizer, weights, 3)
    farcall_job.kill("worker1")
    with pytest.raises(rpc.WorkerLostError, match="partial_state_dict"):
        optimizer.state_dict()
    return optimizer.partial_state_dict()


def test_the_survivors_state_never_passes_for_a_whole_one(survivors_state):
    with pytest.raises(ValueError, match=r"lacks the state of the owners \['worker1'\]"):
        start(Adagrad, ("worker0", "worker2"))[0].load_state_dict(survivors_state)
    with pytest.raises(KeyError):
        Adagrad([zero(), zero()]).load_state_dict(survivors_state)


def test_the_survivors_state_loads_on_request(survivors_state, tmp_path):
    torch.save(survivors_state, tmp_path / "saved")
    optimizer, weights = start(Adagrad, ("worker0", "worker2"))
    optimizer.load_state_dict(torch.load(tmp_path / "saved"), allow_partial=True)
    descend(optimizer, weights)
    assert [entry["step"].item() for entry in optimizer.state_dict()["state"].values()] == [1, 4]
