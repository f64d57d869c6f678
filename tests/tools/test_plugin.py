"""The pytest plugin: what passes is run here, and what must fail is run by an inner pytest."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support import eventually, has_exited

from farcall import rpc
from farcall.tools.testing import Job, die


def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def draw() -> float:
    return torch.rand(1, dtype=torch.float64).item()


def test_workers_run_the_test_modules_functions(farcall_job: Job) -> None:
    assert rpc.get_worker_info().name == "worker0"
    assert rpc.remote("worker1", double, args=(torch.ones(1 << 18),)).to_here().sum() == 1 << 19
    assert rpc.rpc_sync("worker1", os.getpid) == farcall_job.pid("worker1")
    rpc.rpc_sync("worker1", print, args=("hello",))
    assert farcall_job.output("worker1") == "hello\n"


@pytest.mark.farcall(world_size=3, rpc_timeout=7)
def test_options_reach_every_worker_and_seeds_differ(farcall_job: Job) -> None:
    assert [rpc.rpc_sync(rank, rpc.get_rpc_timeout) for rank in range(3)] == [7, 7, 7]
    assert rpc.rpc_sync(1, draw) != rpc.rpc_sync(2, draw)


def test_kill_and_restart(farcall_job: Job) -> None:
    first = farcall_job.pid("worker1")
    farcall_job.kill("worker1")
    assert not psutil.pid_exists(first)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker1", os.getpid)
    farcall_job.restart("worker1")
    assert rpc.rpc_sync("worker1", os.getpid) == farcall_job.pid("worker1")
    assert farcall_job.pid("worker1") != first
    with pytest.raises(ValueError, match="'worker0' is the test"):
        farcall_job.kill("worker0")
    with pytest.raises(RuntimeError, match="elastic=True"):
        farcall_job.add("late", 2)


@pytest.mark.farcall(elastic=True)
def test_workers_come_and_go_in_an_elastic_job(farcall_job: Job) -> None:
    farcall_job.add("late", 5)
    assert rpc.remote("late", rpc.get_rank).to_here() == 5
    farcall_job.stop("worker1")
    assert [each.name for each in rpc.workers()] == ["worker0", "late"]


@pytest.mark.farcall(faults={"messages_to_delay": {"PYTHON_CALL": 0.3}})
def test_faults_are_injected(farcall_job: Job) -> None:
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync("worker1", os.getpid, timeout=0.05)


@pytest.mark.farcall(world_size=3, may_die=["worker2"])
def test_deaths_on_purpose_pass(farcall_job: Job) -> None:
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker1", die)
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker2", signal.raise_signal, args=(signal.SIGKILL,))
    with pytest.raises(RuntimeError, match="would end pytest"):
        die()


@pytest.mark.parametrize("elastic", [False, pytest.param(True, marks=pytest.mark.farcall(elastic=True))])
@pytest.mark.farcall_ranks(3)
def test_the_body_runs_on_every_rank(tmp_path: Path, elastic: bool) -> None:
    (tmp_path / str(rpc.get_rank())).touch()
    rpc.barrier()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0", "1", "2"]


@pytest.mark.farcall_ranks(2)
class TestMarkedClass:
    def test_a_rank_dies(self, farcall_backend: str) -> None:
        assert farcall_backend in ("tensorpipe", "direct")
        if rpc.get_rank() == 1:
            with pytest.raises(rpc.WorkerLostError):
                rpc.rpc_sync("worker0", die)


INNER = """
import os, threading, pytest
from farcall import rpc

KEPT = []

def keep(ref):
    KEPT.append(ref)

def stuck_here():
    threading.Event().wait()

@pytest.mark.farcall_ranks(2)
def test_assertion():
    print("noise from", rpc.get_rank())
    assert rpc.get_rank() + 40 == 40
    rpc.barrier()

@pytest.mark.farcall_ranks(2)
def test_crash():
    if rpc.get_rank() == 0:
        rpc.rpc_sync("worker1", os._exit, args=(3,))

@pytest.mark.farcall_ranks(2)
def test_skip():
    if rpc.get_rank() == 1:
        pytest.skip("not today")
    rpc.barrier()

@pytest.mark.farcall_ranks(2, timeout=1)
def test_hang_on_ranks():
    stuck_here()

@pytest.mark.farcall(timeout=1)
def test_hang_with_fixture(farcall_job):
    rpc.rpc_sync("worker1", stuck_here)

@pytest.mark.farcall_ranks(2)
def test_leak_on_ranks():
    KEPT.append(rpc.remote(1 - rpc.get_rank(), list))  # leaks on ranks

def test_leak_with_fixture(farcall_job):
    rpc.rpc_sync("worker1", keep, args=(rpc.RRef([]),))  # leaks with fixture

@pytest.mark.farcall(elastic=True)
def test_leak_when_elastic(farcall_job):
    KEPT.append(rpc.remote("worker1", list))  # leaks when elastic

@pytest.mark.farcall(check_leaks=False)
def test_leak_allowed(farcall_job):
    KEPT.append(rpc.remote("worker1", list))

def test_unannounced_death(farcall_job):
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync("worker1", os._exit, args=(4,))

@pytest.mark.parametrize("lock", [threading.Lock()], ids=[""])
@pytest.mark.farcall_ranks(2)
def test_unpicklable(lock):
    pass

