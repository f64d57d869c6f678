"""Lets one change of a worker's parameters run at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from farcall.rpc import hooks

T = TypeVar("T")


class Stepping:
    """One lock for the worker, since several optimizers may lend `.grad` to the same parameter."""

    def __init__(self) -> None:
        self.lock = hooks.WaitedLock("another optimizer step")

    @hooks.on_default_streams
    @hooks.locked
    def change(self, change: Callable[[], T]) -> T:
        """Change parameters, while no step runs and no message copies them."""
        return hooks.update_tensors(change)

    @hooks.on_default_streams
    @hooks.locked
    def change_as_decided(self, change: Callable[[], T]) -> T:
        """Other owners make the change too, so it waits for as long as that takes."""
        return hooks.update_tensors(change, timeout=0)
