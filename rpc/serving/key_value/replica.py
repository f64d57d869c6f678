"""One worker's copy of the `kv` table, and the calls by which a primary fills it or reads it."""

from __future__ import annotations

import threading
from enum import Enum
from typing import NamedTuple

from farcall.rpc import hooks
from farcall.rpc.core import current
from farcall.rpc.core.shutdown_phases import GATHERED

from .entries import Key, KeyChange, KvEntry, Version

NO_COPY: Version = (0, 0)


class TableTransfer(NamedTuple):
    """Batches of changes, which take effect together with the last."""

    id: tuple[int, int]  # The primary's uid and a number. A replica refuses any that is lower than one it has seen.
    version: Version  # Of the table afterwards.
    is_whole: bool  # Whether it replaces the table.


class Receipt(Enum):
    TAKEN = "taken"
    LEAVING = "this worker is leaving the job, and wants no first copy"
    SUPERSEDED = "a later transfer or a later primary has come"


class Replica:
    def __init__(self) -> None:
        agent = current.agent()
        self._phases = agent.shutdown_phases
        self._is_elastic = not agent.record.world_size
        self.lock = threading.RLock()
        self.entries: dict[Key, KvEntry] = {}
        self.version = NO_COPY
        self._latest_transfer = (0, 0)
        self._staged: list[KeyChange] = []

    def is_leaving(self) -> bool:
        return self._is_elastic and self._phases.phase >= GATHERED

    @hooks.locked
    def promise(self, primary: int) -> tuple[Version, bool]:
        """Refuse all earlier primaries from now on, so that none can complete a change that the new one misses.

        Returns this copy's version, and whether this worker is leaving.
        """
        if self._latest_transfer < (primary, 0):
            self._latest_transfer = (primary, 0)
            self._staged = []
        return self.version, self.is_leaving()

    @hooks.locked
    def take(self, transfer: TableTransfer, batch: list[KeyChange], is_last: bool) -> tuple[Receipt, object]:
        """Also returns what was replaced, so that its destructors run outside the lock."""
        if transfer.id < self._latest_transfer:
            return Receipt.SUPERSEDED, None
        if transfer.id > self._latest_transfer:
            self._latest_transfer = transfer.id
            self._staged = []
        if self.version == NO_COPY and self.is_leaving():
            self._staged = []
            return Receipt.LEAVING, None
        self._staged += batch
        if not is_last:
            return Receipt.TAKEN, None
        changes = self._staged
        self._staged = []
        return Receipt.TAKEN, self.apply(changes, transfer.version, transfer.is_whole)

    @hooks.locked
    def apply(self, changes: list[KeyChange], version: Version, is_whole: bool) -> list[object]:
        """Returns what was replaced."""
        replaced: list[object] = []
        if is_whole:
            replaced.append(self.entries)
            self.entries = {}
        for key, entry in changes:
            if key in self.entries:
                replaced.append(self.entries.pop(key))
            if entry is not None:
                self.entries[key] = entry
        self.version = version
        return replaced

    @hooks.locked
    def snapshot(self) -> list[KeyChange]:
        return list(self.entries.items())
