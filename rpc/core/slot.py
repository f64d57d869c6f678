"""A value on its owner."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.protocol.frames import Origin
from farcall.rpc.runtime.waits import Signal
from farcall.rpc.streams import Marks

# A class attribute: a factory, as `Extensions` takes, of what lets in the calls to the class's instances.
ADMITTER = "_farcall_admitter"
_mro_of, _attributes_of = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__
_name_of = vars(type)["__name__"].__get__
_flags_of, _DEFINED_IN_PYTHON = vars(type)["__flags__"].__get__, 1 << 9


class Slot(Signal):
    """Local handles hold it directly, so Python's collector frees cycles within one worker. It is filled once."""

    __slots__ = (
        "__weakref__", "admitter", "bindings", "born", "error", "is_filled", "marks", "orders", "origin", "value",
    )  # fmt: skip
    is_value = True

    def __init__(self, origin: Origin) -> None:
        self.what, self.causes, self.listeners = "a value to be made", (), {}
        self.origin, self.born = origin, time.monotonic()
        self.is_filled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.marks: Marks | None = None
        self.admitter: Callable[[], Any] | None = None
        self.bindings: Bindings | None = None  # Of the notebook's globals, for an iterator, whose code runs later.
        self.orders: Any = None  # The admitter's.

    def describe(self) -> str:
        return f"the value of {self.causes[0].describe()}" if self.causes else self.what

    def class_name(self) -> str:
        """Empty until there is a value."""
        return _name_of(type(self.value)) if self.is_filled and self.error is None else ""

    def fill(self, value: object, error: BaseException | None, marks: Marks | None = None) -> None:
        admitter = _admitter_of(kind) if _flags_of(kind := type(value)) & _DEFINED_IN_PYTHON else None
        if not self.is_filled:  # No call from here to the last store, so no other thread comes between.
            self.value, self.error, self.marks = value, error, marks
            self.admitter, self.is_filled = admitter, True
            self.notify_for_good()

    def when_filled(self, listener: Callable[[], object]) -> None:
        self.listeners[listener] = None
        if self.is_filled:
            self.listeners.pop(listener, None)
            listener()


def _admitter_of(kind: type) -> Callable[[], Any] | None:
    """Found without asking the class, whose metaclass is user code."""
    for base in _mro_of(kind):
        if ADMITTER in (attributes := _attributes_of(base)):
            admitter: Callable[[], Any] = attributes[ADMITTER]
            return admitter
    return None
