"""A notebook's class that only holds settings, as in `class Config: rate = 0.1`, is a value like any other global.

It is judged by its contents, and a change makes a new class on the receiver, so that earlier calls keep the old one.
A class with methods or subclasses stays one class, since its instances and subclasses must follow its changes.
"""

from __future__ import annotations

import weakref
from typing import Any

from .lookup import MAIN_MODULES

_MADE_BY_PYTHON = ("__dict__", "__weakref__", "__slotnames__")
_arrived: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()


def is_namespace(value: Any) -> bool:
    if type(value) is not type or value.__module__ not in MAIN_MODULES:
        return False
    if value.__bases__ != (object,) or type.__subclasses__(value):
        return False
    attributes = attributes_of(value)
    has_methods = any(hasattr(type(each), "__get__") for each in attributes.values())
    return not has_methods and not all(name.startswith("__") for name in attributes)


def attributes_of(cls: type) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(cls).copy().items() if name not in _MADE_BY_PYTHON}
    return attributes | {"__qualname__": cls.__qualname__}


def make(name: str) -> type:
    return type(name, (), {})


def find_or_make(name: str, digest: bytes) -> type:
    """All that arrive with the same contents are one class."""
    return _arrived.setdefault(digest, make(name))


def fill(cls: type, attributes: dict[str, Any]) -> None:
    """A class that arrived before keeps what the receiver's functions have done to it."""
    if not is_namespace(cls):
        for name, value in attributes.items():
            setattr(cls, name, value)
