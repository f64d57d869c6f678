"""torch's `FileStore`, used so that its file grows in proportion to what is stored.

Each write adds the key's whole new value to the file, even `append` and `add(key, 0)`. So here each appended piece
gets a numbered key of its own, and a counter is only read.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


class FileStore:
    """A key is either `set` or appended to."""

    def __init__(self, path: str) -> None:
        self._store: Any = dist.FileStore(path, -1)
        self._pieces: dict[str, list[bytes]] = {}
        self.set = self._store.set
        self.list_keys = self._store.list_keys
        self.num_keys = self._store.num_keys

    def check(self, keys: list[str]) -> bool:
        return all(self._store.check([key]) or self._store.check([f"{key}#0"]) for key in keys)

    def get(self, key: str) -> bytes:
        value: bytes = self._store.get(key) if self._store.check([key]) else b""
        return value + b"".join(self._read_pieces(key))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount) if amount else self.get(key) or 0)

    def append(self, key: str, piece: bytes) -> None:
        while not self._claim(key, len(self._read_pieces(key)), piece):
            pass

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        """`desired` must begin with `expected`."""
        if self.get(key) == expected:
            self._claim(key, len(self._pieces[key]), desired.removeprefix(expected))
        return self.get(key)

    def _read_pieces(self, key: str) -> list[bytes]:
        pieces = self._pieces.setdefault(key, [])
        while self._store.check([f"{key}#{len(pieces)}"]):
            pieces.append(self._store.get(f"{key}#{len(pieces)}"))
        return pieces

    def _claim(self, key: str, number: int, piece: bytes) -> bool:
        """It takes the number and writes in one step, so a writer that is killed leaves no gap."""
        return bool(self._store.compare_set(f"{key}#{number}", "", piece) == piece)
