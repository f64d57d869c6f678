import json
import time

import pytest
import torch
from support import echo

from farcall import rpc
from farcall.rpc.observe import values
from farcall.rpc.runtime import call_stats


def test_stats_count_both_sides(farcall_job):
    ref = rpc.RRef(torch.zeros(100))
    for _ in range(10):
        rpc.rpc_sync(1, echo, (torch.zeros(1000),))
    rpc.rpc_sync(1, time.sleep, (0.05,))
    with pytest.raises(TypeError):
        rpc.rpc_sync(1, echo, (1, 2))
    mine = rpc.stats()
    theirs = rpc.rpc_sync(1, rpc.stats)
    for counts in (mine["peers"]["worker1"]["called"], theirs["peers"]["worker0"]["served"]):
        assert counts["support.echo"]["calls"] == 11
        assert counts["support.echo"]["errors"] == 1
        assert min(counts["support.echo"]["bytes_sent"], counts["support.echo"]["bytes_received"]) > 40_000
        assert counts["time.sleep"]["p50"] > 0.04
    assert mine["references"] == 1
    assert mine["reference_bytes"] == ref.local_value().nbytes
    assert mine["queue_depth"] == 0
    assert json.loads(json.dumps(mine)) == mine


def test_stats_stay_bounded():
    stats = call_stats.StatsByFunction()
    for number in range(10_000):
        stats.of(b":f%d" % number).count(0.001, 0, 0, False)
    assert len(stats._by_label) < 1100
    assert len(stats.summary()) == call_stats.MAX_FUNCTIONS + 1
    assert sum(each["calls"] for each in stats.summary().values()) == 10_000


@pytest.mark.farcall_ranks(2)
def test_calls_show_in_torchs_profiler():
    if rpc.get_rank() == 0:
        with torch.profiler.profile() as profile:
            rpc.rpc_sync(1, echo)
            rpc.remote(1, echo)
        expected = {f"{how}#support.echo(worker0 -> worker1)" for how in ("rpc_sync", "remote")}
        assert expected <= {event.name for event in profile.events()}


def test_a_value_of_very_many_objects_still_shows_some_bytes():
    assert values.tensor_bytes([(torch.ones(1),) for _ in range(150_000)]) > 100_000


def test_a_sparse_tensor_counts_by_its_pieces():
    assert values.tensor_bytes(torch.eye(100).to_sparse()) == 100 * (8 + 8 + 4)
