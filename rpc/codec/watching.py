"""Notices when something that a function or class of `__main__` uses has changed, so that it is fetched again."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from farcall.backends.locks import locked

from . import class_attributes, class_versions, lookup, wrappers
from .contents import Contents
from .snapshots import Snapshot, number_of

SNAPSHOT_BYTES = 64 << 20
LARGEST_SNAPSHOT = SNAPSHOT_BYTES // 2
_SNAPSHOT_OVERHEAD = 1024  # So that the number of tiny ones has a limit too.
_SMALL_VALUE = 64 << 10
_LOOK_UP_BY_STRING = frozenset({"globals", "eval", "exec"})
_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes, ModuleType})


class GlobalState(NamedTuple):
    """One state of one global. It keeps none of the program's data alive."""

    stamp: int  # A later state has a higher one.
    is_value: Callable[[object], bool]  # Tells whether an object is the one that the global was bound to.
    digest: bytes
    is_defined: bool
    is_readable: bool
    can_be_copied: bool
    numbers: frozenset[int]  # The `number_of` each object in it.
    definitions: list[Any]  # The functions and classes in it.


class GlobalNow(NamedTuple):
    value: Any  # MISSING if it is not defined.
    state: GlobalState


class SettingsState(NamedTuple):
    """One state of what a program can set on a function or a class. It is also the key of that state's snapshot."""

    definition_id: int
    digest: bytes
    can_be_copied: bool


def settings_of(definition: Any) -> Any:
    if isinstance(definition, type):
        return class_attributes.changeable_of(definition)
    return vars(definition), definition.__defaults__, definition.__kwdefaults__, definition.__closure__


class _MainGlobals:
    """A receiver fetches some time after the call, when the program may have gone on. So recent states are kept."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._stamps = itertools.count(1)
        self._states: dict[str, GlobalState] = {}
        self._snapshots: OrderedDict[Hashable, Snapshot] = OrderedDict()  # The least recently used comes first.
        self._snapshot_bytes = 0

    def look_at(self, name: str) -> GlobalNow:
        value = vars(sys.modules[lookup.MAIN]).get(name, lookup.MISSING)
        known = self._states.get(name)
        if known is None or not known.is_value(value) or (known.can_be_copied and not self.snapshot_at(known.stamp)):
            contents = Contents(value, copy_up_to=LARGEST_SNAPSHOT)
        elif value is lookup.MISSING or type(value) in _UNCHANGING:
            return GlobalNow(value, known)
        else:
            contents = Contents(value, copy_up_to=LARGEST_SNAPSHOT, unless_digest=known.digest)
            if contents.digest == known.digest:
                return GlobalNow(value, known)
        return GlobalNow(value, self._record(name, value, contents))

    @locked
    def _record(self, name: str, value: object, contents: Contents) -> GlobalState:
        state = self._states.get(name)
        if state is None or state.digest != contents.digest or not state.is_value(value):
            state = GlobalState(
                stamp=next(self._stamps),
                is_value=_recognizer_of(value, contents),
                digest=contents.digest,
                is_defined=value is not lookup.MISSING,
                is_readable=contents.is_readable,
                can_be_copied=contents.snapshot is not None,
                numbers=frozenset(filter(None, map(number_of, contents.objects))),
                definitions=contents.definitions,
            )
            self._states[name] = state
        self._keep(state.stamp, contents.snapshot)
        return state

    def look_at_settings(self, definition: object) -> SettingsState:
        contents = Contents(settings_of(definition), copy_up_to=LARGEST_SNAPSHOT)
        settings = SettingsState(id(definition), contents.digest, contents.snapshot is not None)
        self._keep(settings, contents.snapshot)
        return settings

    @locked
    def _keep(self, key: Hashable, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            earlier = self._snapshots.pop(key, None)  # The functions that it refers to may have been freed.
            if earlier is not None:
                self._snapshot_bytes -= earlier.size + _SNAPSHOT_OVERHEAD
            self._snapshots[key] = snapshot
            self._snapshot_bytes += snapshot.size + _SNAPSHOT_OVERHEAD
        while self._snapshot_bytes > SNAPSHOT_BYTES:
            _, oldest = self._snapshots.popitem(last=False)
            self._snapshot_bytes -= oldest.size + _SNAPSHOT_OVERHEAD

    def last_numbers(self, name: str) -> frozenset[int]:
        """The numbers of the objects that a global held when it was last looked at."""
        state = self._states.get(name)
        return frozenset() if state is None else state.numbers

    @locked
    def snapshot_at(self, key: Hashable) -> Snapshot | None:
        """The key is a global's stamp, or `SettingsState`."""
        if key in self._snapshots:
            self._snapshots.move_to_end(key)
        return self._snapshots.get(key)


def _recognizer_of(value: object, contents: Contents) -> Callable[[object], bool]:
    """Tells this object from an equal one, and does not keep what the program has dropped from being freed."""
    if type(value).__weakrefoffset__:
        reference = weakref.ref(value)
        return lambda other: other is not None and reference() is other
    if value is lookup.MISSING or type(value) in _UNCHANGING or (not contents.objects and contents.size < _SMALL_VALUE):
        return lambda other: other is value
    address = id(value)  # An object that gets this address later passes only if its contents are the same too.
    return lambda other: id(other) == address


