"""Looking through a value for CUDA tensors."""

import torch

from farcall.rpc import streams


class Hostile:
    def __init__(self, inner):
        self.inner = inner

    def __getattribute__(self, name):
        raise AssertionError(name)

    __hash__ = None
    __iter__ = None


def test_a_cycle_and_a_deep_nest_are_each_seen_once():
    cycle = []
    nest = torch.ones(1)
    cycle.append(cycle)
    for _ in range(50_000):
        nest = (nest,)
    assert streams.protect(cycle) == 1
    assert 50_000 < streams.protect(nest) < 50_010


def test_no_user_code_runs_and_the_rest_of_the_process_is_left_alone():
    assert 100 < streams.protect(Hostile([[] for _ in range(100)])) < 110
    assert streams.protect([torch, torch.nn.Module, test_a_cycle_and_a_deep_nest_are_each_seen_once]) == 4
