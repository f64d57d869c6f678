"""The versions of the classes that travel by value. cloudpickle would reset such a class at every arrival.

Here a class carries a version, which its sender renews when it finds the class changed. An arrival is applied only if
this process does not hold that version, and never in the process that defined the class.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from farcall.backends.locks import locked

from . import class_attributes, lookup
from .class_attributes import Attributes
from .contents import Contents
from .origins import Process, this_process
from .shared_globals import Binding, of_call, run_with

Version = tuple[Process, int]  # The process that renewed it, and a number that rises there.

_numbers = itertools.count(1)


class ClassState(NamedTuple):
    version: Version
    is_relayed: bool  # Then its methods have their own copies of the globals, which the notebook does not update.
    attributes: Attributes
    rest: Any  # What `set_state` takes beside the attributes.
    set_state: Callable[[type, tuple[Attributes, Any]], object]


class ClassBinding(Binding):
    """One version of one class. Once it is replaced, its value is a dict of the changeable attributes."""

    def __init__(self, cls: type, state: ClassState) -> None:
        super().__init__()
        self.version = state.version
        self.is_relayed = state.is_relayed
        self.cls = weakref.ref(cls)
        self.key = class_attributes.key_of(cls)


bindings: weakref.WeakValueDictionary[Version, ClassBinding] = weakref.WeakValueDictionary()


class _SetAside(NamedTuple):
    """The defining process's version of a class, with what calls have kept in it, while a relayed one is applied."""

    version: Version
    attributes: class_attributes.ReplacedVersion
    relayed: Attributes  # The attributes of the applied version, as they arrived.

    def take_in_assignments(self, cls: type) -> None:
        """Calls that overlap share what they assign, since Python does not say which call it was."""
        if not self.attributes.has_been_read:
            return
        present = run_with(None, attributes_of, cls)
        for name in (self.relayed.keys() & present.keys()) - {class_attributes.MEMBERS}:
            if not class_attributes.are_alike(present[name], self.relayed[name]):
                self.attributes[name] = present[name]


class _ClassHistory:
    """The versions of one class that this process has made or received."""

    def __init__(self, is_defined_here: bool) -> None:
        self.is_defined_here = is_defined_here
        self.lock = threading.RLock()
        self._fingerprint: bytes | None = None
        self._version: Version = ((0, b""), 0)  # The version that the fingerprint stands for.
        self._applied: ClassBinding | None = None  # The version that code sees if its call holds none.
        self._applied_names: set[str] = set()  # The attributes that came with it.
        self._newest: dict[Process, int] = {}
        self._set_aside: _SetAside | None = None
        self._replaced = class_attributes.ReplacedVersions()

    @locked
    def version_at(self, cls: type, fingerprint: bytes) -> Version:
        if fingerprint != self._fingerprint:
            self._fingerprint = fingerprint
            self._version = (this_process(), next(_numbers))
            seen = (of_call.get() or {}).get(class_attributes.key_of(cls))
            if isinstance(seen, ClassBinding):  # If the class comes back, it stands for what this call sees.
                bindings[self._version] = seen
        return self._version

    @locked
    def bind(self, cls: type, state: ClassState) -> ClassBinding | None:
        process, number = state.version
        binding = bindings.get(state.version)
        if process == this_process() and self._applied is not None:  # Otherwise the original has been freed.
            return binding
        changeable = class_attributes.changeable(cls, state.attributes)
        if self._set_aside is not None and not state.is_relayed and state.version > self._set_aside.version:
            self._set_aside = None  # The defining process has gone on.
        if binding is not None:
            if binding.is_relayed and not state.is_relayed:
                binding.is_relayed = False
                self._replaced.renew_methods(cls, binding, changeable)
            return binding
        binding = ClassBinding(cls, state)
        if number < self._newest.get(process, 0):
            self._replaced.add_late(cls, binding, self._applied_names, changeable)
        else:
            self._newest[process] = number
            self._apply(cls, state, binding, changeable)
        bindings[state.version] = binding
        return binding

    def _apply(self, cls: type, state: ClassState, binding: ClassBinding, changeable: Attributes) -> None:
        attributes = state.attributes
        is_restored = self._set_aside is not None and self._set_aside.version == state.version
        if self._applied is not None:
            self._replace(cls, state, self._applied, changeable)
            attributes = {name: value for name, value in attributes.items() if name not in changeable}
        state.set_state(cls, (attributes, state.rest))
        self._applied = binding  # If nothing holds a replaced version now, the class becomes plain again.

        present = run_with(None, attributes_of, cls)
        for name in (self._applied_names - state.attributes.keys()) & present.keys():
            delattr(cls, name)  # The sender has deleted it. `replace` has seen to the changeable ones.
            del present[name]
        # What this worker has added counts as a change. Reading it here could wait for a @serial object.
        for name in class_attributes.changeable(cls, present).keys() - changeable.keys():
            del present[name]
        self._applied_names = set(state.attributes)
        self._fingerprint = None if is_restored else _fingerprint(cls, present)
        self._version = state.version

    def _replace(self, cls: type, state: ClassState, applied: ClassBinding, changeable: Attributes) -> None:
        aside = self._set_aside
        self._set_aside = None
        if aside is not None:
            aside.take_in_assignments(cls)
            if aside.version == state.version:
                changeable = changeable | class_attributes.data_among(aside.attributes)
            elif state.is_relayed:
                self._set_aside = aside._replace(relayed=changeable)
        self._replaced.replace(cls, applied, self._applied_names, changeable)
        if state.is_relayed and not applied.is_relayed:
            self._set_aside = _SetAside(applied.version, applied.replaced_value, changeable)


_histories: weakref.WeakKeyDictionary[type, _ClassHistory] = weakref.WeakKeyDictionary()


def version_of(cls: type) -> Version:
    """It is new whenever the class is found changed, even if that is back to an earlier state."""
    history = _histories.setdefault(cls, _ClassHistory(is_defined_here=True))
    return history.version_at(cls, _fingerprint(cls, attributes_of(cls)))


def has_arrived(cls: type) -> bool:
    return cls in _histories and not _histories[cls].is_defined_here


def bind(cls: type, state: ClassState) -> ClassBinding | None:
    """Takes in a version that has arrived. A call that holds the binding sees it, and any other call the latest."""
    history = _histories.setdefault(cls, _ClassHistory(is_defined_here=False))
    return None if history.is_defined_here else history.bind(cls, state)


def held() -> dict[Version, tuple[type, ClassBinding]]:
    """The versions that need not be sent again. They stay for as long as the result is kept."""
    found = {}
    for reference in bindings.valuerefs():  # That is a copy, so other threads may add to the dict meanwhile.
        binding = reference()
        cls = None if binding is None else binding.cls()
        if binding is not None and cls is not None and not binding.is_relayed:
            found[binding.version] = (cls, binding)
    return found


def attributes_of(cls: type) -> Attributes:
    """All that count towards a version, as the current call sees them."""
    seen = class_attributes.as_seen(cls)
    return {name: value for name, value in seen.items() if name not in class_attributes.CACHES}


def _fingerprint(cls: type, attributes: Attributes) -> bytes:
    """A hash of the attributes and of all that they hold. It means nothing in another process."""
    # The globals of a notebook's class are left out, since `watching` keeps those up to date.
    return Contents(attributes, with_main_globals=not lookup.importable(cls)).digest
