import json
import os
import signal
import time
from collections import defaultdict

import pytest
from support import echo, eventually, set_event, shift_clock, suspend, until_started, wait_event

from farcall import rpc
from farcall.rpc import timing
from farcall.rpc.observe import tracing
from farcall.rpc.observe.spans import STILL_OPEN, Delivery, Timeline

FIELDS = {"M": {"args"}, "X": {"tid", "ts", "dur"}, "s": {"tid", "ts", "id"}, "f": {"tid", "ts", "id"}, "i": {"ts"}}


def read_trace(path):
    """Also checks what the format asks for: each kind's fields, slices that nest, and arrows with two ends."""
    events = json.loads(path.read_text())["traceEvents"]
    assert all({"name", "pid", *FIELDS[each["ph"]]} <= each.keys() and each.get("ts", 0) >= 0 for each in events)
    enclosing = defaultdict(list)
    for each in (each for each in events if each["ph"] == "X"):
        ends = enclosing[each["pid"], each["tid"]]
        end = each["ts"] + each["dur"]
        while ends and ends[-1] <= each["ts"] and ends[-1] < end:
            ends.pop()
        assert each["dur"] >= 0
        assert all(end <= outer for outer in ends)
        ends.append(end)
    assert len({tuple(sorted(each["id"] for each in events if each["ph"] == phase)) for phase in "sf"}) == 1
    return events


def calls(path):
    """The worker, the function and the outcome of each."""
    events = read_trace(path)
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    found = [each for each in events if each["ph"] == "X" and "args" in each]
    return sorted((names[each["pid"]], each["name"], each["args"].get("outcome", "")) for each in found)


def marks(path):
    return [each["name"] for each in read_trace(path) if each["ph"] == "i"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def relay():
    return rpc.rpc_sync(2, time.sleep, (0.02,))


@pytest.mark.farcall(world_size=3)
def test_a_trace_has_aligned_slices_phases_and_arrows(farcall_job, tmp_path):
    rpc.rpc_sync(2, shift_clock, (1000,))
    with rpc.trace(tmp_path / "run.json"):
        rpc.wait_all([rpc.rpc_async(1, relay) for _ in range(2)])
        with pytest.raises(rpc.RpcError, match="already tracing"), rpc.trace(tmp_path / "other.json"):
            pass
    events = read_trace(tmp_path / "run.json")
    assert {each["args"]["name"] for each in events if each["name"] == "process_name"} == {
        f"worker{n}" for n in range(3)
    }
    starts, ends = ({each["id"]: each for each in events if each["ph"] == phase} for phase in "sf")
    assert len(starts) == 4
    assert starts.keys() == ends.keys()
    assert all(ends[key]["pid"] == start["pid"] + 1 for key, start in starts.items())
    assert all(abs(ends[key]["ts"] - start["ts"]) < 5e6 for key, start in starts.items())
    phases = [each for each in events if each["pid"] == 3 and each["ph"] == "X"]
    assert {each["name"] for each in phases} == {"time.sleep", "queue", "decode", "run", "encode"}
    assert all(each["dur"] >= 19_000 for each in phases if each["name"] == "run")


class Model:
    def fail(self):
        raise KeyError


def test_a_method_has_its_class_and_a_failure_its_kind(farcall_job, path):
    model = rpc.remote(1, Model)
    model.to_here()
    with rpc.trace(path), pytest.raises(KeyError):
        model.rpc_sync().fail()
    assert [each for each in calls(path) if "fail" in each[1]] == [
        (f"worker{n}", "Model.fail", "KeyError") for n in (0, 1)
    ]
    assert "Model.fail" in rpc.stats()["peers"]["worker1"]["called"]


def test_calls_show_that_began_before_or_are_still_open(farcall_job, path):
    early = rpc.rpc_async(1, wait_event, ("early",))
    until_started(1, "early")
    with rpc.trace(path):
        late = rpc.rpc_async(1, wait_event, ("late",))
        until_started(1, "late")
        rpc.rpc_sync(1, set_event, ("early",))
        early.wait()
    rpc.rpc_sync(1, set_event, ("late",))
    late.wait()
    for worker in ("worker0", "worker1"):
        outcomes = [each[2] for each in calls(path) if each[:2] == (worker, "support.wait_event")]
        assert outcomes == ["", "", STILL_OPEN]


@pytest.mark.farcall(elastic=True)
def test_a_worker_shows_that_joins_and_leaves(farcall_job, path):
    with rpc.trace(path):
        farcall_job.add("visitor", 5)
        eventually(lambda: has_delivered("visitor", lambda spans: True))
        rpc.rpc_async("visitor", time.sleep, (0.2,))
        rpc.rpc_sync("visitor", echo)
        farcall_job.stop("visitor")
        eventually(lambda: len(rpc.workers()) == 2)
    assert {("visitor", "support.echo", ""), ("visitor", "time.sleep", "")} <= set(calls(path))
    assert "joined" in marks(path)


def has_delivered(name, condition):
    timelines = list(rpc.hooks.state(tracing._Collector)._timelines.values())
    return any(each.name == name and each._numbers and condition(each.spans()) for each in timelines)


def test_what_a_worker_did_before_it_died_is_kept_apart_from_its_next_incarnation(farcall_job, path):
    with rpc.trace(path):
        stuck = rpc.rpc_async(1, wait_event, ("never",))
        eventually(lambda: has_delivered("worker1", bool))
        farcall_job.restart("worker1")
        with pytest.raises(rpc.WorkerLostError):
            stuck.wait()
    assert calls(path) == [
        ("worker0", "support.wait_event", "WorkerLostError"),
        ("worker1", "support.wait_event", STILL_OPEN),
    ]
    assert [each.partition(":")[0] for each in marks(path)] == ["lost", "joined"]
    assert all(each["ts"] < 60e6 for each in read_trace(path) if "ts" in each)


@pytest.mark.farcall(world_size=3)
def test_a_stuck_worker_spoils_neither_this_trace_nor_the_next(farcall_job, path, monkeypatch):
    monkeypatch.setattr(timing, "TRACE_ANSWER", 1.0)
    suspend(farcall_job.pid("worker2"))
    with rpc.trace(path):
        rpc.rpc_sync(1, echo)
    os.kill(farcall_job.pid("worker2"), signal.SIGCONT)
    assert ("worker1", "support.echo", "") in calls(path)
    assert "does not answer" in marks(path)
    with rpc.trace(path):
        rpc.rpc_sync(2, echo)
    assert calls(path) == [(f"worker{n}", "support.echo", "") for n in (0, 2)]


@pytest.mark.farcall_ranks(2)
def test_a_job_may_end_inside_a_trace(path):
    if rpc.get_rank() == 0:
        with rpc.trace(path):
            rpc.rpc_async(1, time.sleep, (0.2,))
            rpc.shutdown()
        assert calls(path) == [(f"worker{n}", "time.sleep", "") for n in (0, 1)]


def test_deliveries_may_come_twice_and_out_of_order():
    first, second = ((True, number, "f", "caller", [0.0, 1.0], "") for number in (1, 2))
    timeline = Timeline("worker")
    for number, ended, still_open in [(1, [second], [second]), (0, [first], [first, second]), (1, [second], [])]:
        timeline.add(Delivery(1, number, 10.0, ended, still_open), now=3.0 + number)
    assert sorted(timeline.spans()) == [first, second]
    assert timeline.clock_offset == 7.0
