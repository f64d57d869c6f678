"""The pure state machines, through the simulation."""

import typing
from collections import Counter

import pytest
import simulation

from farcall.rpc.protocol import message_types, messages
from farcall.rpc.protocol.control import Control
from farcall.rpc.protocol.directory import Directory
from farcall.rpc.protocol.termination import Termination
from farcall.rref.ledger import Ledger, RefTicket, make_id
from farcall.rref.mailbox import ControlBatch


def test_references_survive_reordered_delayed_and_repeated_messages():
    events = sum((simulation.run(seed, crashes=False) for seed in range(200)), Counter())
    assert events["create"] > 200
    assert not events["crash"]


def test_promises_hold_through_crashes_and_rejoins():
    events = sum(map(simulation.run, range(800)), Counter())
    assert events["crash"] > 400
    assert events["rejoin"] > 100
    assert events["eviction"] > 100
    assert events["service"] > 400


def broken_promise(seed):
    try:
        simulation.run(seed)
    except simulation.BrokenPromiseError as error:
        return str(error)
    return ""


def _skip_the_sweep(monkeypatch):
    lose = Ledger.lose

    def lose_at_once(self, peer):
        lose(self, peer)
        self._unfenced.clear()
        self._end_sweep_if_fenced()

    monkeypatch.setattr(Ledger, "lose", lose_at_once)


def _unpin_before_the_owner_knows(monkeypatch):
    receive = Ledger.receive

    def release_at_once(self, ticket, sender):
        receive(self, ticket, sender)
        self._release_sender(sender, ticket.pin)

    monkeypatch.setattr(Ledger, "receive", release_at_once)


def _never_sweep(monkeypatch):
    monkeypatch.setattr(Ledger, "_end_sweep_if_fenced", lambda self: self._swept.clear())


def _trust_one_wave(monkeypatch):
    reported = Termination._reported

    def agree(self, peer):
        self._previous = self._counts
        reported(self, peer)

    monkeypatch.setattr(Termination, "_reported", agree)


def _grant_unconfirmed(monkeypatch):
    monkeypatch.setattr(
        Directory, "_seek_confirmation", lambda self, *numbers: [self.requests.pop(each) for each in numbers]
    )


