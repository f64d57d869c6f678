"""The receiver's copy of a notebook's globals, which all functions and classes from that notebook share.

Calls overlap, so a global may be replaced while a call that was made before the change is still queued or running.
Each call therefore holds the bindings that it was made with, and reads a replaced global from those.

So do the call's callbacks, the threads that it starts, and its work on a `ThreadPoolExecutor`. Such a read is slower
than that of an imported module's global. A global that is looked up with `globals()`, `eval` or `exec` is current only
if one of the code's own strings names it. A changed global that holds tensors or instances of an unchanged one, as an
optimizer holds a model's parameters, gets the receiver's own.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from farcall.backends.interrupts import Deferred
from farcall.backends.locks import locked

from .lookup import MAIN, MISSING

T = TypeVar("T")


class Deleted:
    """The value of a global that the notebook has deleted."""


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Binding:
    """One state of one global, or of a class."""

    scope: SharedGlobals | None = None  # A class has neither a scope nor a stamp.
    stamp: int = 0  # A later state has a higher one.
    replaced_value: Any = MISSING  # While the binding is the latest, its value is in the scope itself.


Bindings = dict[str, Binding]
of_call: ContextVar[Bindings | None] = ContextVar("farcall_bindings", default=None)


def weakly(bindings: Bindings | None) -> Bindings | None:
    """A copy that keeps no replaced value alive. Once no call holds such a value, the copy reads the latest."""
    return cast(Bindings, weakref.WeakValueDictionary(bindings)) if bindings else None


def run_with(bindings: Bindings | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    token = of_call.set(bindings)
    try:
        return function(*args, **kwargs)
    finally:
        of_call.reset(token)


class SharedGlobals(dict[str, Any]):
    def __init__(self) -> None:
        super().__init__(__name__=MAIN)
        self.lock = threading.RLock()
        self.latest: Bindings = {}
        self.by_stamp: weakref.WeakValueDictionary[int, Binding] = weakref.WeakValueDictionary()
        self._replaced: set[weakref.ref[Binding]] = set()

    def bind(self, name: str, stamp: int, value: object) -> Binding:
        """Take in a state that has arrived. It replaces an earlier one, and never a later one.

        Only the thread that holds the lock of its `Fetched` calls this.
        """
        with Deferred():
            return self.by_stamp.get(stamp) or self._add(name, stamp, value)

    def _add(self, name: str, stamp: int, value: object) -> Binding:
        binding = Binding(self, stamp)
        self.by_stamp[stamp] = binding
        latest = self.latest.get(name)
        if latest is not None and latest.stamp > stamp:
            self._keep_replaced(binding, value)
            return binding
        if latest is not None:
            self._keep_replaced(latest, dict.get(self, name, Deleted))
        if value is Deleted:
            self.pop(name, None)
        else:
            self[name] = value
        self.latest[name] = binding
        return binding

    @locked
    def _keep_replaced(self, binding: Binding, value: object) -> None:
        binding.replaced_value = value
        self._replaced.add(weakref.ref(binding, self._forget_replaced))
        self.__class__ = _GlobalsByCall

    @locked
    def _forget_replaced(self, reference: weakref.ref[Binding]) -> None:
        self._replaced.discard(reference)
        if not self._replaced:
            self.__class__ = SharedGlobals


class _GlobalsByCall(SharedGlobals):
    """This slows each read of a global or a builtin, so a scope has this class only while a replaced value is held."""

    def __getitem__(self, name: str) -> Any:
        # `_add` keeps the old value before it stores the new one, so reading in the opposite order misses no change.
        value = dict.get(self, name, Deleted)
        bindings = of_call.get()
        binding = bindings.get(name) if bindings else None
        if binding is not None and binding.scope is self and binding.replaced_value is not MISSING:
            value = binding.replaced_value
        if value is Deleted:
            raise KeyError(name)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
