"""Answers a fetch with a definition of `__main__`, and with what the receiver lacks of all that it uses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType
from typing import Any

import torch

from farcall.backends.datapath.buffers import size_text
from farcall.rpc.errors import SerializationError

from . import code, decoder, failures, fetching, local_classes, lookup, names, origins, pickling_thread, versions
from .device_buffers import DeviceBuffer
from .encoder import Encoder, Terms
from .fetching import Needs, PackedDefinition, Wanted
from .message import Encoded
from .reducing import PickledCall, Reduced, identity
from .shared_globals import Deleted, run_with
from .snapshots import number_of
from .watching import LARGEST_SNAPSHOT, SNAPSHOT_BYTES, GlobalState, Methods, main_globals, receivers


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
        self._read_in_place: list[object] = []  # The functions and classes that no snapshot stands in for.
        self._sent: list[tuple[object, origins.DefinitionId]] = []  # The functions and classes that are sent.
        self._objects: dict[int, object] = {}  # The other objects that are sent, by number.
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
            return fetching.held_global, (self._held_sentinels[id(value)],)
        number = self._numbers_of_copies.get(id(value)) or number_of(value)
        if number in self._held_objects:
            return fetching.held_object, (number,)
        if number is not None and self._objects.setdefault(number, value) is not value:  # It is in two snapshots.
            return identity, (self._objects[number],)
        if type(value) is CodeType:
            return code.reduce_with_source(value, self.dispatch_table[CodeType](value))
        if self._guard is not None:
            self._guard(self, value)
        return super().reducer_override(value)

    def encode_definition(self, terms: Terms) -> Encoded:
        """If the receiver has the definition itself, only its needs are sent, and the value arrives as None."""
        value = self._definition.value
        if type(value) is Methods:
            value = PickledCall(fetching.bind, self._needs_of(value))
        elif self._watch.own_stamp in self._wanted.held_stamps:
            own_state = self._watch.states[self._definition.name]
            value = PickledCall(fetching.bind, self._needs_of(own_state.definitions))
        # The last two fill while the value is pickled, and are pickled after it.
        return self.encode((value, self._sent, self._objects), terms)

    def _has_its_own(self, definition: object) -> bool:
        origin = origins.of_fetched.get(definition)
        if origin is not None and origin.process == self._wanted.process:  # Its name may stand for a new one there.
            return False
        top_name = (lookup.main_name(definition) or "").partition(".")[0]
        return top_name in self._present and definition is not self._definition.value

    def _is_notebook_function(self, value: object) -> bool:
        return isinstance(value, FunctionType) and value.__globals__ is self._scope

    def _reduce_main(self, value: Any) -> Reduced | None:
        if self._has_its_own(value):
            return super()._reduce_main(value)
        self._sent.append((value, origins.of(value)))
        return None

    def _by_value(self, value: Any, reduced: Any) -> Any:
        if reduced is NotImplemented:
            return reduced
        if isinstance(value, FunctionType):
            return self._function_by_value(value, reduced)
        version = self._watch.versions.get(value)
        if version is None:
            return super()._by_value(value, reduced)
        if version in self._wanted.class_versions:
            needs = self._needs_of(self._watch.in_class[value])
            return local_classes.held_class, (version,), needs, None, None, fetching.set_class_needs
        return local_classes.versioned(value, reduced, version, self._earlier_settings(value))

    def _function_by_value(self, function: FunctionType, reduced: Reduced) -> Reduced:
        make, args, (attributes, slots), _, _, set_state = reduced
        earlier = self._earlier_settings(function)
        if earlier is not None:
            attributes, slots["__defaults__"], slots["__kwdefaults__"], slots["__closure__"] = earlier
        if not self._is_notebook_function(function):
            return make, args, (attributes, slots), None, None, set_state
        slots["__globals__"] = {}  # They go among the needs, each with its stamp.
        state = (set_state, (attributes, slots), self._needs_of([function]))
        return make, args, state, None, None, fetching.set_function_state

    def _needs_of(self, definitions: Iterable[Any]) -> Needs:
        """What the receiver lacks to run these. A function that it has is not sent again, but its globals may be."""
        changed = {}
        classes = []
        seen = set()
        pending = list(definitions)
        for definition in pending:
            if id(definition) in seen or self._has_its_own(definition):
                continue
            seen.add(id(definition))
            if isinstance(definition, type):
                classes.append(definition)
            for name in self._globals_of(definition):
                state = self._state_of(name)
                if self._is_wanted(name, state):
                    changed[name] = (state.stamp, self._value_of(name, state))
                pending += state.definitions
        return Needs(changed, classes)

    def _globals_of(self, definition: Any) -> list[str]:
        if not self._is_notebook_function(definition):
            return []
        used = [*lookup.globals_in(definition.__code__), *self._watch.named_in_strings.get(definition, ())]
        if type(self._definition.value) is Methods:  # What only a constructor uses is not watched.
            return [name for name in used if name in self._watch.states]
        return used

    def _earlier_settings(self, definition: Any) -> Any:
        """The settings of a function or a class as they were at the call. None if they are still the same."""
        at_call = self._watch.settings.get(definition)
        if at_call is None:
            return None
        if not self._watch.has_changed(definition):
            self._read_in_place.append(definition)
            return None
        return self._restore(f"An attribute or a default of {definition.__qualname__}", at_call)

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
            if present_state.stamp != state.stamp and (state.is_readable or present_state.is_readable):
                value = self._restore(f"The global {name!r}", state.stamp)
            self._values[name] = value
        return self._values[name]

    def _restore(self, title: str, key: Hashable) -> Any:
        snapshot = main_globals.snapshot_at(key)
        value, copies = (names.MISSING, {}) if snapshot is None else snapshot.restore()
        if value is names.MISSING:
            raise _ChangedSinceCallError(title)
        self._copies += copies.values()
        self._numbers_of_copies |= {id(each): number for number, each in copies.items()}
        return value

    def sent_globals(self) -> list[str]:
        return sorted(self._values)

    def has_read_a_changing_value(self) -> bool:
        """The program goes on while this pickles, so it may have changed a value that no snapshot stood in for."""
        for name in self._values.keys() & self._watch.states.keys():
            stamp = self._watch.states[name].stamp
            if self._look_at(name).state.stamp == stamp and main_globals.look_at(name).state.stamp != stamp:
                return True
        return any(map(self._watch.has_changed, self._read_in_place))


def pack(wanted: Wanted, terms: Terms) -> PackedDefinition:
    definition = versions.definitions.at(wanted.version)
    receivers.record(wanted.present)
    watch = definition.watched()
    # A global that the call assigns is not tied to one state, or the call would not see what it has assigned.
    stamps = {name: state.stamp for name, state in watch.states.items() if name not in watch.assigned}
    # A value that changes during one attempt comes from its snapshot in the next, so the loop ends.
    while True:
        encoder = _DefinitionEncoder(wanted, definition)
        encoded = run_with(definition.bindings, _encode, encoder, definition, terms)
        packed = PackedDefinition(
            encoded.data, list(map(_sendable, encoded.parts)), encoded.handles, stamps, watch.own_stamp
        )
        if not run_with(definition.bindings, encoder.has_read_a_changing_value):
            return packed


def _encode(encoder: _DefinitionEncoder, definition: versions.Definition, terms: Terms) -> Encoded:
    try:
        return encoder.encode_definition(terms)
    except _ChangedSinceCallError as error:
        raise SerializationError(
            f"{error.args[0]} of {terms.sender!r} changed after the call of {definition.title} was made, "
            f"and before {terms.receiver!r} had fetched it. Its earlier value was not kept: the limits for that are "
            f"{size_text(LARGEST_SNAPSHOT)} for one value and {size_text(SNAPSHOT_BYTES)} in all, and an RRef that "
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
