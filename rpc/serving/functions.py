"""Decorators for called functions, under torch's names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from farcall.rpc.core.calls.invoker import ASYNC_MARK

P = ParamSpec("P")
R = TypeVar("R")


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Say that `fn` returns a future, whose outcome is the call's. No thread waits for it.

    It goes inside `@staticmethod` and `@classmethod`.
    """

    @functools.wraps(fn)
    def returning_future(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    setattr(returning_future, ASYNC_MARK, fn)
    return returning_future
