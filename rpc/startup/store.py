"""Finds the job's store from an `init_method`, opens it, and chooses the address that this worker listens on."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import time
import weakref
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist

from farcall.backends import forks
from farcall.backends.base import PROTOCOL_VERSION, Contact
from farcall.backends.net import network
from farcall.backends.net.interfaces import interfaces
from farcall.rpc import timing
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import signing
from farcall.rpc.protocol.strangers import Stranger

from .file_store import FileStore
from .placement import integer, required_variable
from .progress import StartProgress

_STORE_TIMEOUT = timedelta(seconds=timing.STORE_REQUEST)
_UNUSED_LOOPBACK = "127.0.0.2"
_STANDALONE_KEY = "farcall/standalone"
# In TCPStore's protocol: the greeting, the command that checks for one key, and the answer if that key is there.
_CHECK_ONE_KEY = struct.pack("=BIBQ", 0, 0x3C85F7CE, 5, 1)
_KEY_IS_THERE = b"\0"

_open_stores: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # With the listener, if any.


@dataclass(frozen=True)
class Location:
    """A file's `path`, or else a `host` and `port`."""

    path: str = ""
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        return repr(self.path or self._address)

    @property
    def _address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"file://{self.path}" if self.path else f"tcp://{self._address}"

    def is_up(self) -> bool:
        return bool(self.path) or network.is_listening(Contact(self.host, self.port), timing.STORE_ANSWER)

    def routes(self) -> dict[str, str]:
        """The host's reachable addresses, each with the local one that leads there. Raises OSError if it has none."""
        found = {}
        for _, address in network.resolve_all(self.host, self.port):
            with contextlib.suppress(OSError):
                found[address[0]] = network.route_to(address[0], self.port)
        if not found:
            raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
        return found

    def best_address(self) -> str:
        """Of a name with several: one at which the store answers, or else one of this host's own."""
        routes = self.routes()
        if len(routes) > 1:
            for address in routes:
                if network.is_listening(Contact(address, self.port), timing.STORE_ANSWER):
                    return address
        for address, source in routes.items():
            if address == source or network.is_loopback(address):
                return address
        return next(iter(routes))


def wait_for_route(location: Location, progress: StartProgress, may_serve: bool) -> None:
    """Under Kubernetes a name resolves only once its pod is up. And which of several addresses is right, and so where
    this worker must listen, shows only when the store answers.
    """
    trouble = ""

    def describe_awaited() -> str:
        return f"the store at {location}, which {trouble}. Check MASTER_ADDR, and rank 0's output"

    while not location.path:
        try:
            if len(location.routes()) == 1 or may_serve or network.is_loopback(location.host) or location.is_up():
                return
            trouble = "does not answer at any of its addresses"
        except OSError as error:
            trouble = f"cannot be found ({error.strerror})"
        progress.check(describe_awaited)
        time.sleep(timing.LONGEST_POLL_PAUSE)


def locate(init_method: str) -> Location:
    url = urlparse(str(init_method))
    if url.scheme == "env":
        advice = "Set MASTER_ADDR and MASTER_PORT to where rank 0 runs, or pass init_method='tcp://host:port'."
        host = required_variable("MASTER_ADDR", advice).strip("[]")
        return Location(host=host, port=integer(required_variable("MASTER_PORT", advice), "MASTER_PORT", 1, 65536))
    if url.scheme == "tcp" and url.hostname and not url.netloc.endswith("]") and ":" in url.netloc:
        return Location(host=url.hostname, port=integer(url.netloc.rpartition(":")[2], "The port", 1, 65536))
    if url.scheme == "file" and url.path and url.netloc in ("", "localhost"):
        if not Path(url.path).parent.is_dir() or Path(url.path).is_dir():
            raise ValueError(f"The rendezvous file {url.path!r} must be a file in a folder that exists.")
        return Location(path=url.path)
    raise ValueError(f"init_method must be 'env://', 'tcp://host:port' or 'file:///path', not {init_method!r}.")


def locate_address(address: str) -> Location:
    """As the `farcall` command takes it, where `tcp://` may be left out."""
    return locate(address if "://" in address else f"tcp://{address}")


def listening_addresses(location: Location) -> tuple[str, str]:
    """The address to bind, empty for all, and the one to advertise."""
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        name = os.environ.get(variable, "").split(",")[0].strip()
        if name:
            known = interfaces()
            if not known.get(name):
                usable = ", ".join(each for each, addresses in known.items() if addresses)
                raise RpcError(
                    f"{variable} names the interface {name!r}, which has no address here. Use one of: {usable}."
                )
            return known[name][0], known[name][0]
    if location.path:
        address = network.outward_address() or "127.0.0.1"
        return address, address
    try:
        address = network.route_to(location.best_address(), location.port)
    except OSError as error:
        raise RpcError(f"There is no route to the store at {location} ({error}). Check MASTER_ADDR.") from None
    if network.is_loopback(address) and not network.is_loopback(location.host):
        # Other hosts resolve this name to an address that works for them.
        return "", location.host
    return address, address


def _is_torchruns(location: Location) -> bool:
    serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return serves and str(location.port) == os.environ.get("MASTER_PORT")


def outlives_rank_0(location: Location) -> bool:
    """As far as can be told without asking the store."""
    return bool(location.path) or _is_torchruns(location)


