"""Sends by value the names of `__main__` that a receiver lacks, as it does when they come from a notebook."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import cloudpickle
import torch
from torch.utils.weak import WeakIdKeyDictionary

from farcall.backends.locks import locked
from farcall.rpc.errors import SerializationError
from farcall.rref.handle import RRef

from . import decoder, failures, lookup, names, pickling_thread
from .cached import Cached
from .cargo import Load
from .encoder import Encoder, Terms
from .tensors import Reduced
from .watching import main_globals, receivers

_NOT_NUMBERED = (type, FunctionType, Cached, CodeType, ModuleType, RRef)  # These have their own ways to stay one.


class Wanted(NamedTuple):
    version: int
    present: list[str]  # The names that the receiver has in its own `__main__`.
    stamps: dict[str, int]  # Of the globals that it has fetched already. See `watching`.
    objects: Collection[int] = ()  # The numbers of the objects that came with those, and that it still has.


class Packed(NamedTuple):
    data: bytes
    parts: list[bytearray | torch.Tensor]
    handles: Sequence[RRef[Any]]
    stamps: dict[str, int]  # Of the globals in it.
    own_stamp: int  # Of the definition, if that is itself a global. Otherwise 0.


class _SharedGlobals:
    def __reduce__(self) -> Reduced:
        return decoder.globals_of_sender, ()


_numbers = itertools.count(1)
_number_of: Any = WeakIdKeyDictionary()


class _DefinitionEncoder(Encoder):
    """On the receiver, all that one sender has sent this way share one set of globals.

    A global that the receiver has already is left out. Where another one holds objects of that global, as an optimizer
    holds a model's parameters, it gets the receiver's copies of them.
    """

    def __init__(self, wanted: Wanted, definition: names.Definition) -> None:
        super().__init__()
        self._wanted = wanted
        self._guard = pickling_thread.new_guard()
        self._definition = definition
        self._present = set(wanted.present)
        self._held_objects = set(wanted.objects)
        self._scope = vars(sys.modules[names.MAIN])
        self.globals_ref[id(self._scope)] = _SharedGlobals()
        self._look_at = functools.cache(main_globals.look_at)
        self._chosen: dict[str, Any] = {}
        self.sent: list[object] = []
        self.objects: dict[int, object] = {}
        self.stamps: dict[str, int] = {}
        self._in_held_globals: dict[int, str] = {}  # The name of a global that holds the object of this id.
        for name, stamp in wanted.stamps.items():
            seen = self._look_at(name)
            if seen.stamp == stamp and seen.contents is not None:
                self._in_held_globals |= dict.fromkeys(map(id, seen.contents.objects), name)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        holder = self._in_held_globals.get(id(value))
        if kind is object and holder is not None and self._scope.get(holder) is value:  # A sentinel.
            return _held_global, (holder,)
        if kind.__weakrefoffset__ and not issubclass(kind, _NOT_NUMBERED):
            number = _number_of.setdefault(value, next(_numbers))
            if holder is not None and number in self._held_objects:
                return _held_object, (number,)
            self.objects[number] = value
        if self._guard is not None:
            self._enter_user_code()  # So that the releases run.
            self._guard(self, value)
        return super().reducer_override(value)

    def _reduce_main(self, value: Any) -> Reduced | None:
        name = lookup.main_name(value)
        if name is not None and name.partition(".")[0] in self._present and value is not self._definition.value:
            return super()._reduce_main(value)
        self.sent.append(value)
        if not isinstance(value, FunctionType) or value.__globals__ is not self._scope:
            return None
        make, args, state, _, _, set_state = cloudpickle.Pickler.reducer_override(self, value)
        used = state[1]["__globals__"] = {}
        reached = []
        for each in lookup.globals_in(value.__code__):
            chosen = self._choose(each)
            if chosen is not names.MISSING:
                used[each] = chosen
            else:  # The functions and classes in it go again, since a global that they use may have changed.
                reached += self._look_at(each).definitions
        return make, args, (set_state, state, reached), None, None, _set_function_state

    def _choose(self, name: str) -> Any:
        """The value to send for a global, as it was at the call. MISSING if the receiver has that, or a later one."""
        if name in self._chosen:
            return self._chosen[name]
        now = self._look_at(name)
        stamp = self._definition.watched().stamps.get(name, now.stamp)
        value = names.MISSING
        if self._wanted.stamps.get(name, 0) < stamp:
            if stamp != now.stamp:
                value = main_globals.as_it_was(stamp)
            if value is names.MISSING and self._wanted.stamps.get(name) != now.stamp:
                value = now.value
                stamp = now.stamp
        if value is not names.MISSING:
            self.stamps[name] = stamp
        self._chosen[name] = value
        return value


def _set_function_state(function: FunctionType, arrival: tuple[Callable[..., object], Any, list[Any]]) -> None:
    set_state, state, _ = arrival
    set_state(function, state)


def _held_global(name: str) -> Any:
    return decoder.globals_of_sender()[name]


def _held_object(number: int) -> Any:
    return cast("Fetched", decoder.sender()).objects[number]


def pack(wanted: Wanted, terms: Terms) -> Packed:
    definition = names.definitions.at(wanted.version)
    receivers.note(wanted.present)
    own_stamp = definition.watched().own_stamp
    encoder = _DefinitionEncoder(wanted, definition)
    try:
        # The last two fill while the value is pickled, and are pickled after it.
        data, parts, _, handles, _ = encoder.encode((definition.value, encoder.sent, encoder.objects), terms)
    except Exception as error:
        raise SerializationError(
            f"{terms.receiver!r} has no {definition.name} in its __main__, and {terms.sender!r} cannot send it with "
            f"its globals {sorted(encoder.stamps)} ({failures.text_of(error)}). Define it in a module that both import."
        ) from None
    return Packed(data, list(map(_sendable, parts)), handles, encoder.stamps, own_stamp)


def _sendable(part: Any) -> bytearray | torch.Tensor:
    """A load goes as a tensor, which takes the same device map as those in it."""
    return part.finished() if type(part) is Load else bytearray(part)


def present_names() -> list[str]:
    return [each for each in list(vars(sys.modules[names.MAIN])) if not each.startswith("__")]


class Fetched:
    """What this process has fetched from one sender."""

    def __init__(self, ask: Callable[[Wanted], Packed], waiting: Callable[[str], AbstractContextManager[None]]) -> None:
        self._ask, self._waiting = ask, waiting
        self.shared_globals: dict[str, Any] = {"__name__": names.MAIN}
        self.lock = threading.RLock()  # Or a second fetch could overwrite a global that the first has put to use.
        self.objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stamps: dict[str, int] = {}
        self._by_name: dict[str, tuple[int, Any]] = {}

    def fetch(self, name: str, version: int) -> Any:
        if (known := self._by_name.get(name)) is not None and known[0] == version:
            return known[1]
        with self._waiting(f"the definition of {name}"):
            return self._fetch_once(name, version)

    @locked
    def _fetch_once(self, name: str, version: int) -> Any:
        if (known := self._by_name.get(name)) is None or known[0] != version:
            held = dict(self.objects)  # So that none goes before the answer has come.
            packed = self._ask(Wanted(version, present_names(), self._stamps, list(held)))
            known = self._by_name[name] = (version, self._unpack(name, packed))
        return known[1]

    def _unpack(self, name: str, packed: Packed) -> Any:
        parts = [memoryview(bytearray(part)) if isinstance(part, bytearray) else part for part in packed.parts]
        value, sent, objects = decoder.Incoming(self, parts, packed.handles, None).decode(packed.data)
        lookup.fetched.update(sent)
        for number, each in objects.items():
            with contextlib.suppress(TypeError):  # It may arrive as a type that allows no weak reference.
                self.objects[number] = each
        self._stamps |= packed.stamps
        held_stamp = self._stamps.get(name, 0)
        if packed.own_stamp > held_stamp:
            self.shared_globals[name] = value
            self._stamps[name] = packed.own_stamp
        elif packed.own_stamp and packed.own_stamp == held_stamp:  # It keeps its cache, closure and attributes.
            return self.shared_globals.get(name, value)
        return value
