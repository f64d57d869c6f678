"""A lock that is granted in the order of asking, and whose waiters need no thread."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from mypy_extensions import mypyc_attr

from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc.protocol.states import HOLDING, LET_PAST, OVER, WAITING

from .waits import Stateful, Waitable, state_lock

_ids = itertools.count(1)


@mypyc_attr(allow_interpreted_subclasses=True)
class LockTicket(Stateful):
    """One place in a lock's queue. Either `begin` is called, once, when its turn comes, or else `refuse` is."""

    def __init__(
        self,
        lock: FifoLock,
        name: str,
        is_copy: bool,
        begin: Callable[[], object],
        refuse: Callable[[Exception], object],
    ) -> None:
        super().__init__(WAITING)
        self.id = next(_ids)
        self.lock = lock
        self.name = name
        self.is_copy = is_copy
        self.begin = begin
        self.refuse = refuse
        self.user: Waitable | None = None  # What runs while this ticket holds the lock.

    def describe(self) -> str:
        holder = self.lock.holder
        return f"a turn for {self.name}" + ("" if holder is None else f", behind {holder.name}")

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        blocker = self.lock.holder if self.state == WAITING else self.user
        return () if blocker is None else (blocker,)

    def leave_queue(self) -> bool:
        """Stop waiting, to run beside the holder or not at all. Returns False if its turn has come or is over."""
        with Deferred():
            has_left = self.move(LET_PAST)
            if has_left:
                self.lock.remove(self)
            return has_left

    def end(self) -> None:
        with Deferred():
            if self.move(OVER):
                self.user = None
                self.lock.remove(self)


class FifoLock:
    """`state_lock` guards the queue."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[LockTicket, None] = OrderedDict()  # The holder's is first.

    @property
    def holder(self) -> LockTicket | None:
        with CriticalSection(state_lock):
            return next(iter(self.tickets), None)

    def enter(self, ticket: LockTicket) -> bool:
        """Returns whether its turn came at once."""
        with Deferred():
            with CriticalSection(state_lock):
                self.tickets[ticket] = None
            self._begin_first()
            return ticket.state != WAITING

    def remove(self, ticket: LockTicket) -> None:
        with CriticalSection(state_lock):
            self.tickets.pop(ticket, None)
        self._begin_first()

    def _begin_first(self) -> None:
        first = self.holder
        if first is not None and first.move(HOLDING):
            first.begin()

    def is_entered(self) -> bool:
        """Whether the running code has a ticket for this lock already."""
        return any(ticket.lock is self and ticket.state != OVER for ticket in held.get())


held: ContextVar[tuple[LockTicket, ...]] = ContextVar("farcall_tickets", default=())
