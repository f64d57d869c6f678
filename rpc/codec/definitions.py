"""Fetches the functions and classes of `__main__` that a receiver lacks, as happens when they come from a notebook.

A message only names such a definition and its version. The receiver's `Fetched` asks for it with a `Wanted`, and the
sender's `pack` answers with the definition and those of its globals that the receiver does not have yet.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, NamedTuple, cast

import cloudpickle
import torch

from farcall.backends.datapath.buffers import size_text
from farcall.backends.locks import locked
from farcall.rpc.errors import SerializationError
from farcall.rref.handle import RRef

from . import decoder, failures, lookup, names, pickling_thread, thread_globals, versions
from .device_buffers import DeviceBuffer
from .encoder import Encoder, Terms
from .message import Encoded
from .reducing import PickledCall, Reduced, identity
from .shared_globals import Bindings, Deleted, SharedGlobals, run_with
from .snapshots import number_of
from .watching import LARGEST_SNAPSHOT, SNAPSHOT_BYTES, GlobalState, Methods, main_globals, receivers


class Wanted(NamedTuple):
    version: int
    present: list[str]  # The names that the receiver has in its own `__main__`.
    stamps: dict[str, int]  # The latest state of each global that it has fetched. See `watching.GlobalState`.
    held_stamps: Collection[int] = ()  # Those stamps, and the earlier ones that its calls still hold.
    objects: Collection[int] = ()  # The numbers of the objects that came with those states, and that it still has.


class PackedDefinition(NamedTuple):
    data: bytes
    parts: list[bytearray | torch.Tensor]
    handles: Sequence[RRef[Any]]
    stamps: dict[str, int]  # The state of each global that a call of the definition must see.
    own_stamp: int  # The state of the definition, if that is itself a global. Otherwise 0.


# The sender's side.


class _ChangedSinceCallError(Exception):
    pass


class _DefinitionEncoder(Encoder):
    """On the receiver, all that one sender has sent this way share one set of globals.

    A global that the receiver has already is left out. Where another one holds objects of that global, as an optimizer
    holds a model's parameters, it gets the receiver's copies of them.
    """

    def __init__(self, wanted: Wanted, definition: versions.Definition) -> None:
        super().__init__()
        self._wanted = wanted
        self._guard = pickling_thread.new_guard()
        self._definition = definition
        self._present = set(wanted.present)
        self._scope = vars(sys.modules[names.MAIN])
        self.globals_ref[id(self._scope)] = PickledCall(decoder.globals_of_sender)
        self._look_at = functools.cache(main_globals.look_at)
        self._watch = definition.watched()
        self._values: dict[str, Any] = {}  # The globals that are sent.
        self._numbers_of_copies: dict[int, int] = {}  # For the objects in snapshots, by their ids.
        self._copies: list[object] = []  # They are held so that no other object gets one of those ids.
        self.sent: list[object] = []  # The functions and classes that are sent.
        self.objects: dict[int, object] = {}  # The other objects that are sent, by number.
        held = self._held_globals()
        self._held_objects = {number for state in held.values() for number in state.numbers} & set(wanted.objects)
        self._held_sentinels = {id(self._scope[name]): name for name in held if type(self._scope.get(name)) is object}

    def _held_globals(self) -> dict[str, GlobalState]:
        """The globals that the receiver has as the call saw them. Unrelated ones are skipped, to save hashing them."""
        used_objects = {number for state in self._watch.states.values() for number in state.numbers}
        held = {}
        for name, stamp in self._wanted.stamps.items():
            is_sentinel = type(self._scope.get(name)) is object
            shares_objects = not main_globals.last_numbers(name).isdisjoint(used_objects)
            if (name in self._watch.states or is_sentinel or shares_objects) and self._state_of(name).stamp == stamp:
                held[name] = self._state_of(name)
        return held

    def _state_of(self, name: str) -> GlobalState:
        """The global as it was at the call, if the definition was known to use it, and otherwise as it is now."""
        return self._watch.states.get(name) or self._look_at(name).state

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._held_sentinels:
            return _held_global, (self._held_sentinels[id(value)],)
        number = self._numbers_of_copies.get(id(value)) or number_of(value)
        if number in self._held_objects:
            return _held_object, (number,)
        if number is not None and self.objects.setdefault(number, value) is not value:  # It is in two snapshots.
            return identity, (self.objects[number],)
        if self._guard is not None:
            self._guard(self, value)
        return super().reducer_override(value)

    def _reduce_main(self, value: Any) -> Reduced | None:
        name = lookup.main_name(value)
        if name is not None and name.partition(".")[0] in self._present and value is not self._definition.value:
            return super()._reduce_main(value)
        self.sent.append(value)
        if not isinstance(value, FunctionType) or value.__globals__ is not self._scope:
            return None
        make, args, function_state, _, _, set_state = cloudpickle.Pickler.reducer_override(self, value)
        _, slots = function_state
        slots["__globals__"] = {}  # They go in `used`, each with its stamp.
        used = {}
        reached = []
        for each in (*lookup.globals_in(value.__code__), *self._watch.named_in_strings):
            if type(self._definition.value) is Methods and each not in self._watch.states:
                continue  # Only a constructor uses it.
            state = self._state_of(each)
            if self._is_wanted(each, state):
                used[each] = (state.stamp, self._value_of(each, state))
            else:  # The functions and classes in it go again, since a global that they use may have changed.
                reached += state.definitions
        return make, args, (set_state, function_state, used, reached), None, None, _set_function_state

    def _is_wanted(self, name: str, state: GlobalState) -> bool:
        if state.stamp in self._wanted.held_stamps or not (state.is_defined or name in self._wanted.stamps):
            return False
        is_outdated = state.stamp < self._wanted.stamps.get(name, 0)
        return not (is_outdated and name in self._watch.assigned)  # All calls share the latest of such a global.

    def _value_of(self, name: str, state: GlobalState) -> Any:
        if not state.is_defined:
            return Deleted
        if name not in self._values:
            value, present_state = self._look_at(name)
            # An unreadable value always counts as changed. The attempt to send it says what is wrong with it.
            if present_state.stamp != state.stamp and present_state.is_readable:
                value = self._restore(name, state)
            self._values[name] = value
        return self._values[name]

    def _restore(self, name: str, state: GlobalState) -> Any:
        snapshot = main_globals.snapshot_at(state.stamp)
        value, copies = (names.MISSING, {}) if snapshot is None else snapshot.restore()
        if value is names.MISSING:
            raise _ChangedSinceCallError(name)
        self._copies += copies.values()
        self._numbers_of_copies |= {id(each): number for number, each in copies.items()}
        return value

    def sent_globals(self) -> list[str]:
        return sorted(self._values)

    def has_read_a_changing_global(self) -> bool:
        """The program goes on while this pickles, so it may have changed a global that no snapshot stood in for."""
        for name in self._values.keys() & self._watch.states.keys():
            stamp = self._watch.states[name].stamp
            if self._look_at(name).state.stamp == stamp and main_globals.look_at(name).state.stamp != stamp:
                return True
        return False


def pack(wanted: Wanted, terms: Terms) -> PackedDefinition:
    definition = versions.definitions.at(wanted.version)
    receivers.record(wanted.present)
    watch = definition.watched()
    # A global that the call assigns is not tied to one state, or the call would not see what it has assigned.
    stamps = {name: state.stamp for name, state in watch.states.items() if name not in watch.assigned}
    # A global that changes during one attempt comes from its snapshot in the next, so the loop ends.
    while True:
        encoder = _DefinitionEncoder(wanted, definition)
        encoded = run_with(definition.bindings, _encode, encoder, definition, terms)
        packed = PackedDefinition(
            encoded.data, list(map(_sendable, encoded.parts)), encoded.handles, stamps, watch.own_stamp
        )
        if not encoder.has_read_a_changing_global():
            _check_unchanged(encoder.sent, definition)
            return packed


def _check_unchanged(sent: list[object], definition: versions.Definition) -> None:
    """Functions and classes have no snapshots, so a sweep over what they hold would run with its last values."""
    for each in definition.watched().with_changed_settings():
        if each in sent:
            raise SerializationError(
                f"An attribute or a default of {each.__qualname__} changed after the call of {definition.title} was "
                "made. Pass what differs between calls as an argument or in a global dict, or wait for the call."
            )


def _encode(encoder: _DefinitionEncoder, definition: versions.Definition, terms: Terms) -> Encoded:
    try:
        # The last two fill while the value is pickled, and are pickled after it.
        return encoder.encode((definition.value, encoder.sent, encoder.objects), terms)
    except _ChangedSinceCallError as error:
        raise SerializationError(
            f"The global {error.args[0]!r} of {terms.sender!r} changed after the call of {definition.title} was made, "
            f"and before {terms.receiver!r} had fetched it. Its earlier value was not kept: the limits for that are "
            f"{size_text(LARGEST_SNAPSHOT)} for one global and {size_text(SNAPSHOT_BYTES)} in all, and an RRef that "
            "the program has dropped is gone. Pass the value as an argument, or wait for the call before you change it."
        ) from None
    except Exception as error:
        raise SerializationError(
            f"{terms.receiver!r} has no {definition.title} in its __main__, and {terms.sender!r} cannot send it with "
            f"its globals {encoder.sent_globals()} ({failures.text_of(error)}). Define it in a module that both import."
        ) from None


def _sendable(part: Any) -> bytearray | torch.Tensor:
    """A device buffer goes as one tensor, which follows the same device map as the tensors in it."""
    return part.finished() if type(part) is DeviceBuffer else bytearray(part)


# The receiver's side.


def _set_function_state(function: FunctionType, arrival: tuple[Any, ...]) -> None:
    set_state, state, used, _ = arrival
    set_state(function, state)
    message = decoder.this_message()
    for name, (stamp, value) in used.items():
        message.bindings[name] = message.sender.shared_globals.bind(name, stamp, value)


def _held_global(name: str) -> Any:
    return dict.__getitem__(decoder.globals_of_sender(), name)


def _held_object(number: int) -> Any:
    return cast("Fetched", decoder.this_message().sender).objects[number]


def present_names() -> list[str]:
    return [each for each in list(vars(sys.modules[names.MAIN])) if not each.startswith("__")]


class _FetchedVersion(NamedTuple):
    number: int
    value: Any
    bindings: Bindings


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
        known = self._by_name.get(name)
        if known is None or known.number != version:
            with self._waiting(f"the definition of {name}"):
                known = self._fetch_once(name, version)
        bindings.update(known.bindings)
        return known.value

    @locked
    def _fetch_once(self, name: str, version: int) -> _FetchedVersion:
        known = self._by_name.get(name)
        if known is not None and known.number == version:
            return known
        # The copies keep these alive until the answer, which may refer to them, has been unpacked.
        objects = dict(self.objects)
        bindings = dict(self.shared_globals.by_stamp)
        stamps = {each: binding.stamp for each, binding in self.shared_globals.latest.items()}
        packed = self._ask(Wanted(version, present_names(), stamps, set(bindings), list(objects)))
        return self._unpack(name, version, packed)

    def _unpack(self, name: str, version: int, packed: PackedDefinition) -> _FetchedVersion:
        thread_globals.install()
        scope = self.shared_globals
        parts = [memoryview(bytearray(part)) if isinstance(part, bytearray) else part for part in packed.parts]
        incoming = decoder.Incoming(self, parts, packed.handles, None)
        # Signals stay deferred, since the globals are bound one by one, and some before they are whole.
        value, sent, objects = incoming.decode(packed.data)
        lookup.fetched.update(sent)
        is_latest = _has_only_latest(incoming.bindings)
        for number, each in objects.items():
            if is_latest or number not in self.objects:
                with contextlib.suppress(TypeError):  # It may arrive as a type that allows no weak reference.
                    self.objects[number] = each
        if packed.own_stamp:  # If it was here already, it keeps its cache, closure and attributes.
            own = scope.bind(name, packed.own_stamp, value)
            value = dict.get(scope, name, value) if own.replaced_value is names.MISSING else own.replaced_value
        found = {each: scope.by_stamp.get(stamp) for each, stamp in packed.stamps.items()}
        fetched = _FetchedVersion(
            version, value, {each: binding for each, binding in found.items() if binding is not None}
        )
        self._by_name[name] = fetched
        # A replaced value may be large, and must be freed with the last call that reads it.
        self._by_name = {each: kept for each, kept in self._by_name.items() if _has_only_latest(kept.bindings)}
        return fetched


def _has_only_latest(bindings: Bindings) -> bool:
    return all(each.replaced_value is names.MISSING for each in bindings.values())
