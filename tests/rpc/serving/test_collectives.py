import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, suspend

from farcall import rpc
from farcall.rpc import hooks, timing
from farcall.rpc.serving.collective.rounds import Meetings
from farcall.tools.testing import die


def gather_in_every_way():
    rank = rpc.get_rank()
    for round_ in range(20):
        assert list(rpc.all_gather((rank, round_)).items()) == [(f"worker{n}", (n, round_)) for n in range(3)]
        assert rpc.broadcast((rank, round_), src=round_ % 3) == (round_ % 3, round_)
        rpc.barrier()
    if rank:
        assert rpc.all_gather(rank, ["worker2", 1]) == {"worker1": 1, "worker2": 2}
    else:
        with pytest.raises(ValueError, match="not among them"):
            rpc.barrier([1, 2])
    with pytest.raises(rpc.RpcError, match="disagree"):
        if rank:
            rpc.barrier()
        else:
            rpc.all_gather(1)


@pytest.mark.farcall_ranks(3)
def test_in_a_fixed_size_job():
    assert rpc.get_world_size() == 3
    gather_in_every_way()


@pytest.mark.farcall_ranks(3, elastic=True)
def test_in_an_elastic_job():
    eventually(lambda: rpc.get_world_size() == 3)
    gather_in_every_way()


@pytest.mark.farcall_ranks(3)
@pytest.mark.parametrize("victim", [0, 2])
def test_a_members_death_raises_on_the_others(victim):
    if rpc.get_rank() == victim:
        die()
    with pytest.raises(rpc.WorkerLostError, match=f"worker{victim}"):
        rpc.barrier(timeout=0)
    assert len(rpc.all_gather(None, [rank for rank in range(3) if rank != victim])) == 2


def waiting_count():
    """On the member where groups meet."""
    meetings = list(hooks.state(Meetings).by_uids.values())
    return sum(len(arrivals) for meeting in meetings for arrivals in list(meeting.rounds.values()))


def gather_on(worker, value, workers=None):
    return rpc.rpc_async(worker, rpc.all_gather, (value, workers))


def check_next_round(world_size):
    theirs = [gather_on(rank, "next") for rank in range(1, world_size)]
    expected = {f"worker{rank}": "next" for rank in range(world_size)}
    assert [rpc.all_gather("next"), *rpc.wait_all(theirs)] == [expected] * world_size


@pytest.mark.farcall(world_size=3)
def test_a_round_that_times_out_fails_on_those_that_wait_and_on_latecomers(farcall_job):
    waiting = gather_on(1, "failed")
    eventually(waiting_count)
    with pytest.raises(rpc.RpcTimeoutError, match="all_gather on 'worker0' was still waiting for 'worker2'"):
        rpc.all_gather("failed", timeout=0.05)
    with pytest.raises(rpc.RpcTimeoutError, match="the time of 'worker0' ran out"):
        waiting.wait()
    with pytest.raises(rpc.RpcTimeoutError, match="had already failed on 'worker0', 'worker1'"):
        gather_on(2, "failed").wait()
    check_next_round(3)


def test_a_round_that_is_interrupted_fails_on_the_others(farcall_job):
    def interrupt():
        eventually(waiting_count)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        rpc.all_gather("failed")
    eventually(lambda: not waiting_count())
    with pytest.raises(rpc.RpcTimeoutError):
        gather_on(1, "failed").wait()
    check_next_round(2)


@pytest.mark.parametrize("bad", [{"src": "nobody"}, {"timeout": "soon"}])
def test_a_bad_argument_on_one_member_fails_its_round_on_the_others(farcall_job, bad):
    waiting = rpc.rpc_async(1, rpc.broadcast, (None,))
    eventually(waiting_count)
    with pytest.raises((rpc.RpcError, TypeError, ValueError)):
        rpc.broadcast("failed", **bad)
    with pytest.raises(rpc.RpcTimeoutError):
        waiting.wait()
    check_next_round(2)


