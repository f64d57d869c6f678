"""Copies exceptions, whatever their constructors take.

An exception's class is user code, down to its `__getattr__`, its `__str__` and its metaclass. The public functions here
raise nothing of their own, so that the call that they report on is always answered.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import traceback
from collections.abc import Iterator
from types import MethodDescriptorType
from typing import Any, NoReturn

from farcall.backends import interrupts

_SUMMARY_ENDS = 6000  # A summary keeps this many characters from each end, so that it fits any frame's head.
LONGEST_CHAIN = 64  # A loop that retries inside `except` makes a chain of any length.
_RAISED = "Raised "

# The built-in descriptors, which a subclass or a metaclass cannot override.
_name_of = vars(type)["__name__"].__get__
_traceback = vars(BaseException)["__traceback__"]
_cause = vars(BaseException)["__cause__"]
_context = vars(BaseException)["__context__"]
_suppress_context = vars(BaseException)["__suppress_context__"]
_attributes_of = vars(BaseException)["__dict__"].__get__


@contextlib.contextmanager
def whatever_it_raises() -> Iterator[None]:
    """Swallows all but what a signal's handler has raised."""
    try:
        yield
    except BaseException as error:
        if interrupts.is_interruption(error):
            raise


def is_exception(value: object) -> bool:
    return issubclass(type(value), BaseException)


def _notes_of(error: BaseException) -> list[str]:
    notes = _attributes_of(error).get("__notes__")
    return [each for each in notes if type(each) is str] if type(notes) in (list, tuple) else []


def _builtin_base(kind: Any) -> type[BaseException]:
    """The built-in class that decides the layout, which with several bases need not be the first."""
    while kind.__module__ != "builtins":
        kind = kind.__base__
    base: type[BaseException] = kind
    return base


def take_apart(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the nearest built-in class would pickle, plus the slots."""
    reduced: Any = _builtin_base(type(error)).__reduce__(error)
    state = dict(reduced[2] or {}) if len(reduced) > 2 else {}
    slots = ["name"] if issubclass(type(error), AttributeError | NameError) else []
    with contextlib.suppress(Exception):
        slots += copyreg._slotnames(type(error))  # type: ignore[attr-defined]
    for name in slots:
        with contextlib.suppress(AttributeError):
            state[name] = object.__getattribute__(error, name)
    if "__notes__" in state:
        state["__notes__"] = _notes_of(error)
    return reduced[1], state


def put_together(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    base = _builtin_base(kind)
    try:
        error = base.__new__(kind, *args)
    except TypeError:  # Its bases have different allocators, and only the inherited one is allowed.
        error = kind.__new__(kind, *args)
    base.__init__(error, *args)
    set_state(error, state)
    return error


def set_state(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)


def has_own_reducer(kind: type) -> bool:
    """Whether the class says how it is pickled. Its own way is preferred, as long as that works."""
    own = (vars(base) for base in kind.__mro__ if base.__module__ != "builtins")
    return kind in copyreg.dispatch_table or any("__reduce__" in each or "__reduce_ex__" in each for each in own)


def _copy_of(error: BaseException) -> BaseException:
    kind = type(error)
    args, state = take_apart(error)
    if isinstance(kind.__reduce__, MethodDescriptorType) and has_own_reducer(kind):  # Its state is in compiled code.
        with whatever_it_raises():
            copied = copy.copy(error)
            _attributes_of(copied).update(state)
            return copied
    return put_together(kind, args, state)


def clone(error: BaseException) -> BaseException:
    """A copy to raise. The stored exception itself would keep the waiter's frames, and so its references, alive."""
    with whatever_it_raises():
        copied = _copy_of(error)
        set_links(copied, *links_of(error))
        return copied
    return error


def throw(error: BaseException) -> NoReturn:
    """Inside an `except` block a plain `raise` would put that block's exception in place of the error's own context."""
    context = _context.__get__(error)
    try:
        raise error
    finally:
        if context is not None:
            _context.__set__(error, context)
        del error, context  # Or this frame and the exception would keep each other, and the arguments, alive.


def links_of(error: BaseException) -> tuple[BaseException | None, BaseException | None, bool]:
    return _cause.__get__(error), _context.__get__(error), _suppress_context.__get__(error)


def set_links(error: BaseException, cause: object, context: object, suppress_context: bool) -> None:
    _cause.__set__(error, cause)
    _context.__set__(error, context)
    _suppress_context.__set__(error, suppress_context)


def _cloned_chain(error: BaseException) -> tuple[list[BaseException], list[BaseException]]:
    """The error and those that led to it, and a clone of each. The clones are linked to each other."""
    chain = [error]
    copies = {id(error): clone(error)}
    for each in chain:
        cause, context, suppress_context = links_of(each)
        for earlier in (cause, context):
            if earlier is not None and id(earlier) not in copies and len(chain) < LONGEST_CHAIN:
                chain.append(earlier)
                copies[id(earlier)] = clone(earlier)
        set_links(copies[id(each)], copies.get(id(cause)), copies.get(id(context)), suppress_context)
    return chain, list(copies.values())


def bare(error: BaseException) -> BaseException:
    """A copy that holds no frames, nor do its cause and its context."""
    _, copies = _cloned_chain(error)
    for copied in copies:
        _traceback.__set__(copied, None)
    return copies[0]


def caused(error: BaseException, cause: BaseException) -> BaseException:
    """Sets the cause without a variable in the caller, whose frame would form a cycle with the cause's traceback."""
    error.__cause__ = cause
    return error


def text_of(error: BaseException) -> str:
    with whatever_it_raises():
        return str.__str__(str(error))
    return "(its __str__ failed)"


def describe(error: BaseException) -> str:
    return f"{_name_of(type(error))}: {text_of(error)}"


def stored(error: BaseException, place: str) -> BaseException:
    """A copy that shows where it was raised, and holds no frames."""
    where = f"{_RAISED}{place}:\n{_formatted(error).rstrip()}"
    copied = bare(error)
    return with_notes(copied, [*_notes_of(copied), where])


def last_note(error: BaseException) -> str:
    return "".join(_notes_of(error)[-1:])


def _formatted(error: BaseException) -> str:
    """Without earlier workers' notes. The copies keep those, and repeating them would double the text at each hop."""
    frames = _traceback.__get__(error)
    chain, copies = _cloned_chain(error)
    for original, copied in zip(chain, copies, strict=True):
        if copied is not original:
            _traceback.__set__(copied, _traceback.__get__(original))
            own = [] if original is error else [each for each in _notes_of(copied) if not each.startswith(_RAISED)]
            _attributes_of(copied)["__notes__"] = own
    with whatever_it_raises():
        return "".join(traceback.format_exception(type(error), copies[0], frames))
    with whatever_it_raises():
        return "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames), describe(error)])
    return describe(error)


def with_notes(error: BaseException, notes: list[str]) -> BaseException:
    _attributes_of(error)["__notes__"] = notes
    return error


def summary(error: BaseException) -> str:
    """Type name, text and tracebacks, for a receiver that cannot rebuild the exception."""
    text = "\n".join([describe(error), *_notes_of(error)])
    return text if len(text) <= 2 * _SUMMARY_ENDS else f"{text[:_SUMMARY_ENDS]}\n...\n{text[-_SUMMARY_ENDS:]}"
