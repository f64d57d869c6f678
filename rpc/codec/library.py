"""Pickles what Python's own library makes for functions and classes, and cannot pickle by itself."""

from __future__ import annotations

import contextvars
import copyreg
import dataclasses
import functools
import operator
import struct
import sys
import traceback
import typing
import uuid
import weakref
from collections.abc import Callable, Container
from enum import Enum
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from . import failures, lookup
from .reducing import Reduced, set_attributes

# The library compares these by identity.
_SENTINELS = {type(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}
_WEAK_DICTS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_NAMED_TYPES = (typing.NewType, typing.ParamSpec, typing.TypeVarTuple)
_DISPATCHER_CODE = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
_SET_BY_SINGLEDISPATCH = ("register", "dispatch", "registry", "_clear_cache")


def reduce(value: Any) -> Any:
    """NotImplemented for a value that pickles well by itself, or whose class says how."""
    kind: Any = type(value)
    if KINDS.isdisjoint(kind.__mro__) or kind in copyreg.dispatch_table:
        return NotImplemented
    if kind in _SENTINELS:
        return getattr, (dataclasses, _SENTINELS[kind])
    if issubclass(kind, BaseException):
        return _reduce_exception(value)
    if issubclass(kind, _NAMED_TYPES):
        return _reduce_named_type(value)
    if kind.__reduce_ex__ is Enum.__reduce_ex__:
        return reduce_member(value)
    if kind is struct.Struct:
        return struct.Struct, (value.format,)
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    for base, reducer in _REDUCERS.items():
        if issubclass(kind, base):
            return reducer(value)
    return NotImplemented


def reduce_member(member: Enum) -> Any:
    """Python finds an enum's member by its value, which fails or finds another if that is an object or has changed."""
    kind = type(member)
    if type(member._value_) in (int, str) or member._name_ not in kind.__members__:
        return member.__reduce_ex__(5)
    return operator.getitem, (kind, member._name_)


def _rebuilt(value: object, base: type, *args: object, without: Container[str] = (), items: Any = None) -> Reduced:
    """Rebuilds the value with the constructor of `base`, since that of a subclass may take anything."""
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in without}
    return _new, (type(value), base, args), state or None, None, items, set_attributes


def _new(kind: type, base: Any, args: tuple[Any, ...]) -> Any:
    value = base.__new__(kind)
    base.__init__(value, *args)
    return value


def _reduce_weak_dict(mapping: Any) -> Reduced:
    base = next(each for each in _WEAK_DICTS if isinstance(mapping, each))
    return _rebuilt(mapping, base, without=vars(base()), items=iter(list(mapping.items())))


def reduce_function(function: Any) -> Reduced | None:
    """None unless `functools.singledispatch` made it and it has no importable name."""
    if function.__code__ is not _DISPATCHER_CODE or lookup.is_imported(function):
        return None
    attributes = {name: value for name, value in vars(function).items() if name not in _SET_BY_SINGLEDISPATCH}
    state = (dict(function.registry), attributes)
    return functools.singledispatch, (function.__wrapped__,), state, None, None, _register_all


def _register_all(function: Any, state: tuple[dict[type, FunctionType], dict[str, Any]]) -> None:
    registry, attributes = state
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    vars(function).update(attributes)


def _reduce_exception(error: BaseException) -> Any:
    """pickle would call the constructor with `args`, which is seldom what a subclass's constructor takes."""
    kind = type(error)
    if kind.__module__ == "builtins" or failures.has_own_reducer(kind):
        return NotImplemented
    if kind.__setstate__ is not BaseException.__setstate__:
        return NotImplemented
    args, state = failures.take_apart(error)
    return failures.put_together, (kind, args, {}), state, None, None, failures.set_state


def _reduce_named_type(value: Any) -> Any:
    """These pickle as a name, which a notebook's receiver lacks."""
    if lookup.is_imported(value):
        return NotImplemented
    args = (value.__name__, value.__supertype__) if isinstance(value, typing.NewType) else (value.__name__,)
    return _once, (_token_of(value), type(value), args, {})


# What is compared by identity has one copy in a process, however often it arrives. Like the ones that a module
# defines, these last as long as the process.
_tokens: dict[object, str] = {}
_by_token: dict[str, object] = {}


def _token_of(value: object) -> str:
    token = _tokens.setdefault(value, uuid.uuid4().hex)
    _by_token[token] = value
    return token


def _once(token: str, make: Callable[..., object], args: tuple[Any, ...], keywords: dict[str, Any]) -> object:
    if token not in _by_token:
        value = _by_token.setdefault(token, make(*args, **keywords))  # Another thread may have been quicker.
        _tokens[value] = token
    return _by_token[token]


def _reduce_context_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    """The variable goes, with its default. What it is set to belongs to a context, and stays."""
    place = _place_of(variable)
    if place is not None:
        return getattr, place
    try:
        keywords = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        keywords = {}
    return _once, (_token_of(variable), contextvars.ContextVar, (variable.name,), keywords)


@functools.lru_cache(maxsize=1024)
def _place_of(variable: contextvars.ContextVar[Any]) -> tuple[ModuleType, str] | None:
    """The module that has it as a global, if any. On the receiver it must then be the variable of that module."""
    for module_name, module in sys.modules.copy().items():
        if type(module) is ModuleType and module_name not in lookup.MAIN_MODULES:
            for name, value in vars(module).copy().items():
                if value is variable:
                    return module, name
    return None


def _reduce_traceback(first: TracebackType) -> Reduced:
    """Such as the third argument of `__exit__`. The places travel, and the variables do not."""
    places = [(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_tb(first)]
    return _new_traceback, (places,)


def _new_traceback(places: list[tuple[str, str, int]]) -> TracebackType | None:
    rebuilt = None
    for filename, function, line in reversed(places):
        # With no instruction to point at, Python prints the given line and underlines nothing.
        rebuilt = TracebackType(rebuilt, _frame_in(filename, function), -1, line or 0)
    return rebuilt


def _template():  # type: ignore[no-untyped-def]
    yield


def _frame_in(filename: str, function: str) -> FrameType:
    """The frame of a generator that never runs. Any other would keep its callers' frames, and so the message, alive."""
    code = _template.__code__.replace(co_filename=filename, co_name=function, co_qualname=function)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame


_REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    property: lambda value: _rebuilt(value, property, value.fget, value.fset, value.fdel, value.__doc__),
    classmethod: lambda value: _rebuilt(value, classmethod, value.__func__),
    staticmethod: lambda value: _rebuilt(value, staticmethod, value.__func__),
    # On Python 3.11 this holds a lock.
    functools.cached_property: lambda value: _rebuilt(value, functools.cached_property, value.func, without={"lock"}),
    # From Python 3.13 this may hold a cache of the instances that it was used on.
    functools.singledispatchmethod: lambda value: _rebuilt(
        value, functools.singledispatchmethod, value.func, without={"_method_cache"}
    ),
    # From Python 3.14 its `__new__` needs arguments.
    functools.partialmethod: lambda value: _rebuilt(value, object),
    weakref.WeakKeyDictionary: _reduce_weak_dict,
    weakref.WeakValueDictionary: _reduce_weak_dict,
    contextvars.ContextVar: _reduce_context_variable,
    TracebackType: _reduce_traceback,
}
KINDS = frozenset({*_REDUCERS, *_SENTINELS, *_NAMED_TYPES, struct.Struct, BaseException, Enum})
