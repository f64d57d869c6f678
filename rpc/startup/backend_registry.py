"""The backends by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

from farcall.backends.base import Backend, Settings
from farcall.backends.direct import DirectBackend
from farcall.backends.tensorpipe import bindings
from farcall.backends.tensorpipe.choice import Choice
from farcall.backends.testing.faulty import FaultyBackend
from farcall.rpc import constants
from farcall.rpc.errors import RpcError
from farcall.rpc.options import (
    DirectRpcBackendOptions,
    FaultyRpcBackendOptions,
    ProcessGroupRpcBackendOptions,
    RpcBackendOptions,
    Seconds,
    TensorPipeRpcBackendOptions,
)
from farcall.rpc.protocol import message_types


class _Handlers(NamedTuple):
    construct_rpc_backend_options_handler: Callable[..., RpcBackendOptions]
    init_backend_handler: Callable[[Settings, Any], Backend]


_registered: dict[str, BackendType] = {}


class _Members(type):
    """Acts like an enum's type, except that members can be added."""

    def __getitem__(cls, name: str) -> BackendType:
        return _registered[name]

    def __iter__(cls) -> Iterator[BackendType]:
        return iter(_registered.values())

    @property
    def __members__(cls) -> dict[str, BackendType]:
        return dict(_registered)


class BackendType(metaclass=_Members):
    TENSORPIPE: ClassVar[BackendType]
    DIRECT: ClassVar[BackendType]
    PROCESS_GROUP: ClassVar[BackendType]
    FAULTY_TENSORPIPE: ClassVar[BackendType]
    FAULTY_PROCESS_GROUP: ClassVar[BackendType]

    def __init__(self, name: str, value: _Handlers) -> None:
        self.name = name
        self.value = value

    def __repr__(self) -> str:
        return f"BackendType.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (BackendType, self.name)


def backend_registered(backend_name: str) -> bool:
    return backend_name in _registered


def register_backend(
    backend_name: str,
    construct_rpc_backend_options_handler: Callable[..., RpcBackendOptions],
    init_backend_handler: Callable[[Settings, Any], Backend],
) -> BackendType:
    """The first handler is given `(rpc_timeout=, init_method=, **keywords)`, the second `(settings, options)`.

    The second returns a `farcall.backends.base.Backend`, which is given copies of what is sent unless it sets
    `copies_parts`.
    """
    if backend_registered(backend_name):
        raise RuntimeError(f"RPC backend {backend_name}: already registered. Choose another name.")
    backend = BackendType(backend_name, _Handlers(construct_rpc_backend_options_handler, init_backend_handler))
    _registered[backend_name] = backend
    setattr(BackendType, backend_name, backend)
    return backend


def construct_rpc_backend_options(
    backend: BackendType | str,
    rpc_timeout: Seconds = constants.DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = constants.DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> RpcBackendOptions:
    construct = _find(backend).value.construct_rpc_backend_options_handler
    return construct(rpc_timeout=rpc_timeout, init_method=init_method, **kwargs)


def _find(backend: BackendType | str, source: str = "`backend`") -> BackendType:
    if isinstance(backend, BackendType):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"Argument backend must be a member of BackendType or its name, not {backend!r}.")
    for name, found in _registered.items():
        if name.upper() == backend.strip().upper():
            return found
    raise ValueError(f"{source} is {backend!r}, but the backends are {', '.join(_registered).lower()}.")


_variable_replaces_tensorpipe = False


def let_variable_replace_tensorpipe() -> None:
    """For a program that was written for torch, which names TensorPipe only because torch has no other backend."""
    global _variable_replaces_tensorpipe
    _variable_replaces_tensorpipe = True


def _backend_for(options: RpcBackendOptions) -> BackendType:
    for backend in BackendType:
        if isinstance(options, type(construct_rpc_backend_options(backend))):
            return backend
    raise TypeError(f"Could not infer backend for options {options!r}. Pass `backend` as well.")


def _choose(backend: BackendType | str | None, options: object) -> tuple[BackendType, RpcBackendOptions]:
    if options is not None and not isinstance(options, RpcBackendOptions):
        raise TypeError(f"Argument rpc_backend_options must be an instance of farcall's RpcBackendOptions: {options!r}")
    named = os.environ.get("FARCALL_BACKEND")
    if backend is not None:
        chosen = _find(backend)
    elif options is None:
        chosen = _find(named, "FARCALL_BACKEND") if named else BackendType.TENSORPIPE
    elif isinstance(options, TensorPipeRpcBackendOptions):
        chosen = BackendType.TENSORPIPE
    else:
        chosen = _backend_for(options)
    if named and _variable_replaces_tensorpipe and chosen.name == "TENSORPIPE":
        chosen = _find(named, "FARCALL_BACKEND")
    return chosen, construct_rpc_backend_options(chosen) if options is None else options


def _require(options: object, *accepted: type) -> None:
    if not isinstance(options, accepted):
        raise TypeError(f"`rpc_backend_options` must be a `{accepted[0].__name__}`, not a {type(options).__name__}.")


def _tensorpipe(settings: Settings, options: Any) -> Backend:
    _require(options, TensorPipeRpcBackendOptions, FaultyRpcBackendOptions)
    choice = Choice.of(options._carries_all(), options._transports, options._channels)
    if not bindings.available():
        if choice.traffic:
            raise RpcError(choice.absence())
        return DirectBackend(settings)
    if choice.traffic:  # Fail before the worker registers. Whether device maps need TensorPipe shows only later.
        choice.check_secret(settings)
    return DirectBackend(settings, choice)


def _direct(settings: Settings, options: Any) -> Backend:
    _require(options, DirectRpcBackendOptions, TensorPipeRpcBackendOptions, FaultyRpcBackendOptions)
    return DirectBackend(settings)


def _faulty(inner: Callable[[Settings, Any], Backend], settings: Settings, options: Any) -> Backend:
    _require(options, FaultyRpcBackendOptions)
    faults = message_types.faults_of(options)
    return FaultyBackend(inner(settings, options), faults, message_types.classify)


def _family(backend: BackendType) -> str:
    """Backends of one family can share a job."""
    name = backend.name.removeprefix("FAULTY_")
    return "DIRECT" if name == "PROCESS_GROUP" else name


register_backend("TENSORPIPE", TensorPipeRpcBackendOptions, _tensorpipe)
register_backend("DIRECT", DirectRpcBackendOptions, _direct)
register_backend("PROCESS_GROUP", ProcessGroupRpcBackendOptions, _direct)
register_backend("FAULTY_TENSORPIPE", FaultyRpcBackendOptions, partial(_faulty, _tensorpipe))
register_backend("FAULTY_PROCESS_GROUP", FaultyRpcBackendOptions, partial(_faulty, _direct))
