"""Lets each call see a class that travels by value as its sender had it at that call.

A process has only one such class, since its instances must stay its instances. So while a call holds a replaced
version, each attribute that may differ is a descriptor, which reads the version of the call that asks.

Those descriptors show in `vars(cls)`. They print and compare as the values do, but raise in arithmetic, and
`torch.compile` breaks its graph at them.
"""

from __future__ import annotations

import threading
import weakref
from enum import Enum, EnumType
from functools import cached_property, partial
from types import FunctionType, MemberDescriptorType
from typing import Any

from farcall.backends.locks import locked

from .lookup import MISSING
from .reducing import Reduced, identity
from .shared_globals import Binding, of_call

# Python keeps these for itself, and fills most of them in as a class is used.
CACHES = ("__slotnames__", "_abc_impl", "__annotate_func__", "__annotations_cache__", "_value2member_map_")
# An enum's members have attributes of their own. Among those of the class, they are one dict with this name.
MEMBERS = "attributes of members"
_SET_BY_ENUM = frozenset({"_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_"})
_SCALARS = (type(None), bool, int, float, str, bytes)

Attributes = dict[str, Any]


class ReplacedVersion(Attributes):
    """The changeable attributes of a version that is not the latest."""

    has_been_read = False


def key_of(cls: type) -> str:
    """The key of a class among a call's bindings. No global has such a name."""
    return f"class {id(cls)}"


def as_seen(cls: type) -> Attributes:
    """The attributes of a class, as the current call sees them."""
    return _attributes_in(cls, _replaced_version(key_of(cls)))


def _replaced_version(key: str) -> Attributes | None:
    """The changeable attributes of the current call's version of a class. None if that is the latest."""
    bindings = of_call.get()
    binding = bindings.get(key) if bindings else None
    if binding is None or binding.replaced_value is MISSING:
        return None
    version: ReplacedVersion = binding.replaced_value
    version.has_been_read = True
    return version


def _attributes_in(cls: type, version: Attributes | None) -> Attributes:
    values = {name: each.value_in(version) if _is_by_call(each) else each for name, each in vars(cls).copy().items()}
    if isinstance(cls, EnumType):
        values[MEMBERS] = _members_of(cls) if version is None else version[MEMBERS]
    return {name: value for name, value in values.items() if value is not MISSING}


def _members_of(cls: Any) -> dict[str, Attributes]:
    return {member._name_: _own_attributes(member) for member in cls.__members__.values()}


def _own_attributes(member: Enum) -> Attributes:
    """They include its value if that can change in place, as a dict can."""
    attributes = {name: value for name, value in vars(member).copy().items() if name not in _SET_BY_ENUM}
    if type(member._value_).__hash__ is None:
        attributes["_value_"] = member._value_
    return attributes


def set_members(cls: Any, members: dict[str, Attributes]) -> None:
    for member_name, attributes in members.items():
        member = cls[member_name]
        vars(member).update(attributes)
        for name in _own_attributes(member).keys() - attributes.keys():
            del vars(member)[name]


def _is_by_call(value: object) -> bool:
    return issubclass(type(value), AttributeByCall)


def changeable_of(cls: type) -> Attributes:
    """The changeable attributes of a class, as the current call sees them."""
    return changeable(cls, as_seen(cls))


def changeable(cls: type, attributes: Attributes) -> Attributes:
    """The attributes that can differ from call to call."""
    fixed = {*CACHES, *(cls.__members__ if isinstance(cls, EnumType) else ())}
    return {name: value for name, value in attributes.items() if name not in fixed and _can_change(name, value)}


def unchangeable(cls: type, attributes: Attributes) -> Attributes:
    left_out = changeable(cls, attributes)
    return {name: value for name, value in attributes.items() if name not in left_out and not _is_by_call(value)}


def data_among(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if not _is_descriptor(value)}


def _can_change(name: str, value: object) -> bool:
    """Python reads slots, and data such as `__module__` or an enum's `_member_map_`, straight from the class's dict."""
    if name.startswith("_") and name.endswith("_") and name != "_value_":
        return type(value) in (FunctionType, classmethod, staticmethod)
    return type(value) is not MemberDescriptorType


