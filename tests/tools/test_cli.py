"""The `farcall` command, pointed at jobs that the tests start."""

import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import suspend

from farcall import rpc
from farcall.tools import cli
from farcall.tools.commands import doctor, status
from farcall.tools.testing import Job

COMMAND = str(Path(sys.executable).with_name("farcall"))
Run = Callable[..., tuple[int, str]]
entered = threading.Event()
released = threading.Event()


@pytest.fixture
def farcall(capsys: pytest.CaptureFixture[str]) -> Run:
    def run(*argv: str) -> tuple[int, str]:
        code = cli.main(argv)
        return code, "".join(capsys.readouterr())

    return run


def inner() -> None:
    entered.set()
    released.wait()


def outer() -> None:
    rpc.rpc_sync("worker0", inner)


@pytest.fixture
def stalled(farcall_job: Job) -> Iterator[str]:
    """The address of a job in which one call waits on another."""
    entered.clear()
    released.clear()
    future = rpc.rpc_async("worker1", outer)
    assert entered.wait(10)
    yield farcall_job.init_method.removeprefix("tcp://")
    released.set()
    future.wait()


def test_status_shows_calls_and_references_and_changes_nothing(farcall: Run, stalled: str) -> None:
    events: list[rpc.WorkerInfo] = []
    rpc.on_worker_joined(events.append)
    rpc.on_worker_lost(events.append)
    value = rpc.remote("worker1", torch.zeros, args=(1 << 18,))
    value.to_here()
    code, text = farcall("status", stalled, "--interval", "0.01")
    workers, calls, references = text.split("\n\n")[1:]
    assert code == 0
    assert "worker0" in workers
    assert "worker1" in workers
    assert "test_cli.outer  worker1" in calls
    assert "test_cli.inner  worker0" in calls
    assert "1.0 MiB  Tensor  worker1  worker0" in references
    assert "test_cli.py:" in references
    assert not events
    assert len(rpc.workers()) == 2


def test_stacks_show_which_call_waits_on_which(farcall: Run, stalled: str) -> None:
    code, text = farcall("stacks", stalled)
    first, second = text.split("Open calls\n")[1].splitlines()
    assert code == 0
    assert "released.wait()" in text
    assert "test_cli.outer on worker1: running" in first
    assert "waits on worker1#" in second
    assert "test_cli.inner on worker0: running" in second


class Shard:
    def step(self) -> None:
        inner()


def test_a_served_method_is_named_with_its_class(farcall: Run, farcall_job: Job) -> None:
    entered.clear()
    released.clear()
    future = rpc.RRef(Shard()).rpc_async().step()
    assert entered.wait(10)
    texts = [farcall(*words, farcall_job.init_method)[1] for words in (["status", "--interval", "0.01"], ["stacks"])]
    released.set()
    future.wait()
    assert all("Shard.step" in text for text in texts)


def test_rates_count_what_happened_between_samples(farcall_job: Job) -> None:
    rpc.rpc_sync("worker1", int)
    earlier = rpc.hooks.inspect_job(farcall_job.init_method, "status")
    for _ in range(10):
        rpc.rpc_sync("worker1", int)
    job = rpc.hooks.inspect_job(farcall_job.init_method, "status")
    status.add_rates(job, earlier, 2.0)
    rates = [worker["report"]["rates"] for worker in job["workers"]]
    assert [(each["calls_made"], each["calls_served"]) for each in rates] == [(5, 0), (0, 5)]


def test_control_characters_do_not_reach_the_terminal(farcall: Run, farcall_job: Job) -> None:
    hostile = "a\x1b[2J\x9b\u202e\nb"
    value = rpc.RRef(type(hostile, (), {})())
    rpc.rpc_sync("worker1", exec, args=(f"import threading; threading.main_thread().name = {hostile!r}",))
    for argv in (["status", "--interval=0.01"], ["stacks"]):
        text = farcall(*argv, farcall_job.init_method)[1]
        assert r"a\x1b[2J\x9b\u202e\nb" in text
        assert text.replace("\n", "").isprintable()
    job = json.loads(farcall("status", "--interval=0.01", "--json", farcall_job.init_method)[1])
    assert job["workers"][0]["report"]["largest_references"][0]["type"] == type(value.local_value()).__name__


def test_a_stopped_or_dead_worker_is_a_failure(farcall: Run, farcall_job: Job) -> None:
    suspend(farcall_job.pid("worker1"))
    code, text = farcall("stacks", farcall_job.init_method, "--timeout=0.5")
    assert code == 1
    assert "worker1 (rank 1): no answer in 0.5 s" in text
    lost = threading.Event()
    rpc.on_worker_lost(lambda _: lost.set())
    farcall_job.kill("worker1")
    assert lost.wait(10)
    code, text = farcall("status", farcall_job.init_method, "--interval=0.01")
    assert code == 1
    assert "worker1: gone" in text
    checks = list(doctor.job_checks(farcall_job.init_method, 5))
    assert [each.result for each in checks] == ["ok", "ok", "failed"]
    assert "start it again" in checks[-1].detail


