"""Tells the loss of a worker from an error of the function that it ran."""

from __future__ import annotations

from farcall.rpc import hooks
from farcall.rpc.errors import WorkerLostError


def is_loss_of(error: BaseException, name: str, incarnation: int) -> bool:
    """A function may itself raise `WorkerLostError`, about any worker, even about a former life of its own."""
    return isinstance(error, WorkerLostError) and hooks.incarnation(name) != incarnation
