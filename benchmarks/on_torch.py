"""Make `from farcall import rpc` give torch's RPC, so that one program runs on both.

To run a script that way: python -m benchmarks.on_torch examples/rl_agent/main.py --seed 1
"""

import functools
import os
import pickle
import runpy
import socket
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch.distributed import rpc as torch_rpc

import farcall

T = TypeVar("T")
_stores: list[torch.distributed.TCPStore] = []


Tuning = tuple[list[str], list[str]] | None  # `_transports` and `_channels`.


def _init_rpc(tuning: Tuning, name: str, *, rank: int, unresponsive_timeout: float = 0, **kwargs: Any) -> None:
    options = {key: kwargs.pop(key) for key in ("devices", "device_maps") if key in kwargs}
    options |= {"_transports": tuning[0], "_channels": tuning[1]} if tuning else {}
    if options and not kwargs.get("rpc_backend_options"):
        kwargs["rpc_backend_options"] = torch_rpc.TensorPipeRpcBackendOptions(**options)
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # torch's own store would listen on every interface. It shares this one, which does not.
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        listener = socket.create_server((host, port)).detach()
        _stores.append(
            torch.distributed.TCPStore(
                host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
            )
        )
    torch_rpc.init_rpc(name, rank=rank, **kwargs)


def _run_rank(rank: int, fn: Any, args: Any, names: list[str], options: Any, results: Any) -> None:
    farcall.rpc.init_rpc(names[rank], rank=rank, world_size=len(names), **options)
    result = fn(rank, *args)
    torch_rpc.shutdown()
    if rank == 0:
        results.write_bytes(pickle.dumps(result))


def _spawn(fn: Any, size: int, args: Any, *, names: list[str], max_restarts: int, **options: Any) -> list[Any]:
    """Only forked ranks inherit the alias. Only rank 0's result is returned."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "result")
        arguments = fn, args, names, options, results
        torch.multiprocessing.start_processes(_run_rank, arguments, size, start_method="fork")
        return [pickle.loads(results.read_bytes())]


_objects: dict[str, torch.futures.Future[Any]] = {}


def _object(name: str) -> torch.futures.Future[Any]:
    return _objects.get(name) or _objects.setdefault(name, torch.futures.Future())


def _keep(name: str, value: object) -> None:
    _object(name).set_result(value)


def _invoke(name: str, method: str, *args: object) -> Any:
    return getattr(_objects[name].value(), method)(*args)


class _Service(Generic[T]):
    """A service on the caller's own worker. Its methods are plain calls, which torch makes faster than an RRef's."""

    def __init__(self, name: str, owner: int, send: Any = None) -> None:
        self._name = name
        self._owner = owner
        self._send = send

    def rpc_sync(self) -> Any:
        return _Service(self._name, self._owner, torch_rpc.rpc_sync)

    def rpc_async(self) -> Any:
        return _Service(self._name, self._owner, torch_rpc.rpc_async)

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._send(self._owner, _invoke, (self._name, method, *args))


def _service(name: str, own_rank: int, cls: Any, args: Any, exist_ok: bool) -> _Service[Any]:
    _keep(name, cls(*args))
    torch_rpc.rpc_sync(0, _keep, (f"rank of {name}", own_rank))
    return _Service(name, own_rank)


def _rank_of(name: str) -> int:
    return int(_object(f"rank of {name}").wait())


def install(tuning: Tuning = None) -> None:
    alias = types.ModuleType("farcall.rpc")
    vars(alias).update({name: value for name, value in vars(torch_rpc).items() if not name.startswith("__")})
    # Stand-ins for what farcall adds. A torch job's members never change.
    vars(alias).update(
        init_rpc=functools.partial(_init_rpc, tuning),
        wait_all=torch.futures.wait_all,
        workers=functools.cache(lambda: torch_rpc.api._get_current_rpc_agent().get_worker_infos()),
        spawn=_spawn,
        Service=_Service,
        service=_service,
        lookup=lambda name: _Service(name, torch_rpc.rpc_sync(0, _rank_of, (name,))),
        WorkerLostError=RuntimeError,
    )
    sys.modules["farcall.rpc"] = alias
    vars(farcall)["rpc"] = alias


def run_script(script: Path, *args: str) -> None:
    """Run a script in this process as `python script args...` would."""
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    install()
    run_script(Path(sys.argv[1]), *sys.argv[2:])
