"""What the registry's log says about losses, and whom a worker therefore dials."""

import dataclasses
import types

import pytest
import torch
import torch.distributed as dist

from farcall.rpc import RpcError
from farcall.rpc.protocol import records as records_module
from farcall.rpc.protocol.records import Death, Departure, Record, Roster, pack_maps, parser, to_line
from farcall.rpc.protocol.rendezvous import CURRENT_LOG_KEY, Rendezvous


def member(rank, size=0, suffix=""):
    return Record(f"w{rank}", rank, f"inc{rank}{suffix}", size, "DIRECT", "127.0.0.1", 1000 + rank)


def log_of(first, *entries, secret=b""):
    """The entries belong to the job that `first` begins."""
    bound = [dataclasses.replace(each, job=first.incarnation) for each in entries]
    return b"".join(to_line(each, secret) for each in (first, *bound))


def possibly_alive(*entries):
    log = log_of(*map(member, range(3)), *entries)
    return [each.name for each in Roster.replay(log, parser(b"")).possibly_alive()]


def test_departures_and_deaths_are_not_dialled():
    assert possibly_alive(Departure("inc1"), Death("inc2", "inc0")) == ["w0"]


def test_of_two_that_report_each_other_neither_is_believed_until_one_is_gone():
    dispute = Death("inc0", "inc1"), Death("inc2", "inc1"), Death("inc1", "inc0")
    assert possibly_alive(*dispute) == ["w0", "w1", "w2"]
    assert possibly_alive(*dispute, Departure("inc1")) == ["w0", "w2"]
    assert possibly_alive(*dispute, Departure("inc1"), Death("inc2", "inc0")) == ["w0"]


def test_a_strangers_departure_keeps_no_job_from_starting():
    first, second = log_of(member(0, 2), member(1, 2)).split(b"\n\n")
    assert Roster.replay(first + to_line(Departure("stranger"), b"other") + second, parser(b"")).started


def test_a_worker_that_is_gone_for_certain_has_no_say():
    assert possibly_alive(Departure("inc1"), Death("inc0", "inc1")) == ["w0", "w2"]


def test_entries_of_another_job_count_for_nothing():
    other = log_of(member(7), member(8), Departure("inc0"), Death("inc1", "inc7"))
    roster = Roster.replay(log_of(member(0), member(1)) + other, parser(b""))
    assert [each.name for each in roster.possibly_alive()] == ["w0", "w1"]


def test_of_two_that_find_an_empty_log_only_one_begins_the_job():
    store = dist.HashStore()
    racing = types.SimpleNamespace(**{name: getattr(store, name) for name in dir(store) if name[0] != "_"})

    def after_a_rival(*arguments):
        racing.compare_set = store.compare_set
        enter(store, [member(0)], bool)
        return store.compare_set(*arguments)

    racing.compare_set = after_a_rival
    [loser] = enter(racing, [member(1)], bool)
    assert loser.admission.job == "inc0"
    assert loser.admission.uid == 2


def test_no_number_of_tries_with_the_wrong_key_displaces_a_running_job():
    store = dist.HashStore()
    store.append("farcall/job/0", log_of(member(0), secret=b"other"))
    for suffix in "abc":
        with pytest.raises(RpcError, match="keys differ"):
            enter(store, [member(1, suffix=suffix)], bool)
        store.append("farcall/job/0", to_line(Departure(f"inc1{suffix}", "inc1a"), b""))
    assert store.get(CURRENT_LOG_KEY) == b"farcall/job/0"


def enter(store, records, is_alive, **options):
    everyone = [
        Rendezvous(store, each, b"", is_alive, set(), hosts_store=False, in_file=False, **options) for each in records
    ]
    steps = [each.steps() for each in everyone]
    for _ in range(100):
        steps = [each for each in steps if next(each, "done") != "done"]
    assert not steps
    return everyone


def test_a_returning_worker_probes_no_port_that_is_recorded_as_dead():
    store = dist.HashStore()
    probed = []
    first, *_ = enter(store, [member(rank, 3) for rank in range(3)], lambda _: True)
    for lost in ("inc1", "inc2"):
        first.write(Death(lost, "inc0"))
    [back] = enter(store, [member(1, 3, "b")], lambda record: probed.append(record.name) or True)
    assert set(probed) == {"w0"}
    assert back.admission.presumed_dead == {3}
    assert list(back.admission.former) == [2]


def test_a_restart_begins_a_new_job_whatever_each_node_has_counted(monkeypatch):
    store = dist.HashStore()
    everyone = []
    enter(store, [member(rank, 2) for rank in range(2)], lambda _: True)
    for rank in range(2):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(rank))
        is_new = lambda record: record.incarnation.endswith("b")  # noqa: E731
        everyone.append(Rendezvous(store, member(rank, 2, "b"), b"", is_new, set(), hosts_store=False, in_file=False))
    steps = [each.steps() for each in everyone]
    for _ in range(100):
        steps = [each for each in steps if next(each, "done") != "done"]
    assert [each.admission.job for each in everyone] == ["inc0b"] * 2


