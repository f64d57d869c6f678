"""The control messages, beside the ledger's in `farcall.rref.messages`, and how a batch of them travels."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, get_args

from farcall.rref.mailbox import ControlBatch
from farcall.rref.messages import LedgerMessage

from . import frames
from .records import Record


class Started(NamedTuple):
    """Founder to coordinator: I have started. A founder is a worker that a fixed-size job begins with."""


class AllStarted(NamedTuple):
    """Coordinator to founders: all have started."""


class Join(NamedTuple):
    """Joiner to members. `gone` are those that the registry shows as departed or replaced."""

    record: Record
    gone: list[int]
    incarnations: dict[int, str]  # By uid, all that the joiner knows, so that a member can check them.


class Welcome(NamedTuple):
    """Member to joiner: the job as I know it."""

    lost: list[int]
    live: list[int]


class Reject(NamedTuple):
    """Member to joiner, in place of a `Welcome`."""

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
    """To the coordinator, and from it to all: these workers are lost."""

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
    """The answer to a `Poll`."""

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


class ServiceEntry(NamedTuple):
    """A named service."""

    name: str
    id: int  # Tells it from others that have had the name.
    worker: str
    host_uid: int  # The uid of that worker's latest incarnation to build the object.
    ref: int = 0  # The object there, once it is built.
    # Why it could not be built again. While its worker is going to try once more, `host_uid` is still an earlier uid.
    failure: str = ""
    # When its first constructor began and ended. These order the services of one worker, through all its restarts.
    began: int = 0
    ended: int = 0

    @property
    def is_new(self) -> bool:
        """Whether it is being built for the first time."""
        return not (self.ref or self.failure)


Version = tuple[int, int]  # Of the table of names: a coordinator's uid, and how many changes that one has made.


class NameRequest(NamedTuple):
    """To the coordinator: change the table of names. The kinds are in `directory`."""

    number: int
    kind: int
    entry: ServiceEntry | None


class NameChange(NamedTuple):
    """Coordinator to all: this name has a new entry, or none."""

    version: Version
    name: str
    entry: ServiceEntry | None


class Granted(NamedTuple):
    """The request has been handled, and all changes up to that point have been sent."""

    number: int


class Confirm(NamedTuple):
    """Coordinator to all, after a request of its own: answer `Granted`, since you now have its effect."""

    number: int


class TableQuery(NamedTuple):
    """New coordinator to all, or coordinator to joiner: report your table. It gives a joiner one before its welcome."""

    version: Version
    entries: list[ServiceEntry]


class TableReport(NamedTuple):
    """The answer to a `TableQuery`, with the sender's requests that are still open."""

    version: Version
    entries: list[ServiceEntry]
    requests: list[NameRequest]


class FullTable(NamedTuple):
    """The coordinator's answer to a `TableReport`."""

    version: Version
    entries: list[ServiceEntry]


_JoiningMessage = Started | AllStarted | Join | Welcome | Reject | Excused | Expect | Joined
MembershipMessage = _JoiningMessage | Lost | Evict | Ping | Pong | Leaving | Farewell
DirectoryMessage = NameRequest | NameChange | Granted | Confirm | TableQuery | TableReport | FullTable
TerminationMessage = Poll | Report | Done
ControlMessage = LedgerMessage | MembershipMessage | TerminationMessage | DirectoryMessage | Withdraw | Notify

# On the wire a message is a plain tuple, which pickles ten times faster than a class. Its kind's index comes first.
_KINDS: tuple[Any, ...] = get_args(ControlMessage)
_INDEX = {kind: index for index, kind in enumerate(_KINDS)}
_HEAD = frames.BATCH.pack(frames.CONTROL)


def to_frame(batch: ControlBatch) -> bytes:
    messages = [(_INDEX[type(message)], *message) for message in batch.messages]
    return _HEAD + pickle.dumps((batch.first, messages, batch.received))


def from_frame(head: bytes) -> ControlBatch:
    first, messages, received = pickle.loads(head[len(_HEAD) :])
    return ControlBatch(first, [tuple.__new__(_KINDS[message[0]], message[1:]) for message in messages], received)
