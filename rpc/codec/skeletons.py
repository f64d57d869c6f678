"""Makes the empty class into which the attributes of a class that travels by value are then put.

cloudpickle does so by running a class statement with no body. That loses the slots and the members of an enum, and
runs `__init_subclass__` and the metaclass again, without the keywords and attributes that they had the first time.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, EnumType
from types import MemberDescriptorType
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _classes_by_id
from cloudpickle.cloudpickle import _get_or_create_tracker_id as _id_of
from cloudpickle.cloudpickle import _lookup_class_or_track as _track

from farcall.backends.interrupts import Deferred

from .class_attributes import MEMBERS, set_members
from .reducing import Reduced

_made_here: weakref.WeakSet[type] = weakref.WeakSet()
_hiding_hooks = threading.RLock()


class _EnumMember(NamedTuple):
    name: str
    value: Any
    data: tuple[Any, ...]  # The arguments for the type that is mixed in, such as `int`.


def reduce(cls: type, by_cloudpickle: Reduced) -> tuple[Callable[..., type], Any, Any, Callable[[type, Any], object]]:
    """The function that makes the class and its arguments, then the state and the function that sets it."""
    make, args, (attributes, rest), _, _, set_state = by_cloudpickle
    if isinstance(cls, EnumType):
        members: dict[str, Enum] = dict(cls.__members__)
        make = _make_enum
        args = (type(cls), cls.__name__, cls.__qualname__, cls.__bases__, [_member(*each) for each in members.items()])
        attributes = {name: value for name, value in attributes.items() if name not in members}
        state = (attributes, set_state)
        return _find_or_make, (_id_of(cls), type(cls), cls.__bases__, make, args), state, _set_enum_state
    slots = {name for name, value in vars(cls).items() if _is_slot_of(cls, value)}
    if "__slots__" in vars(cls) and not hasattr(cls, "_field_defaults"):  # `NamedTuple` sets its own.
        metaclass, name, bases, namespace, *others = args
        args = (metaclass, name, bases, {**namespace, "__slots__": vars(cls)["__slots__"]}, *others)
    attributes = {name: value for name, value in attributes.items() if name not in slots}
    attributes["__qualname__"] = cls.__qualname__
    if "__annotate_func__" in vars(cls):  # From Python 3.14 annotations are made on demand, and cloudpickle drops them.
        with contextlib.suppress(NameError):
            attributes["__annotations__"] = cls.__annotations__
    return _find_or_make, (_id_of(cls), type(cls), cls.__bases__, make, args), (attributes, rest), set_state


def _is_slot_of(cls: type, value: object) -> bool:
    return type(value) is MemberDescriptorType and value.__objclass__ is cls


def _find_or_make(
    class_id: str, metaclass: type, bases: tuple[type, ...], make: Callable[..., type], args: Any
) -> type:
    cls: type | None = _classes_by_id.get(class_id)
    if cls is None:
        with Deferred(), _hiding_hooks, _without_hooks(metaclass, bases):
            cls = _track(class_id, make(*args))
        _made_here.add(cls)
    return cls


@contextlib.contextmanager
def _without_hooks(metaclass: type, bases: tuple[type, ...]) -> Iterator[None]:
    """Hides the hooks that came by value. They ran on the sender, and their effects arrive with the attributes."""
    hooks = [(owner, "__init_subclass__") for base in bases for owner in base.__mro__]
    hooks += [(owner, name) for owner in metaclass.__mro__ for name in ("__prepare__", "__new__", "__init__")]
    with contextlib.ExitStack() as restore:
        for owner, name in hooks:
            if owner in _made_here and name in vars(owner):
                restore.callback(type.__setattr__, owner, name, vars(owner)[name])
                type.__delattr__(owner, name)
        yield


def _member(name: str, member: Any) -> _EnumMember:
    data_type = member._member_type_
    data: tuple[Any, ...]
    if data_type.__new__ is object.__new__:
        data = ()
    elif hasattr(data_type, "__getnewargs__"):
        data = data_type.__getnewargs__(member)
    elif data_type.__reduce__ is not object.__reduce__:
        data = data_type.__reduce__(member)[1]
    else:
        data = (member._value_,)
    return _EnumMember(name, member._value_, data)


def _make_enum(metaclass: Any, name: str, qualname: str, bases: tuple[type, ...], members: list[_EnumMember]) -> type:
    """The members are made from their data, since the arguments that the class's own `__new__` took are gone."""
    remaining = iter(members)

    def new(cls: Any, *_: object) -> Any:
        described = next(remaining)
        member = cls._member_type_.__new__(cls, *described.data)
        object.__setattr__(member, "_value_", described.value)
        return member

    namespace = metaclass.__prepare__(name, bases)
    namespace["__qualname__"] = qualname
    if members:
        namespace["__new__"] = new
        namespace["__init__"] = lambda *_: None
        namespace["__setattr__"] = object.__setattr__  # The type that is mixed in may be a frozen dataclass.
    for each in members:
        namespace[each.name] = each.value
    cls: type = metaclass(name, bases, namespace)
    if members:
        for temporary in ("__new_member__", "__init__", "__setattr__"):
            type.__delattr__(cls, temporary)
    return cls


def _set_enum_state(cls: Any, state: Any) -> None:
    attributes, set_state = state
    set_state(cls, ({name: value for name, value in attributes.items() if name != MEMBERS}, {}))
    set_members(cls, attributes.get(MEMBERS, {}))
