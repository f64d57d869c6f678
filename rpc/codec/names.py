"""Functions and classes by name.

A label is `module:qualified.name`. One in `__main__` has `:version` added, since a receiver that lacks the name fetches
the definition and must know when to fetch it again. A name given to `register` is `:name`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from farcall.backends.locks import locked
from farcall.rpc.errors import SerializationError

from .lookup import MAIN as MAIN
from .lookup import MAIN_MODULES as MAIN_MODULES
from .lookup import MISSING as MISSING
from .lookup import find as find
from .lookup import importable as importable
from .lookup import text_attribute
from .watching import Methods, Watch

FLAGS = "_farcall_flags"  # An attribute of a function: the frame flags that its calls get.
_METHODS = "/methods/"
_KEPT_VERSIONS = 1024
_LONGEST_NAME = 1000

registered: dict[str, Callable[..., Any]] = {}
given_to_all: set[str] = set()  # The names of `__main__` that a launcher put here, and so in its other workers too.
_whole_modules: dict[str, object] = {}


@functools.lru_cache(maxsize=4096)
def parse(label: bytes) -> tuple[str, tuple[str, ...], int]:
    module, _, name = label.decode().partition(":")
    if not module:
        return "", (name,), 0
    name, _, version = name.partition(":")
    return module, tuple(name.split(".")), int(version or 0)


def display(label: bytes) -> str:
    text = label.decode(errors="replace")
    if text.startswith(MAIN + ":"):
        return text.split(":")[1]
    return text[1:] if text.startswith(":") else text.replace(":", ".", 1)


def resolve(label: bytes) -> Any:
    """MISSING also while the body of its module is still running. `importlib.import_module` waits for that."""
    name, path, _ = parse(label)
    if (found := sys.modules.get(name)) is None:
        return MISSING
    if _whole_modules.get(name) is not found:
        if getattr(getattr(found, "__spec__", None), "_initializing", False):
            return MISSING
        _whole_modules[name] = found
    for step in path:
        found = getattr(found, step, MISSING)
    return found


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


class _ThisThread(threading.local):
    named: list[Definition] | None = None  # While a message is made: the watched definitions that it names.


this_thread = _ThisThread()


@contextlib.contextmanager
def noting() -> Iterator[list[Definition]]:
    outer = this_thread.named
    try:
        this_thread.named = []
        yield this_thread.named
    finally:
        this_thread.named = outer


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
        if definition.watch is not None and this_thread.named is not None:
            this_thread.named.append(definition)
        return definition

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


class _Known:
    __slots__ = ("in_main", "module", "name", "named", "path")

    def __init__(self, module: str, name: str, flags: int) -> None:
        self.module, self.name, self.path = module, name, name.split(".")
        self.in_main = module == MAIN
        self.named = f"{module}:{name}".encode(), flags


_known: dict[int, _Known] = {}  # By id. An entry is checked on each use, so a reused id does no harm.


def label_of(function: Any) -> tuple[bytes, int] | None:
    """The label and the frame flags of a callable that can go by name."""
    known = _known.get(id(function))
    if known is None or (
        getattr(sys.modules.get(known.module), known.name, None) is not function
        and find(sys.modules.get(known.module), known.path) is not function
    ):
        if (found := importable(function)) is None:
            return None
        if len(_known) > 4096:
            _known.clear()
        known = _known[id(function)] = _Known(
            *found, vars(function).get(FLAGS, 0) if type(function) is FunctionType else 0
        )
    if known.in_main:
        return b"%s:%d" % (known.named[0], definitions.of(known.name, function).version), known.named[1]
    return known.named


def watched_in(label: bytes) -> list[Definition]:
    """The definition that a label names, if it is watched."""
    version = parse(label)[2]
    definition = definitions.at(version) if version else None
    return [] if definition is None or definition.watch is None else [definition]


def registered_label(name: str) -> bytes:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A function's name has 1 to {_LONGEST_NAME} characters, not {len(name)}.")
    return b":" + name.encode()


def carried_label(function: object) -> bytes:
    """Only for people to read."""
    name = function.__qualname__ if type(function) is FunctionType else text_attribute(function, "__qualname__")
    name = name or text_attribute(type(function), "__qualname__")
    return b":" + name[:_LONGEST_NAME].encode(errors="replace")
