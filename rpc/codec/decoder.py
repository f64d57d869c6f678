"""Frames to values. The functions here are those that the encoder names in its pickles."""

from __future__ import annotations

import pickle
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import NoMemoryError, size_text
from farcall.rpc import streams, torch_private
from farcall.rpc.errors import RpcError, SerializationError
from farcall.rref.handle import RRef

from . import code, device_buffers, failures, lookup, origins, tensors, versions
from .reducing import PickledCall, Reduced
from .shared_globals import Bindings, SharedGlobals

# Naming a function in a pickle costs an import on each side, which is most of the time for a small tensor. So these
# are passed to `loads` as the first buffers, and each pickle begins by putting them in its memo. The fast pickler's C
# code relies on the places of the first two.
MEMOIZED: tuple[Callable[..., Any], ...] = (tensors.dense, np.ndarray, code.make_function)
PROLOGUE: bytes = (pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP) * len(MEMOIZED)
# This byte ends a pickle that names nothing else. Loading it runs no user code, and needs no `Incoming`.
SELF_CONTAINED = 0
MAKE_ROOM = "Send it in pieces, or free some memory there."


class Sender(Protocol):
    """Where the names of the sender's `__main__` come from, if this process lacks them."""

    shared_globals: SharedGlobals

    def fetch(self, name: str, version: int, bindings: Bindings) -> Any:
        """Adds the globals that the definition uses to `bindings`."""


class Incoming:
    """What the rebuilders below need to know of the message that is being unpickled."""

    __slots__ = (
        "adopt",
        "bindings",
        "device_tensors",
        "handles",
        "is_for_any_stream",
        "marks",
        "parts",
        "relocate",
        "sender",
    )

    def __init__(
        self,
        sender: Sender,
        parts: Sequence[Part],
        handles: Sequence[RRef[Any]],
        adopt: Callable[[int, torch.Tensor], torch.Tensor] | None,
        bindings: Bindings | None = None,
    ) -> None:
        """`bindings` gets the notebook globals that the message's functions and classes use."""
        self.sender = sender
        self.parts = parts
        self.handles = handles
        self.adopt = adopt  # Joins a tensor that requires grad to the distributed graph.
        self.bindings = {} if bindings is None else bindings
        self.device_tensors: dict[int, torch.Tensor] = {}  # The tensors that came in device buffers, by number.
        self.is_for_any_stream = False  # Whether another thread will take the value, on a CUDA stream not yet known.
        self.marks: streams.Marks | None = None  # Set if the tensors were made on other streams than the current ones.
        self.relocate: Callable[[str], str] = str  # For a value that was encoded before its receiver was known.

    def decode(self, data: bytes | memoryview) -> Any:
        outer = _this_thread.message
        try:
            _this_thread.message = self
            return pickle.loads(data, buffers=(*MEMOIZED, *self.parts) if self.parts else MEMOIZED)
        finally:
            _this_thread.message = outer


class _DecodingThread(threading.local):
    message: Incoming = None  # type: ignore[assignment]


_this_thread = _DecodingThread()


def handle(index: int) -> RRef[Any]:
    return _this_thread.message.handles[index]


def from_main(name: str, version: int, origin: origins.DefinitionId | None) -> Any:
    if origin is not None and origin.process == origins.this_process():
        found = origins.sent.get(origin.number, lookup.MISSING)
    else:
        found = lookup.find(sys.modules[lookup.MAIN], name.split("."))
    if found is not lookup.MISSING:
        return found
    message = _this_thread.message
    return message.sender.fetch(name, version, message.bindings)


def after_fetching(name: str, version: int, body: object) -> object:
    """Rebuilds an `encoder.WithMethods`."""
    message = _this_thread.message
    message.sender.fetch(name, version, message.bindings)
    return body


def reduce_main(value: object) -> Reduced | None:
    """For a function or class whose module is `__main__`, if it has a name there."""
    name = lookup.main_name(value)
    if name is None:
        return None
    return from_main, (name, versions.definitions.of(name, value).version, origins.of_fetched.get(value))


def this_message() -> Incoming:
    return _this_thread.message


def globals_of_sender() -> SharedGlobals:
    return _this_thread.message.sender.shared_globals


