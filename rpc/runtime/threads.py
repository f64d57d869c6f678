"""Starting a thread in a worker whose address space may be nearly full."""

from __future__ import annotations

import contextvars
import resource
import threading

from farcall.backends.datapath import headroom

# libc takes the size of a thread's stack from this limit. Asking `threading.stack_size` would reset that setting.
_STACK_BYTES = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
_LEFT_BYTES = 12 << 20  # The receiver's margin, and what the carrier lets a peer send without asking.
_LEFT_BY_A_VITAL_THREAD = 3 << 20


class NoRoomForThreadError(RuntimeError):
    pass


def has_room_for_thread(is_vital: bool = False) -> bool:
    return headroom.address_space_left() >= _STACK_BYTES + (_LEFT_BY_A_VITAL_THREAD if is_vital else _LEFT_BYTES)


def start_thread(thread: threading.Thread, is_vital: bool = False) -> None:
    """If its stack took the last of the memory, `Thread.start` would wait for ever, or torch would crash.

    A vital thread is one that the worker cannot serve without, so it may leave less memory.
    """
    if not has_room_for_thread(is_vital):
        raise NoRoomForThreadError(
            "There is not enough memory for another thread. Free some, or raise `ulimit -v` or `-d`."
        )
    contextvars.Context().run(thread.start)  # It must inherit nothing from the call that happens to start it.
