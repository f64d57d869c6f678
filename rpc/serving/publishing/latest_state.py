"""A `Latest` on its owner, and on the one reader of each other host that fetches for the rest."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from farcall.rpc import hooks, timing
from farcall.rpc.codec import encoder
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.codec.versions import definitions
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.errors import RpcError
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving import owned_state
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import DeadlineTimer, ServingContext, Steps, done_future, outcome_of, run_in_background
from farcall.rref.handle import RRef

from .versions import PublishedVersion, StoredVersion, VersionMemory

WHAT = "a published value"


class VersionOffer(NamedTuple):
    """The answer to a reader. Without `published`, the reader asks the `relay`, or the owner if there is none."""

    version: int
    size: int = 0
    published: PublishedVersion | None = None
    relay: int = 0


class LatestState(owned_state.OwnedState):
    def __init__(self) -> None:
        super().__init__("Latest")
        self._serving = hooks.state(ServingContext)
        self._memory = hooks.state(VersionMemory)
        self._host = current.agent().record.host
        self._newest = StoredVersion(PublishedVersion())
        self._relays: dict[str, Peer] = {}  # By host.

    def publish(self, value: object) -> int:
        """The copy takes long, so it is made without the lock."""
        self._check_open()
        mark = definitions.mark
        encoded = self._serving.encode(value, "the published value")
        if DeviceBuffer in map(type, encoded.parts):
            stored = StoredVersion(PublishedVersion(on_gpu=hooks.Handover(self._serving.copy(encoded))))
        else:
            stored = self._memory.store([*encoded.parts, encoder.apart(encoded.data)], encoded.handles)
            stored.definitions = definitions.named_since(mark)
        with hooks.Deferred():
            self._replace_newest(stored)
        return stored.published.version

    @hooks.locked
    def _replace_newest(self, stored: StoredVersion) -> StoredVersion:
        """Returns the former one, so that its destructors run outside the lock."""
        self._check_open()
        former = self._newest
        stored.published = stored.published._replace(version=former.published.version + 1)
        self._newest = stored
        if self._readers.by_key:
            self._serving.soon(self._answer_readers)  # However many there are, they do not hold up the publisher.
        return former

    @async_execution
    @hooks.locked
    def watch(self, newer_than: int, seconds: float) -> Future[VersionOffer | None]:
        """The result is None if the time ran out."""
        if self._newest.published.version > newer_than:
            return done_future(self._offer_for(this_request().peer))
        return self._hold(self._readers, newer_than, seconds)

    @hooks.locked
    def _answer_readers(self) -> None:
        for reader in self._readers.all():
            if self._newest.published.version > reader.key:
                self._readers.end(reader, self._offer_for(reader.request.peer))

    def _offer_for(self, peer: Peer) -> VersionOffer:
        published = self._newest.published
        if published.on_gpu is not None:
            return VersionOffer(published.version)
        size = sum(published.location.part_sizes) if published.location else 0
        host = peer.record.host
        if published.location is None or host == self._host:
            return VersionOffer(published.version, size, published)
        if host not in self._relays or self._relays[host].gone:
            self._relays[host] = peer
        return VersionOffer(published.version, size, relay=self._relays[host].uid)

    def fetch(self, failed_relay: int = 0) -> PublishedVersion:
        """The newest version, for a reader that cannot map it. A reader whose relay has failed becomes the relay."""
        peer = this_request().peer
        relay = self._relays.get(peer.record.host)
        if relay is not None and relay.uid == failed_relay:
            self._relays[peer.record.host] = peer
        stored = self._newest  # While this is held, the publisher does not use its segment again.
        published = stored.published
        if published.on_gpu is not None:
            return published._replace(on_gpu=published.on_gpu.take())
        if published.location is None:
            return published
        parts = self._memory.read(published.location)
        if parts is None:
            raise RpcError("A published value could not be mapped. Raise the limit on open files, or free some memory.")
        return published._replace(parts=[np.asarray(part) for part in parts], location=None)

    @hooks.locked
    def close(self, reason: str = "it was closed") -> None:
        self._answer_readers()  # A version that has just been published still reaches them.
        super().close(reason)


@dataclass
class _Relay:
    """This host's copy of one `Latest`."""

    newest: StoredVersion
    used_at: float = 0.0
    fetching: Future[None] | None = None

    def fetch(self, ref: RRef[Any]) -> Steps[None]:
        published: PublishedVersion = yield from outcome_of(owned_state.call(ref, "fetch", timeout=-1))
        if published.parts is None:
            self.newest = StoredVersion(published)
        else:
            parts = [part.data for part in published.parts]
            self.newest = hooks.state(VersionMemory).store(parts, published.handles, published.version)


class _Relays:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_ref: dict[int, _Relay] = {}
        self._timer = DeadlineTimer(self._drop_idle)
        current.agent().shutdown_phases.at(DRAINED, self.close)

    def serve(self, ref: RRef[Any], version: int) -> Steps[PublishedVersion]:
        """This version, or a later one."""
        relay = self._relay_of(ref)
        while relay.newest.published.version < version:
            yield from outcome_of(self._fetching(relay, ref))
        relay.used_at = monotonic()
        return relay.newest.published

    @hooks.locked
    def _relay_of(self, ref: RRef[Any]) -> _Relay:
        relay = self._by_ref.setdefault(ref._id, _Relay(StoredVersion(PublishedVersion())))
        relay.used_at = monotonic()
        self._timer.fire_by(relay.used_at + timing.IDLE_RELAY)
        return relay

    @hooks.locked
    def _fetching(self, relay: _Relay, ref: RRef[Any]) -> Future[None]:
        if relay.fetching is None or relay.fetching.done():
            relay.fetching = run_in_background(WHAT, relay.fetch(ref))
        return relay.fetching

    @hooks.locked
    def _drop_idle(self) -> None:
        oldest_kept = monotonic() - timing.IDLE_RELAY
        self._by_ref = {key: relay for key, relay in self._by_ref.items() if relay.used_at > oldest_kept}
        if self._by_ref:
            self._timer.fire_by(min(relay.used_at for relay in self._by_ref.values()) + timing.IDLE_RELAY)

    @hooks.locked
    def close(self) -> None:
        self._by_ref = {}


@hooks.bookkeeping
@async_execution
def relay_version(ref: RRef[Any], version: int) -> Future[PublishedVersion]:
    return run_in_background(WHAT, hooks.state(_Relays).serve(ref, version))
