"""How one host gets the pieces of a published version: state machines with no I/O, threads or clock.

The host asks each of its sources what it has, and then requests pieces. Another host offers all that it has so far. A
publisher offers a few at a time, and different ones to each host, so that the hosts have something to give each other.
A set of pieces is an integer, with a bit for each.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Generic, TypeVar

from farcall.rpc import timing

S = TypeVar("S")

# More would keep a link no busier, and each piece would take longer to cross it and be passed on.
MAX_REQUESTS = 12
_LEAST_PER_SOURCE = 2  # The second is on its way while the first is handled.
_OVERDUE_FACTOR = 3  # Times the usual wait for a piece.
_STARVED_SHARE = 1 / 4  # Of the best rate so far.
_SEEDED_COPIES = 1.75  # What a publisher gives out beyond one copy makes up for hosts that are slow or dead.


def _any_of(pieces: int, random: Random) -> int:
    start = random.randrange(pieces.bit_length())
    later = pieces >> start
    return start + (later & -later).bit_length() - 1


@dataclass(eq=False)
class _Source:
    pieces: int  # Those to ask it about. It has none once it is no longer listed.
    is_publisher: bool
    offered: int = 0
    requested: dict[int, float] = field(default_factory=dict)  # With the time.
    may_be_asked: bool = True
    is_asked: bool = False
    is_stalled: bool = False


class Download(Generic[S]):
    """`S` identifies a source. After each event, make the calls that `requests` and `questions` return."""

    def __init__(self, count: int, random: Random, now: float) -> None:
        self.have = 0
        self.is_starved = False  # Whether other hosts have failed it, so that it needs the publishers.
        self._all = (1 << count) - 1
        self._random = random
        self._sources: dict[S, _Source] = {}
        self._awaited = 0  # Requested, and not yet overdue.
        self._usual_wait = timing.PIECE
        self._began = now
        self._period_began = now
        self._had_before_period = 0
        self._best_rate = 0.0

    def is_complete(self) -> bool:
        return self.have == self._all

    def seconds_left(self, now: float) -> float:
        missing = (self._all & ~self.have).bit_count()
        return (now - self._began) * missing / self.have.bit_count() if self.have else timing.NEVER

    def stalled_sources(self) -> list[S]:
        return [name for name, source in self._sources.items() if source.is_stalled]

    def per_source(self) -> int:
        return max(_LEAST_PER_SOURCE, MAX_REQUESTS // max(len(self._sources), 1))

    def use(self, relays: Iterable[S], publishers: Mapping[S, int], now: float) -> None:
        """Take a new list of sources, with the pieces of each publisher. This is also how time passes."""
        listed = {**dict.fromkeys(relays, self._all), **publishers}
        for name in listed:
            self._sources.setdefault(name, _Source(0, name in publishers))
        for name, source in list(self._sources.items()):
            source.pieces = listed.get(name, 0)
            source.may_be_asked = True
            # What a publisher has offered to this host, it does not offer to others for a while.
            if not (source.pieces or source.is_publisher):
                source.offered = 0
            if not (source.pieces or source.requested or source.is_asked or source.offered & ~self.have):
                del self._sources[name]
        self._find_overdue(now)
        self._measure_rate(now)

    def _find_overdue(self, now: float) -> None:
        """An overdue piece may be requested from another source, and the first copy to come counts."""
        due = now - max(timing.PIECE, _OVERDUE_FACTOR * self._usual_wait)
        self._awaited = 0
        for source in self._sources.values():
            source.is_stalled = any(since < due for since in source.requested.values())
            self._awaited |= sum(1 << piece for piece, since in source.requested.items() if since >= due)
        self._awaited &= ~self.have

    def _measure_rate(self, now: float) -> None:
        seconds = now - self._period_began
        if seconds >= timing.STARVATION:
            rate = (self.have.bit_count() - self._had_before_period) / seconds
            self.is_starved |= rate <= _STARVED_SHARE * self._best_rate
            self._best_rate = max(self._best_rate, rate)
            self._period_began = now
            self._had_before_period = self.have.bit_count()

    def requests(self, now: float) -> list[tuple[S, int]]:
        """The pieces to request now, each with its source."""
        made: list[tuple[S, int]] = []
        most = self.per_source()
        useful = [name for name, source in self._sources.items() if self._to_request(source)]
        useful.sort(key=lambda name: (not self._sources[name].is_publisher, len(self._sources[name].requested)))
        for name in useful:
            source = self._sources[name]
            while self._to_request(source) and len(source.requested) < most:
                if self._awaited.bit_count() >= MAX_REQUESTS:
                    return made
                pieces = self._to_request(source)
                piece = _any_of(pieces & ~self._offered_beside(source) or pieces, self._random)
                source.requested[piece] = now
                self._awaited |= 1 << piece
                made.append((name, piece))
        return made

    def _to_request(self, source: _Source) -> int:
        return 0 if source.is_stalled else source.offered & ~(self.have | self._awaited)

    def _offered_beside(self, source: _Source) -> int:
        offered = 0
        for other in self._sources.values():
            if other is not source and not other.is_stalled:
                offered |= other.offered
        return offered

    def questions(self) -> list[tuple[S, int]]:
        """The sources to ask for an offer now, each with the pieces that are wanted of it."""
        made = []
        for name, source in self._sources.items():
            if source.may_be_asked and not source.is_asked:
                wanted = self._wanted_of(source)
                if wanted:
                    source.is_asked = True
                    made.append((name, wanted))
        return made

    def _wanted_of(self, source: _Source) -> int:
        enough = self.per_source() if source.is_publisher else 1
        if source.is_stalled or self._to_request(source).bit_count() >= enough:
            return 0
        known = self.have | self._awaited | source.offered
        if source.is_publisher and not self.is_starved:
            known |= self._offered_beside(source)
        return source.pieces & ~known

    def on_offer(self, name: S, pieces: int) -> None:
        """A source that has offered nothing is not asked again until the next `use`."""
        source = self._sources[name]
        source.is_asked = False
        source.may_be_asked = bool(pieces)
        source.offered |= pieces

    def on_piece(self, name: S, piece: int, now: float) -> None:
        source = self._sources[name]
        waited = now - source.requested.pop(piece)
        if not self.have >> piece & 1:
            self._usual_wait += (waited - self._usual_wait) / 8
        self.have |= 1 << piece
        self._awaited &= ~self.have

    def on_failure(self, name: S, piece: int) -> None:
        source = self._sources[name]
        del source.requested[piece]
        source.offered = 0
        source.may_be_asked = False
        self._awaited &= ~(1 << piece)


class Seeder:
    """Chooses what a publisher offers: the pieces that it has offered least often, up to a budget."""

    def __init__(self, count: int, random: Random) -> None:
        self._random = random
        self._budget = int(count * _SEEDED_COPIES)
        self._rounds: list[int] = []  # The pieces that have been offered once or more, twice or more, and so on.

    def offer(self, wanted: int, most: int, is_starved: bool) -> int:
        offered = 0
        for _ in range(most):
            candidates = wanted & ~offered
            if not candidates:
                break
            number = next((n for n, done in enumerate(self._rounds) if candidates & ~done), len(self._rounds))
            if number and self._budget <= 0 and not is_starved:
                break
            if number == len(self._rounds):
                self._rounds.append(0)
            piece = _any_of(candidates & ~self._rounds[number], self._random)
            self._rounds[number] |= 1 << piece
            self._budget -= 1
            offered |= 1 << piece
        return offered