def _evict_in_secret(monkeypatch):
    monkeypatch.setattr(Control, "evict", lambda self, peer, reason: self.lose(peer, reason))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_skip_the_sweep, "freed while held"),
        (_unpin_before_the_owner_knows, "freed while held"),
        (_never_sweep, "never freed"),
        (_trust_one_wave, "call was unfinished"),
        (_grant_unconfirmed, "lost its name"),
        (_evict_in_secret, "disagree on who is alive"),
    ],
)
def test_simulation_catches_a_planted_bug(monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert any(symptom in broken_promise(seed) for seed in range(5000))


def test_start_up_and_shutdown_cost_messages_in_proportion_to_the_workers():
    small = simulation.count_messages(100)
    large = simulation.count_messages(400)
    for phase in small:
        assert large[phase] < 4.2 * small[phase]
    assert simulation.count_store_requests(120) < 4.2 * simulation.count_store_requests(30)


def joined_world(before_join):
    world = simulation.World(0, size=3, fault_rate=0.0)
    world.settle()
    before_join(world)
    world.settle()
    joiner = simulation.Worker(world, 4, {1, 2, 3}, ())
    world.workers[4] = joiner
    joiner.control.join(simulation.record_of(4, 3))
    return world, joiner


def test_a_joiner_that_cannot_reach_a_member_waits_and_evicts_nobody():
    world, joiner = joined_world(lambda world: None)
    joiner.control.lose(3, "no route")
    world.settle()
    assert joiner.control.awaited == {3}
    assert 3 in world.workers[1].control.live


@pytest.mark.parametrize("cut_off", [1, 3])
def test_a_member_that_was_cut_off_does_not_capture_a_joiner(cut_off):
    def partition(world):
        for other in {1, 2, 3} - {cut_off}:
            world.workers[other].control.lose(cut_off, "silent")
            world.workers[cut_off].control.lose(other, "silent")

    for seed in range(20):
        world, joiner = joined_world(partition)
        world.rng.seed(seed)
        world.settle()
        assert joiner.serving
        assert joiner.control.live == {1, 2, 3} - {cut_off}


def test_a_joiner_takes_an_eviction_as_word_of_the_member_that_it_cannot_reach():
    world, joiner = joined_world(lambda world: None)
    world.end(3, is_silent=True)
    joiner.control.lose(3, "no route")
    while world.network or any(each.due_steps() for each in world.workers.values()):
        world.advance()
    assert not joiner.serving
    world.workers[1].control.evict(3, "it is stuck")
    world.settle()
    assert joiner.serving


def test_a_greeting_that_reveals_its_senders_own_loss_admits_nobody():
    member = Control(3, others=[1, 2], lost=[], incarnations={})
    member.receive(
        2, ControlBatch(0, [messages.Lost({4: "it died"})], 0)
    )  # Not yet believed, since 1 is the coordinator.
    member.receive(4, ControlBatch(0, [messages.Join(simulation.record_of(4, 3), [1], {})], 0))
    assert member.live == {2}
    assert member.lost == {1, 4}


def test_a_reference_may_arrive_before_its_owners_greeting():
    world, joiner = joined_world(lambda world: None)
    holder = world.workers[2]
    ref = make_id(1, 1)
    holder.ledger.receive(RefTicket(ref, owner=4, pin=1), sender=1)
    assert not holder.control.mailbox.due  # The sender is not released yet.
    world.settle()
    assert joiner.ledger.owned[ref].holders == {2}


def test_a_join_goes_on_without_a_busy_member_which_meets_the_joiner_when_it_wakes():
    world, joiner = joined_world(lambda world: None)
    busy = world.workers[3]
    unread = []
    busy.receive = lambda *message: unread.append(message)
    world.settle()
    assert not joiner.serving
    joiner.control.excuse([3])
    joiner.follow()
    world.settle()
    assert joiner.serving
    assert not world.workers[1].control.settled()
    del busy.receive
    world.network += [(sender, 3, *rest) for sender, *rest in unread]
    world.settle()
    assert 4 in busy.control.live
    assert all(each.control.settled() for each in world.workers.values())


@pytest.mark.parametrize("is_dead", [True, False])
def test_a_worker_that_is_recorded_as_dead_is_greeted_only_if_a_member_vouches_for_it(is_dead):
    world = simulation.World(0, size=3, fault_rate=0.0)
    world.settle()
    if is_dead:
        world.end(3)
        world.settle()
    joiner = simulation.Worker(world, 4, {1, 2, 3}, ())
    world.workers[4] = joiner
    joiner.control.join(simulation.record_of(4, 3), presumed_dead={3})
    world.settle()
    assert joiner.serving
    assert ((4, 3) in world.links) == (not is_dead)
    assert (3 in joiner.control.live) == (not is_dead)


def test_every_kind_of_control_message_survives_the_wire_and_has_a_name_for_fault_injection():
    kinds = typing.get_args(messages.ControlMessage)
    batch = ControlBatch(3, [kind(*range(len(kind._fields))) for kind in kinds], 5)
    frame = messages.to_frame(batch)
    arrived = messages.from_frame(frame)
    assert arrived == batch
    assert tuple(map(type, arrived.messages)) == kinds
    assert set(message_types.classify(frame)[0]) == {name for name in message_types.NAMES if "PYTHON" not in name}


def test_a_busy_owner_keeps_a_value_that_a_dead_member_passed_to_a_joiner():
    world = simulation.World(0, size=2, fault_rate=0.0)
    world.settle()
    owner = world.workers[1]
    passer = world.workers[2]
    ref = make_id(2, 1)
    owner.ledger.created(ref)
    joiner = simulation.Worker(world, 3, {1, 2}, ())
    world.workers[3] = joiner
    joiner.control.join(simulation.record_of(3, 2))
    joiner.flush()
    greeting = next(each for each in world.network if each[1] == 1)
    world.network.remove(greeting)  # It is slow to arrive.
    world.settle()
    joiner.control.excuse([1])
    world.settle()
    joiner.ledger.receive(RefTicket(ref, owner=1, pin=1), passer.uid)
    world.end(passer.uid)
    world.settle()
    world.network.append(greeting)
    world.settle()
    assert owner.ledger.owned[ref].holders == {3}
    assert not owner.values


def test_a_joiner_that_a_busy_member_denies_later_reports_nobody():
    joiner = Control(3, others=[1, 2], lost=[], incarnations={})
    joiner.join(simulation.record_of(3, 0))
    joiner.receive(1, ControlBatch(0, [messages.Welcome([], [2, 3])], 0))
    joiner.excuse([2])
    joiner.deny("the store's records have been changed")
    joiner.lose(2, "it refused the connection")
    assert joiner.live == set()
    assert joiner.mailbox.settled()
