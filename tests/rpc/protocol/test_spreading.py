"""How a published version spreads: the state machines alone, and a simulated fleet."""

from functools import partial
from random import Random

import pytest
from fleet_simulation import Fleet, spread

from farcall.rpc.protocol.download import MAX_REQUESTS, Download, Seeder
from farcall.rpc.protocol.tracker import RelayProgress, SwarmKey, Tracker

SWARM = SwarmKey()


def test_a_seeder_offers_each_piece_once_before_any_twice_and_keeps_its_budget():
    seeder = Seeder(8, Random(0))
    assert sum(seeder.offer(0xFF, 2, False) for _ in range(4)) == 0xFF
    assert sum(seeder.offer(0xFF, 2, False).bit_count() for _ in range(9)) == 6
    assert seeder.offer(0b100, 2, True) == 0b100


def test_an_overdue_piece_is_requested_from_another_source():
    download = Download(1, Random(0), 0)
    download.use(["stopped", "running"], {}, 0)
    assert download.questions() == [("stopped", 1), ("running", 1)]
    download.on_offer("stopped", 1)
    assert download.requests(0) == [("stopped", 0)]
    download.on_offer("running", 1)
    assert download.requests(0) == []
    download.use(["stopped", "running"], {}, 2)
    assert download.stalled_sources() == ["stopped"]
    assert download.requests(2) == [("running", 0)]


def test_requests_are_bounded_however_many_sources_there_are():
    download = Download(100, Random(0), 0)
    download.use(range(50), {}, 0)
    for source, wanted in download.questions():
        download.on_offer(source, wanted)
    pieces = [piece for _, piece in download.requests(0)]
    assert len(pieces) == len(set(pieces)) == MAX_REQUESTS


def enrolled(tracker, host, version, held=(), swarm=SWARM):
    tracker.want(host, swarm, ord(host), version, 0)
    relay = tracker.relay_of(host, swarm)
    return relay, tracker.report(relay, RelayProgress(held), 0)


def test_a_stalled_relay_gives_way_to_a_reader_on_its_host():
    tracker = Tracker()
    tracker.publish(1, b"", 0, 0)
    first, _ = enrolled(tracker, "a", 1)
    tracker.want("a", SWARM, 7, 1, 0.5)
    assert tracker.relay_of("a", SWARM) is first
    tracker.want("a", SWARM, 7, 1, 5)
    assert (tracker.relay_of("a", SWARM).worker, tracker.to_dismiss) == (7, [first])


def test_a_relay_that_has_a_base_uses_only_sources_that_have_it():
    tracker = Tracker()
    tracker.publish(1, b"", 0, 0)
    old, _ = enrolled(tracker, "a", 1, [1])
    tracker.publish(2, b"", 0, 0)
    assert tracker.published == [1, 2]
    enrolled(tracker, "a", 2, [1])
    new, _ = enrolled(tracker, "b", 2)
    assert enrolled(tracker, "c", 2, [1])[1].sources == [(old.worker, old.number)]
    assert (new.worker, new.number) in enrolled(tracker, "d", 2)[1].sources


def test_a_version_stays_in_use_until_its_relay_has_heard_that_it_is_dropped():
    tracker = Tracker()
    tracker.publish(1, b"", 0, 0)
    relay, _ = enrolled(tracker, "a", 1)
    tracker.withdraw(1)
    tracker.publish(2, b"", 0, 0)
    assert tracker.report(relay, RelayProgress(fetching=1), 0).fetch == 2
    assert tracker.in_use() == {1, 2}


@pytest.mark.parametrize("seed", range(3))
def test_eight_hosts_take_little_longer_than_one(seed):
    time, copies = spread(8, seed=seed)
    assert time < 1.5
    assert copies < 2
    assert spread(8, failing=2, seed=seed)[0] < 2 * time


def test_a_thousand_hosts_of_which_a_tenth_fail():
    time, copies = spread(1000, failing=100, seconds=2, pieces=32)
    assert time < 5
    assert copies < 5


def test_a_host_that_joins_leaves_the_publisher_alone():
    fleet = Fleet([1] * 3, 1, 64)
    fleet.publish()
    for host in fleet.hosts[:2]:
        host.read()
    fleet.run(until=10)
    sent = fleet.origin.sent
    fleet.hosts[2].read()
    fleet.run(until=20)
    assert (fleet.hosts[2].held, fleet.origin.sent) == ([1], sent)


def test_a_host_whose_neighbours_have_stopped_turns_to_the_publisher():
    fleet = Fleet([1] * 3, 1, 64)
    fleet.publish()
    for host in fleet.hosts[:2]:
        host.read()
        fleet.at(10, partial(fleet.stop, host))
    fleet.at(11, fleet.hosts[2].read)
    fleet.run(until=14)
    assert fleet.hosts[2].held == [1]


@pytest.mark.parametrize("seed", range(8))
def test_slow_hosts_get_whole_versions_and_hold_nobody_up(seed):
    """The simulation itself asserts that nobody holds more than three versions."""
    random = Random(seed)
    fast = random.randrange(4)
    fleet = Fleet([1] * fast + [random.uniform(3, 40) for _ in range(4)], 1, 128, seed)
    for host in fleet.hosts:
        host.keeps_reading = True
    period = 4
    for number in range(50):
        fleet.at(number * period, fleet.publish)
    fleet.run(until=50 * period)
    for host in fleet.hosts[:fast]:
        assert max(host.finished[version] - (version - 1) * period for version in range(1, 51)) < 3
    for host in fleet.hosts[fast:]:
        assert len(host.finished) >= 2
