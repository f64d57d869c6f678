"""The states of a call on its two sides, and of a ticket for a `@serial` object's lock."""

from __future__ import annotations

from typing import Final

# A call, on its caller.
PREPARING: Final = "preparing"  # Being encoded, or waiting for room in the window.
SENT: Final = "sent"
REPLIED: Final = "replied"  # The reply is here, and not yet decoded.
GIVEN_UP: Final = "given up"  # The program has a timeout or a cancellation, and the callee still owes its reply.
ENDED: Final = "ended"

# A request, on its callee. `farcall status` shows these words.
ARRIVED: Final = "queued on arrival"
NEEDS_VALUE: Final = "queued for its value"
NEEDS_TICKET: Final = "queued for its turn"
NEEDS_TIME: Final = "queued for its caller's clock"  # It looks overdue, and the caller is being asked.
QUEUED: Final = "queued"  # For a thread.
RUNNING: Final = "running"
DEFERRED: Final = "deferred"  # Its function has returned a future.
AWAITING: Final = "awaiting"  # Its function is a coroutine on the event loop.
ANSWERED: Final = "answered"  # From any other state.

# A ticket.
WAITING: Final = "waiting"
HOLDING: Final = "holding"
LET_PAST: Final = "let past"  # It has left the queue, to run beside the holder or not at all.
OVER: Final = "over"

# The moves of requests and tickets. Those of a call are all in `core/calls/call_table.py`.
ENTERED_FROM: Final[dict[str, tuple[str, ...]]] = {
    NEEDS_VALUE: (ARRIVED,),
    NEEDS_TICKET: (NEEDS_VALUE,),
    NEEDS_TIME: (RUNNING,),
    QUEUED: (NEEDS_VALUE, NEEDS_TICKET, NEEDS_TIME, ARRIVED),
    RUNNING: (QUEUED,),
    DEFERRED: (RUNNING,),
    AWAITING: (RUNNING,),
    HOLDING: (WAITING,),
    LET_PAST: (WAITING,),
    OVER: (HOLDING, WAITING, LET_PAST),
}
