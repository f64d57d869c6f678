"""The names of the job's services: a state machine with no I/O, threads or clock.

Every worker has the whole table, and only the coordinator changes it. A new coordinator first hears what all the others
have, and goes on from the latest. A wish is granted once two workers have its effect, so no one death undoes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Set

from . import notes
from .notes import DirectoryNote, Entry, Version, Wish

# Add an entry unless its name is taken; replace or remove the one with its id; change nothing, and only catch up.
CLAIM, UPDATE, RELEASE, LOOK = range(4)


class Directory:
    """`live` (the other workers) and `lost` are views, which the caller updates first."""

    def __init__(self, me: int, live: Set[int], lost: Set[int], post: Callable[[int, DirectoryNote], None]) -> None:
        self._me, self._live, self._lost, self._post = me, live, lost, post
        self.entries: dict[str, Entry] = {}
        self.version: Version = (0, 0)
        self.wishes: dict[int, Wish] = {}  # This worker's, until `entries` shows what became of them.
        self.has_news = False  # For the caller, who resets it.
        self.changed: list[Entry] = []  # Likewise: each entry that was added, replaced or removed.
        self._numbers = itertools.count(1)
        self._coordinator = 0
        self._has_handed_over = False
        self._canvassers: set[int] = set()  # One may ask before this worker knows that it is the coordinator.
        # The coordinator's.
        self._unheard: set[int] = set()
        self._followers: set[int] = set()
        self._queued: list[tuple[int, Wish]] = []
        self._unconfirmed: set[int] = set()  # Its own wishes, which no other worker may have seen yet.

    def found(self, coordinator: int) -> None:
        """All founders know that the table is empty, so nothing need be said."""
        self._coordinator, self._has_handed_over, self.version = coordinator, True, (coordinator, 0)
        if coordinator == self._me:
            self._followers = set(self._live)

    def follow(self, coordinator: int) -> None:
        if coordinator == self._coordinator:
            return
        self._coordinator, self._has_handed_over = coordinator, coordinator == self._me
        if coordinator != self._me:
            self._hand_over_if_asked()
            return
        self._unheard, self._queued = set(self._live), [(self._me, wish) for wish in self.wishes.values()]
        for peer in sorted(self._live):
            self._post(peer, notes.Canvass((0, 0), []))
        self._take_over_if_heard()

    def admit(self, joiner: int) -> None:
        if self._coordinator == self._me:
            self._post(joiner, notes.Canvass(self.version, list(self.entries.values())))
            if self._unheard:
                self._unheard.add(joiner)

    def lose(self, peer: int) -> None:
        self._canvassers.discard(peer)
        self._followers.discard(peer)
        if peer in self._unheard:
            self._unheard.remove(peer)
            self._take_over_if_heard()
        elif self._coordinator == self._me and not self._unheard:
            self._drop_unfinished()
            self._seek_confirmation()

    def wish(self, kind: int, entry: Entry | None = None) -> int:
        """Returns the wish's key in `wishes`."""
        number = next(self._numbers)
        self.wishes[number] = wish = Wish(number, kind, entry)
        if self._coordinator == self._me:
            self.handle(self._me, wish)
        elif self._has_handed_over:
            self._post(self._coordinator, wish)
        return number

    def handle(self, sender: int, note: DirectoryNote) -> None:
        match note:
            case notes.Canvass():
                if note.version > self.version and not self._has_handed_over:
                    self._adopt(note.version, note.entries)
                self._canvassers.add(sender)
                self._hand_over_if_asked()
            case notes.Handover():
                self._on_handover(sender, note)
            case notes.Listing():
                self._adopt(note.version, note.entries)
            case notes.Change():
                self._apply(note)
            case Wish():
                self._queued.append((sender, note))
                self._grant_queued()
            case notes.Confirm():
                self._post(sender, notes.Granted(note.number))
            case notes.Granted():
                self._unconfirmed.discard(note.number)
                self.has_news |= self.wishes.pop(note.number, None) is not None

    def _hand_over_if_asked(self) -> None:
        if self._coordinator in self._canvassers:
            self._canvassers.remove(self._coordinator)
            self._has_handed_over = True
            entries, wishes = list(self.entries.values()), list(self.wishes.values())
            self._post(self._coordinator, notes.Handover(self.version, entries, wishes))

    def _adopt(self, version: Version, entries: list[Entry]) -> None:
        """The version changes last, here and in `_apply`, since other threads read it first."""
        self.changed += self.entries.values()
        self.changed += entries
        self.entries = {entry.name: entry for entry in entries}
        self.version, self.has_news = version, True

    def _apply(self, change: notes.Change) -> None:
        if change.entry is None:
            self.changed.append(self.entries.pop(change.name))
        else:
            self.changed.append(change.entry)
            self.entries[change.name] = change.entry
        self.version, self.has_news = change.version, True

    def _on_handover(self, sender: int, handover: notes.Handover) -> None:
        self._followers.add(sender)
        self._queued += [(sender, wish) for wish in handover.wishes]
        if sender in self._unheard:
            self._unheard.remove(sender)
            if handover.version > self.version:
                self._adopt(handover.version, handover.entries)
            self._take_over_if_heard()
        else:
            self._post(sender, notes.Listing(self.version, list(self.entries.values())))
            self._grant_queued()
            self._seek_confirmation()

    def _take_over_if_heard(self) -> None:
        if self._unheard:
            return
        self._adopt((self._me, 0), entries := list(self.entries.values()))
        self._post_all(notes.Listing(self.version, entries))
        self._drop_unfinished()
        self._grant_queued()

    def _post_all(self, note: DirectoryNote) -> None:
        for peer in sorted(self._followers):
            self._post(peer, note)

    def _change(self, name: str, entry: Entry | None) -> None:
        self._apply(change := notes.Change((self._me, self.version[1] + 1), name, entry))
        self._post_all(change)

    def _drop_unfinished(self) -> None:
        """A service whose worker died in its first building never existed."""
        for entry in [each for each in self.entries.values() if each.is_new and each.life in self._lost]:
            self._change(entry.name, None)

    def _grant_queued(self) -> None:
        while self._queued and not self._unheard:
            sender, wish = self._queued.pop(0)
            if sender in self._lost:
                continue
            if (entry := wish.entry) is not None:
                known = self.entries.get(entry.name)
                if known is None if wish.kind == CLAIM else known is not None and known.id == entry.id:
                    self._change(entry.name, None if wish.kind == RELEASE else entry)
            if sender != self._me:
                self._post(sender, notes.Granted(wish.number))
            elif entry is None:
                self.handle(sender, notes.Granted(wish.number))
            else:
                self._unconfirmed.add(wish.number)
                self._seek_confirmation(wish.number)

    def _seek_confirmation(self, *numbers: int) -> None:
        for number in numbers or sorted(self._unconfirmed):
            if self._live:
                self._post_all(notes.Confirm(number))
            else:
                self.handle(self._me, notes.Granted(number))
