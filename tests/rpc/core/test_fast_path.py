"""Whole jobs on the mailbox, and beside a worker that lacks the compiled part."""

import json
import os
import signal
import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from support import PATIENCE, at_every_point, ctrl_c, echo, eventually, run_script, set_event, wait_event

import farcall
from farcall import rpc
from farcall.backends import timing
from farcall.backends.datapath import compiled
from farcall.backends.net import spinner
from farcall.rpc.codec import tensors
from farcall.train import autograd

arrivals = []


WHY_NOT_COMPILED = "FARCALL_PURE_PYTHON is set" if os.environ.get("FARCALL_PURE_PYTHON") else ""


def test_the_extension_was_built_and_is_in_use():
    assert tensors.why_uncompiled == WHY_NOT_COMPILED


def test_the_core_was_compiled_and_is_in_use():
    assert farcall._why_interpreted == WHY_NOT_COMPILED


def always_spin():
    """So that a crowded machine does not keep the calls off the mailbox."""
    spinner.SPIN = 0.2
    timing.DISPLACED = 0.2
    spinner._MAX_SKIPS = 0


def socket_writes_in(action):
    """Counts this thread's system calls, by the methods of the socket class that make them."""
    writers = []

    def counting(method):
        def write(sock, data):
            if data != b"!":  # That only wakes this worker's own polling thread.
                writers.append(threading.current_thread())
            return method(sock, data)

        return write

    with pytest.MonkeyPatch.context() as patch:
        for name in ("send", "sendmsg"):
            patch.setattr(socket.socket, name, counting(getattr(socket.socket, name)))
        for _ in range(20):
            action()
    return writers.count(threading.current_thread())


@pytest.mark.compiled
@pytest.mark.farcall_ranks(2, backend="direct")
def test_calls_to_a_worker_that_is_awake_use_no_socket():
    always_spin()
    rpc.barrier()
    if rpc.get_rank() == 0:
        for call in (rpc.rpc_sync, lambda *args: rpc.rpc_async(*args).wait()):
            for value in (None, torch.ones(4), torch.ones(100_000)):
                assert any(not socket_writes_in(partial(call, 1, echo, (value,))) for _ in range(100))


def record(number, padding):
    arrivals.append(number)


@pytest.mark.farcall(backend="direct", num_worker_threads=1)
def test_calls_start_in_order_as_they_change_between_ring_and_socket(farcall_job):
    rpc.rpc_sync(1, int)
    rpc.wait_all([rpc.rpc_async(1, record, (n, bytes(20_000 if n % 50 > 40 else 0))) for n in range(3000)])
    assert rpc.rpc_sync(1, get_arrivals) == list(range(3000))


def get_arrivals():
    return arrivals


@pytest.mark.parametrize("handler", ["ctrl_c", "wait too"])
@pytest.mark.farcall_ranks(2, backend="direct", rpc_timeout=10)
def test_a_future_survives_whatever_interrupts_the_thread_that_reads_its_reply(handler):
    always_spin()
    rpc.barrier()
    if rpc.get_rank() == 1:
        return
    sys.unraisablehook = lambda _: None
    for value in (None, [1, torch.ones(1)], rpc.RRef(1)):
        futures = []

        def call_and_wait(value=value, futures=futures):
            hook = sys.getprofile()
            sys.setprofile(None)
            futures.append(rpc.rpc_async(1, echo_in_a_moment, (value,)))
            sys.setprofile(hook)
            futures[-1].wait()

        at_every_point(call_and_wait, ctrl_c if handler == "ctrl_c" else lambda futures=futures: rpc.wait_all(futures))
        assert [repr(each) for each in torch.futures.wait_all(futures)] == [repr(value)] * len(futures)
        assert eventually(lambda: not rpc.stats()["pending_calls"])


rebuilds = []


class CallsAsItArrives:
    def __reduce__(self):
        return rebuild, ()


