"""Runs every farcall test on both backends, skips what this host cannot run, and fails a test that leaves litter."""

import contextlib
import ctypes
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path

import psutil
import pytest

pytest_plugins = ["pytester"]

# A shell starts background jobs with SIGINT ignored, and every process that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Before anything is imported that would look there. Every process that the tests start inherits it.
_HOME = tempfile.mkdtemp(prefix="farcall-home-")
os.environ["HOME"] = _HOME
for _name in list(os.environ):
    if _name.startswith("XDG_") or _name in ("FARCALL_SECRET", "FARCALL_TRUST_NETWORK"):
        del os.environ[_name]

BACKENDS = ["tensorpipe", "direct"]
_GPU_ROUTES = ["tensorpipe", "staging", "trusting"]  # By CUDA IPC, through pinned memory, and by the carrier.
_ALL_ON_CARRIER = os.environ.get("FARCALL_CARRIER") == "tensorpipe"
_PATIENCE = 3.0
_MOST_SIDE_BY_SIDE = 4
_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS = 0x20000
_FAILED = pytest.StashKey[bool]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = list(metafunc.definition.iter_markers())
    chosen = any(mark.name.startswith("farcall") and mark.kwargs.get("backend") for mark in marks)
    chosen = chosen or any(mark.name == "parametrize" and "farcall_backend" in mark.args[0] for mark in marks)
    if "farcall_backend" in metafunc.fixturenames and not chosen:
        backends = _GPU_ROUTES if metafunc.definition.get_closest_marker("cuda") else BACKENDS
        extra = metafunc.definition.get_closest_marker("also_on_carrier") and not _ALL_ON_CARRIER
        metafunc.parametrize("farcall_backend", [*backends, "carrier"] if extra else backends, indirect=True)


@pytest.fixture(autouse=True)
def no_events_of_earlier_tests() -> None:
    """This process is a worker in many tests, and they name their events alike."""
    if "support" in sys.modules:
        sys.modules["support"]._events.clear()


@pytest.fixture
def farcall_backend(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str | None:
    chosen = getattr(request, "param", None)
    if chosen == "carrier":
        chosen = "tensorpipe"
        monkeypatch.setenv("FARCALL_CARRIER", chosen)
    if chosen == "tcp":  # With no Unix socket here, this process is to its workers as if on another host.
        monkeypatch.setattr("farcall.backends.net.network.has_local_sockets", lambda: False)
        return "tensorpipe"
    if chosen in ("staging", "trusting"):
        monkeypatch.setenv("FARCALL_CUDA_IPC", "0")
        monkeypatch.setenv("FARCALL_TRUST_NETWORK", str(int(chosen == "trusting")))
        return "tensorpipe"
    return chosen


@functools.cache
def _can_make_namespaces() -> bool:
    name = f"farcall-{os.getpid()}-probe"
    try:
        for verb in ("add", "delete"):
            subprocess.run(["ip", "netns", verb, name], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers() -> int:
    """Tests run side by side only in network namespaces of their own, since a stray connection aborts TensorPipe."""
    return min(len(os.sched_getaffinity(0)), _MOST_SIDE_BY_SIDE) if _can_make_namespaces() else 0


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        _enter_own_network()


def pytest_unconfigure() -> None:
    shutil.rmtree(_HOME)


def _enter_own_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "Tests cannot run side by side without a network namespace each")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # No name server can be reached from here, and torch's store warns if it cannot name its clients.
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    with tempfile.NamedTemporaryFile("w") as hosts:
        print(
            Path("/etc/hosts").read_text(),
            "::1 localhost",
            "::ffff:127.0.0.1 localhost",
            sep="\n",
            file=hosts,
            flush=True,
        )
        os.chmod(hosts.name, 0o644)
        subprocess.run(["mount", "--bind", hosts.name, "/etc/hosts"], check=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    if item.get_closest_marker("off_carrier") and _ALL_ON_CARRIER:
        pytest.skip("TensorPipe takes no secret, and a stranger on its port aborts it")
    if item.get_closest_marker("compiled") and os.environ.get("FARCALL_PURE_PYTHON"):
        pytest.skip("needs the compiled part")
    if item.get_closest_marker("netns") and not _can_make_namespaces():
        pytest.skip("needs root and iproute2, to create network namespaces")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or not report.passed
    return report


def _processes() -> Iterator[str]:
    """The fork server is meant to stay, as is the tracker that multiprocessing starts once."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            stays = "farcall.tools.harness.fork_server" in command or "multiprocessing.resource_tracker" in command
            if not (stays and child.ppid() == os.getpid()):
                yield f"process {child.pid} {command[:80]}"


def _descriptors() -> Iterator[str]:
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            if target.startswith(("socket:", "anon_inode:", "/memfd:", "/dev/shm/")):
                yield f"descriptor {target}"


def _shared_memory() -> Iterator[str]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/memfd:" in line or "/dev/shm/" in line:
                yield f"shared memory {' '.join(line.split()[4:])}"


def _resources() -> Counter[str]:
    threads = (f"thread {thread.name}" for thread in threading.enumerate())
    return Counter([*threads, *_processes(), *_descriptors(), *set(_shared_memory())])


@pytest.fixture(autouse=True)
def _no_litter(request: pytest.FixtureRequest) -> Iterator[None]:
    if "farcall_backend" in request.fixturenames:
        from farcall.tools.harness.pytest_runs import fork_server

        fork_server(request.config)  # Its socket stays for the whole run.
    before = _resources()
    yield
    if request.node.stash[_FAILED] or request.node.get_closest_marker("cuda"):
        return  # A traceback keeps things alive, and so does the CUDA driver.
    deadline = time.monotonic() + _PATIENCE
    while left := _resources() - before:
        if time.monotonic() > deadline:
            pytest.fail(f"The test left behind: {', '.join(left.elements())}", pytrace=False)
        gc.collect()


@pytest.fixture(scope="session")
def _bare_fork_server() -> None:
    import support

    support.start_fork_server()


@pytest.fixture
def processes(_bare_fork_server: None) -> Iterator[object]:
    import support

    started = support.Processes()
    yield started
    started.close()
