"""Keeps a message from copying tensors while an update, such as an optimizer's step, changes them in place.

Updates and readings stand in one line, in the order in which they came. An update waits for all that are ahead of it,
and a reading only for updates, so neither can starve the other. `state_lock` guards the line.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TypeVar

from torch import Tensor, cuda

from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc import streams
from farcall.rpc.codec import pickling_thread
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.runtime.activities import OnThread
from farcall.rpc.runtime.waits import Notifier, Waitable, state_lock, this_thread
from farcall.rpc.timing import NEVER

from .footprint import HOLDERS, Footprint

T = TypeVar("T")
_WHAT = "an optimizer step, or a copy of its parameters"
Source = Callable[[], Iterable[Tensor]]


class UpdateTimeoutError(Exception):
    """A message's time ran out while it waited for an update."""


class _AccessTicket(Waitable):
    """A place in the line."""

    def __init__(self, line: dict[_AccessTicket, None], is_update: bool) -> None:
        self._line = line
        self.is_update = is_update
        self.thread = this_thread()

    def describe(self) -> str:
        return _WHAT

    def blockers(self, guess: bool) -> Iterable[Waitable]:
        """A message may be waiting to copy a `@serial` object whose method waits for this ticket."""
        ahead = itertools.takewhile(lambda other: other is not self, self._line.copy())
        return [OnThread(other.thread, monotonic()) for other in ahead if other.is_update or self.is_update]


class Updates:
    """One for each worker."""

    def __init__(self) -> None:
        self.sources: list[weakref.WeakMethod[Source]] = []  # Methods that list the guarded tensors.
        self._line: dict[_AccessTicket, None] = {}
        self._moved = Notifier(_WHAT)
        self._footprint = Footprint([])

    def is_guarding(self) -> bool:
        """While it is not, messages take no notice of this class."""
        return bool(self.sources)

    def guard(self, source: Source) -> None:
        self.sources.append(weakref.WeakMethod(source, self.sources.remove))
        pickling_thread.new_guard = self._new_guard

    def _new_guard(self) -> pickling_thread.Guard | None:
        """A notebook's globals are read apart from the message that uses them."""
        reading = GuardedRead(self, NEVER)

        def guard(message: pickling_thread.Message, value: object) -> None:
            if not reading.has_begun and issubclass(type(value), HOLDERS) and reading.is_guarded(value):
                message.releases.append(reading.end)
                reading.begin()

        return guard if self.sources else None

    def footprint(self) -> Footprint:
        """Where the guarded tensors are now. `module.to()` and `parameter.data = ...` move them."""
        tensors: list[Tensor] = []
        for reference in self.sources.copy():
            source = reference()
            if source is not None:
                tensors.extend(source())
        footprint = self._footprint
        if not footprint.describes(tensors):
            footprint = Footprint(tensors)
            self._footprint = footprint
        return footprint

    def update(self, change: Callable[[], T], deadline: float) -> T:
        ticket = _AccessTicket(self._line, is_update=True)
        with Deferred():
            try:
                if not self.enter(ticket, deadline):
                    raise RpcTimeoutError(
                        "RPC ran for more than set timeout while an update of parameters waited for a message to "
                        "finish copying them. `farcall stacks` shows what that message waits for."
                    )
                return change()
            finally:
                self.leave(ticket)

    def read(self, action: Callable[[GuardedRead], T], deadline: float) -> T:
        """If the action begins the reading that it is given, no update runs from then until it returns."""
        reading = GuardedRead(self, deadline)
        with Deferred():
            try:
                return action(reading)
            finally:
                reading.end()

    def try_enter(self, ticket: _AccessTicket) -> bool:
        """Join the line, and say whether the ticket's holder may go ahead."""
        with CriticalSection(state_lock):
            self._line[ticket] = None
            line = list(self._line)
        for other in line:
            if other is ticket:
                break
            if other.thread is not ticket.thread:
                if other.is_update or ticket.is_update:
                    return False
            elif other.is_update or not ticket.is_update:
                break  # This thread has been let in already, as when an optimizer sends its own parameters.
        return True

    def enter(self, ticket: _AccessTicket, deadline: float) -> bool:
        if self.try_enter(ticket):
            return True
        if not this_thread().may_wait():
            raise RpcError(
                "Cannot wait for an optimizer step here: a __del__ method has interrupted "
                "farcall's own work. Send the parameters from ordinary code."
            )
        return self._moved.wait_until(lambda: self.try_enter(ticket), deadline, on=ticket)

    def leave(self, ticket: _AccessTicket) -> None:
        with CriticalSection(state_lock):
            self._line.pop(ticket, None)
        self._moved.notify()


class GuardedRead:
    """The time in which one message copies guarded tensors."""

    def __init__(self, updates: Updates, deadline: float) -> None:
        self._updates = updates
        self._deadline = deadline
        self._ticket = _AccessTicket(updates._line, is_update=False)
        self._footprint: Footprint | None = None
        self._streams: list[cuda.Stream] = []
        self.has_begun = False

    def try_begin(self) -> bool:
        """Begin, unless that would mean a wait. Either way it has to be ended."""
        self.has_begun = self._updates.try_enter(self._ticket)
        return self.has_begun

    def begin(self) -> None:
        if not self._updates.enter(self._ticket, self._deadline):
            raise UpdateTimeoutError("it holds parameters that an optimizer step was changing")
        self.has_begun = True
        # An update's kernels run on the default streams, and may still be under way.
        self._streams = streams.current()
        for stream in self._streams:
            stream.wait_stream(cuda.default_stream(stream.device))

    def is_guarded(self, value: object) -> bool:
        if self._footprint is None:
            self._footprint = self._updates.footprint()
        return self._footprint.overlaps(value)

    def end(self) -> None:
        """It need not have begun, and can be begun again afterwards."""
        try:
            while self._streams:
                stream = self._streams.pop()
                cuda.default_stream(stream.device).wait_stream(stream)
        finally:
            self.has_begun = False
            self._updates.leave(self._ticket)
