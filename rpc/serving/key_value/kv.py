"""Values shared across the job, by key. They outlive any one worker.

`pop` reads the value, and only then asks to remove that very version. So one that gives up or dies while it waits
removes nothing, and of several that read the same version, one wins and the others wait again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, timing
from farcall.rpc.constants import UNSET_RPC_TIMEOUT
from farcall.rpc.core import current
from farcall.rpc.errors import RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import Backstage, Steps, Waiter, check_may_wait, run_here, run_in_background

from . import failover
from .entries import Entry
from .failover import ask_home, home_peer
from .primary import WHAT, Attempt


class _Attempts:
    """Numbers this worker's changes, and knows which of them it may still repeat."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._me = current.agent().uid
        self._count = 0
        self._open: dict[object, int] = {}  # The oldest first.

    @hooks.locked
    def begin(self, token: object) -> Attempt:
        self._count += 1
        self._open[token] = self._count
        return Attempt(self._me, self._count, next(iter(self._open.values())))

    @hooks.locked
    def end(self, token: object) -> None:
        self._open.pop(token, None)


def _change(function: Callable[..., Any], args: tuple[object, ...], deadline: float) -> Steps[bool]:
    attempts = hooks.state(_Attempts)
    token = object()
    try:
        return bool((yield from ask_home(function, (attempts.begin(token), *args), deadline)))
    finally:
        attempts.end(token)


def _begin(key: str, timeout: Seconds) -> tuple[float, float]:
    """The seconds that the caller has, and its deadline."""
    if not isinstance(key, str):
        raise TypeError(f"A key is a string, not {key!r}.")
    check_may_wait(WHAT)
    seconds = current.agent().caller.seconds(timeout)
    return seconds, monotonic() + seconds if seconds else timing.NEVER


def _read(key: str, seconds: float, deadline: float) -> Entry:
    try:
        entry: Entry = run_here(ask_home(failover.read, (key,), deadline))
    except RpcTimeoutError:
        raise RpcTimeoutError(
            f"The key {key!r} got no value from {home_peer().name!r} in {seconds:g} s. "
            "Set it, or pass a larger `timeout`."
        ) from None
    return entry


def set(key: str, value: object) -> None:
    """Store a copy of the value, in place of any earlier one.

    When this returns, every worker can get it, and no one worker's death loses it.
    """
    seconds, deadline = _begin(key, UNSET_RPC_TIMEOUT)
    try:
        run_here(_change(failover.write, (key, value, True), deadline))
    except RpcTimeoutError:
        raise RpcTimeoutError(
            f"It is unknown whether the key {key!r} was set: {_slow_keepers()} did not answer in {seconds:g} s. "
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


def _claim(key: str, entry: Entry, deadline: float) -> bool:
    """The removal runs to its end on other threads, so that it can be undone if this one stops waiting for it."""
    stage = hooks.state(Backstage)
    removal: Waiter[bool] = Waiter(WHAT, lambda: None)
    outcome = removal.future

    def remove() -> Steps[None]:
        try:
            removal.finish((yield from _change(failover.remove, (key, entry.version), timing.NEVER)))
        except Exception as error:
            removal.fail(error)

    def put_back(_: object) -> None:
        if _is_true(outcome):
            steps = _change(failover.write, (key, entry.value, False), timing.NEVER)
            stage.soon(partial(run_in_background, WHAT, steps))

    try:
        stage.soon(partial(run_in_background, WHAT, remove()))
        if not outcome._notifier.wait_until(outcome.done, deadline):
            raise RpcTimeoutError(
                f"The key {key!r} was not popped: {_slow_keepers()} did not answer in time. Its value is put back "
                "when they do. Evict a worker that is stuck, or pass a larger `timeout`."
            )
        return outcome.wait()
    except BaseException:
        outcome.add_done_callback(put_back)
        raise


def _is_true(future: Future[bool]) -> bool:
    return future._outcome is not None and future._outcome.result is True


def _slow_keepers() -> str:
    return f"{home_peer().name!r}, or the workers that keep its copies of the keys,"
