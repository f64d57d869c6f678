"""Functions that a library's decorator made. They hold that library's state, so the receiver decorates them again."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from . import cached, library, modules


def reduce(definition: object) -> Any:
    """None for any other function, and for a class."""
    if type(definition) is cached.Cached:
        return cached.reduce(definition)
    if type(definition) is FunctionType:
        return library.reduce_function(definition) or modules.reduce_compiled_function(definition)
    return None
