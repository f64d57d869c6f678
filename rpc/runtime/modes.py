"""torch keeps its modes for each thread. Here they are kept for each call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import cuda, is_grad_enabled, is_inference_mode_enabled

from farcall.rpc import streams, torch_private
from farcall.rpc.torch_private import Switch

_DEVICES = ("cpu", "cuda")


def _forbid_saved_tensors_hooks(message: str | None) -> None:
    if message is None:
        torch_private.allow_saved_tensors_hooks()
    else:
        torch_private.forbid_saved_tensors_hooks(message)


_HOOKS_SWITCH = Switch(torch_private.why_saved_tensors_hooks_are_forbidden, _forbid_saved_tensors_hooks, None)
_SWITCHES = [*torch_private.switches(), _HOOKS_SWITCH]
_GETTERS = [switch.get for switch in _SWITCHES]


def _excluded_keys() -> int:
    """The parts of the dispatcher that are turned off, as `no_dispatch` does, and as autocast is by default."""
    keys: int = torch_private.excluded_keys().raw_repr()
    return keys


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # For each of `_DEVICES`.
    autocast_depth: int  # The cache of cast weights is emptied when this returns to 0.
    autocast_cache: bool
    function_modes: tuple[Any, ...]  # Such as that of `with torch.device(...)`.
    dispatch_modes: tuple[Any, ...]  # Such as that of a `FlopCounterMode`.
    default_device: Any
    saved_tensors_hooks: tuple[Any, ...]  # Outermost first.
    switches: tuple[Any, ...]  # For each of `_SWITCHES`.
    excluded_keys: int


DEFAULT = Modes(
    grad=True,
    inference=False,
    autocast=((False, torch.bfloat16), (False, torch.float16)),
    autocast_depth=0,
    autocast_cache=True,
    function_modes=(),
    dispatch_modes=(),
    default_device=None,
    saved_tensors_hooks=(),
    switches=tuple(switch.default for switch in _SWITCHES),
    excluded_keys=torch_private.usual_excluded_keys(inference=False),
)
_EXCLUDED_BY_INFERENCE = torch_private.usual_excluded_keys(inference=True)


def are_default() -> bool:
    """A quick look at the three modes that change results."""
    return is_grad_enabled() and not (is_inference_mode_enabled() or torch_private.is_autocasting())


def make_ordinary_tensors() -> bool:
    """Unlike `are_default`, this also notices a `with torch.device(...)`, a `FakeTensorMode` and the like."""
    return are_default() and not (torch_private.count_function_modes() or torch_private.count_dispatch_modes())


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _pop_saved_tensors_hooks() -> tuple[Any, ...]:
    """torch shows only the innermost pair, so reading them all means taking them off."""
    hooks: tuple[Any, ...] = ()
    while True:
        pair = torch_private.top_saved_tensors_hooks(True)
        if pair is None:
            return hooks
        hooks = (pair, *hooks)
        torch_private.pop_saved_tensors_hooks()


def _push_saved_tensors_hooks(hooks: tuple[Any, ...]) -> None:
    for pair in hooks:
        torch_private.push_saved_tensors_hooks(*pair)


def current() -> Modes:
    depth = _autocast_depth()
    function_modes = torch_private.count_function_modes()
    dispatch_modes = torch_private.count_dispatch_modes()
    hooks = _pop_saved_tensors_hooks()
    switches = tuple(map(operator.call, _GETTERS))
    excluded_keys = _excluded_keys()
    if not (depth or function_modes or dispatch_modes or hooks) and are_default():
        if switches == DEFAULT.switches and excluded_keys == DEFAULT.excluded_keys:
            return DEFAULT
    _push_saved_tensors_hooks(hooks)
    return Modes(
        is_grad_enabled(),
        is_inference_mode_enabled(),
        tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES),
        depth,
        torch.is_autocast_cache_enabled(),
        tuple(map(torch_private.function_mode_at, range(function_modes))),
        tuple(map(torch_private.dispatch_mode_at, range(dispatch_modes))),
        getattr(torch_private.default_device_holder, "device_context", None),
        hooks,
        switches,
        excluded_keys,
    )


def without_blocks() -> Modes:
    """The default modes, with the device that `torch.set_default_device` has given this thread."""
    device = getattr(torch_private.default_device_holder, "device_context", None)
    return DEFAULT if device is None else DEFAULT._replace(function_modes=(device,), default_device=device)


def _apply(modes: Modes) -> None:
    """Set all but inference mode and the excluded keys, which have no setters."""
    while torch_private.count_function_modes():
        torch_private.pop_function_mode()
    while torch_private.count_dispatch_modes():
        torch_private.pop_dispatch_mode(None)
    _pop_saved_tensors_hooks()
    _forbid_saved_tensors_hooks(None)
    _push_saved_tensors_hooks(modes.saved_tensors_hooks)
    for switch, value in zip(_SWITCHES, modes.switches, strict=True):
        switch.set(value)
    torch.set_grad_enabled(modes.grad)
    for device, (enabled, dtype) in zip(_DEVICES, modes.autocast, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(modes.autocast_cache)
    depth = _autocast_depth()
    if depth:
        torch.clear_autocast_cache()
    while depth < modes.autocast_depth:
        depth = torch.autocast_increment_nesting()
    while depth > modes.autocast_depth:
        depth = torch.autocast_decrement_nesting()
    for mode in modes.function_modes:
        torch_private.push_function_mode(mode)
    for mode in modes.dispatch_modes:
        torch_private.push_dispatch_mode(mode)
    torch_private.default_device_holder.device_context = modes.default_device


class UsingModes:
    """A block that runs in these modes, and leaves the thread as it found it, whatever the block has left open."""

    def __init__(self, modes: Modes = DEFAULT) -> None:
        self._modes = modes
        self.left = modes  # Afterwards, the modes that the block has left open.

    def __enter__(self) -> None:
        self._outer = current()
        # Its exit puts back all of the dispatcher's keys.
        self._guard = torch_private.InferenceGuard(self._modes.inference)
        self._guard.__enter__()
        self._keys_guard: Any = None
        if self._modes is DEFAULT and self._outer is DEFAULT:
            return
        _apply(self._modes)
        if _excluded_keys() != self._modes.excluded_keys:
            excluded = torch.DispatchKeySet.from_raw_repr(self._modes.excluded_keys)
            self._keys_guard = torch_private.KeysGuard(torch_private.included_keys(), excluded)
            self._keys_guard.__enter__()

    def __exit__(self, *_: object) -> None:
        self.left = current()
        if self._keys_guard is not None:
            self._keys_guard.__exit__(None, None, None)
        if self._outer is not DEFAULT or self.left is not DEFAULT:
            _apply(self._outer)
        self._guard.__exit__(None, None, None)


class ThreadModes(UsingModes):
    """A block around all that a thread runs. It costs a call nothing, unless that leaves a mode that must be reset."""

    def reset(self, keep_function_modes: bool = False) -> None:
        """`torch.set_default_device` is a function mode that is meant to last, and so may a dispatch mode be."""
        self._modes = DEFAULT
        if keep_function_modes:
            left = current()
            self._modes = DEFAULT._replace(
                function_modes=left.function_modes,
                dispatch_modes=left.dispatch_modes,
                default_device=left.default_device,
            )
        self.__exit__()
        self.__enter__()


def _current_gpu() -> int:
    return cuda.current_device() if cuda.is_initialized() else 0


def _switch_to(gpu: int, current_streams: Sequence[cuda.Stream]) -> None:
    if not cuda.is_initialized():
        return
    streams.switch_to(current_streams)
    if cuda.current_device() != gpu:
        torch_private.exchange_device(gpu)  # Unlike `set_device`, this makes no context on a GPU that is not in use.


class OwnModes:
    """The modes, the current GPU and the CUDA streams of a generator or a coroutine.

    They are in force during each of its steps, on whichever thread that runs, and at no other time.
    """

    def __init__(self, modes: Modes, thread: ThreadModes | None = None) -> None:
        """`thread` is that of an event loop, which is in the default modes between steps. That saves time."""
        self._modes = modes
        self._thread = thread
        self._gpu = _current_gpu()
        self.streams = streams.current()

    def have_guard_on_thread(self) -> bool:
        """Whether a guard such as `no_dispatch` is open. It points to the state of the thread that opened it."""
        usual = _EXCLUDED_BY_INFERENCE if self._modes.inference else DEFAULT.excluded_keys
        return bool(self._modes.excluded_keys & ~usual)

    def step(self, function: Callable[..., Any], *args: object) -> Any:
        outer_gpu = _current_gpu()
        outer_streams = streams.current()
        try:
            _switch_to(self._gpu, self.streams)
            return self._step_in_modes(function, args)
        finally:
            self._gpu = _current_gpu()
            self.streams = streams.current()
            _switch_to(outer_gpu, outer_streams)

    def _step_in_modes(self, function: Callable[..., Any], args: Sequence[object]) -> Any:
        if self._modes is not DEFAULT or self._thread is None:
            block = UsingModes(self._modes)
            try:
                with block:
                    return function(*args)
            finally:
                self._modes = block.left
        try:
            return function(*args)
        finally:
            self._modes = current()
            if self._modes is not DEFAULT:
                self._thread.reset()
