"""The names by which fault injection picks frames, torch's among them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import get_args

from farcall.backends.testing.faulty import Faults
from farcall.rpc.options import FaultyRpcBackendOptions, to_seconds
from farcall.rref import messages as ledger_messages

from . import frames, messages

_OF_CONTROL_MESSAGE = {
    ledger_messages.Hold: "RREF_FORK_REQUEST",
    ledger_messages.Held: "RREF_USER_ACCEPT",
    ledger_messages.Unpin: "RREF_CHILD_ACCEPT",
    ledger_messages.Drop: "RREF_USER_DELETE",
    ledger_messages.Abort: "RREF_ABORT",
    ledger_messages.Fence: "RREF_SWEEP",
    ledger_messages.Fenced: "RREF_SWEEP",
    messages.Notify: "CLEANUP_AUTOGRAD_CONTEXT_REQ",
    messages.Withdraw: "CANCEL",
    **dict.fromkeys(get_args(messages.TerminationMessage), "SHUTDOWN"),
    **dict.fromkeys(get_args(messages.MembershipMessage), "MEMBERSHIP"),
    **dict.fromkeys(get_args(messages.DirectoryMessage), "SERVICE_NAMES"),
}
_ALIASES = {
    "SCRIPT_CALL": "PYTHON_CALL",
    "SCRIPT_REMOTE_CALL": "PYTHON_REMOTE_CALL",
    "SCRIPT_RREF_FETCH_CALL": "PYTHON_RREF_FETCH_CALL",
    "SCRIPT_RET": "PYTHON_RET",
}
NAMES = frozenset({*_OF_CONTROL_MESSAGE.values(), *_ALIASES.values()})


def classify(head: bytes) -> tuple[Collection[str], object]:
    """The names of the messages in a frame, and a key that is the same for each attempt to send it."""
    kind = head[0]
    if kind == frames.CONTROL:
        batch = messages.from_frame(head)
        return sorted({_OF_CONTROL_MESSAGE[type(message)] for message in batch.messages}), (kind, batch.first)
    if kind > frames.CONTROL:
        return (), None
    _, flags, call_id, _ = frames.REPLY.unpack_from(head)
    if kind in (frames.RESULT, frames.FAILURE):
        return ("PYTHON_RET",), (kind, call_id)
    if flags & frames.INTERNAL:
        return (), None
    name = "PYTHON_REMOTE_CALL" if flags & frames.CREATES else "PYTHON_CALL"
    if kind == frames.FETCH:
        name = "PYTHON_RREF_FETCH_CALL"
    return (name,), name  # A call is never resent, so the next call of its type counts as the next attempt.


def _canonical(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"Give message types as a list: [{names!r}].")
    found = [_ALIASES.get(name, name) for name in names]
    unknown = [name for name in found if name not in NAMES]
    if unknown:
        raise ValueError(f"No message type {unknown[0]!r}. The types are {', '.join(sorted({*NAMES, *_ALIASES}))}.")
    return found


def faults_of(options: FaultyRpcBackendOptions) -> Faults:
    delays = options.messages_to_delay or {}
    return Faults(
        fail=_canonical(options.messages_to_fail),
        num_fail_sends=options.num_fail_sends,
        delay={_canonical([name])[0]: to_seconds(delay, "messages_to_delay") for name, delay in delays.items()},
        repeat=_canonical(options.messages_to_repeat),
        reorder=_canonical(options.messages_to_reorder),
        seed=options.seed,
    )