@pytest.mark.farcall(rpc_timeut=1)
def test_typo(farcall_job):
    pass

def test_after_all_that(farcall_job):
    assert rpc.rpc_sync("worker1", min, args=(1, 2)) == 1
"""


def run_pytest(directory: Path, *args: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "pytest", *args], cwd=directory, capture_output=True, text=True)


@pytest.fixture(scope="module")
def inner(tmp_path_factory: pytest.TempPathFactory) -> dict[str, tuple[str, str]]:
    """The outcome and the report of each inner test."""
    directory = tmp_path_factory.mktemp("inner")
    (directory / "deep").mkdir()
    (directory / "deep/test_inner.py").write_text(INNER)
    (directory / "conftest.py").write_text(
        "import json\n"
        "def pytest_runtest_logreport(report):\n"
        "    if report.when == 'call' or not report.passed:\n"
        "        text = str(report.longrepr) + ''.join(map(' '.join, report.sections))\n"
        "        with open('reports', 'a') as file:\n"
        "            print(json.dumps([report.head_line, report.outcome, text]), file=file)\n"
    )
    run_pytest(directory, "--import-mode=importlib")
    reports = map(json.loads, (directory / "reports").read_text().splitlines())
    return {name.strip("[]"): (outcome, text) for name, outcome, text in reports}


def line_of(comment: str) -> str:
    return f"test_inner.py:{INNER[: INNER.index(comment)].count(chr(10)) + 1}"


@pytest.mark.parametrize(
    ("name", "outcome", "phrases"),
    [
        ("assertion", "failed", ["worker1 failed", "in test_assertion", "assert (1 + 40) == 40", "noise from 1"]),
        ("crash", "failed", ["worker1 died (exit code 3)"]),
        ("skip", "skipped", ["worker1: not today"]),
        ("hang_on_ranks", "failed", ["hung", "Stacks of worker0", "Stacks of worker1", "stuck_here"]),
        ("hang_with_fixture", "failed", ["hung", "Stacks of worker1", "stuck_here", "in test_hang_with_fixture"]),
        ("leak_on_ranks", "failed", ["Leaking RRef", line_of("# leaks on ranks")]),
        ("leak_with_fixture", "failed", ["Leaking RRef", line_of("# leaks with fixture")]),
        ("leak_when_elastic", "failed", ["Leaking RRef", line_of("# leaks when elastic")]),
        ("leak_allowed", "passed", []),
        ("unannounced_death", "failed", ["worker1 died (exit code 4)", "may_die=['worker1']"]),
        ("unpicklable", "failed", ["'lock' cannot be sent"]),
        ("typo", "failed", ["Did you mean 'rpc_timeout'"]),
        ("after_all_that", "passed", []),
    ],
)
def test_reports(inner: dict[str, tuple[str, str]], name: str, outcome: str, phrases: list[str]) -> None:
    actual, text = inner[f"test_{name}"]
    assert actual == outcome, text
    assert [phrase for phrase in phrases if phrase not in text] == [], text


def test_an_unrelated_suite_pays_nothing(tmp_path: Path) -> None:
    (tmp_path / "test_plain.py").write_text(
        "import sys\n"
        "def test_plain():\n"
        "    loaded = {name for name in sys.modules if name.startswith(('farcall', 'torch', 'cloudpickle'))}\n"
        "    assert loaded == {'farcall', 'farcall._compiled', 'farcall.tools', 'farcall.tools.pytest_plugin'}\n"
    )
    finished = run_pytest(tmp_path)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.parametrize("server_too", [False, True])
def test_a_killed_pytest_leaves_no_process(tmp_path: Path, server_too: bool) -> None:
    (tmp_path / "test_killed.py").write_text(
        "import os, psutil\n"
        "def test_killed(farcall_job):\n"
        "    with open('pids', 'w') as file:\n"
        "        print(*(each.pid for each in psutil.Process().children(recursive=True)), file=file)\n"
        f"    if {server_too}:\n"
        "        worker = psutil.Process(farcall_job.pid('worker1'))\n"
        "        worker.suspend()  # As if hung.\n"
        "        worker.parent().kill()\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    assert run_pytest(tmp_path).returncode == -signal.SIGKILL
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 2
    assert eventually(lambda: all(map(has_exited, pids)))


@pytest.fixture
def reference(farcall_job: Job) -> rpc.RRef[list[int]]:
    return rpc.remote("worker1", list)


def test_a_fixtures_reference_is_no_leak(reference: rpc.RRef[list[int]]) -> None:
    assert reference.to_here() == []


def test_idle_markers_are_refused(tmp_path: Path) -> None:
    (tmp_path / "test_idle.py").write_text(
        "import unittest, pytest\n"
        "pytestmark = pytest.mark.farcall(world_size=3)\n"
        "def test_plain(): pass\n"
        "@pytest.mark.farcall(world_size=3)\n"
        "def test_no_fixture(): pass\n"
        "class TestOld(unittest.TestCase):\n"
        "    @pytest.mark.farcall_ranks(2)\n"
        "    def test_method(self): pass\n"
    )
    text = run_pytest(tmp_path).stdout
    assert "2 failed, 1 passed in" in text, text
    assert "Add `farcall_job`" in text
    assert "a method of a unittest.TestCase" in text
