"""Shows in the parent what its workers print and log, each line with the worker's name.

A worker's stdout and stderr are pipes, so what C code writes comes too, and a crash loses no finished line. One thread
empties the pipes and another shows what they held, so that a stalled terminal holds up no worker for long.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import locale
import logging
import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Literal, NamedTuple

from farcall._local_jobs import WorkerAddress
from farcall.rpc import timing

from . import log_records

log = logging.getLogger("farcall")

_Kind = Literal["stdout", "stderr", "records"]
_MOST_PENDING = 4 << 20  # Bytes from one pipe.
_READ_BYTES = 1 << 16
_LAST_LINES = 20  # These are shown even when there is no time for the rest.
_LINE_START = re.compile(r"(?<=[\r\n])(?=[^\r\n])")  # A progress bar begins each redraw with a carriage return.


class OutputPipes(NamedTuple):
    """A worker's ends."""

    stdout: Connection
    stderr: Connection
    records: Connection


class _OutputSource:
    def __init__(self, worker: str, kind: _Kind) -> None:
        self.worker = worker
        self.kind = kind
        self.pending = bytearray()
        self.pending_since = 0.0
        self.dropped = 0
        self.has_ended = False
        self.decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("backslashreplace")

    def add(self, data: bytes) -> None:
        """The oldest lines go first, since the last before a crash matter most."""
        if not self.pending:
            self.pending_since = monotonic()
        self.pending += data
        if len(self.pending) > 2 * _MOST_PENDING:
            excess = self.pending.find(b"\n", _MOST_PENDING) + 1 or _MOST_PENDING
            del self.pending[:excess]
            self.dropped += excess

    def take(self) -> bytes:
        has_waited = self.kind != "records" and monotonic() - self.pending_since >= timing.UNFINISHED_LINE
        end = self.pending.rfind(b"\n") + 1
        if self.has_ended or (has_waited and not end):
            end = len(self.pending)
        taken = bytes(self.pending[:end])
        if taken:
            del self.pending[:end]
            self.pending_since = monotonic()
        return taken


def _is_terminal(stream: object, original: object, number: int) -> bool:
    return stream is original and os.isatty(number)


def _new_terminal(number: int, worker: str) -> tuple[int, int]:
    """If the parent writes to a terminal so does the worker, so that its progress bars and colours stay on."""
    import termios
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs)
    rows, columns = termios.tcgetwinsize(number)
    termios.tcsetwinsize(theirs, (rows, max(columns - len(f"[{worker}] "), 0)))
    return ours, theirs


def _warn_of(dropped: int, source: _OutputSource) -> None:
    if dropped:
        log.warning(
            "%d bytes of the %s of %r were dropped, since they came faster than they could be shown.",
            dropped,
            source.kind,
            source.worker,
        )


