"""The implementations under test, each behind one small interface.

Everything here runs in a job's own processes. The parent never imports an implementation.
"""

import os
import pickle
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks import on_torch, remote

# "tensorpipe" is the default backend, by its name. Only in "carrier" does TensorPipe carry farcall's CPU traffic.
# "trusting" is the default backend with trust_network: TCP is in the clear, and GPU maps go to TensorPipe.
# So that each GPU route has a column, that one and "direct", which then stages, have CUDA IPC turned off.
FARCALL = ("tensorpipe", "trusting", "direct", "carrier")
# torch's default is `shm` with `cma`. These are its other `_transports` and `_channels`, of which a row shows the best.
TUNINGS = {
    "torch-uv-cma": (["uv"], ["cma", "basic"]),
    "torch-shm-basic": (["shm", "uv"], ["basic"]),
    "torch-uv-basic": (["uv"], ["basic"]),
}
TORCH = ("torch", *TUNINGS)
RPCS = (*TORCH, *FARCALL)
IMPLS = (*RPCS, "portal", "floor")
SERVER = "server"


@dataclass(frozen=True)
class Place:
    """One process's part in a job. Rank 0 is the server."""

    impl: str
    rank: int
    world_size: int
    host: str
    port: int
    interface: str
    device: str
    transports: list[str] | None

    @property
    def across_hosts(self) -> bool:
        return self.interface != "lo"


@dataclass(frozen=True)
class Link:
    """A caller's way to the server."""

    call: Callable[..., Any]  # (function, args) -> result
    start: Callable[..., Any] | None = None  # (function, args) -> something with wait()
    convert: Callable[[torch.Tensor], Any] = lambda tensor: tensor  # To the array type that it sends best.
    rpc: Any = None


def select_rpc(place: Place) -> None:
    """Decide what `from farcall import rpc` means in this process, and where its job meets."""
    os.environ.update(
        MASTER_ADDR=place.host,
        MASTER_PORT=str(place.port),
        RANK=str(place.rank),
        WORLD_SIZE=str(place.world_size),
        TP_SOCKET_IFNAME=place.interface,
        GLOO_SOCKET_IFNAME=place.interface,
    )
    if place.impl in TORCH:
        on_torch.install(TUNINGS.get(place.impl))
    else:
        os.environ["FARCALL_BACKEND"] = "direct" if place.impl == "direct" else "tensorpipe"
        os.environ["FARCALL_CARRIER"] = "tensorpipe" if place.impl == "carrier" else "auto"
        os.environ["FARCALL_TRUST_NETWORK"] = "1" if place.impl == "trusting" else "0"
        os.environ["FARCALL_CUDA_IPC"] = "0" if place.impl in ("trusting", "direct") else "1"


def connect(place: Place) -> Link | None:
    """Give a caller its link. On the server, serve: in the background, or without returning."""
    return {"portal": _portal, "floor": _floor}.get(place.impl, _rpc)(place)


def _rpc(place: Place) -> Link:
    select_rpc(place)
    from farcall import rpc

    settings: dict[str, Any] = {}
    if place.device == "cuda":
        settings |= {"devices": [0], "device_maps": {SERVER: {0: 0}} if place.rank else {}}
    if place.across_hosts and place.impl in ("torch", "carrier") and place.device == "cpu":
        # What TensorPipe picks between real hosts. Here it would see one kernel and read the peer's memory.
        settings |= {"_channels": ["mpt_uv", "basic"]} | ({"_transports": ["uv"]} if place.impl == "torch" else {})
    if place.transports and place.impl == "carrier":
        settings |= {"_transports": place.transports}
    extra = {}
    if settings:
        options = rpc.DirectRpcBackendOptions if place.impl == "direct" else rpc.TensorPipeRpcBackendOptions
        extra["rpc_backend_options"] = options(**settings)

    vars(remote)["hold"] = rpc.functions.async_execution(remote.hold)
    rpc.init_rpc(f"caller{place.rank}" if place.rank else SERVER, rank=place.rank, world_size=place.world_size, **extra)
    return Link(partial(rpc.rpc_sync, SERVER), partial(rpc.rpc_async, SERVER), rpc=rpc)


def _portal(place: Place) -> Link | None:
    import portal

    if place.rank == 0:
        server = portal.Server(place.port, host=place.host, logging=False)
        for function in (remote.noop, remote.echo, remote.pid, remote.cpu_seconds, remote.threads):
            server.bind(function.__name__, function)
        server.start(block=False)
        return None

    client = portal.Client(f"{place.host}:{place.port}", logging=False)
    client.connect()

    def start(function: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        return client.call(function.__name__, *args)

    return Link(lambda function, args=(): start(function, args).result(), start, torch.Tensor.numpy)


def _floor(place: Place) -> Link | None:
    """A small pickle over a socket, run by the thread that read it and read back by the caller."""
    family: socket.AddressFamily = socket.AF_INET if place.across_hosts else socket.AF_UNIX
    address = (place.host, place.port) if place.across_hosts else f"\0farcall-floor-{place.port}"
    if place.rank == 0:
        with socket.create_server(address, family=family) as listener:  # type: ignore[arg-type]
            connection, _ = listener.accept()
        while request := connection.recv(4096):
            name, args = pickle.loads(request)
            connection.sendall(pickle.dumps(getattr(remote, name)(*args)))
        return None

    connection = socket.socket(family)
    while connection.connect_ex(address):
        time.sleep(0.01)

    def call(function: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        connection.sendall(pickle.dumps((function.__name__, args)))
        return pickle.loads(connection.recv(4096))

    return Link(call, convert=torch.Tensor.tolist)
