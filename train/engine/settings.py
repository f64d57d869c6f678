"""The settings of a parameter group: all that it holds beside the parameters."""

from __future__ import annotations

from typing import Any

Group = dict[str, Any]


def settings_of(group: Group) -> Group:
    settings = dict(group)
    settings.pop("params", None)
    settings.pop("param_names", None)
    return settings


def changed_settings(settings: Group, earlier: Group) -> Group:
    """A value that is not plain data always counts as changed."""
    return {key: value for key, value in settings.items() if key not in earlier or not _is_same(value, earlier[key])}


def _is_same(value: object, other: object) -> bool:
    if isinstance(value, int | float | str):
        return type(value) is type(other) and value == other
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    return value is None and other is None
