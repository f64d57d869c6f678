"""Finds the names that functions and classes have in their modules, and the globals that they use."""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from . import origins

MAIN = "__main__"
MAIN_MODULES = (MAIN, "__mp_main__")  # multiprocessing runs the script under the second name.
MISSING: Any = object()
ASSIGN_A_GLOBAL = ("STORE_GLOBAL", "DELETE_GLOBAL")
_USE_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", *ASSIGN_A_GLOBAL)


def find(module: object, path: Iterable[str]) -> Any:
    for name in path:
        module = getattr(module, name, MISSING)
    return module


def importable(value: object) -> tuple[str, str] | None:
    """The module and name under which this very object can be found."""
    if type(value) is FunctionType and value.__name__ == "<lambda>":
        return None
    module = text_attribute(value, "__module__")
    if module in sys.modules:
        for name in (text_attribute(value, "__qualname__"), text_attribute(value, "__name__")):
            if name and find(sys.modules[module], name.split(".")) is value:
                return (MAIN if module in MAIN_MODULES else module), name
    return None


def is_imported(value: object) -> bool:
    """Whether another process finds it by importing its module."""
    module, _ = importable(value) or (MAIN, "")
    return module != MAIN


def text_attribute(value: object, name: str) -> str:
    try:
        found = getattr(value, name)
    except Exception:  # Its `__getattr__` may raise anything.
        return ""
    return found if type(found) is str else ""


@functools.lru_cache(maxsize=1024)
def globals_in(code: CodeType, operations: tuple[str, ...] = _USE_A_GLOBAL) -> tuple[str, ...]:
    """The globals that a function uses, with those of the functions inside it."""
    found = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += globals_in(constant, operations)
    return tuple(dict.fromkeys(found))


def names_in_strings(function: FunctionType) -> set[str]:
    """The words in a function's strings other than its docstring, with those of the functions inside it."""
    found: set[str] = set()
    constants = [each for each in function.__code__.co_consts if each is not function.__doc__]
    for constant in constants:
        if isinstance(constant, str):
            found.update(re.findall(r"\w+", constant))
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, CodeType):
            constants += constant.co_consts
    return found


def main_name(value: object) -> str | None:
    """For a function or class whose module is `__main__`: the name that it goes by, if it has one."""
    found = importable(value)
    if found is not None:
        _, name = found
        return name
    name = getattr(value, "__qualname__", "<")
    return name if "<" not in name and value in origins.of_fetched else None
