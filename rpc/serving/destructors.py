"""Keeps the process from ending in the middle of a destructor that was handed to a daemon thread."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable

from farcall.backends import forks

_unfinished: set[threading.Event] = set()


def post_awaited(post: Callable[[Callable[[], object]], None], destructor: Callable[[], object]) -> None:
    """Give the destructor to `post`, which runs it on another thread. The process waits for it at exit."""
    finished = threading.Event()

    def run() -> None:
        try:
            destructor()
        finally:
            _unfinished.discard(finished)
            finished.set()

    _unfinished.add(finished)
    try:
        post(run)
    except BaseException:
        _unfinished.discard(finished)
        raise


@atexit.register
def _wait_for_all() -> None:
    while _unfinished:  # One destructor may free the next object.
        for finished in _unfinished.copy():
            finished.wait()


forks.in_child.append(_unfinished.clear)
