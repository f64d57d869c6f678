"""Looks up names that are private to torch, so that a torch which lacks one costs a feature and not the import."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

missing: dict[str, str] = {}  # Each name that this torch lacks, and the feature that needs it.


def lack_error(feature: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{feature} needs {what}, which torch {torch.__version__} does not have. "
        "Upgrade farcall, or install a torch that its README names."
    )


class _Absent:
    """Stands for a missing function or class, and raises when it is called."""

    def __init__(self, feature: str, name: str, cause: Exception) -> None:
        self._feature = feature
        self._name = name
        self._cause = cause.with_traceback(None)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise lack_error(self._feature, self._name) from self._cause


def find(feature: str, path: str, fallback: object = None) -> Any:
    """`path` is `module:attribute`. Without a `fallback`, the use of a missing name raises."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        name = path.replace(":", ".")
        missing[name] = feature
        return _Absent(feature, name, error) if fallback is None else fallback


def lacking_for(feature: str) -> list[str]:
    return [name for name, needed_for in missing.items() if needed_for == feature]


def require(feature: str) -> None:
    """For a feature that would go wrong before it came to use a missing name, or on a thread where nobody sees it."""
    names = lacking_for(feature)
    if names:
        raise lack_error(feature, ", ".join(names))


@contextlib.contextmanager
def attributes_for(feature: str) -> Iterator[None]:
    """For attributes that cannot be looked up in advance, since only instances have them or their import is slow."""
    try:
        yield
    except AttributeError as error:
        raise lack_error(feature, f"the attribute {error.name}") from error
