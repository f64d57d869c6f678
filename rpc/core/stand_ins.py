"""Values that are encoded once, and then sent later or to many. A stand-in for each arrives as the value itself."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from farcall.rpc.codec import decoder, names, parcels, versions
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.codec.message import Encoded
from farcall.rpc.codec.reducing import PickledCall, Reduced, identity
from farcall.rpc.runtime import context, modes
from farcall.rref.handle import RRef

from . import current

_UNCHANGING = frozenset([int, float, bool, str, bytes, type(None)])


class _Enclosure:
    """A message with no device buffers, which travels inside others."""

    def __init__(self, encoded: Encoded, named: Sequence[versions.Definition]) -> None:
        self._contents = (encoded.data, list(map(np.asarray, encoded.parts)), encoded.handles)
        self._named = named

    def __reduce__(self) -> Reduced:
        for definition in self._named:
            versions.definitions.mention(definition)
        return _open, self._contents


def _open(data: bytes, parts: list[np.ndarray[Any, Any]], handles: Sequence[RRef[Any]]) -> Any:
    outer = decoder.this_message()
    return decoder.Incoming(outer.sender, [each.data for each in parts], handles, None, outer.bindings).decode(data)


def _items_of(encoded: Encoded, count: int, named: Sequence[versions.Definition]) -> list[Any]:
    """A stand-in for each item of an encoded list. `named` are the notebook's definitions in it."""
    enclosure = _Enclosure(encoded, named)
    return [PickledCall(operator.getitem, enclosure, index) for index in range(count)]


class _FunctionStandIn(PickledCall):
    """It has the function's name, for errors and stats."""

    def __init__(self, stand_in: object, function: object) -> None:
        super().__init__(identity, stand_in)
        self.__qualname__ = names.display(names.carried_label(function))

    def __call__(self) -> NoReturn:
        raise TypeError("A stand-in can only be sent.")


def encoded_once(values: Sequence[object], what: str, receivers: Iterable[str]) -> Sequence[object]:
    """Stand-ins that arrive as these values, and cost little to send to many. Send them before the values change.

    Where each message needs its own encoding, as with device maps or gradients, these are the values themselves.
    """
    agent = current.agent()
    peers = [agent.membership.find(name) for name in receivers]
    others = [each for each in peers if not each.is_self]
    if (
        not (values and others)
        or context.baggage.get() is not None
        or any(each.request_terms.device_map for each in peers)
    ):
        return values
    mark = versions.definitions.mark
    encoded = agent.packer.encode_or_explain(list(values), others[0].request_terms, what)
    return _items_of(encoded, len(values), versions.definitions.named_since(mark))


def kept_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], what: str) -> tuple[Any, Any, Any]:
    if not kwargs and _UNCHANGING.issuperset(map(type, args)) and _goes_by_name_alone(func):
        return func, args, None
    function, *values = _kept([func, *args, *kwargs.values()], what)
    if not (isinstance(function, PickledCall) or _goes_by_name_alone(func)) and names.label_of(func) is not None:
        (function,) = _kept([func], what)
    if isinstance(function, PickledCall):
        function = func if type(func) is str else _FunctionStandIn(function, func)
    return function, tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def _goes_by_name_alone(func: object) -> bool:
    """Naming a notebook's function raises the mark, since its globals go with it."""
    mark = versions.definitions.mark
    return type(func) is str or (names.label_of(func) is not None and mark == versions.definitions.mark)


def _kept(values: list[Any], what: str) -> list[Any]:
    """Copies, or else stand-ins, since only an encoded message can keep a notebook's globals as they are now.

    A device map applies only to tensors that the later message can see, so values that may need one are copied.
    """
    agent = current.agent()
    mark = versions.definitions.mark
    encoded = agent.packer.encode_or_explain(values, dataclasses.replace(agent.me.request_terms, device_map={}), what)
    named = versions.definitions.named_since(mark)
    may_need_map = bool(agent.options.device_maps) and len(values) > 1
    if named and not may_need_map and DeviceBuffer not in map(type, encoded.parts):
        return _items_of(encoded.copied(), len(values), named)
    with modes.UsingModes():
        copies: list[Any] = parcels.copy_of(encoded, agent.me.definitions)
    return copies
