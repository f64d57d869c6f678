"""A worker's shared memory: an outbox and an inbox for each peer on its host, with the mailbox in them."""

from __future__ import annotations

import contextlib

from . import arena
from .buffers import BufferPool
from .inbox import ArenaInbox
from .mailboxes import Mailboxes
from .outbox import ArenaOutbox, Budget


class SharedMemory:
    """Only the polling thread changes the tables. An arena that cannot be set up is tried again if the pair opens
    another connection, and meanwhile its frames take the sockets.
    """

    def __init__(self, pool: BufferPool, mailboxes: Mailboxes) -> None:
        self._pool = pool
        self._mailboxes = mailboxes
        self.budget = Budget()
        self.outboxes: dict[int, ArenaOutbox] = {}
        self.inboxes: dict[int, ArenaInbox] = {}

    def offer(self, peer: int) -> list[int]:
        if peer not in self.outboxes and arena.available():
            with contextlib.suppress(OSError):
                self.outboxes[peer] = ArenaOutbox(self.budget)
        self._connect_mailbox(peer)
        outbox = self.outboxes.get(peer)
        return [] if outbox is None or outbox.is_accepted() else [outbox.fd]

    def accept(self, peer: int, fd: int) -> None:
        if peer not in self.inboxes and arena.available():
            with contextlib.suppress(OSError):
                self.inboxes[peer] = ArenaInbox(fd, self._pool)
        self._connect_mailbox(peer)

    def _connect_mailbox(self, peer: int) -> None:
        if peer in self.outboxes and peer in self.inboxes:
            self._mailboxes.connect(peer, self.outboxes[peer].mailbox, self.inboxes[peer].mailbox)

    def trim(self) -> bool:
        """Returns whether there may be more to do later."""
        ends: list[ArenaOutbox | ArenaInbox] = [*self.outboxes.values(), *self.inboxes.values()]
        has_more = [end.trim() for end in ends]
        return any(has_more)

    def release(self, peer: int) -> None:
        self._mailboxes.release(peer)
        for end in (self.outboxes.pop(peer, None), self.inboxes.pop(peer, None)):
            if end is not None:
                end.close()

    def disown(self) -> None:
        """A child that kept the mappings would keep the memory after both workers had gone."""
        self._mailboxes.disown()
        for ends in (self.outboxes, self.inboxes):
            for end in ends.values():
                end.disown()
            ends.clear()
        self.budget.outboxes.clear()
