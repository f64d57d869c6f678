"""The options classes."""

from __future__ import annotations

import copy
import difflib
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch

from farcall.backends.base import DeviceMap

from . import constants, devices, keys
from .devices import DeviceLike, to_device

Seconds = float | timedelta
DeviceMaps = Mapping[str, Mapping[Any, DeviceLike]]  # A narrower type of key would refuse a `dict[int, int]`.
_TRANSPORTS = ("uv", "shm", "ibv")
_CHANNELS = ("basic", "cma", "mpt_uv", "cuda_ipc", "cuda_gdr", "cuda_xth", "cuda_basic")


def to_seconds(value: Seconds, name: str) -> float:
    """0 means no limit."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not hasattr(seconds, "__float__"):
        raise TypeError(f"`{name}` is seconds or a timedelta, not {value!r}.")
    if not seconds >= 0:
        raise ValueError(f"`{name}` must be non-negative (0 means no limit), not {value!r}.")
    return 0.0 if float(seconds) > 1e9 else float(seconds)


class RpcBackendOptions:
    """What every backend takes. Each option is also an attribute, and a keyword of `init_rpc`."""

    _DEFAULT_THREADS = constants.DEFAULT_NUM_WORKER_THREADS

    def __init__(
        self,
        rpc_timeout: Seconds = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        *,
        num_worker_threads: int | None = None,
        device_maps: DeviceMaps | None = None,
        devices: Iterable[DeviceLike] | None = None,
        init_timeout: Seconds = 300.0,
        silence_timeout: Seconds = 30.0,
        secret: str | bytes | None = None,
        window_bytes: int = 256 << 20,
        max_message_bytes: int = 64 << 30,
        max_tensors: int = 1_000_000,
        max_threads: int = 2048,
        carrier: str | None = None,
        call_streams: bool = False,
        unresponsive_timeout: Seconds | None = None,
        trust_network: bool | None = None,
        max_unreceived_bytes: int = 4 << 30,
    ) -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self._given_threads = num_worker_threads
        self.init_timeout = init_timeout
        self.silence_timeout = silence_timeout
        self.secret = secret
        self.trust_network = trust_network
        self.window_bytes = window_bytes
        self.max_message_bytes = max_message_bytes
        self.max_tensors = max_tensors
        self.max_threads = max_threads
        self.max_unreceived_bytes = max_unreceived_bytes
        self.carrier = carrier
        self.call_streams = call_streams
        self.unresponsive_timeout = unresponsive_timeout
        self._set_device_maps(device_maps or {})
        self.set_devices(devices or ())

    @property
    def rpc_timeout(self) -> float:
        return self._rpc_timeout

    @rpc_timeout.setter
    def rpc_timeout(self, value: Seconds) -> None:
        self._rpc_timeout = to_seconds(value, "rpc_timeout")

    @property
    def num_worker_threads(self) -> int:
        return self._DEFAULT_THREADS if self._given_threads is None else self._given_threads

    @num_worker_threads.setter
    def num_worker_threads(self, value: int) -> None:
        self._given_threads = value

    def _limits_threads(self) -> bool:
        """Only a number that the program gave is a hard limit."""
        return self._given_threads is not None

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceLike]) -> None:
        """Say where this worker's tensors land on worker `to`. Replies take the reverse. Calls add up."""
        if not (isinstance(to, str) and isinstance(device_map, Mapping)):
            raise TypeError(
                f"A device map takes a worker's name and a dict, such as 'server' and {{0: 1}}, not {to!r} and "
                f"{device_map!r}."
            )
        self.device_maps[to] = devices.extended(to, self.device_maps.get(to, {}), device_map)

    def _set_device_maps(self, maps: Mapping[str, Mapping[Any, DeviceLike]]) -> None:
        self.device_maps: dict[str, DeviceMap] = {}
        for to, device_map in maps.items():
            self.set_device_map(to, device_map)

    def set_devices(self, devices: Iterable[DeviceLike]) -> None:
        """Name the local GPUs that farcall may use. By default they follow from the job's device maps."""
        if isinstance(devices, DeviceLike):
            raise TypeError(f"`devices` is a list. Write [{devices!r}].")
        self.devices: list[torch.device] = list(map(to_device, devices))

    def _key(self) -> keys.Key:
        return keys.find_key(self.secret, keys.trusts_network(self.trust_network))

    def _carries_all(self) -> bool:
        """The variable is read as the job starts, so that it also holds for options that were made earlier."""
        source = "`carrier`"
        chosen = self.carrier
        if chosen is None:
            source = "FARCALL_CARRIER"
            chosen = os.environ.get(source) or "auto"
        if not isinstance(chosen, str) or chosen.strip().lower() not in ("auto", "tensorpipe"):
            raise ValueError(f"{source} is {chosen!r}, but it takes 'auto' or 'tensorpipe'.")
        return chosen.strip().lower() == "tensorpipe"

    def _resolved(self, keywords: Mapping[str, Any]) -> Self:
        """A checked copy, with the keywords of `init_rpc` applied."""
        options = copy.copy(self)
        known = [name for name in dir(self) if not callable(getattr(self, name)) and not name.startswith("__")]
        for name, value in keywords.items():
            if name not in known:
                matches = difflib.get_close_matches(name, [*known, "max_restarts"], 1)
                near = "".join(f" Did you mean {each!r}?" for each in matches if each != name)
                raise TypeError(f"init_rpc() got an unknown option {name!r}.{near}")
            setattr(options, name, value)
        options._check()
        return options

    def _check(self) -> None:
        sizes = ("window_bytes", "max_message_bytes", "max_unreceived_bytes")
        for name in ("num_worker_threads", "max_tensors", "max_threads", *sizes):
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"`{name}` must be a positive integer, not {value!r}.")
            if isinstance(value, np.integer):  # Only then, since setting an option marks it as given by the program.
                setattr(self, name, int(value))
        if not isinstance(self.call_streams, bool):
            raise TypeError(f"`call_streams` is True or False, not {self.call_streams!r}.")
        if not isinstance(self.trust_network, bool | None):
            raise TypeError(f"`trust_network` is True or False, not {self.trust_network!r}.")
        self.init_timeout = to_seconds(self.init_timeout, "init_timeout")
        self.silence_timeout = to_seconds(self.silence_timeout, "silence_timeout")
        if not 2 <= self.silence_timeout <= 86400:
            raise ValueError(f"`silence_timeout` must lie between 2 seconds and a day, not {self.silence_timeout:g}.")
        self.unresponsive_timeout = to_seconds(self.unresponsive_timeout or 0, "unresponsive_timeout") or None
        self._set_device_maps(self.device_maps or {})
        self.set_devices(self.devices or ())