class AttributeByCall:
    """Stands in a class's dict for an attribute that differs between the calls that are running."""

    def __init__(self, cls: type, name: str, latest: Any) -> None:
        self._cls: Any = cls
        self._key = key_of(cls)
        self._name = name
        self.latest = latest

    def for_this_call(self) -> Any:
        return self.value_in(_replaced_version(self._key))

    def value_in(self, version: Attributes | None) -> Any:
        return self.latest if version is None else version.get(self._name, MISSING)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self.for_this_call()
        if value is MISSING:
            return getattr(super(self._cls, owner if instance is None else instance), self._name)
        return type(value).__get__(value, instance, owner) if _is_descriptor(value) else value

    # `vars(cls)` gives this object itself. It acts as the call's value wherever Python's default would silently be
    # wrong, and any other use, such as arithmetic, raises.

    def _value(self) -> Any:
        return getattr(self._cls, self._name, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if _is_descriptor(self.for_this_call()) else type(self._value())

    def __reduce_ex__(self, protocol: object) -> Reduced:
        return identity, (self._value(),)

    def __bool__(self) -> bool:
        return bool(self._value())

    def __eq__(self, other: object) -> Any:
        return self._value() == other

    def __repr__(self) -> str:
        return repr(self._value())

    def __str__(self) -> str:
        return str(self._value())


class PropertyByCall(AttributeByCall):
    """Comes before an instance's dict. It is for a data descriptor, and for an attribute of an enum's members."""

    def _dict_of(self, instance: Any) -> Attributes:
        own: Attributes = getattr(instance, "__dict__", {})
        version = _replaced_version(self._key)
        if version is not None and type(instance) is self._cls and isinstance(instance, Enum):
            own = version[MEMBERS].get(instance._name_, own)
        return own

    def _own_or_inherited(self) -> Any:
        inherited = (vars(base).get(self._name, MISSING) for base in self._cls.__mro__[1:])
        return next((each for each in (self.for_this_call(), *inherited) if each is not MISSING), MISSING)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        own = self._dict_of(instance)
        if self._name in own and not _is_data_descriptor(self._own_or_inherited()):
            return own[self._name]
        value = self.for_this_call()
        if type(value) is cached_property and isinstance(instance, Enum):  # It would write to the latest version.
            return own.setdefault(self._name, value.func(instance))
        return super().__get__(instance, owner)

    def __set__(self, instance: Any, new_value: Any) -> None:
        value = self._own_or_inherited()
        if _is_data_descriptor(value):
            value.__set__(instance, new_value)
        else:
            self._dict_of(instance)[self._name] = new_value

    def __delete__(self, instance: Any) -> None:
        value = self._own_or_inherited()
        if _is_data_descriptor(value):
            value.__delete__(instance)
        elif self._dict_of(instance).pop(self._name, MISSING) is MISSING:
            raise AttributeError(self._name)


def _is_descriptor(value: object) -> bool:
    return hasattr(type(value), "__get__")


def _is_data_descriptor(value: object) -> bool:
    return hasattr(type(value), "__set__")


def are_alike(first: object, second: object) -> bool:
    """Equal lists or models are not, since a running call may go on to change its own."""
    return first is second or (type(first) is type(second) and type(first) in _SCALARS and repr(first) == repr(second))


class ReplacedVersions:
    """The replaced versions of one class that calls still hold. The class is plain again when the last has gone."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._held: set[weakref.ref[Binding]] = set()

    @locked
    def replace(self, cls: type, binding: Binding, names: set[str], arrived: Attributes) -> None:
        """`binding` stands for the attributes with these names, which `arrived` takes the place of."""
        latest = _attributes_in(cls, None)
        replaced = changeable(cls, {name: latest[name] for name in names & latest.keys()})
        self._hold(cls, binding, replaced)  # First, so that no reader sees a new value before its own is kept.
        _set_members_by_call(cls, latest, arrived)
        for name in (replaced.keys() | arrived.keys()) - {MEMBERS}:
            _set_by_call(cls, name, arrived.get(name, MISSING), latest.get(name, MISSING))
        set_members(cls, arrived.get(MEMBERS, {}))

    @locked
    def add_late(self, cls: type, binding: Binding, names: set[str], arrived: Attributes) -> None:
        """`binding` stands for `arrived`, which is older than the attributes with these names."""
        latest = _attributes_in(cls, None)
        self._hold(cls, binding, arrived)
        _set_members_by_call(cls, latest, arrived)
        for name in ((names & changeable(cls, latest).keys()) | arrived.keys()) - {MEMBERS}:
            _set_by_call(cls, name, latest.get(name, MISSING), arrived.get(name, MISSING))

    @locked
    def renew_methods(self, cls: type, binding: Binding, arrived: Attributes) -> None:
        """`arrived` is another copy of the binding's version. What calls have kept in the other attributes stays."""
        methods = {name: value for name, value in arrived.items() if _is_descriptor(value)}
        if binding.replaced_value is not MISSING:
            binding.replaced_value |= methods
            return
        for name, method in methods.items():
            present: Any = vars(cls).get(name)
            if _is_by_call(present):
                present.latest = method
            else:
                setattr(cls, name, method)

    def _hold(self, cls: type, binding: Binding, attributes: Attributes) -> None:
        binding.replaced_value = ReplacedVersion(attributes)
        self._held.add(weakref.ref(binding, partial(self._forget, cls)))

    @locked
    def _forget(self, cls: type, reference: weakref.ref[Binding]) -> None:
        self._held.discard(reference)
        if self._held:
            return
        for name, value in vars(cls).copy().items():
            if _is_by_call(value) and value.latest is MISSING:
                delattr(cls, name)
            elif _is_by_call(value):
                setattr(cls, name, value.latest)


def _set_members_by_call(cls: type, latest: Attributes, other: Attributes) -> None:
    for members in (latest.get(MEMBERS, {}), other.get(MEMBERS, {})):
        for name in {name for attributes in members.values() for name in changeable(cls, attributes)}:
            setattr(cls, name, PropertyByCall(cls, name, latest.get(name, MISSING)))


def _set_by_call(cls: type, name: str, latest: Any, other: Any) -> None:
    present = vars(cls).get(name)
    if _is_by_call(present) or not are_alike(latest, other):
        comes_first = isinstance(cls, EnumType) or any(map(_is_data_descriptor, (present, latest, other)))
        kind = PropertyByCall if comes_first else AttributeByCall
        setattr(cls, name, kind(cls, name, latest))
