"""Functions under `functools.cache` or `lru_cache`, which pickle can send only by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cloudpickle

from . import lookup

Cached: Any = type(functools.cache(id))


def reduce(function: Any) -> Any:
    """It goes by name where a plain function would. Otherwise it goes by value, and arrives with an empty cache."""
    module = f"{function.__module__}."
    is_by_value = any(module.startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value())
    if lookup.is_imported(function) and not is_by_value:
        return NotImplemented
    own = {name: value for name, value in vars(function).items() if name not in ("__wrapped__", "cache_parameters")}
    return _cache, (function.__wrapped__, function.cache_parameters()), own


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
