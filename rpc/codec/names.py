"""Functions and classes by name.

A label is `module:qualified.name`. One in `__main__` has `:version` added, since a receiver that lacks the name fetches
the definition and must know when to fetch it again. A name given to `register` is `:name`.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from farcall.backends.locks import locked

from .lookup import MAIN as MAIN
from .lookup import MAIN_MODULES as MAIN_MODULES
from .lookup import MISSING as MISSING
from .lookup import find as find
from .lookup import importable as importable
from .lookup import main_name, text_attribute
from .watching import Watch

FLAGS = "_farcall_flags"  # An attribute of a function: the frame flags that its calls get.
_METHODS = ".*"  # Added to the name of a class, it stands for what its instances use once they are built.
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
    """One version of a `__main__` name that this process sent."""

    __slots__ = ("name", "value", "version", "watch")

    def __init__(self, name: str, value: object, version: int) -> None:
        self.name, self.value, self.version = name, value, version
        # None while the receivers are taken to have their own. Watching it would only slow their calls.
        self.watch: Watch | None = None

    def watched(self) -> Watch:
        if self.watch is None:
            self.watch = Watch(self.name, self.value, with_constructor=not self.name.endswith(_METHODS))
            definitions.note_classes(self.watch.classes)
        return self.watch


def _is_only_here(name: str, value: Any) -> bool:
    """Whether it was typed into this process, as in a notebook, and so is in no script that other workers run."""
    if name.partition(".")[0] in given_to_all:
        return False
    if type(value) is FunctionType and value.__globals__ is vars(sys.modules[MAIN]):
        return not os.path.isfile(value.__code__.co_filename)
    return not os.path.isfile(getattr(sys.modules[MAIN], "__file__", None) or "")


_versions = itertools.count(1)


class Definitions:
    """The latest version of each name, and some earlier ones for the calls that are still on their way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._latest: dict[str, Definition] = {}
        self._by_version: dict[int, Definition] = {}
        self.classes: dict[str, type] = {}  # The watched ones, by name. Other workers may have instances of them.

    def note_classes(self, classes: Iterable[type]) -> None:
        for cls in classes:
            name = main_name(cls)
            if name is not None:
                self.classes[name] = cls

    def of_classes_with(self, method: str) -> list[tuple[str, int]]:
        """The names and versions that a call of this method may need."""
        found = []
        for name, cls in self.classes.copy().items():
            if any(method in vars(base) for base in cls.__mro__):
                definition = self.of(name + _METHODS, cls)
                definition.watched()
                found.append((definition.name, definition.version))
        return found

    def of(self, name: str, value: object) -> Definition:
        known = self._latest.get(name)
        if known is not None and known.value is value and (known.watch is None or known.watch.is_current()):
            return known
        definition = Definition(name, value, next(_versions))
        if (known is not None and known.watch is not None) or _is_only_here(name, value):
            definition.watched()
        return self._add(definition)

    @locked
    def _add(self, definition: Definition) -> Definition:
        self._latest[definition.name] = self._by_version[definition.version] = definition
        if len(self._by_version) > len(self._latest) + _KEPT_VERSIONS:
            outdated = (each for each in list(self._by_version.values()) if self._latest[each.name] is not each)
            del self._by_version[next(outdated).version]
        return definition

    def at(self, version: int) -> Definition:
        return self._by_version[version]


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


def registered_label(name: str) -> bytes:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A function's name has 1 to {_LONGEST_NAME} characters, not {len(name)}.")
    return b":" + name.encode()


def carried_label(function: object) -> bytes:
    """Only for people to read."""
    name = function.__qualname__ if type(function) is FunctionType else text_attribute(function, "__qualname__")
    name = name or text_attribute(type(function), "__qualname__")
    return b":" + name[:_LONGEST_NAME].encode(errors="replace")
