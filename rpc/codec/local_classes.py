"""Sends a class by value, with its version. On arrival the message's call is tied to that version.

The class keeps its slots, its enum members and what Python's library made for it, such as dataclass fields. Its
metaclass and `__init_subclass__` do not run again if they came by value too.
"""

from __future__ import annotations

from typing import Any

from . import class_attributes, class_versions, decoder, skeletons, thread_globals
from .class_attributes import Attributes
from .class_versions import ClassBinding, ClassState, Version


def versioned(cls: Any, reduced: Any, version: Version | None = None, earlier: Attributes | None = None) -> Any:
    """`reduced` is cloudpickle's. For a class by value, it makes or finds the class and then sets its state.

    The version and the changeable attributes are the present ones, unless earlier ones are given.
    """
    if not issubclass(type(cls), type) or reduced is NotImplemented or len(reduced) <= 2:
        return reduced
    make, args, (attributes, rest), set_state = skeletons.reduce(cls, reduced)
    attributes = class_attributes.unchangeable(cls, attributes)
    # These are read from the class, since cloudpickle leaves out any that a base class happens to have too.
    attributes |= class_attributes.changeable_of(cls) if earlier is None else earlier
    version = version or class_versions.version_of(cls)
    state = ClassState(version, class_versions.has_arrived(cls), attributes, rest, set_state)
    return make, args, state, None, None, _set_state


def _set_state(cls: type, state: ClassState) -> None:
    binding = class_versions.bind(cls, state)
    if binding is not None:
        _add_to_message(binding)


def held_class(version: Version) -> type | None:
    """Rebuilds a class that was left out of a message, since the receiver had said that it holds this version."""
    binding = class_versions.bindings[version]
    _add_to_message(binding)
    return binding.cls()


def _add_to_message(binding: ClassBinding) -> None:
    message = decoder.this_message()
    if message is not None:  # A launcher sends classes too.
        thread_globals.install()
        message.bindings[binding.key] = binding
