"""Classes that travel by value. cloudpickle keeps one of each in a process, but resets it at every arrival.

Here a class carries a version, which its sender renews when it finds the class changed. An arrival applies only a
version that is new to this process, and never to the process that defined the class.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from enum import EnumType
from typing import Any

from farcall.backends.locks import locked

from . import lookup, skeletons
from .contents import Contents

_Process = tuple[int, bytes]  # Its pid, which tells forks apart, and a random token, which tells hosts apart.
Version = tuple[_Process, int]  # The process that renewed it, and a number that rises there.

_CACHES = ("__slotnames__", "_abc_impl")  # Python fills these in as a class is used.
_token = os.urandom(8)
_numbers = itertools.count(1)


class _ClassHistory:
    """The versions of one class that this process has made or received."""

    def __init__(self, is_defined_here: bool) -> None:
        self.is_defined_here = is_defined_here
        self.lock = threading.RLock()
        self._arrived: set[str] = set()  # The attributes that came with the last version.
        self._fingerprint: bytes | None = None
        self._version: Version = ((0, b""), 0)  # The version that the fingerprint stands for.
        self._newest: dict[_Process, int] = {}

    @locked
    def version_at(self, fingerprint: bytes) -> Version:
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

    def _record(self, fingerprint: bytes, process: _Process, number: int) -> None:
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


def _fingerprint(cls: type) -> bytes:
    """A hash of the attributes and of all that they hold. It means nothing in another process."""
    attributes = {name: value for name, value in vars(cls).copy().items() if name not in _CACHES}
    members = list(map(vars, cls.__members__.values())) if isinstance(cls, EnumType) else []
    # The globals of a notebook's class are left out, since `watching` keeps those up to date.
    return Contents((attributes, members), with_main_globals=not lookup.importable(cls)).digest
