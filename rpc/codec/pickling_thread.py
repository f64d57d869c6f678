"""Lets an object's `__reduce__` or `__getstate__` find out that it is farcall which pickles it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol


class Message(Protocol):
    # Objects that keep still while they are read put here what lets them go.
    releases: list[Callable[[], object]]


class _ThisThread(threading.local):
    # It is no context variable, since a destructor may make a call, and Python 3.11 crashes if that sets one while the
    # interrupted code is setting one.
    encoder: Message | None = None


this_thread = _ThisThread()

# Is shown each value that a message reads, and holds off whatever would change it until the message's releases run.
Guard = Callable[[Message, object], None]


def _no_guard() -> Guard | None:
    return None


# For what is pickled outside a message's own encoder. The core replaces it once there are tensors to guard.
new_guard: Callable[[], Guard | None] = _no_guard
