"""Decorators that run a method under its object's lock, with signals deferred."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .interrupts import CriticalSection, call_locked

F = TypeVar("F", bound=Callable[..., Any])


def locked(function: F) -> F:
    """Run the function while holding its first argument's `lock`, a `threading.RLock`.

    Ctrl-C is held back until the function returns, or waits through farcall.
    """
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{function.__qualname__} is an `async def`, whose body would run unlocked. Use asyncio.Lock.")

    @functools.wraps(function)
    def holding_lock(*args: Any, **kwargs: Any) -> Any:
        return call_locked(args[0].lock, function, args, kwargs)

    return cast(F, holding_lock)


def critical(function: F) -> F:
    """Like `locked`, for a lock that the polling thread or the timer thread takes too."""

    @functools.wraps(function)
    def in_critical_section(owner: Any, /, *args: Any) -> Any:
        with CriticalSection(owner.lock):
            return function(owner, *args)

    return cast(F, in_critical_section)
