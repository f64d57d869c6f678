"""Notices when something that a function or class of `__main__` uses has changed, so that it is fetched again.

Each state of a global has a *stamp*. A later state has a higher one.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from farcall.backends.locks import locked

from . import local_classes, lookup
from .contents import Contents, Snapshot

SNAPSHOT_BYTES = 64 << 20
_SNAPSHOT_OVERHEAD = 1024  # So that the number of tiny ones has a limit too.
_UNCHANGING = frozenset({type(None), bool, int, float, complex, str, bytes, ModuleType})


class _Binding(NamedTuple):
    value: Callable[[], object]  # A weak reference, where the type allows one.
    digest: bytes
    stamp: int


class Seen(NamedTuple):
    """A global as it is now."""

    value: Any  # MISSING if there is none of that name.
    stamp: int
    contents: Contents | None  # None for a value that cannot change.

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
        contents = None if value is lookup.MISSING or type(value) in _UNCHANGING else Contents(value)
        digest = b"" if contents is None else contents.digest
        known = self._bindings.get(name)
        if known is not None and known.digest == digest and known.value() is value:
            return Seen(value, known.stamp, contents)
        snapshot = None if value is lookup.MISSING else (contents or Contents(value)).snapshot(SNAPSHOT_BYTES // 2)
        return Seen(value, self._renew(name, value, digest, snapshot), contents)

    @locked
    def _renew(self, name: str, value: object, digest: bytes, snapshot: Snapshot | None) -> int:
        known = self._bindings.get(name)
        if known is not None and known.digest == digest and known.value() is value:  # Another thread was first.
            return known.stamp
        stamp = next(self._stamps)
        self._bindings[name] = _Binding(_reference_to(value), digest, stamp)
        if snapshot is not None:
            self._snapshots[stamp] = snapshot
            self._snapshot_bytes += snapshot.size + _SNAPSHOT_OVERHEAD
        while self._snapshots and self._snapshot_bytes > SNAPSHOT_BYTES:
            oldest = self._snapshots.pop(next(iter(self._snapshots)))
            self._snapshot_bytes -= oldest.size + _SNAPSHOT_OVERHEAD
        return stamp

    def as_it_was(self, stamp: int) -> Any:
        """MISSING if no copy was kept."""
        snapshot = self._snapshots.get(stamp)
        return lookup.MISSING if snapshot is None else snapshot.value()


def _reference_to(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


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

    def __init__(self, name: str, definition: object) -> None:
        self.stamps: dict[str, int] = {}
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
                for used in lookup.globals_in(each.__code__):
                    pending += self._add_global(used)

    def _add_global(self, name: str) -> list[Any]:
        """Like `_add_class`, it returns the functions and classes that this leads to."""
        if name in self.stamps:
            return []
        seen = main_globals.look_at(name)
        self.stamps[name] = seen.stamp
        return list(seen.definitions)

    def _add_class(self, cls: type) -> list[Any]:
        self._versions[cls] = local_classes.version_of(cls)
        # One by one, since some of the attributes that Python gives a class cannot be pickled.
        held = (type(cls), *cls.__bases__, *vars(cls).copy().values())
        return [each for value in held for each in Contents(value).definitions]

    def is_current(self) -> bool:
        if not self._skipped.issubset(receivers.all_have or ()):
            return False
        if any(main_globals.look_at(name).stamp != stamp for name, stamp in self.stamps.items()):
            return False
        return all(local_classes.version_of(cls) == known for cls, known in self._versions.items())
