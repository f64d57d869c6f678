"""The control messages, beside the ledger's in `farcall.rref.notes`, and how a batch of them travels."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, get_args

from farcall.rref.mailbox import Batch
from farcall.rref.notes import LedgerNote

from . import frames
from .records import Record


class Ready(NamedTuple):
    """Founder to coordinator: I have started."""


class Go(NamedTuple):
    """Coordinator to founders: so have all."""


class Join(NamedTuple):
    """Joiner to members. `gone` are those that the registry shows as departed or replaced."""

    record: Record
    gone: list[int]
    incarnations: dict[int, str]  # Of every uid that it knows, so that a member can check them.


class Welcome(NamedTuple):
    """Member to joiner: the job as I know it."""

    lost: list[int]
    live: list[int]


class Reject(NamedTuple):
    reason: str


class Excused(NamedTuple):
    """Joiner to members: I have gone on without these, which are busy."""

    busy: list[int]


class Expect(NamedTuple):
    """Member to one that was busy: this joiner is at work already, and may hold references to your values."""

    joiner: int


class Joined(NamedTuple):
    """Joiner to members: all of you have welcomed me, and these were gone."""

    lost: list[int]


class Lost(NamedTuple):
    """To the coordinator, and from it to all."""

    reasons: dict[int, str]


class Evict(NamedTuple):
    """From a worker to all. Unlike `Lost` it is believed whoever sends it, since it may be about the coordinator."""

    peer: int
    reason: str
    by: int


class Ping(NamedTuple):
    pass


class Pong(NamedTuple):
    pass


class Leaving(NamedTuple):
    """Leaver to members: make no more calls to me."""


class Farewell(NamedTuple):
    """Member to leaver: your last reply is here."""


class Poll(NamedTuple):
    """Coordinator to all: report once you have done your part of this stage of shutdown, and are idle."""

    wave: int
    stage: int
    check_leaks: bool


class Report(NamedTuple):
    wave: int
    stage: int
    check_leaks: bool
    work_done: int


class Done(NamedTuple):
    """Coordinator to all: close."""


class Withdraw(NamedTuple):
    """Caller to callee: nobody waits for this call. `previous_id` is the call before it to the same value."""

    call_id: int
    cancel: bool
    previous_id: int


class Notify(NamedTuple):
    """Call a function. It is pickled apart, with its arguments, so that reading the batch runs no user code."""

    pickled: bytes


class Entry(NamedTuple):
    """A named service."""

    name: str
    id: int  # Tells it from others that have had the name.
    worker: str
    life: int  # The uid of that worker's latest life to build the object.
    ref: int = 0  # The object there, once it is built.
    # Why it could not be built again. While its worker is going to try once more, `life` is still an earlier one.
    failure: str = ""
    # When its first constructor began and ended. These order the services of one worker, through all its lives.
    began: int = 0
    ended: int = 0

    @property
    def is_new(self) -> bool:
        """Whether it is being built for the first time."""
        return not (self.ref or self.failure)


Version = tuple[int, int]  # Of the table of names: a coordinator's uid, and how many changes that one has made.


class Wish(NamedTuple):
    """To the coordinator, about the table of names."""

    number: int
    kind: int
    entry: Entry | None


class Change(NamedTuple):
    """Coordinator to all."""

    version: Version
    name: str
    entry: Entry | None


class Granted(NamedTuple):
    """The wish has had its turn, and the changes up to that have been sent."""

    number: int


class Confirm(NamedTuple):
    """Coordinator to all, after a wish of its own: say `Granted`, since you have its effect."""

    number: int


class Canvass(NamedTuple):
    """From a new coordinator, or to a joiner: hand over what you have. A joiner thus has a table before its welcome."""

    version: Version
    entries: list[Entry]


class Handover(NamedTuple):
    version: Version
    entries: list[Entry]
    wishes: list[Wish]


class Listing(NamedTuple):
    """The coordinator's answer to that: the whole table."""

    version: Version
    entries: list[Entry]


_JoiningNote = Ready | Go | Join | Welcome | Reject | Excused | Expect | Joined
MembershipNote = _JoiningNote | Lost | Evict | Ping | Pong | Leaving | Farewell
DirectoryNote = Wish | Change | Granted | Confirm | Canvass | Handover | Listing
TerminationNote = Poll | Report | Done
Note = LedgerNote | MembershipNote | TerminationNote | DirectoryNote | Withdraw | Notify

# On the wire a note is a plain tuple that begins with its kind's index, which pickles ten times faster than a class.
_KINDS: tuple[Any, ...] = get_args(Note)
_INDEX = {kind: index for index, kind in enumerate(_KINDS)}
_HEAD = frames.BATCH.pack(frames.NOTES)


def to_frame(batch: Batch) -> bytes:
    return _HEAD + pickle.dumps((batch.first, [(_INDEX[type(note)], *note) for note in batch.notes], batch.received))


def from_frame(head: bytes) -> Batch:
    first, notes, received = pickle.loads(head[len(_HEAD) :])
    return Batch(first, [tuple.__new__(_KINDS[note[0]], note[1:]) for note in notes], received)
