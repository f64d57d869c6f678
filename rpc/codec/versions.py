"""The versions of the `__main__` names that this process has sent. A receiver that lacks a name fetches one."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from farcall.backends.locks import locked
from farcall.rpc.errors import SerializationError

from .lookup import MAIN
from .shared_globals import Bindings, of_call, weakly
from .watching import DefinitionWatch, Methods, receivers

_MAIN_LABEL = f"{MAIN}:".encode()
_METHODS = "/methods/"
_KEPT_VERSIONS = 1024
_KEPT_REDEFINITIONS = 8  # An old version keeps old classes alive, with all that they hold.
_MOST_IN_A_MESSAGE = 256

given_to_all: set[str] = set()  # The names that a launcher put into the `__main__` of each of its workers.


@dataclass(eq=False, slots=True, weakref_slot=True)
class Definition:
    """One version of a `__main__` name that this process sent, or of the `Methods` of an object."""

    name: str
    value: object
    version: int
    bindings: Bindings | None  # For one that this process has fetched: the globals of the call that passes it on.
    # None while the receivers are taken to have their own. Watching it would only slow their calls.
    watch: DefinitionWatch | None = None

    @property
    def title(self) -> str:
        return self.name.partition(_METHODS)[0]

    def renewed(self) -> Definition:
        """The version that stands for its globals as they are now."""
        return definitions.of(self.name, self.value)

    def is_current(self, value: object) -> bool:
        return self.value is value and (self.watch is None or self.watch.is_current())

    def reaches_all_of(self, earlier: Definition) -> bool:
        """False if a function or a class has been defined anew since."""
        if self.watch is None or earlier.watch is None:
            return True
        return self.watch.reached.keys() >= earlier.watch.reached.keys()

    def watched(self) -> DefinitionWatch:
        if self.watch is None:
            self.watch = DefinitionWatch(self.name, self.value)
        return self.watch


class _Mentions(threading.local):
    """The watched definitions that this thread has lately named in messages, each with the `mark` at that moment."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, weakref.ref[Definition]]] = deque(maxlen=_MOST_IN_A_MESSAGE)


def methods_in(named: Sequence[Definition], called: object) -> Definition | None:
    """The code that an object may run later. It is made by a call of `called` that names these definitions."""
    reached = {key: each for definition in named for key, each in definition.watched().reached.items()}
    if not isinstance(called, type):
        reached.pop(id(called), None)
    if not reached:
        return None
    titles = ", ".join(sorted({title for each in named for title in each.title.split(", ")}))
    # Objects that were made alike share the name, so that a receiver fetches once for them all.
    name = f"{titles}{_METHODS}{hash(frozenset(reached))}"
    return definitions.latest(name) or definitions.of(name, Methods(reached.values()))


def _is_only_here(name: str, value: Any) -> bool:
    """Whether some receiver lacks it, or it was typed into this process and so is in no script that others run."""
    if name.partition(".")[0] in given_to_all:
        return False
    if receivers.all_have is not None and name.partition(".")[0] not in receivers.all_have:
        return True
    if type(value) is FunctionType:
        value = inspect.unwrap(value)
    if type(value) is FunctionType and value.__globals__ is vars(sys.modules[MAIN]):
        return not os.path.isfile(value.__code__.co_filename)
    return not os.path.isfile(getattr(sys.modules[MAIN], "__file__", None) or "")


_versions = itertools.count(1)


class Definitions:
    """The latest version of each name, those that open calls hold, and some others for messages on their way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.mark = 0  # It rises with each mention of a watched definition, on any thread.
        self._mentions = _Mentions()
        self._latest: dict[str, Definition] = {}
        self._latest_methods: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()
        self._redefinitions = 0
        self._replaced: deque[tuple[int, Definition]] = deque(maxlen=_KEPT_VERSIONS)  # Each with that count.
        self._by_version: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()

    def of(self, name: str, value: object) -> Definition:
        definition = self.latest(name)
        was_watched = definition is not None and definition.watch is not None
        if definition is None or not definition.is_current(value):
            definition = Definition(name, value, next(_versions), weakly(of_call.get()))
            if was_watched or type(value) is Methods or _is_only_here(name, value):
                definition.watched()
            self._add(definition)
        if definition.watch is not None:
            self.mention(definition)
        return definition

    @locked
    def mention(self, definition: Definition) -> None:
        self.mark += 1
        self._mentions.recent.append((self.mark, weakref.ref(definition)))

    def named_since(self, mark: int, label: bytes = b"") -> list[Definition]:
        """The watched definitions in a message that this thread has encoded since the mark, and in its label."""
        named = []
        if mark != self.mark:
            mentioned = [definition() for at, definition in self._mentions.recent if at > mark]
            named = [each for each in mentioned if each is not None]
        if label.startswith(_MAIN_LABEL):
            called = self._by_version.get(int(label.rpartition(b":")[2]))
            if called is not None and called.watch is not None:
                named.append(called)
        return named

    def latest(self, name: str) -> Definition | None:
        return self._latest.get(name) or self._latest_methods.get(name)

    @locked
    def _add(self, definition: Definition) -> None:
        self._by_version[definition.version] = definition
        if type(definition.value) is Methods:  # Only calls name it, and they hold their versions.
            definition.value.latest = definition
            self._latest_methods[definition.name] = definition
            return
        earlier = self._latest.get(definition.name)
        self._latest[definition.name] = definition
        if earlier is None:
            return
        self._replaced.append((self._redefinitions, earlier))
        if not definition.reaches_all_of(earlier):
            self._redefinitions += 1
            while self._replaced[0][0] < self._redefinitions - _KEPT_REDEFINITIONS:
                self._replaced.popleft()

    def at(self, version: int) -> Definition:
        definition = self._by_version.get(version)
        if definition is None:
            raise SerializationError(
                f"It names a function or class of __main__. Since it was sent, globals have changed over "
                f"{_KEPT_VERSIONS} times, or definitions over {_KEPT_REDEFINITIONS}. Pass what changes as an argument."
            )
        return definition


definitions = Definitions()
