"""What someone who can write to the store, and has no key, can do to a running job."""

import contextlib
import os
import signal

import pytest
import torch.distributed as dist
from support import PATIENCE, free_port, suspend, visit

from farcall import rpc
from farcall.rpc.protocol import notices
from farcall.rpc.protocol.records import Record
from farcall.rpc.startup import store

LOG = "farcall/job/0"
elastic = pytest.mark.farcall(elastic=True, world_size=2)


def open_store(url):
    return store.OpenStore(store.locate(url), host=False).store


def lines_of(opened):
    return [line for line in opened.get(LOG).split(b"\n") if line]


def rewrite(opened, lines):
    opened.set(LOG, b"\n" + b"\n".join(lines) + b"\n")


def names():
    return [each.name for each in rpc.workers()]


def assert_whole(expected):
    for name in expected:
        assert [each for each in rpc.rpc_sync(name, names) if each != "guest"] == expected


@pytest.fixture
def guest(farcall_job, farcall_backend, processes):
    """Joins the job and leaves, and returns its name or its error."""
    processes.environment["FARCALL_BACKEND"] = farcall_backend
    return lambda: processes.start(visit, "guest", 9, farcall_job.init_method, ["guest"]).result()


@elastic
def test_an_erased_record_gives_nobody_a_members_place(farcall_job, guest):
    opened = open_store(farcall_job.init_method)
    original = lines_of(opened)
    rewrite(opened, original[:1])
    assert "records of this job have been changed" in str(guest())
    assert_whole(["worker0", "worker1"])
    rewrite(opened, original)
    assert guest() == "guest"


@elastic
def test_reordered_records_evict_nobody(farcall_job, guest):
    """The departed worker is given the uid of a live one."""
    opened = open_store(farcall_job.init_method)
    assert guest() == "guest"
    first, live, departed, *losses = lines_of(opened)
    rewrite(opened, [first, departed, live, *losses])
    assert "records of this job have been changed" in str(guest())
    assert_whole(["worker0", "worker1"])


@pytest.mark.farcall(elastic=True, world_size=3)
def test_reordered_records_of_busy_workers_evict_nobody(farcall_job, guest):
    opened = open_store(farcall_job.init_method)
    first, second, third = lines_of(opened)
    rewrite(opened, [first, third, second])
    busy = [farcall_job.pid(f"worker{rank}") for rank in (1, 2)]
    for pid in busy:
        suspend(pid)
    try:
        outcome = guest()
    finally:
        for pid in busy:
            os.kill(pid, signal.SIGCONT)
    assert "records of this job have been changed" in str(outcome)
    assert_whole(["worker0", "worker1", "worker2"])


@elastic
def test_replayed_records_change_nothing(farcall_job, guest):
    opened = open_store(farcall_job.init_method)
    assert guest() == "guest"
    rewrite(opened, lines_of(opened) * 2)
    assert guest() == "guest"
    assert_whole(["worker0", "worker1"])


def other_job(url, pipe):
    rpc.init_rpc("worker1", rank=0, init_method=url)
    pipe.send(None)
    pipe.recv()
    return names()


@contextlib.contextmanager
def second_job(processes):
    """It has the same key, and has seen a worker come and go. At the end nobody else is in it."""
    url = f"tcp://127.0.0.1:{free_port()}"
    ours, theirs = processes.pipe()
    host = processes.start(other_job, url, theirs)
    assert ours.poll(PATIENCE)
    assert processes.start(visit, "worker0", 1, url, ["worker0"]).result() == "worker0"
    yield open_store(url)
    ours.send(None)
    assert host.result() == ["worker1"]


@elastic
def test_records_of_another_job_with_the_same_key_count_for_nothing(farcall_job, guest, processes):
    opened = open_store(farcall_job.init_method)
    with second_job(processes) as other:
        rewrite(opened, lines_of(opened) + lines_of(other))
        assert guest() == "guest"
    assert_whole(["worker0", "worker1"])


@elastic
def test_another_jobs_whole_log_leads_no_joiner_there(farcall_job, guest, processes):
    with second_job(processes) as other:
        rewrite(open_store(farcall_job.init_method), lines_of(other))
        assert "The stores disagree" in str(guest())
    assert_whole(["worker0", "worker1"])


def test_a_launcher_believes_only_what_was_signed_for_it_and_only_once():
    def worker_of(launcher):
        return Record("w", 0, "life", 0, "DIRECT", "127.0.0.1", 1, launcher=launcher)

    opened = dist.HashStore()
    seen = set()
    notices.post_loss(opened, b"key", worker_of("other"), "another job's", True)
    notices.post_loss(opened, b"wrong", worker_of("mine"), "forged", True)
    opened.append("farcall/losses/mine", opened.get("farcall/losses/other") + b'["w", 0, "unsigned", true]\n\xff')
    assert notices.losses(opened, b"key", "mine", seen) == []
    notices.post_loss(opened, b"key", worker_of("mine"), "real", True)
    assert notices.losses(opened, b"key", "mine", seen) == [notices.Loss("w", 0, "real", True)]
    opened.append("farcall/losses/mine", opened.get("farcall/losses/mine").replace(b"\n", b" \n"))
    assert notices.losses(opened, b"key", "mine", seen) == []
