"""`Group`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, overload

from farcall.rpc import hooks
from farcall.rpc.codec import failures
from farcall.rpc.constants import UNSET_RPC_TIMEOUT
from farcall.rpc.errors import GroupError, RpcCancelledError, RpcError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.compiling import hidden_from_dynamo
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.named.services import Service
from farcall.rref.handle import RRef
from farcall.rref.proxy import How, Proxy

_MOST_LISTED = 8


class Group(Sequence[RRef[T] | Service[T]], Generic[T]):
    """References or services whose methods are called together. It is a sequence of its members, and can be sent.

    A method runs on all members at once, and its arguments are pickled only once.
    """

    def __init__(self, members: Iterable[RRef[T] | Service[T]]) -> None:
        self._members = tuple(members)
        for member in self._members:
            if not isinstance(member, RRef | Service):
                raise TypeError(f"A group's members are what rpc.remote or rpc.service returns, not {member!r}.")

    def rpc_sync(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods return a list of results. They wait for all, and raise `GroupError` if any failed."""
        return Proxy(self, "rpc_sync", timeout)

    def rpc_async(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods return a list of futures, for `wait_all` or `as_completed`."""
        return Proxy(self, "rpc_async", timeout)

    def remote(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods return a list of references."""
        return Proxy(self, "remote", timeout)

    def __len__(self) -> int:
        return len(self._members)

    @overload
    def __getitem__(self, index: int) -> RRef[T] | Service[T]: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        return type(self)(self._members[index]) if isinstance(index, slice) else self._members[index]

    if not TYPE_CHECKING:  # Type checkers should still reject such a name.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"A group has no {name!r}. For a method, write group.rpc_sync().{name}(...).")

    def __repr__(self) -> str:
        return f"Group({list(self._members)!r})"

    @hidden_from_dynamo
    def _call_method(self, how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any) -> Any:
        owners = [each.owner_name() for each in self._members]
        values = hooks.encoded_once([*args, *kwargs.values()], f"the call of {name} on a group", owners)
        args = tuple(values[: len(args)])
        kwargs = dict(zip(kwargs, values[len(args) :], strict=True))
        if how == "remote":
            return [each._call_method(how, name, args, kwargs, option) for each in self._members]
        futures = [_start(each, name, args, kwargs, option) for each in self._members]
        return futures if how == "rpc_async" else self._results(name, futures)

    def _results(self, name: str, futures: list[Future[Any]]) -> list[Any]:
        try:
            errors = {index: error for index, error in enumerate(map(_error_of, futures)) if error is not None}
        except BaseException:  # As Ctrl-C does to a single call.
            for future in futures:
                future.cancel()
            raise
        results = [errors[index] if index in errors else future.wait() for index, future in enumerate(futures)]
        if not errors:
            return results
        lines = [f"{name} failed on {len(errors)} of {len(self)} members. `results` has the outcome on each."]
        for index, cause in list(errors.items())[:_MOST_LISTED]:
            lines.append(f"Member {index}, on {self._members[index].owner_name()!r}: {failures.describe(cause)}")
        error = GroupError("\n".join(lines))
        error.results = results
        error.errors = errors
        raise error from next(iter(errors.values()))


def _error_of(future: Future[Any]) -> BaseException | None:
    try:
        return future.exception()
    except RpcCancelledError as error:  # The method may have waited for a call that was cancelled.
        return error


def _start(member: RRef[Any] | Service[Any], name: str, args: Any, kwargs: Any, timeout: Seconds) -> Future[Any]:
    """A member that cannot be called, such as a closed service, must not keep the others from running."""
    try:
        future: Future[Any] = member._call_method("rpc_async", name, args, kwargs, timeout)
    except RpcError as error:
        future = Future()
        future.set_exception(error)
    return future
