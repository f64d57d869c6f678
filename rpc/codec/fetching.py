"""Fetches the functions and classes of `__main__` that this process lacks, as happens when they come from a notebook.

A message only names such a definition and its version. `Fetched` asks the sender for it with a `Wanted`, and
`definitions.pack` answers there.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch

from farcall.backends.locks import locked
from farcall.rref.handle import RRef

from . import class_versions, decoder, names, origins, thread_globals
from .class_versions import ClassBinding, Version
from .shared_globals import Bindings, SharedGlobals, weakly


class Wanted(NamedTuple):
    version: int
    present: list[str]  # The names that the receiver has in its own `__main__`.
    stamps: dict[str, int]  # The latest state of each global that it has fetched. See `watching.GlobalState`.
    held_stamps: Collection[int] = ()  # Those stamps, and the earlier ones that its calls still hold.
    objects: Collection[int] = ()  # The numbers of the objects that came with those states, and that it still has.
    class_versions: Collection[Version] = ()  # The versions of classes that it holds.
    process: origins.Process | None = None


class PackedDefinition(NamedTuple):
    data: bytes
    parts: list[bytearray | torch.Tensor]
    handles: Sequence[RRef[Any]]
    stamps: dict[str, int]  # The state of each global that a call of the definition must see.
    own_stamp: int  # The state of the definition, if that is itself a global. Otherwise 0.


class Needs(NamedTuple):
    """What a receiver lacks to run some code."""

    globals: dict[str, tuple[int, Any]]  # Each with its stamp.
    classes: list[type]  # Unpickling them is all that it takes to bind them.


def bind(needs: Needs) -> None:
    message = decoder.this_message()
    for name, (stamp, value) in needs.globals.items():
        message.bindings[name] = message.sender.shared_globals.bind(name, stamp, value)


def set_function_state(function: FunctionType, arrival: tuple[Any, ...]) -> None:
    set_state, state, needs = arrival
    set_state(function, state)
    bind(needs)


def set_class_needs(cls: type, needs: Needs) -> None:
    """The needs are the state of a held class, so that pickle can handle those that lead back to the class."""
    bind(needs)


def held_global(name: str) -> Any:
    return dict.__getitem__(decoder.globals_of_sender(), name)


def held_object(number: int) -> Any:
    return cast("Fetched", decoder.this_message().sender).objects[number]


def present_names() -> list[str]:
    return [each for each in list(vars(sys.modules[names.MAIN])) if not each.startswith("__")]


class _FetchedVersion(NamedTuple):
    number: int
    value: Any
    bindings: Bindings  # They are held weakly, since a replaced value must be freed with the last call that reads it.
    binding_count: int

    def held_bindings(self) -> Bindings | None:
        """None if one of them has been freed."""
        held = dict(self.bindings.items())
        return held if len(held) == self.binding_count else None


class Fetched:
    """What this process has fetched from one sender."""

    def __init__(
        self, ask: Callable[[Wanted], PackedDefinition], waiting: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self._ask = ask
        self._waiting = waiting
        self.shared_globals = SharedGlobals()
        self.lock = threading.RLock()  # One fetch at a time, since each says what the ones before it have brought.
        self.objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._by_name: dict[str, _FetchedVersion] = {}

    def fetch(self, name: str, version: int, bindings: Bindings) -> Any:
        value = self._recall(name, version, bindings)
        if value is not names.MISSING:
            return value
        with self._waiting(f"the definition of {name}"):
            return self._fetch_once(name, version, bindings)

    def _recall(self, name: str, version: int, bindings: Bindings) -> Any:
        known = self._by_name.get(name)
        if known is None or known.number != version:
            return names.MISSING
        held = known.held_bindings()
        if held is None:
            return names.MISSING
        bindings.update(held)
        return known.value

    @locked
    def _fetch_once(self, name: str, version: int, bindings: Bindings) -> Any:
        value = self._recall(name, version, bindings)
        if value is not names.MISSING:
            return value
        # These three locals keep their contents alive until the answer, which may refer to them, has been unpacked.
        objects = dict(self.objects)
        by_stamp = dict(self.shared_globals.by_stamp)
        classes = class_versions.held()
        stamps = {each: binding.stamp for each, binding in self.shared_globals.latest.items()}
        asker = origins.this_process()
        packed = self._ask(Wanted(version, present_names(), stamps, set(by_stamp), list(objects), set(classes), asker))
        return self._unpack(name, version, packed, bindings, is_whole=False)

    @locked
    def unpack_stored(self, name: str, version: int, packed: PackedDefinition, bindings: Bindings) -> Any:
        """Like `fetch`, from an earlier answer to a receiver that had nothing."""
        return self._unpack(name, version, packed, bindings, is_whole=True)

    def _unpack(self, name: str, version: int, packed: PackedDefinition, bindings: Bindings, is_whole: bool) -> Any:
        thread_globals.install()
        scope = self.shared_globals
        parts = [memoryview(bytearray(part)) if isinstance(part, bytearray) else part for part in packed.parts]
        incoming = decoder.Incoming(self, parts, packed.handles, None)
        # Signals stay deferred, since the globals are bound one by one, and some before they are whole.
        value, sent, objects = incoming.decode(packed.data)
        origins.of_fetched.update(sent)
        # A whole definition may bring second copies of objects that are in use here.
        is_latest = not is_whole and all(each.replaced_value is names.MISSING for each in incoming.bindings.values())
        for number, each in objects.items():
            if is_latest or number not in self.objects:
                with contextlib.suppress(TypeError):  # It may arrive as a type that allows no weak reference.
                    self.objects[number] = each
        if packed.own_stamp:  # If it was here already, it keeps its cache, closure and attributes.
            own = scope.bind(name, packed.own_stamp, value)
            value = dict.get(scope, name, value) if own.replaced_value is names.MISSING else own.replaced_value
        found = {each: scope.by_stamp.get(stamp) for each, stamp in packed.stamps.items()}
        own_bindings = {each: binding for each, binding in found.items() if binding is not None}
        own_bindings |= {key: each for key, each in incoming.bindings.items() if isinstance(each, ClassBinding)}
        bindings.update(own_bindings)
        self._by_name = {each: kept for each, kept in self._by_name.items() if kept.held_bindings() is not None}
        self._by_name[name] = _FetchedVersion(version, value, weakly(own_bindings) or {}, len(own_bindings))
        return value
