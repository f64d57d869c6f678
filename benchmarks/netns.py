"""Network namespaces that stand in for hosts: two on a veth pair, or several on a switch with limited links."""

import contextlib
import ctypes
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

INTERFACE = "veth0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")  # Routed nowhere outside the pair.
_CLONE_NEWNET = 0x40000000


def _ip(*args: str) -> str:
    return _iproute("ip", *args)


def _iproute(*command: str) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        raise SystemExit(f"Namespaces need root and iproute2. `{' '.join(command)}` failed: {reason}") from error


@contextlib.contextmanager
def pair() -> Iterator[tuple[str, str]]:
    """The names of the server's namespace and the callers'."""
    names = (f"farcall-{os.getpid()}-server", f"farcall-{os.getpid()}-caller")
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", name, "link", "set", INTERFACE, "up")
        _wait_until_up(names)
        yield names


def _wait_until_up(names: Sequence[str]) -> None:
    """A link comes up a moment later. Until then TensorPipe finds no address on it and falls back to loopback."""
    deadline = time.monotonic() + 10
    while not all("state UP" in _ip("-n", name, "link", "show", INTERFACE) for name in names):
        if time.monotonic() > deadline:
            raise SystemExit("A veth pair did not come up.")
        time.sleep(0.05)


@contextlib.contextmanager
def switched(megabits: Sequence[float]) -> Iterator[list[str]]:
    """A namespace for each rate, which its link has in each direction. The first is at `ADDRESSES[0]`."""
    switch, *names = [f"farcall-{os.getpid()}-{number}" for number in range(len(megabits) + 1)]
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *names):
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for number, (name, rate) in enumerate(zip(names, megabits, strict=True), 1):
            port = f"port{number}"
            _ip("-n", name, "link", "add", INTERFACE, "type", "veth", "peer", "name", port, "netns", switch)
            _ip("-n", switch, "link", "set", port, "master", "switch", "up")
            _ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", INTERFACE)
            _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", name, "link", "set", INTERFACE, "up")
            limit = ("tbf", "rate", f"{rate}mbit", "burst", "256kb", "latency", "100ms")
            for namespace, device in ((name, INTERFACE), (switch, port)):
                _iproute("tc", "-n", namespace, "qdisc", "add", "dev", device, "root", *limit)
        _wait_until_up(names)
        yield names


def enter(name: str) -> None:
    """Move this thread, and the threads it starts from now on, into a namespace."""
    with Path("/run/netns", name).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def bytes_sent(process: int | str = "self") -> int:
    """What has left a process's namespace through its link."""
    return _counters(process)[8]


def bytes_received(process: int) -> int:
    return _counters(process)[0]


def _counters(process: int | str) -> list[int]:
    lines = (line.partition(":") for line in Path(f"/proc/{process}/net/dev").read_text().splitlines())
    return next(list(map(int, counters.split())) for name, _, counters in lines if name.strip() == INTERFACE)
