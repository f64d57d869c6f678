"""Functions and classes by name.

A label is `module:qualified.name`. One in `__main__` has `:version` added, since a receiver that lacks the name fetches
the definition and must know when to fetch it again. A name given to `register` is `:name`.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from farcall.backends.locks import locked

MAIN = "__main__"
MAIN_MODULES = (MAIN, "__mp_main__")  # multiprocessing runs the script under the second name.
MISSING: Any = object()
FLAGS = "_farcall_flags"  # An attribute of a function: the frame flags that its calls get.
_KEPT_VERSIONS = 1024
_LONGEST_NAME = 1000

registered: dict[str, Callable[..., Any]] = {}
given_to_all: set[str] = set()  # The names of `__main__` that a launcher put here, and so in its other workers too.
_whole_modules: dict[str, object] = {}


def find(module: object, path: Iterable[str]) -> Any:
    for name in path:
        module = getattr(module, name, MISSING)
    return module


def importable(value: object) -> tuple[str, str] | None:
    """The module and name under which this very object can be found."""
    if type(value) is FunctionType and value.__name__ == "<lambda>":
        return None
    module = _text_attribute(value, "__module__")
    if module in sys.modules:
        for name in (_text_attribute(value, "__qualname__"), _text_attribute(value, "__name__")):
            if name and find(sys.modules[module], name.split(".")) is value:
                return (MAIN if module in MAIN_MODULES else module), name
    return None


def is_imported(value: object) -> bool:
    """Whether another process finds it by importing its module."""
    return (found := importable(value)) is not None and found[0] != MAIN


def _text_attribute(value: object, name: str) -> str:
    try:
        found = getattr(value, name)
    except Exception:  # Its `__getattr__` may raise anything.
        return ""
    return found if type(found) is str else ""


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

    __slots__ = ("name", "uses", "value", "version")

    def __init__(self, name: str, value: object, version: int) -> None:
        self.name, self.value, self.version = name, value, version
        self.uses: dict[str, int] = {}  # The globals that went with it when it was fetched, and their stamps.

    def is_current(self) -> bool:
        return all(stamp_of(name) == stamp for name, stamp in self.uses.items())


_versions = itertools.count(1)


class Definitions:
    """The latest version of each name, and some earlier ones for the calls that are still on their way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._latest: dict[str, Definition] = {}
        self._by_version: dict[int, Definition] = {}

    def of(self, name: str, value: object) -> Definition:
        known = self._latest.get(name)
        if known is not None and known.value is value and (not known.uses or known.is_current()):
            return known
        return self._add(Definition(name, value, next(_versions)))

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
# Definitions that came from other workers. They go back by name, or the receiver's own would be overwritten.
fetched: weakref.WeakSet[Any] = weakref.WeakSet()


_bindings: dict[str, tuple[Callable[[], object], int]] = {}


def stamp_of(name: str) -> int:
    """A number that changes when a global of `__main__` is rebound."""
    value = vars(sys.modules[MAIN]).get(name, MISSING)
    if (known := _bindings.get(name)) is None or known[0]() is not value or (value is None and known[0] is not _none):
        try:
            known = (weakref.ref(value), next(_versions))
        except TypeError:
            known = (_none if value is None else lambda: value, next(_versions))
        _bindings[name] = known
    return known[1]


def _none() -> None:
    """Stands for a global that is None, which a dead weak reference must not be taken for."""


def main_name(value: object) -> str | None:
    """For a function or class whose module is `__main__`: the name that it goes by, if it has one."""
    if found := importable(value):
        return found[1]
    name: str = getattr(value, "__qualname__", "<")
    return name if "<" not in name and value in fetched else None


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
    name = function.__qualname__ if type(function) is FunctionType else _text_attribute(function, "__qualname__")
    name = name or _text_attribute(type(function), "__qualname__")
    return b":" + name[:_LONGEST_NAME].encode(errors="replace")
