"""A relay's copy of one version, and the calls that fill it."""

from __future__ import annotations

import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from random import Random
from time import monotonic
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.errors import RpcError, WorkerLostError
from farcall.rpc.protocol.download import Download
from farcall.rpc.protocol.tracker import RelayOrder, RelayProgress
from farcall.rpc.runtime.futures import Future

from . import pieces
from .messages import Contribution, Region
from .pieces import JoinedBytes, PackedPiece
from .publisher import OfferRequest, WantedBytes
from .roles import PUBLISHER, LatestId, call_role
from .versions import VersionMemory

log = logging.getLogger("farcall")

Source = tuple[int, int]  # A worker and its role.
_JUDGED_AFTER = 4  # So many pieces show whether changes pay.
_PAYING_SHARE = 3 / 4  # They do if no more than this share of the bytes has had to travel.


class FetchPlan(NamedTuple):
    """What a relay is told when it is to begin a version."""

    version: int
    contributions: Sequence[Contribution]
    digest: bytes
    regions: bytes  # A pickle, or empty for everything.

    def regions_by_publisher(self) -> list[list[Region]]:
        grouped: list[list[Region]] = [[] for _ in self.contributions]
        for region in pickle.loads(self.regions) if self.regions else ():
            grouped[region.publisher].append(region)
        return grouped


class RelayedCopy:
    """Other threads read a piece only once its bit is in `have`, and it is not written after that."""

    def __init__(self, plan: FetchPlan) -> None:
        self.plan = plan
        self.regions = plan.regions_by_publisher()
        sizes = [each.part_sizes for each in plan.contributions]
        if plan.regions:
            sizes = [[region.size() for region in regions] for regions in self.regions]
        self.stored = hooks.state(VersionMemory).allocate([size for each in sizes for size in each])
        ends = accumulate(map(len, sizes), initial=0)
        self._joined = [JoinedBytes(self.stored.parts[start:stop]) for start, stop in pairwise(ends)]
        self.bounds = pieces.cut([each.size for each in self._joined])
        self.have = 0

    def is_complete(self) -> bool:
        return self.have.bit_count() == len(self.bounds)

    def pack(self, piece: int, base: RelayedCopy | None) -> PackedPiece:
        publisher, start, stop = self.bounds[piece]
        return self._joined[publisher].pack(start, stop, base._joined[publisher] if base else None)

    def unpack(self, piece: int, base: RelayedCopy | None, packed: PackedPiece) -> bool:
        publisher, start, stop = self.bounds[piece]
        is_right = self._joined[publisher].unpack(start, stop, base._joined[publisher] if base else None, packed)
        self.have |= is_right << piece
        return is_right


