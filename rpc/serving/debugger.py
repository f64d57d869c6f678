"""`breakpoint()` where there is no terminal. pdb runs on the worker, and its prompts are answered from outside."""

from __future__ import annotations

import io
import itertools
import logging
import os
import pdb
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from time import monotonic
from types import FrameType
from typing import Any

from farcall._debug_prompt import how_to_attach
from farcall._local_jobs import WorkerAddress
from farcall.rpc import hooks, timing
from farcall.rpc.core.calls.request import current_request
from farcall.rpc.observe import inspection

log = logging.getLogger("farcall")


@dataclass
class _Prompt:
    output: str  # What pdb has written since the last command.
    is_seen: bool = False
    line: str | None = None


class Breakpoints:
    """One worker's threads that are stopped in pdb. A client is shown the oldest prompt first."""

    def __init__(self) -> None:
        self.evaluating = threading.Lock()
        self._prompts: dict[int, _Prompt] = {}
        self._numbers = itertools.count(1)
        self._changed = hooks.Signal("a debugger")
        self._is_closed = False
        self._has_no_terminal = False
        self._show: Callable[[WorkerAddress], None] | None = None
        self._inspector = inspection.inspector()
        self._inspector.questions["debug"] = self._answer
        self.stopped = self._inspector.stopped

    def install(self, has_no_terminal: bool, show: Callable[[WorkerAddress], None] | None) -> None:
        """`show` has the launcher give a prompt. A hook of another debugger's is left in place."""
        self._has_no_terminal = has_no_terminal
        self._show = show
        if sys.breakpointhook is sys.__breakpointhook__:
            sys.breakpointhook = self

    @property
    def __call__(self) -> Callable[..., Any]:
        """This is a property so that Python's own hook is called with no frame of farcall's between."""
        is_remote = self._has_no_terminal or current_request.get() is not None
        if is_remote and not self._is_closed and not os.environ.get("PYTHONBREAKPOINT"):
            return self._stop
        return sys.__breakpointhook__

    def _stop(self, *_: object, **__: object) -> None:
        _RemotePdb(self).set_trace(sys._getframe(1))

    def wait_for_line(self, output: str) -> str:
        number = next(self._numbers)
        prompt = _Prompt(output)
        self._prompts[number] = prompt
        try:
            if not self._changed.wait_until(lambda: prompt.is_seen or self._is_closed, timing.DEBUGGER_UNSEEN):
                self._announce()
            self._changed.wait_until(lambda: prompt.line is not None or self._is_closed)
        finally:
            self._prompts.pop(number, None)
        return "" if prompt.line is None else f"{prompt.line}\n"

    def _announce(self) -> None:
        me = self._inspector.address
        if self._show is not None:
            self._show(me)
        else:
            log.warning("%s", how_to_attach(me))

    def _answer(self, is_attached: bool = False, prompt: int = 0, line: str = "") -> dict[str, Any]:
        """A command names its prompt, so that one from a second client cannot run at a place that it has not seen."""
        answered = self._prompts.pop(prompt, None)
        if answered is not None:
            answered.line = line
        number, oldest = min(self._prompts.copy().items(), default=(None, _Prompt("")))
        oldest.is_seen |= is_attached
        self._changed.notify()
        return {"prompt": number, "output": oldest.output, "is_stopped": bool(self.stopped)}

    def close(self) -> None:
        self._is_closed = True
        self._changed.notify()
        if sys.breakpointhook is self:
            sys.breakpointhook = sys.__breakpointhook__


class _RemoteTerminal(io.StringIO):
    def __init__(self, breakpoints: Breakpoints) -> None:
        super().__init__()
        self._breakpoints = breakpoints
        self._thread = threading.get_ident()

    def write(self, text: str, /) -> int:
        """pdb makes this the whole process's stdout while it runs a statement, but other calls must print as usual."""
        if threading.get_ident() == self._thread or sys.__stdout__ is None:
            return super().write(text)
        return sys.__stdout__.write(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        output = self.getvalue()
        self.seek(0)
        self.truncate()
        return self._breakpoints.wait_for_line(output)


class _RemotePdb(pdb.Pdb):
    def __init__(self, breakpoints: Breakpoints) -> None:
        terminal = _RemoteTerminal(breakpoints)
        super().__init__(stdin=terminal, stdout=terminal, skip=["farcall.*"], nosigint=True, readrc=False)
        self._breakpoints = breakpoints
        self._request = current_request.get()
        if self._request is not None and self._request.deadline != timing.NEVER:
            # It is given as a time of day, since this may be read much later.
            due = datetime.now().astimezone() + timedelta(seconds=self._request.deadline - monotonic())
            self.message(f"This call times out at {due:%H:%M:%S %Z}. To debug it for longer, make it with timeout=0.")

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Stepping ends with the call, since its thread goes on to serve others."""
        if current_request.get() is not self._request:
            sys.settrace(None)
            return None
        return super().trace_dispatch(frame, event, arg)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._breakpoints.stopped[self] = self._request
        try:
            super().interaction(frame, traceback)
        finally:
            self._breakpoints.stopped.pop(self, None)

    def default(self, line: str) -> None:
        """One statement runs at a time, or two could put the process's streams back in the wrong order."""
        if not self._breakpoints.evaluating.acquire(blocking=False):
            self.error("A statement at another prompt is still running. Use `p`, or try again later.")
            return
        try:
            super().default(line)
        finally:
            self._breakpoints.evaluating.release()

    def do_quit(self, arg: str) -> bool:
        """The call fails with `BdbQuit`. From Python 3.14, pdb's own would ask on a terminal, and end the process."""
        self.set_quit()
        return True

    do_q = do_quit
    do_exit = do_quit
    do_EOF = do_quit
