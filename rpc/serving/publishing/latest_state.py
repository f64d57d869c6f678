"""A `Latest` on its owner, and on the one reader of each other host that fetches for the rest."""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any, NamedTuple

from farcall.backends.datapath.segment_pool import SharedSegment
from farcall.rpc import hooks, timing
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.serving import resident
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import Backlog, Backstage, DeadlineTimer, Steps, outcome_of, run_in_background
from farcall.rref.handle import RRef

from . import versions
from .versions import PublishedVersion, Shelf


class News(NamedTuple):
    """The answer to a reader: an edition, or else the worker to ask for this version."""

    edition: PublishedVersion | None
    version: int = 0
    relay: int = 0
    size: int = 0


class _Reader(NamedTuple):
    newer_than: int
    peer: Peer
    timer: Scheduled | None


class LatestState(resident.Resident):
    def __init__(self) -> None:
        super().__init__("Latest")
        self._shelf = Shelf()
        self._stage = hooks.state(Backstage)
        self._backlog = Backlog()
        self.lock, self._host = self._shelf.lock, current.agent().record.host
        self._version = 0
        self._readers: dict[Future[News | None], _Reader] = {}  # By their answers.
        self._relays: dict[str, Peer] = {}  # By host.

    def publish(self, value: object) -> int:
        if self.closed:
            raise self.closed_error()
        encoded = self._stage.encode(value, "the published value")
        made: tuple[PublishedVersion, SharedSegment | None]
        if DeviceBuffer in map(type, encoded.parts):
            made = PublishedVersion(0, None, None, (), hooks.Handover(self._stage.copy(encoded))), None
        else:
            made = self._shelf.copy_in(versions.parts_of(encoded), encoded.handles)
        try:
            return self._commit(*made)[0]
        finally:
            if self._readers:
                self._stage.soon(self._answer_readers)

    @hooks.locked
    def _commit(self, edition: PublishedVersion, sheet: SharedSegment | None) -> tuple[int, PublishedVersion | None]:
        if self.closed:
            raise self.closed_error()
        former = self._shelf.replace(edition._replace(version=(version := self._version + 1)), sheet)
        self._version = version
        return version, former

    @async_execution
    @hooks.locked
    def watch(self, newer_than: int, seconds: float) -> Future[News | None]:
        """The result is None if the time ran out."""
        request = this_request()
        answer: Future[News | None] = Future()
        timer = self._backlog.later(seconds, self._end, answer) if 0 < seconds < timing.NEVER else None
        # Entered first, since `publish` looks for readers without the lock.
        self._readers[answer] = _Reader(newer_than, request.peer, timer)
        self._answer_if_due(answer)
        if not seconds:
            self._end(answer)
        request.when_unwanted(self._backlog.deferred(self._end, answer))
        return answer

    @hooks.locked
    def _answer_readers(self) -> None:
        for answer in list(self._readers):
            self._answer_if_due(answer)

    def _answer_if_due(self, answer: Future[News | None]) -> None:
        if (reader := self._readers.get(answer)) is None:
            return
        if self._version > reader.newer_than:
            self._end(answer, self._news_for(reader.peer))
        elif self.closed:
            self._end(answer, None, self.closed_error())
        elif reader.peer.uid in self.dismissed:
            self._end(answer, None, resident.leaving_error())

    @hooks.locked
    def _end(self, answer: Future[News | None], news: News | None = None, error: BaseException | None = None) -> None:
        answer._finish(news, error, self._stage.pool)
        reader = self._readers.pop(answer, None)
        if reader is not None and reader.timer is not None:
            reader.timer.cancel()

    def _news_for(self, peer: Peer) -> News:
        edition, host = self._shelf.newest(with_parts=False), peer.record.host
        if edition.on_gpu is not None:
            return News(None, edition.version)
        size = sum(edition.posting.sizes) if edition.posting else 0
        if edition.posting is None or host == self._host:
            return News(edition, size=size)
        if (relay := self._relays.get(host)) is None or relay.gone:
            relay = self._relays[host] = peer
        return News(None, edition.version, relay.uid, size)

    def fetch(self, failed_relay: int = 0) -> PublishedVersion:
        """The newest edition with its parts. A reader that a relay has failed takes its place."""
        request = this_request()
        if (relay := self._relays.get(request.peer.record.host)) is not None and relay.uid == failed_relay:
            self._relays[request.peer.record.host] = request.peer
        edition = self._shelf.newest(with_parts=True)
        return edition if edition.on_gpu is None else edition._replace(on_gpu=edition.on_gpu.take())

    def dismiss(self, worker: int) -> None:
        self.dismissed.add(worker)
        self._answer_readers()

    @hooks.locked
    def close(self, how: str = "it was closed") -> None:
        self.closed = self.closed or how
        self._answer_readers()


class _Relay:
    """This host's copy of one `Latest`."""

    def __init__(self) -> None:
        self.shelf, self.used_at = Shelf(), monotonic()
        self.fetching: Future[None] | None = None


class Relays:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_ref: dict[int, _Relay] = {}
        self._timer = DeadlineTimer(self._drop_idle)
        current.agent().shutdown_phases.at(DRAINED, self.close)

    def serve(self, ref: RRef[Any], version: int) -> Steps[PublishedVersion]:
        """An edition of at least this version."""
        relay = self._relay_of(ref)
        while (edition := relay.shelf.edition) is None or edition.version < version:
            yield from outcome_of(self._fetching(relay, ref))
        relay.used_at = monotonic()
        return edition

    @hooks.locked
    def _relay_of(self, ref: RRef[Any]) -> _Relay:
        relay = self._by_ref.get(ref._id) or self._by_ref.setdefault(ref._id, _Relay())
        relay.used_at = monotonic()
        self._timer.fire_by(relay.used_at + timing.IDLE_RELAY)
        return relay

    @hooks.locked
    def _fetching(self, relay: _Relay, ref: RRef[Any]) -> Future[None]:
        if relay.fetching is None or relay.fetching.done():
            relay.fetching = run_in_background("a published value", _fetch(relay.shelf, ref))
        return relay.fetching

    @hooks.locked
    def _drop_idle(self) -> None:
        oldest_kept = monotonic() - timing.IDLE_RELAY
        self._by_ref = {key: each for key, each in self._by_ref.items() if each.used_at > oldest_kept}
        self._timer.fire_by(
            min((each.used_at for each in self._by_ref.values()), default=timing.NEVER) + timing.IDLE_RELAY
        )

    def close(self) -> None:
        self._by_ref = {}


def _fetch(shelf: Shelf, ref: RRef[Any]) -> Steps[None]:
    edition: PublishedVersion = yield from outcome_of(resident.call(ref, "fetch", timeout=-1))
    if edition.parts is None:
        shelf.replace(edition, None)
    else:
        kept, sheet = shelf.copy_in([part.data for part in edition.parts], edition.handles)
        shelf.replace(kept._replace(version=edition.version), sheet)


@hooks.bookkeeping
@async_execution
def relay_edition(ref: RRef[Any], version: int) -> Future[PublishedVersion]:
    return run_in_background("a published value", hooks.state(Relays).serve(ref, version))