def is_standalone(location: Location) -> bool:
    """Whether a `StandaloneStore` is there. torch's client would wait for ever on a port that is someone else's."""
    key = b"/" + _STANDALONE_KEY.encode()
    question = _CHECK_ONE_KEY + struct.pack("=Q", len(key)) + key
    try:
        with socket.create_connection((location.host, location.port), timing.STORE_ANSWER) as sock:
            sock.sendall(question)
            return sock.getsockname() != sock.getpeername() and sock.recv(1) == _KEY_IS_THERE
    except OSError:
        return False


def starts_with_all_others(location: Location) -> bool:
    """Whether torchrun itself started this process, which it does only together with all ranks.

    A process in between may be bringing one rank back. It has inherited the variables that torchrun itself lacks.
    """
    if not _is_torchruns(location):
        return False
    try:
        return b"TORCHELASTIC_USE_AGENT_STORE=" not in Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False


def _tcp_store(address: str, port: int, **options: Any) -> dist.Store:
    """It obeys `USE_LIBUV`, as torch's own rendezvous does. torch has libuv only if it was built with TensorPipe."""
    make = partial(dist.TCPStore, address, port, timeout=_STORE_TIMEOUT, **options)
    try:
        return make(use_libuv=os.environ.get("USE_LIBUV", "1") == "1")
    except RuntimeError as error:
        if "without libuv" not in str(error):  # torch has no way to ask beforehand.
            raise
    return make(use_libuv=False)


def _host_store(address: str, port: int, listener: int | None) -> dist.Store:
    """If this process already serves a store on that port, torch shares it."""
    hosted = _tcp_store(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
    )
    _open_stores[hosted] = listener
    return hosted


class OpenStore:
    def __init__(self, location: Location, host: bool) -> None:
        self._location = location
        self.store: Any  # A `dist.Store`, or what farcall uses of one.
        if location.path:
            self.store = FileStore(location.path)
        elif host:
            self.store = self._serve(location)
        else:
            address = location.best_address()
            self.store = _tcp_store(address, location.port, wait_for_workers=False)
        _open_stores.setdefault(self.store, None)

    def _serve(self, location: Location) -> dist.Store:
        in_use = RpcError(
            f"Port {location.port} is already in use, so rank 0 cannot serve the store at {location}. "
            "Another job may be running, or two workers may have rank 0. Choose another MASTER_PORT."
        )
        address = location.best_address()
        bind_host = address if network.is_loopback(location.host) else ""
        listener = None
        try:
            listener = network.listen(bind_host, location.port).detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RpcError(f"Rank 0 cannot listen at {location} ({error}). Check MASTER_ADDR.") from None
            # The port may be this process's own store, from `init_process_group`, which can be shared.
            if not network.listens_here(location.port):
                raise in_use from None
        if not location.is_up():
            if listener is not None:
                os.close(listener)
            raise RpcError(
                f"Rank 0 serves the store, but {location} does not lead to its host. "
                "Check MASTER_ADDR, or start `farcall store` there first."
            )
        try:
            return _host_store(address, location.port, listener)
        except dist.DistNetworkError:
            raise in_use from None

    def report_in(self) -> None:
        """Be counted by a host that waits for all ranks to connect. torch counts a client that has a world size."""
        if not self._location.path:
            address = self._location.best_address()
            _tcp_store(address, self._location.port, world_size=2)

    def is_standalone(self) -> bool:
        return bool(self.store.check([_STANDALONE_KEY]))

    def owner_with_other_key(self, secret: bytes) -> Stranger | None:
        """See `StandaloneStore.sign`."""
        line = signing.read(secret, "store", self.store.get(_STANDALONE_KEY)) if self.is_standalone() else None
        return None if line is None or line.is_authentic else Stranger.claimed_in(line.fields)


class StandaloneStore:
    """A store that is no worker's, and so outlives them all. Port 0 takes a free one."""

    def __init__(self, host: str, port: int) -> None:
        try:
            address = network.resolve(host, port)[1][0]
            # Other hosts may resolve a name to another of this one's addresses.
            listener = network.listen(address if address == host or network.is_loopback(host) else "", port)
        except OSError as error:
            where = Location(host=host, port=port)
            raise RpcError(
                f"A store cannot listen at {where} ({error.strerror}). Give an address of this host, and a free port."
            ) from None
        self.location = Location(host=host, port=listener.getsockname()[1])
        self._store = _host_store(address, self.location.port, listener.detach())
        self._store.set(_STANDALONE_KEY, "")

    def sign(self, secret: bytes, trusts_network: bool) -> None:
        """Show which key this store's workers should have. That only catches mistakes, since anyone can write here."""
        owner = {"name": "farcall store", "hostname": socket.gethostname(), "trusts_network": trusts_network}
        self._store.set(_STANDALONE_KEY, signing.sign(secret, "store", owner | {"version": PROTOCOL_VERSION}).decode())

    def close(self) -> None:
        del self._store


def stand_in_for(port: int) -> None:
    """Let this process act as the host of the store that another one serves on loopback, as `init_process_group` does.

    torch starts no server where the process has one for that port already, and then connects to the address as any
    client does. So it is given one, on an address that nobody uses.
    """
    with contextlib.suppress(OSError):
        listener = network.listen(_UNUSED_LOOPBACK, port).detach()
        forks.keep_for_ever(_host_store("127.0.0.1", port, listener))


def _disown_all() -> None:
    """In a forked child: keep neither a port open, nor a destructor that would wait for the parent's thread."""
    for store, listener in _open_stores.items():
        forks.keep_for_ever(store)
        if listener is not None:
            with open(os.devnull) as placeholder:
                os.dup2(placeholder.fileno(), listener, inheritable=False)
    _open_stores.clear()


forks.in_child.append(_disown_all)
