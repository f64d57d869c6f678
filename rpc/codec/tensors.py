"""Takes tensors and arrays apart for the pickler, and puts them together again."""

from __future__ import annotations

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from farcall.backends.datapath import compiled
from farcall.backends.datapath.buffers import all_memory
from farcall.rpc import torch_private
from farcall.rpc.streams import dense_pieces

from .reducing import Reduced

INLINE_BYTES = 2048  # Up to this size a copy in the pickle is cheaper than a part.
PLACEHOLDER = PickleBuffer(bytearray(1))

DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN_DTYPES = (
    "float32", "int64", "uint8", "bool", "bfloat16", "float16", "float64", "int32", "int16", "int8", "uint16", "uint32",
    "uint64", "complex64", "complex128",
)  # fmt: skip
_PLAIN_ARRAY_CODES = "fdlB?ihbHILeFD"

# The first time that torch makes a tensor from a list, it imports modules under a C++ lock. If two calls did that at
# once, one would hold the GIL and wait for that lock, and the worker would freeze.
torch.tensor([0.0], device="cpu")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def bytes_spanned(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last, with any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether a dimension repeats the same elements, as after `expand`."""
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return False
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The view from which `expanded` makes this tensor again."""
    check_storage(tensor)
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def expanded(build: Callable[..., torch.Tensor], args: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """It is expanded in place, so that it is no view."""
    tensor = build(*args)
    return tensor.as_strided_(shape, tensor.expand(shape).stride())


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storage_of(data: torch.Tensor) -> torch.UntypedStorage:
    return data.untyped_storage()


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether it is one strided run of elements in a storage, unlike a sparse tensor or a wrapper around others."""
    is_wrapper = torch_private.dispatch_keys(tensor).has(torch.DispatchKey.Python)
    is_packed = tensor.dtype in (torch.quint4x2, torch.quint2x4)
    return tensor.layout is torch.strided and not (is_wrapper or is_packed or tensor.is_nested or tensor.is_meta)


def check_storage(tensor: torch.Tensor) -> None:
    """Refuse a strided tensor that reaches past the end of its storage. torch's operators would read other memory."""
    if not tensor.numel() or torch_private.is_zero_tensor(tensor):
        return
    offset = tensor.storage_offset() * tensor.itemsize
    span = tensor.nbytes if tensor.is_contiguous() else bytes_spanned(tensor)
    # A view of a storage with no memory has its offset for an address.
    if tensor.untyped_storage().nbytes() < offset + span or tensor.data_ptr() == offset:
        raise ValueError("the tensor's storage has been freed or shrunk")


def as_dense(tensor: torch.Tensor) -> torch.Tensor:
    """A strided tensor itself, if its elements are simply one stretch of memory. Otherwise a copy that is so."""
    if torch_private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor if tensor.is_contiguous() or is_dense(tensor) else tensor.contiguous()


class Parts:
    """Collects the memory of one message's tensors and arrays. The pickle has a `PLACEHOLDER` for each."""

    __slots__ = ("_memory", "_owners", "views")

    def __init__(self) -> None:
        self.views: list[memoryview] = []
        self._owners: list[object] = []
        self._memory = all_memory(self._owners)

    def add(self, address: int, size: int, owner: object) -> bytearray | PickleBuffer:
        if size > INLINE_BYTES:
            self._owners.append(owner)
        return self.add_view(self._memory[address - 1 : address - 1 + size])

    def add_view(self, view: memoryview) -> bytearray | PickleBuffer:
        if len(view) <= INLINE_BYTES:
            return bytearray(view)
        self.views.append(view)
        return PLACEHOLDER


def reduce_dense(tensor: torch.Tensor, size: int, parts: Parts) -> Reduced:
    """For a strided CPU tensor of `size` bytes. A view sends its own elements; a dense one keeps its strides."""
    if not size:
        return dense, (b"", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
    tensor = as_dense(tensor)
    # The storage keeps the memory alive. The tensor would not, after `tensor.data = other`.
    data = parts.add(tensor.data_ptr(), size, tensor.untyped_storage())
    if tensor.ndim == 1:
        return dense, (data, DTYPE_NAMES[tensor.dtype])
    # The stride of a dimension of one element can still say that an image has its channels last.
    strides = None if tensor.ndim < 4 and tensor.is_contiguous() else tensor.stride()
    return dense, (data, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), strides)


def take_apart_in_python(tensor: torch.Tensor, /) -> tuple[int, memoryview, str, tuple[int, ...]] | None:
    """Its address, bytes, dtype and shape, if it is of the most common kind. The extension takes a few more."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested or not tensor.is_cpu:
        return None
    if tensor.requires_grad or vars(tensor) or not tensor.is_contiguous() or tensor.ndim >= 4 or not tensor.numel():
        return None
    if as_dense(tensor) is not tensor:
        return None
    address = tensor.data_ptr()
    view = all_memory(tensor.untyped_storage())[address - 1 : address - 1 + tensor.nbytes]
    return address, view, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)


def dense_in_python(data: Any, dtype: str, shape: tuple[int, ...] | None = None, strides: Any = None) -> torch.Tensor:
    """`frombuffer` gives each tensor its own storage and version counter, and reshaping in place makes no view."""
    if shape is None:
        return torch.frombuffer(data, dtype=DTYPES[dtype])
    if not len(data):
        return torch.empty(0, dtype=DTYPES[dtype], device="cpu").reshape(shape).clone()
    flat = torch.frombuffer(data, dtype=DTYPES[dtype])
    return flat.resize_(shape) if strides is None else flat.as_strided_(shape, strides)


def _start_extension() -> str:
    """Returns why the extension cannot handle the tensors of this version of torch, or else nothing."""
    with torch.inference_mode(False), torch.DisableTorchFunction():
        samples = {name: torch.empty(1, dtype=DTYPES[name], device="cpu") for name in _PLAIN_DTYPES}
    arrays = {sample.dtype.str: sample for sample in (np.empty(1, code) for code in _PLAIN_ARRAY_CODES)}
    if compiled.extension.use_tensors(torch.Tensor, samples, np.ndarray, arrays, dense_in_python):
        return ""
    return f"torch {torch.__version__} has no DLPack table of a known version, so only the mailbox is compiled"


why_uncompiled = compiled.absence or _start_extension()
dense: Callable[..., torch.Tensor] = dense_in_python if why_uncompiled else compiled.extension.dense
take_apart = take_apart_in_python if why_uncompiled else compiled.extension.take_apart


def reduce_sparse(tensor: torch.Tensor) -> Reduced:
    """For a tensor that does not require grad. The pieces are dense tensors, which the pickler meets in turn."""
    if tensor.layout == torch.sparse_coo:
        return _coordinates, (*dense_pieces(tensor), tuple(tensor.shape), tensor.is_coalesced())
    return _compressed, (*dense_pieces(tensor), tuple(tensor.shape), tensor.layout)


def _coordinates(indices: torch.Tensor, values: torch.Tensor, shape: Any, coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)


def _compressed(
    outer: torch.Tensor, inner: torch.Tensor, values: torch.Tensor, shape: Any, layout: Any
) -> torch.Tensor:
    return torch.sparse_compressed_tensor(outer, inner, values, shape, layout=layout, check_invariants=False)


def pickles_itself(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass is more than a plain tensor with a type and attributes."""
    plain = (torch.Tensor, torch.nn.Parameter)
    special = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")
    own = [base for base in kind.__mro__ if base not in plain and base not in torch.Tensor.__mro__]
    return any(name in vars(base) for base in own for name in special)


def reduce_array(array: np.ndarray[Any, Any], parts: Parts) -> Reduced:
    """For an array that holds no objects. It arrives writable, whatever it is here."""
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    size = array.nbytes
    dtype = array.dtype
    shape = array.shape  # `ascontiguousarray` would give a scalar array one dimension.
    data: object
    if size <= INLINE_BYTES:
        data = bytearray(array.tobytes("F" if fortran else "C"))
    else:
        array = array if fortran else np.ascontiguousarray(array)
        data = parts.add(array.ctypes.data, size, array)
    return _array, (data, dtype.str if dtype.isbuiltin == 1 else dtype, shape, fortran)


def _array(data: Any, dtype: Any, shape: tuple[int, ...], fortran: bool) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, data, order="F" if fortran else "C")
