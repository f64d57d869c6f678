"""`WorkerInfo`, and the rules for a worker's name."""

import re
from dataclasses import dataclass

from .error_base import RpcError


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A worker's name is a string such as 'worker0', not {name!r}.")
    if not 0 < len(name) < 128:
        raise RpcError(f"Worker name must be non-empty and shorter than 128 characters, but has {len(name)}.")
    if not re.fullmatch(r"[A-Za-z0-9_:-]+", name):
        raise RpcError(f"Worker name must match ^[A-Za-z0-9-_:]*$, but got {name!r}. Use letters, digits, - _ and :.")


@dataclass(frozen=True, slots=True, weakref_slot=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank as `id`."""

    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"
