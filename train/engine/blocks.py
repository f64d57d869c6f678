"""`with` blocks around the program's own code, where signals cannot be deferred.

Python does not finish `__exit__` if Ctrl-C strikes at the end of `__enter__` or at the start of `__exit__`. But a
`with` statement always looks up `__exit__` first and drops it last, which a weak reference can see.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from farcall.rpc import hooks

is_outside_on_purpose = ContextVar("farcall_outside_on_purpose", default=False)


class _WatchedExit:
    def __get__(self, block: UndoneOnExit | None, owner: type) -> Callable[..., None]:
        if block is None:
            return UndoneOnExit._leave
        leave = partial(block._leave)  # A bound method would be dropped before it is called.
        if block._undo is None:
            block._watch = weakref.ref(leave, block._leave)
        return leave


class UndoneOnExit:
    """A subclass's `__enter__` sets `_undo`, which is called once however the block ends."""

    _undo: Callable[[], object] | None = None
    _watch: object = None
    __exit__ = _WatchedExit()

    def _leave(self, *_: object) -> None:
        with hooks.Deferred():
            undo = self._undo
            self._undo = None
            self._watch = None
            if undo is not None:
                undo()


class Carrying(UndoneOnExit):
    """A block whose calls carry this context, or none."""

    def __init__(self, context: hooks.Baggage | None) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._undo = partial(hooks.baggage.set, hooks.baggage.get())
        hooks.baggage.set(self._context)


class OutsideContexts(UndoneOnExit):
    """A block whose calls are meant to have no context, so that no backward pass takes them for a mistake."""

    def __enter__(self) -> None:
        self._undo = partial(_set_state, hooks.baggage.get(), is_outside_on_purpose.get())
        _set_state(None, True)


def _set_state(baggage: hooks.Baggage | None, is_outside: bool) -> None:
    hooks.baggage.set(baggage)
    is_outside_on_purpose.set(is_outside)
