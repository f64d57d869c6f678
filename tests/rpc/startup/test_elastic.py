"""Joins and departures: many at once, refused, past stuck and dead members, and without a store."""

import contextlib
import os
import select
import signal
import socket

import pytest
from support import PATIENCE, echo, eventually, free_port, set_event, suspend, visit, wait_event

from farcall import rpc
from farcall.rpc.observe import outside
from farcall.rpc.startup import store


def test_several_join_at_once(processes, farcall_backend):
    processes.environment["FARCALL_BACKEND"] = farcall_backend
    url = f"tcp://127.0.0.1:{free_port()}"
    names = [f"w{rank}" for rank in range(6)]
    assert processes.run(visit, *[(name, rank, url, names) for rank, name in enumerate(names)]) == names


@pytest.mark.farcall(elastic=True)
def test_a_latecomer_with_a_taken_name_fails_alone(farcall_job, processes, farcall_backend):
    error = processes.start(visit, "worker1", 5, farcall_job.init_method, [], FARCALL_BACKEND=farcall_backend).result()
    assert "is not unique" in str(error)
    assert rpc.rpc_sync("worker1", rpc.get_rank) == 1


def host_until_called(url):
    rpc.init_rpc("w0", rank=0, init_method=url)
    wait_event("leave")
    rpc.shutdown()


def test_calls_outlive_the_store_but_a_join_needs_it(processes, farcall_backend):
    processes.environment["FARCALL_BACKEND"] = farcall_backend
    url = f"tcp://127.0.0.1:{free_port()}"
    host = processes.start(host_until_called, url)
    rpc.init_rpc("w1", farcall_backend, 1, init_method=url)
    try:
        rpc.wait_for_worker("w0", PATIENCE)
        rpc.rpc_sync("w0", set_event, ("leave",))
        assert host.result() is None
        assert eventually(lambda: rpc.get_world_size() == 1)
        assert "rank 0, has not started or is gone" in str(processes.run(visit, ("w2", 2, url, None))[0])
        assert rpc.rpc_sync("w1", rpc.get_rank) == 1
    finally:
        rpc.shutdown()


def port_of(name):
    return rpc.api._get_current_rpc_agent().membership.find(name).record.port


def possibly_alive(url):
    roster = outside._read_roster(outside.store.locate_address(url), rpc._default_key(), False, PATIENCE)
    return sorted(each.name for each in roster.possibly_alive())  # They join in any order.


@pytest.mark.farcall(world_size=4, elastic=True)
def test_nobody_dials_the_port_of_a_member_that_left_or_died(farcall_job):
    ports = list(map(port_of, ("worker2", "worker3")))
    farcall_job.stop("worker2")
    farcall_job.kill("worker3")
    eventually(lambda: possibly_alive(farcall_job.init_method) == ["worker0", "worker1"])
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_server(("127.0.0.1", port))) for port in ports]
        farcall_job.add("newcomer", 9)
        farcall_job.restart("worker3")
        assert len(rpc.rpc_sync("worker3", rpc.workers)) == 4
        assert [
            each["gone"] for each in rpc.hooks.inspect_job(farcall_job.init_method, "ping")["workers"] if "gone" in each
        ] == [True]
        assert select.select(strangers, [], [], 0)[0] == []


@pytest.mark.farcall(world_size=3, elastic=True)
def test_a_join_does_not_wait_for_a_stuck_member(farcall_job):
    stuck = farcall_job.pid("worker1")
    suspend(stuck)
    try:
        farcall_job.add("newcomer", 9)
        assert rpc.rpc_sync("worker2", rpc.rpc_sync, ("newcomer", rpc.get_rank)) == 9
        there_and_back = ("worker1", rpc.rpc_sync, ("newcomer", echo, (rpc.RRef(1),)))
        waiting = rpc.rpc_async("newcomer", rpc.rpc_sync, there_and_back)
    finally:
        os.kill(stuck, signal.SIGCONT)
    assert waiting.wait().to_here() == 1


@pytest.mark.farcall(world_size=3)
def test_a_worker_returns_while_another_is_stuck_and_all_shut_down_together(farcall_job):
    stuck = farcall_job.pid("worker1")
    suspend(stuck)
    try:
        farcall_job.restart("worker2")
        assert rpc.rpc_sync("worker2", echo, (1,)) == 1
    finally:
        os.kill(stuck, signal.SIGCONT)


def test_a_worker_can_leave_while_the_store_is_stuck(processes):
    url = f"tcp://127.0.0.1:{free_port()}"
    host = processes.start(host_until_called, url, FARCALL_BACKEND="direct")
    rpc.init_rpc("w1", "direct", 1, init_method=url)
    rpc.wait_for_worker("w0", PATIENCE)
    suspend(host.pid)
    rpc.shutdown(graceful=False)
    assert not rpc._is_current_rpc_agent_set()


def start_with_two_others(rank, url, patience):
    rpc.init_rpc(f"w{rank}", "direct", rank, 3, init_method=url, init_timeout=patience)


def test_init_rpc_obeys_its_timeout_when_the_store_freezes(processes):
    url = f"tcp://127.0.0.1:{free_port()}"
    host, waiting = (processes.start(start_with_two_others, rank, url, (PATIENCE, 2)[rank]) for rank in range(2))
    eventually(lambda: store.locate(url).is_up() and b'"w1"' in outside._current_log(store.locate(url)))
    suspend(host.pid)
    assert isinstance(waiting.result(), rpc.RpcTimeoutError)
