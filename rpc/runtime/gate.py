"""A queue of turns, of which one at a time holds the gate. A turn waits without a thread.

It takes no lock. Every step may be repeated, so whoever comes next finishes what Ctrl-C has cut short.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from farcall.rpc.protocol.states import HOLDING, LET_PAST, OVER, WAITING, Stateful

from .waits import Waitable

_ids = itertools.count(1)


class Turn(Waitable, Stateful):
    """`begin` is called at least once when the turn comes, unless `refuse` is called in its place."""

    has_begun = False
    has_left = False  # The gate's queue, which is then not searched for it again.
    user: Waitable | None = None  # What runs in this turn.

    def __init__(
        self, gate: Gate, name: str, is_copy: bool, begin: Callable[[], object], refuse: Callable[[Exception], object]
    ) -> None:
        self.id, self.state = next(_ids), WAITING
        self.gate, self.name, self.is_copy = gate, name, is_copy
        self.begin, self.refuse = begin, refuse

    def describe(self) -> str:
        holder = self.gate.holder
        return f"a turn for {self.name}" + ("" if holder is None else f", behind {holder.name}")

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        blocker = self.gate.holder if self.state == WAITING else self.user
        return () if blocker is None else (blocker,)

    def leave_queue(self) -> bool:
        """Stop waiting, to run beside the holder or not at all. Returns False if the turn has come or is over."""
        left = self.move(LET_PAST) is not None
        if left:
            self.gate.remove(self)
        return left

    def end(self) -> None:
        self.move(OVER)
        self.user = None
        self.gate.remove(self)


class Gate:
    def __init__(self) -> None:
        self.turns: deque[Turn] = deque()  # The holder's is first.

    @property
    def holder(self) -> Turn | None:
        try:
            return self.turns[0]
        except IndexError:
            return None

    def enter(self, turn: Turn) -> bool:
        """Returns whether the turn came at once."""
        self.turns.append(turn)
        self._advance()
        return turn.state != WAITING

    def remove(self, turn: Turn) -> None:
        if not turn.has_left:
            try:
                self.turns.remove(turn)
                turn.has_left = True
            except ValueError:
                pass
        self._advance()

    def _advance(self) -> None:
        if (first := self.holder) is None or first.has_begun:
            return
        if first.move(HOLDING) or first.state == HOLDING:
            first.begin()
            first.has_begun = True

    def is_entered(self) -> bool:
        """Whether the running code has a turn at this gate already."""
        return any(turn.gate is self and turn.state != OVER for turn in held.get())


held: ContextVar[tuple[Turn, ...]] = ContextVar("farcall_turns", default=())
