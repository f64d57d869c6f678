"""Lets an object's `__reduce__` or `__getstate__` find out that it is farcall which pickles it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol


class Message(Protocol):
    # An object that is locked while the message reads it adds a function that unlocks it.
    releases: list[Callable[[], object]]


class _PicklingThread(threading.local):
    # This cannot be a context variable. A destructor may make a call, and Python 3.11 crashes if the destructor sets a
    # context variable while the code that it interrupted is setting one.
    encoder: Message | None = None


this_thread = _PicklingThread()

# A guard sees each value that a message reads, and delays whatever would change it until the message's releases run.
Guard = Callable[[Message, object], None]


def _no_guard() -> Guard | None:
    return None


# Makes the guard for a notebook's globals, which are pickled outside the message's own encoder. The core replaces this
# function once there are tensors to guard.
new_guard: Callable[[], Guard | None] = _no_guard