def test_an_object_that_cannot_be_sent_fails_its_round_on_the_others(farcall_job):
    waiting = gather_on(1, "failed")
    eventually(waiting_count)
    with pytest.raises(rpc.SerializationError):
        rpc.all_gather(threading.Lock())
    with pytest.raises(rpc.RpcTimeoutError, match="could not be delivered"):
        waiting.wait()
    check_next_round(2)


@pytest.mark.farcall(world_size=3)
def test_a_member_that_cannot_know_how_the_round_ended_says_so(farcall_job):
    rpc.rpc_sync(2, lambda: setattr(timing, "MEETING_GRACE", 0.05))
    pid = farcall_job.pid("worker1")
    suspend(pid)
    try:
        with pytest.raises(rpc.RpcTimeoutError, match="unknown how the round ended"):
            rpc.rpc_sync(2, rpc.all_gather, ("failed", [1, 2], 0.05))
    finally:
        os.kill(pid, signal.SIGCONT)
    with pytest.raises(rpc.RpcTimeoutError):
        gather_on(1, "failed", [1, 2]).wait()
    assert rpc.wait_all([gather_on(rank, rank, [1, 2]) for rank in (1, 2)]) == [{"worker1": 1, "worker2": 2}] * 2


def test_concurrent_barriers_all_meet(farcall_job):
    assert rpc.wait_all([rpc.rpc_async(number % 2, rpc.barrier) for number in range(20)]) == [None] * 20


@pytest.mark.farcall(world_size=4)
@pytest.mark.parametrize(("victim", "earlier_rounds"), [(1, 2), (3, 2), (3, 0)])
def test_a_restarted_member_joins_the_first_round_that_has_not_failed(farcall_job, victim, earlier_rounds):
    group = [1, 2, 3]
    early, late = (rank for rank in group if rank != victim)
    for _ in range(earlier_rounds):
        rpc.wait_all([gather_on(rank, "earlier", group) for rank in group])
    farcall_job.kill(f"worker{victim}")
    with pytest.raises(rpc.WorkerLostError):
        gather_on(early, "failed", group).wait()
    farcall_job.restart(f"worker{victim}")
    next_round = [gather_on(rank, "next", group) for rank in (early, victim)]
    with pytest.raises(rpc.WorkerLostError, match=f"worker{victim}"):
        gather_on(late, "failed", group).wait()
    next_round.append(gather_on(late, "next", group))
    assert [set(each.values()) for each in rpc.wait_all(next_round)] == [{"next"}] * 3


def lose_worker2_in_a_round(farcall_job):
    """Only worker0 has called for that round."""
    failed = gather_on(0, "failed")
    eventually(waiting_count)
    farcall_job.kill("worker2")
    with pytest.raises(rpc.WorkerLostError):
        failed.wait()
    eventually(lambda: rpc.rpc_sync(1, rpc.get_world_size) == 2)


@pytest.mark.farcall(world_size=3, elastic=True)
def test_a_round_that_a_loss_has_failed_does_not_meet_the_smaller_jobs_next(farcall_job):
    check_next_round(3)
    lose_worker2_in_a_round(farcall_job)
    next_round = gather_on(0, "next")
    with pytest.raises(rpc.WorkerLostError, match="worker2"):
        gather_on(1, "failed").wait()
    assert gather_on(1, "next").wait() == {"worker0": "next", "worker1": "next"}
    assert next_round.wait() == {"worker0": "next", "worker1": "next"}


@pytest.mark.farcall(world_size=2, elastic=True)
def test_rounds_do_not_mix_when_a_job_comes_back_to_its_former_members(farcall_job):
    check_next_round(2)
    farcall_job.add("worker2", 2)
    eventually(lambda: rpc.get_world_size() == 3)
    lose_worker2_in_a_round(farcall_job)
    next_round = gather_on(0, "next")
    eventually(waiting_count)
    with pytest.raises(rpc.RpcError):
        gather_on(1, "failed").wait()
    assert gather_on(1, "next").wait() == {"worker0": "next", "worker1": "next"}
    assert next_round.wait() == {"worker0": "next", "worker1": "next"}
