"""The control messages that the ledgers of two workers exchange."""

from __future__ import annotations

from typing import NamedTuple


class Hold(NamedTuple):
    """Holder to owner: add me to the value's holders."""

    ref: int
    wants_answer: bool


class Held(NamedTuple):
    """Owner to holder: you are listed."""

    ref: int


class Unpin(NamedTuple):
    """Receiver to sender: the owner knows of me, or I will never use this reference."""

    pin: int


class Drop(NamedTuple):
    """Holder to owner: remove me from the value's holders."""

    ref: int


class Abort(NamedTuple):
    """Creator to owner: the creation failed or timed out."""

    ref: int
    text: str


class Fence(NamedTuple):
    """From a worker that begins a sweep, to all: answer once you refuse these workers and your `Hold`s are answered."""

    sweep: int
    lost: tuple[int, ...]


class Fenced(NamedTuple):
    """The answer to a `Fence`."""

    sweep: int


LedgerMessage = Hold | Held | Unpin | Drop | Abort | Fence | Fenced
