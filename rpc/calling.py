"""The three ways to call a function on a worker, and the types that they give.

In each set of overloads the first pair resolves a generic or overloaded function by its arguments, and the second takes
any other call. Wrong arguments are therefore no type error.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeAlias, TypeVar, TypeVarTuple, overload

import torch

from farcall.rref.handle import RRef

from .constants import UNSET_RPC_TIMEOUT as UNSET
from .core import current
from .options import Seconds
from .runtime.compiling import hidden_from_dynamo
from .runtime.futures import Future, wait_all
from .worker_info import WorkerInfo

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Worker = str | int | WorkerInfo
# What an `async def` or an `async_execution` function returns. The call's result is what that ends with.
Later: TypeAlias = Coroutine[Any, Any, T] | torch.futures.Future[T]

_thread_local_var = threading.local()
_collecting_threads: set[int] = set()  # Those inside `_wait_all`.


@overload
def rpc_sync(
    to: Worker, func: Callable[[*Ts], Later[T]], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> T: ...
@overload
def rpc_sync(
    to: Worker, func: Callable[[*Ts], T], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> T: ...
@overload
def rpc_sync(
    to: Worker, func: Callable[..., Later[T]], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> T: ...
@overload
def rpc_sync(
    to: Worker, func: Callable[..., T], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> T: ...
@overload
def rpc_sync(to: Worker, func: str, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> Any: ...
@hidden_from_dynamo
def rpc_sync(to: Worker, func: Any, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> Any:
    """Run `func(*args, **kwargs)` on a worker and return its result. A `timeout` of 0 means none."""
    return (current.installed or current.agent()).caller.call("rpc_sync", to, func, args, kwargs, timeout)


@overload
def rpc_async(
    to: Worker, func: Callable[[*Ts], Later[T]], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> Future[T]: ...
@overload
def rpc_async(
    to: Worker, func: Callable[[*Ts], T], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> Future[T]: ...
@overload
def rpc_async(
    to: Worker, func: Callable[..., Later[T]], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> Future[T]: ...
@overload
def rpc_async(
    to: Worker, func: Callable[..., T], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> Future[T]: ...
@overload
def rpc_async(to: Worker, func: str, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> Future[Any]: ...
@hidden_from_dynamo
def rpc_async(to: Worker, func: Any, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> Any:
    """Like `rpc_sync`, but returns a future. Tensors are sent as they are now, or as the current stream leaves them."""
    future = (current.installed or current.agent()).caller.call("rpc_async", to, func, args, kwargs, timeout)
    if _collecting_threads and hasattr(_thread_local_var, "future_list"):
        _thread_local_var.future_list.append(future)
    return future


@overload
def remote(
    to: Worker, func: Callable[[*Ts], Later[T]], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> RRef[T]: ...
@overload
def remote(
    to: Worker, func: Callable[[*Ts], T], args: tuple[*Ts], kwargs: None = None, timeout: Seconds = UNSET
) -> RRef[T]: ...
@overload
def remote(
    to: Worker, func: Callable[..., Later[T]], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> RRef[T]: ...
@overload
def remote(
    to: Worker, func: Callable[..., T], args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET
) -> RRef[T]: ...
@overload
def remote(to: Worker, func: str, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> RRef[Any]: ...
@hidden_from_dynamo
def remote(to: Worker, func: Any, args: Any = None, kwargs: Any = None, timeout: Seconds = UNSET) -> Any:
    """Like `rpc_async`, but the result stays on that worker, and a reference to it is returned at once.

    The timeout is for making the value. After it `to_here` raises here, unless a fetch or a method has already
    succeeded.
    """
    return (current.installed or current.agent()).caller.call("remote", to, func, args, kwargs, timeout)


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """A block that ends by waiting for the `rpc_async` calls that this thread made in it."""
    _thread_local_var.future_list = []
    _collecting_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _collecting_threads.discard(threading.get_ident())
        wait_all(vars(_thread_local_var).pop("future_list", ()))
