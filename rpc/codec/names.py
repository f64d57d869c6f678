"""Functions and classes by name.

A label is `module:qualified.name`. One in `__main__` has `:version` added, since a receiver that lacks the name fetches
the definition and must know when to fetch it again. A name given to `register` is `:name`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, Final

from . import versions
from .lookup import MAIN as MAIN
from .lookup import MISSING as MISSING
from .lookup import find as find
from .lookup import importable as importable
from .lookup import text_attribute

FLAGS: Final = "_farcall_flags"  # An attribute of a function: the frame flags that its calls get.
_LONGEST_NAME: Final = 1000
_MOST_CACHED: Final = 4096

registered: Final[dict[str, Callable[..., Any]]] = {}


class Name:
    """A label, taken apart."""

    def __init__(self, label: bytes) -> None:
        module, _, name = label.decode().partition(":")
        version = ""
        if module:
            name, _, version = name.partition(":")
        self.module = module  # Empty for a registered name.
        self.path = name.split(".") if module else [name]
        self.version = int(version or "0")


_parsed: Final[dict[bytes, Name]] = {}
_whole_modules: Final[dict[str, object]] = {}


def parse(label: bytes) -> Name:
    name = _parsed.get(label)
    if name is None:
        if len(_parsed) > _MOST_CACHED:
            _parsed.clear()
        name = Name(label)
        _parsed[label] = name
    return name


def display(label: bytes) -> str:
    text = label.decode(errors="replace")
    if text.startswith(MAIN + ":"):
        return text.split(":")[1]
    return text[1:] if text.startswith(":") else text.replace(":", ".", 1)


def resolve(label: bytes) -> Any:
    """MISSING also while the body of its module is still running. `importlib.import_module` waits for that."""
    name = parse(label)
    module = sys.modules.get(name.module)
    if module is None:
        return MISSING
    if _whole_modules.get(name.module) is not module:
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return MISSING
        _whole_modules[name.module] = module
    return _find_in(module, name.path)


def _find_in(module: object, path: list[str]) -> object:
    found = module
    for step in path:
        found = getattr(found, step, MISSING)
    return found


class _Known:
    def __init__(self, function: object, module: str, name: str) -> None:
        self.module = module
        self.name = name
        self.path = name.split(".")
        self.label = f"{module}:{name}".encode()
        self.flags: int = vars(function).get(FLAGS, 0) if type(function) is FunctionType else 0


_known: Final[dict[int, _Known]] = {}  # By id. An entry is checked on each use, so a reused id does no harm.


def label_of(function: Any) -> tuple[bytes, int] | None:
    """The label and the frame flags of a callable that can go by name."""
    known = _known.get(id(function))
    if known is None or _find_in(sys.modules.get(known.module), known.path) is not function:
        found = importable(function)
        if found is None:
            return None
        if len(_known) > _MOST_CACHED:
            _known.clear()
        known = _Known(function, *found)
        _known[id(function)] = known
    if known.module == MAIN:
        return b"%s:%d" % (known.label, versions.definitions.of(known.name, function).version), known.flags
    return known.label, known.flags


def registered_label(name: str) -> bytes:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A function's name has 1 to {_LONGEST_NAME} characters, not {len(name)}.")
    return b":" + name.encode()


def carried_label(function: object) -> bytes:
    """Only for people to read."""
    name = function.__qualname__ if type(function) is FunctionType else text_attribute(function, "__qualname__")
    name = name or text_attribute(type(function), "__qualname__")
    return b":" + name[:_LONGEST_NAME].encode(errors="replace")
