"""Every use of torch's private RPC bindings. TensorPipe carries messages here and does nothing else."""

from __future__ import annotations

import ctypes
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed

from farcall.backends import forks, timing
from farcall.backends.base import DeviceMap, Identity
from farcall.backends.locks import critical

_POOL_THREADS = 2  # They only hand messages over, so user code can never fill the pool.
_LAST_ID = 32767
# These are copies, since `farcall.compat` replaces the contents of torch's modules with farcall's own.
_rpc = SimpleNamespace(**vars(getattr(torch._C, "_distributed_rpc", SimpleNamespace())))
_autograd = SimpleNamespace(**vars(getattr(torch._C, "_distributed_autograd", SimpleNamespace())))
_NEEDED = (
    "TensorPipeAgent",
    "WorkerInfo",
    "_TensorPipeRpcBackendOptionsBase",
    "_invoke_rpc_python_udf",
    "_is_current_rpc_agent_set",
    "_reset_current_rpc_agent",
    "_set_and_start_rpc_agent",
)

Handler = Callable[[Any, "Response"], None]
# torch allows one agent a process, and these are that agent's.
_handler: Handler | None = None
_devices: Sequence[torch.device] = ()
_this_thread = threading.local()


class PipeError(Exception):
    """TensorPipe has failed, as opposed to the program around it."""


def has_rpc() -> bool:
    return hasattr(_rpc, "RpcAgent")


def available() -> bool:
    return all(hasattr(_rpc, name) for name in _NEEDED) and hasattr(_autograd, "_init")


class Response:
    """The one answer that a message gets."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.future: Any = torch.Future(list(devices))

    def send(self, message: object) -> None:
        self.future.set_result(message)


def _receive(message: object) -> Any:
    _keep_thread_state()
    response = Response(_devices)
    handler = _handler
    if handler is None:
        response.send(None)
    else:
        handler(message, response)
    return response.future


def _keep_thread_state() -> None:
    """Python builds and tears down a thread state each time a C++ thread enters it, unless it is entered twice."""
    if not hasattr(_this_thread, "is_kept"):
        _this_thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()


def _finish(on_response: Callable[[Any], None], done: Any) -> None:
    _keep_thread_state()
    # A callback inherits the sender's modes, which must not leak into received tensors.
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            on_response(done)
    else:
        on_response(done)


class Endpoint:
    """A TensorPipe agent in dynamic mode, on a store of its own."""

    def __init__(
        self,
        identity: Identity,
        interface: str | None,
        transports: list[str],
        channels: list[str],
        handler: Handler,
    ) -> None:
        global _handler, _devices
        from torch.distributed.rpc import internal

        self._internal: Any = internal
        if _rpc._is_current_rpc_agent_set():
            raise RuntimeError(
                "TensorPipe is already in use in this process. Shut torch.distributed.rpc down first, "
                'or pass backend="direct".'
            )
        _start_autograd()
        self._devices = list(identity.devices)
        self._reverse_maps = dict(identity.reverse_maps)
        self._members: dict[str, Any] = {}
        self._ids = itertools.count(1)
        self.lock = threading.RLock()  # torch takes no lock between a send and a change of membership.
        self._closed = False
        self._store = torch.distributed.HashStore()
        if self._devices:
            torch.cuda.init()
        options = _rpc._TensorPipeRpcBackendOptionsBase(
            _POOL_THREADS, transports, channels, 0.0, "", identity.device_maps, self._devices
        )
        chosen = interface is not None and "TP_SOCKET_IFNAME" not in os.environ
        if chosen:
            os.environ["TP_SOCKET_IFNAME"] = str(interface)
        try:
            self._agent = _rpc.TensorPipeAgent(
                self._store, identity.name, 0, None, options, self._reverse_maps, self._devices
            )
            _devices = self._devices
            _handler = handler
            _rpc._set_and_start_rpc_agent(self._agent)
        finally:
            if chosen:
                del os.environ["TP_SOCKET_IFNAME"]
        self.address = self._store.get(f"addrs/{identity.name}").decode()

    @critical
    def add(self, name: str, address: str, reverse_map: DeviceMap) -> Any:
        """Returns the handle to send to. It has a fresh id, since a reused one would keep a dead pipe."""
        if name in self._members:
            self.remove(self._members[name])
        number = next(self._ids)
        if number > _LAST_ID:
            raise RuntimeError(f'TensorPipe has room for {_LAST_ID} joins; backend="direct" has no such limit')
        self._store.set(f"addrs/{name}", address)
        if reverse_map:
            self._reverse_maps[name] = reverse_map
        member = _rpc.WorkerInfo(name, number)
        self._members[name] = member
        self._agent._update_group_membership(member, self._devices, self._reverse_maps, True)
        return member

    @critical
    def remove(self, member: Any) -> None:
        name = member.name
        if not self._closed and self._members.get(name) is member:
            del self._members[name]
            self._reverse_maps.pop(name, None)
            self._agent._update_group_membership(member, self._devices, self._reverse_maps, False)

    def send(self, member: Any, message: object, has_tensors: bool, on_response: Callable[[Any], None]) -> None:
        """`on_response` gets a finished future. If the response is very quick, that happens on this thread."""
        task = self._internal.PythonUDF(_receive, (message,), {})
        payload, tensors = self._internal.serialize(task) if has_tensors else (pickle.dumps(task), [])
        _this_thread.is_kept = True  # A thread that sends is one of Python's, and keeps its state anyway.
        self._invoke(member, payload, tensors).add_done_callback(partial(_finish, on_response))

    @critical
    def _invoke(self, member: Any, payload: bytes, tensors: list[torch.Tensor]) -> Any:
        if self._closed:
            raise PipeError("TensorPipe has shut down")
        try:
            # Timeout 0, since a timeout in the carrier would throw away the late response.
            return _rpc._invoke_rpc_python_udf(member, payload, tensors, 0.0, True)
        except RuntimeError as error:
            if type(error) is RuntimeError:  # A subclass, such as RecursionError, says nothing about the pipe.
                raise PipeError(*error.args) from None
            raise

    def expect_closing(self) -> None:
        """Keeps torch from logging the peers' closing as errors. It blocks while a response is outstanding."""
        self._agent.join()

    def close(self) -> None:
        global _handler
        with self.lock:
            self._closed = True
        _handler = None
        self._agent.shutdown()
        _rpc._reset_current_rpc_agent()
        if not self._devices:
            del self._agent
            return
        # Closing must be prompt, whatever kernels are running. It is no daemon, so the process waits for it at exit.
        finisher = threading.Thread(target=self._finish_on_gpus, name="farcall-carrier-close", daemon=False)
        try:
            finisher.start()
        except RuntimeError:  # Python is exiting already.
            self._finish_on_gpus()
        else:
            finisher.join(timing.LAST_WRITES)

    def _finish_on_gpus(self) -> None:
        """A peer may have a frame already, whose tensors a stream here has yet to copy."""
        has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda _: True)
        try:
            for gpu in self._devices:
                if has_context(gpu.index):
                    torch.cuda.synchronize(gpu)
        except torch.AcceleratorError:  # The agent's destructor would abort the process.
            forks.keep_for_ever(self._agent)
        del self._agent

    def disown(self) -> None:
        """The agent's destructor would wait for threads that a forked child lacks."""
        if not self._closed:
            forks.keep_for_ever(self._agent)


@cache
def _start_autograd() -> None:
    """torch's request handler looks at this container, and it can be set up only once a process."""
    try:
        _autograd._init(0)
    except RuntimeError as error:
        if "already initialized" not in str(error):
            raise
