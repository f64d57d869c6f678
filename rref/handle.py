"""`RRef`: what a program holds in place of a value that may live on another worker."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, ClassVar, Generic, NoReturn, Protocol, Self, TypeVar

from .proxy import How, Mode, Proxy, SyncProxy

T = TypeVar("T", covariant=True)
UNSET_TIMEOUT = -1.0
DEFAULT_PREFETCH = 8


class RRefRuntime(Protocol):
    """What a handle needs of the agent that made it."""

    def adopt(self, handle: RRef[Any], value: object) -> None: ...
    def owner_peer(self, handle: RRef[Any]) -> Any: ...
    def is_confirmed(self, handle: RRef[Any]) -> bool: ...
    def fetch(self, handle: RRef[Any], timeout: float) -> Any: ...
    def creation_of(self, handle: RRef[Any]) -> Any: ...
    def fetch_async(self, handle: RRef[Any]) -> Any: ...
    def call_method(
        self, handle: RRef[Any], how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any
    ) -> Any: ...
    def call_as_method(
        self, handle: RRef[Any], mode: Mode, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any: ...
    def type_of(self, handle: RRef[Any], timeout: float) -> Any: ...
    def backward(self, handle: RRef[Any], context_id: int, retain_graph: bool) -> None: ...


class RRef(Generic[T]):
    """A reference to a value on some worker. `RRef(value)` makes one to a value on this worker.

    References to one value are equal. Attributes that a program sets stay on that one object, as in torch. `await ref`
    gives what `to_here` does.
    """

    __slots__ = (
        "__dict__", "__weakref__", "_claim", "_creation", "_id", "_is_instance", "_lifeline", "_methods", "_owner",
        "_runtime", "_slot",
    )  # fmt: skip
    _current_runtime: ClassVar[Callable[[], RRefRuntime]]

    _runtime: RRefRuntime
    _id: int
    _owner: int
    _slot: Any  # Holds the value on the owner. It is None on other workers.
    _claim: Any  # On other workers, this handle's entry in the ledger. It is released when `_lifeline` is freed.
    _lifeline: object
    _creation: Any  # The state of the `remote` call, on the worker that made it.
    _methods: Any  # On that worker too, the code from a notebook that the value may use.
    _is_instance: bool  # Whether it has such code, and was made by calling a class.

    def __init__(self, value: T, type_hint: Any = None) -> None:
        RRef._current_runtime().adopt(self, value)

    @classmethod
    def _unbound(cls) -> Self:
        """A handle that the caller must `_bind` next."""
        return cls.__new__(cls)

    def _bind(self, runtime: RRefRuntime, ref: int, owner: int, slot: Any) -> Self:
        self._runtime = runtime
        self._id = ref
        self._owner = owner
        self._slot = slot
        self._creation = None
        self._methods = None
        self._is_instance = False
        return self

    def is_owner(self) -> bool:
        """Whether the value is on this worker."""
        return self._slot is not None

    def owner(self) -> Any:
        """The owner's `WorkerInfo`."""
        return self._runtime.owner_peer(self).info

    def owner_name(self) -> str:
        """The name of the worker that has the value."""
        return str(self.owner().name)

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows that this worker holds the reference."""
        return self._runtime.is_confirmed(self)

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Wait for the value and return a copy of it; on the owner, the value itself."""
        value: T = self._runtime.fetch(self, timeout)
        return value

    def local_value(self) -> T:
        """The value itself, once it is made. Only on the owner."""
        if self._slot is None:
            raise RuntimeError(
                f"Can't call localValue() of {self!r} on a worker that does not own it. "
                f"Use to_here() for a copy, or call it on {self.owner_name()!r}."
            )
        return self.to_here(0)

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods run on the value, on its owner, and return their result.

        `proxy(x)`, `proxy[key]`, `len`, `in` and the assignment or deletion of an item work too. To read a field or a
        property, call `proxy.__getattr__("name")`. To iterate, write `ref.stream().__iter__()`.
        """
        return SyncProxy(self, "rpc_sync", timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the methods return futures."""
        return Proxy(self, "rpc_async", timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the methods return references."""
        return Proxy(self, "remote", timeout)

    def stream(self, *, prefetch: int = DEFAULT_PREFETCH) -> Any:
        """A proxy whose methods are generators on the value, and return an iterator over their items."""
        return Proxy(self, "stream", prefetch)

    def _call_method(self, how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any) -> Any:
        return self._runtime.call_method(self, how, name, args, kwargs, option)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, which must be a scalar tensor."""
        self._runtime.backward(self, dist_autograd_ctx_id, retain_graph)

    def _get_future(self) -> Any:
        return self._runtime.creation_of(self)

    def _get_type(self, timeout: float = UNSET_TIMEOUT, blocking: bool = True) -> Any:
        future = self._runtime.type_of(self, timeout)
        return future.wait() if blocking else future

    def __await__(self) -> Generator[Any, None, T]:
        steps: Generator[Any, None, T] = self._runtime.fetch_async(self).__await__()
        return steps

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RRef):
            return NotImplemented
        return self._id == other._id and self._runtime is other._runtime  # The next job uses the ids again.

    def __hash__(self) -> int:
        return self._id

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(
            "Can not pickle rref in python pickler, rref can only be pickled when using RPC. "
            "Use the result of to_here() instead."
        )

    def __repr__(self) -> str:
        return f"{'Owner' if self.is_owner() else 'User'}RRef(id={self._id:#x}, owner={self.owner_name()!r})"
