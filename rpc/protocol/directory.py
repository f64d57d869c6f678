"""The names of the job's services: a state machine with no I/O, threads or clock.

Every worker has the whole table, and only the coordinator changes it. A new coordinator first hears what all the others
have, and goes on from the latest. A request is granted once two workers have its effect, so that no single death
undoes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Set

from . import messages
from .messages import DirectoryMessage, NameRequest, ServiceEntry, Version

# Add an entry unless its name is taken; replace or remove the one with its id; change nothing, and only catch up.
CLAIM, UPDATE, RELEASE, LOOK = range(4)


class Directory:
    """`live` (the other workers) and `lost` are views, which the caller updates first."""

    def __init__(self, me: int, live: Set[int], lost: Set[int], post: Callable[[int, DirectoryMessage], None]) -> None:
        self._me = me
        self._live = live
        self._lost = lost
        self._post = post
        self.entries: dict[str, ServiceEntry] = {}
        self.version: Version = (0, 0)
        self.requests: dict[int, NameRequest] = {}  # This worker's requests, until `entries` shows their outcome.
        # The caller reads and resets these two.
        self.has_news = False
        self.changed: list[ServiceEntry] = []  # Each entry that was added, replaced or removed.
        self._numbers = itertools.count(1)
        self._coordinator = 0
        self._has_reported = False  # Whether the coordinator has been sent this worker's table.
        self._queried_by: set[int] = set()  # A new coordinator may ask before this worker knows that it is one.
        # Only the coordinator uses the rest.
        self._unreported: set[int] = set()  # The workers whose tables it waits for before it takes over.
        self._followers: set[int] = set()  # Those that have reported, and so are sent each change.
        self._queued: list[tuple[int, NameRequest]] = []
        self._unconfirmed: set[int] = set()  # Its own requests, whose effect no other worker may have yet.

    def found(self, coordinator: int) -> None:
        """All founders know that the table is empty, so no message is needed."""
        self._coordinator = coordinator
        self._has_reported = True
        self.version = (coordinator, 0)
        if coordinator == self._me:
            self._followers = set(self._live)

    def follow(self, coordinator: int) -> None:
        if coordinator == self._coordinator:
            return
        self._coordinator = coordinator
        self._has_reported = coordinator == self._me
        if coordinator != self._me:
            self._report_if_asked()
            return
        self._unreported = set(self._live)
        self._queued = [(self._me, request) for request in self.requests.values()]
        for peer in sorted(self._live):
            self._post(peer, messages.TableQuery((0, 0), []))
        self._take_over_if_all_reported()

    def admit(self, joiner: int) -> None:
        if self._coordinator == self._me:
            self._post(joiner, messages.TableQuery(self.version, list(self.entries.values())))
            if self._unreported:
                self._unreported.add(joiner)

    def lose(self, peer: int) -> None:
        self._queried_by.discard(peer)
        self._followers.discard(peer)
        if peer in self._unreported:
            self._unreported.remove(peer)
            self._take_over_if_all_reported()
        elif self._coordinator == self._me and not self._unreported:
            self._drop_unfinished()
            self._seek_confirmation()

    def request(self, kind: int, entry: ServiceEntry | None = None) -> int:
        """Returns the request's key in `requests`."""
        number = next(self._numbers)
        request = NameRequest(number, kind, entry)
        self.requests[number] = request
        if self._coordinator == self._me:
            self.handle(self._me, request)
        elif self._has_reported:
            self._post(self._coordinator, request)
        return number

    def handle(self, sender: int, message: DirectoryMessage) -> None:
        match message:
            case messages.TableQuery():
                if message.version > self.version and not self._has_reported:
                    self._adopt(message.version, message.entries)
                self._queried_by.add(sender)
                self._report_if_asked()
            case messages.TableReport():
                self._on_report(sender, message)
            case messages.FullTable():
                self._adopt(message.version, message.entries)
            case messages.NameChange():
                self._apply(message)
            case NameRequest():
                self._queued.append((sender, message))
                self._grant_queued()
            case messages.Confirm():
                self._post(sender, messages.Granted(message.number))
            case messages.Granted():
                self._unconfirmed.discard(message.number)
                if message.number in self.requests:
                    del self.requests[message.number]
                    self.has_news = True

    def _report_if_asked(self) -> None:
        if self._coordinator in self._queried_by:
            self._queried_by.remove(self._coordinator)
            self._has_reported = True
            report = messages.TableReport(self.version, list(self.entries.values()), list(self.requests.values()))
            self._post(self._coordinator, report)

    def _adopt(self, version: Version, entries: list[ServiceEntry]) -> None:
        """The version changes last, here and in `_apply`, since other threads read it first."""
        self.changed += self.entries.values()
        self.changed += entries
        self.entries = {entry.name: entry for entry in entries}
        self.version = version
        self.has_news = True

    def _apply(self, change: messages.NameChange) -> None:
        if change.entry is None:
            self.changed.append(self.entries.pop(change.name))
        else:
            self.changed.append(change.entry)
            self.entries[change.name] = change.entry
        self.version = change.version
        self.has_news = True

    def _on_report(self, sender: int, report: messages.TableReport) -> None:
        self._followers.add(sender)
        self._queued += [(sender, request) for request in report.requests]
        if sender in self._unreported:
            self._unreported.remove(sender)
            if report.version > self.version:
                self._adopt(report.version, report.entries)
            self._take_over_if_all_reported()
        else:
            self._post(sender, messages.FullTable(self.version, list(self.entries.values())))
            self._grant_queued()
            self._seek_confirmation()

    def _take_over_if_all_reported(self) -> None:
        if self._unreported:
            return
        entries = list(self.entries.values())
        self._adopt((self._me, 0), entries)
        self._post_all(messages.FullTable(self.version, entries))
        self._drop_unfinished()
        self._grant_queued()

    def _post_all(self, message: DirectoryMessage) -> None:
        for peer in sorted(self._followers):
            self._post(peer, message)

    def _change(self, name: str, entry: ServiceEntry | None) -> None:
        _, count = self.version
        change = messages.NameChange((self._me, count + 1), name, entry)
        self._apply(change)
        self._post_all(change)

    def _drop_unfinished(self) -> None:
        """Remove the services whose workers died while they built them for the first time."""
        for entry in [each for each in self.entries.values() if each.is_new and each.host_uid in self._lost]:
            self._change(entry.name, None)

    def _grant_queued(self) -> None:
        while self._queued and not self._unreported:
            sender, request = self._queued.pop(0)
            if sender in self._lost:
                continue
            entry = request.entry
            if entry is not None and self._is_allowed(request.kind, entry):
                self._change(entry.name, None if request.kind == RELEASE else entry)
            if sender != self._me:
                self._post(sender, messages.Granted(request.number))
            elif entry is None:
                self.handle(sender, messages.Granted(request.number))
            else:
                self._unconfirmed.add(request.number)
                self._seek_confirmation(request.number)

    def _is_allowed(self, kind: int, entry: ServiceEntry) -> bool:
        known = self.entries.get(entry.name)
        if kind == CLAIM:
            return known is None
        return known is not None and known.id == entry.id

    def _seek_confirmation(self, *numbers: int) -> None:
        for number in numbers or sorted(self._unconfirmed):
            if self._live:
                self._post_all(messages.Confirm(number))
            else:
                self.handle(self._me, messages.Granted(number))
