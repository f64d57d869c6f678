"""Carries a test module to a worker, with pytest's rewritten asserts and under the name that pytest gave it."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import marshal
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from _pytest.assertion.rewrite import rewrite_asserts


class ModuleCopy(NamedTuple):
    name: str
    path: str
    code: bytes

    def load(self) -> None:
        _import_parents(self.name)
        spec = importlib.util.spec_from_file_location(self.name, self.path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[self.name] = module
        exec(marshal.loads(self.code), vars(module))


def _import_parents(name: str) -> None:
    parent, _, _ = name.rpartition(".")
    if parent:
        _import_parents(parent)
        try:
            importlib.import_module(parent)
        except ModuleNotFoundError:  # With --import-mode=importlib, pytest makes the packages up too.
            sys.modules[parent] = ModuleType(parent)


@functools.lru_cache(maxsize=8)
def copy_of(module: ModuleType) -> ModuleCopy:
    path = str(module.__file__)
    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return ModuleCopy(module.__name__, path, marshal.dumps(compile(tree, path, "exec", dont_inherit=True)))