class _SocketOptions(RpcBackendOptions):
    def __init__(
        self,
        num_worker_threads: int | None = None,
        rpc_timeout: Seconds = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: DeviceMaps | None = None,
        devices: Iterable[DeviceLike] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
        init_timeout: Seconds = 300.0,
        **common: Any,
    ) -> None:
        common |= {"device_maps": device_maps, "devices": devices, "init_timeout": init_timeout}
        super().__init__(rpc_timeout, init_method, num_worker_threads=num_worker_threads, **common)
        self._transports = _transports
        self._channels = _channels

    def _check(self) -> None:
        super()._check()
        if self.carrier is not None:
            self._carries_all()
        for name, known in (("_transports", _TRANSPORTS), ("_channels", _CHANNELS)):
            chosen = getattr(self, name)
            if isinstance(chosen, str):
                raise TypeError(f"`{name}` is a list. Write [{chosen!r}].")
            for each in chosen or ():
                if each not in known:
                    raise ValueError(f"`{name}` takes {', '.join(known)}, not {each!r}.")


class TensorPipeRpcBackendOptions(_SocketOptions):
    """Options for the default backend. DIRECT accepts them too."""


class DirectRpcBackendOptions(_SocketOptions):
    """Options for DIRECT, which ignores `carrier`, `_transports` and `_channels`."""


class ProcessGroupRpcBackendOptions(DirectRpcBackendOptions):
    """For programs written for torch's former process-group backend. They run on DIRECT."""

    _DEFAULT_THREADS = 4
    num_send_recv_threads: int = vars(RpcBackendOptions)["num_worker_threads"]  # Another name for that property.

    def __init__(
        self,
        num_send_recv_threads: int | None = None,
        rpc_timeout: Seconds = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        **common: Any,
    ) -> None:
        super().__init__(common.pop("num_worker_threads", num_send_recv_threads), rpc_timeout, init_method, **common)


class FaultyRpcBackendOptions(_SocketOptions):
    """Options for the FAULTY backends. `docs/failures.md` lists the message types."""

    def __init__(
        self,
        *,
        messages_to_fail: Iterable[str] = (),
        messages_to_delay: Mapping[str, float] | None = None,
        num_fail_sends: int = 0,
        messages_to_repeat: Iterable[str] = (),
        messages_to_reorder: Iterable[str] = (),
        seed: int = 0,
        **common: Any,
    ) -> None:
        if "num_send_recv_threads" in common:
            common["num_worker_threads"] = common.pop("num_send_recv_threads")
        super().__init__(**common)
        self.messages_to_fail = messages_to_fail
        self.messages_to_delay = messages_to_delay
        self.num_fail_sends = num_fail_sends
        self.messages_to_repeat = messages_to_repeat
        self.messages_to_reorder = messages_to_reorder
        self.seed = seed
