"""A `Latest` among several hosts. Each scenario runs on rank 0, which is alone on the first host."""

import os
import signal
import subprocess
import traceback
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import eventually, hosts, move_to, suspend
from test_latest import segment_files
from test_latest_shards import free_soon
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from farcall import rpc
from farcall.rpc import hooks
from farcall.rpc.serving.publishing import fetcher, roles, versions

pytestmark = pytest.mark.netns
SIZE = 8 << 20


def in_job(scenario, backend, namespaces, rank):
    move_to(namespaces[rank])
    torch.set_num_threads(1)
    rpc.init_rpc(f"w{rank}", backend, rank, len(namespaces), init_method="tcp://10.99.0.1:29500")
    if rank == 0:
        try:
            scenario()
        except BaseException:
            return traceback.format_exc()
    rpc.shutdown(check_leaks=True)


@pytest.fixture
def run(processes, farcall_backend):
    def run(scenario, *host_of_reader):
        with hosts(max(host_of_reader) + 1) as names:
            namespaces = [names[host] for host in (0, *host_of_reader)]
            started = [
                processes.start(in_job, scenario, farcall_backend, namespaces, rank) for rank in range(len(namespaces))
            ]
            outcome = started[0].result()
            assert outcome is None, outcome

    return run


def weights(seed, changed_by=None):
    """The second seed changes a fiftieth of the elements."""
    torch.manual_seed(seed)
    value = torch.randn(8, SIZE // 16).bfloat16()
    if changed_by is not None:
        torch.manual_seed(changed_by)
        value[torch.rand(value.shape) < 0.02] += 1
    return {f"layer{number}": each for number, each in enumerate(value)}


def check(latest, version, *seeds):
    found, value = latest.get(version - 1)
    assert found == version
    assert all(torch.equal(value[name], each) for name, each in weights(*seeds).items())
    value["layer0"].zero_()


def start_checks(ranks, *args):
    return [rpc.rpc_async(rank, check, args) for rank in ranks]


def traffic():
    """The bytes that this host has received and sent."""
    line = next(each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in each)
    counters = line.partition(":")[2].split()
    return torch.tensor([int(counters[0]), int(counters[8])]) / SIZE


def limit_link(megabits):
    command = f"tc qdisc replace dev eth0 root tbf rate {megabits}mbit burst 64kb latency 50ms"
    subprocess.run(command.split(), check=True)


def until_begun(rank):
    before = rpc.rpc_sync(rank, traffic)[0]
    eventually(lambda: rpc.rpc_sync(rank, traffic)[0] > before + 0.05)


def relayed_and_as_changes():
    latest = rpc.Latest()
    latest.publish(weights(1))
    limit_link(50)
    rpc.wait_all(start_checks(range(1, 6), latest, 1, 1))
    assert traffic()[1] < 2.2
    assert rpc.rpc_sync(1, traffic)[0] < 1.5  # It has two readers.
    before = [rpc.rpc_sync(rank, traffic) for rank in range(6)]
    latest.publish(weights(1, 2))
    rpc.wait_all(start_checks(range(1, 6), latest, 2, 1, 2))
    assert all(rpc.rpc_sync(rank, traffic)[0] - before[rank][0] < 0.1 for rank in range(6))
    sent = traffic()[1]
    latest.close()
    rpc.rpc_sync(6, check, (latest, 2, 1, 2))
    assert traffic()[1] - sent < 0.1


def test_hosts_serve_hosts_and_only_changes_travel(run):
    run(relayed_and_as_changes, 1, 1, 2, 3, 4, 5)


def with_a_dead_and_a_stopped_relay():
    latest = rpc.Latest()
    latest.publish(weights(1))
    limit_link(40)
    pids = [rpc.rpc_sync(rank, os.getpid) for rank in (1, 2)]
    _, stopped = start_checks((1, 2), latest, 1, 1)
    until_begun(1)
    others = start_checks((3, 4, 5), latest, 1, 1)
    suspend(pids[1])
    psutil.Process(pids[0]).kill()
    rpc.wait_all(others)
    os.kill(pids[1], signal.SIGCONT)
    stopped.wait()


def test_a_relay_that_dies_or_stops_is_bypassed_on_its_own_host_and_on_others(run):
    run(with_a_dead_and_a_stopped_relay, 1, 2, 1, 2, 3)


def with_an_idle_relay_stopped_and_killed():
    latest = rpc.Latest()
    for version, fail in ((1, suspend), (2, lambda pid: psutil.Process(pid).kill())):
        latest.publish(weights(version))
        pid = rpc.rpc_sync(version, os.getpid)
        rpc.rpc_sync(version, check, (latest, version, version))
        fail(pid)
        if version == 1:
            stopped = pid
    # Until it is dead its copy can still be mapped, and then the next reader has no need to take over.
    eventually(lambda: "w2" not in [each.name for each in rpc.workers()])
    rpc.rpc_sync(3, check, (latest, 2, 2))
    os.kill(stopped, signal.SIGCONT)
    rpc.rpc_sync(1, check, (latest, 2, 2))
    eventually(lambda: not rpc.rpc_sync(1, own_copies))


def own_copies():
    return [
        copy
        for holders in hooks.state(roles.Roles)._holders.values()
        for each in holders.values()
        for copy in each._copies.values()
    ]


def test_another_reader_takes_over_from_an_idle_relay(run):
    run(with_an_idle_relay_stopped_and_killed, 1, 1, 1)


def damage_copy():
    own_copies()[0].stored.parts[3][5] ^= 1


def with_a_damaged_base():
    latest = rpc.Latest()
    latest.publish(weights(1))
    rpc.rpc_sync(1, check, (latest, 1, 1))
    rpc.rpc_sync(1, damage_copy)
    before = traffic()[1]
    latest.publish(weights(1, 2))
    rpc.rpc_sync(1, check, (latest, 2, 1, 2))
    assert traffic()[1] - before < 0.2


def test_a_piece_that_fails_its_check_is_fetched_whole(run):
    run(with_a_damaged_base, 1)


def follow(latest, count):
    version = 0
    for _ in range(count):
        version, value = latest.get(version)
        assert torch.equal(value, noise(version))
    return version


def noise(version):
    return torch.rand(SIZE // 16, generator=torch.Generator().manual_seed(version))


def with_a_slow_host():
    for rank in (0, 1):
        rpc.rpc_sync(rank, free_soon)
    latest = rpc.Latest()
    limit_link(30)
    following = rpc.rpc_async(1, follow, (latest, 3))
    while not following.done():
        latest.publish(noise(latest.version() + 1))
        assert len(segment_files()) <= 3
    assert following.wait() > 10
    del latest
    eventually(lambda: not segment_files() and not rpc.rpc_sync(1, segment_files))


def test_a_slow_host_gets_whole_versions_while_newer_ones_keep_coming(run):
    run(with_a_slow_host, 1)


def load_until_the_owner_dies(latest):
    target = weights(2)
    with pytest.raises(rpc.WorkerLostError):
        latest.get(into=target)
    torch.testing.assert_close(target, weights(2), rtol=0, atol=0)
    eventually(lambda: not own_copies())


def publish_slowly():
    limit_link(10)
    latest = rpc.Latest()
    latest.publish(weights(1))
    return latest


def with_a_dying_owner():
    latest = rpc.rpc_sync(1, publish_slowly)
    pid = rpc.rpc_sync(1, os.getpid)
    with pytest.raises(rpc.RpcTimeoutError, match="Version 1 from 'w1' is still on its way"):
        rpc.rpc_sync(2, lambda: latest.get(timeout=0))
    loading = rpc.rpc_async(2, load_until_the_owner_dies, (latest,))
    until_begun(2)
    psutil.Process(pid).kill()
    loading.wait()


def test_a_death_on_the_way_leaves_the_target_as_it_was(run):
    run(with_a_dying_owner, 1, 2)


def refuse_memory():
    def refuse(*_):
        raise MemoryError("no room")

    fetcher.RelayedCopy.__init__ = refuse


def hide_other_processes():
    read = versions.VersionMemory.read
    versions.VersionMemory.read = lambda self, where: read(self, where) if f"/{os.getpid()}/" in where.path else None


def with_limited_readers():
    latest = rpc.Latest()
    latest.publish(weights(1))
    rpc.rpc_sync(1, refuse_memory)
    with pytest.raises(rpc.RpcError, match="'w1' could not fetch a published value: MemoryError: no room"):
        rpc.rpc_sync(1, check, (latest, 1, 1))
    rpc.rpc_sync(3, hide_other_processes)
    for rank in (2, 3):
        rpc.rpc_sync(rank, check, (latest, 1, 1))


def test_a_relay_without_memory_says_so_and_a_reader_in_a_container_fetches_for_itself(run):
    run(with_limited_readers, 1, 1, 1)


def join_pair(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    first = (rank - 1) // 2 * 2 + 1
    dist.init_process_group("gloo", init_method=f"tcp://10.99.0.{first + 1}:29501", rank=rank - first, world_size=2)


def matrix(dimension, *seeds):
    whole = torch.stack(list(weights(*seeds).values()))
    return {"matrix": distribute_tensor(whole, DeviceMesh("cpu", [0, 1]), [Shard(dimension)], src_data_rank=None)}


def publish_rows(latest, step, *seeds):
    latest.publish(matrix(0, *seeds), step=step)


def load_columns(latest, *seeds):
    before = traffic()[0]
    target = latest.get(into=matrix(1, 0))[1]
    assert torch.equal(target["matrix"].to_local(), matrix(1, *seeds)["matrix"].to_local())
    return traffic()[0] - before


def resharded():
    rpc.wait_all([rpc.rpc_async(rank, join_pair, (rank,)) for rank in range(1, 5)])
    latest = rpc.Latest(publishers=2)
    for step, seeds, most in ((1, (1,), 0.6), (2, (1, 2), 0.05)):
        rpc.wait_all([rpc.rpc_async(rank, publish_rows, (latest, step, *seeds)) for rank in (1, 2)])
        assert max(rpc.wait_all([rpc.rpc_async(rank, load_columns, (latest, *seeds)) for rank in (3, 4)])) < most
    assert traffic().max() < 0.1
    assert rpc.rpc_sync(1, traffic)[0] < 0.1
    assert torch.equal(latest.get()[1]["matrix"], torch.stack(list(weights(1, 2).values())))


def test_a_sharded_reader_fetches_only_its_slices_and_their_changes(run):
    run(resharded, 1, 2, 3, 4)


def read_history(latest):
    return len(latest.get()[1]["history"])


def with_changing_shapes():
    latest = rpc.Latest()
    for step in range(1, 8):
        latest.publish({"weight": noise(step), "history": torch.zeros(step)}, step=step)
        assert rpc.rpc_sync(1, read_history, (latest,)) == step
    eventually(lambda: rpc.rpc_sync(1, lambda: len(own_copies())) == 1)


def test_a_host_keeps_nothing_of_a_layout_that_has_ended(run):
    run(with_changing_shapes, 1)


def give_up_and_shut_down(namespaces, rank):
    move_to(namespaces[rank])
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, init_method="tcp://10.99.0.1:29500")
    latest = rpc.broadcast(rpc.Latest(), 0)
    if rank == 0:
        limit_link(2)
        latest.publish(weights(1))
    else:
        with pytest.raises(rpc.RpcTimeoutError):
            latest.get(timeout=1)
    rpc.shutdown()
    return bool(traffic().max() < 0.8)


def test_a_shutdown_does_not_wait_for_a_transfer_that_nobody_wants(processes):
    with hosts(2) as namespaces:
        assert processes.run(give_up_and_shut_down, (namespaces, 0), (namespaces, 1)) == [True, True]
