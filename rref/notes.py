"""What the ledgers of two workers tell each other."""

from __future__ import annotations

from typing import NamedTuple


class Hold(NamedTuple):
    """Holder to owner: list me."""

    ref: int
    wants_answer: bool


class Held(NamedTuple):
    """Owner to holder: you are listed."""

    ref: int


class Unpin(NamedTuple):
    """Receiver to sender: the owner knows of me, or I will never use this reference."""

    pin: int


class Drop(NamedTuple):
    """Holder to owner: strike me off."""

    ref: int


class Abort(NamedTuple):
    """Creator to owner: the creation failed or timed out."""

    ref: int
    text: str


class Fence(NamedTuple):
    """Anyone to all: answer once you refuse these workers and your `Hold`s are answered."""

    sweep: int
    lost: tuple[int, ...]


class Fenced(NamedTuple):
    sweep: int


LedgerNote = Hold | Held | Unpin | Drop | Abort | Fence | Fenced
