"""Proxies: objects whose methods are those of a value on some worker."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal, Protocol

Mode = Literal["rpc_sync", "rpc_async", "remote"]
How = Mode | Literal["stream"]
_own = object.__getattribute__
# Beside `object`'s own, the names that Python, NumPy and torch look for on whatever they are given.
_PROBED = "deepcopy dict module name qualname signature slots wrapped array_interface array_struct cuda_array_interface"
_NOT_FORWARDED = frozenset([*dir(object), *(f"__{name}__" for name in _PROBED.split())])


class Target(Protocol):
    def _call_method(self, how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any) -> Any:
        """`option` is the timeout, or for a stream the prefetch."""


def not_a_method_error(value: object, name: str, attribute: object) -> TypeError:
    """For the owner to raise, when a call through a proxy names something that cannot be called."""
    owner = type(value)
    kind = "property" if isinstance(getattr(owner, name, None), property | cached_property) else "field"
    return TypeError(
        f"{owner.__name__}.{name} is a {kind} that holds a {type(attribute).__name__!r} object, and not a method, so "
        f"it cannot be called. To read it through a proxy, write .rpc_sync().__getattr__({name!r})."
    )


class Proxy:
    """Special methods that are called by name, such as `proxy.__iter__()`, are forwarded like any other."""

    __slots__ = ("_parts",)
    __iter__ = None  # Python would otherwise index from 0 up, and a future is never an IndexError.

    def __init__(self, target: Target, how: How, option: object) -> None:
        self._parts = target, how, option

    def __getattribute__(self, name: str) -> Any:
        if name in _NOT_FORWARDED:
            return _own(self, name)
        target, how, option = _own(self, "_parts")
        return lambda *args, **kwargs: target._call_method(how, name, args, kwargs, option)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)  # No recursion: the name is forwarded.

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), _own(self, "_parts")

    def __repr__(self) -> str:
        target, how, _ = _own(self, "_parts")
        return f"{target!r}.{how}()"


class SyncProxy(Proxy):
    """Python needs the outcome of these operations at once, so only a synchronous proxy has them."""

    __slots__ = ()

    def __len__(self) -> int:
        return self.__len__()

    def __contains__(self, item: object) -> bool:
        return self.__contains__(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self.__delitem__(key)