def typed(build: Callable[..., torch.Tensor], args: Any, kind: Any, index: int | None) -> torch.Tensor:
    """`kind` is its subclass, if any. A tensor has an index if it requires grad."""
    tensor = build(*args)
    if kind is None:
        tensor.requires_grad = index is not None
    else:
        tensor = torch_private.make_subclass(kind, tensor, index is not None)
    adopt = _this_thread.message.adopt
    return tensor if index is None or adopt is None else adopt(index, tensor)


def retyped(data: torch.Tensor, is_parameter: bool, index: int | None) -> torch.Tensor:
    """The fast pickler's short form of `typed`."""
    if is_parameter:
        data = torch_private.make_subclass(torch.nn.Parameter, data, False)
    if index is None:
        return data
    data.requires_grad = True
    adopt = _this_thread.message.adopt
    return data if adopt is None else adopt(index, data)


def device_prologue(manifest: device_buffers.Manifest, is_plain: bool) -> bytes:
    """Opcodes that unpack the device buffers, which are a message's last parts. They leave stack and memo alone.

    `is_plain` says that none of the program's code will see the tensors while they are unpickled.
    """
    data = pickle.dumps((manifest, is_plain))
    function = pickle.GLOBAL + f"{__name__}\n{_unpack_buffers.__name__}\n".encode()
    return function + pickle.BINBYTES + struct.pack("<I", len(data)) + data + pickle.TUPLE1 + pickle.REDUCE + pickle.POP


def _unpack_buffers(data: bytes) -> None:
    incoming = _this_thread.message
    manifest, is_plain = pickle.loads(data)
    manifest = [(incoming.relocate(target), entries) for target, entries in manifest]
    buffers = incoming.parts[-len(manifest) :]
    if not (is_plain and incoming.is_for_any_stream):
        incoming.device_tensors = device_buffers.unpack(manifest, buffers)
        return
    # The stream that takes the tensors should not have to wait for the default one, so they are made on another.
    gpus = [torch.device(target) for target, _ in manifest if target != "cpu"]
    with streams.UsingStreams([streams.for_transfers(gpu).arrivals for gpu in gpus]):
        incoming.device_tensors = device_buffers.unpack(manifest, buffers)
        incoming.marks = streams.mark()
    if incoming.marks is not None:
        incoming.marks.follow(None)


def device_tensor(number: int) -> torch.Tensor:
    return _this_thread.message.device_tensors[number]


def empty_tensor(dtype: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
    return device_buffers.empty(dtype, shape, _this_thread.message.relocate(device))


class Undelivered(PickledCall):
    """Stands in for the value of a message whose parts were dropped, and fails when it is unpickled."""

    def __init__(self, size: int, worker: str) -> None:
        super().__init__(_raise, MemoryError, f"{worker!r} has not enough memory for its {size_text(size)}")


class TransferFailed(PickledCall):
    """Like `Undelivered`, for a message whose device buffers could not be moved because of an error on this worker."""

    def __init__(self, error: BaseException, worker: str) -> None:
        other = (RpcError, f"its GPU tensors could not be moved on {worker!r} ({failures.describe(error)}).")
        kind, text = device_buffers.gpu_failure(error, worker) or other
        super().__init__(_raise, _DeviceTransferError, kind, text)


class _DeviceTransferError(Exception):
    def __init__(self, kind: type[Exception], text: str) -> None:
        super().__init__(text)
        self.kind = kind  # The call ends with an error of this type.


def _raise(kind: type[Exception], *args: object) -> NoReturn:
    raise kind(*args)


def decoding_error(error: BaseException, what: str, size: int, receiver: str) -> Exception:
    """`what` names the value, the function and the worker that runs it."""
    if type(error) is _DeviceTransferError:
        return error.kind(f"Cannot deliver {what}: {error}")
    gpu_failure = device_buffers.gpu_failure(error, receiver)
    if gpu_failure is not None:
        kind, text = gpu_failure
        return kind(f"Cannot deliver {what}: {text}")
    if type(error) is MemoryError:
        return RpcError(f"Cannot deliver {what}: {str(error) or NoMemoryError(size)}. {MAKE_ROOM}")
    if issubclass(type(error), SerializationError):
        return SerializationError(f"Cannot unpickle {what}. {failures.text_of(error)}")
    advice = "Check its __reduce__ and __setstate__."
    if issubclass(type(error), AttributeError | ImportError):
        advice = (
            "The RPC pickler does not serialize the code of importable functions and classes. "
            "Define them on both workers."
        )
    return SerializationError(f"Cannot unpickle {what}: {failures.describe(error)}. {advice}")
