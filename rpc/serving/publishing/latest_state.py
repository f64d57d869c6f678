"""A `Latest` on its owner, which numbers the versions, answers the readers and directs the relays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from farcall.backends.datapath.buffers import LARGE_PART, size_of
from farcall.rpc import hooks
from farcall.rpc.codec import encoder
from farcall.rpc.codec.versions import Definition, definitions
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.tracker import RelayOrder, RelayProgress, SwarmKey, TrackedRelay, Tracker
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.held_calls import HeldCalls
from farcall.rpc.serving.owned_state import OwnedState
from farcall.rpc.serving.steps import ServingContext, done_future
from farcall.rpc.timing import RELAY

from . import shards
from .fetcher import FetchPlan
from .messages import Announcement, Located, LocateRequest
from .pending_steps import PendingSteps
from .publisher import Publisher, allocate, encode
from .relay import wake_relay
from .roles import PUBLISHER, LatestId, Roles
from .shards import PublishedShards


class LatestState(OwnedState):
    def __init__(self, publishers: int) -> None:
        super().__init__("Latest")
        self._agent = current.agent()
        self._serving = hooks.state(ServingContext)
        self._roles = hooks.state(Roles)
        self._newest = Announcement()
        self._announcements: dict[int, Announcement] = {}  # Of the versions that can still be read somewhere.
        self._definitions: dict[int, Sequence[Definition]] = {}  # From a notebook, for those versions.
        self._pending: PendingSteps[PublishedShards] = PendingSteps(publishers)
        self._publishers = {self._agent.me.uid}  # The workers that may hold a part of a version.
        self._tracker = Tracker()
        self._regions: dict[SwarmKey, bytes] = {}
        self._locating = HeldCalls(self.lock)  # By host and swarm.
        self.id = self._roles.add_owner(self)
        self._publisher = self._roles.holder(self.id, PUBLISHER, Publisher)
        dismiss = partial(_dismiss_all, self._roles, self.id, self._tracker, self._publishers)
        weakref.finalize(self, _after_destructor, self._serving, dismiss).atexit = False

    def publish(self, value: object) -> int:
        """The copy takes long, so it is made without the lock."""
        self._check_open()
        me = self._agent.me.uid
        mark = definitions.mark
        encoded = encode(value)
        parts = [*encoded.parts, encoder.apart(encoded.data)]
        self._publisher.keep_only(partial(self.make_room, me))
        stored = allocate([part.nbytes for part in parts], is_shared=size_of(parts) >= LARGE_PART)
        stored.fill(parts)
        with hooks.Deferred():
            with self._publisher.adding(stored) as contribution:
                version = self._announce(
                    Announcement(0, [contribution], encoded.handles), definitions.named_since(mark)
                )
            self._publisher.keep_only(partial(self.needed_tokens, me))
        return version

    @hooks.locked
    def make_room(self, worker: int) -> set[int]:
        """The two tokens at most that a publisher keeps while it writes a third."""
        self._check_open()
        self._publishers.add(worker)
        has_pending_step = self._pending.keep_oldest(worker)
        self._tracker.keep_published(older=0 if has_pending_step else 1, now=monotonic())
        return self.needed_tokens(worker)

    @hooks.locked
    def needed_tokens(self, worker: int) -> set[int]:
        needed = [each for version in self._tracker.published for each in self._announcements[version].contributions]
        needed += [each.contribution for each in self._pending]
        return {each.token for each in needed if each.worker == worker}

    @hooks.locked
    def add_shards(self, step: int, published: PublishedShards) -> int:
        """Returns the version, or 0 if the step is incomplete."""
        self._check_open()
        worker = published.contribution.worker
        # A replacement may publish before this state has been told of the loss, and must not complete an old step.
        for gone in [each for each in self._publishers if self._peer(each).gone]:
            self.lose(gone)
        of_step = None if self._peer(worker).gone else self._pending.add(worker, step, published)
        if of_step is None:
            return 0
        of_step.sort(key=lambda each: self._peer(each.contribution.worker).record.rank)
        return self._announce(Announcement(0, [each.contribution for each in of_step], shards=shards.join(of_step)), ())

    def _peer(self, worker: int) -> Peer:
        return self._agent.membership.peer_of(worker)

    @hooks.locked
    def _announce(self, announcement: Announcement, named: Sequence[Definition]) -> int:
        self._check_open()
        version = self._newest.version + 1
        self._newest = announcement._replace(version=version)
        self._announcements[version] = self._newest
        self._definitions[version] = named
        self._tracker.publish(version, announcement.layout(), announcement.size(), monotonic())
        for unused in self._announcements.keys() - self._tracker.in_use():
            del self._announcements[unused]
            del self._definitions[unused]
        self._regions = {swarm: self._regions[swarm] for swarm in self._tracker.swarms()}
        self._tell_relays()
        if self._readers.by_key:
            self._serving.soon(self._answer_readers)  # However many there are, they do not hold up the publisher.
        return version

    @hooks.locked
    def describe_steps(self) -> str:
        return self._pending.describe()

    def version(self) -> int:
        return self._newest.version

    @async_execution
    @hooks.locked
    def watch(self, newer_than: int, seconds: float) -> Future[Announcement | None]:
        """The result is None if the time ran out."""
        if self._newest.version > newer_than:
            return done_future(self._newest_for(this_request().peer))
        return self._hold(self._readers, newer_than, seconds)

    @hooks.locked
    def _answer_readers(self) -> None:
        for reader in self._readers.all():
            if self._newest.version > reader.key:
                self._readers.end(reader, self._newest_for(reader.request.peer))

    def _newest_for(self, peer: Peer) -> Announcement:
        if self._newest.contributions[0].location is not None:
            return self._newest
        is_near = peer.record.host == self._agent.record.host
        return self.fetch() if is_near or self._newest.size() < LARGE_PART else self._newest

    @hooks.locked
    def fetch(self) -> Announcement:
        """The newest version with its parts, for a reader on this host that cannot map it."""
        if self._newest.shards is not None:
            return self._newest
        return self._newest._replace(parts=self._publisher.stored(self._newest.contributions[0].token).parts)

    @async_execution
    @hooks.locked
    def locate(self, request: LocateRequest, seconds: float) -> Future[Located | Announcement | None]:
        """Have the reader's host fetch a version. If none is left with its layout, the newest is announced instead.

        The result is None if the time ran out. The reader then asks again, and replaces a relay that has stalled.
        """
        peer = this_request().peer
        host = f"worker {peer.uid}" if request.is_alone else peer.record.host
        located = self._located(self._tracker.relay_of(host, request.swarm), request)
        if located is not None:
            return done_future(located)
        self._check_caller_stays()
        if not self._tracker.can_supply(request.swarm, request.least, monotonic()):
            if request.swarm.layout != self._newest.layout():
                return done_future(self._newest_for(peer))
            self._check_publishers()
        self._regions.setdefault(request.swarm, request.regions)
        self._tracker.want(host, request.swarm, peer.uid, request.least, monotonic())
        self._tell_relays()
        return self._locating.hold((host, request.swarm), seconds, request)

    def _located(self, relay: TrackedRelay | None, request: LocateRequest) -> Located | None:
        if relay is None or relay.newest() < request.least:
            return None
        announcement = None if relay.newest() == request.announced else self._announcements[relay.newest()]
        location: Any = relay.progress.location
        return Located(announcement, relay.worker, (self.id, relay.number), location)

    def _check_publishers(self) -> None:
        for contribution in self._newest.contributions:
            peer = self._peer(contribution.worker)
            if peer.gone:
                version = self._newest.version
                raise peer.lost_error(f"No other host has its shards of version {version}, so ask for a newer one.")

    def _tell_relays(self) -> None:
        while self._tracker.to_dismiss:
            relay = self._tracker.to_dismiss.pop()
            self._serving.soon(partial(self._roles.dismiss, relay.worker, self.id, relay.number))
        while self._tracker.to_wake:
            relay = self._tracker.to_wake.pop()
            self._agent.caller.start(self._peer(relay.worker), wake_relay, (self.id, relay.number), None, RELAY)

    @hooks.locked
    def report(self, number: int, progress: RelayProgress) -> tuple[RelayOrder, FetchPlan | None] | None:
        relay = self._tracker.relays.get(number)
        if relay is None:
            return None
        now = monotonic()
        if self._agent.shutdown_phases.phase >= GATHERED and now - relay.asked_at > RELAY:
            relay.wanted = 0  # The job is ending, and would wait for a transfer whose readers have given up.
        order = self._tracker.report(relay, progress, now)
        for reader in self._locating.under((relay.host, relay.swarm)):
            located = self._located(relay, reader.value)
            if located is not None or not order.fetch:
                self._locating.end(reader, located)
        self._tell_relays()
        if order.fetch in (0, progress.fetching):
            return order, None
        contributions = [each._replace(location=None) for each in self._announcements[order.fetch].contributions]
        return order, FetchPlan(order.fetch, contributions, relay.swarm.slices, self._regions[relay.swarm])

    @hooks.locked
    def give_up(self, number: int, cause: str) -> None:
        relay = self._tracker.relays.get(number)
        if relay is not None:
            self._tracker.dismiss(relay)
            error = RpcError(f"{self._peer(relay.worker).name!r} could not fetch a published value: {cause}.")
            for reader in self._locating.under((relay.host, relay.swarm)):
                self._locating.end(reader, None, error)

    @hooks.locked
    def lose(self, worker: int) -> None:
        self._tracker.lose(worker)
        if worker in self._publishers:
            self._publishers.remove(worker)
            self._pending.clear()
        for version, announcement in self._announcements.items():
            if any(each.worker == worker for each in announcement.contributions):
                self._tracker.withdraw(version)
        self._locating.end_all()  # The readers ask again, and so learn whether it concerns them.

    @hooks.locked
    def close(self, reason: str = "it was closed") -> None:
        self._answer_readers()  # A version that has just been published still reaches them.
        super().close(reason)


def _after_destructor(serving: ServingContext, action: Callable[[], None]) -> None:
    if not serving.is_closed:
        serving.timer.soon(partial(serving.soon, action))


def _dismiss_all(roles: Roles, latest: LatestId, tracker: Tracker, publishers: set[int]) -> None:
    for relay in tracker.relays.values():
        roles.dismiss(relay.worker, latest, relay.number)
    for worker in publishers:
        roles.dismiss(worker, latest, PUBLISHER)