def test_what_torchrun_starts_probes_no_port_of_the_last_attempt():
    store = dist.HashStore()
    probed = []
    enter(store, [member(rank, 2) for rank in range(2)], lambda _: True)
    everyone = enter(
        store, [member(rank, 2, "b") for rank in range(2)], lambda each: not probed.append(each), never_rejoins=True
    )
    assert [each.admission.job for each in everyone] == ["inc0b"] * 2
    assert probed == [member(0, 2, "b")]


def test_a_job_that_never_started_does_not_hide_the_one_that_runs():
    store = dist.HashStore()
    enter(store, [member(rank, 2) for rank in range(2)], lambda _: True)
    next(Rendezvous(store, member(1, 2, "b"), b"", bool, {"inc0"}, hosts_store=False, in_file=False).steps())
    [back] = enter(store, [member(1, 2, "c")], lambda record: record.rank == 0)
    assert back.admission.job == "inc0"


NAME_CLASH = to_line(dataclasses.replace(member(0, 3), name="w1", job="inc1"), b"")
OTHER_SECRET = to_line(member(0, 3), b"other")


def store_after(conflict, left=("inc1",)):
    """Rank 0 has clashed with rank 1."""
    store = dist.HashStore()
    departures = b"".join(to_line(Departure(each, "inc1"), b"") for each in left)
    store.append("farcall/job/0", to_line(member(1, 3), b"") + conflict + departures)
    store.set(CURRENT_LOG_KEY, "farcall/job/0")
    return store


@pytest.mark.parametrize(("conflict", "phrase"), [(NAME_CLASH, "'w1' is not unique"), (OTHER_SECRET, "keys differ")])
def test_a_latecomer_hears_of_a_conflict_in_rank_0s_store(conflict, phrase):
    with pytest.raises(RpcError, match=phrase):
        enter(store_after(conflict), [member(2, 3)], bool, goes_with_rank_0=True)


def test_a_new_job_follows_a_conflict_in_a_store_that_outlives_jobs():
    everyone = enter(store_after(NAME_CLASH), [member(rank, 3, "b") for rank in range(3)], bool)
    assert [each.admission.job for each in everyone] == ["inc0b"] * 3


def try_again(store, rank, secret=b""):
    options = {"hosts_store": rank == 0, "in_file": False, "goes_with_rank_0": True}
    next(Rendezvous(store, member(rank, 3, "b"), secret, bool, {"inc1"}, **options).steps())


def test_a_latecomer_follows_once_rank_0_tries_again():
    store = store_after(NAME_CLASH, left=())
    try_again(store, 0)
    others = enter(store, [member(rank, 3, "b") for rank in (1, 2)], bool, goes_with_rank_0=True)
    assert [each.admission.job for each in others] == ["inc0b"] * 2


def test_a_latecomer_does_not_follow_another_ranks_second_try():
    store = store_after(NAME_CLASH)
    try_again(store, 1)
    with pytest.raises(RpcError, match="'w1' is not unique"):
        enter(store, [member(2, 3)], bool, goes_with_rank_0=True)


def test_a_second_try_with_the_right_secret_leaves_the_first_behind():
    store = store_after(OTHER_SECRET)
    try_again(store, 1, b"other")
    assert Roster.replay(store.get("farcall/job/1"), parser(b"other")).first == member(1, 3, "b")


def with_maps_to_all(rank, size):
    maps = {
        f"w{to}": {torch.device("cuda", rank % 8): torch.device("cuda", to % 8)} for to in range(size) if to != rank
    }
    return dataclasses.replace(member(rank, size), gpu_count=8, device_maps=pack_maps(maps))


def test_maps_between_512_workers_are_parsed_once_and_seldom_read(monkeypatch):
    first, *others, late = (with_maps_to_all(rank, 512) for rank in range(512))
    store = dist.HashStore()
    read = []
    parsed = []
    from_line = records_module.from_line
    monkeypatch.setattr(
        records_module, "from_line", lambda line, secret: parsed.append(line) or from_line(line, secret)
    )
    counting = types.SimpleNamespace(**{name: getattr(store, name) for name in dir(store) if name[0] != "_"})
    counting.get = lambda key: read.append(store.get(key)) or read[-1]
    rendezvous = Rendezvous(counting, first, b"", lambda _: True, set(), hosts_store=False, in_file=False)
    steps = rendezvous.steps()
    next(steps)
    for arrivals, polls in ((others, 600), ([late], 1)):  # The first is a minute.
        store.append(
            "farcall/job/0", b"".join(to_line(dataclasses.replace(each, job="inc0"), b"") for each in arrivals)
        )
        store.add("farcall/job/0/arrived", len(arrivals))
        for _ in range(polls):
            next(steps, None)
    assert rendezvous.admission.members[10].device_map_to("w3") == {torch.device("cuda:1"): torch.device("cuda:3")}
    assert len(parsed) == 512
    assert len(read[-1]) < 1.2e6
    assert sum(map(len, read)) < 3.5 * len(read[-1])
