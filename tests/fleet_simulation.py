"""The state machines that spread a published value, on simulated links. Run it for the figures of 1,000 hosts.

Each host has one link up and one down, which carry one message at a time. Times are in simulated seconds.
"""

import heapq
import itertools
from functools import partial
from random import Random

from farcall.rpc import timing
from farcall.rpc.protocol.download import Download, Seeder
from farcall.rpc.protocol.tracker import RelayProgress, SwarmKey, Tracker

LATENCY = 0.0002
SWARM = SwarmKey()


class Node:
    def __init__(self, fleet, seconds):
        """`seconds` is the time that its link takes for a whole version."""
        self.fleet = fleet
        self.piece_time = seconds / fleet.pieces
        self.up_free = self.down_free = 0.0
        self.is_running = True
        self.sent = 0

    def send(self, to, action, pieces=0):
        fleet = self.fleet
        self.sent += pieces
        self.up_free = max(self.up_free, fleet.now) + pieces * self.piece_time
        fleet.at(self.up_free + LATENCY, partial(to.receive, action, pieces))

    def receive(self, action, pieces):
        self.down_free = max(self.down_free + pieces * self.piece_time, self.fleet.now)
        self.fleet.at(self.down_free, lambda: self.is_running and action())

    def serve(self, asker, version, piece, download):
        has_it = bool(self.pieces_of(version) >> piece & 1)
        self.send(asker, partial(asker.on_piece, download, self, piece, has_it), int(has_it))


class Origin(Node):
    def __init__(self, fleet, seconds):
        super().__init__(fleet, seconds)
        self.seeders = {}

    def pieces_of(self, version):
        return self.fleet.everything if version in self.fleet.tracker.published else 0

    def offer(self, asker, version, wanted, download):
        seeder = self.seeders.setdefault(version, Seeder(self.fleet.pieces, self.fleet.random))
        offered = seeder.offer(wanted & self.pieces_of(version), download.per_source(), download.is_starved)
        self.send(asker, partial(asker.on_offer, download, self, offered))


class Host(Node):
    def __init__(self, fleet, number, seconds):
        super().__init__(fleet, seconds)
        self.number = number
        self.held = []
        self.fetching = 0
        self.download = None
        self.questions = []
        self.asked_at = {}
        self.round = 0
        self.finished = {}  # The time for each version.
        self.keeps_reading = False

    def read(self):
        fleet = self.fleet
        fleet.tracker.want(str(self.number), SWARM, self.number, max(fleet.version, self.newest() + 1), fleet.now)
        fleet.wake()

    def newest(self):
        return max(self.held, default=0)

    def pieces_of(self, version):
        if version in self.held:
            return self.fleet.everything
        return self.download.have if version == self.fetching else 0

    def report(self, after_round=None):
        if after_round not in (None, self.round) or not self.is_running:
            return
        self.round += 1
        now = self.fleet.now
        progress = RelayProgress(tuple(self.held))
        if self.download:
            late = [each for each, since in self.asked_at.items() if now - since > timing.RELAY]
            suspects = [each.relay().number for each in late if isinstance(each, Host) and each.relay()]
            left = self.download.seconds_left(now)
            progress = RelayProgress(tuple(self.held), self.fetching, 0, left, self.download.is_starved, suspects)
        self.send(self.fleet.origin, partial(self.fleet.on_report, self, progress, self.round))

    def relay(self):
        return self.fleet.tracker.relay_of(str(self.number), SWARM)

    def obey(self, order, of_round):
        if of_round != self.round:
            return
        fleet = self.fleet
        self.held = list(order.keep)
        if order.fetch != self.fetching:
            self.fetching = order.fetch
            self.download = Download(fleet.pieces, fleet.random, fleet.now) if order.fetch else None
            self.asked_at = {}
        assert len(self.held) + bool(self.fetching) <= 3
        if self.download:
            publishers = {fleet.origin: fleet.everything} if order.may_use_publishers else {}
            self.download.use([fleet.hosts[worker] for worker, _ in order.sources], publishers, fleet.now)
            self.go_on()
            fleet.at(fleet.now + order.pause, partial(self.report, self.round))
        elif self.keeps_reading and self.newest() < fleet.version:
            self.read()

    def go_on(self):
        download = self.download
        for source, piece in download.requests(self.fleet.now):
            self.asked_at.setdefault(source, self.fleet.now)
            self.send(source, partial(source.serve, self, self.fetching, piece, download))
        for source, wanted in download.questions():
            self.asked_at.setdefault(source, self.fleet.now)
            self.send(source, partial(source.offer, self, self.fetching, wanted, download))

    def offer(self, *question):
        self.questions.append(question)
        self.answer()
        self.fleet.at(self.fleet.now + timing.RELAY / 2, partial(self.answer, question))

    def answer(self, expired=None):
        for question in list(self.questions):
            asker, version, wanted, download = question
            pieces = self.pieces_of(version)
            if self.is_running and (pieces & wanted or question is expired):
                self.questions.remove(question)
                self.send(asker, partial(asker.on_offer, download, self, pieces if pieces & wanted else 0))

    def on_offer(self, download, source, pieces):
        if download is self.download:
            self.asked_at.pop(source, None)
            download.on_offer(source, pieces)
            self.go_on()

    def on_piece(self, download, source, piece, has_come):
        if download is not self.download:
            return
        self.asked_at.pop(source, None)
        if has_come:
            download.on_piece(source, piece, self.fleet.now)
        else:
            download.on_failure(source, piece)
        if download.is_complete():
            self.held.append(self.fetching)
            self.finished[self.fetching] = self.fleet.now
            self.fetching = 0
            self.download = None
            self.report()
        else:
            self.go_on()
        self.answer()


