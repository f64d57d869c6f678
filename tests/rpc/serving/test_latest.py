"""`Latest`."""

import contextlib
import os
import resource
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import eventually

from farcall import rpc
from farcall.backends.datapath import segment_pool, segment_reader
from farcall.backends.datapath.buffers import LARGE_PART
from farcall.rpc.serving.publishing import versions

LARGE = 1 << 18


def weights(fill):
    return {"big": torch.full((LARGE,), fill), "small": torch.full((1000,), fill), "array": np.full(LARGE, fill)}


def extremes(value):
    return {float(bound) for each in value.values() for bound in (each.min(), each.max())}


def read_and_spoil(latest, newer_than=0):
    version, value = latest.get(newer_than)
    seen = extremes(value)
    for each in value.values():
        each[:] = -1
    return version, seen


def segment_files():
    """The bytes in each that this process has open."""
    sizes = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:farcall-" in os.readlink(link):
                sizes.append(link.stat().st_blocks * 512)
    return sizes


@pytest.mark.also_on_carrier
def test_each_reader_gets_the_newest_as_its_own(farcall_job):
    latest = rpc.Latest()
    waiting = rpc.rpc_async("worker1", read_and_spoil, (latest,))
    value = weights(1.0)
    assert latest.publish(value) == 1
    value["big"].zero_()
    assert waiting.wait() == (1, {1})
    assert read_and_spoil(latest) == (1, {1})
    assert rpc.rpc_sync(1, read_and_spoil, (latest,)) == (1, {1})
    kept = latest.get()[1]
    assert [latest.publish(weights(float(each))) for each in range(2, 8)] == [2, 3, 4, 5, 6, 7]
    assert rpc.rpc_sync(1, read_and_spoil, (latest, 1)) == (7, {7})
    assert extremes(kept) == {1}
    assert rpc.rpc_sync(1, latest.publish, ([rpc.RRef("referred to"), b"x" * LARGE],)) == 8
    assert latest.get_async(7).wait()[1][0].to_here() == "referred to"
    small = [None]
    latest.publish(small)
    small.clear()
    assert latest.get() == (9, [None])


def test_waits_end(farcall_job):
    latest = rpc.rpc_sync(1, rpc.Latest)
    doomed = rpc.rpc_sync(1, rpc.Latest)
    for timeout in (0, 0.02):
        with pytest.raises(rpc.RpcTimeoutError, match="No version above 0"):
            latest.get(timeout=timeout)
    with pytest.raises(rpc.SerializationError):
        latest.publish(threading.Lock())
    latest.publish("only")
    waiting = latest.get_async(1)
    orphaned = doomed.get_async()
    latest.close()
    for refused in (waiting.wait, lambda: latest.publish("more")):
        with pytest.raises(rpc.ClosedError):
            refused()
    assert latest.get(timeout=0) == (1, "only")
    farcall_job.kill("worker1")
    with pytest.raises(rpc.WorkerLostError):
        orphaned.wait()


def follow(latest, last):
    version = 0
    while version < last:
        version, seen = read_and_spoil(latest, version)
        assert seen == {version}


@pytest.mark.farcall(world_size=3)
def test_readers_race_a_publisher_and_old_versions_go(farcall_job, monkeypatch):
    monkeypatch.setattr(versions, "IDLE_MEMORY", 0.05)
    latest = rpc.Latest()
    readers = [rpc.rpc_async(rank, follow, (latest, 200)) for rank in (1, 2)]
    for version in range(1, 201):
        latest.publish(weights(float(version)))
    rpc.wait_all(readers)
    eventually(lambda: len(segment_files()) == 1)
    del latest
    eventually(lambda: len(segment_files()) == 0)


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def publish_many(count, floats):
    versions.IDLE_MEMORY = 0.05
    published = [rpc.Latest() for _ in range(count)]
    for number, latest in enumerate(published):
        latest.publish(torch.full((floats,), float(number)))
    return published


@pytest.mark.parametrize("floats", [4, LARGE_PART // 4], ids=["private", "shared"])
def test_descriptors_do_not_grow_with_the_number_of_values(farcall_job, floats):
    rpc.rpc_sync(1, limit_descriptors)
    published = rpc.rpc_sync(1, publish_many, (1100, floats))
    values = [latest.get()[1] for latest in published]
    assert [int(value[-1]) for value in values] == list(range(1100))
    assert len(rpc.rpc_sync(1, segment_files)) <= segment_pool.MAX_FILES
    assert len(segment_files()) <= segment_reader.MAX_VIEWS


def test_a_tensor_that_outlives_its_latest_keeps_no_other_value(farcall_job):
    published = rpc.rpc_sync(1, publish_many, (3 * segment_pool.MAX_FILES, LARGE))
    kept = published[-1].get()[1]
    del published
    eventually(lambda: sum(rpc.rpc_sync(1, segment_files)) < 1.1 * kept.nbytes)
    assert set(kept.tolist()) == {3 * segment_pool.MAX_FILES - 1}


def test_the_version_is_known_without_the_value(farcall_job):
    latest = rpc.rpc_sync(1, rpc.Latest)
    assert latest.version() == 0
    latest.publish(1)
    latest.publish(2)
    assert latest.version() == 2


def test_a_reader_that_cannot_map_gets_a_copy(farcall_job, monkeypatch):
    monkeypatch.setattr(versions.VersionMemory, "read", lambda *_: None)
    latest = rpc.rpc_sync(1, rpc.Latest)
    latest.publish(weights(1.0))
    assert [read_and_spoil(latest) for _ in range(2)] == [(1, {1})] * 2
    for fill in (2.0, 3.0):
        rpc.rpc_sync(1, latest.publish, (weights(fill), int(fill)))
        assert [read_and_spoil(latest) for _ in range(2)] == [(fill, {fill})] * 2
