"""Addresses and socket options. Every Linux-only call here has a fallback."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Any

from farcall.backends.base import Contact

from .interfaces import interfaces

BACKLOG = 4096
_LOCAL_SEND_BUFFER = 1 << 20  # Unlike TCP, a Unix socket does not grow its own.


def has_local_sockets() -> bool:
    """Abstract Unix sockets leave no file behind, and SO_PEERCRED keeps other users out of them."""
    return sys.platform == "linux" and hasattr(socket, "SO_PEERCRED")


def is_same_user(sock: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def is_loopback(host: str) -> bool:
    """True for `localhost` and literal loopback addresses, not for other names that resolve to one."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def resolve_all(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """IPv4 first, so that all workers prefer the same address for a name that has both."""
    found = [(family, address) for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    return sorted(dict.fromkeys(found), key=lambda entry: entry[0] != socket.AF_INET)


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    return resolve_all(host, port)[0]


def route_to(host: str, port: int) -> str:
    """The local address that traffic to `host` would leave from. Nothing is sent."""
    family, address = resolve(host, port)
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(address)
        return str(sock.getsockname()[0])


def _proc_table(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in Path("/proc/thread-self/net", name).read_text().splitlines()]
    except OSError:
        return []


def outward_address() -> str | None:
    """An address at which other hosts can probably reach this one: the default route's, or else any."""
    default = {fields[0] for fields in _proc_table("route") if fields[1] == "00000000"}
    ranked = sorted(interfaces().items(), key=lambda entry: entry[0] not in default)
    return next((each for _, addresses in ranked for each in addresses if not is_loopback(each)), None)


def listen(host: str, port: int = 0) -> socket.socket:
    """An empty `host` means every interface."""
    if host:
        family, address = resolve(host, port)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=BACKLOG)


def listen_local(name: str) -> socket.socket:
    return socket.create_server("\0" + name, family=socket.AF_UNIX, backlog=BACKLOG)


def connect_local(contact: Contact) -> socket.socket | None:
    """A non-blocking connection over the worker's Unix socket, if that is on this host and belongs to this user."""
    if not contact.local or not has_local_sockets():
        return None
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)
    if sock.connect_ex("\0" + contact.local) == 0 and is_same_user(sock):
        return sock
    sock.close()
    return None


def is_listening(contact: Contact, timeout: float) -> bool:
    """The kernel answers for a busy or stopped process, so False means that the worker is gone."""
    try:
        with socket.create_connection((contact.host, contact.port), timeout) as sock:
            return bool(sock.getsockname() != sock.getpeername())  # TCP can connect a free local port to itself.
    except OSError:
        return False


def is_alive(contact: Contact, own_host: str, timeout: float) -> bool:
    """Like `is_listening`. On this host it goes by the Unix socket, whose name no other process will ever take."""
    if contact.host != own_host or not contact.local or not has_local_sockets():
        return is_listening(contact, timeout)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        return sock.connect_ex("\0" + contact.local) != errno.ECONNREFUSED


def tune(sock: socket.socket, silence_timeout: float | None) -> None:
    """With a `silence_timeout`, the kernel breaks the connection when the other host is silent for about that long.

    That also fires on a live peer's full receive window, so it is only for a connection that carries no data.
    """
    if sock.family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_SEND_BUFFER)
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 60}  # Keeps an idle connection in the tables of firewalls.
    if silence_timeout is not None:
        step = min(max(1, int(silence_timeout / 10)), 3600)
        patience = max(silence_timeout * 0.9 - step, 1.5)
        options = {"TCP_KEEPIDLE": step, "TCP_KEEPINTVL": step, "TCP_USER_TIMEOUT": int(patience * 1000)}
        options["TCP_KEEPCNT"] = min(max(1, int(patience / step)), 127)
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def listens_here(port: int) -> bool:
    """Whether this process may be the one that listens on a TCP port. True where that cannot be seen."""
    listening = [fields for table in ("tcp", "tcp6") for fields in _proc_table(table) if fields[3] == "0A"]
    wanted = {f"socket:[{fields[9]}]" for fields in listening if fields[1].endswith(f":{port:04X}")}
    if not wanted:
        return True
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link) in wanted:
                return True
    return False
