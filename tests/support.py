"""Helpers for tests: functions to call remotely, and bare processes for what happens before a job exists."""

import collections
import contextlib
import ctypes
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import types

import psutil
import pytest

from farcall import rpc
from farcall.rpc.codec import decoder, encoder

PATIENCE = 30
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
_M_ARENA_MAX = -8
_CLONE_NEWNET = 0x40000000
_TERMS = encoder.Terms("a", "b", False, False, {}, 1 << 30, 1000)
_events = collections.defaultdict(threading.Event)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "farcall.rpc", "pytest", "psutil"])


def echo(value=None):
    return value


def round_trip(value):
    """Through the codec alone."""
    encoded = encoder.Encoder().encode(value, _TERMS).copied()
    return decoder.Incoming(None, encoded.parts, (), None).decode(encoded.data)


def set_event(name):
    _events.setdefault(name, threading.Event()).set()


def wait_event(name, value=None):
    """Blocks where farcall cannot see, and first sets the event `name started`."""
    set_event(f"{name} started")
    assert _events.setdefault(name, threading.Event()).wait(PATIENCE), f"{name} was never set"
    return value


def until_started(worker, name):
    rpc.rpc_sync(worker, wait_event, (f"{name} started",))


def eventually(condition, patience=10):
    """For state that no event announces."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def owned_count():
    return int(rpc._rref_context_get_debug_info()["num_owner_rrefs"])


def visit(name, rank, url, company):
    rpc.init_rpc(name, rank=rank, init_method=url, init_timeout=1 if company is None else PATIENCE)
    for other in company:
        rpc.wait_for_worker(other, PATIENCE)
        assert rpc.rpc_sync(other, rpc.get_worker_info).name == other
    rpc.barrier(company)
    rpc.shutdown()
    return name


def suspend(pid):
    """A process serves on for a moment after the signal is sent."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shift_clock(seconds):
    """Make farcall's monotonic clock in this process jump, as that of a machine does after a suspension."""

    def shifted(now=time.monotonic):
        return now() + seconds

    for name, module in list(sys.modules.items()):
        if name.startswith("farcall.") and hasattr(module, "monotonic"):
            module.monotonic = shifted
        if name.startswith("farcall.") and hasattr(module, "time"):
            module.time = types.SimpleNamespace(**vars(time) | {"monotonic": shifted})


def memory_kept_by(part):
    """The size of the allocation or the mapping that a received part keeps alive."""
    while (owner := part.obj if isinstance(part, memoryview) else getattr(part, "base", None)) is not None:
        part = owner
    return part.untyped_storage().nbytes() if hasattr(part, "untyped_storage") else len(part)


def cap_memory(spare):
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # Or each new thread would take 64 MiB of what is left.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, resource.RLIM_INFINITY))


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def listening_ports():
    return [each.laddr.port for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"]


def at_every_point(action, handler):
    """Repeat the action, with a signal at a later point each time, until it no longer gets there.

    Python runs a signal's handler as a function begins and as a C function returns, which is where a profile hook is
    called too. Compiled code has few such points, so these tests prove most when they run on the source.
    """
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        return next(point for point in itertools.count() if not _is_struck_at(point, action))
    finally:
        signal.signal(signal.SIGUSR1, before)


def _is_struck_at(point, action):
    remaining = point

    def hook(frame, event, _):
        nonlocal remaining
        if event in ("call", "c_return") and not frame.f_code.co_filename.endswith("spinner.py"):
            remaining -= 1
            if remaining < 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(hook)
        try:
            action()
        finally:
            sys.setprofile(None)
    return remaining < 0


def ctrl_c():
    raise KeyboardInterrupt


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def _run(pipe, environment, function, args):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "FARCALL_BACKEND", "FARCALL_SECRET"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    try:
        outcome = function(*args)
    except BaseException as error:
        outcome = error
    pipe.send(outcome)


class Processes:
    """Runs functions in fresh processes. An exception is returned as the result."""

    def __init__(self):
        self._started = []
        self._pipes = []
        self.environment = {}

    def start(self, function, *args, **environment):
        ours, theirs = _context.Pipe()
        process = _context.Process(target=_run, args=(theirs, self.environment | environment, function, args))
        process.start()
        theirs.close()
        self._started.append((process, ours))
        process.result = lambda: ours.recv() if ours.poll(2 * PATIENCE) else pytest.fail(f"{function.__name__} hung")
        return process

    def pipe(self):
        ends = _context.Pipe()
        self._pipes += ends
        return ends

    def run(self, function, *argument_lists):
        return [process.result() for process in [self.start(function, *args) for args in argument_lists]]

    def close(self):
        for process, pipe in self._started:
            process.kill()
            process.join()
            process.close()
            pipe.close()
        for pipe in self._pipes:
            pipe.close()


def start_fork_server():
    multiprocessing.forkserver.ensure_running()


def run_script(tmp_path, source, *args, **environment):
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(source))
    command = [sys.executable, path, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, env=os.environ | environment)


async def run_cell(code, directory):
    from jupyter_client.manager import AsyncKernelManager

    manager = AsyncKernelManager(transport="ipc", ip=str(directory / "k"), connection_file=str(directory / "k.json"))
    # Under pytest, ipykernel does not forward what child processes print.
    await manager.start_kernel(env={key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"})
    client = manager.client()
    messages = []
    try:
        client.start_channels()
        await client.wait_for_ready(60)
        reply = await client.execute_interactive(code, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
    return reply["content"], "".join(each["content"].get("text", "") for each in messages)


def move_to(namespace):
    with open(f"/run/netns/{namespace}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def hosts(count):
    """Network namespaces whose `eth0` are on one switch, at 10.99.0.1 and up. Yields their names."""
    switch, *names = [f"farcall-{os.getpid()}-{number}" for number in range(count + 1)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    try:
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for number, name in enumerate(names, 1):
            ip("netns", "add", name)
            ip("link", "add", "eth0", "netns", name, "type", "veth", "peer", f"port{number}", "netns", switch)
            ip("-n", switch, "link", "set", f"port{number}", "master", "switch", "up")
            ip("-n", name, "address", "add", f"10.99.0.{number}/24", "dev", "eth0")
            ip("-n", name, "address", "add", f"fd99::{number}/64", "dev", "eth0", "nodad")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        for number, name in enumerate(names, 1):  # The kernel takes a moment to see the carrier.
            for state in (
                ["ip", "-n", name, "link", "show", "eth0"],
                ["ip", "-n", switch, "link", "show", f"port{number}"],
            ):
                eventually(lambda state=state: b"state UP" in subprocess.check_output(state))
        yield names
    finally:
        for name in (switch, *names):
            subprocess.run(["ip", "netns", "delete", name], check=False)
