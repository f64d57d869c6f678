"""What `spawn` and `start_workers` share: a job of fixed size on this machine, whose store is the parent's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlparse

from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.startup import backend_registry, store
from farcall.rpc.startup.backend_registry import BackendType
from farcall.rpc.startup.store import StandaloneStore
from farcall.rpc.supervision.child import Assignment
from farcall.rpc.worker_info import check_name


class LocalJob(NamedTuple):
    backend: BackendType
    options: RpcBackendOptions
    served_ports: list[int]  # Of the parent's stores. The first is MASTER_PORT.

    def assignments(self, ranks: Mapping[str, int], world_size: int) -> list[Assignment]:
        """Their variables are as under torchrun, so that they can also call init_process_group."""
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.served_ports[0]), "WORLD_SIZE": str(world_size)}
        return [
            Assignment(name, rank, world_size, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for name, rank in ranks.items()
        ]


@contextlib.contextmanager
def local_job(backend: BackendType | str | None, options: object, keywords: Mapping[str, Any]) -> Iterator[LocalJob]:
    kind, chosen = backend_registry._choose(backend, options)
    chosen = chosen._resolved(keywords)
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(contextlib.closing(StandaloneStore("127.0.0.1", 0))).location
        ports = [master.port]
        if urlparse(str(chosen.init_method)).scheme == "env":
            chosen.init_method = master.url
        location = store.locate(chosen.init_method)
        if not (location == master or location.path or store.is_standalone(location)):
            stack.enter_context(contextlib.closing(StandaloneStore(location.host, location.port)))
            ports.append(location.port)
        yield LocalJob(kind, chosen, ports)


def checked_names(names: Iterable[str], advice: str, count: int | None = None) -> list[str]:
    is_listed = isinstance(names, Iterable) and not isinstance(names, str)
    chosen = list(names) if is_listed else []
    for name in chosen:
        check_name(name)
    if not is_listed or len(set(chosen)) != len(chosen) or count not in (None, len(chosen)):
        raise ValueError(f"`names` must list {advice}, not {names!r}.")
    return chosen
