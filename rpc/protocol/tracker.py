"""Directs the relays of one `Latest`: a state machine on its owner, with no I/O, threads or clock.

A *relay* is the one reader on a host that fetches for the rest. It reports its progress, and is told which version to
fetch, from whom, and which of its own to keep. The relays that want the same bytes of each version form a *swarm*.

Whoever makes room for a new version keeps its newest and at most one other, so nobody holds more than three. That other
one is how a slow host finishes an old version while new ones keep coming.
"""

from __future__ import annotations

import enum
import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farcall.rpc import timing

MAX_SEEDED = 8  # The relays of a swarm that may use the publishers at one time. They take turns.
_NEAR_NEIGHBOURS = 3  # The sources after those are at doubling distances, so a piece reaches all in a few hops.


class SwarmKey(NamedTuple):
    """Both are empty for a value that has no shards."""

    layout: bytes = b""  # A digest of how the tensors are divided among the publishers.
    slices: bytes = b""  # A digest of the slices that are wanted.


class RelayProgress(NamedTuple):
    held: Sequence[int] = ()  # The versions that it has whole.
    fetching: int = 0
    base: int = 0  # The version against which it wants changes, if that pays.
    seconds_left: float = timing.NEVER
    is_starved: bool = False
    suspects: Sequence[int] = ()  # The relays that have not answered it.
    location: object = None  # Where readers find the newest that it holds.


class RelayOrder(NamedTuple):
    keep: Sequence[int] = ()
    fetch: int = 0
    sources: Sequence[tuple[int, int]] = ()  # The worker and the number of each of some other relays.
    may_use_publishers: bool = False
    pause: float = 0.0  # Until the next report.


@dataclass(eq=False)
class TrackedRelay:
    number: int
    worker: int
    host: str
    swarm: SwarmKey
    reported: RelayProgress = field(default_factory=RelayProgress)
    progress: RelayProgress = field(default_factory=RelayProgress)  # As it will be once the relay has its order.
    wanted: int = 0  # A reader waits for this version or a later one.
    wanted_since: float = 0.0
    asked_at: float = 0.0  # When a reader last said that it waits.
    due: float = timing.NEVER  # It counts as stalled if it has not reported by then.

    def newest(self) -> int:
        return max(self.progress.held, default=0)


class _Use(enum.IntEnum):
    """What a holder's old version is good for, from the least to the most."""

    NONE = 0
    BASE = 1  # It is some relay's newest, so the next can go to that one as changes.
    STALLED_FETCH = 2
    FETCH = 3
    ONLY_SOURCE = 4


@dataclass
class _Swarm:
    by_host: dict[str, TrackedRelay] = field(default_factory=dict)  # In the order of their numbers.
    seeded_since: dict[TrackedRelay, float] = field(default_factory=dict)  # Oldest first.


