"""Small pieces that the reducers share. A reducer tells pickle how to rebuild an object, as `__reduce__` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]


class PickledCall:
    """Unpickling this calls the function, and gives its result."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> Reduced:
        return self._reduced


def identity(value: object) -> object:
    return value


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)
