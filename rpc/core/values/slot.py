"""A value on its owner."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.protocol.frames import Origin
from farcall.rpc.runtime.waits import Notifier, state_lock
from farcall.rpc.streams import Marks

# A class attribute: a factory, as `Extensions` takes, of what lets in the calls to the class's instances.
ADMITTER: Final = "_farcall_admitter"
# These read a class without asking its metaclass, which is user code.
_mro_of: Final = vars(type)["__mro__"].__get__
_attributes_of: Final = vars(type)["__dict__"].__get__
_name_of: Final = vars(type)["__name__"].__get__


class Slot(Notifier):
    """Local handles hold it directly, so Python's collector frees cycles within one worker. It is filled once."""

    def __init__(self, origin: Origin) -> None:
        super().__init__("a value to be made")
        self.origin = origin
        self.born = monotonic()
        self.is_filled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.marks: Marks | None = None
        self.admitter: Callable[[], Any] | None = None
        self.orders: Any = None  # The admitter's.
        self.bindings: Bindings | None = None  # Of the notebook's globals, for an iterator, whose code runs later.

    def describe(self) -> str:
        causes = self.causes
        return f"the value of {causes[0].describe()}" if causes else self.what

    def is_value(self) -> bool:
        return True

    def class_name(self) -> str:
        """Empty until there is a value."""
        return str(_name_of(type(self.value))) if self.is_filled and self.error is None else ""

    def fill(self, value: object, error: BaseException | None, marks: Marks | None = None) -> None:
        """Only the first of several calls counts."""
        admitter = _admitter_of(type(value))
        with Deferred():
            with CriticalSection(state_lock):
                if self.is_filled:
                    return
                self.value = value
                self.error = error
                self.marks = marks
                self.admitter = admitter
                self.is_filled = True  # Last, since a reader that sees this takes no lock.
            self.notify_for_good()

    def when_filled(self, listener: Callable[[], object]) -> None:
        """The listener is quick, and is called exactly once."""
        with CriticalSection(state_lock):
            if not self.is_filled:
                self.listeners[listener] = None
                return
        listener()


def _admitter_of(kind: type) -> Callable[[], Any] | None:
    for base in _mro_of(kind):
        admitter: Callable[[], Any] | None = _attributes_of(base).get(ADMITTER)
        if admitter is not None:
            return admitter
    return None
