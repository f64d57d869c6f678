"""Starting a thread in a worker whose address space may be nearly full."""

from __future__ import annotations

import resource
import threading

from farcall.backends.datapath import headroom

# libc reads this limit once, at start. `threading.stack_size` cannot be read without being reset.
_STACK_BYTES = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
_LEFT_BYTES = 12 << 20  # The receiver's margin, and what the carrier lets a peer send without asking.
_LEFT_BY_A_VITAL_THREAD = 3 << 20


class NoRoomForThreadError(RuntimeError):
    pass


def has_room_for_thread(is_vital: bool = False) -> bool:
    return headroom.address_space_left() >= _STACK_BYTES + (_LEFT_BY_A_VITAL_THREAD if is_vital else _LEFT_BYTES)


def start_thread(thread: threading.Thread, is_vital: bool = False) -> None:
    """If its stack took the last of the memory, `Thread.start` would wait for ever, or torch would crash."""
    if not has_room_for_thread(is_vital):
        raise NoRoomForThreadError(
            "There is not enough memory for another thread. Free some, or raise `ulimit -v` or `-d`."
        )
    thread.start()
