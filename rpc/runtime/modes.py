"""torch keeps its modes for each thread. Here they are kept for each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled, is_inference_mode_enabled

from farcall.rpc import streams

from .tasks import TaskCoroutine

_C: Any = torch._C
_is_autocasting = _C._is_any_autocast_enabled
_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # For each of `_DEVICES`.
    autocast_depth: int  # The cache of cast weights is emptied when this returns to 0.
    autocast_cache: bool
    function_modes: tuple[object, ...]  # Such as that of `with torch.device(...)`.
    saved_tensors_hooks: tuple[Any, ...]  # Outermost first.


DEFAULT = Modes(True, False, ((False, torch.bfloat16), (False, torch.float16)), 0, True, (), ())


def are_default() -> bool:
    """A quick look at the three that change results."""
    return is_grad_enabled() and not (is_inference_mode_enabled() or _is_autocasting())


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _pop_saved_tensors_hooks() -> tuple[Any, ...]:
    """Only the innermost pair can be read."""
    hooks: tuple[Any, ...] = ()
    while (pair := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks = (pair, *hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    return hooks


def _push_saved_tensors_hooks(hooks: tuple[Any, ...]) -> None:
    for pair in hooks:
        _C._autograd._push_saved_tensors_default_hooks(*pair)


def current() -> Modes:
    depth, stacked = _autocast_depth(), _C._len_torch_function_stack()
    hooks = _pop_saved_tensors_hooks()
    if not (depth or stacked or hooks) and are_default():
        return DEFAULT
    _push_saved_tensors_hooks(hooks)
    return Modes(
        is_grad_enabled(),
        is_inference_mode_enabled(),
        tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES),
        depth,
        torch.is_autocast_cache_enabled(),
        tuple(map(_C._get_function_stack_at, range(stacked))),
        hooks,
    )


def _apply(modes: Modes) -> None:
    """All but inference mode, which has no setter."""
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    _pop_saved_tensors_hooks()
    _push_saved_tensors_hooks(modes.saved_tensors_hooks)
    _C._set_grad_enabled(modes.grad)
    for device, (enabled, dtype) in zip(_DEVICES, modes.autocast, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(modes.autocast_cache)
    if depth := _autocast_depth():
        torch.clear_autocast_cache()
    for _ in range(abs(modes.autocast_depth - depth)):
        torch.autocast_increment_nesting() if modes.autocast_depth > depth else torch.autocast_decrement_nesting()
    for mode in modes.function_modes:
        _C._push_on_torch_function_stack(mode)


class Using:
    """A block that runs in these modes, and leaves the thread as it found it, whatever the block has left open."""

    def __init__(self, modes: Modes = DEFAULT) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        self._outer = current()
        self._guard = _C._InferenceMode(self._modes.inference)  # Its exit puts back all of the dispatcher's state.
        self._guard.__enter__()
        _apply(self._modes)

    def __exit__(self, *_: object) -> None:
        self._guard.__exit__(None, None, None)
        _apply(self._outer)


class ThreadModes(Using):
    """Spans the life of a thread that runs calls, so that its modes can be put back for the price of a look."""

    def reset(self, keep_function_modes: bool = False) -> None:
        """`torch.set_default_device` is a function mode that is meant to last."""
        self._modes = DEFAULT._replace(function_modes=current().function_modes) if keep_function_modes else DEFAULT
        self.__exit__()
        self.__enter__()


class WithOwnModes(TaskCoroutine):
    """A coroutine that takes its modes and CUDA streams along when it is suspended, and brings them back after."""

    def __init__(self, coroutine: Any, modes: Modes, thread: ThreadModes) -> None:
        super().__init__(coroutine)
        self._modes, self._thread = modes, thread
        self._streams = streams.current()

    def _step(self, resume: Any, args: Sequence[object]) -> Any:
        try:
            if self._streams:
                streams.switch_to(self._streams)
            return self._step_in_modes(resume, args)
        finally:
            self._streams = streams.current()
            if self._streams:
                streams.switch_to(())

    def _step_in_modes(self, resume: Any, args: Sequence[object]) -> Any:
        torch.init_num_threads()
        if self._modes is not DEFAULT:
            with Using(self._modes):
                try:
                    return super()._step(resume, args)
                finally:
                    self._modes = current()
        try:
            return super()._step(resume, args)
        finally:
            if (modes := current()) is not DEFAULT:
                self._modes = modes
                self._thread.reset()
