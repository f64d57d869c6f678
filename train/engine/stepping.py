"""Lets one change of a worker's parameters run at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from farcall.rpc import constants, hooks

T = TypeVar("T")


class Stepping:
    """One lock for the worker, since several optimizers may lend `.grad` to the same parameter."""

    def __init__(self) -> None:
        self.lock = hooks.WaitedLock("another optimizer step")

    @hooks.on_default_streams
    @hooks.locked
    def change(self, change: Callable[[], T], timeout: float = constants.UNSET_RPC_TIMEOUT) -> T:
        """Change parameters, while no step runs and no message copies them.

        Ctrl-C can end the wait for that. It is deferred during `change`, since half a step is worse than a late Ctrl-C.
        """
        return hooks.update_tensors(change, timeout)
