"""Values to frames: pickle protocol 5, with tensors, arrays and references out of band."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from farcall.backends.base import DeviceMap
from farcall.backends.datapath.buffers import NoMemoryError, all_memory, size_of
from farcall.backends.interrupts import Allowed, Deferred, Reraising
from farcall.rpc.devices import CPU, reverse
from farcall.rpc.errors import RpcError, SerializationError
from farcall.rref.handle import RRef

from . import decoder, device_buffers, failures, library, local_classes, modules, tensors, ties, versions, wrappers
from .cached import Cached
from .lookup import MAIN_MODULES
from .message import Encoded, only_pickle
from .pickling_thread import this_thread as this_thread
from .reducing import PickledCall, Reduced, set_attributes

_PROLOGUE_BYTES = len(decoder.PROLOGUE)
_FIRST_MEMO = {id(each): (index, each) for index, each in enumerate(decoder.MEMOIZED)}
_STRIDED = torch.strided
_TENSOR = torch.Tensor
_registered = copyreg.dispatch_table
_dump = pickle.Pickler.dump  # cloudpickle's own hides a RecursionError.


class LimitError(RpcError):
    pass


@dataclass(frozen=True, slots=True)
class Terms:
    """What holds for the requests, or for the replies, that one worker sends to another."""

    sender: str
    receiver: str
    is_reply: bool
    is_to_self: bool
    device_map: DeviceMap
    max_message_bytes: int
    max_tensors: int
    other_map: DeviceMap = field(default_factory=dict)  # For the sender's messages of the other kind.
    maps_the_cpu: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "maps_the_cpu", CPU in self.device_map)

    def advice_for_unmapped(self, device: torch.device) -> str:
        """Suggests the device that the tensor may have come from, or else one that the map has not used."""
        guesses = (self.other_map.get(device, device), *(torch.device("cuda", index) for index in range(64)))
        entry = {device: next(each for each in guesses if each not in self.device_map.values())}
        caller = self.receiver if self.is_reply else self.sender
        callee = self.sender if self.is_reply else self.receiver
        known = self.device_map
        if self.is_reply:  # The caller declares the map, in the direction of its requests.
            known = reverse(known)
            entry = reverse(entry)
        return (
            f"it holds a tensor on {device}, and there is no device mapping for that. Send tensor.cpu(), or on "
            f"{caller!r} add options.set_device_map({callee!r}, {_as_text(entry)}) before init_rpc."
        ) + (f" That map has {_as_text(known)} so far." if known else "")


def _as_text(device_map: DeviceMap) -> str:
    return repr({str(source): str(target) for source, target in device_map.items()})


class Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    """Reused from message to message, since making one costs more than pickling a small call."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, 5, self._buffers.append)
        self._file.write(decoder.PROLOGUE)
        self.memo: Any = _FIRST_MEMO  # Assigning copies it.
        self._parts = tensors.Parts()
        # An object that is locked for this message adds a function that unlocks it. The parts are copied before that.
        self.releases: list[Callable[[], object]] = []
        self._reset()

    def _reset(self) -> None:
        self._runs_user_code = False  # Whether an object was met whose class decides how it is pickled and rebuilt.
        self._met_objects = False  # Whether anything but plain data was met.
        self._made_temporaries = False  # Whether the memo may hold the last reference to such an object.
        self._handles: list[RRef[Any]] = []
        self._differentiable: list[torch.Tensor] = []
        self._device_tensors: device_buffers.DeviceBufferBuilder | None = None
        self._takes_any_map = False
        self._ties = ties.Ties()
        # The addresses of the tensors that must arrive resizable, and of those among them that were pickled too early.
        self._resizable: set[int] = set()
        self._resizable_too_late: set[int] = set()
        self._bytes = 0
        self._count = 0
        self.globals_ref.clear()

    def encode(self, value: object, terms: Terms, in_context: bool = False) -> Encoded:
        """`in_context` says that gradients are to flow back. After an exception the encoder must not be used again."""
        self._terms = terms
        self._in_context = in_context
        outer = this_thread.encoder
        with Deferred():
            this_thread.encoder = self
            try:
                with Reraising(), Allowed():
                    data = self._pickle(value)
                if not (self._met_objects or self._buffers) and len(data) <= terms.max_message_bytes:
                    return only_pickle(data)
                encoded = self._collect(data)
                return encoded.copied() if self.releases else encoded
            finally:
                this_thread.encoder = outer
                while self.releases:
                    release = self.releases.pop(0)
                    release()

    def _pickle(self, value: object) -> bytes:
        _dump(self, value)
        if self._resizable_too_late:
            self._append(PickledCall(modules.make_resizable, self._ties.at(self._resizable_too_late)))
        if self._ties.inner:
            nestings = self._ties.nestings()
            if nestings:
                self._append(PickledCall(ties.nest, nestings))
        data = self._file.getvalue()
        self._file.seek(_PROLOGUE_BYTES)
        self._file.truncate()
        # The collector may read the memo while it is being emptied, and crash, if a destructor runs at that moment.
        # The copy keeps the objects alive until the memo has been replaced.
        temporaries = self.memo.copy() if self._made_temporaries else None
        self.memo = _FIRST_MEMO
        del temporaries
        return data

    def _append(self, call: PickledCall) -> None:
        """A second pickle with the same memo is spliced on, and its value dropped."""
        self._replace_stop(pickle.MARK)
        _dump(self, call)
        self._replace_stop(pickle.POP_MARK + pickle.STOP)

    def _replace_stop(self, opcodes: bytes) -> None:
        self._file.seek(-1, io.SEEK_CUR)
        self._file.write(opcodes)

    def _collect(self, data: bytes) -> Encoded:
        parts: list[Any] = self._host_parts() if self._buffers else []
        if self._device_tensors is not None:
            manifest, buffers = self._device_tensors.take()
            data = decoder.device_prologue(manifest, is_plain=not self._runs_user_code) + data
            parts += buffers
        size = len(data) + size_of(parts)
        self._check_limits(size, len(parts))
        encoded = Encoded(data, parts, size, self._handles, self._differentiable)
        self._reset()
        return encoded

    def _host_parts(self) -> list[memoryview]:
        views = self._parts.views
        self._parts = tensors.Parts()
        if len(views) < len(self._buffers):  # Other libraries' objects have buffers among them.
            own = iter(views)
            views = [next(own) if buffer is tensors.PLACEHOLDER else buffer.raw() for buffer in self._buffers]
            views = [memoryview(bytearray(view)) if view.readonly else view for view in views]
        self._buffers.clear()
        return views

    def _admit(self, size: int) -> None:
        self._bytes += size
        self._count += 1
        self._check_limits(self._bytes, self._count)

    def _check_limits(self, size: int, count: int) -> None:
        terms = self._terms
        if size > terms.max_message_bytes:
            raise LimitError(
                f"it is over max_message_bytes ({terms.max_message_bytes}). Split it, or raise that option."
            )
        if count > terms.max_tensors:
            raise LimitError(f"it is over max_tensors ({terms.max_tensors}). Split it, or raise that option.")

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _TENSOR and kind not in _registered:
            self._met_objects = True
            pieces = None if self._terms.maps_the_cpu or self._resizable else tensors.take_apart(value)
            if pieces is not None:
                address, view, dtype, shape = pieces
                if self._ties.by_address.setdefault(address, value) is value:
                    self._admit(len(view))
                    return tensors.dense, (self._parts.add_view(view), dtype, shape)
            plain = value.layout is _STRIDED and not (value.is_quantized or value.is_nested or value.is_meta)
            plain = plain and not (value.requires_grad or value.__dict__)
            if plain and self._ties.by_address.setdefault(value.data_ptr(), value) is value:
                return self._place(value)
            self._made_temporaries = True
            return self._reduce_tensor(value)
        if kind is FunctionType and value in _REBUILDERS:
            return NotImplemented
        self._met_objects = True
        self._made_temporaries = True
        if kind is np.ndarray and not value.dtype.hasobject and value.dtype.itemsize and kind not in _registered:
            self._admit(value.nbytes)
            return tensors.reduce_array(value, self._parts)
        if kind is FunctionType or kind is Cached or issubclass(kind, type):
            return self._reduce_definition(value)
        reduced = library.reduce(value)
        if reduced is not NotImplemented:
            return reduced
        self._runs_user_code = True
        if issubclass(kind, SPECIAL):
            return self._reduce_special(value)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        if getattr(value, "__module__", None) in MAIN_MODULES:
            by_name = self._reduce_main(value)
            if by_name is not None:
                return by_name
        wrapper = wrappers.reduce(value)
        if wrapper is not None:
            return wrapper
        return self._by_value(value, super().reducer_override(value))

    def _by_value(self, value: Any, reduced: Any) -> Any:
        """`reduced` is cloudpickle's, for a function or a class."""
        return local_classes.versioned(value, reduced)

    def _reduce_main(self, value: Any) -> Reduced | None:
        return decoder.reduce_main(value)

    def _reduce_special(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # No gradient can flow back through a reducer from `copyreg`, so it is passed over where one has to.
            if type(value) in _registered and not (self._in_context and value.requires_grad):
                return NotImplemented
            if tensors.pickles_itself(type(value)):
                return self._left_to_torch(value)
            return self._reduce_tensor(value)
        if isinstance(value, RRef):
            self._handles.append(value)
            return decoder.handle, (len(self._handles) - 1,)
        if isinstance(value, device_buffers.AlongAnyMap):
            self._takes_any_map = True
            return NotImplemented
        if isinstance(value, torch.Future):
            raise TypeError("Can not pickle torch.futures.Future. Wait for it, or use @rpc.functions.async_execution")
        if type(value) in _registered:
            return NotImplemented
        if isinstance(value, modules.SCRIPT_KINDS):
            return modules.reduce_script(value)
        if isinstance(value, torch.UntypedStorage):
            data = tensors.bytes_of(value)
            if data.data_ptr() not in self._ties.by_address:  # Otherwise it stays the storage of that earlier tensor.
                self._keep_resizable([data])
            return tensors.storage_of, (data,)
        self._keep_resizable(modules.buffers_of(value))
        return modules.reduce(value)

    def _keep_resizable(self, wanted: list[torch.Tensor]) -> None:
        with torch.DisableTorchFunctionSubclass():
            addresses = {each.data_ptr() for each in wanted} - self._resizable
        addresses.discard(0)  # An empty tensor always arrives resizable.
        self._resizable |= addresses
        self._resizable_too_late |= {each for each in addresses if each in self._ties.by_address}

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        with torch.DisableTorchFunctionSubclass():
            if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
                if not (tensor.is_meta or tensor.is_cpu):
                    raise TypeError(f"quantized and nested tensors travel from the CPU only, not {tensor.device}")
                return self._left_to_torch(tensor)
            data = tensor.detach()
            if data.is_mkldnn:
                build = torch.Tensor.to_mkldnn
                args = (data.to_dense(),)
            elif data.layout is not _STRIDED:
                build, args = tensors.reduce_sparse(data)
            else:
                build, args = self._ties.add(tensor) or self._place(data)
            index = None
            if tensor.requires_grad:
                index = len(self._differentiable)
                self._differentiable.append(tensor)
            subclass = None if type(tensor) is _TENSOR else type(tensor)
            reduced = (decoder.typed, (build, args, subclass, index))
            return (*reduced, vars(tensor), None, None, set_attributes) if vars(tensor) else reduced

    def _left_to_torch(self, tensor: torch.Tensor) -> Any:
        if self._in_context and tensor.requires_grad and not tensor.is_meta:
            raise TypeError(
                f"gradients cannot flow back to a {type(tensor).__name__} that torch pickles itself; detach it"
            )
        with torch.DisableTorchFunctionSubclass():
            if tensors.has_own_memory(tensor):
                tensors.check_storage(tensor)
        return NotImplemented

    def _place(self, tensor: torch.Tensor) -> Reduced:
        """For a strided tensor that does not require grad."""
        if tensors.is_expanded(tensor):
            return tensors.expanded, (*self._place(tensors.without_repeats(tensor)), tuple(tensor.shape))
        reduced = self._apply_device_map(tensor)
        return (modules.resizable, reduced) if tensor.data_ptr() in self._resizable else reduced

    def _apply_device_map(self, tensor: torch.Tensor) -> Reduced:
        self._admit(tensor.nbytes)
        source = tensor.device
        terms = self._terms
        target = terms.device_map.get(source, source if tensor.is_cpu or terms.is_to_self else None)
        if target is None and self._takes_any_map:
            target = terms.other_map.get(source, CPU)
        if target is None:
            raise LimitError(terms.advice_for_unmapped(source))
        if source == target == CPU:
            return tensors.reduce_dense(tensor, tensor.nbytes, self._parts)
        if not tensor.nbytes:
            return decoder.empty_tensor, (tensors.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), str(target))
        if self._device_tensors is None:
            self._device_tensors = device_buffers.DeviceBufferBuilder()
        return decoder.device_tensor, (self._device_tensors.add(tensor, target),)