@pytest.mark.farcall(elastic=True)
def test_leaving_an_elastic_job_is_no_failure(farcall: Run, farcall_job: Job) -> None:
    farcall_job.stop("worker1")
    assert farcall("stacks", farcall_job.init_method)[0] == 0


@pytest.mark.farcall(backend="direct", secret="sesame")
def test_a_job_with_a_secret_needs_it(farcall: Run, farcall_job: Job, monkeypatch: pytest.MonkeyPatch) -> None:
    code, text = farcall("stacks", farcall_job.init_method)
    assert code == 3
    assert "FARCALL_SECRET" in text
    monkeypatch.setenv("FARCALL_SECRET", "sesame")
    assert farcall("stacks", farcall_job.init_method)[0] == 0


def test_a_file_is_only_read(farcall: Run, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TP_SOCKET_IFNAME", "lo")
    notes = tmp_path / "notes"
    notes.write_text("not a store")
    assert farcall("stacks", notes.as_uri())[0] == 3
    assert notes.read_text() == "not a store"
    store = tmp_path / "store"
    rpc.init_rpc("alone", "direct", 0, 1, init_method=store.as_uri())
    try:
        before = store.read_bytes()
        assert farcall("stacks", store.as_uri())[0] == 0
        assert store.read_bytes() == before
    finally:
        rpc.shutdown()


def test_wrong_addresses(farcall: Run) -> None:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, text = farcall("status", f"127.0.0.1:{unused.getsockname()[1]}", "--json")
    assert code == 3
    assert "No store answers" in json.loads(text.splitlines()[0])["error"]
    code, text = farcall("stacks", "no-port")
    assert code == 2
    assert "ADDRESS must be" in text


def test_doctor_names_the_ranks_that_a_job_waits_for(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TP_SOCKET_IFNAME", "lo")
    address = (tmp_path / "store").as_uri()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(rpc.init_rpc, "early", "direct", 1, 3, init_method=address, init_timeout=1)
        while len(checks := list(doctor.job_checks(address, 5))) == 1:
            assert not starting.done()
        assert isinstance(starting.exception(), rpc.RpcTimeoutError)
    assert checks[1].result == "failed"
    assert "ranks [0, 2]" in checks[1].detail


@pytest.mark.farcall(backend="direct", world_size=1)
def test_watch_runs_until_the_job_ends(farcall_job: Job) -> None:
    command = [COMMAND, "status", farcall_job.init_method, "--watch", "--json", "--interval=0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watcher:
        try:
            assert all(json.loads(watcher.stdout.readline())["started"] for _ in range(3))
            rpc.shutdown()
            watcher.communicate(timeout=30)
            assert watcher.returncode in (1, 3)  # It sees the worker go, or the store.
        finally:
            watcher.kill()


@pytest.mark.farcall(backend="direct")
def test_doctor(farcall: Run, farcall_job: Job) -> None:
    code, text = farcall("doctor", farcall_job.init_method, "--json")
    checks = {each["name"]: each for each in json.loads(text)["checks"]}
    assert code == 0
    assert "127.0.0.1" in checks["address"]["detail"]
    assert {checks[name]["result"] for name in ("tensorpipe", "direct", "store", "worker worker1")} == {"ok"}
    assert checks["compiled part"]["result"] == ("warning" if os.environ.get("FARCALL_PURE_PYTHON") else "ok")


@pytest.mark.parametrize("extension_reason", ["", "no extension"])
def test_doctor_gives_one_reason_for_an_uncompiled_core(monkeypatch: pytest.MonkeyPatch, extension_reason: str) -> None:
    monkeypatch.setattr("farcall._why_interpreted", "no core")
    monkeypatch.setattr("farcall.rpc.codec.tensors.why_uncompiled", extension_reason)
    check = doctor._compiled_part()
    assert check.result == "warning"
    assert check.detail.endswith("slower: no core")


def test_doctor_fails_on_an_unknown_interface(farcall: Run, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TP_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(rpc, "spawn", lambda *args, **keywords: [1e-4])
    code, text = farcall("doctor")
    assert code == 1
    assert "failed   address: TP_SOCKET_IFNAME names the interface 'absent0'" in text


@pytest.mark.parametrize(("argv", "code"), [(["--help"], 0), ([], 2), (["status", "a:1", "--interval=nan"], 2)])
def test_help_and_mistakes_need_no_torch(argv: list[str], code: int) -> None:
    done = subprocess.run([sys.executable, "-X", "importtime", COMMAND, *argv], capture_output=True, text=True)
    assert done.returncode == code
    assert "usage: farcall" in done.stdout + done.stderr
    assert "torch" not in done.stderr


def test_version_is_printed(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"farcall {importlib.metadata.version('farcall')}\n"