def rebuild():
    rebuilds.append(threading.current_thread())
    return rpc.rpc_async(1, echo_in_a_moment, (7,)).wait()


@pytest.mark.farcall_ranks(2, backend="direct")
def test_user_code_in_a_futures_result_runs_once_and_out_of_the_way_of_signals():
    always_spin()
    rpc.barrier()
    if rpc.get_rank() == 0:
        assert [rpc.rpc_async(1, lambda: echo_in_a_moment(CallsAsItArrives())).wait() for _ in range(20)] == [7] * 20
        assert len(rebuilds) == 20
        assert threading.current_thread() not in rebuilds


@pytest.mark.farcall_ranks(2, backend="direct")
def test_stats_traces_gradients_and_forks_on_the_mailbox(tmp_path):
    always_spin()
    rpc.barrier()
    if rpc.get_rank() == 1:
        return
    with rpc.trace(tmp_path / "trace.json"):
        for _ in range(50):
            rpc.rpc_sync(1, torch.neg, (torch.ones(1),))
            rpc.rpc_async(1, torch.neg, (torch.ones(1),)).wait()
    (called,) = (each for name, each in rpc.stats()["peers"]["worker1"]["called"].items() if "neg" in name)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert called["calls"] == 100
    assert sum("neg" in event.get("name", "") for event in events) >= 100
    leaf = torch.ones(1, requires_grad=True)
    for _ in range(20):
        with autograd.context() as context:
            kept = rpc.rpc_async(1, torch.neg, (rpc.rpc_sync(1, torch.mul, (leaf, 3)),)).wait()
            autograd.backward(context, [kept])
            assert autograd.get_gradients(context)[leaf] == -3
        child = os.fork()
        if not child:
            os._exit(int(kept != -3))
        assert os.waitpid(child, 0)[1] == 0


def echo_in_a_moment(value):
    threading.Event().wait(0.002)  # Time for the caller to open its reply slot.
    return value


@pytest.mark.farcall_ranks(2, backend="direct")
def test_a_thread_asleep_at_its_reply_slot_obeys_timeouts_and_signals():
    always_spin()
    rpc.barrier()
    if rpc.get_rank() == 0:
        rpc.rpc_sync(1, int)
        with pytest.raises(rpc.RpcTimeoutError):
            rpc.rpc_sync(1, wait_event, ("go",), timeout=0.3)
        signal.signal(signal.SIGALRM, lambda *_: ctrl_c())
        rpc.rpc_sync(1, int)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_sync(1, wait_event, ("go",), timeout=PATIENCE)
        rpc.rpc_sync(1, set_event, ("go",))


@pytest.mark.farcall(backend="direct", may_die=["worker1"])
def test_a_thread_at_its_reply_slot_learns_of_a_death(farcall_job):
    rpc.rpc_sync(1, always_spin)
    rpc.rpc_sync(1, int)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(1, os._exit, (1,), timeout=PATIENCE)


def exchange_with_the_other(rank, url):
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, init_method=url)
    sent = [torch.arange(4), torch.rand(5000), torch.rand(100_000), np.arange(3)]
    for _ in range(50):
        for received in (rpc.rpc_sync(1 - rank, lambda: sent), rpc.rpc_async(1 - rank, echo, (sent,)).wait()):
            assert all(map(np.array_equal, sent, received))
    rpc.shutdown()
    return compiled.absence


@pytest.mark.compiled
def test_a_job_may_mix_workers_with_and_without_it(processes, tmp_path):
    url = (tmp_path / "store").as_uri()
    with_it = processes.start(exchange_with_the_other, 0, url)
    script = f"import test_fast_path; print(test_fast_path.exchange_with_the_other(1, {url!r}))"
    without = run_script(tmp_path, script, FARCALL_PURE_PYTHON="1", PYTHONPATH=os.pathsep.join(sys.path))
    assert with_it.result() == "", without.stderr
    assert without.stdout == "FARCALL_PURE_PYTHON is set\n", without.stderr