class PieceFetcher:
    """It is for one thread at a time. `run` has an action done on such a thread, once a call has ended."""

    def __init__(
        self, latest: LatestId, copy: RelayedCopy, base: RelayedCopy | None, run: Callable[[Callable[[], None]], None]
    ) -> None:
        self.copy = copy
        self._latest = latest
        self._base = base
        self._run = run
        self._download: Download[Source] = Download(len(copy.bounds), Random(), monotonic())
        self._calls: set[Future[Any]] = set()
        self._indexes = {each.worker: index for index, each in enumerate(copy.plan.contributions)}
        self._publishers: dict[Source, int] = defaultdict(int)  # The pieces of each.
        for piece, bounds in enumerate(copy.bounds):
            self._publishers[copy.plan.contributions[bounds.publisher].worker, PUBLISHER] |= 1 << piece
        self._informed: set[Source] = set()  # The publishers that have been sent the regions.
        self._silent: set[Source] = set()
        self._damaged = 0  # The pieces that have failed their check, and must come whole.
        self._shares: list[float] = []  # For each piece so far, the share of its bytes that has travelled.

    def is_complete(self) -> bool:
        return self._download.is_complete()

    def stop(self) -> None:
        calls = self._calls
        self._calls = set()
        for call in calls:
            call.cancel()

    def progress(self) -> RelayProgress:
        suspects = [role for _, role in {*self._silent, *self._download.stalled_sources()} if role != PUBLISHER]
        self._silent.clear()
        return RelayProgress(
            fetching=self.copy.plan.version,
            base=self._base.plan.version if self._base and self._changes_pay() else 0,
            seconds_left=self._download.seconds_left(monotonic()),
            is_starved=self._download.is_starved,
            suspects=suspects,
        )

    def _changes_pay(self) -> bool:
        return len(self._shares) < _JUDGED_AFTER or sum(self._shares) <= _PAYING_SHARE * len(self._shares)

    def obey(self, order: RelayOrder) -> None:
        self._download.use(order.sources, self._publishers if order.may_use_publishers else {}, monotonic())
        self._go_on()

    def _go_on(self) -> None:
        for source, piece in self._download.requests(monotonic()):
            self._await(self._request(source, piece), partial(self._on_piece, source, piece))
        for source, wanted in self._download.questions():
            self._await(self._ask(source, wanted), partial(self._on_offer, source))

    def _await(self, call: Future[Any], handle: Callable[[Future[Any]], None]) -> None:
        self._calls.add(call)
        call._listen(partial(self._run, partial(self._on_end, call, handle)))

    def _on_end(self, call: Future[Any], handle: Callable[[Future[Any]], None]) -> None:
        if call in self._calls:
            self._calls.remove(call)
            handle(call)
            self._go_on()

    def _wanted_of(self, publisher: int, with_base: bool) -> WantedBytes:
        index = self._indexes[publisher]
        former = self._base.plan.contributions[index] if self._base and with_base else None
        base = former.token if former is not None and former.worker == publisher else 0
        return WantedBytes(self.copy.plan.contributions[index].token, base, self.copy.plan.digest)

    def _ask(self, source: Source, pieces: int) -> Future[int | None]:
        worker, role = source
        if role != PUBLISHER:
            return call_role(worker, self._latest, role, "offer", self.copy.plan.version, pieces, timeout=timing.RELAY)
        request = OfferRequest(
            regions=None if source in self._informed else self.copy.regions[self._indexes[worker]],
            piece_count=self._publishers[source].bit_count(),
            pieces=pieces,
            most=self._download.per_source(),
            is_starved=self._download.is_starved,
        )
        return call_role(worker, self._latest, role, "offer", self._wanted_of(worker, self._changes_pay()), request)

    def _request(self, source: Source, piece: int) -> Future[PackedPiece | None]:
        worker, role = source
        with_base = not self._damaged >> piece & 1
        if role != PUBLISHER:
            base = self._base.plan.version if self._base and with_base else 0
            return call_role(worker, self._latest, role, "piece", self.copy.plan.version, base, piece)
        _, start, stop = self.copy.bounds[piece]
        return call_role(worker, self._latest, role, "piece", self._wanted_of(worker, with_base), start, stop)

    def _result(self, source: Source, call: Future[Any]) -> Any:
        """None if the source has failed. A live publisher cannot be bypassed, so its error is raised."""
        try:
            return call.value()
        except Exception as error:
            if source[1] == PUBLISHER and not isinstance(error, WorkerLostError):
                raise
            self._silent.add(source)
            return None

    def _on_offer(self, source: Source, call: Future[int | None]) -> None:
        offered = self._result(source, call)
        if offered is not None:
            self._informed.add(source)
        self._download.on_offer(source, offered or 0)

    def _on_piece(self, source: Source, piece: int, call: Future[PackedPiece | None]) -> None:
        packed = self._result(source, call)
        if packed is not None and (self.copy.have >> piece & 1 or self._store(source, piece, packed)):
            self._download.on_piece(source, piece, monotonic())
        else:
            self._download.on_failure(source, piece)

    def _store(self, source: Source, piece: int, packed: PackedPiece) -> bool:
        _, arrays = packed
        if self.copy.unpack(piece, self._base, packed):
            _, start, stop = self.copy.bounds[piece]
            self._shares.append(sum(each.nbytes for each in arrays) / (stop - start))
            return True
        if source[1] == PUBLISHER and len(arrays) == 1:
            raise RpcError("a piece from the publisher does not match its checksum. Test the memory of both hosts")
        if not self._damaged:
            log.warning(
                "A piece of version %d of a Latest failed its check, and is fetched again.", self.copy.plan.version
            )
        self._damaged |= 1 << piece
        return False
