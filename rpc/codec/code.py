"""Sends small functions by value, and prepares their code only once on each side. Others are left to cloudpickle."""

from __future__ import annotations

import builtins
import functools
import linecache
import marshal
import operator
import sys
from collections.abc import Iterable, Iterator
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from . import lookup
from .reducing import PickledCall, Reduced

_MOST_KEPT = 1024
_LARGEST_KEPT = 16 << 10
_OF_THE_MODULE = ("__name__", "__package__", "__path__", "__file__")
_REACH_THE_GLOBALS = frozenset({"globals", "eval", "exec", "__globals__", "f_globals"})
_contents_of = operator.attrgetter("cell_contents")


class _Prepared(NamedTuple):
    code: CodeType  # It is held so that no other code object gets its id.
    data: bytes  # Empty if functions with this code are left to cloudpickle.
    globals: tuple[str, ...]  # The globals that travel with it.
    names: frozenset[str]  # All globals and attributes that it names.


_prepared: dict[int, _Prepared] = {}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_inner(constant)


def _prepare(code: CodeType) -> _Prepared:
    names = frozenset(name for each in _with_inner(code) for name in each.co_names)
    try:
        data = MAGIC_NUMBER + marshal.dumps(code)
    except ValueError:  # A tool has put its own objects among the constants.
        return _Prepared(code, b"", (), names)
    # Each function arrives with globals of its own, so other functions would not see what this one assigns to them.
    if len(data) > _LARGEST_KEPT or names & _REACH_THE_GLOBALS or lookup.globals_in(code, lookup.ASSIGN_A_GLOBAL):
        return _Prepared(code, b"", (), names)
    return _Prepared(code, data, (*_OF_THE_MODULE, *lookup.globals_in(code)), names)


def reduce(function: FunctionType) -> tuple[Any, ...] | None:
    """None for a function that has more to it than code, globals, a closure and defaults."""
    code = function.__code__
    scope = function.__globals__
    prepared = _prepared.get(id(code))
    if prepared is None:
        if len(_prepared) >= _MOST_KEPT:
            _prepared.clear()
        prepared = _prepare(code)
        _prepared[id(code)] = prepared
    _, data, wanted, names = prepared
    if (
        not data
        or function.__dict__
        or function.__kwdefaults__
        or function.__doc__ is not None
        or function.__name__ != code.co_name
        or function.__qualname__ != code.co_qualname
        or function.__module__ != scope.get("__name__")
        or function.__annotations__
    ):
        return None
    try:
        enclosed = list(map(_contents_of, function.__closure__)) if function.__closure__ else []
    except ValueError:  # A variable of the closure has no value yet.
        return None
    used = {name: scope[name] for name in wanted if name in scope}
    args = (data, used, enclosed, function.__defaults__)
    if not names:
        return make_function, args
    modules = [each.__name__ for each in (*used.values(), *enclosed) if type(each) is ModuleType]
    return make_function, (*args, *_submodules(modules, names))


def _submodules(modules: list[str], names: Iterable[str]) -> list[ModuleType]:
    """The submodules that the code may reach as attributes of their packages. The receiver has to import them."""
    found = []
    for module in modules:
        for name in names:
            dotted = f"{module}.{name}"
            submodule = sys.modules.get(dotted)
            if type(submodule) is ModuleType:
                modules.append(dotted)
                found.append(submodule)
    return found


@functools.lru_cache(maxsize=_MOST_KEPT)
def _load(data: bytes) -> CodeType:
    if not data.startswith(MAGIC_NUMBER):
        raise TypeError("a function that is sent by value needs the same version of Python on both workers")
    code: CodeType = marshal.loads(data[len(MAGIC_NUMBER) :])
    return code


def make_function(
    data: bytes, scope: dict[str, Any], enclosed: list[Any], defaults: tuple[Any, ...] | None, *submodules: ModuleType
) -> FunctionType:
    scope["__builtins__"] = vars(builtins)
    return FunctionType(_load(data), scope, None, defaults, tuple(map(CellType, enclosed)))


def reduce_with_source(code: CodeType, reduced: Reduced) -> Reduced:
    """`reduced` is cloudpickle's, which drops the file's name. Tracebacks and pdb need that, and a notebook's text."""
    make, args = reduced
    return _with_source, (PickledCall(make, *args), code.co_filename, linecache.getlines(code.co_filename))


def _with_source(code: CodeType, filename: str, lines: list[str]) -> CodeType:
    if lines:
        linecache.cache[filename] = (0, None, lines, filename)  # With no time, it is never checked against a file.
    return code.replace(co_filename=filename)
