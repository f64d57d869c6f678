"""`with` blocks that end even if Ctrl-C strikes in `__enter__`, or before the first line of `__exit__`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from farcall.rpc import hooks


class _WatchedExit:
    """A `with` statement looks up `__exit__` before it enters, and drops it however it ends. A weak reference tells."""

    def __get__(self, block: Block | None, owner: type) -> Callable[..., None]:
        if block is None:
            return Block._leave
        leave = partial(block._leave)  # A bound method would be dropped before it is called.
        if not block._is_entered:
            block._watch = weakref.ref(leave, block._leave)
        return leave


class Block:
    """Its `__enter__` sets `_is_entered` before it changes anything."""

    _is_entered = False
    _watch: object = None

    def _undo(self) -> None:
        """It may follow any part of `__enter__`, or of itself."""
        raise NotImplementedError

    def _leave(self, *_: object) -> None:
        if self._is_entered:
            self._undo()
        self._is_entered, self._watch = False, None

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...

    else:
        __exit__ = _WatchedExit()


class Carrying(Block):
    """A block whose calls carry this context, or none."""

    def __init__(self, context: hooks.Baggage | None) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._outer, self._is_entered = hooks.baggage.get(), True
        hooks.baggage.set(self._context)

    def _undo(self) -> None:
        hooks.baggage.set(self._outer)
