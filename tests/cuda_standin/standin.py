"""Gives each CUDA operator a body: its CPU kernel, run on the same raw memory in the order of the current stream."""

import ctypes
import itertools
import os
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

_CYCLES_A_MICROSECOND = 2000
# These run on the stream's thread, as all in-place operators do, so a wait that is missing shows as a wrong value. Any
# other first waits for the stream, since the size of its result may depend on the data.
_RUN_LATER = {"add", "mul", "sub", "mean", "sum", "pow", "eq", "div"}
# torch's own CUDA bodies of these call only the runtime.
_LEFT_ALONE = {
    "copy_", "empty", "empty_strided", "resize_", "set_", "record_stream", "_local_scalar_dense", "is_pinned",
    "_pin_memory", "is_set_to", "_to_sparse", "_efficientzerotensor",
}  # fmt: skip

_library = ctypes.CDLL(os.environ["CUDA_STANDIN"])
_library.standin_count.restype = ctypes.c_long
_launched = {}
_numbers = itertools.count()
_real_copy = torch.library.get_kernel("aten::copy_", "CUDA")


class Counts(NamedTuple):
    """Of this process."""

    syncs: int
    device_copies: int
    bytes_to_host: int
    bytes_to_device: int
    pinned_bytes: int
    driver_loads: int


def counts():
    return Counts(*map(_library.standin_count, range(len(Counts._fields))))


def fail_in_stream_order():
    """Launch a kernel that trips a device-side assert. After it, all that this process asks of a GPU fails."""
    _library.standin_fail(*_stream(torch.cuda.current_device()))


def _stream(gpu):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(gpu)), gpu


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _run(number):
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        _launched.pop(number)()


def _launch(gpu, kernel):
    """A kernel that is launched in inference mode may write to an inference tensor."""
    number = next(_numbers)
    _launched[number] = torch.inference_mode()(kernel)
    error = _library.standin_launch(*_stream(gpu), _run, ctypes.c_long(number))
    if error:
        raise torch.AcceleratorError(f"CUDA error: {error}")


def _sleep(cycles):
    _library.standin_sleep(*_stream(torch.cuda.current_device()), ctypes.c_long(cycles // _CYCLES_A_MICROSECOND))


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _gpu_of(arguments):
    devices = [each.device if _is_on_gpu(each) else each for each in tree_leaves(arguments)]
    gpus = {each.index for each in devices if isinstance(each, torch.device) and each.type == "cuda"} - {None}
    if len(gpus) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found GPUs {sorted(gpus)}")
    return gpus.pop() if gpus else torch.cuda.current_device()


def _on_host(value):
    """The same memory. It does not keep the tensor alive, so a missing `record_stream` can show."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not _is_on_gpu(value):
        return value
    storage = value.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=value.dtype).set_(raw, value.storage_offset(), value.shape, value.stride())
    return view.conj() if value.is_conj() else view


def _like(value, gpu):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=gpu)


def _in_place(operator, gpu, args, kwargs):
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    _launch(gpu, lambda: operator(*host_args, **host_kwargs))
    return args[0] if operator._schema.returns else None


def _into_outputs(operator, gpu, args, kwargs):
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    outputs = {each.name: kwargs[each.name] for each in operator._schema.arguments if each.is_out}
    results = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in outputs.items()}
    _library.standin_drain(*_stream(gpu))
    operator(*host_args, **host_kwargs | results)
    for output, result in zip(outputs.values(), results.values(), strict=True):
        _on_host(output if output.shape == result.shape else output.resize_(result.shape)).copy_(result)
    return tuple(outputs.values()) if len(outputs) > 1 else output


def _later(operator, gpu, args, kwargs):
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    output = _like(operator(*host_args, **host_kwargs), gpu)  # This first run only gives the shape.
    host_output = _on_host(output)
    _launch(gpu, lambda: host_output.copy_(operator(*host_args, **host_kwargs)))
    return output


def _at_once(operator, gpu, args, kwargs):
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    _library.standin_drain(*_stream(gpu))

    def moved(result):
        output = _like(result, gpu)
        if _is_on_gpu(output):
            _on_host(output).copy_(result)
        return output

    return tree_map(moved, operator(*host_args, **host_kwargs))


def _kernel_for(operator):
    if any(each.is_out for each in operator._schema.arguments):
        run = _into_outputs
    elif operator._schema.is_mutable:
        run = _in_place
    else:
        run = _later if operator._overloadpacket.__name__ in _RUN_LATER else _at_once
    return lambda *args, **kwargs: run(operator, _gpu_of((args, kwargs)), args, kwargs)


def _copy(keys, target, source, non_blocking=False):
    """torch's own copy launches a kernel, unless it can copy bytes."""
    is_alike = (target.dtype, target.shape, target.is_conj()) == (source.dtype, source.shape, source.is_conj())
    is_dense_alike = target.stride() == source.stride() and torch.ops.aten.is_non_overlapping_and_dense(target)
    can_copy_bytes = is_alike and (is_dense_alike or (target.is_contiguous() and source.is_contiguous()))
    if can_copy_bytes or target.device != source.device:
        return _real_copy.call_boxed(keys, target, source, non_blocking)
    return _in_place(torch.ops.aten.copy_.default, target.device.index, (target, source), {})


def _install():
    registry = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    registry.impl("copy_", _copy, "CUDA", with_keyset=True)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CUDA") and (has_kernel(name, "CPU") or "_foreach" in name):
            base, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            if base not in _LEFT_ALONE and not operator.is_view:
                registry.impl(operator, _kernel_for(operator), "CUDA")
    torch.cuda._sleep = _sleep
    return registry


with warnings.catch_warnings(action="ignore"):  # Of each kernel that is replaced.
    _registry = _install()
