"""The objects that features and libraries keep, one for each agent."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from farcall.backends.locks import locked

T = TypeVar("T")


class _Extension:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Each has its own, since one factory may be slow, or ask for another's object.
        self.is_made = False
        self.value: Any = None

    @locked
    def make(self, factory: Callable[[], Any]) -> None:
        if not self.is_made:
            self.value = factory()
            self.is_made = True


class Extensions:
    def __init__(self) -> None:
        self._by_factory: dict[Callable[[], Any], _Extension] = {}

    def get(self, factory: Callable[[], T]) -> T:
        extension = self._by_factory.get(factory) or self._by_factory.setdefault(factory, _Extension())
        if not extension.is_made:
            extension.make(factory)
        value: T = extension.value
        return value

    def close(self) -> None:
        """They are closed in the order in which they were first asked for, each even if an earlier one raises."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._by_factory.clear)
            for extension in reversed(self._by_factory.copy().values()):
                if hasattr(extension.value, "close"):
                    stack.callback(extension.value.close)