class Fleet:
    def __init__(self, link_seconds, seconds, pieces, seed=0):
        """`link_seconds` has each host's time for a whole version, and `seconds` is the publisher's."""
        self.now = 0.0
        self.pieces = pieces
        self.everything = (1 << pieces) - 1
        self.random = Random(seed)
        self.tracker = Tracker()
        self.version = 0
        self.origin = Origin(self, seconds)
        self.hosts = [Host(self, number, each) for number, each in enumerate(link_seconds)]
        self._events = []
        self._order = itertools.count()

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()

    def publish(self):
        self.tracker.keep_published(1, self.now)
        self.version += 1
        self.tracker.publish(self.version, SWARM.layout, 0, self.now)
        assert len(self.tracker.published) <= 3
        for host in self.hosts:
            if host.keeps_reading and not host.fetching:
                host.read()

    def wake(self):
        while self.tracker.to_wake:
            host = self.hosts[self.tracker.to_wake.pop().worker]
            self.origin.send(host, host.report)

    def on_report(self, host, progress, of_round):
        if host.relay() is not None:
            order = self.tracker.report(host.relay(), progress, self.now)
            self.origin.send(host, partial(host.obey, order, of_round))
            self.wake()

    def stop(self, host):
        host.is_running = False

    def kill(self, host):
        self.stop(host)
        self.tracker.lose(host.number)


def spread(hosts, failing=0, seconds=10.0, pieces=256, seed=0):
    """The time until all running hosts have a version, and what the publisher has sent, both over that for one copy."""
    fleet = Fleet([seconds] * hosts, seconds, pieces, seed)
    fleet.publish()
    for host in fleet.hosts:
        host.read()
    for host, fail in zip(fleet.random.sample(fleet.hosts, failing), itertools.cycle([fleet.kill, fleet.stop])):
        fleet.at(fleet.random.uniform(0, seconds), partial(fail, host))
    fleet.run(until=20 * seconds)
    return max(host.finished[1] for host in fleet.hosts if host.is_running) / seconds, fleet.origin.sent / pieces


if __name__ == "__main__":
    for hosts, failing in ((1, 0), (8, 0), (8, 2), (100, 0), (100, 10), (1000, 0), (1000, 100)):
        time, sent = spread(hosts, failing)
        print(
            f"{hosts} hosts, {failing} failing: {time:.2f} times the links' limit, {sent:.2f} copies from the publisher"
        )
