"""Values shared across the job, by key. They outlive any one worker.

`pop` reads the value, and only then asks to remove that very version. So one that gives up or dies while it waits
removes nothing, and of several that read the same version, one wins and the others wait again.
"""

from __future__ import annotations

import threading
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.constants import UNSET_RPC_TIMEOUT
from farcall.rpc.core import current
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import check_may_wait
from farcall.rpc.serving.steps import ServingContext, Steps, run_here, run_in_background

from .entries import KvEntry
from .failover import ask_primary, primary_peer
from .primary import WHAT, Attempt


class _Attempts:
    """Numbers this worker's changes, and knows which of them it may still repeat."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._me = current.agent().uid
        self._count = 0
        self._open: dict[int, None] = {}  # The oldest first.

    @hooks.locked
    def begin(self) -> Attempt:
        self._count += 1
        self._open[self._count] = None
        return Attempt(self._me, self._count, next(iter(self._open)))

    @hooks.locked
    def end(self, attempt: Attempt) -> None:
        del self._open[attempt.number]


def _change(method: str, args: tuple[object, ...], deadline: float) -> Steps[bool]:
    attempts = hooks.state(_Attempts)
    attempt = attempts.begin()
    try:
        return bool((yield from ask_primary(method, (attempt, *args), deadline)))
    finally:
        attempts.end(attempt)


def _begin(key: str, timeout: Seconds) -> tuple[float, float]:
    """The seconds that the caller has, and its deadline."""
    if not isinstance(key, str):
        raise TypeError(f"A key is a string, not {key!r}.")
    check_may_wait(WHAT)
    seconds = current.agent().caller.seconds(timeout)
    return seconds, timing.deadline_in(seconds)


def _read(key: str, seconds: float, deadline: float) -> KvEntry:
    try:
        entry: KvEntry = run_here(ask_primary("read", (key,), deadline))
    except RpcTimeoutError as error:
        if hooks.is_interruption(error):
            raise
        raise RpcTimeoutError(
            f"The key {key!r} got no value from {primary_peer().name!r} in {seconds:g} s. "
            "Set it, or pass a larger `timeout`."
        ) from None
    return entry


def set(key: str, value: object) -> None:
    """Store a copy of the value, in place of any earlier one.

    When this returns, every worker can get it, and no one worker's death loses it.
    """
    seconds, deadline = _begin(key, UNSET_RPC_TIMEOUT)
    try:
        with hooks.Deferred():
            run_here(_change("write", (key, value, True), deadline))
    except RpcTimeoutError:
        raise RpcTimeoutError(
            f"It is unknown whether the key {key!r} was set: {_slow_workers()} did not answer in {seconds:g} s. "
            "Evict a worker that is stuck, or raise `rpc_timeout`."
        ) from None


def get(key: str, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
    """Wait until the key is set, and return a copy of its value. A `timeout` of 0 means none."""
    return _read(key, *_begin(key, timeout)).value


def pop(key: str, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
    """Like `get`, but also removes the value. Each value goes to one `pop` at most."""
    seconds, deadline = _begin(key, timeout)
    while True:
        entry = _read(key, seconds, deadline)
        if _claim(key, entry, max(deadline, monotonic()) + timing.KV_REMOVAL):
            return entry.value


def _claim(key: str, entry: KvEntry, deadline: float) -> bool:
    """The removal goes on in the background if this thread stops waiting for it, and is then undone."""
    removal = None
    try:
        with hooks.Deferred():
            removal = run_in_background(WHAT, _change("remove", (key, entry.version), timing.NEVER))
        if not removal._notifier.wait_until(removal.done, deadline):
            raise RpcTimeoutError(
                f"The key {key!r} was not popped: {_slow_workers()} did not answer in time. Its value is put back "
                "when they do. Evict a worker that is stuck, or pass a larger `timeout`."
            )
        return removal.value()
    except BaseException:
        if removal is not None:
            removal._add_own_callback(partial(_put_back, key, entry.value))
        raise


def _put_back(key: str, value: object, removal: Future[bool]) -> None:
    if removal._outcome is not None and removal._outcome.result:
        steps = _change("write", (key, value, False), timing.NEVER)
        hooks.state(ServingContext).soon(partial(run_in_background, WHAT, steps))  # Pickling the value may take long.


def _slow_workers() -> str:
    return f"{primary_peer().name!r}, or the workers that keep its copies of the keys,"
