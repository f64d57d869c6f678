"""The heads of the frames that agents exchange.

A request is `REQUEST | label | extras | pickle`, a reply `REPLY | extras | pickle`, and a batch of control messages
`BATCH | pickle`. Extras are plain data, which can be read without running user code. A dismissal, `BATCH | reason`,
tells a worker that it has been evicted. Any change here needs a new `PROTOCOL_VERSION` in `backends/base.py`.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Final

from farcall import _local_jobs

# The kinds of request.
NAMED: Final = 0  # Its label names the function.
CARRIED: Final = 1  # The function is in the pickle.
METHOD: Final = 2  # It calls a method of a value.
CARRIED_METHOD: Final = 3  # The function is in the pickle, and runs as a method of a value.
FETCH: Final = 4  # It asks for a copy of a value.
# The kinds of reply.
RESULT: Final = 5
FAILURE: Final = 6
# The other kinds of frame.
CONTROL: Final = 7
QUESTION: Final = _local_jobs.QUESTION
DISMISSAL: Final = 9

# kind, flags, call id, extras size. A request goes on: label size, depth, the seconds that it has left, its deadline
# on the caller's clock, the target reference, and the previous call to that target.
REQUEST: Final = struct.Struct("<BBQIHBddQQ")
REPLY: Final = struct.Struct("<BBQI")
BATCH: Final = struct.Struct("<B")
REQUEST_BYTES: Final[int] = REQUEST.size
REPLY_BYTES: Final[int] = REPLY.size

# The flags, which are the bits of one byte.
CREATES: Final = 1  # The result stays on the callee, under an id made of the caller's uid and the call id.
PROMPT: Final = 2  # Waits for neither the window nor a user thread.
INTERNAL: Final = 4  # No baggage, CUDA stream or logged failure, and it holds up no leaving worker.
BOOKKEEPING: Final = PROMPT | INTERNAL
PICKLE_APART: Final = 8  # The pickle is the last part, since it is too large for a head.
WANTS_CLASS: Final = 16  # The reply to this method is to name the value's class, for the caller's stats.

# Calls made this deep in a chain of handlers, or from a callback, have no window.
MAX_DEPTH: Final = 8
# The depth of calls that some worker's `on_start` waits for. No worker holds those back for its own.
SETTING_UP: Final = MAX_DEPTH + 1

FETCH_LABEL: Final = b":to_here"

Origin = tuple[str, int]  # The file and line that made a value, or else some words and 0.
Tickets = Sequence[tuple[int, int, int]]  # The fields of a ledger's `Ticket`, for each reference in the pickle.
Methods = Sequence[tuple[str, int]]  # The name and version of the notebook code that each of a call's values may run.


class Extras:
    """What only some calls have, beside the pickle. Baggage is state that nested calls inherit, and the rest is not.

    They are unpickled on the polling thread and count against no limit, so they hold only small builtin values.
    """

    def __init__(
        self, tickets: Tickets, baggage: bytes | None, origin: Origin | None, methods: Methods, class_name: str
    ) -> None:
        self.tickets = tickets
        self.baggage = baggage
        self.origin = origin  # Only for a request that makes a value.
        self.methods = methods
        self.class_name = class_name  # Only in a reply.


def pack_extras(
    tickets: Tickets, baggage: bytes | None, origin: Origin | None, methods: Methods, class_name: str
) -> bytes:
    if not (tickets or baggage or origin or methods or class_name):
        return b""
    return pickle.dumps((tickets, baggage, origin, methods, class_name))


def unpack_extras(data: bytes) -> Extras:
    tickets, baggage, origin, methods, class_name = pickle.loads(data)
    return Extras(tickets, baggage, origin, methods, class_name)


def number_of(head: bytes) -> int:
    """Tells a request or a reply from the others of its sender: the call's id, which for a reply is negated."""
    kind, _, call_id, _ = REPLY.unpack_from(head)
    return int(call_id if kind < RESULT else -call_id)


def with_pickle(head: bytes, data: bytes) -> bytes:
    """The same request, or a result in place of the reply, with this pickle and no parts. The extras stay."""
    kind, flags, _, extras_size = REPLY.unpack_from(head)
    end = REPLY_BYTES + extras_size
    if kind < RESULT:
        _, _, _, _, label_size, *_ = REQUEST.unpack_from(head)
        end = REQUEST_BYTES + label_size + extras_size
    return bytes((min(kind, RESULT), flags & ~PICKLE_APART)) + head[2:end] + data
