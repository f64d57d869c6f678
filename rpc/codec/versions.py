"""The versions of the `__main__` names that this process has sent. A receiver that lacks a name fetches one."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from farcall.backends.locks import locked
from farcall.rpc.errors import SerializationError

from .lookup import MAIN
from .watching import Methods, Watch

_MAIN_LABEL = f"{MAIN}:".encode()
_METHODS = "/methods/"
_KEPT_VERSIONS = 1024
_MOST_IN_A_MESSAGE = 256

given_to_all: set[str] = set()  # The names of `__main__` that a launcher put here, and so in its other workers too.


class Definition:
    """One version of a `__main__` name that this process sent, or of the `Methods` of an object."""

    __slots__ = ("__weakref__", "name", "value", "version", "watch")

    def __init__(self, name: str, value: object, version: int) -> None:
        self.name = name
        self.value = value
        self.version = version
        # None while the receivers are taken to have their own. Watching it would only slow their calls.
        self.watch: Watch | None = None

    @property
    def title(self) -> str:
        return self.name.partition(_METHODS)[0]

    def watched(self) -> Watch:
        if self.watch is None:
            self.watch = Watch(self.name, self.value)
        return self.watch


class _Mentions(threading.local):
    """The watched definitions that this thread has lately named in messages, each after the mark of its time."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, Definition]] = deque(maxlen=_MOST_IN_A_MESSAGE)


def methods_in(named: Sequence[Definition], called: object) -> Definition | None:
    """What an object may use later, if a call of this function that named these definitions has made it."""
    reached = {key: each for definition in named for key, each in definition.watched().reached.items()}
    if not isinstance(called, type):
        reached.pop(id(called), None)
    if not reached:
        return None
    titles = ", ".join(sorted({each.title for each in named}))
    # Objects that were made alike share the name, so that a receiver fetches once for them all.
    name = f"{titles}{_METHODS}{hash(frozenset(reached))}"
    return definitions.latest(name) or definitions.of(name, Methods(reached.values()))


def _is_only_here(name: str, value: Any) -> bool:
    """Whether it was typed into this process, as in a notebook, and so is in no script that other workers run."""
    if name.partition(".")[0] in given_to_all:
        return False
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
        self._recent: deque[Definition] = deque(maxlen=_KEPT_VERSIONS)
        self._by_version: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()

    def of(self, name: str, value: object) -> Definition:
        definition = self._latest.get(name)
        was_watched = definition is not None and definition.watch is not None
        if (
            definition is None
            or definition.value is not value
            or (was_watched and not definition.watched().is_current())
        ):
            definition = Definition(name, value, next(_versions))
            if was_watched or type(value) is Methods or _is_only_here(name, value):
                definition.watched()
            self._add(definition)
        if definition.watch is not None:
            self.mention(definition)
        return definition

    @locked
    def mention(self, definition: Definition) -> None:
        self.mark += 1
        self._mentions.recent.append((self.mark, definition))

    def named_since(self, mark: int, label: bytes = b"") -> list[Definition]:
        """The watched definitions in a message that this thread has encoded since the mark, and in its label."""
        named = [definition for at, definition in self._mentions.recent if at > mark] if mark != self.mark else []
        if label.startswith(_MAIN_LABEL):
            called = self._by_version.get(int(label.rpartition(b":")[2]))
            if called is not None and called.watch is not None:
                named.append(called)
        return named

    def latest(self, name: str) -> Definition | None:
        return self._latest.get(name)

    @locked
    def _add(self, definition: Definition) -> None:
        self._latest[definition.name] = definition
        self._by_version[definition.version] = definition
        self._recent.append(definition)

    def at(self, version: int) -> Definition:
        definition = self._by_version.get(version)
        if definition is None:
            raise SerializationError(
                f"It names a function or class of __main__ whose globals have changed over {_KEPT_VERSIONS} times "
                "since it was sent. Pass what changes as an argument."
            )
        return definition


definitions = Definitions()