class WorkerOutput:
    def __init__(self, on_breakpoint: Callable[[WorkerAddress], None]) -> None:
        self._on_breakpoint = on_breakpoint
        self._changed = threading.Condition()  # It guards all that the two threads share.
        self._by_pipe: dict[Connection, _OutputSource] = {}
        self._ready: dict[_OutputSource, None] = {}  # Those with something to show, in the order in which it came.
        self._showing_since = timing.NEVER
        self._is_closing = False
        self._has_read_all = False
        self._hurry_at = timing.NEVER
        self._open_lines: dict[_Kind, _OutputSource] = {}  # Whose line is unfinished on each of the parent's streams.
        woken, waker = os.pipe()
        self._woken = Connection(woken)
        self._waker = Connection(waker)
        self._threads = [
            threading.Thread(target=each, name="farcall-output", daemon=True) for each in (self._read, self._show)
        ]
        for thread in self._threads:
            thread.start()

    def connect(self, worker: str) -> OutputPipes:
        is_out_terminal = _is_terminal(sys.stdout, sys.__stdout__, 1)
        is_error_terminal = _is_terminal(sys.stderr, sys.__stderr__, 2)
        stderr = self._watch(worker, "stderr", _new_terminal(2, worker) if is_error_terminal else os.pipe())
        if is_out_terminal and is_error_terminal:  # They share one, and so keep their order.
            stdout = Connection(os.dup(stderr.fileno()))
        else:
            stdout = self._watch(worker, "stdout", _new_terminal(1, worker) if is_out_terminal else os.pipe())
        return OutputPipes(stdout, stderr, self._watch(worker, "records", os.pipe()))

    def _watch(self, worker: str, kind: _Kind, ends: tuple[int, int]) -> Connection:
        ours, theirs = ends
        with self._changed:
            self._by_pipe[Connection(ours)] = _OutputSource(worker, kind)
        self._waker.send_bytes(b"")
        return Connection(theirs)

    def _read(self) -> None:
        deadline = timing.NEVER  # A subprocess that is left running may never stop writing.
        while monotonic() < deadline:
            with self._changed:
                is_closing = self._is_closing
                has_patience = not is_closing and monotonic() - self._showing_since < timing.SLOW_OUTPUT
                pipes = [
                    pipe
                    for pipe, each in self._by_pipe.items()
                    if not has_patience or len(each.pending) < _MOST_PENDING
                ]
                timeout = None if len(pipes) == len(self._by_pipe) else timing.TICK
            if is_closing:
                deadline = min(deadline, monotonic() + timing.SLOW_OUTPUT)
            readable = wait([self._woken, *pipes], 0 if is_closing else timeout)
            if is_closing and not readable:
                break
            for pipe in readable:
                assert isinstance(pipe, Connection)
                self._read_from(pipe)
        self._let_go()

    def _read_from(self, pipe: Connection) -> None:
        try:
            data = os.read(pipe.fileno(), _READ_BYTES)
        except OSError:  # That is how a terminal ends.
            data = b""
        if pipe is self._woken:
            return
        with self._changed:
            source = self._by_pipe[pipe]
            source.add(data)
            if not data:
                source.has_ended = True
                del self._by_pipe[pipe]
                pipe.close()
            self._ready[source] = None
            self._changed.notify()

    def _let_go(self) -> None:
        """A worker's subprocess may outlive this process, and would die of writing to a pipe that nobody reads.

        So `cat` takes over. A shell gives a background command no stdin, unless that comes by another descriptor.
        """
        for pipe, source in self._by_pipe.items():
            source.has_ended = True
            with pipe, contextlib.suppress(OSError):
                if source.kind != "records":
                    number = 1 if source.kind == "stdout" else 2
                    subprocess.run(
                        ["sh", "-c", "exec 3<&0; cat <&3 &"],
                        stdin=pipe.fileno(),
                        stdout=number,
                        stderr=subprocess.DEVNULL,
                    )
        with self._changed:
            self._has_read_all = True
            self._changed.notify()

    def _show(self) -> None:
        while True:
            with self._changed:
                is_last = self._has_read_all
                taken = [(source, source.dropped, source.take()) for source in self._ready]
                self._ready = {source: None for source in self._ready if source.pending}
                if not (is_last or any(data or source.has_ended for source, _, data in taken)):
                    self._showing_since = timing.NEVER
                    self._changed.wait(timing.UNFINISHED_LINE if self._ready else None)
                    continue
                self._showing_since = monotonic()
                for source, _, _ in taken:
                    source.dropped = 0
            for source, dropped, data in taken:
                with contextlib.suppress(Exception):  # A closed stream or a failing handler must not end this thread.
                    self._show_one(source, dropped, data)
            if is_last:
                return

    def _show_one(self, source: _OutputSource, dropped: int, data: bytes) -> None:
        _warn_of(dropped, source)
        if source.kind != "records":
            self._print(source, source.decoder.decode(data))
            return
        lines = deque(data.splitlines())
        while lines:
            if monotonic() > self._hurry_at:
                _warn_of(sum(len(lines.popleft()) for _ in range(len(lines) - _LAST_LINES)), source)
            with contextlib.suppress(Exception):  # Two forks may have written at once.
                message = json.loads(lines.popleft())
                if "breakpoint" in message:
                    self._on_breakpoint(WorkerAddress(*message["breakpoint"]))
                else:
                    log_records.deliver(source.worker, message)

    def _print(self, source: _OutputSource, text: str) -> None:
        is_open = text[-1] not in "\r\n" if text else self._open_lines.get(source.kind) is source
        if is_open and source.has_ended and not source.pending:
            text += "\n"
        if not text:
            return
        name = f"[{source.worker}] "
        lead = ""
        writer = self._open_lines.pop(source.kind, None)
        if writer is not source:
            # Progress bars take turns on one line.
            lead = "\n" if writer is not None and text[0] not in "\r\n" else ""
            lead += "" if text[0] in "\r\n" else name
        if text[-1] not in "\r\n":
            self._open_lines[source.kind] = source
        stream = getattr(sys, source.kind)
        stream.write(lead + name.join(_LINE_START.split(text)))
        stream.flush()

    def close(self) -> None:
        """Call it once the workers have ended. What they wrote is shown first."""
        with self._changed:
            self._is_closing = True
            self._hurry_at = monotonic() + timing.LAST_OUTPUT
        self._waker.send_bytes(b"")
        for thread in self._threads:
            thread.join(2 * timing.LAST_OUTPUT)
        self._woken.close()
        self._waker.close()
