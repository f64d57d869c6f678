"""The parts of a `Latest`, each alone: pieces, changes, boxes, steps and memory."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch

from farcall.rpc import hooks
from farcall.rpc.serving.publishing import pieces, shards, versions
from farcall.rpc.serving.publishing.boxes import Box, is_distributed
from farcall.rpc.serving.publishing.pending_steps import PendingSteps
from farcall.rpc.serving.publishing.pieces import JoinedBytes


def carry(new, old=None, receivers_old=None):
    """Returns what arrives, the bytes that travel, and which pieces passed their check."""
    source = JoinedBytes(new)
    arrived = np.zeros(source.size, np.uint8)
    target = JoinedBytes(np.array_split(arrived, 3))
    sent = 0
    checks = []
    for _, start, stop in pieces.cut([source.size]):
        packed = source.pack(start, stop, old and JoinedBytes(old))
        sent += sum(each.nbytes for each in packed[1])
        checks.append(target.unpack(start, stop, old and JoinedBytes(receivers_old or old), packed))
    return arrived, sent, checks


@pytest.mark.parametrize("seed", range(20))
def test_any_slices_arrive_as_they_are(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(pieces, "_SMALLEST", 2 * int(random.integers(1, 40)))
    arrays = []
    for _ in range(5):
        whole = random.integers(0, 256, random.integers(1, 8, random.integers(1, 5)), np.uint8)
        arrays.append(whole[tuple(slice(random.integers(size), random.integers(size) + 2) for size in whole.shape)])
    arrays.append(np.ones(1, np.uint8))
    assert carry(arrays)[0].tolist() == [byte for each in arrays for byte in each.flat]


@pytest.mark.parametrize("before", [0, 1], ids=["aligned", "after an odd part"])
@pytest.mark.parametrize("growth", [-5, 0, 5])
def test_only_changes_travel_and_every_bit_arrives(before, growth):
    torch.manual_seed(0)
    old = torch.randn(1 << 20).bfloat16()
    old[:2] = torch.tensor([0.0, torch.nan])
    new = torch.where(torch.rand(1 << 20) < 0.02, torch.randn(1 << 20).bfloat16(), old)
    new[0] = -0.0
    old, new = (
        [np.zeros(before, np.uint8), tensor.view(torch.uint8).numpy(), np.ones(size, np.uint8)]
        for tensor, size in ((old, 10), (new, 10 + growth))
    )
    arrived, sent, _ = carry(new, old)
    assert np.array_equal(arrived, np.concatenate(new))
    assert sent < len(arrived) / 10


def test_a_piece_that_has_changed_throughout_travels_whole():
    old, new = np.random.default_rng(0).integers(0, 256, (2, 1 << 20), np.uint8)
    assert carry([new], [old])[1] == len(new)


def test_a_piece_on_a_damaged_base_is_refused_and_not_written():
    old = np.ones(1 << 18, np.uint8)
    damaged = old.copy()
    damaged[-1] = 2
    arrived, _, checks = carry([old], [old], [damaged])
    assert checks == [True, False]
    assert not arrived[1 << 17 :].any()


@pytest.mark.parametrize(
    ("boxes", "fill"),
    [
        ([((0, 0), (2, 1)), ((0, 1), (1, 1)), ((1, 1), (1, 1))], True),
        ([((0, 0), (1, 2))], False),
        ([((0, 0), (1, 2)), ((0, 0), (2, 1))], False),
    ],
)
def test_shards_must_fill_their_tensor_exactly(boxes, fill):
    assert shards._fill_exactly([Box(*each) for each in boxes], (2, 2)) == fill


def completed(steps, *events):
    results = []
    for worker, step in events:
        steps.keep_oldest(worker)
        results.append(steps.add(worker, step, (worker, step)))
    return [each[0][1] for each in results if each]


def test_a_step_is_complete_when_all_have_published_it():
    assert completed(PendingSteps(2), ("a", 1), ("a", 2), ("b", 1), ("b", 2), ("b", 3), ("b", 3)) == [1, 2]


@pytest.mark.parametrize("lag", range(1, 6))
def test_a_publisher_that_began_late_and_lags_still_completes_steps(lag):
    events = [("a", step) for step in range(lag + 1)]
    events += [event for step in range(1, 30) for event in (("a", step + lag), ("b", step))]
    assert len(completed(PendingSteps(2), *events)) >= 29 // (lag + 2)


def test_steps_may_go_back_as_after_a_checkpoint():
    assert completed(PendingSteps(2), ("a", 9), ("b", 9), ("a", 10), ("a", 5), ("b", 5), ("b", 6), ("a", 6)) == [
        9,
        5,
        6,
    ]


def test_shards_from_before_a_checkpoint_are_not_joined_with_later_ones():
    before = [("a", 4), ("b", 4), ("a", 5)]
    assert completed(PendingSteps(2), *before, ("b", 4), ("b", 5)) == [4]
    assert completed(PendingSteps(2), *before, ("b", 3), ("b", 5)) == [4]
    assert completed(PendingSteps(2), *before, ("b", 4), ("a", 4)) == [4, 4]
    assert completed(PendingSteps(2), *before, ("b", 3), ("a", 3)) == [4, 3]
    assert completed(PendingSteps(2), *[("a", 0), ("b", 0)] * 3) == [0, 0, 0]


def test_a_repeated_step_costs_at_most_the_next():
    repeats = [("a", 5), ("a", 5), ("b", 5), ("a", 6), ("b", 5), ("b", 6)]
    assert completed(PendingSteps(2), *repeats, ("a", 7), ("b", 7)) == [5, 7]


def test_a_dropped_version_that_is_still_held_delays_only_one_allocation(farcall_job, monkeypatch):
    pauses = []
    monkeypatch.setattr(versions, "sleep", pauses.append)
    monkeypatch.setattr(versions.timing, "SENDING_PIECE", 0.05)
    memory = hooks.state(versions.VersionMemory)
    held = memory.allocate([1 << 20])
    memory.note_dropped(held)
    memory.allocate([1 << 20])
    assert pauses
    pauses.clear()
    memory.allocate([1 << 20])
    assert not pauses


def test_a_tensor_is_plain_while_another_thread_is_importing_dtensor(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", ModuleType("unfinished"))
    assert not is_distributed(torch.ones(1))