class WithMethods:
    """A message to a service. On arrival it brings up to date the notebook globals that the service may use."""

    def __init__(self, body: object, methods: versions.Definition) -> None:
        self._body = body
        self._methods = methods

    def __reduce__(self) -> Reduced:
        versions.definitions.mention(self._methods)
        return decoder.after_fetching, (self._methods.name, self._methods.version, self._body)


def apart(data: bytes) -> memoryview:
    """A large pickle as a part, without a copy."""
    start = np.frombuffer(data, np.uint8).ctypes.data - 1
    return all_memory(data)[start : start + len(data)]


# These go by name, and messages name them so often that the search for how to send them is skipped.
_REBUILDERS = {tensors._array, tensors.expanded, modules.resizable}
_REBUILDERS |= {decoder.handle, decoder.from_main, decoder.typed, decoder.device_tensor}
SPECIAL = (
    torch.Tensor,
    RRef,
    device_buffers.AlongAnyMap,
    torch.Future,
    torch.nn.Module,
    torch.UntypedStorage,
    *modules.SCRIPT_KINDS,
)


def encoding_error(error: BaseException, what: str, sender: str) -> Exception:
    """`what` names the value, the function and the worker that runs it."""
    gpu_failure = device_buffers.gpu_failure(error, sender)
    if gpu_failure is not None:
        kind, text = gpu_failure
        return kind(f"Cannot send {what}: {text}")
    if type(error) is NoMemoryError:
        return RpcError(f"Cannot send {what}: {error}. {decoder.MAKE_ROOM}")
    if type(error) is LimitError:
        return RpcError(f"Cannot send {what}: {error}")
    if type(error) is RecursionError:
        return SerializationError(f"Cannot pickle {what}: the value is nested too deeply. Flatten it.")
    text = failures.describe(error).rstrip(".: ")
    if issubclass(type(error), MemoryError) or "can't allocate memory" in text:  # The second is torch's.
        return RpcError(f"Cannot send {what}: there is not enough memory to pickle it ({text}). {decoder.MAKE_ROOM}")
    # farcall's own refusals already say what to do.
    advice = "" if ": Can not pickle" in text else " Send plain data, or keep the object behind an RRef."
    if "generator' object" in text:
        advice = " To get a generator's items, use rpc.stream or ref.stream()."
    return SerializationError(f"Cannot pickle {what}: {text}.{advice}")
