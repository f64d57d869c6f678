"""Tells whether a call that looks overdue really is, by asking its caller the time.

A call may sit in a socket while its callee is busy, so its age cannot be counted from its arrival. It carries its
deadline on the caller's clock, which `Peer.clock_offset` translates. That offset begins as the difference that the two
hosts' times of day imply, and falls whenever a frame arrives sooner than it allows. Clocks drift and machines are
suspended, so it may be too low, which would turn good calls down. So the offset alone never turns one down.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from farcall.backends.interrupts import CriticalSection
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol.states import NEEDS_TIME
from farcall.rpc.runtime.futures import Future
from farcall.rpc.timing import NEVER

from .bookkeeping import read_clock
from .request import Request


class DeadlineCheck:
    def __init__(self, start_call: Callable[..., Future[Any]], resume: Callable[[Request], None]) -> None:
        self._start_call = start_call
        self._resume = resume
        self._lock = threading.RLock()
        self._held: dict[Peer, list[Request]] = {}  # One question serves them all.

    def check(self, request: Request) -> None:
        """Resumes the request with a deadline that can be trusted."""
        peer = request.peer
        timeout = max(request.deadline - monotonic(), 1e-3)
        request.move(NEEDS_TIME)
        with CriticalSection(self._lock):
            held = self._held.setdefault(peer, [])
            held.append(request)
            if len(held) > 1:
                return
        try:
            answer = self._start_call(peer, read_clock, None, None, timeout)
        except RpcError:  # This worker has shut down.
            self._resume_all(peer, None)
        else:
            answer._listen(partial(self._resume_all, peer, answer))

    def _resume_all(self, peer: Peer, answer: Future[float] | None) -> None:
        offset: float | None = NEVER  # A caller that cannot be asked gets the benefit of the doubt.
        try:
            if answer is not None:  # The offset is too high by the answer's journey, and no more.
                offset = monotonic() - answer.value()
                peer.clock_offset = offset
        except RpcTimeoutError:
            offset = None  # Those that have time left ask again.
        except Exception:
            pass
        with CriticalSection(self._lock):
            held = self._held.pop(peer)
        for request in held:
            if offset is not None:
                request.deadline = min(request.deadline, request.callers_deadline + offset)
                request.likely_deadline = request.deadline
            self._resume(request)
