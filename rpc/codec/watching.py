"""Notices when something that a function or class of `__main__` uses has changed, so that it is fetched again.

Each state of a global has a *stamp*. A later state has a higher one.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from farcall.backends.locks import locked

from . import local_classes, lookup
from .contents import Contents, Snapshot

SNAPSHOT_BYTES = 64 << 20
LARGEST_SNAPSHOT = SNAPSHOT_BYTES // 2
_SMALL_VALUE = 64 << 10
_SNAPSHOT_OVERHEAD = 1024  # So that the number of tiny ones has a limit too.
_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes, ModuleType})


class _Binding(NamedTuple):
    is_value: Callable[[object], bool]
    digest: bytes
    stamp: int


class Seen(NamedTuple):
    """A global as it is now."""

    value: Any  # MISSING if there is none of that name.
    stamp: int
    contents: Contents | None  # None for a value that cannot change.

    @property
    def is_readable(self) -> bool:
        return self.contents is None or self.contents.is_readable

    @property
    def objects(self) -> list[object]:
        return [] if self.contents is None else self.contents.objects

    @property
    def definitions(self) -> list[Any]:
        return [] if self.contents is None else self.contents.definitions


class _Globals:
    """A receiver fetches some time after the call, when the program may have gone on. So recent states are kept."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._stamps = itertools.count(1)
        self._bindings: dict[str, _Binding] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._snapshot_bytes = 0

    def look_at(self, name: str) -> Seen:
        value = vars(sys.modules[lookup.MAIN]).get(name, lookup.MISSING)
        known = self._bindings.get(name)
        known_digest = known.digest if known is not None and known.is_value(value) else None
        if value is lookup.MISSING or type(value) in _UNCHANGING:
            contents = None
            digest = b""
        else:
            contents = Contents(value, copy_up_to=LARGEST_SNAPSHOT, unless_digest=known_digest)
            digest = contents.digest
        if known is not None and digest == known_digest:
            return Seen(value, known.stamp, contents)
        snapshot = None
        if value is not lookup.MISSING:
            snapshot = (contents or Contents(value, copy_up_to=LARGEST_SNAPSHOT)).snapshot
        return Seen(value, self._renew(name, value, digest, contents, snapshot), contents)

    @locked
    def _renew(
        self, name: str, value: object, digest: bytes, contents: Contents | None, snapshot: Snapshot | None
    ) -> int:
        known = self._bindings.get(name)
        if known is not None and known.digest == digest and known.is_value(value):  # Another thread was first.
            return known.stamp
        stamp = next(self._stamps)
        self._bindings[name] = _Binding(_recognizer_of(value, contents), digest, stamp)
        if snapshot is not None:
            self._snapshots[stamp] = snapshot
            self._snapshot_bytes += snapshot.size + _SNAPSHOT_OVERHEAD
        while self._snapshots and self._snapshot_bytes > SNAPSHOT_BYTES:
            oldest = self._snapshots.pop(next(iter(self._snapshots)))
            self._snapshot_bytes -= oldest.size + _SNAPSHOT_OVERHEAD
        return stamp

    def snapshot_at(self, stamp: int) -> Snapshot | None:
        return self._snapshots.get(stamp)


def _recognizer_of(value: object, contents: Contents | None) -> Callable[[object], bool]:
    """Tells this object from an equal one, and does not keep what the program has dropped from being freed."""
    if type(value).__weakrefoffset__:
        reference = weakref.ref(value)
        return lambda other: reference() is other
    if contents is None or (not contents.objects and contents.size < _SMALL_VALUE):
        return lambda other: other is value
    address = id(value)  # An object that gets this address later passes only if its contents are the same too.
    return lambda other: id(other) == address


class _Receivers:
    """A receiver uses its own definition of a name that it has, with its own globals. Those need no watching."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.all_have: frozenset[str] | None = None  # None until one has fetched something.

    @locked
    def note(self, present: list[str]) -> None:
        self.all_have = frozenset(present) if self.all_have is None else self.all_have.intersection(present)


main_globals = _Globals()
receivers = _Receivers()


class Watch:
    """The state of all that one function or class uses, directly or through others."""

    def __init__(self, name: str, definition: object, with_constructor: bool) -> None:
        self.stamps: dict[str, int] = {}
        self.assigned: set[str] = set()  # The globals that its code assigns or deletes.
        self.undefined: set[str] = set()  # The names that it uses and that are no globals, such as builtins.
        self._with_constructor = with_constructor
        self._versions: dict[type, local_classes.Version] = {}
        self._skipped: set[str] = set()
        scope = vars(sys.modules[lookup.MAIN])
        pending = self._add_global(name) if scope.get(name) is definition else Contents(definition).definitions
        self.own_stamp = self.stamps.get(name, 0)  # 0 unless it is itself a global.
        met: dict[int, object] = {}
        while pending:
            each = pending.pop()
            if id(each) in met:
                continue
            met[id(each)] = each
            top_name = (lookup.main_name(each) or "").partition(".")[0]
            if each is not definition and top_name in (receivers.all_have or ()):
                self._skipped.add(top_name)
            elif isinstance(each, type):
                pending += self._add_class(each)
            elif type(each) is FunctionType and each.__globals__ is scope:
                self.assigned.update(lookup.globals_in(each.__code__, lookup.ASSIGN_A_GLOBAL))
                for used in lookup.globals_in(each.__code__):
                    pending += self._add_global(used)

    @property
    def classes(self) -> Iterable[type]:
        return self._versions.keys()

    def _add_global(self, name: str) -> list[Any]:
        """Like `_add_class`, it returns the functions and classes that this leads to."""
        if name in self.stamps:
            return []
        seen = main_globals.look_at(name)
        self.stamps[name] = seen.stamp
        if seen.value is lookup.MISSING:
            self.undefined.add(name)
        return list(seen.definitions)

    def _add_class(self, cls: type) -> list[Any]:
        self._versions[cls] = local_classes.version_of(cls)
        attributes = vars(cls).copy()
        if not self._with_constructor:
            attributes.pop("__init__", None)
        # One by one, since some of the attributes that Python gives a class cannot be pickled.
        held = (type(cls), *cls.__bases__, *attributes.values())
        return [each for value in held for each in Contents(value).definitions]

    def is_current(self) -> bool:
        if not self._skipped.issubset(receivers.all_have or ()):
            return False
        if any(main_globals.look_at(name).stamp != stamp for name, stamp in self.stamps.items()):
            return False
        return all(local_classes.version_of(cls) == known for cls, known in self._versions.items())
