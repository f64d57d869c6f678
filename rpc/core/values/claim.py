"""Notices that a handle to another worker's value is gone."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class Claim(weakref.ref[Any]):
    """One handle's share in another worker's value, and a weak reference to an object that only the handle holds.

    Its callback is a C function that queues the claim for the timer thread, which then calls it. Unlike a `__del__`,
    that runs no Python code on the thread that drops the handle, where a signal's handler could cut it short.
    """

    __slots__ = ("drop", "is_released", "ref")
    ref: int
    is_released: bool
    drop: Callable[[Claim], None]

    def __call__(self) -> None:
        self.drop(self)
