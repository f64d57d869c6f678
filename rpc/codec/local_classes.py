"""Classes that travel by value. cloudpickle keeps one of each in a process, but resets it at every arrival.

Here a class carries a version, which its sender renews when it finds the class changed. An arrival applies only a
version that is new to this process, and never to the process that defined the class.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from farcall.backends.locks import locked
from farcall.rref.handle import RRef

from . import lookup, skeletons, wrappers
from .cached import Cached
from .contents import Contents

_Process = tuple[int, bytes]  # Its pid, which tells forks apart, and a random token, which tells hosts apart.
Version = tuple[_Process, int]  # The process that renewed it, and a number that rises there.

_BY_VALUE = frozenset(map(id, (str, bytes, int, float, complex, bool, CodeType)))
_BY_IDENTITY = (type, ModuleType, RRef, logging.Logger)
_CACHES = ("__slotnames__", "_abc_impl")  # Python fills these in as a class is used.
_token = os.urandom(8)
_numbers = itertools.count(1)


class _ClassHistory:
    """The versions of one class that this process has made or received."""

    def __init__(self, is_defined_here: bool) -> None:
        self.is_defined_here = is_defined_here
        self.lock = threading.RLock()
        self._arrived: set[str] = set()  # The attributes that came with the last version.
        self._fingerprint: int | None = None
        self._version: Version = ((0, b""), 0)  # The version that the fingerprint stands for.
        self._newest: dict[_Process, int] = {}

    @locked
    def version_at(self, fingerprint: int) -> Version:
        if fingerprint != self._fingerprint:
            self._record(fingerprint, (os.getpid(), _token), next(_numbers))
        return self._version

    @locked
    def apply_if_new(self, cls: type, version: Version, set_state: Callable[[type, Any], object], state: Any) -> None:
        process, number = version
        if number > self._newest.get(process, 0):
            attributes = set(state[0])
            set_state(cls, state)
            for name in (self._arrived - attributes) & vars(cls).keys():
                delattr(cls, name)
            self._arrived = attributes
            self._record(_fingerprint(cls), process, number)

    def _record(self, fingerprint: int, process: _Process, number: int) -> None:
        self._fingerprint = fingerprint
        self._version = (process, number)
        self._newest[process] = number


_histories: weakref.WeakKeyDictionary[type, _ClassHistory] = weakref.WeakKeyDictionary()


def versioned(cls: Any, reduced: Any) -> Any:
    """`reduced` is cloudpickle's. For a class by value, it makes or finds the class and then sets its state."""
    if not issubclass(type(cls), type) or reduced is NotImplemented or len(reduced) <= 2:
        return reduced
    make, args, state, set_state = skeletons.reduce(cls, reduced)
    return make, args, (version_of(cls), set_state, state), None, None, update


def version_of(cls: type) -> Version:
    """It is new whenever the class is found changed, even if that is back to an earlier state."""
    return _histories.setdefault(cls, _ClassHistory(is_defined_here=True)).version_at(_fingerprint(cls))


def update(cls: type, arrival: tuple[Version, Callable[[type, Any], object], Any]) -> None:
    history = _histories.setdefault(cls, _ClassHistory(is_defined_here=False))
    if not history.is_defined_here:
        history.apply_if_new(cls, *arrival)


def _fingerprint(cls: type) -> int:
    """A hash of the attributes and of all that they hold. It means nothing in another process."""
    pending: list[object] = [{name: value for name, value in vars(cls).copy().items() if name not in _CACHES}]
    # The globals of a notebook's class are left out, since `watching` keeps those up to date.
    shared_globals = vars(sys.modules[lookup.MAIN]) if lookup.importable(cls) else None
    seen: set[int] = set()
    marks: list[object] = []
    for value in pending:
        kind = type(value)
        if id(kind) in _BY_VALUE:
            marks += (id(kind), value, value == -1)  # -1 has the hash of -2.
        elif issubclass(kind, _BY_IDENTITY) or (kind is FunctionType and lookup.is_imported(value)):
            marks.append(id(value))
        elif id(value) not in seen:
            seen.add(id(value))
            held = _held_by(value, shared_globals)
            pending += held
            marks += (id(kind), len(held))
    return hash(tuple(marks))


def _held_by(value: Any, shared_globals: object) -> list[object]:
    kind = type(value)
    if kind is dict:
        return [*value.copy(), *value.copy().values()]
    if kind is FunctionType and wrappers.reduce(value):  # The rest is its library's caches.
        return [value.__wrapped__, dict(vars(value).get("registry", {}))]
    if kind is FunctionType:
        own_globals = () if value.__globals__ is shared_globals else lookup.globals_in(value.__code__)
        used = {name: value.__globals__.get(name) for name in own_globals}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value), used]
    if kind is Cached:  # Its cache does not travel.
        return [value.__wrapped__]
    if issubclass(kind, np.ndarray | bytearray):
        array = np.asarray(value)
        return [array.shape, str(array.dtype), zlib.crc32(array.tobytes())]
    if issubclass(kind, torch.Tensor):
        return [Contents(value).digest]
    hidden: list[object] = []
    with contextlib.suppress(Exception):  # Python makes the dict lazily, which later would look like a change.
        object.__getattribute__(value, "__dict__")
    if _has_compiled_state(kind):
        with contextlib.suppress(Exception):  # The collector does not see what C holds, as in an `array.array`.
            hidden += value.__reduce_ex__(4)[1:3]
    return gc.get_referents(value) + hidden


def _has_compiled_state(kind: type) -> bool:
    """Whether a base is written in C. The builtin ones hide nothing."""
    return any(
        base.__module__ != "builtins" and any(type(each) is MethodDescriptorType for each in vars(base).values())
        for base in kind.__mro__
    )
