"""Two network namespaces joined by a veth pair, standing in for two hosts."""

import contextlib
import ctypes
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

INTERFACE = "veth0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")  # Routed nowhere outside the pair.
_CLONE_NEWNET = 0x40000000


def _ip(*args: str) -> str:
    try:
        return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        raise SystemExit(f"--netns needs root and iproute2. `ip {' '.join(args)}` failed: {reason}") from error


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
        # The link comes up a moment later. Until then TensorPipe finds no address on it and falls back to loopback.
        deadline = time.monotonic() + 10
        while not all("state UP" in _ip("-n", name, "link", "show", INTERFACE) for name in names):
            if time.monotonic() > deadline:
                raise SystemExit("The veth pair did not come up.")
            time.sleep(0.05)
        yield names


def enter(name: str) -> None:
    """Move this thread, and the threads it starts from now on, into a namespace."""
    with Path("/run/netns", name).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def bytes_sent() -> int:
    """What has left this namespace through the veth pair."""
    lines = (line.partition(":") for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(counters.split()[8]) for name, _, counters in lines if name.strip() == INTERFACE)
