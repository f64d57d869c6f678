"""How a worker's process comes to its exit handlers and destructors, whatever the program has left running."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import multiprocessing.util
import signal
import threading
from collections.abc import Callable

from farcall.rpc.runtime.threads import start_thread

log = logging.getLogger("farcall")


class _Interruption(SystemExit):
    """It is a `SystemExit` so that `except Exception` and asyncio's loop let it through."""


class Interruptible:
    """Runs a function on the main thread, in such a way that another thread can end it."""

    def __init__(self) -> None:
        self._is_running = False
        self._is_asked = False
        self.was_interrupted = threading.Event()

    def run(self, function: Callable[[], object]) -> None:
        """Returns as usual if the function was interrupted."""
        former = signal.signal(signal.SIGINT, self._on_signal)
        try:
            try:
                self._is_running = True
                function()
            finally:
                self._is_running = False
        except _Interruption:
            pass
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_signal:
                signal.signal(signal.SIGINT, former or signal.SIG_DFL)

    def interrupt(self) -> None:
        """It has no effect while the function is in compiled code, or if that has set its own handler of SIGINT."""
        if self._is_running and signal.getsignal(signal.SIGINT) == self._on_signal:
            self._is_asked = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, number: int, frame: object) -> None:
        """A real Ctrl-C is for the parent to answer."""
        if self._is_running and self._is_asked and not self.was_interrupted.is_set():
            self.was_interrupted.set()
            raise _Interruption


def wait_for_threads(name: str, seconds: float) -> None:
    """Wait for the threads and child processes that are no daemons, as Python does at exit, but only for so long.

    Python runs no exit handler until they have ended, so one endless loop would keep all the handlers from running.
    It has no public way to limit these waits.
    """
    main = threading.main_thread()
    if not _run_for(seconds, vars(threading)["_shutdown"]):
        vars(threading)["_shutdown"] = lambda: None  # Or Python would begin the wait anew.
        _warn(name, seconds, [each.name for each in threading.enumerate() if not each.daemon and each is not main])
    if not _run_for(seconds, vars(multiprocessing.util)["_exit_function"]):  # This does nothing the second time.
        _warn(name, seconds, [each.name for each in multiprocessing.active_children()])


def _run_for(seconds: float, function: Callable[[], object]) -> bool:
    """Returns False if the function had to be interrupted."""
    interruptible = Interruptible()
    timer = threading.Timer(seconds, interruptible.interrupt)
    timer.daemon = True

    def run_against_timer() -> None:
        with contextlib.suppress(RuntimeError):  # If no thread is to be had, the wait has no limit.
            start_thread(timer)
        function()

    interruptible.run(run_against_timer)
    timer.cancel()
    return not interruptible.was_interrupted.is_set()


def _warn(name: str, seconds: float, leftovers: list[str]) -> None:
    log.warning(
        "%r has waited %g s for %s, and exits without that. Make an endless loop a daemon, and join work that must "
        "finish in an `atexit` handler.",
        name,
        seconds,
        ", ".join(leftovers),
    )
