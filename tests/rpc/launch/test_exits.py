"""A worker's exit handlers and destructors finish before its launcher goes on."""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import PATIENCE, eventually

from farcall import rpc
from farcall.rpc import timing
from farcall.rpc.launch import standalone
from farcall.rpc.startup.store import StandaloneStore


class Releaser(logging.Handler):
    """Lets `save` finish only once the launcher has said that it is waiting."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.reminders = 0

    def emit(self, record):
        if "to exit" in record.getMessage() and (self.folder / "saving").exists():
            self.reminders += 1
            if self.reminders == 3:
                (self.folder / "released").touch()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for limit in ("SPAWN_EXIT", "SPAWN_TERMINATE", "PROGRESS_REPORT"):
        monkeypatch.setattr(timing, limit, 0.2)
    releaser = Releaser(tmp_path)
    logging.getLogger("farcall").addHandler(releaser)
    yield tmp_path
    logging.getLogger("farcall").removeHandler(releaser)


def save(folder):
    (folder / "saving").touch()
    eventually((folder / "released").exists, PATIENCE)
    (folder / "saved").touch()


def save_at_exit(folder):
    atexit.register(save, folder)


class Saver:
    def __init__(self, folder):
        self.folder = folder

    def __del__(self):
        save(self.folder)


@rpc.serial(own_thread=True)
class SaverOnItsThread(Saver):
    pass


def as_service(kind, folder):
    rpc.service("saver", rpc.get_worker_info(), kind, (folder,))


def beside_endless_work(folder):
    timing.SPAWN_EXIT = 1
    threading.Thread(target=threading.Event().wait).start()
    multiprocessing.get_context("fork").Process(target=signal.pause).start()
    save_at_exit(folder)


@pytest.mark.parametrize(
    "set_up",
    [
        save_at_exit,
        functools.partial(as_service, Saver),
        functools.partial(as_service, SaverOnItsThread),
        beside_endless_work,
    ],
    ids=["handler", "destructor", "destructor on its own thread", "beside endless work"],
)
def test_start_workers_waits(folder, set_up):
    with rpc.start_workers(["a"]):
        rpc.rpc_sync("a", set_up, (folder,))
    assert (folder / "saved").exists()


def test_the_destructor_of_a_global_with_its_own_thread_runs_at_exit():
    source = """
from farcall import rpc

@rpc.serial(own_thread=True)
class Saver:
    def __del__(self, print=print):
        print("saved", flush=True)

saver = Saver()
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stdout == "saved\n"


def never_return(folder):
    try:
        rpc.lookup("never")
    except rpc.ClosedError:
        save_at_exit(folder)
        threading.Event().wait()


def test_an_on_start_that_never_returns_does_not_skip_the_handlers(folder):
    with rpc.start_workers(["a"], on_start=functools.partial(never_return, folder)):
        pass
    assert (folder / "saved").exists()


def rank(_, folder, fails):
    save_at_exit(folder)
    if fails:
        raise KeyError


@pytest.mark.parametrize("fails", [False, True])
def test_spawn_waits(folder, fails):
    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        rpc.spawn(rank, 1, (folder, fails))
    assert (folder / "saved").exists()


def fail_in_second_incarnation(folder):
    if (folder / "crashed").exists() and not (folder / "saving").exists():
        save_at_exit(folder)
        raise KeyError


def test_a_restart_waits_for_the_incarnation_that_failed(folder):
    with rpc.start_workers(["a"], max_restarts=2, on_start=functools.partial(fail_in_second_incarnation, folder)):
        path = rpc.service("path", "a", Path, (folder / "saved",))
        (folder / "crashed").touch()
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync("a", os._exit, (1,))
        assert path.rpc_sync().exists()


def test_farcall_worker_waits(folder, monkeypatch):
    (folder / "saves_at_exit.py").write_text(
        f"import pathlib, {__name__} as tests\ntests.save_at_exit(pathlib.Path({str(folder)!r}))"
    )
    monkeypatch.chdir(folder)
    monkeypatch.setattr(timing, "SPAWN_EXIT", PATIENCE)  # Here it is also the time for leaving the job.
    with contextlib.closing(StandaloneStore("127.0.0.1", 0)) as store:
        address = store.location.url.removeprefix("tcp://")
        standalone._run_worker(address, "a", ["saves_at_exit"], None, lambda _: signal.raise_signal(signal.SIGTERM))
    assert (folder / "saved").exists()


def test_a_second_signal_ends_farcall_workers_wait(folder, monkeypatch):
    (folder / "hangs_at_exit.py").write_text(
        "import atexit, os, signal\n"
        "atexit.register(signal.pause)\n"
        "atexit.register(os.kill, os.getppid(), signal.SIGTERM)"
    )
    monkeypatch.chdir(folder)
    monkeypatch.setattr(timing, "SPAWN_EXIT", PATIENCE)
    with contextlib.closing(StandaloneStore("127.0.0.1", 0)) as store:
        url = store.location.url
        standalone._run_worker(url, "a", ["hangs_at_exit"], None, lambda _: signal.raise_signal(signal.SIGTERM))
    assert not multiprocessing.active_children()


def save_after_alarming_the_parent(folder):
    os.kill(os.getppid(), signal.SIGUSR2)
    save(folder)


def fail_or_wait(rank, folder):
    if rank == 1:
        threading.Event().wait()
    atexit.register(save_after_alarming_the_parent, folder)
    raise ValueError("the rank's own")


def test_an_error_in_the_parent_does_not_cut_an_exit_handler_short(folder):
    def alarm(*_):
        raise TimeoutError("the parent's")

    former = signal.signal(signal.SIGUSR2, alarm)
    try:
        with pytest.raises(TimeoutError, match="the parent's"):
            rpc.spawn(fail_or_wait, 2, args=(folder,), on_failure="continue")
    finally:
        signal.signal(signal.SIGUSR2, former)
    assert (folder / "saved").exists()