class Tracker:
    """After each event, send the messages that `to_wake` and `to_dismiss` call for, and empty those."""

    def __init__(self) -> None:
        self.relays: dict[int, TrackedRelay] = {}
        self.published: list[int] = []  # The versions that the publishers still have.
        self.to_wake: list[TrackedRelay] = []
        self.to_dismiss: list[TrackedRelay] = []
        self._layouts: dict[int, bytes] = {}  # Of the versions that the publishers have.
        self._swarms: dict[SwarmKey, _Swarm] = defaultdict(_Swarm)
        self._numbers = itertools.count(1)
        self._patience = timing.RELAY

    def publish(self, version: int, layout: bytes, size: int, now: float) -> None:
        for relay in list(self.relays.values()):
            if relay.swarm.layout != layout and not relay.wanted:  # No reader will ask it again.
                self.dismiss(relay)
        self._layouts[version] = layout
        self._patience = timing.RELAY + size * timing.ALLOCATION_PER_BYTE
        self.published = self._worth_keeping([*self.published, version], 2, None, now)
        self._layouts = {each: self._layouts[each] for each in self.published}

    def keep_published(self, older: int, now: float) -> None:
        """A publisher is about to write. It keeps the newest version and so many others."""
        self.published = self._worth_keeping(self.published, older, None, now)

    def withdraw(self, version: int) -> None:
        """One of its publishers is lost."""
        self.published = [each for each in self.published if each != version]

    def in_use(self) -> set[int]:
        """The versions that a reader or a relay may yet be given. A relay ignores an order that its news crosses."""
        states = [state for relay in self.relays.values() for state in (relay.reported, relay.progress)]
        return {*self.published, *(version for state in states for version in (*state.held, state.fetching))}

    def swarms(self) -> list[SwarmKey]:
        return list(self._swarms)

    def relay_of(self, host: str, swarm: SwarmKey) -> TrackedRelay | None:
        return self._swarms[swarm].by_host.get(host) if swarm in self._swarms else None

    def can_supply(self, swarm: SwarmKey, version: int, now: float) -> bool:
        """Whether this version or a later one can be had."""
        return any(each >= version for each in self._available(swarm, now))

    def want(self, host: str, swarm: SwarmKey, worker: int, version: int, now: float) -> None:
        """A reader waits for this version or a later one. It becomes the relay if its host has none that works."""
        relay = self.relay_of(host, swarm)
        if relay is not None and relay.due < now and relay.worker != worker:
            self.dismiss(relay)
            relay = None
        if relay is None:
            relay = TrackedRelay(next(self._numbers), worker, host, swarm)
            self.relays[relay.number] = relay
            self._swarms[swarm].by_host[host] = relay
        if not relay.wanted:
            relay.wanted_since = now
        relay.asked_at = now
        relay.wanted = min(relay.wanted or version, version)
        if not relay.progress.fetching:
            self._wake(relay, now)

    def _wake(self, relay: TrackedRelay, now: float) -> None:
        """One that has stalled is woken again, since the call may have timed out."""
        if not now <= relay.due < timing.NEVER:
            relay.due = min(relay.due, now + self._patience)
            self.to_wake.append(relay)

    def lose(self, worker: int) -> None:
        for relay in list(self.relays.values()):
            if relay.worker == worker:
                self._remove(relay)

    def dismiss(self, relay: TrackedRelay) -> None:
        self._remove(relay)
        self.to_dismiss.append(relay)

    def _remove(self, relay: TrackedRelay) -> None:
        swarm = self._swarms[relay.swarm]
        del self.relays[relay.number]
        del swarm.by_host[relay.host]
        swarm.seeded_since.pop(relay, None)
        if not swarm.by_host:
            del self._swarms[relay.swarm]

    def report(self, relay: TrackedRelay, progress: RelayProgress, now: float) -> RelayOrder:
        relay.reported = progress
        relay.progress = progress
        relay.due = timing.NEVER
        for number in progress.suspects:
            if number in self.relays:
                self._wake(self.relays[number], now)
        fetch = self._choose_version(relay, now)
        keep = progress.held
        if not fetch or fetch != progress.fetching:
            relay.progress = RelayProgress(keep, fetch, relay.newest(), location=progress.location)
            keep = self._worth_keeping(keep, 1 if fetch else 2, relay, now)
            relay.progress = relay.progress._replace(held=keep)
        if not fetch:
            relay.wanted = 0
            self._swarms[relay.swarm].seeded_since.pop(relay, None)
            return RelayOrder(keep)
        pause = max(timing.RELAY_REPORT, len(self.relays) / timing.RELAY_REPORTS_A_SECOND)
        relay.due = now + pause + self._patience
        return RelayOrder(keep, fetch, *self._choose_sources(relay, now), pause)

    def _responsive(self, swarm: SwarmKey, now: float) -> list[TrackedRelay]:
        relays = self._swarms[swarm].by_host.values() if swarm in self._swarms else ()
        return [each for each in relays if each.due >= now]

    def _available(self, swarm: SwarmKey, now: float) -> set[int]:
        published = {each for each in self.published if self._layouts[each] == swarm.layout}
        return published.union(*(each.progress.held for each in self._responsive(swarm, now)))

    def _choose_version(self, relay: TrackedRelay, now: float) -> int:
        fetching = relay.progress.fetching
        if not relay.wanted or relay.newest() >= relay.wanted:
            return 0
        if fetching in self.published:
            return fetching
        available = {each for each in self._available(relay.swarm, now) if each >= relay.wanted}
        if fetching in available:
            return fetching
        newest = max(available, default=0)
        if not fetching:
            return newest
        # Its version has been dropped. It joins the oldest that another relay is fetching, since that one will keep it.
        return min(available & {each.progress.fetching for each in self._responsive(relay.swarm, now)}, default=newest)

    def _choose_sources(self, relay: TrackedRelay, now: float) -> tuple[list[tuple[int, int]], bool]:
        """Other relays, and whether to use the publishers too."""
        version = relay.progress.fetching
        base = relay.progress.base
        is_published = version in self.published
        others = [
            each for each in self._responsive(relay.swarm, now) if each is not relay and _will_have(each, version)
        ]
        # Only a source that has the base can send changes.
        with_base = [each for each in others if base in each.progress.held]
        if (is_published and base in self.published) or any(version in each.progress.held for each in with_base):
            others = with_base
        # A single holder may be slow, and nothing would show that.
        is_widely_held = sum(version in each.progress.held for each in others) >= 2
        needs_publishers = is_published and (relay.progress.is_starved or not is_widely_held)
        sources = [(each.worker, each.number) for each in _neighbours(relay, others)]
        return sources, needs_publishers and self._take_turn(relay, now)

    def _take_turn(self, relay: TrackedRelay, now: float) -> bool:
        seeded = self._swarms[relay.swarm].seeded_since
        if relay not in seeded and len(seeded) >= MAX_SEEDED:
            longest = next(iter(seeded))
            if now - seeded[longest] < timing.SEEDING_TURN:
                return False
            del seeded[longest]
        seeded.setdefault(relay, now)
        return True

    def _worth_keeping(self, held: Sequence[int], older: int, holder: TrackedRelay | None, now: float) -> list[int]:
        """The newest, and up to so many others that are of use. A `holder` of None stands for the publishers."""
        versions = sorted(held)
        worth = {version: self._worth(version, holder, now) for version in versions[:-1]}
        useful = sorted((version for version in worth if worth[version][0]), key=lambda each: (worth[each], each))
        return [*sorted(useful[::-1][:older]), *versions[-1:]]

    def _worth(self, version: int, holder: TrackedRelay | None, now: float) -> tuple[_Use, float]:
        """The version's best use, and how urgent that is."""
        swarms = list(self._swarms) if holder is None else [holder.swarm]
        return max((self._worth_to(swarm, version, holder, now) for swarm in swarms), default=(_Use.NONE, 0))

    def _worth_to(self, swarm: SwarmKey, version: int, holder: TrackedRelay | None, now: float) -> tuple[_Use, float]:
        relays = [each for each in self._swarms[swarm].by_host.values() if each is not holder]
        fetchers = [each for each in relays if each.progress.fetching == version]
        if not fetchers:
            return _Use.BASE if any(each.newest() == version for each in relays) else _Use.NONE, 0
        has_other_holder = holder is not None and version in self.published
        has_other_holder |= any(version in each.progress.held for each in relays if each.due >= now)
        responsive = [each for each in fetchers if each.due >= now]
        if not responsive:
            return _Use.STALLED_FETCH, 0
        # A relay that is nearly done goes first, but so does one that has waited long, so none waits for ever.
        urgency = max((now - each.wanted_since) / (each.progress.seconds_left + timing.TICK) for each in responsive)
        return _Use.FETCH if has_other_holder else _Use.ONLY_SOURCE, urgency


def _will_have(relay: TrackedRelay, version: int) -> bool:
    """One that has only just been woken will most likely fetch the same version."""
    if version in relay.progress.held or version == relay.progress.fetching:
        return True
    return not relay.progress.fetching and relay.wanted == version


def _neighbours(relay: TrackedRelay, others: Sequence[TrackedRelay]) -> list[TrackedRelay]:
    """Some of those that follow it in a ring. So each relay is the source of about as many as it uses."""
    start = bisect_left(others, relay.number, key=lambda each: each.number)
    far = (2**power for power in range(len(others).bit_length()))
    distances = {*range(1, _NEAR_NEIGHBOURS + 1), *far}
    return [others[(start + each - 1) % len(others)] for each in sorted(distances) if each <= len(others)]
