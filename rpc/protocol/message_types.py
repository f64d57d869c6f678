"""The names by which fault injection picks frames, torch's among them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import get_args

from farcall.backends.testing.faulty import Faults
from farcall.rpc.options import FaultyRpcBackendOptions, to_seconds
from farcall.rref import notes as ledger_notes

from . import frames, notes

_OF_NOTE = {
    ledger_notes.Hold: "RREF_FORK_REQUEST",
    ledger_notes.Held: "RREF_USER_ACCEPT",
    ledger_notes.Unpin: "RREF_CHILD_ACCEPT",
    ledger_notes.Drop: "RREF_USER_DELETE",
    ledger_notes.Abort: "RREF_ABORT",
    ledger_notes.Fence: "RREF_SWEEP",
    ledger_notes.Fenced: "RREF_SWEEP",
    notes.Notify: "CLEANUP_AUTOGRAD_CONTEXT_REQ",
    notes.Withdraw: "CANCEL",
    **dict.fromkeys(get_args(notes.TerminationNote), "SHUTDOWN"),
    **dict.fromkeys(get_args(notes.MembershipNote), "MEMBERSHIP"),
    **dict.fromkeys(get_args(notes.DirectoryNote), "SERVICE_NAMES"),
}
_ALIASES = {
    "SCRIPT_CALL": "PYTHON_CALL",
    "SCRIPT_REMOTE_CALL": "PYTHON_REMOTE_CALL",
    "SCRIPT_RREF_FETCH_CALL": "PYTHON_RREF_FETCH_CALL",
    "SCRIPT_RET": "PYTHON_RET",
}
NAMES = frozenset({*_OF_NOTE.values(), *_ALIASES.values()})


def classify(head: bytes) -> tuple[Collection[str], object]:
    kind = head[0]
    if kind == frames.NOTES:
        batch = notes.from_frame(head)
        return sorted({_OF_NOTE[type(note)] for note in batch.notes}), (kind, batch.first)
    if kind > frames.NOTES:
        return (), None
    _, flags, call_id, _ = frames.REPLY.unpack_from(head)
    if kind in (frames.RESULT, frames.FAILURE):
        return ("PYTHON_RET",), (kind, call_id)
    if flags & frames.INTERNAL:
        return (), None
    name = "PYTHON_REMOTE_CALL" if flags & frames.CREATES else "PYTHON_CALL"
    name = "PYTHON_RREF_FETCH_CALL" if kind == frames.FETCH else name
    return (name,), name  # A call is never resent, so the next call of its type counts as the next attempt.


def _canonical(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"Give message types as a list: [{names!r}].")
    found = [_ALIASES.get(name, name) for name in names]
    if unknown := [name for name in found if name not in NAMES]:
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
