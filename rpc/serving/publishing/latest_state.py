"""A `Latest` on its owner, which numbers the versions, answers the readers and directs the relays."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from farcall.backends.datapath.buffers import LARGE_PART, size_of
from farcall.rpc import hooks
from farcall.rpc.codec import encoder
from farcall.rpc.codec.versions import definitions
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import this_request
from farcall.rpc.core.cluster.peer import Peer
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
from .messages import Announcement, Located
from .pending_steps import PendingSteps
from .publisher import Publisher, allocate, encode
from .relay import wake_relay
from .roles import PUBLISHER, LatestId, Roles
from .shards import PublishedShards
from .versions import StoredVersion


class LatestState(OwnedState):
    def __init__(self, publishers: int) -> None:
        super().__init__("Latest")
        self._agent = current.agent()
        self._serving = hooks.state(ServingContext)
        self._roles = hooks.state(Roles)
        self._newest = Announcement()
        self._announcements: dict[int, Announcement] = {}  # Of the versions that can still be read somewhere.
        self._tokens: dict[int, set[int]] = {}  # By publisher, those that it may still have.
        self._pending: PendingSteps[PublishedShards] = PendingSteps(publishers)
        self._tracker = Tracker()
        self._regions: dict[SwarmKey, bytes] = {}
        self._locating = HeldCalls(self.lock)  # By host and swarm, each with the least version that it takes.
        self.id = self._roles.add_owner(self)
        self._publisher = self._roles.holder(self.id, PUBLISHER, Publisher)
        self._tokens[self._agent.me.uid] = set()
        dismiss = partial(_dismiss_all, self._roles, self.id, self._tracker, self._tokens)
        weakref.finalize(self, _after_destructor, self._serving, dismiss).atexit = False

    def publish(self, value: object) -> int:
        """The copy takes long, so it is made without the lock."""
        self._check_open()
        mark = definitions.mark
        encoded = encode(value)
        parts = [*encoded.parts, encoder.apart(encoded.data)]
        self._publisher.drop(self.make_room(self._agent.me.uid, self._publisher.tokens()))
        stored = allocate([part.nbytes for part in parts], is_shared=size_of(parts) >= LARGE_PART)
        stored.fill(parts)
        stored.definitions = definitions.named_since(mark)
        with hooks.Deferred():
            return self._add_value(stored, Announcement(handles=encoded.handles))

    @hooks.locked
    def make_room(self, worker: int, tokens: list[int]) -> list[int]:
        """Which of its tokens a publisher must drop, so that it has two at most before it writes another."""
        self._check_open()
        # Another of its threads may have added a later one since it listed them.
        newest = max(tokens, default=0)
        self._tokens[worker] = {each for each in self._tokens.get(worker, ()) if each in tokens or each > newest}
        self._tracker.make_room(1 - self._pending.make_room(worker), monotonic())
        return self._surplus(worker)

    def _surplus(self, worker: int) -> list[int]:
        needed = [each for version in self._tracker.published for each in self._announcements[version].contributions]
        needed += [each.contribution for each in self._pending]
        return list(self._tokens.get(worker, set()) - {each.token for each in needed if each.worker == worker})

    @hooks.locked
    def _add_value(self, stored: StoredVersion, announcement: Announcement) -> int:
        self._check_open()
        contribution = self._publisher.add(stored)
        self._tokens[contribution.worker].add(contribution.token)
        self._announce(announcement._replace(contributions=[contribution]))
        self._publisher.drop(self._surplus(contribution.worker))
        return self._newest.version

    @hooks.locked
    def add_shards(self, step: int, published: PublishedShards) -> tuple[int, list[int]]:
        """Returns the version, or 0 if the step is incomplete, and the tokens that the publisher must drop."""
        worker = published.contribution.worker
        self._tokens.setdefault(worker, set()).add(published.contribution.token)
        self._check_open()
        # A replacement may publish before this state has been told of the loss, and must not complete an old step.
        for gone in [each for each in self._tokens if self._peer(each).gone]:
            self.lose(gone)
        of_step = None if self._peer(worker).gone else self._pending.add(worker, step, published)
        if of_step is None:
            return 0, self._surplus(worker)
        of_step.sort(key=lambda each: self._peer(each.contribution.worker).record.rank)
        self._announce(Announcement(contributions=[each.contribution for each in of_step], shards=shards.join(of_step)))
        return self._newest.version, self._surplus(worker)

    def _peer(self, worker: int) -> Peer:
        return self._agent.membership.peer_of(worker)

    def _announce(self, announcement: Announcement) -> None:
        self._newest = announcement._replace(version=self._newest.version + 1)
        self._announcements[self._newest.version] = self._newest
        self._tracker.publish(self._newest.version, announcement.layout(), announcement.size(), monotonic())
        # A relay may hold a version for a moment after it was told to drop it. It is never its newest.
        in_use = self._tracker.in_use()
        self._announcements = {version: each for version, each in self._announcements.items() if version in in_use}
        if self._readers.by_key:
            self._serving.soon(self._answer_readers)  # However many there are, they do not hold up the publisher.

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
    def locate(
        self, swarm: SwarmKey, regions: bytes, least: int, is_alone: bool, seconds: float
    ) -> Future[Located | None]:
        """Have the reader's host fetch version `least` or a later one. A reader that `is_alone` fetches for itself.

        The result is None if the time ran out. The reader then asks again, and replaces a relay that has stalled.
        """
        peer = this_request().peer
        host = f"worker {peer.uid}" if is_alone else peer.record.host
        located = self._located(self._tracker.relay_of(host, swarm), least)
        if located is not None or swarm.layout != self._newest.layout():
            return done_future(located)
        self._check_caller_stays()
        self._check_supply(swarm, least)
        self._regions.setdefault(swarm, regions)
        self._tracker.want(host, swarm, peer.uid, least, monotonic())
        self._tell_relays()
        return self._locating.hold((host, swarm), seconds, least)

    def _located(self, relay: TrackedRelay | None, least: int) -> Located | None:
        if relay is None or relay.newest() < least:
            return None
        location: Any = relay.progress.location
        return Located(self._announcements[relay.newest()], relay.worker, (self.id, relay.number), location)

    def _check_supply(self, swarm: SwarmKey, least: int) -> None:
        gone = [peer for peer in (self._peer(each.worker) for each in self._newest.contributions) if peer.gone]
        if gone and not self._tracker.can_supply(swarm, least, monotonic()):
            version = self._newest.version
            raise gone[0].lost_error(f"No other host has its shards of version {version}, so ask for a newer one.")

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
        order = self._tracker.report(relay, progress, monotonic())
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
        if self._tokens.pop(worker, None) is not None:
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


def _dismiss_all(roles: Roles, latest: LatestId, tracker: Tracker, publishers: dict[int, set[int]]) -> None:
    for relay in tracker.relays.values():
        roles.dismiss(relay.worker, latest, relay.number)
    for worker in publishers:
        roles.dismiss(worker, latest, PUBLISHER)
