"""The versions of the classes that travel by value. cloudpickle would reset such a class at every arrival.

Here a class carries a version, which its sender renews when it finds the class changed. An arrival is applied only if
this process does not hold that version, and never in the process that defined the class.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from enum import EnumType
from typing import Any, NamedTuple

from farcall.backends.locks import locked

from . import class_attributes, lookup
from .class_attributes import Attributes
from .contents import Contents
from .shared_globals import Binding, run_with

_Process = tuple[int, bytes]  # Its pid, which tells forks apart, and a random token, which tells hosts apart.
Version = tuple[_Process, int]  # The process that renewed it, and a number that rises there.

_token = os.urandom(8)
_numbers = itertools.count(1)


class ClassState(NamedTuple):
    version: Version
    attributes: Attributes
    rest: Any  # What `set_state` takes beside the attributes.
    set_state: Callable[[type, tuple[Attributes, Any]], object]


class ClassBinding(Binding):
    """One version of one class. Once it is replaced, its value is a dict of the changeable attributes."""

    def __init__(self, cls: type, version: Version) -> None:
        _, number = version
        super().__init__(None, number)
        self.version = version
        self.cls = weakref.ref(cls)
        self.key = class_attributes.key_of(cls)


bindings: weakref.WeakValueDictionary[Version, ClassBinding] = weakref.WeakValueDictionary()


class _ClassHistory:
    """The versions of one class that this process has made or received."""

    def __init__(self, is_defined_here: bool) -> None:
        self.is_defined_here = is_defined_here
        self.lock = threading.RLock()
        self._arrived: set[str] = set()  # The attributes that came with the latest version.
        self._fingerprint: bytes | None = None
        self._version: Version = ((0, b""), 0)  # The version that the fingerprint stands for.
        self._newest: dict[_Process, int] = {}
        self._latest: ClassBinding | None = None  # For the version that was applied last.
        self._replaced = class_attributes.ReplacedVersions()

    @locked
    def version_at(self, fingerprint: bytes) -> Version:
        if fingerprint != self._fingerprint:
            self._record(fingerprint, (os.getpid(), _token), next(_numbers))
        return self._version

    @locked
    def bind(self, cls: type, state: ClassState) -> ClassBinding | None:
        process, number = state.version
        if process == (os.getpid(), _token):
            return None  # The class has come back as it left this process.
        binding = bindings.get(state.version)
        if binding is None:
            binding = ClassBinding(cls, state.version)
            if number >= self._newest.get(process, 0):
                self._apply(cls, state, binding)
            else:
                self._replaced.add_late(cls, binding, self._arrived, class_attributes.changeable(cls, state.attributes))
            bindings[state.version] = binding
        return binding

    def _apply(self, cls: type, state: ClassState, binding: ClassBinding) -> None:
        by_call: Attributes = {}
        if self._latest is not None:
            by_call = class_attributes.changeable(cls, state.attributes)
            self._replaced.replace(cls, self._latest, self._arrived, by_call)
        others = {name: value for name, value in state.attributes.items() if name not in by_call}
        state.set_state(cls, (others, state.rest))
        self._latest = binding  # If no call holds the one before, the class becomes plain again here.
        for name in (self._arrived - state.attributes.keys()) & run_with(None, attributes_of, cls).keys():
            delattr(cls, name)
        self._arrived = set(state.attributes)
        self._record(run_with(None, _fingerprint, cls), *state.version)

    def _record(self, fingerprint: bytes, process: _Process, number: int) -> None:
        self._fingerprint = fingerprint
        self._version = (process, number)
        self._newest[process] = number


_histories: weakref.WeakKeyDictionary[type, _ClassHistory] = weakref.WeakKeyDictionary()


def version_of(cls: type) -> Version:
    """It is new whenever the class is found changed, even if that is back to an earlier state."""
    return _histories.setdefault(cls, _ClassHistory(is_defined_here=True)).version_at(_fingerprint(cls))


def bind(cls: type, state: ClassState) -> ClassBinding | None:
    """Takes in a version that has arrived. A call that holds the binding sees it, and any other call the latest."""
    history = _histories.setdefault(cls, _ClassHistory(is_defined_here=False))
    return None if history.is_defined_here else history.bind(cls, state)


def held() -> dict[Version, tuple[type, ClassBinding]]:
    """The versions that this process holds. They stay for as long as the result is kept."""
    found = {}
    for reference in bindings.valuerefs():  # That is a copy, so other threads may add to the dict meanwhile.
        binding = reference()
        cls = None if binding is None else binding.cls()
        if binding is not None and cls is not None:
            found[binding.version] = (cls, binding)
    return found


def attributes_of(cls: type) -> Attributes:
    seen = class_attributes.as_seen(vars(cls))
    return {name: value for name, value in seen.items() if name not in class_attributes.CACHES}


def _fingerprint(cls: type) -> bytes:
    """A hash of the attributes and of all that they hold. It means nothing in another process."""
    members = list(map(vars, cls.__members__.values())) if isinstance(cls, EnumType) else []
    # The globals of a notebook's class are left out, since `watching` keeps those up to date.
    return Contents((attributes_of(cls), members), with_main_globals=not lookup.importable(cls)).digest