class _Receivers:
    """A receiver uses its own definition of a name that it has, with its own globals. Those need no watching."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.all_have: frozenset[str] | None = None  # The names that all have. None until one has fetched.

    @locked
    def record(self, present: list[str]) -> None:
        self.all_have = frozenset(present) if self.all_have is None else self.all_have.intersection(present)


main_globals = _MainGlobals()
receivers = _Receivers()


class Methods(tuple[Any, ...]):
    """The classes and functions that an object on another worker may use once it is built."""

    latest: object  # Its latest `versions.Definition`, which so lives as long as some such object's handle.


class DefinitionWatch:
    """The state of all that one function or class uses, directly or through others."""

    def __init__(self, name: str, definition: object) -> None:
        self.states: dict[str, GlobalState] = {}
        self.assigned: set[str] = set()  # The globals that its code assigns or deletes.
        self.named_in_strings: dict[FunctionType, list[str]] = {}  # What each seems to ask `globals` or `eval` for.
        self.reached: dict[int, Any] = {}  # The functions and classes, by their ids.
        self.settings: dict[Any, SettingsState] = {}  # For each of those.
        self.versions: dict[type, class_versions.Version] = {}
        self.in_class: dict[type, list[Any]] = {}  # The functions and classes that each class holds.
        self.own_stamp = 0  # It stays 0 unless the definition is itself a global.
        self._definition = definition
        self._own_digest: bytes | None = None
        self._skipped: set[str] = set()  # The names that were not followed, since all receivers had their own.
        scope = vars(sys.modules[lookup.MAIN])
        if scope.get(name) is definition:
            pending = self._add_global(name)
            self.own_stamp = self.states[name].stamp
        elif type(definition) is Methods:
            pending = list(definition)
        else:  # As when a worker passes on a function that it has fetched.
            contents = Contents(definition)
            self._own_digest = contents.digest
            pending = contents.definitions
        while pending:
            each = pending.pop()
            if id(each) not in self.reached:
                pending += self._add_definition(each, scope)

    def _add_definition(self, definition: Any, scope: dict[str, Any]) -> list[Any]:
        """Returns the functions and classes that this leads to, as `_add_global` and `_add_class` do."""
        self.reached[id(definition)] = definition
        top_name = (lookup.main_name(definition) or "").partition(".")[0]
        if definition is not self._definition and top_name in (receivers.all_have or ()):
            self._skipped.add(top_name)
            return []
        if isinstance(definition, type):
            return self._add_class(definition)
        if type(definition) is not FunctionType or wrappers.reduce(definition) is not None:
            return []
        self.settings[definition] = main_globals.look_at_settings(definition)
        if definition.__globals__ is not scope:
            return []
        if type(self._definition) is Methods and definition.__name__ == "__init__":
            return []  # A constructor often reads large data, which each call of a method would have to hash.
        self.assigned.update(lookup.globals_in(definition.__code__, lookup.ASSIGN_A_GLOBAL))
        names = lookup.globals_in(definition.__code__)
        if not _LOOK_UP_BY_STRING.isdisjoint(names):
            words = lookup.names_in_strings(definition)
            named = [each for each in words if main_globals.look_at(each).state.is_readable]
            self.named_in_strings[definition] = named
            names += tuple(named)
        return [each for name in names for each in self._add_global(name)]

    def _add_global(self, name: str) -> list[Any]:
        if name in self.states:
            return []
        self.states[name] = main_globals.look_at(name).state
        return list(self.states[name].definitions)

    def _add_class(self, cls: type) -> list[Any]:
        self.versions[cls] = class_versions.version_of(cls)
        self.settings[cls] = main_globals.look_at_settings(cls)
        # They are read one by one, since some of the attributes that Python gives a class cannot be pickled.
        held = (type(cls), *cls.__bases__, *class_versions.attributes_of(cls).values())
        self.in_class[cls] = [each for value in held for each in Contents(value).definitions]
        return self.in_class[cls]

    def has_changed(self, definition: object) -> bool:
        """False also if its settings cannot be read, since the attempt to send them says what is wrong."""
        present = Contents(settings_of(definition))
        return present.is_readable and present.digest != self.settings[definition].digest

    def is_current(self) -> bool:
        if not self._skipped.issubset(receivers.all_have or ()):
            return False
        if self._own_digest is not None and Contents(self._definition).digest != self._own_digest:
            return False
        if any(main_globals.look_at(name).state.stamp != state.stamp for name, state in self.states.items()):
            return False
        if any(class_versions.version_of(cls) != known for cls, known in self.versions.items()):
            return False
        self._retake_snapshots()
        return True

    def _retake_snapshots(self) -> None:
        """Others may have pushed them out since this watch was made."""
        for definition, settings in self.settings.items():
            if settings.can_be_copied and main_globals.snapshot_at(settings) is None:
                main_globals.look_at_settings(definition)
